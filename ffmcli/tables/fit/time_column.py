"""Detection of the event time column, as opposed to dates such as a birthday or an upload date."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from ffmcli.config.messages import format_list, format_setting, quote_text
from ffmcli.config.table_options import NONE
from ffmcli.errors import DataError, UsageError
from ffmcli.tables.fields.parsing.dates import TimeColumn
from ffmcli.tables.fit.date_detection import find_utc_offsets
from ffmcli.tables.fit.infer import detect_date_formats, split_column_name
from ffmcli.tables.fit.sample import compute_row_fraction, is_determined_by
from ffmcli.tables.read.block import Block

_EVENT_TIME_NAME = re.compile(
    r"((event|click|impression|request|log|view|order|purchase|transaction|invoice|visit|rating|"
    r"review|sale|flight|fl|unix|local|utc) ?)?(time ?stamp|date ?time|time|date|day|hour|ts|dt|ds)"
    r"( (utc|local|ms|hour))?"
)
_OTHER_TIME_NAME = re.compile(
    r"birth|\b(dob|born)\b|upload|publish|releas|sign ?up|regist|join|launch|founded|expir|"
    r"\b(since|due|first|last|hired?|built|opened)\b|(account|user|item|profile) creat"
)
_MAX_SPAN_DAYS = 30 * 365
_DATE_COMPONENT = re.compile(r"(.* )?(year|quarter|month|week|day|hour|hr|minute|yyyy|mm|dd|hh)")


def is_time_name(column: str) -> bool:
    """Return whether `column` is a conventional name for the time of an event."""
    return bool(_EVENT_TIME_NAME.fullmatch(split_column_name(column)))


def read_time_column(column: str, block: Block) -> TimeColumn:
    """Return the `TimeColumn` for a `column` that the user named. It must hold dates or numbers."""
    name, cells = split_column_name(column), block.get_cells(column)
    date_formats = detect_date_formats(name, cells) or detect_date_formats("time", cells)
    if (
        len(date_formats) == 1
        or compute_row_fraction(cells.values, ~np.isnan(cells.values.numbers)) > 0.9
    ):
        date_format = date_formats[0] if date_formats else ""
        time_column = TimeColumn(column, date_format, find_utc_offsets(cells.values, date_format))
        if not np.isnan(time_column.read_times(block)).all():
            return time_column
    reason = "nothing shows whether the day or the month comes first" if date_formats[1:] else ""
    raise DataError(
        f"{block.header.source}: {format_setting('time_column', column)} needs dates or numbers, "
        f"but {reason or f'it holds {quote_text(cells.decode_cell(0))}'}; write dates like "
        "2024-01-31"
    )


class AmbiguousTimeError(UsageError):
    """An error for a table in which several columns could be the event time."""


def find_time(
    columns: Sequence[str], block: Block, partition_columns: Collection[str] = ()
) -> TimeColumn | None:
    """Return the event time among `columns` of a sample whose rows are in table order.

    Of several candidates, choose the only one with a conventional name, or the earliest if the
    table is sorted by it; otherwise raise AmbiguousTimeError. Columns with nearly equal times count
    as one.
    """
    candidates = {
        candidate: candidate.read_times(block)
        for column in columns
        if (candidate := _read_candidate(column, block))
    }
    in_files = [
        time_column for time_column in candidates if time_column.column not in partition_columns
    ]
    # Sort by resolution, finest first, and then by mean time.
    ranked = sorted(
        in_files or candidates,
        key=lambda time_column: (
            _has_only_days(candidates[time_column]),
            np.nanmean(candidates[time_column]),
        ),
    )
    ranked = [time_column for time_column in ranked if is_time_name(time_column.column)] or ranked
    if not ranked:
        return None
    if all(_is_same_time(candidates[other], candidates[ranked[0]]) for other in ranked):
        return ranked[0]
    for time_column in ranked:
        times = candidates[time_column]
        is_earliest = all(np.mean(np.floor(times) > candidates[other]) <= 0.01 for other in ranked)
        if is_earliest and _is_sorted(times):
            return time_column
    names = [time_column.column for time_column in ranked]
    raise AmbiguousTimeError(
        f"{block.header.source}: the time of a row may be {format_list(names, separator=' or ')}, "
        "and it decides which rows are held out. Name the time of the event, as in "
        f"{format_setting('time_column', names[0])}, or give {format_setting('time_column', NONE)}"
    )


def is_time_duplicate(column: str, time: TimeColumn, block: Block) -> bool:
    """Return whether a partition key, such as `dt` or `month`, only repeats the rows' time."""
    if column == time.column:
        return False
    if candidate := _read_candidate(column, block):
        return bool(np.nanmedian(np.abs(candidate.read_times(block) - time.read_times(block))) < 2)
    return bool(_DATE_COMPONENT.fullmatch(split_column_name(column)))


def _read_candidate(column: str, block: Block) -> TimeColumn | None:
    name, cells = split_column_name(column), block.get_cells(column)
    if _OTHER_TIME_NAME.search(name) or len(date_formats := detect_date_formats(name, cells)) != 1:
        return None
    candidate = TimeColumn(column, date_formats[0], find_utc_offsets(cells.values, date_formats[0]))
    times = candidate.read_times(block)
    if np.isnan(times).mean() > (0.5 if is_time_name(column) else 0.1):
        return None
    if is_time_name(column) or _is_sorted(times):
        return candidate
    is_too_long = np.ptp(np.nanquantile(times, [0.01, 0.99])) > _MAX_SPAN_DAYS
    return None if is_too_long or _is_attribute(times, column, block) else candidate


def _is_sorted(times: np.ndarray) -> bool:
    steps = np.diff(times[~np.isnan(times)])
    return bool(min((steps < 0).sum(), (steps > 0).sum()) <= 0.02 * np.count_nonzero(steps))


def _has_only_days(times: np.ndarray) -> bool:
    return not (times % 1 > 0).any()


def _is_same_time(times: np.ndarray, others: np.ndarray) -> bool:
    """Return whether the difference varies by at most 1% of the span, plus rounding to days."""
    differences = (times - others)[~np.isnan(times - others)]
    if not len(differences):
        return False
    rounding = _has_only_days(times) != _has_only_days(others)
    span = np.ptp(np.nanquantile(others, [0.01, 0.99]))
    return bool(np.ptp(np.quantile(differences, [0.01, 0.99])) <= rounding + span / 100)


def _is_attribute(times: np.ndarray, column: str, block: Block) -> bool:
    """Return whether another column determines `times`, as a user id determines a birthday."""
    return any(
        # A minimum distance of 2 ignores adjacent rows, which may belong to one session.
        is_determined_by(np.nan_to_num(times), block.get_cells(other).codes, 2)
        and not detect_date_formats(split_column_name(other), block.get_cells(other))
        for other in set(block.header.names) - {column}
    )
