"""The Dask back end. In each round all workers start from one model, and their changes are merged.

The model is cut into stripes, and each is merged on a different worker. Between rounds the model is
on this machine, so no task depends on an earlier round, and a lost worker costs at most one round.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ffmcli.backends.cpu.host_trainer import HostTrainer
from ffmcli.backends.cpu.optimizer_state import create_optimizers
from ffmcli.backends.cpu.updater import MeanRow
from ffmcli.backends.dask.connection import Cluster
from ffmcli.backends.dask.input_splits import SplitSource, assign_splits
from ffmcli.backends.dask.merging import MergeParameters, merge_deltas
from ffmcli.backends.dask.tasks import Round, Shard, WorkerRows, get_stripes, set_stripes
from ffmcli.backends.trainer import Backend, Result, RowScorer, Trainer
from ffmcli.config.messages import log_info
from ffmcli.config.settings import Settings
from ffmcli.data.chunk import Source
from ffmcli.data.inputs import Data
from ffmcli.data.selection import Selection
from ffmcli.data.stats import DataStats
from ffmcli.kernels.vector import LANES
from ffmcli.losses.metrics import RunningLoss, ScoredRows
from ffmcli.models.trained import TrainedModel
from ffmcli.system.resources import format_size
from ffmcli.temporal.decay import RecencyWeights

if TYPE_CHECKING:
    from ffmcli.tables.encode.schema import Schema

_MIN_STRIPE_SIZE = 1 << 19  # in weights; smaller tasks cost more overhead than they save


def partition_data(cluster: Cluster, data: Data, schema: "Schema | None") -> list[Source]:
    """Return one source for each worker. `schema` is None unless `data` is a table."""
    partitions = assign_splits(data, schema is not None, len(cluster.workers))
    return [SplitSource(str(data.path), data, splits, schema) for splits in partitions]


class ClusterBackend(Backend):
    """Rows that stay on the workers that parsed them."""

    def __init__(
        self,
        cluster: Cluster,
        train_sources: list[Source],
        valid_data: Data | None,
        schema: "Schema | None",
        settings: Settings,
    ) -> None:
        self._cluster, self._valid_data, self.schema = cluster, valid_data, schema
        memory = cluster.memory_per_worker // 4 if settings.memory is None else settings.memory
        threads = settings.threads or cluster.threads_per_worker
        self._read_settings = replace(settings, threads=threads, memory=memory)
        self._train, self.stats = self._read_shards(train_sources)
        self._valid, self.valid_stats = (
            self._read_shards(partition_data(cluster, valid_data, schema))
            if valid_data
            else ([], None)
        )

    def _read_shards(self, sources: list[Source]) -> tuple[list[Any], DataStats]:
        cluster = self._cluster
        shards = cluster.submit_per_worker(Shard, sources, self._read_settings)
        return shards, DataStats.merge(
            cluster.gather_results(cluster.submit_per_worker(Shard.compute_stats, shards))
        )

    def map_datasets(
        self, function: Callable[..., Result], *arguments: Any, valid: bool = False
    ) -> list[Result]:
        shards = self._valid if valid else self._train
        futures = self._cluster.submit_per_worker(Shard.apply_function, shards, function, arguments)
        return [result for result in self._cluster.gather_results(futures) if result is not None]

    def create_trainer(
        self, model: TrainedModel, settings: Settings, selection: Selection, recency: RecencyWeights
    ) -> Trainer:
        workers = self._select_rows(model, settings, self._train, selection, recency)
        rounds = _Rounds(self._cluster, workers, model, settings, MeanRow.from_stats(self.stats))
        return HostTrainer(model, settings, rounds)

    def create_scorer(
        self, model: TrainedModel, settings: Settings, selection: Selection | None
    ) -> RowScorer:
        shards = self._train if selection else self._valid
        return self._create_shard_scorer(model, settings, shards, selection or Selection())

    def score_initial_model(self, model: TrainedModel, settings: Settings) -> ScoredRows:
        shards = self._valid
        if model.schema and self._valid_data:
            sources = partition_data(self._cluster, self._valid_data, model.schema)
            shards, _ = self._read_shards(sources)
        return self._create_shard_scorer(model, settings, shards, Selection())(model.weights)

    def _create_shard_scorer(
        self, model: TrainedModel, settings: Settings, shards: list[Any], selection: Selection
    ) -> RowScorer:
        cluster = self._cluster
        workers = self._select_rows(model, settings, shards, selection, RecencyWeights())

        def score_shards(weights: np.ndarray) -> ScoredRows:
            stripes = np.array_split(weights, _count_stripes(cluster, model))
            futures = cluster.store_per_worker(stripes)
            results = cluster.gather_results(
                cluster.submit_per_worker(WorkerRows.score_rows, workers, *futures)
            )
            return ScoredRows.concatenate(filter(None, results))

        return score_shards

    def _select_rows(
        self,
        model: TrainedModel,
        settings: Settings,
        shards: list[Any],
        selection: Selection,
        recency: RecencyWeights,
    ) -> list[Any]:
        """Return a future of each worker's `WorkerRows`. Each worker has its own seed."""
        cluster, futures = self._cluster, []
        (template,) = cluster.store_per_worker(
            [TrainedModel(model.spec, model.features, np.empty(0, np.float32))]
        )
        for index, shard in enumerate(shards):
            seeded = replace(
                settings, threads=self._read_settings.threads, seed=settings.seed ^ index
            )
            futures.append(
                cluster.submit_task(index, WorkerRows, shard, selection, template, seeded, recency)
            )
        return futures


