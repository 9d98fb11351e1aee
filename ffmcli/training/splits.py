"""Splits of the training rows into hold-outs and folds that resemble future rows."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ffmcli.config.messages import escape_unprintable, format_setting, log_info, quote_text, warn
from ffmcli.config.table_options import format_time
from ffmcli.data.dataset import Dataset
from ffmcli.data.scans import KeyCounts, count_keys, iter_rows, read_labels, sample_adjacent_rows
from ffmcli.data.selection import (
    BY_LIST,
    BY_POSITION,
    BY_TIME,
    Selection,
    find_time_cutoff,
    get_holdout_fraction,
    select_latest_rows,
    select_range,
)
from ffmcli.errors import UsageError
from ffmcli.training.cost import SMALL_DATA_ROWS, get_cost_ratio
from ffmcli.training.data import TrainingData
from ffmcli.training.request import Splitter

_MAX_MIXED_DUPLICATES = 4  # more equal rows with different labels do not count as duplicates
_MAX_EXCLUDED_FRACTION = 0.3  # of the rows, as duplicates of held-out rows
_MIN_RUN_LENGTH, _MIN_RUN_COUNT = 20, 200  # in a file sorted by user; sessions are shorter


class Split(NamedTuple):
    train: Selection
    valid: Selection
    description: str = ""
    valid_fraction: float = 0  # of all rows
    end_time: float = math.inf  # the time before which all training rows lie
    excludes_duplicates: bool = False  # for a fold; see `exclude_duplicates`

    @property
    def is_by_time(self) -> bool:
        return self.end_time < math.inf

    def may_overlap(self, other: "Split") -> bool:
        """Return False only if the two certainly have no validation row in common."""
        first, second = self.valid, other.valid
        are_comparable = first.mode == second.mode and first.mode in (BY_POSITION, BY_TIME)
        return not are_comparable or max(first.low, second.low) < min(first.high, second.high)


def get_hold_out(data: TrainingData, fold: Split | None = None) -> Split | None:
    """Return the request's one hold-out, or None if it needs none or has too few rows.

    With `fold`, both sides of the split are among that fold's training rows.
    """
    hold_out = data.compute_once(_choose_hold_out) if data.request.needs_hold_out else None
    if not (hold_out and fold):
        return hold_out
    split = _split_fold(data, exclude_duplicates(data, fold), hold_out)
    return split and split._replace(description="a hold-out from the fold's training rows")


def report_hold_out(split: Split | None) -> None:
    if split:
        log_info(f"No validation data: the losses are those of {split.description}.")


def _choose_hold_out(data: TrainingData) -> Split | None:
    """Hold out the latest or the last rows, or random rows if the last are not representative."""
    row_count, seed = data.stats.row_count, data.request.settings.seed
    if not (fraction := get_holdout_fraction(row_count)):
        return None
    if not data.request.hold_out and (
        suggested := data.load_rows().suggest_hold_out(fraction, seed)
    ):
        return Split(suggested[0].get_complement(), *suggested, fraction)
    if valid := select_latest_rows(times := _get_split_times(data), fraction):
        assert data.schema and data.schema.time
        column, date_format, _ = data.schema.time
        description = (
            f"the latest {100 * (times >= valid.low).mean():.2g}% of the rows, whose "
            f"{quote_text(column)} is {format_time(valid.low, date_format)} or later"
        )
        return Split(valid.get_complement(), valid, description, fraction, valid.low)

    reason = _find_random_split_reason(data)
    while True:
        valid = select_range(row_count, seed, reason is not None, 1 - fraction, 1)
        keys, duplicate_count = _find_duplicates(data, valid)
        if duplicate_count < _MAX_EXCLUDED_FRACTION * row_count or fraction * row_count < 100:
            break
        fraction /= 2
    position = "the last" if reason is None else "a random"
    description = f"{position} {100 * fraction:.2g}% of the rows{reason or ''}"
    if duplicate_count:
        description += (
            f". Meanwhile {duplicate_count:,} other rows are left out, as they repeat those"
        )
    return Split(valid.get_complement()._replace(excluded_keys=keys), valid, description, fraction)


def _split_fold(data: TrainingData, fold: Split, hold_out: Split) -> Split | None:
    """Hold out `hold_out.valid_fraction` of a fold's training rows, if that is possible."""
    if fold.valid.mode == BY_LIST:
        return _split_listed_rows(data, fold.train.row_mask, hold_out.valid_fraction)
    if not fold.is_by_time:
        fraction = hold_out.valid_fraction * (1 - (fold.valid.high - fold.valid.low))
        return _split_adjacent_range(data, fold.train, fraction)
    times = _get_split_times(data)
    if (start := find_time_cutoff(times[times < fold.end_time], hold_out.valid_fraction)) is None:
        return None
    fraction = hold_out.valid_fraction * float(np.mean(times < fold.end_time))
    return _split_by_time(start, fold.end_time)._replace(valid_fraction=fraction)


