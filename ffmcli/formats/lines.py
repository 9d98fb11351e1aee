"""Lines of weights in text model files, such as `w7,2 0.1 0.25`: a prefix, then values."""

from typing import NamedTuple, Self

import numpy as np

from ffmcli.kernels.digits import MAX_FLOAT_BYTES, read_float, write_float, write_unsigned
from ffmcli.kernels.jit import inline, kernel

PADDING = b"\0" * 64  # lets the parser read past the end of the text
_ROW_PLACEHOLDER, _FIELD_PLACEHOLDER, _SPACE, _NEWLINE, _CARRIAGE_RETURN = b"JF \n\r"
_MAX_PREFIX_BYTES = 48


class LineFormat(NamedTuple):
    """The prefix and the ending of each line.

    The prefix of line n is `template` with n // field_count for J and n % field_count for F.
    """

    template: np.ndarray
    field_count: int
    ending: np.ndarray  # the bytes after a line's last value

    @classmethod
    def from_template(cls, template: str = "", field_count: int = 1, ending: str = "\n") -> Self:
        encoded = [np.frombuffer(text.encode(), np.uint8) for text in (template, ending)]
        return cls(encoded[0], field_count, encoded[1])


@inline
def _write_prefix(line_format: LineFormat, line: int, out: np.ndarray, offset: int) -> int:
    for byte in line_format.template:
        if byte == _ROW_PLACEHOLDER:
            offset = write_unsigned(out, offset, line // line_format.field_count)
        elif byte == _FIELD_PLACEHOLDER:
            offset = write_unsigned(out, offset, line % line_format.field_count)
        else:
            out[offset] = byte
            offset += 1
    return offset


@kernel
def _write_lines(
    values: np.ndarray, line_format: LineFormat, first_line: int, digits: int, out: np.ndarray
) -> int:
    offset = 0
    for line in range(len(values)):
        offset = _write_prefix(line_format, first_line + line, out, offset)
        for value in values[line]:
            offset = write_float(out, offset, value, digits) + 1
            out[offset - 1] = _SPACE
        offset -= 1
        for byte in line_format.ending:
            out[offset] = byte
            offset += 1
    return offset


def format_lines(
    values: np.ndarray, line_format: LineFormat, digits: int, first_line: int = 0
) -> memoryview:
    """Format each row of the finite matrix `values` as a line, with `digits` as in `%g`."""
    out = np.empty(
        values.size * (MAX_FLOAT_BYTES + max(digits - 9, 0)) + len(values) * _MAX_PREFIX_BYTES,
        np.uint8,
    )
    size = _write_lines(np.require(values, None, ["C", "W"]), line_format, first_line, digits, out)
    return out[:size].data


@kernel
def _parse_lines(
    text: np.ndarray, offset: int, line_format: LineFormat, values: np.ndarray, prefix: np.ndarray
) -> tuple[int, int]:
    for line in range(len(values)):
        for index in range(_write_prefix(line_format, line, prefix, 0)):
            if text[offset] != prefix[index]:
                return line, offset
            offset += 1
        for column in range(values.shape[1]):
            value, offset = read_float(text, offset)
            if not (np.isfinite(value) and _NEWLINE <= text[offset] <= _SPACE):
                return line, offset
            values[line, column] = value
            offset += text[offset] == _SPACE
        offset += text[offset] == _CARRIAGE_RETURN
        if text[offset] != _NEWLINE:
            return line, offset
        offset += 1
    return len(values), offset


def read_lines(
    text: bytes, offset: int, line_format: LineFormat, line_count: int, width: int
) -> tuple[np.ndarray, int]:
    """Parse `line_count` lines of `width` values at `offset`; return them and the end offset.

    `text` must end in PADDING.
    """
    if 2 * line_count * width > len(text) - offset:
        raise ValueError("it is too short for the number of weights that it declares")
    values = np.empty((line_count, width), np.float32)
    prefix = np.empty(_MAX_PREFIX_BYTES, np.uint8)
    parsed_count, offset = _parse_lines(
        np.frombuffer(text, np.uint8), offset, line_format, values, prefix
    )
    if parsed_count < line_count:
        line_number = text.count(b"\n", 0, offset) + 1
        raise ValueError(
            f"line {line_number} is not {width} finite weights with the expected prefix"
        )
    return values, offset
