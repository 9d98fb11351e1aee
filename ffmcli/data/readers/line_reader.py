"""Buffered reading of a stream, so that its text can be passed to threads in whole lines."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ffmcli.kernels.intrinsics import get_element, to_int64
from ffmcli.kernels.jit import inline, kernel

PADDING = 16  # readable bytes after a text, for kernels that look ahead
_NEWLINE, _RETURN = b"\n\r"


class LineReader:
    """A read buffer. With `is_streaming`, a read returns as soon as a pipe's writer pauses."""

    def __init__(
        self, stream: Any, is_streaming: bool, allocate: Callable[..., Any] = np.empty
    ) -> None:
        self.name: str = stream.name
        self.is_exhausted = False
        self.line_number = 1  # the line number of the first buffered byte
        self.padded_buffer = np.empty(PADDING, np.uint8)
        self._stream, self._is_streaming, self._allocate = stream, is_streaming, allocate

    @property
    def buffered(self) -> np.ndarray:
        return self.padded_buffer[:-PADDING]

    def is_writer_idle(self) -> bool:
        return self._is_streaming and self._stream.is_writer_idle()

    def read_more(self, size: int) -> None:
        """Read up to `size` more bytes, and append a newline to the last line if it has none."""
        start = end = len(self.buffered)
        text = self._allocate(start + size + 1 + PADDING, np.uint8)
        text[:start] = self.buffered
        while (
            end < start + size
            and not self.is_exhausted
            and (end == start or not self.is_writer_idle())
        ):
            count = self._stream.readinto(text[end : start + size].data)
            end, self.is_exhausted = end + count, not count
        if self.is_exhausted and end and text[end - 1] != _NEWLINE:
            text[end], end = _NEWLINE, end + 1
        self.padded_buffer = text[: end + PADDING]

    def consume_bytes(self, size: int, line_count: int) -> None:
        """Consume `size` buffered bytes, which contain `line_count` lines."""
        self.padded_buffer = self.padded_buffer[size:]
        self.line_number += line_count


@inline
def is_line_end(text: np.ndarray, offset: int) -> bool:
    """Return whether the byte at `offset` ends a line.

    A CR does so only once the next byte is known not to be LF.
    """
    has_no_newline_next = offset + 1 < len(text) and text[offset + 1] != _NEWLINE
    return text[offset] == _NEWLINE or (text[offset] == _RETURN and has_no_newline_next)


@kernel
def count_lines(text: np.ndarray, counted_byte: int) -> tuple[int, int, int]:
    """Count the complete lines (LF, CRLF or CR) of `text`.

    Return their count, their end offset, and the number of occurrences of `counted_byte` in them.
    """
    end = len(text)
    while end and not is_line_end(text, end - 1):
        end -= 1
    line_count, match_count = min(end, 1), 0
    for block in range(0, end - 1, 128):
        # Counters of one byte let the loop run 64 lanes wide.
        block_lines = block_matches = np.uint8(0)
        for offset in range(block, min(block + 128, end - 1)):
            byte, next_byte = get_element(text, offset), get_element(text, offset + 1)
            is_end = (byte == _NEWLINE) | (byte == _RETURN) & (next_byte != _NEWLINE)
            block_lines, block_matches = (
                np.uint8(block_lines + is_end),
                np.uint8(block_matches + (byte == np.uint8(counted_byte))),
            )
        line_count, match_count = (
            line_count + to_int64(block_lines),
            match_count + to_int64(block_matches),
        )
    return line_count, end, match_count


def count_lines_before(text: np.ndarray, offset: int) -> int:
    """Return the number of lines that end before `offset`, which must not be a line end."""
    return count_lines(text[: offset + 1], 0)[0]
