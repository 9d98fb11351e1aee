"""Parsing dates and times, and extracting the components that make useful categories.

A time is read as written, except as `utc_offsets` describes. A Unix time is read in UTC.
"""

import datetime
import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ffmcli.config.messages import quote_text
from ffmcli.kernels.intrinsics import to_int64
from ffmcli.kernels.jit import inline, kernel
from ffmcli.tables.fields.parsing.utc_offsets import UtcOffsets, compute_shift, read_utc_offsets
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.cells import Cells, Values, read_spans, read_strings

COMPONENTS = ("day", "weekday", "month", "hour", "quarter_hour")
TEXT_FORMATS = ("year first", "day first", "month first")
UNIX_TICKS = {
    "Unix seconds": 1,
    "Unix milliseconds": 10**3,
    "Unix microseconds": 10**6,
    "Unix nanoseconds": 10**9,
}
DIGIT_FORMATS = ("YYYYMMDD", "YYMMDDhh", "YYYYMMDDhh", "YYYYMMDDhhmm", "YYYYMMDDhhmmss")
SERIAL_FORMAT = "a spreadsheet's day numbers"
FORMATS = (*TEXT_FORMATS, *UNIX_TICKS, *DIGIT_FORMATS, SERIAL_FORMAT)
# By format: the ticks per second, the modulus of the time digits, and the implied century.
_NUMBER_FORMATS = {
    **{name: (ticks, 0, 0) for name, ticks in UNIX_TICKS.items()},
    "YYYYMMDD": (0, 1, 0),
    "YYMMDDhh": (0, 10**2, 2000),
    "YYYYMMDDhh": (0, 10**2, 0),
    "YYYYMMDDhhmm": (0, 10**4, 0),
    "YYYYMMDDhhmmss": (0, 10**6, 0),
    SERIAL_FORMAT: (0, 0, 0),
}
SERIAL_RANGE = 25569, 62094  # the serial numbers of 1970 and 2070

_COLON, _SLASH, _A, _M, _P = b":/amp"
_MAX_TIME_LENGTH = len("10:24:09 PM")
_STEPS_PER_HOUR = {"hour": 1, "quarter_hour": 4}
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_EPOCH = datetime.date(1970, 1, 1)
LAST_DAY = (datetime.date.max - _EPOCH).days
_DATE_TOKEN = r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"\[?(?:(?:{'|'.join(_WEEKDAYS)})[a-z]*,? )?"
    rf"{_DATE_TOKEN}[-/., ]+{_DATE_TOKEN}[-/., ]+{_DATE_TOKEN}[T,.: ]*",
    re.IGNORECASE | re.ASCII,
)
_TIME = r"\d\d?:\d\d[\d:.]*(?: ?[AaPp][Mm])?"
# Other layouts, each with a template that rewrites it as a date followed by hh:mm.
_LAYOUTS = {
    re.compile(r"(\d{4})(\d\d)(\d\d)(?:T|[ _](?=\d{6}))(\d\d):?(\d\d).*"): r"\1-\2-\3 \4:\5",
    re.compile(r"(\d{4}-\d\d-\d\d)[T _](\d\d)\.?(\d\d).*"): r"\1 \2:\3",
    # Tue Nov 14 22:24:09 2023
    re.compile(rf"([^:]+) ({_TIME})(?: [^\s:]+| [+-]\d\d:\d\d)? (\d{{4}})"): r"\1 \3 \2",
    re.compile(rf"({_TIME}),? (?:- )?(\w[^:]*\d)"): r"\2 \1",  # 22:24 14/11/2023
}
_PLACEHOLDER_DAY = (datetime.date(2099, 1, 1) - _EPOCH).days  # later dates stand for "never"


class ParsedDatetimes(NamedTuple):
    """The date and time of each distinct value of a column, or NaN where it has none."""

    days: np.ndarray  # since 1970
    hours: np.ndarray  # including the fraction


def parse_datetimes(values: Values, date_format: str) -> ParsedDatetimes:
    """Parse `values` in one of FORMATS. Every text format also accepts unambiguous dates."""
    if date_format in TEXT_FORMATS:
        return _parse_texts(values, date_format)
    datetimes = ParsedDatetimes(*np.empty((2, len(values.numbers))))
    _fill_from_numbers(values.numbers, _NUMBER_FORMATS[date_format], datetimes)
    return datetimes


