"""Detection of columns that differ from the data on which a model or a schema was fitted."""

from typing import Any, NamedTuple

import numpy as np

from ffmcli.config.messages import escape_unprintable, format_list, log_info, warn
from ffmcli.data.features import UNSEEN, FeatureMapping
from ffmcli.data.id_counts import IdCounts, sum_by_group
from ffmcli.kernels.jit import kernel
from ffmcli.models.names import DisplayNames
from ffmcli.models.trained import TrainedModel

# The column indices of a matrix of counts, which has one row per field.
ENTRIES, MISSING, UNSEEN_ENTRIES = range(3)

# Fewer rows may come from a single request, so they are not representative.
_MIN_ROWS = 20
# A column with more distinct values holds ids, for which new values are normal.
_MAX_CATEGORY_COUNT = 200
_MAX_LISTED_FIELDS = 8
_UNIT_COUNTS = np.empty(0, np.int64)


class Baseline(NamedTuple):
    """The expected statistics of each field. NaN means unknown."""

    names: list[str]
    missing_fractions: np.ndarray  # as a fraction of the rows
    # As a fraction of the values. It is also NaN if all values are expected to be unseen.
    unseen_fractions: np.ndarray
    distinct_counts: np.ndarray


def count_marker_ids(
    schema: Any, fields: np.ndarray, ids: np.ndarray, occurrences: np.ndarray = _UNIT_COUNTS
) -> np.ndarray:
    """Count all, missing and unlisted entries per field, using the schema's marker ids."""
    counts = np.zeros((len(schema.reserved_ids), 3), np.int64)
    _accumulate_marker_counts(fields, ids, occurrences, schema.reserved_ids, counts)
    return counts


@kernel
def _accumulate_marker_counts(
    fields: np.ndarray,
    ids: np.ndarray,
    occurrences: np.ndarray,
    marker_ids: np.ndarray,
    counts: np.ndarray,
) -> None:
    for entry in range(len(ids)):
        field, count = fields[entry], occurrences[entry] if len(occurrences) else 1
        if field < len(marker_ids):
            counts[field, ENTRIES] += count
            counts[field, UNSEEN_ENTRIES] += count * (ids[entry] == marker_ids[field, 0])
            counts[field, MISSING] += count * (ids[entry] == marker_ids[field, 1])


def count_by_field(
    model: TrainedModel, status_counts: np.ndarray, *entries: np.ndarray
) -> np.ndarray:
    """Convert `status_counts` to counts of all, missing and unseen entries.

    Both have one row per field of the model, and a last row for unknown fields.
    """
    counts = np.zeros((len(status_counts), 3), np.int64)
    counts[:, ENTRIES] = status_counts.sum(axis=1)
    counts[:, UNSEEN_ENTRIES] = status_counts[:, UNSEEN]
    if model.schema:
        marker_counts = count_marker_ids(model.schema, *entries)[model.features.fields]
        counts[:-1, MISSING] = marker_counts[:, MISSING]
        counts[:-1, UNSEEN_ENTRIES] = np.maximum(
            marker_counts[:, UNSEEN_ENTRIES],
            counts[:-1, UNSEEN_ENTRIES] - marker_counts[:, MISSING],
        )
    return counts


def count_dataset_entries(model: TrainedModel, id_counts: IdCounts) -> np.ndarray:
    """Return the result of `count_by_field` for the id counts of a whole data set."""
    mapping = FeatureMapping.from_counts(id_counts, model.index)
    fields, field_count = mapping.fields, len(model.features.fields)
    fields = np.where((fields < 0) | (fields >= field_count), field_count, fields)
    status_counts = sum_by_group(
        3 * fields + mapping.status, id_counts.counts, 3 * field_count + 3
    ).reshape(-1, 3)
    return count_by_field(model, status_counts, id_counts.fields, id_counts.ids, id_counts.counts)


def compute_model_baseline(model: TrainedModel) -> Baseline:
    """Return the baseline of the model's training data.

    The fraction of values that occurred once estimates that of unseen values (Good-Turing).
    """
    features, row_count = model.features, model.record.row_count
    field_indices, field_count = features.first_fields, len(features.fields)
    entry_counts = sum_by_group(field_indices, features.counts, field_count)
    distinct_counts = sum_by_group(field_indices, None, field_count)
    is_fallback = features.is_fallback
    rare_counts = sum_by_group(field_indices, (features.counts == 1) & ~is_fallback, field_count)
    rare_counts[field_indices[is_fallback]] += features.counts[is_fallback]
    with np.errstate(invalid="ignore", divide="ignore"):
        # An id that occurs in several fields is counted only in the first.
        exclusive_entries = np.where((features.field_of < 0).any(), np.nan, entry_counts)
        missing_fractions = 1 - np.minimum(
            (features.field_counts if len(features.field_counts) else exclusive_entries)
            / row_count,
            1,
        )
        if model.schema:
            marker_counts = count_marker_ids(
                model.schema, features.fields[field_indices], features.ids, features.counts
            )
            _, missing_counts, unlisted_counts = marker_counts[features.fields].T
            missing_fractions = missing_counts / row_count
            entry_counts = entry_counts - missing_counts
            rare_counts = rare_counts + unlisted_counts
        unseen_fractions = np.where(
            model.is_sparse and not model.schema, np.nan, np.minimum(rare_counts / entry_counts, 1)
        )
    if model.schema:
        unseen_fractions[np.isin(features.fields, model.schema.transient_fields)] = np.nan
    if not (row_count and features.has_fields):
        missing_fractions[:] = unseen_fractions[:] = np.nan
    return Baseline(
        DisplayNames(model).fields, missing_fractions, unseen_fractions, distinct_counts
    )


