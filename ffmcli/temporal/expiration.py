"""Keeps a model updatable for years, by decaying optimizer state and dropping expired ids."""

from dataclasses import replace

import numpy as np

from ffmcli.config.messages import log_info
from ffmcli.config.settings import Settings
from ffmcli.data.stats import DataStats
from ffmcli.models.record import TrainingRecord
from ffmcli.models.trained import TrainedModel
from ffmcli.temporal.decay import HourCounts
from ffmcli.temporal.unseen_days import has_day_features
from ffmcli.temporal.update_size import get_update_fraction

_ACCUMULATOR_WINDOW_UPDATES, _MIN_ACCUMULATOR_WINDOW_ROWS = 365, 1_000_000
_BIAS_WINDOW_UPDATES = 30
_MIN_EXPIRY_DAYS = 60
_MAX_ELAPSED_DAYS = 30  # in one update: a gap in the log is no evidence that an id has expired
_RETURN_HALF_LIFE_DAYS = 7  # of the histogram of idle times
_MAX_RETURNING_FRACTION = 0.002  # of the entries may have ids idle for over half of the limit
_MAX_SMALL_FIELD_SIZE = 100  # the features of such a field, like the month, never expire


def decay_accumulators(model: TrainedModel, settings: Settings, stats: DataStats) -> None:
    """Limit the sums of squared gradients to a window of updates, so that steps stop shrinking.

    The bias has a much shorter window, so that it follows the click rate, unless day features do.
    """
    decay_rate = min(
        1 / _ACCUMULATOR_WINDOW_UPDATES, stats.row_count / _MIN_ACCUMULATOR_WINDOW_ROWS
    )
    has_days = has_day_features(model.schema, settings)
    bias_window = _ACCUMULATOR_WINDOW_UPDATES if has_days else _BIAS_WINDOW_UPDATES
    variance = model.spec.loss.get_gradient_variance(stats.labels.mean)
    for name in model.state.keys() & {"adagrad", "rowwise", "ftrl_n"}:
        initial_value, sums = 0 if name == "ftrl_n" else settings.accumulator, model.state[name]
        sums -= initial_value
        sums *= np.float32(1 - decay_rate)
        sums += initial_value
        bias_sums = sums[model.layout.sections[0]]
        excess = np.maximum(
            bias_sums - (1 + initial_value + bias_window * stats.row_count * variance), 0
        )
        bias_sums -= get_update_fraction(stats.row_count, model.record) * excess


def get_elapsed_days(previous: TrainingRecord, current: TrainingRecord) -> float:
    """Return how far an update advanced the log's latest time, or 0 without a time column."""
    if not (previous.hours and current.hours):
        return 0
    start, end = (
        HourCounts.from_lists(record.hours).find_latest_time() for record in (previous, current)
    )
    return min(max(end - start, 0), _MAX_ELAPSED_DAYS)


def _count_entries_by_idle_days(model: TrainedModel, previous: TrainedModel) -> np.ndarray:
    """Return the histogram of recent entries by how long their feature had been idle.

    It decays with elapsed time, so that many small updates are equivalent to one large update.
    """
    entries = model.features.counts.copy()
    entries[: len(previous.features)] -= previous.features.counts
    idle_days = np.zeros(len(entries), np.int64)
    idle_days[: len(previous.features.idle_days)] = previous.features.idle_days
    history = np.array(previous.record.entries_by_idle_days)
    decay = 0.5 ** (get_elapsed_days(previous.record, model.record) / _RETURN_HALF_LIFE_DAYS)
    histogram = np.bincount(idle_days, entries.clip(0), len(history))
    histogram[: len(history)] += decay * history
    return np.trim_zeros(histogram.round(3), "b")


def drop_expired_ids(model: TrainedModel, previous: TrainedModel) -> TrainedModel:
    """Drop the ids that have been idle twice as long as nearly any id that returned."""
    features, histogram = model.features, _count_entries_by_idle_days(model, previous)
    model.record = replace(model.record, entries_by_idle_days=tuple(histogram.tolist()))
    tail_sums = np.cumsum(histogram[::-1])
    limit = max(2 * np.sum(tail_sums > _MAX_RETURNING_FRACTION * histogram.sum()), _MIN_EXPIRY_DAYS)
    if features.idle_days.max(initial=0) < limit:
        return model
    field_sizes = np.bincount(features.first_fields)[features.first_fields]
    is_expired = (
        (features.idle_days >= limit)
        & (field_sizes > _MAX_SMALL_FIELD_SIZE)
        & ~features.is_fallback
    )
    is_expired[features.numbers] = is_expired[features.constants] = False
    if not is_expired.any():
        return model
    log_info(f"Dropping {is_expired.sum():,} features that have not occurred for {limit} days.")
    pruned = model.take_features(np.flatnonzero(~is_expired))
    if model.schema:
        from ffmcli.tables.encode.schema_json import serialize_schema

        pruned.schema_json = serialize_schema(model.schema.drop_ids(features.ids[is_expired]))
    return pruned
