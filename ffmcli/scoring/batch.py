"""Multithreaded scoring of a data source with one or more models, in row order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ffmcli.config.messages import warn
from ffmcli.data.chunk import Chunk, Job, Source
from ffmcli.data.labels import LabelStats, get_chunk_targets
from ffmcli.data.skipped_rows import SkippedRowCounts
from ffmcli.losses.base import Loss
from ffmcli.losses.metrics import ScoredRows
from ffmcli.models.trained import TrainedModel
from ffmcli.scoring.drift import count_by_field, report_model_drift
from ffmcli.system.resources import resolve_thread_count
from ffmcli.system.threads import map_ordered

_MAX_ROW_WARNINGS = 20  # limits the output, so that an unread stderr pipe does not fill up


class ScoredChunk(NamedTuple):
    chunk: Chunk
    scores: np.ndarray

    def build_scored_rows(self, loss: Loss) -> tuple[ScoredRows, LabelStats]:
        chunk, labels = self.chunk, get_chunk_targets(self.chunk, loss)
        weights = np.ones(len(chunk), np.float32) if chunk.weights is None else chunk.weights
        stats = LabelStats.from_encoding(chunk.labels)
        return ScoredRows(loss.task, self.scores, labels, weights), stats


# Computes a result from one `ScoredChunk` per model, all of the same rows.
ChunkPostprocessor = Callable[..., Any]


class ChunkResult(NamedTuple):
    """The postprocessed result of one chunk, with its row counts and drift counts."""

    result: Any
    row_counts: SkippedRowCounts
    drift_counts: list[np.ndarray]  # one array per model; see `scoring.drift`


def score_chunks(
    models: Sequence[TrainedModel],
    sources: Sequence[Source],
    postprocess: ChunkPostprocessor,
    threads: int | None,
) -> Iterator[ChunkResult]:
    """Score `sources[i]` with `models[i]`, and yield a result for each chunk.

    All sources must have the same rows. A source that several models use is read once.
    """
    distinct_sources = {id(source): source for source in sources}

    def score_chunk(jobs: tuple[Job, ...]) -> ChunkResult | None:
        chunks = {key: job() for key, job in zip(distinct_sources, jobs, strict=True)}
        scored_chunks, counts = [], []
        for model, source in zip(models, sources, strict=True):
            chunk = chunks[id(source)]
            if not (len(chunk) or chunk.skipped):
                return None
            scores, status_counts = model.score_chunk(chunk)
            scored_chunks.append(ScoredChunk(chunk, scores))
            counts.append(
                count_by_field(model, status_counts, chunk.entries.fields, chunk.entries.ids)
            )
        return ChunkResult(postprocess(*scored_chunks), SkippedRowCounts.from_chunk(chunk), counts)

    for model in models:
        _ = model.index, model.schema  # Fill the caches before the threads start.
    jobs = zip(*(source.iter_jobs() for source in distinct_sources.values()), strict=True)
    return filter(None, map_ordered(score_chunk, jobs, resolve_thread_count(threads)))


def iter_with_reports(
    results: Iterable[ChunkResult],
    source_name: str,
    models: Mapping[str, TrainedModel],
    is_streaming: bool = False,
) -> Iterator[Any]:
    """Yield each chunk's result, then report skipped rows and each model's data drift.

    If `is_streaming` is set, the input may never end, so the first bad rows are reported
    immediately and their number is not limited.
    """
    row_counts = SkippedRowCounts(has_limit=not is_streaming)
    drift_counts = [np.zeros(1, np.int64)] * len(models)
    for result in results:
        if (
            is_streaming
            and result.row_counts.malformed_count
            and row_counts.malformed_count < _MAX_ROW_WARNINGS
        ):
            warn(f"Skipping a row. {result.row_counts.first_error}")
        row_counts += result.row_counts
        drift_counts = list(map(np.add, drift_counts, result.drift_counts))
        yield result.result
    row_counts.report_skipped()
    if row_counts.valid_count:
        for (model_name, model), counts in zip(models.items(), drift_counts, strict=True):
            report_model_drift(source_name, row_counts.valid_count, counts, model, model_name)
