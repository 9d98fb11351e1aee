"""The kernel that parses libffm and libsvm text."""

from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from ffmcli.config import limits
from ffmcli.data.chunk import NO_GROUP, Entries
from ffmcli.data.labels import FLOAT32_MAX, LABEL_WORDS
from ffmcli.kernels.digits import (
    get_digit,
    get_power_of_ten,
    read_double,
    read_eight_digits,
    read_float,
    read_unsigned,
)
from ffmcli.kernels.intrinsics import get_element, load_eight_bytes, set_element, shift_right
from ffmcli.kernels.jit import inline, kernel

_COLON, _NEWLINE, _RETURN, _SPACE, _POINT = b":\n\r ."
_SEPARATORS = sum(1 << byte for byte in b" \t,")
_ROW_ENDS = sum(1 << byte for byte in b"\n\r#")
_TOKEN_ENDS = _SEPARATORS | _ROW_ENDS
_BOM = int.from_bytes(b"\xef\xbb\xbf", "little")
_LABEL_ENDS = _TOKEN_ENDS | 1 << _COLON
_WORDS = tuple(
    (int.from_bytes(word.encode(), "little"), len(word), label)
    for word, label in (
        LABEL_WORDS | dict.fromkeys(("nan", "na", "null", "none", "?"), np.nan)
    ).items()
)
_QID = int.from_bytes(b"qid:", "little")
_UNIT_VALUE = int.from_bytes(b":1 ", "little")


class ParseErrorCode(IntEnum):
    NONE = 0
    LABEL = 1
    WEIGHT = 2
    ENTRY = 3
    LONG_ROW = 4


_NONE, _LABEL, _WEIGHT, _ENTRY, _LONG_ROW = map(int, ParseErrorCode)


class RowFormat(NamedTuple):
    """The format that all rows of a file share."""

    has_labels: bool
    has_fields: bool
    allows_missing_labels: bool  # such as `nan`, in rows to predict


class ParseBuffers(NamedTuple):
    """The arrays that the parser fills."""

    entries: Entries
    labels: np.ndarray  # float64 [rows]
    weights: np.ndarray  # float32 [rows]
    text_offsets: np.ndarray  # int64 [rows], the text offset of each row
    groups: np.ndarray  # uint64 [rows], from `qid:`
    optional_columns: np.ndarray  # bool [2]: whether any row has a weight other than 1, or a group

    @classmethod
    def allocate(cls, row_count: int, entry_count: int) -> Self:
        entries = Entries.allocate(np.empty(row_count + 1, np.int64), entry_count)
        entries.starts[0] = 0
        columns = (np.empty(row_count, dtype) for dtype in (float, np.float32, np.int64, np.uint64))
        return cls._make([entries, *columns, np.zeros(2, bool)])


@inline
def _is_one_of(text: np.ndarray, offset: int, byte_set: int) -> bool:
    byte = get_element(text, offset)
    return byte < 64 and shift_right(byte_set, byte) & 1 == 1


@inline
def _skip_separators(text: np.ndarray, offset: int) -> int:
    while _is_one_of(text, offset, _SEPARATORS):
        offset += 1
    return offset


@inline
def _read_label(text: np.ndarray, offset: int, allows_missing: bool) -> tuple[float, int]:
    """Return a label and its end offset. It is NaN if missing, and infinity if malformed."""
    digit = get_digit(text, offset)
    if digit >= 0 and get_element(text, offset + 1) == _SPACE:
        return float(digit), offset + 1
    if digit < 0:
        lower_case = load_eight_bytes(text, offset) | 0x2020202020
        for word, length, label in _WORDS:
            is_word = lower_case & (1 << 8 * length) - 1 == word
            if is_word and _is_one_of(text, offset + length, _LABEL_ENDS):
                return label if allows_missing or label == label else np.inf, offset + length
    label, end = read_double(text, offset)
    return label if label == label else np.inf, end


@inline
def _read_field(text: np.ndarray, offset: int) -> tuple[np.uint64, int]:
    """Parse a field. Fields follow a predictable pattern, so branches beat `read_unsigned`."""
    field, end = get_digit(text, offset), offset + 1
    while field >= 0 and end < offset + 4:
        if get_element(text, end) == _COLON:
            return np.uint64(field), end
        digit = get_digit(text, end)
        field, end = 10 * field + digit if digit >= 0 else -1, end + 1
    return read_unsigned(text, offset)


