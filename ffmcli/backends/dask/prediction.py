"""Scoring of files on the workers, one input split per task."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ffmcli.backends.dask.connection import connect_cluster
from ffmcli.backends.dask.input_splits import SplitSource, split_input
from ffmcli.models.trained import TrainedModel
from ffmcli.scoring.batch import ChunkPostprocessor, ChunkResult, score_chunks
from ffmcli.scoring.predictions import PredictRequest


def score_on_cluster(
    model: TrainedModel, request: PredictRequest, postprocess: ChunkPostprocessor
) -> Iterator[ChunkResult]:
    """Yield the same results as scoring on one machine, in the same order."""
    assert request.cluster
    with connect_cluster(request.cluster, request.data) as cluster:
        (model_future,) = cluster.store_per_worker([model])
        pending, max_pending = deque[Any](), 2 * len(cluster.workers)
        for index, split in enumerate(
            split_input(request.data, model.schema_json is not None, max_pending)
        ):
            source = SplitSource(
                split.path,
                request.data,
                [split],
                keep_columns=request.keep_columns,
                is_prediction=True,
            )
            pending.append(
                cluster.submit_task(
                    index,
                    _score_split,
                    model_future,
                    source,
                    postprocess,
                    cluster.threads_per_worker,
                )
            )
            if len(pending) > max_pending:
                yield from cluster.gather_results([pending.popleft()])[0]
        while pending:
            yield from cluster.gather_results([pending.popleft()])[0]


def _score_split(
    model: TrainedModel, source: SplitSource, postprocess: ChunkPostprocessor, thread_count: int
) -> list[ChunkResult]:
    return list(
        score_chunks([model], [replace(source, schema=model.schema)], postprocess, thread_count)
    )
