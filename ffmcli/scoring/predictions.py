"""Prediction for all rows of a data source, to an array or to a file."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from ffmcli.compat.presets import FFMCLI, Preset
from ffmcli.config.messages import warn
from ffmcli.data.inputs import Data
from ffmcli.data.labels import LabelStats
from ffmcli.errors import DataError
from ffmcli.formats.results import ResultFormat, open_results
from ffmcli.losses.binary import compute_probabilities
from ffmcli.losses.metrics import RunningLoss
from ffmcli.losses.registry import get_loss
from ffmcli.models.base.spec import ModelSpec
from ffmcli.models.trained import TrainedModel
from ffmcli.scoring.batch import (
    ChunkPostprocessor,
    ChunkResult,
    ScoredChunk,
    iter_with_reports,
    score_chunks,
)
from ffmcli.system.file_types import RESULT_COLUMN_NAMES
from ffmcli.system.inputs import is_pipe
from ffmcli.tables.sources import apply_array_columns, open_source


class Breakdown(Protocol):
    """A function that computes several output columns per row instead of a prediction."""

    titles: list[str]

    def __call__(self, scored: ScoredChunk) -> np.ndarray: ...


@dataclass(frozen=True)
class PredictRequest:
    data: Data
    output_path: str | None = None  # the file to write; without one, the values are returned
    output_type: Literal["prediction", "score", "sign", "sigmoid"] = "prediction"
    keep_columns: tuple[str, ...] = ()  # columns to write before the value
    # The frontend's preset, not the model's. It sets the output digits and the valid labels.
    preset: Preset = FFMCLI
    computes_loss: bool = True
    threads: int | None = None
    cluster: str | None = None
    header: bool = False
    breakdown: Breakdown | None = None

    @property
    def titles(self) -> list[str]:
        """The names of the value columns."""
        return (
            self.breakdown.titles
            if self.breakdown
            else [RESULT_COLUMN_NAMES.get(self.output_type, "prediction")]
        )


class Predictions(NamedTuple):
    values: np.ndarray  # empty if they were written to a file
    loss: float | None  # None unless all rows have labels


def predict_rows(
    model: TrainedModel,
    request: PredictRequest,
    remote_scorer: Callable[
        [TrainedModel, PredictRequest, ChunkPostprocessor], Iterator[ChunkResult]
    ]
    | None = None,
) -> Predictions:
    """Predict the rows of `request.data`. If `remote_scorer` is given, it does the scoring."""
    data, task = apply_array_columns(request.data, model.record.columns), model.spec.task
    if model.spec.loss.is_ranking and request.output_type == "prediction":
        request = replace(request, output_type="score")
    source = open_source(data, model.schema, request.keep_columns, is_prediction=True)
    postprocess = partial(_postprocess_chunk, model.spec, request)
    if remote_scorer:
        results = remote_scorer(model, request, postprocess)
    else:
        results = score_chunks([model], [source], postprocess, request.threads)
    values, chunk_count = [np.empty((0, len(request.titles)))], 0
    loss, labels, label_error = RunningLoss(task), LabelStats(), None
    with (
        nullcontext()
        if request.output_path is None
        else open_results(request.output_path, request.keep_columns, request.titles, request.header)
    ) as writer:
        for result in iter_with_reports(
            results, source.name, {"the model": model}, is_pipe(data.path or "")
        ):
            if writer:
                writer.write_encoded(result.output)
            else:
                values.append(result.output)
            chunk_count, labels = chunk_count + 1, labels + result.labels
            label_error = label_error or result.label_error
            loss.merge_loss(result.loss)
    if request.output_path is not None and not chunk_count:
        warn(f"{source.name} has no rows.")
    try:
        labels.validate(source.name, get_loss(task, request.preset))
    except DataError as error:
        label_error = label_error or error
    # Prediction needs no labels, so invalid ones cause only a warning.
    if isinstance(label_error, DataError):
        warn(f"No loss is reported. {label_error.message}")
    has_loss = loss.weight and not label_error
    all_values = np.concatenate(values)
    return Predictions(
        all_values if request.breakdown else all_values[:, 0], loss.value if has_loss else None
    )


class _ChunkOutput(NamedTuple):
    output: Any  # values, or an encoded batch
    loss: RunningLoss
    labels: LabelStats
    # The reason why no loss is computed. It is True if there are no labels.
    label_error: DataError | bool


def _postprocess_chunk(
    spec: ModelSpec, request: PredictRequest, scored: ScoredChunk
) -> _ChunkOutput:
    loss, skipped_indices = RunningLoss(spec.task), [row.row_index for row in scored.chunk.skipped]
    breakdown = request.breakdown
    output: Any = (
        breakdown(scored)
        if breakdown
        else _transform_scores(spec, request.output_type, scored.scores)[:, None]
    )
    if request.output_path is None:
        output = np.insert(output, skipped_indices, np.nan, axis=0) if skipped_indices else output
    else:
        digits = min(_choose_digits(spec, request.preset) + (2 if breakdown else 0), 15)
        keys = [scored.chunk.columns[name] for name in request.keep_columns]
        output = ResultFormat(request.output_path, digits).encode_batch(
            keys, output.T, skipped_indices
        )
    if scored.chunk.labels is None or not request.computes_loss:
        return _ChunkOutput(output, loss, LabelStats(), len(scored.chunk) > 0)
    try:
        scored_rows, labels = scored.build_scored_rows(get_loss(spec.task, request.preset))
    except DataError as error:
        return _ChunkOutput(output, loss, LabelStats(), error)
    loss.add_rows(scored_rows)
    return _ChunkOutput(output, loss, labels, False)


def _transform_scores(spec: ModelSpec, output_type: str, scores: np.ndarray) -> Any:
    if output_type == "sign":
        return (scores > 0).astype(float)
    if output_type == "sigmoid":  # xLearn applies the sigmoid to regression too
        return compute_probabilities(scores)
    return scores if output_type == "score" else spec.loss.predict(scores)


def _choose_digits(spec: ModelSpec, preset: Preset) -> int:
    """Return the significant digits to write: more if `label_mean` far exceeds `label_scale`."""
    mean_to_scale_ratio = max(abs(spec.label_mean) / spec.label_scale, 1)
    return min(preset.significant_digits + max(int(math.log10(mean_to_scale_ratio)) - 1, 0), 15)