def parse_datetime(text: str, date_format: str) -> tuple[float, float]:
    """Return the day and the hours of one cell, like `parse_datetimes` but without normalizing."""
    if date_format not in TEXT_FORMATS:
        is_decimal = text.isascii() and text.replace(".", "", 1).isdigit()
        return _parse_number(float(text) if is_decimal else math.nan, *_NUMBER_FORMATS[date_format])
    date_end, hours = _parse_time(encoded := text.encode(errors="replace"), 0, len(encoded))
    day = _parse_day(encoded[:date_end].decode().strip(), date_format)
    if day != day and (rewritten := _rewrite_layout(text)):
        return parse_datetime(rewritten, date_format)
    return day, math.nan if date_end and day != day else hours


def _rewrite_layout(text: str) -> str | None:
    """Return `text` in the standard layout, or None if it matches none of _LAYOUTS."""
    matches = ((pattern.fullmatch(text), template) for pattern, template in _LAYOUTS.items())
    return next((match.expand(template) for match, template in matches if match), None)


def add_minutes(days: Any, hours: Any, minutes: Any) -> tuple[Any, Any]:
    """Return the days and the hours after adding `minutes`, for scalars or arrays."""
    total = np.rint(60 * hours) + minutes
    return days + total // 1440, total % 1440 / 60


