"""Training data whose rows are on a Dask cluster."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ffmcli.backends.dask.connection import Cluster
from ffmcli.backends.dask.rounds import ClusterBackend, partition_data
from ffmcli.backends.trainer import Backend
from ffmcli.config.messages import format_setting, log_info
from ffmcli.data.chunk import ChainedSource
from ffmcli.data.inputs import Data
from ffmcli.errors import UsageError
from ffmcli.training.data import TrainingData
from ffmcli.training.load import Encoding, TableCache, choose_encoding, report_encoding
from ffmcli.training.request import TrainRequest

if TYPE_CHECKING:
    from ffmcli.tables.encode.schema import Schema


@dataclass(frozen=True, kw_only=True)
class ClusterData(TrainingData):
    cluster: Cluster

    def _create_backend(self, base_schema: "Schema | None") -> Backend:
        cluster, request, encoding = self.cluster, self.request, Encoding()
        if request.is_table:
            (encoding,) = cluster.gather_results(
                [cluster.submit_task(0, choose_encoding, request, TableCache(request), base_schema)]
            )
        report_encoding(request, encoding)
        sources = partition_data(cluster, request.train, encoding.schema)
        if request.extra_train:
            extra_sources = partition_data(cluster, request.extra_train, encoding.schema)
            sources = list(map(ChainedSource, sources, extra_sources))
        sources = list(map(encoding.skip_repeated_hours, sources))
        backend = ClusterBackend(cluster, sources, request.valid, encoding.schema, request.settings)
        log_info(
            f"{backend.stats.row_count:,} rows are shared among {len(cluster.workers)} workers."
        )
        return backend


def prepare_cluster_request(request: TrainRequest) -> TrainRequest:
    """Return `request` with absolute paths and the initial model in memory, or raise UsageError.

    Workers have a different working directory, and may not have access to the model's file.
    """
    if request.is_ranking:
        raise UsageError(f"{format_setting('cluster')} does not train a model of positives")
    # In tuning each worker trains its own models, so nothing is merged.
    if not request.budget and (request.settings.optimizer == "sgd" or request.settings.l1):
        raise UsageError(
            f"{format_setting('cluster')} cannot merge the workers' models correctly with "
            f"{format_setting('optimizer', 'sgd')}, nor with {format_setting('l1')}, whose zeros "
            "would be lost"
        )

    def make_absolute(data: Data) -> Data:
        is_file = data.path not in (None, "-")
        return replace(data, rows=os.path.abspath(data.rows)) if is_file else data

    train, valid = make_absolute(request.train), request.valid and make_absolute(request.valid)
    return replace(request, train=train, valid=valid, init_model=request.initial_model)