def compute_schema_baseline(schema: Any) -> Baseline:
    distinct_counts = np.array(schema.slot_counts)
    unseen_fractions = np.minimum(distinct_counts / schema.row_count, 1)
    unseen_fractions[schema.transient_fields] = np.nan
    missing_fractions = np.full(len(distinct_counts), np.nan)
    missing_fractions[: len(schema.fields)] = [field.missing_fraction for field in schema.fields]
    return Baseline(schema.field_names, missing_fractions, unseen_fractions, distinct_counts)


def report_model_drift(
    source_name: str,
    row_count: int,
    counts: np.ndarray,
    model: TrainedModel,
    model_name: str = "the model",
) -> None:
    counts = counts.copy()
    if not model.schema:  # a missing value has no entry
        counts[:-1, MISSING] = np.maximum(row_count - counts[:-1, ENTRIES], 0)
        counts[:, ENTRIES] += counts[:, MISSING]
    counts[model.features.constant_fields] = 0  # constant fields do not affect the score
    if counts[:, UNSEEN_ENTRIES].any() or (row_count >= _MIN_ROWS and counts[:, MISSING].any()):
        report_drift(source_name, row_count, counts, compute_model_baseline(model), model_name)


def report_drift(
    source_name: str, row_count: int, counts: np.ndarray, baseline: Baseline, model_name: str
) -> None:
    """Warn about columns that differ greatly from `baseline`, and log smaller differences."""
    present_counts, field_count = counts[:, ENTRIES] - counts[:, MISSING], len(baseline.names)
    missing_fractions = counts[:field_count, MISSING] / row_count
    unseen_fractions = (counts[:, UNSEEN_ENTRIES] / np.maximum(present_counts, 1))[:field_count]

    def describe_unseen(field: int) -> str:
        return (
            f"{escape_unprintable(baseline.names[field])} "
            f"{_format_percent(unseen_fractions[field])}"
        )

    if counts[:, UNSEEN_ENTRIES].any():
        listed_count = np.count_nonzero(unseen_fractions) if field_count > 1 else 0
        ranked_fields = np.argsort(-unseen_fractions, kind="stable")[:listed_count].tolist()
        field_summary = format_list(ranked_fields, describe_unseen, _MAX_LISTED_FIELDS)
        percentage = _format_percent(counts[:, UNSEEN_ENTRIES].sum() / present_counts.sum())
        log_info(
            f"{source_name}: {percentage} of the entries are new to {model_name}"
            f"{field_summary and ': '}{field_summary}."
        )
    if row_count < _MIN_ROWS:
        return
    missing_increase = missing_fractions - baseline.missing_fractions
    is_blank = (missing_increase >= 0.5) | (missing_fractions > 0.99) & (missing_increase >= 0.1)
    is_recoded = (present_counts[:field_count] >= _MIN_ROWS) & (baseline.unseen_fractions < 0.5)
    is_recoded &= unseen_fractions >= np.where(
        (baseline.distinct_counts <= _MAX_CATEGORY_COUNT) & (baseline.unseen_fractions < 0.05),
        0.5,
        0.95,
    )

    def describe_change(field: int) -> str:
        name = escape_unprintable(baseline.names[field])
        if is_recoded[field]:
            expected = baseline.unseen_fractions[field]
            return f"{name}: {unseen_fractions[field]:.0%} unseen, {expected:.0%} expected"
        expected = baseline.missing_fractions[field]
        return f"{name}: {missing_fractions[field]:.0%} missing, {expected:.0%} in training"

    def list_changes(is_listed: np.ndarray) -> str:
        return format_list(
            np.flatnonzero(is_listed).tolist(), describe_change, _MAX_LISTED_FIELDS, "; "
        )

    is_anomalous = is_blank | is_recoded
    if is_anomalous.any():
        warn(
            f"{source_name} has columns that look broken to {model_name}. "
            f"Check how they were made. {list_changes(is_anomalous)}"
        )
    if (has_shifted := ~is_anomalous & (missing_increase > 0.05 + 2 / row_count**0.5)).any():
        log_info(f"{source_name}: {list_changes(has_shifted)}")


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"