def _count_stripes(cluster: Cluster, model: TrainedModel) -> int:
    return min(len(cluster.workers), math.ceil(len(model.weights) / _MIN_STRIPE_SIZE))


class _Rounds:
    """The `Optimization` that runs one round for each validation interval."""

    def __init__(
        self,
        cluster: Cluster,
        workers: list[Any],
        model: TrainedModel,
        settings: Settings,
        mean_row: MeanRow,
    ) -> None:
        self.rows_seen = model.record.rows_seen
        self._cluster, self._workers, self._mean_row = cluster, workers, mean_row
        self._model, self._settings = model, settings
        rates, sections = np.empty(len(model.weights) // LANES, np.float32), model.layout.sections
        for optimizer, section in zip(create_optimizers(model, settings), sections, strict=True):
            rates[section.start // LANES :] = optimizer.rate
        is_linear = np.arange(len(rates)) < model.layout.linear_end // LANES
        count = _count_stripes(cluster, model)
        parameters = map(
            MergeParameters, np.array_split(rates, count), np.array_split(is_linear, count)
        )
        self._merge_parameters = cluster.store_per_worker(parameters)

    def train_intervals(self, epoch: int, intervals: range, loss: RunningLoss) -> Iterator[float]:
        for interval in intervals:
            rows_per_worker = self.rows_seen // len(self._workers)
            self._run_round(
                Round(epoch, range(interval, interval + 1), rows_per_worker, self._mean_row), loss
            )
            yield interval + 1.0

    def _run_round(self, training_round: Round, loss: RunningLoss) -> None:
        cluster, model, count = self._cluster, self._model, len(self._merge_parameters)
        stripes = cluster.store_per_worker(get_stripes(model, count))
        results = cluster.submit_per_worker(
            WorkerRows.train_round, self._workers, training_round, *stripes
        )
        *deltas, reports = (
            cluster.submit_per_worker(operator.getitem, results, index)
            for index in range(count + 1)
        )
        merged = [
            cluster.submit_task(
                index,
                merge_deltas,
                stripes[index],
                parameters,
                self._mean_row.entry_count,
                *deltas[index],
            )
            for index, parameters in enumerate(self._merge_parameters)
        ]
        set_stripes(model, cluster.gather_results(merged), self._settings)
        reports = cluster.gather_results(reports)
        if self.rows_seen == model.record.rows_seen:
            # Each worker and this machine receive the weights, their state and their average.
            byte_count = (3 * len(reports) + 2) * model.weights.nbytes
            byte_count += sum(report.sent_bytes for report in reports)
            log_info(f"A round moves about {format_size(byte_count)}.")
        for report in reports:
            loss.merge_loss(report.loss)
            self.rows_seen += report.row_count
