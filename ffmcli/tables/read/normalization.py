"""Normalization of cell text to one form per value: ` 3 `, `3.0` and `3,00` all become `3`."""

import re
import string

import numpy as np

from ffmcli.kernels.intrinsics import get_element
from ffmcli.kernels.jit import inline

MAX_GROWTH_BYTES = 48  # the maximum number of bytes that normalization adds to a cell

# The style "codes" distinguishes `1.10` from `1.1` and `+44` from `44`. The style "ledger" reads
# `12-` as negative.
NUMBER_STYLES = ("", "codes", "ledger")
_CODES, _LEDGER = 1, 2

_SPACE, _NEWLINE, _RETURN, _ZERO, _NINE = b" \n\r09"
_POINT, _COMMA, _MINUS, _PLUS, _PERCENT, _OPEN_PARENTHESIS, _E = b".,-+%(e"
_MAX_PLAIN_EXPONENT = 30
_MAX_NUMBER = 1e100  # larger values are only placeholders, and would overflow sums
_MAX_KEYWORD_BYTES = 7  # the longest word for a missing value, boolean or infinity
_LETTER, _SPACE_OR_NON_ASCII = 1, 2
_UNICODE_MINUS_LAST_BYTE = "\N{MINUS SIGN}".encode()[-1]


def _pack_words(*words: str) -> tuple[int, ...]:
    return tuple(int.from_bytes(word.encode(), "big") for word in words)


def _make_byte_mask(text: str) -> np.ndarray:
    return np.isin(np.arange(256), list(text.encode()))


MISSING_WORDS = (  # in any letter case
    *("na", "n/a", "n.a.", "nan", "nat", "null", "(null)", "none", "<na>", "\\n", "?", "-"),
    *("#n/a", "#na", "#value!", "#div/0!", "#num!", "#ref!"),
)
_MISSING = _pack_words(*MISSING_WORDS)
_BOOLEANS = _pack_words("true", "false")
_INFINITIES = _pack_words("inf", "+inf", "-inf")
_IS_NUMBER_PREFIX = _make_byte_mask("+-\N{MINUS SIGN}($€£¥ ")
_IS_NUMBER_SUFFIX = _make_byte_mask("%)$€£¥ ")
_BYTE_CLASSES = np.where(
    (np.arange(256) <= _SPACE) | (np.arange(256) > 127),
    _SPACE_OR_NON_ASCII,
    _LETTER * _make_byte_mask(re.sub("[eE]", "", string.ascii_letters)),
)
_IS_DIGIT_SEPARATOR = _make_byte_mask(".,' ")


@inline
def is_normalized_word(data: np.ndarray, start: int, end: int) -> bool:
    """Test quickly for cells that `normalize_cell` would only copy, such as most hashes."""
    byte_classes = 0
    for i in range(start, end):
        byte_classes |= get_element(_BYTE_CLASSES, get_element(data, i))
    return byte_classes == _LETTER and end - start > _MAX_KEYWORD_BYTES


@inline
def normalize_cell(
    data: np.ndarray, start: int, end: int, rules: tuple[int, int], output: np.ndarray, offset: int
) -> tuple[int, float]:
    """Normalize `data[start:end]` into `output[offset:]`. Return the end, and the number or NaN.

    A missing cell becomes empty, and a line break becomes a space. `rules` holds the thousands
    separator and an index into NUMBER_STYLES. `output` needs a capacity of twice the cell's length
    plus MAX_GROWTH_BYTES.
    """
    thousands_separator, style = rules
    while start < end and data[start] <= _SPACE:
        start += 1
    while start < end and data[end - 1] <= _SPACE:
        end -= 1
    word = 0
    if end - start <= _MAX_KEYWORD_BYTES:
        for i in range(start, end):
            word = word << 8 | (data[i] | 32 if 65 <= data[i] <= 90 else data[i])
    if start == end or word in _MISSING:
        return offset, np.nan
    is_debit = style == _LEDGER and data[end - 1] == _MINUS
    number_end, number = _normalize_number(
        data, start, end - is_debit, thousands_separator, output, offset
    )
    if is_debit:
        number = -abs(number)
    elif style == _CODES and (data[start] == _PLUS or (data[end - 1] == _ZERO and number % 1 > 0)):
        number = np.nan
    elif number_end > offset:
        return number_end, number
    if word in _INFINITIES:
        number = -np.inf if data[start] == _MINUS else np.inf
    lower_case_bit = 32 if word in _BOOLEANS else 0
    for i in range(start, end):
        if data[i] != _RETURN:
            output[offset] = _SPACE if data[i] == _NEWLINE else data[i] | lower_case_bit
            offset += 1
    return offset, number


