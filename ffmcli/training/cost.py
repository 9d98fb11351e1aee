"""The cost model. It counts work instead of timing it, so that its decisions are reproducible."""

import math
from collections.abc import Sequence

from ffmcli.config.messages import format_setting, log_info
from ffmcli.config.settings import MODEL_WITHOUT_FIELDS, Settings
from ffmcli.data.rows import QUAD
from ffmcli.data.stats import DataStats
from ffmcli.models.record import ValidationPoint
from ffmcli.models.registry import get_model_definition
from ffmcli.models.trained import TrainedModel
from ffmcli.system.resources import resolve_thread_count

SMALL_DATA_ROWS = 20_000  # with fewer, the validation curve is noisy and an epoch is cheap
LARGE_DATA_ROWS = 500_000  # with more, the validation curve is smooth and validating is expensive

# Approximate times on one core.
_SECONDS_PER_VALIDATION, _SECONDS_PER_ENTRY_READ = 1e-3, 2e-8
_SECONDS_PER_TILE = 2e-8
_SECONDS_PER_UNCACHED_TILE = 1e-7  # if the weights far exceed the CPU caches

_CHEAP_EPOCH_PAIRS = 10_000_000  # rows * (entries per row)²
_WIDE_ROW_FIELDS = 150


def estimate_tiles_per_row(stats: DataStats, factors: int) -> float:
    quad_count = math.ceil(stats.field_count / QUAD)
    entries_per_field = max(stats.entry_count / stats.row_count / stats.field_count, 1)
    return entries_per_field * (2 + quad_count * (quad_count + 1) / 2 * math.ceil(factors / QUAD))


def estimate_training_seconds(stats: DataStats, row_count: float, factors: int) -> float:
    return row_count * estimate_tiles_per_row(stats, factors) * _SECONDS_PER_TILE


def estimate_trial_seconds(
    stats: DataStats, valid_row_count: int, history: Sequence[ValidationPoint], factors: int
) -> float:
    """Return the time to read the rows of `stats` and to train and validate along `history`."""
    row_count = history[-1].epoch * stats.row_count + len(history) * valid_row_count / 2
    return (
        estimate_training_seconds(stats, row_count, factors)
        + len(history) * _SECONDS_PER_VALIDATION
        + stats.entry_count * _SECONDS_PER_ENTRY_READ
    )


def get_cost_ratio(stats: DataStats, settings: Settings) -> float:
    """Return an epoch's cost relative to a cheap one, at least 1, below `SMALL_DATA_ROWS` rows.

    Small data gets many extra epochs against validation noise. If a model weighs each pair of
    fields, wide rows make those epochs expensive, and this ratio reduces their number.
    """
    if stats.row_count >= SMALL_DATA_ROWS or not get_model_definition(settings.model).needs_fields:
        return 1
    return max(stats.entry_count**2 / stats.row_count / _CHEAP_EPOCH_PAIRS, 1)


def report_cost(model: TrainedModel, row_count: int, settings: Settings) -> None:
    """Report the time per epoch if the rows have so many field pairs that training is slow."""
    tile_count, field_count = model.layout.total_cost, model.features.field_densities.sum()
    seconds = (
        tile_count * row_count * _SECONDS_PER_UNCACHED_TILE / resolve_thread_count(settings.threads)
    )
    if field_count > _WIDE_ROW_FIELDS and tile_count > 5 * field_count and seconds > 1:
        duration = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} minutes"
        log_info(
            f"A row has about {field_count:,.0f} fields, and {settings.model.upper()} weighs every "
            f"pair of them, so expect some {duration} for each epoch. "
            f"{format_setting('model', MODEL_WITHOUT_FIELDS)} is many times faster on such rows."
        )
