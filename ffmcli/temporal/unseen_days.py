"""Imputes the weights of a day that is not in the training rows, as a mean of earlier days.

Each day is a feature, which absorbs that day's noise and keeps it out of the other weights. Later
rows then need an imputed value, or they would lose what those days have in common. The same applies
to crosses with the day.
"""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ffmcli.config.settings import Settings
from ffmcli.data.chunk import Chunk, Entries
from ffmcli.data.id_counts import IdCounts
from ffmcli.kernels.ragged import find_indices
from ffmcli.losses.calibration import fit_score_shift
from ffmcli.models.trained import TrainedModel
from ffmcli.temporal.decay import HourCounts
from ffmcli.temporal.update_size import get_update_fraction

if TYPE_CHECKING:
    from ffmcli.tables.encode.schema import Schema

# A day's coefficient in the mean decays with its age. A new model may be used for weeks, which the
# last few days predict poorly, whereas an updated model is used for the next day. The mean moves
# from the long half-life to the short one as the rows of the updates accumulate.
_HALF_LIFE = 1.0  # a fraction of the log's time range
_HALF_LIFE_IN_UPDATES = 3  # days
_SYNTHETIC_ROW_COUNT = 4000


def has_day_features(schema: "Schema | None", settings: Settings) -> bool:
    """Return whether each day of the time column is a feature."""
    return bool(settings.days and schema and schema.day_field is not None)


def initialize_new_days(model: TrainedModel, known_count: int) -> None:
    """Copy the fallbacks' weights to the day features from index `known_count` on.

    A new day then starts with the score that the model gave it before the update.
    """
    if not model.schema:
        return
    features, fields = model.features, model.features.first_fields[known_count:]
    is_day = np.isin(features.fields, model.schema.day_fields) & (features.fallbacks >= 0)
    new_indices = known_count + np.flatnonzero(is_day[fields])
    fallback_indices = features.fallbacks[fields[is_day[fields]]].astype(np.int64)
    for tensor in model.layout.tensors.values():
        if tensor.indexed_by == "feature" and len(new_indices):
            for weights in model.weights, model.training_weights:
                tensor.write_rows(
                    weights, tensor.read_rows(model.weights, fallback_indices), new_indices
                )


class _Imputation(NamedTuple):
    """In one field, the features `targets` are set to a weighted mean of the features `sources`."""

    targets: np.ndarray
    sources: np.ndarray
    coefficients: np.ndarray


