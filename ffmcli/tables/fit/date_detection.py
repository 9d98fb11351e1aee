"""Detection of date columns and their formats."""

import re

import numpy as np

from ffmcli.tables.fields.parsing import dates
from ffmcli.tables.fields.parsing.utc_offsets import UtcOffsets, read_utc_offsets
from ffmcli.tables.fit.sample import compute_row_fraction, count_sorted_numbers
from ffmcli.tables.read.cells import Cells, Values

_TIME_NAME = re.compile(r"time|date|stamp|epoch|\b(ts|dt|at|day|hour|created|updated)\b")
_DAY_NAME = re.compile(
    r"\b(date|datetime|datum|day|dt|timestamp|created|updated|at|on|when)$|^date\b"
)
_DATE_TEXT = re.compile(r"\d[-/.]\w+[-/.]\d|\d:\d\d|\d,? \d{4}|[a-z]\.? \d{4}|\d[T _]\d{4}")
_TEN_YEARS = 3.2e8  # seconds


def detect_text_formats(values: Values) -> list[str]:
    """Return the best text date formats: none if `values` are not dates, and two if ambiguous."""
    if not _DATE_TEXT.search(values.text[:1000].tobytes().decode(errors="ignore")):
        return []
    fractions = {
        date_format: _compute_date_fraction(values, date_format)
        for date_format in dates.TEXT_FORMATS
    }
    best = [
        date_format
        for date_format, fraction in fractions.items()
        if fraction >= max(*fractions.values(), 0.95)
    ]
    return best[:1] if "year first" in best else best


def detect_numeric_format(name: str, cells: Cells) -> str | None:
    """Return the format of dates that are stored as numbers, or None."""
    values, has_time_name = cells.values, bool(_TIME_NAME.search(name))
    numbers, _ = count_sorted_numbers(values)
    if len(numbers) < (1 if has_time_name else 20):
        return None
    if has_time_name and numbers[-1] > 0:
        numbers = numbers[numbers > 0]  # 0 means "never"
    low, high = numbers[0], numbers[-1]
    for date_format in sorted(
        dates.DIGIT_FORMATS, key=lambda date_format: "hour" in name and "hh" not in date_format
    ):
        size = 10 ** len(date_format)
        first, last = (0.19 * size, 0.21 * size) if "YYYY" in date_format else (size / 10, size)
        if first <= low and high < last and _compute_date_fraction(values, date_format) >= 0.99:
            return date_format
    for date_format, ticks in dates.UNIX_TICKS.items():
        in_range = low >= (3e8 if has_time_name else 8e8) * ticks and high < 2.2e9 * ticks
        # Generated ids also have 19 digits and increase with time, but do not end in zeros.
        may_be_ids = ticks > 10**6 and values.text.tobytes().count(b"000\n") < len(numbers)
        if in_range and (
            has_time_name
            or (not may_be_ids and _are_timestamps(values.numbers[cells.codes] / ticks))
        ):
            return date_format
    is_serial = (
        _DAY_NAME.search(name) and dates.SERIAL_RANGE[0] <= low and high < dates.SERIAL_RANGE[1]
    )
    return dates.SERIAL_FORMAT if is_serial else None


def find_utc_offsets(values: Values, date_format: str) -> UtcOffsets:
    """Return the distinct UTC offsets of `values`, ordered by the latest day that has each."""
    if date_format not in dates.TEXT_FORMATS:
        return ()
    days = dates.parse_datetimes(values, date_format).days
    offsets = read_utc_offsets(values)[np.argsort(-days, kind="stable")]
    return tuple(dict.fromkeys(offsets[~np.isnan(offsets)].astype(int).tolist()))[::-1]


def _are_timestamps(seconds: np.ndarray) -> bool:
    """Distinguish Unix times from large counts by a short span, sorted order or a daily cycle."""
    seconds = seconds[np.isfinite(seconds)]
    span, ascending_fraction = np.ptp(seconds), np.mean(np.diff(seconds) >= 0)
    hours = np.bincount((np.unique(seconds) // 3600 % 24).astype(int), minlength=24)
    # The chi-squared statistic of uniform hours has a mean of 23.
    has_daily_cycle = np.sum((hours - hours.mean()) ** 2) > 80 * hours.mean()
    is_round = not (seconds % 1000).any()
    return (
        span > 86400
        and not is_round
        and (span < _TEN_YEARS or ascending_fraction > 0.9 or has_daily_cycle)
    )


def _compute_date_fraction(values: Values, date_format: str) -> float:
    days, hours = dates.parse_datetimes(values, date_format)
    return compute_row_fraction(values, ~(np.isnan(days) & np.isnan(hours)))
