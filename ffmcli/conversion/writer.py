"""Formatting of sparse rows as libffm text."""

import numpy as np

from ffmcli.data.chunk import Chunk, Entries
from ffmcli.kernels.digits import MAX_FLOAT_BYTES, write_float, write_unsigned
from ffmcli.kernels.intrinsics import count_trailing_zeros, get_element, set_element
from ffmcli.kernels.jit import inline, kernel

_COLON, _SPACE, _NEWLINE, _ONE, _ZERO = b": \n10"
# The digits of 0 to 9999, one per byte, with the leading digit in the lowest byte.
_FOUR_DIGITS = sum(np.arange(10**4) // 10 ** (3 - index) % 10 << 8 * index for index in range(4))


def format_rows(chunk: Chunk) -> memoryview:
    """Return a line `label[:weight] field:id:value ...` for each row. Weights require labels."""
    entries, empty = chunk.entries, np.empty(0, np.float32)
    labels = (empty if chunk.labels is None else chunk.labels).astype(float)
    weights = empty if chunk.weights is None or chunk.labels is None else chunk.weights
    max_key_digits = sum(len(str(keys.max(initial=0))) for keys in (entries.fields, entries.ids))
    capacity = len(entries.ids) * (max_key_digits + 4) + 4 * MAX_FLOAT_BYTES * len(chunk)
    out = np.empty(capacity + MAX_FLOAT_BYTES * np.count_nonzero(entries.values != 1), np.uint8)
    return out[: _write_rows(entries, labels, weights, out)].data


@inline
def _write_value(out: np.ndarray, offset: int, value: float) -> int:
    """Write 7 digits, so 3.7 is not 3.70000005, or 9 from 1e7 up, so integers stay exact."""
    return write_float(out, offset, value, 7 if abs(value) < 1e7 else 9)


@inline
def _write_key(out: np.ndarray, offset: int, key: int) -> int:
    """Write `key` and a colon, without branching on the digit count from 3 to 8 digits."""
    if key < 100:  # most fields
        digits = get_element(_FOUR_DIGITS, key) >> 16 + 8 * (key < 10) | 0x3030
        set_element(out, offset, digits)
        set_element(out, offset + 1, digits >> 8)
        offset += 1 + (key >= 10)
    elif key >= 10**8:
        offset = write_unsigned(out, offset, key)
    else:
        high, low = divmod(np.uint32(key), np.uint32(10**4))
        digits = get_element(_FOUR_DIGITS, high) | get_element(_FOUR_DIGITS, low) << 32
        leading_zeros = min(count_trailing_zeros(digits) >> 3, 7)
        digits = (digits | 0x3030303030303030) >> 8 * leading_zeros
        for index in range(8):
            set_element(out, offset + index, digits >> 8 * index)
        offset += 8 - leading_zeros
    set_element(out, offset, _COLON)
    return offset + 1


@kernel
def _write_rows(entries: Entries, labels: np.ndarray, weights: np.ndarray, out: np.ndarray) -> int:
    offset = 0
    for row in range(len(entries.starts) - 1):
        line_start = offset
        if len(labels):
            label = labels[row]
            is_float32 = np.float32(label) == label
            offset = (
                _write_value(out, offset, label)
                if is_float32
                else write_float(out, offset, label, 15)
            )
            if len(weights):
                out[offset] = _COLON
                offset = _write_value(out, offset + 1, weights[row])
            out[offset] = _SPACE
            offset += 1
        for entry in range(entries.starts[row], entries.starts[row + 1]):
            offset = _write_key(out, offset, get_element(entries.fields, entry))
            offset = _write_key(out, offset, get_element(entries.ids, entry))
            value = get_element(entries.values, entry)
            set_element(out, offset, _ONE)
            offset = offset + 1 if value == 1 else _write_value(out, offset, value)
            set_element(out, offset, _SPACE)
            offset += 1
        if offset == line_start:  # readers skip a blank line, so write the ignored entry 0:0:0
            for index in range(5):
                out[offset + index] = _COLON if index % 2 else _ZERO
            offset += 6
        out[offset - 1] = _NEWLINE
    return offset