class UnseenDayImputer:
    """Imputes the days of a model that is trained on the rows before `end_time`."""

    def __init__(self, model: TrainedModel, end_time: float) -> None:
        self._model, self._imputations = model, list[_Imputation]()
        schema, features, record = model.schema, model.features, model.record
        hours = HourCounts.from_lists(record.hours)
        if not (schema and len(hours.hours)) or (day_field := schema.day_field) is None:
            return
        days, day_indices = np.unique(hours.hours // 24, return_inverse=True)
        day_ids = schema.compute_day_ids(day_field, days)
        is_known = (features.id_indexer.find_indices(day_ids) >= 0) & (days < end_time)
        if not is_known.any():
            return
        latest_day = hours.select_hours(is_known[day_indices]).find_latest_time() // 1
        ages, row_counts = (
            np.maximum(latest_day - days, 0),
            np.bincount(day_indices, hours.row_counts),
        )
        fraction = get_update_fraction(record.row_count - record.initial_rows, record)

        def compute_decays(half_life: float) -> np.ndarray:
            decays = is_known * 0.5 ** (ages / half_life)
            return decays / (decays @ row_counts)

        decays = (1 - fraction) * compute_decays(_HALF_LIFE * (ages[is_known][0] + 1))
        decays += fraction * compute_decays(_HALF_LIFE_IN_UPDATES)
        self._day_fields = schema.day_fields
        self._add_imputation(day_field, day_ids, row_counts * decays, ~is_known)

        for field in self._day_fields[1:]:
            cross = schema.crosses[field - schema.first_cross_index]
            day_indices = find_indices(day_ids, cross.values[cross.source_fields.index(day_field)])
            ids, has_day = schema.ids[field], day_indices >= 0
            counts = features.counts[features.id_indexer.find_indices(ids[1:])]
            coefficients = np.append(0, has_day * decays[day_indices] * counts)
            is_unseen = np.append(True, has_day & ~is_known[day_indices])
            self._add_imputation(field, ids, coefficients, is_unseen)

    def _add_imputation(
        self, field: int, ids: np.ndarray, coefficients: np.ndarray, is_unseen: np.ndarray
    ) -> None:
        features = self._model.features
        indices = features.id_indexer.find_indices(ids)
        if (is_source := (indices >= 0) & (coefficients > 0)).any():
            targets = np.append(
                features.fallbacks[features.fields == field], indices[(indices >= 0) & is_unseen]
            )
            normalized = coefficients[is_source] / coefficients[is_source].sum()
            self._imputations.append(_Imputation(targets, indices[is_source], normalized))

    def has_unseen_days(self, id_counts: IdCounts) -> bool:
        """Return whether `id_counts` has a day that the model is not trained on."""
        if not self._imputations:
            return False
        known_ids = self._model.features.ids[self._imputations[0].sources]
        return not np.isin(id_counts.ids[id_counts.fields == self._day_fields[0]], known_ids).all()

    def impute_weights(self, weights: np.ndarray, calibrates: bool = True) -> None:
        """Set the fallbacks and the features of the unseen days in `weights`."""
        if not self._imputations:
            return
        tensors, loss = self._model.layout.tensors, self._model.spec.loss
        for tensor in (tensor for tensor in tensors.values() if tensor.indexed_by == "feature"):
            for targets, sources, coefficients in self._imputations:
                mean = np.einsum("d,d...->...", coefficients, tensor.read_rows(weights, sources))
                tensor.write_rows(weights, np.repeat(mean[None], len(targets), axis=0), targets)
        if calibrates and not (loss.has_identity_link or loss.is_ranking) and "linear" in tensors:
            self._calibrate_weights(weights)

    def _calibrate_weights(self, weights: np.ndarray) -> None:
        """Shift unseen days to the known days' mean rate, which their mean logit underestimates."""
        model, linear = self._model.replace_weights(weights), self._model.layout.tensors["linear"]
        (known_rows, unseen_rows), targets = self._synthetic_rows, self._imputations[0].targets

        def shift_targets(step: float) -> None:
            linear.write_rows(
                weights, linear.read_rows(weights, targets) + np.float32(step), targets
            )

        rate = model.spec.loss.predict(model.score_chunk(known_rows).scores).mean()
        scores = model.score_chunk(unseen_rows).scores
        shift_targets(1)
        if (score_per_step := (model.score_chunk(unseen_rows).scores - scores).mean()) > 0:
            shift_targets(fit_score_shift(model.spec.loss, scores, rate) / score_per_step - 1)

    @cached_property
    def _synthetic_rows(self) -> tuple[Chunk, Chunk]:
        """Rows that sample each field by frequency: once on known days, once on an unseen day."""
        features, random = self._model.features, np.random.default_rng(0)
        order, field_count = np.argsort(features.first_fields, kind="stable"), len(features.fields)
        counts = (features.counts * ~features.is_fallback)[order]
        ends = np.cumsum(np.bincount(features.first_fields[order], counts, field_count))
        offsets = random.random((_SYNTHETIC_ROW_COUNT, field_count)) * np.diff(ends, prepend=0)
        ids = features.ids[order[np.searchsorted(np.cumsum(counts), ends - offsets)]]
        _, known_days, coefficients = self._imputations[0]
        quantiles = (np.arange(_SYNTHETIC_ROW_COUNT) + 0.5) / _SYNTHETIC_ROW_COUNT
        sampled_days = known_days[np.searchsorted(np.cumsum(coefficients)[:-1], quantiles)]
        ids[:, features.fields == self._day_fields[0]] = features.ids[sampled_days, None]
        unseen_ids = np.where(np.isin(features.fields, self._day_fields), np.uint64(2**64 - 1), ids)
        starts, fields = np.arange(len(ids) + 1) * field_count, np.tile(features.fields, len(ids))

        def build_chunk(ids: np.ndarray) -> Chunk:
            entries = Entries(starts, fields, ids.flatten(), np.ones(ids.size, np.float32))
            return Chunk(entries, None, None, lambda _: "a typical row")

        return build_chunk(ids), build_chunk(unseen_ids)