@inline
def _read_value(text: np.ndarray, offset: int) -> tuple[np.float32, int]:
    """Parse a value as `read_float` does, with a fast path for those like 1 and 0.25."""
    digit = get_digit(text, offset)
    value, end = float(digit), offset + 1
    if get_element(text, end) == _POINT:
        decimals, digit_count = read_eight_digits(text, end + 1)
        if digit_count:
            scale = get_power_of_ten(digit_count)
            value, end = (value * scale + decimals) / scale, end + 1 + digit_count
    if digit >= 0 and _is_one_of(text, end, _TOKEN_ENDS):
        return np.float32(value), end
    return read_float(text, offset)


@inline
def _read_entries(
    text: np.ndarray, offset: int, has_fields: bool, entries: Entries, count: int
) -> tuple[bool, int, int]:
    """Append a row's entries. Return whether all are valid, the offset and the new entry count."""
    while True:
        if get_digit(text, offset) < 0:
            offset = _skip_separators(text, offset)
            if _is_one_of(text, offset, _ROW_ENDS):
                return True, offset, count
        token_offset, field = offset, np.uint64(0)
        if has_fields:
            field, end = _read_field(text, offset)
            if end == offset or get_element(text, end) != _COLON:
                return False, token_offset, count
            offset = end + 1
        feature, end = read_unsigned(text, offset)
        if end == offset or get_element(text, end) != _COLON:
            return False, token_offset, count
        set_element(entries.fields, count, field)
        set_element(entries.ids, count, feature)
        if load_eight_bytes(text, end) & 0xFFFFFF == _UNIT_VALUE:
            set_element(entries.values, count, 1)
            offset, count = end + 3, count + 1
            continue
        value, offset = _read_value(text, end + 1)
        if not (np.isfinite(value) and _is_one_of(text, offset, _TOKEN_ENDS)):
            return False, token_offset, count
        set_element(entries.values, count, value)
        offset, count = offset + (get_element(text, offset) == _SPACE), count + (value != 0)


@inline
def _read_row(
    text: np.ndarray, offset: int, row_format: RowFormat, out: ParseBuffers, row: int
) -> tuple[int, int]:
    """Return an error code and the offset of the invalid token, or of the row's end if valid."""
    token_offset, label, weight, first = offset, 0.0, np.float32(1), out.entries.starts[row]
    if row_format.has_labels:
        label, offset = _read_label(text, offset, row_format.allows_missing_labels)
        if row_format.has_fields and text[offset] == _COLON:
            weight, offset = read_float(text, offset + 1)
        if abs(label) > FLOAT32_MAX or not _is_one_of(text, offset, _TOKEN_ENDS):
            return _LABEL, token_offset
        if not 0 <= weight < np.inf:
            return _WEIGHT, token_offset
    out.groups[row] = NO_GROUP
    group_offset = _skip_separators(text, offset)
    if load_eight_bytes(text, group_offset) & 0xFFFFFFFF == _QID:
        out.groups[row], offset = read_unsigned(text, group_offset + 4)
        if offset == group_offset + 4 or not _is_one_of(text, offset, _TOKEN_ENDS):
            return _ENTRY, group_offset
    is_valid, offset, count = _read_entries(text, offset, row_format.has_fields, out.entries, first)
    if not is_valid:
        return _ENTRY, offset
    if count - first > limits.MAX_ROW_ENTRIES:
        return _LONG_ROW, token_offset
    out.labels[row], out.weights[row], out.text_offsets[row] = label, weight, token_offset
    out.entries.starts[row + 1] = count
    out.optional_columns[0] |= weight != 1
    out.optional_columns[1] |= out.groups[row] != NO_GROUP
    return _NONE, offset


@kernel
def parse_lines(
    text: np.ndarray, offset: int, size: int, row_format: RowFormat, out: ParseBuffers, row: int
) -> tuple[int, int, int, int]:
    """Parse complete, padded lines up to the first malformed one, writing from index `row`.

    Return the error code, the offset of the invalid token, the offset after its line, and the new
    row count.
    """
    error_code = error_offset = 0
    while offset < size and not error_code:
        if load_eight_bytes(text, offset) & 0xFFFFFF == _BOM:
            offset += 3
        offset = _skip_separators(text, offset)
        if not _is_one_of(text, offset, _ROW_ENDS):
            error_code, offset = _read_row(text, offset, row_format, out, row)
            error_offset, row = offset, row + (not error_code)
        while text[offset] != _NEWLINE and text[offset] != _RETURN:
            offset += 1
        offset += 1
    return error_code, error_offset, offset, row