@inline
def _normalize_number(
    data: np.ndarray,
    start: int,
    end: int,
    thousands_separator: int,
    output: np.ndarray,
    offset: int,
) -> tuple[int, float]:
    """Write a number in positional notation. Keep leading zeros, because `007` is a code.

    Nothing is written for text, or for numbers such as `$5` and `12e3`, whose notation may be the
    only difference between two categories.
    """
    scratch_offset = offset + end - start + MAX_GROWTH_BYTES
    is_negative, is_plain, shift, sign_count = False, True, 0, 0
    while start < end and _IS_NUMBER_PREFIX[data[start]]:
        is_sign = data[start] == _MINUS or data[start] == _PLUS
        is_negative |= (
            data[start] == _MINUS
            or data[start] == _OPEN_PARENTHESIS
            or data[start] == _UNICODE_MINUS_LAST_BYTE
        )
        sign_count += is_sign
        is_plain &= is_sign
        start += 1
    while start < end and _IS_NUMBER_SUFFIX[data[end - 1]]:
        shift -= 2 * (data[end - 1] == _PERCENT)
        is_plain = False
        end -= 1
    stop = start
    while stop < end and (_ZERO <= data[stop] <= _NINE or _IS_DIGIT_SEPARATOR[data[stop]]):
        stop += 1
    exponent = _parse_exponent(data, stop, end)
    if sign_count > 1 or abs(exponent) > 308:
        return offset, np.nan
    digit_count, point = _collect_digits(
        data, start, stop, thousands_separator if stop == end else 0, output, scratch_offset
    )
    if digit_count == 0:
        return offset, np.nan
    if stop < end and (
        abs(exponent) > _MAX_PLAIN_EXPONENT or (digit_count == point and data[stop + 1] > 47)
    ):
        is_plain = False
    point += exponent + shift
    while digit_count > max(point, 1) and output[scratch_offset + digit_count - 1] == _ZERO:
        digit_count -= 1
    number = _parse_digits(output, scratch_offset, digit_count, point)
    if not number:
        is_negative, point = False, point if stop == end else 1
    if is_plain:
        if is_negative:
            output[offset] = _MINUS
            offset += 1
        for index in range(min(point - 1, 0), max(digit_count, point) if number else max(point, 0)):
            if index == point:
                output[offset] = _POINT
                offset += 1
            output[offset] = output[scratch_offset + index] if 0 <= index < digit_count else _ZERO
            offset += 1
    return offset, -number if is_negative else number


@inline
def _parse_exponent(data: np.ndarray, start: int, end: int) -> int:
    """Return the exponent of a suffix such as `e-5`, 0 if it is empty, or 999 if it is invalid."""
    if start == end:
        return 0
    has_sign = start + 1 < end and (data[start + 1] == _MINUS or data[start + 1] == _PLUS)
    if data[start] | 32 != _E or not 1 <= end - start - 1 - has_sign <= 3:
        return 999
    exponent = 0
    for i in range(start + 1 + has_sign, end):
        if not _ZERO <= data[i] <= _NINE:
            return 999
        exponent = exponent * 10 + (data[i] & 15)
    return -exponent if data[start + 1] == _MINUS else exponent


@inline
def _collect_digits(
    data: np.ndarray,
    start: int,
    end: int,
    thousands_separator: int,
    output: np.ndarray,
    offset: int,
) -> tuple[int, int]:
    """Copy the digits. Return their count (0 if malformed) and how many precede the point."""
    decimal_index, point_count, comma_count = end, 0, 0
    for i in range(start, end):
        if data[i] == _POINT or data[i] == _COMMA:
            decimal_index = i
            point_count += data[i] == _POINT
            comma_count += data[i] == _COMMA
    if decimal_index < end:
        separator = data[decimal_index]
        may_group = (
            end - decimal_index == 4 and 0 < decimal_index - start <= 3 and data[start] != _ZERO
        )
        if (point_count if separator == _POINT else comma_count) > 1:
            if separator == _POINT and thousands_separator != _POINT:  # such as 192.168.100.200
                return 0, 0
            decimal_index = end
        elif may_group and separator == thousands_separator:
            decimal_index = end
    digit_count, point, group_length, is_grouped = 0, -1, 0, False
    for i in range(start, end):
        if _ZERO <= data[i] <= _NINE:
            output[offset + digit_count] = data[i]
            digit_count += 1
            group_length += 1
        elif i == decimal_index and (group_length == 3 or not is_grouped):
            point, is_grouped = digit_count, False
        elif i < decimal_index and (group_length == 3 or (0 < group_length < 3 and not is_grouped)):
            group_length, is_grouped = 0, True
        else:
            return 0, 0
    return (
        0 if is_grouped and group_length != 3 else digit_count,
        digit_count if point < 0 else point,
    )


@inline
def _parse_digits(digits: np.ndarray, offset: int, count: int, point: int) -> float:
    mantissa = 0
    for i in range(offset, offset + count):
        if mantissa < 10**17:
            mantissa = mantissa * 10 + (digits[i] & 15)
            point -= 1
    scale = 10.0 ** min(abs(point), 308)
    return min(mantissa * scale, _MAX_NUMBER) if point > 0 else mantissa / scale