def _split_by_time(start: float, end: float) -> Split:
    return Split(Selection(BY_TIME, high=start), Selection(BY_TIME, start, end), end_time=start)


def _split_adjacent_range(data: TrainingData, rows: Selection, fraction: float) -> Split | None:
    """Split `rows`, which lie outside a range, by holding out the adjacent `fraction` of the data.

    Both sides remain ranges, so that a cluster's workers can select them.
    """
    if rows.low >= 1 - rows.high:
        low, high = round(rows.low - fraction, 12), rows.low
        train = rows._replace(low=low)
    else:
        low, high = rows.high, round(rows.high + fraction, 12)
        train = rows._replace(high=high)
    valid = rows._replace(low=low, high=high).get_complement()
    if not len(_count_row_keys(data, valid).keys):
        return None
    keys = np.union1d(rows.excluded_keys, _find_duplicates(data, valid)[0])
    return Split(train._replace(excluded_keys=keys), valid, valid_fraction=fraction)


def _split_listed_rows(data: TrainingData, is_listed: np.ndarray, fraction: float) -> Split | None:
    """Hold out `fraction` of the listed rows, by the rules of `_choose_hold_out`."""
    indices, end_time, has_times = np.flatnonzero(is_listed), math.inf, len(_get_split_times(data))
    times = data.load_rows().map_datasets(_read_times)[0] if has_times else np.empty(0)
    listed_times = times[is_listed & ~np.isnan(times)] if len(times) else times
    if (start := find_time_cutoff(np.sort(listed_times), fraction)) is not None:
        indices, end_time = indices[times[indices] >= start], start
    else:
        if _find_random_split_reason(data) is not None:
            indices = np.random.default_rng(data.request.settings.seed).permutation(indices)
        indices = indices[round((1 - fraction) * len(indices)) :]
    if not len(indices):
        return None
    is_held_out = np.isin(np.arange(len(is_listed)), indices)
    split = Split(
        Selection(BY_LIST, row_mask=is_listed & ~is_held_out),
        Selection(BY_LIST, row_mask=is_held_out),
        valid_fraction=float(is_held_out.mean()),
        end_time=end_time,
        excludes_duplicates=start is None,
    )
    return exclude_duplicates(data, split)


def _read_times(dataset: Dataset) -> np.ndarray:
    return np.concatenate([rows.times for rows, _ in iter_rows(dataset, Selection())])


def iter_extra_hold_outs(data: TrainingData, split: Split) -> Iterator[Split]:
    """For small data, yield up to four further ranges. Each also excludes the previous ones."""
    is_small = (
        data.stats.row_count < SMALL_DATA_ROWS and data.stats.entry_count < 50 * SMALL_DATA_ROWS
    )
    has_trees = data.schema and data.schema.forest  # which were fitted on the further ranges
    if split.valid.mode != BY_POSITION or not is_small or has_trees or data.request.cluster:
        return
    rows = split.train
    for _ in range(4 if get_cost_ratio(data.stats, data.request.settings) < 4 else 2):
        # Exclude only the duplicates of an enclosing fold.
        rows = rows._replace(excluded_keys=split.valid.excluded_keys)
        if not (adjacent := _split_adjacent_range(data, rows, split.valid_fraction)):
            return
        yield adjacent
        rows = adjacent.train


def exclude_duplicates(data: TrainingData, fold: Split) -> Split:
    """Remove duplicates of a fold's validation rows from its training rows, if it requires that.

    The keys that identify duplicates depend on the crosses, so they are computed just before use.
    """
    if not fold.excludes_duplicates:
        return fold
    keys, duplicate_count = _find_duplicates(data, fold.valid)
    if duplicate_count >= 0.9 * data.stats.row_count * (1 - fold.valid_fraction):
        return fold  # the data has few distinct rows
    return fold._replace(train=fold.train._replace(excluded_keys=keys))


def list_folds(data: TrainingData) -> list[Split]:
    folds = data.request.folds
    assert folds
    if data.schema and data.schema.forest:
        raise UsageError(
            f"{format_setting('folds')} would overrate {format_setting('trees')}, which are "
            f"fitted on every fold. Use {format_setting('valid')}."
        )
    if not isinstance(folds, int):
        return _list_splitter_folds(data, folds)
    if folds > data.stats.row_count:
        raise UsageError(f"{format_setting('folds')} takes at most one fold for each row")
    return list(_iter_folds(data, folds))