def compute_component(component: str, days: Any, hours: Any) -> Any:
    """Return `component` as an ordinal. Only arithmetic is used, so ONNX tensors work too."""
    if component in _STEPS_PER_HOUR:
        return hours * _STEPS_PER_HOUR[component] // 1
    if component != "month":
        return days if component == "day" else (days + 3) % 7
    # Centuries and years start on 1 March here, so that a leap day ends them.
    in_century = (4 * (days + 719_468) + 3) % 146_097 // 4
    in_year = (4 * in_century + 3) % 1461 // 4
    return ((5 * in_year + 2) // 153 + 2) % 12


def extract_component(block: Block, source: "TimeColumn", component: str) -> Cells:
    """Return `component` of the dates in `source` as cells whose numbers are its ordinals."""
    cells = block.get_cells(source.column)
    days, hours = _get_datetimes(block, source)
    hours = np.where(np.isnan(hours), 0 * days, hours)  # midnight is often saved as a date
    with np.errstate(invalid="ignore"):
        numbers = compute_component(component, days, hours)
    return make_component_cells(component, numbers, cells.values.is_missing).take_rows(cells.codes)


def make_component_cells(component: str, numbers: np.ndarray, is_missing: np.ndarray) -> Cells:
    distinct, indices = np.unique(numbers, return_inverse=True)
    names = [format_component(component, number) for number in distinct.tolist()]
    cells = read_strings([*names, ""], np.where(is_missing, len(names), indices))
    cells.values.numbers[cells.codes] = numbers
    return cells


class TimeColumn(NamedTuple):
    """The column that holds each row's time."""

    column: str
    date_format: str  # one of FORMATS, or empty if the column's numbers count as days
    utc_offsets: UtcOffsets = ()

    def read_times(self, block: Block) -> np.ndarray:
        """Return each row's time in days since 1970. A placeholder such as 9999-12-31 is NaN."""
        codes, values = block.get_cells(self.column)
        if not self.date_format:
            return np.where(np.abs(values.numbers) < 1e15, values.numbers, np.nan)[codes]
        days, hours = _get_datetimes(block, self)
        return (np.where(days < _PLACEHOLDER_DAY, days, np.nan) + np.nan_to_num(hours) / 24)[codes]


def _get_datetimes(block: Block, source: TimeColumn) -> ParsedDatetimes:
    if source not in block.memo:
        cells = block.get_cells(source.column)
        days, hours = _parse_any_format(block, cells, source.column, source.date_format)
        offsets = read_utc_offsets(cells.values) if source.utc_offsets else np.empty(0)
        for offset in np.unique(offsets).tolist():
            if minutes := compute_shift(offset, source.utc_offsets):
                indices = np.flatnonzero((offsets == offset) & ~np.isnan(hours))
                days[indices], hours[indices] = add_minutes(days[indices], hours[indices], minutes)
        block.memo[source] = ParsedDatetimes(days, hours)
    return block.memo[source]


def format_day(day: float) -> str:
    """Format a count of days since 1970 as an ISO date."""
    return str(np.datetime64(int(day), "D"))


@lru_cache(1 << 16)
def format_component(component: str, number: float) -> str:
    if number != number:
        return "unreadable"
    if component == "quarter_hour":
        return f"{number // 4:02.0f}:{number % 4 * 15:02.0f}"
    names = {"weekday": _WEEKDAYS, "month": _MONTHS}.get(component)
    return (
        names[int(number)]
        if names
        else format_day(number)
        if component == "day"
        else f"{number:.0f}"
    )


def _parse_any_format(block: Block, cells: Cells, column: str, date_format: str) -> ParsedDatetimes:
    """Parse `cells`. Dates in another order than `date_format` must be unambiguous in `block`."""
    datetimes = parse_datetimes(cells.values, date_format)
    unparsed = np.isnan(datetimes.days) & np.isnan(datetimes.hours) & ~cells.values.is_missing
    if not unparsed.any():
        return datetimes
    if date_format == SERIAL_FORMAT:  # a spreadsheet saves a formatted cell as text
        from_texts = _parse_texts(cells.values, "year first")
        return ParsedDatetimes(*np.where(unparsed, from_texts, datetimes))
    if date_format not in TEXT_FORMATS:
        return datetimes
    serials = cells.values.numbers[~cells.values.is_missing]
    if ((serials >= SERIAL_RANGE[0]) & (serials < SERIAL_RANGE[1])).all():
        return parse_datetimes(cells.values, SERIAL_FORMAT)
    candidates = [_parse_texts(cells.values, candidate) for candidate in TEXT_FORMATS[1:]]
    is_reordered = unparsed & ~np.isnan([candidate.days for candidate in candidates]).all(axis=0)
    if not is_reordered.any():
        return datetimes
    matching = [
        candidate for candidate in candidates if not np.isnan(candidate.days[is_reordered]).any()
    ]
    if date_format == "year first" and len(matching) == 1:
        return matching[0]
    block.reject_rows(
        is_reordered[cells.codes],
        lambda row: (
            f"the date {quote_text(cells.decode_cell(row))} in column {quote_text(column)} is not "
            f"written {date_format}, as the schema's were, so day and month are ambiguous; write "
            "dates like 2024-01-31"
        ),
    )
    return datetimes


@kernel
def _fill_from_numbers(
    numbers: np.ndarray, date_format: tuple[int, int, int], datetimes: ParsedDatetimes
) -> None:
    for index in range(len(numbers)):
        datetimes.days[index], datetimes.hours[index] = _parse_number(numbers[index], *date_format)


@inline
def _parse_number(
    number: float, ticks: int, time_modulus: int, century: int
) -> tuple[float, float]:
    if not 0 < number < (1e19 if ticks else 1e17):
        return math.nan, math.nan
    if ticks:
        day, seconds = divmod(number // ticks, 86400)
        return day if day <= LAST_DAY else math.nan, seconds / 3600
    if not time_modulus:  # days since 1899-12-30, and the time as a fraction, rounded to the minute
        minutes = np.rint((number - SERIAL_RANGE[0]) * 1440) if 60 < number < LAST_DAY else math.nan
        return minutes // 1440, minutes % 1440 / 60
    date, time = divmod(int(number), time_modulus)
    day = _compute_day(century + date // 10_000, date // 100 % 100, date % 100)
    hour = time * 100 // time_modulus if time_modulus > 1 else math.nan
    if hour > 23 or number % 1 > 0 or day != day:
        return math.nan, math.nan
    return day, hour + min(time * 10_000 // time_modulus % 100, 59) / 60


def _parse_texts(values: Values, date_format: str) -> ParsedDatetimes:
    """Parse times in a kernel, and the dates before them, which repeat, in Python."""
    starts = values.starts[:-1]
    date_ends, hours = np.empty_like(starts), np.empty(len(starts))
    _fill_times(values, date_ends, hours)
    dates = read_spans(values.text, starts, date_ends, ".")
    distinct_days = [_parse_day(name, date_format) for name in dates.values.decode_texts()]
    days = np.array(distinct_days)[dates.codes]
    hours[np.isnan(days) & (date_ends > starts)] = np.nan
    unparsed = np.flatnonzero(np.isnan(days) & (values.lengths > _MAX_TIME_LENGTH)).tolist()
    names = values.decode_texts() if unparsed else []
    rewritten = {index: text for index in unparsed if (text := _rewrite_layout(names[index]))}
    if rewritten:
        codes, others = read_strings([*rewritten.values()], np.arange(len(rewritten)))
        indices = list(rewritten)
        days[indices], hours[indices] = np.array(_parse_texts(others, date_format))[:, codes]
    return ParsedDatetimes(days, hours)


@kernel
def _fill_times(values: Values, date_ends: np.ndarray, hours: np.ndarray) -> None:
    for index in range(len(hours)):
        date_ends[index], hours[index] = _parse_time(
            values.text, values.starts[index], values.starts[index + 1] - 1
        )


@inline
def _parse_time(text: Sequence[int] | np.ndarray, start: int, end: int) -> tuple[int, float]:
    """Return the length of the date, and the time in hours. The hour precedes the first colon."""
    colon = start
    while colon < end and (text[colon] != _COLON or _is_after_year(text, start, colon)):
        colon += 1
    if not start < colon < end - 2:
        return end, math.nan
    tens, hour = (
        _parse_digit(text[colon - 2]) if colon > start + 1 else -1,
        _parse_digit(text[colon - 1]),
    )
    high, low = _parse_digit(text[colon + 1]), _parse_digit(text[colon + 2])
    if min(hour, high, low) < 0 or high > 5:
        return end, math.nan
    hour, suffix = hour + 10 * max(tens, 0), colon + 3
    while suffix < end and text[suffix] | 32 != _M:
        suffix += 1
    meridiem = to_int64(text[suffix - 1]) | 32
    if suffix < end and meridiem in (_A, _P):
        hour = hour % 12 + 12 * (meridiem == _P)
    return colon - 2 + (tens < 0), hour + (10 * high + low) / 60 if hour < 24 else math.nan


@inline
def _is_after_year(text: Sequence[int] | np.ndarray, start: int, index: int) -> bool:
    """Return whether the colon at `index` follows a year, as in `14/Nov/2023:22:24:09`."""
    return (
        index >= start + 5
        and text[index - 5] == _SLASH
        and min(_parse_digit(text[index - 3]), _parse_digit(text[index - 2])) >= 0
    )


@inline
def _parse_digit(byte: int) -> int:
    return int(byte) & 15 if 48 <= byte <= 57 else -1


@lru_cache(1 << 16)
def _parse_day(text: str, date_format: str) -> float:
    if not (match := _DATE.fullmatch(text)):
        return np.nan
    first, second, third = match.groups()
    if first.isalpha():
        month, day, year = first, second, third
    elif len(first) == 4:
        year, month, day = first, second, third
    elif (
        second.isalpha()
        or date_format == "day first"
        or (date_format == "year first" and "." in text)
    ):
        day, month, year = first, second, third
    elif date_format == "month first":
        month, day, year = first, second, third
    else:
        return np.nan
    if month[:3].title() in _MONTHS:
        month = str(_MONTHS.index(month[:3].title()) + 1)
    if not (year + month + day).isdigit() or len(year) not in (2, 4):
        return np.nan
    century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
    return _compute_day(century + int(year), int(month), int(day))


@inline
def _compute_day(year: int, month: int, day: int) -> float:
    """Return the days since 1970, or NaN if the date does not exist."""
    first = _compute_month_start(year, month)
    if (
        1 <= year <= 9999
        and 1 <= month <= 12
        and 1 <= day <= _compute_month_start(year, month + 1) - first
    ):
        return float(first + day - 1)
    return math.nan


@inline
def _compute_month_start(year: int, month: int) -> int:
    year, month = divmod(12 * year + month - 3, 12)  # from March, so that a leap day comes last
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 - 719_468
