"""UTC offsets, so that an instant has one encoding however it is written.

A column that had one offset in training, or two that differ by daylight saving time, is in one time
zone: a time with any other offset is converted to it. A column that had more offsets holds each
row's local time, which cannot be recovered from another offset, so it is read as written.
"""

import math
from collections.abc import Sequence

import numpy as np

from ffmcli.config.messages import format_list, quote_text, warn
from ffmcli.kernels.jit import inline, kernel
from ffmcli.tables.read.cells import Values

UtcOffsets = tuple[int, ...]  # in minutes; the offset of the latest time comes last

_COLON, _PLUS, _MINUS, _SPACE, _ZERO, _NINE, _T, _Z, _G, _U, _A, _P, _M = b":+- 09TZGUapm"
_POINT, _COMMA = b".,"
_DAYLIGHT_SAVING_MINUTES = 60


def read_utc_offsets(values: Values) -> np.ndarray:
    """Return each value's offset in minutes, or NaN if it has none."""
    offsets = np.empty(len(values.keys))
    _fill_utc_offsets(values.text, values.starts, offsets)
    return offsets


def compute_shift(offset: float, fitted_offsets: UtcOffsets) -> float:
    """Return the minutes to add to a time with `offset` to convert it to the fitted time zone."""
    is_one_zone = max(fitted_offsets) - min(fitted_offsets) <= _DAYLIGHT_SAVING_MINUTES
    return fitted_offsets[-1] - offset if is_one_zone and _is_unseen(offset, fitted_offsets) else 0


def check_utc_offset(offset: float, fitted_offsets: UtcOffsets, column: str) -> None:
    """Warn if a time with `offset` cannot be converted to the local time of training."""
    if len(fitted_offsets) > 1 and _is_unseen(offset, fitted_offsets):
        warn(
            f"Column {quote_text(column)} has the UTC offset {format_utc_offset(offset)}, but "
            f"training had {format_list(fitted_offsets, format_utc_offset)}, so its hours may "
            "differ from those of training. Write each time with its local offset."
        )


def format_utc_offset(minutes: float) -> str:
    return "{}{:02.0f}:{:02.0f}".format("-" if minutes < 0 else "+", *divmod(abs(minutes), 60))


def _is_unseen(offset: float, fitted_offsets: UtcOffsets) -> bool:
    return not math.isnan(offset) and offset not in fitted_offsets


@kernel
def _fill_utc_offsets(text: np.ndarray, starts: np.ndarray, offsets: np.ndarray) -> None:
    for index in range(len(offsets)):
        offsets[index] = parse_utc_offset(text, starts[index], starts[index + 1] - 1)


@inline
def parse_utc_offset(text: Sequence[int] | np.ndarray, start: int, end: int) -> float:
    """Return the minutes of the `Z`, `UTC`, `+0100` or `GMT-08:00` after the clock, or NaN."""
    index = start + 1
    while index < end and not (text[index] in (_COLON, _T) and _ZERO <= text[index - 1] <= _NINE):
        index += 1
    index += 1
    while index < end and (
        _ZERO <= text[index] <= _COLON or text[index] in (_POINT, _COMMA, _SPACE)
    ):
        if text[index - 1] == _SPACE and text[index] != _SPACE:  # a date follows the clock
            return math.nan
        index += 1
    if index + 2 < end and text[index] | 32 in (_A, _P) and text[index + 1] | 32 == _M:
        index += 3
    is_utc = index + 1 == end and text[index] == _Z
    if index + 2 < end and text[index] in (_G, _U) and _T in (text[index + 1], text[index + 2]):
        is_utc, index = True, index + 3
    if index >= end or text[index] not in (_PLUS, _MINUS):
        return 0.0 if is_utc else math.nan
    sign, number, digit_count = -1 if text[index] == _MINUS else 1, 0, 0
    while index + 1 < end and _ZERO <= text[index + 1] <= _COLON:
        index += 1
        if text[index] != _COLON:
            number, digit_count = 10 * number + int(text[index] & 15), digit_count + 1
    hours, minutes = divmod(number, 100) if digit_count > 2 else (number, 0)
    is_valid = 0 < digit_count <= 4 and hours <= 14 and minutes < 60
    return float(sign * (60 * hours + minutes)) if is_valid else math.nan