def _iter_folds(data: TrainingData, count: int) -> Iterator[Split]:
    """Yield `count` folds. By time, they cover the later half and follow their training rows."""
    settings, times = data.request.settings, _get_split_times(data)
    starts = {find_time_cutoff(times, (count - index) / count / 2) for index in range(count)}
    if len(bounds := [*sorted(start for start in starts if start is not None), math.inf]) > count:
        assert data.schema and data.schema.time
        for start, end in pairwise(bounds):
            description = f"the rows from {format_time(start, data.schema.time.date_format)} on"
            yield _split_by_time(start, end)._replace(description=description)
        return
    if len(times) and times[0] < times[-1]:
        assert data.schema and data.schema.time
        warn(
            f"{quote_text(data.schema.time.column)} has too few times for {count} folds that each "
            "follow their training rows. These folds ignore it, so their metrics may be optimistic."
        )
    is_compatible = settings.preset.has_contiguous_folds  # with libffm and xLearn
    reason = None if is_compatible else _find_random_split_reason(data)
    description = "consecutive rows" if reason is None else f"random rows{reason}"
    for index in range(count):
        low, high = index / count, (index + 1) / count
        valid = select_range(data.stats.row_count, settings.seed + 1, reason is not None, low, high)
        yield Split(
            valid.get_complement(),
            valid,
            description,
            1 / count,
            excludes_duplicates=not is_compatible,
        )


def _list_splitter_folds(data: TrainingData, splitter: Splitter) -> list[Split]:
    """Return the folds of `splitter`, which receives the labels and groups but no columns."""
    (labels,), (folds, groups) = data.load_rows().map_datasets(read_labels), splitter

    def select_rows(indices: Any) -> Selection:
        is_listed = np.zeros(len(labels), bool)
        is_listed[indices] = True
        if not is_listed.any():
            raise ValueError("a fold has no rows")
        return Selection(BY_LIST, row_mask=is_listed)

    try:
        if hasattr(folds, "split"):
            arguments = {} if groups is None else {"groups": groups}
            folds = folds.split(np.zeros((len(labels), 1)), labels, **arguments)
        return [Split(select_rows(train), select_rows(valid), "as given") for train, valid in folds]
    except (IndexError, TypeError, ValueError) as error:
        problem = f"{format_setting('folds')} cannot split the {len(labels):,} rows"
        raise UsageError(f"{problem}: {escape_unprintable(str(error))}") from error


def _get_split_times(data: TrainingData) -> np.ndarray:
    """Return a sorted sample of the rows' times, which is empty if splits ignore the time."""
    ignores_time = data.request.hold_out == "random"
    return data.schema.sampled_times if data.schema and not ignores_time else np.empty(0)


def _find_random_split_reason(data: TrainingData) -> str | None:
    """Return a clause that says why the last rows are not representative, or None if they are.

    The last rows suit both a chronological log and a shuffled file, and are never optimistic.
    """
    if data.request.hold_out:
        return "" if data.request.hold_out == "random" else None
    samples, row_count = data.load_rows().map_datasets(sample_adjacent_rows), data.stats.row_count
    labels, repeated_fields = map(np.concatenate, zip(*samples, strict=True))
    steps = np.diff(labels)
    reversal_count, mean_squared_step = min((steps < 0).sum(), (steps > 0).sum()), np.mean(steps**2)
    if reversal_count <= max(len(labels) / 2000, 2) and mean_squared_step < labels.var() / 2:
        return ", as they are sorted by their labels"
    if mean_squared_step < labels.var():  # consecutive rows share their labels, as in sessions
        return None
    fields, repeat_counts = np.unique(repeated_fields, return_counts=True)
    run_counts = row_count * (1 - repeat_counts / len(labels))
    all_fields, value_counts = np.unique(data.stats.id_counts.fields, return_counts=True)
    value_counts = value_counts[np.searchsorted(all_fields, fields)]
    # In a sort key, each value forms one run. A day's run is long, and a session's is short.
    has_single_runs = run_counts < 1.5 * value_counts + row_count / 100
    key_sizes = value_counts[
        (value_counts > 2) & has_single_runs & (repeat_counts > len(labels) / 2)
    ]
    if len(key_sizes) and _MIN_RUN_COUNT <= key_sizes.min() <= row_count / _MIN_RUN_LENGTH:
        return ", as they are sorted by a field such as the user"
    return None


def _count_row_keys(
    data: TrainingData, rows: Selection, keys: np.ndarray | None = None
) -> KeyCounts:
    return KeyCounts.merge(data.load_rows().map_datasets(count_keys, rows, keys))


def _find_duplicates(data: TrainingData, held_out: Selection) -> tuple[np.ndarray, int]:
    """Return the keys of held-out rows that have duplicates elsewhere, and the duplicate count."""
    inside = _count_row_keys(data, held_out)
    if not len(inside.keys):
        return inside.keys, 0
    outside = _count_row_keys(data, held_out.get_complement(), inside.keys)
    inside = KeyCounts._make(column[np.isin(inside.keys, outside.keys)] for column in inside)
    total = KeyCounts.merge([inside, outside])
    has_one_label = (total.min_labels == total.max_labels) & (
        total.row_counts <= data.stats.row_count / 100
    )
    is_duplicate = has_one_label | (total.row_counts <= _MAX_MIXED_DUPLICATES)
    return outside.keys[is_duplicate], int(outside.row_counts[is_duplicate].sum())
