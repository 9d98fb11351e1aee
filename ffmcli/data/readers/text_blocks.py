"""Division of sparse text into blocks of complete lines, which threads parse independently."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple, NoReturn

import numpy as np

from ffmcli.config import limits
from ffmcli.data.readers.line_reader import PADDING, LineReader, count_lines, count_lines_before
from ffmcli.errors import DataError
from ffmcli.system.inputs import InputStream
from ffmcli.system.random_access import RandomAccessFile
from ffmcli.system.resources import get_core_count

BLOCK_BYTES = 1_000_000  # with smaller blocks, Python's overhead exceeds the gain from caches
_MAX_BLOCK_SCALE = 8
_SEARCH_BYTES = 4096
_LINE_END = re.compile(rb"\r?\n|\r(?!\Z)")
_COLON, _NEWLINE = b":\n"


class TextBlock(NamedTuple):
    """Complete lines of a file."""

    text: np.ndarray  # uint8: `size` bytes, then the parser's padding
    line_count: int
    size: int
    colon_count: int
    name: str
    count_preceding_lines: Callable[[], int]

    def locate_offset(self, offset: int) -> str:
        line = self.count_preceding_lines() + count_lines_before(self.text, offset) + 1
        return f"{self.name}, line {line}"

    def reject_long_line(self, offset: int) -> NoReturn:
        raise DataError(
            f"{self.locate_offset(offset)}: the line is longer than {limits.MAX_LINE_BYTES >> 20} "
            "MB. Rows end with a newline; check that this is a text file."
        )


BlockLoader = Callable[[], TextBlock]


def iter_block_loaders(stream: InputStream, is_streaming: bool) -> Iterator[BlockLoader]:
    """Yield a function for each block of `stream`, which any thread may call to get the block."""
    if file := stream.open_random_access():
        block_scale = min(max(get_core_count() // 2, 1), _MAX_BLOCK_SCALE)
        return FileBlocks(file, stream.name, block_scale).iter_loaders(0, file.size)
    return (partial(TextBlock._make, block) for block in _iter_stream_blocks(stream, is_streaming))


def _iter_stream_blocks(stream: InputStream, is_streaming: bool) -> Iterator[TextBlock]:
    reader = LineReader(stream, is_streaming)
    while not reader.is_exhausted:
        buffered_size = len(reader.buffered)
        read_size = max(BLOCK_BYTES - buffered_size, buffered_size)
        reader.read_more(min(read_size, limits.MAX_LINE_BYTES + 1 - buffered_size))
        counts = count_lines(reader.buffered, _COLON)
        block = TextBlock(
            reader.padded_buffer, *counts, stream.name, partial(int, reader.line_number - 1)
        )
        if block.size:
            reader.consume_bytes(block.size, block.line_count)
            yield block
        elif len(reader.buffered) > limits.MAX_LINE_BYTES:
            block.reject_long_line(0)


class FileBlocks:
    """The blocks of a regular file. Each is read by the thread that parses it."""

    def __init__(self, file: RandomAccessFile, name: str, block_scale: int = 1) -> None:
        """Blocks grow to `block_scale` times `BLOCK_BYTES`.

        With large blocks, threads rarely wait for the GIL. The first ones are small, because one
        thread has to resolve all their ids.
        """
        self._file, self._name, self._max_block_bytes = file, name, block_scale * BLOCK_BYTES
        self._ranges: list[range] = []  # the byte ranges of the blocks so far
        self._line_counts: dict[range, int] = {}

    def iter_loaders(self, start: int, end: int) -> Iterator[BlockLoader]:
        """Yield the blocks of the lines that start from byte `start` up to `end`. Call it once."""
        for byte_range in self._iter_ranges(*map(self._find_line_start, (start, end))):
            count_preceding_lines = partial(self._count_preceding_lines, len(self._ranges))
            self._ranges.append(byte_range)
            yield partial(self._read_block, byte_range, count_preceding_lines)

    def _iter_ranges(self, start: int, end: int) -> Iterator[range]:
        while start < end:
            size = min(max(start // 8, BLOCK_BYTES), self._max_block_bytes)
            block_end = min(self._find_line_start(start + size), end)
            yield range(start, block_end)
            start = block_end

    def _find_line_start(self, offset: int) -> int:
        """Return the first line start at or after `offset`. The search ends in an overlong line."""
        size = _SEARCH_BYTES
        while 0 < offset < self._file.size:
            text = self._read_text(offset - 1, min(size, self._file.size - offset + 1))
            if line_end := _LINE_END.search(text[: -PADDING - 1].data):
                return offset - 1 + line_end.end()
            if size > min(limits.MAX_LINE_BYTES + 2, self._file.size - offset):
                return min(offset + size, self._file.size)
            size *= 4
        return min(offset, self._file.size)

    def _read_text(self, offset: int, size: int) -> np.ndarray:
        """Return `size` bytes from `offset`, followed by a newline and the padding."""
        text = np.empty(size + 1 + PADDING, np.uint8)
        try:
            if self._file.read_into(text[:size], offset) < size:
                raise OSError("it was truncated while it was being read")
        except OSError as error:
            raise DataError(f"{self._name}: cannot be read to its end: {error}") from error
        text[size] = _NEWLINE
        return text

    def _read_block(self, byte_range: range, count_preceding_lines: Callable[[], int]) -> TextBlock:
        size = len(byte_range)
        text = self._read_text(byte_range.start, size)
        counts = count_lines(text[: size + (text[size - 1] != _NEWLINE)], _COLON)
        block = TextBlock(text, *counts, self._name, count_preceding_lines)
        self._line_counts[byte_range] = block.line_count
        if size > limits.MAX_LINE_BYTES:
            last_line_start = count_lines(text[: block.size - 1], _COLON)[1]
            if block.size - last_line_start > limits.MAX_LINE_BYTES + 1:
                block.reject_long_line(last_line_start)
        return block

    def _count_preceding_lines(self, block_index: int) -> int:
        """Count the lines before a block, reading the ranges that no thread has counted yet."""
        ranges = chain(self._iter_ranges(0, self._ranges[0].start), self._ranges[:block_index])
        line_count = 0
        for byte_range in ranges:
            if byte_range not in self._line_counts:
                self._read_block(byte_range, partial(int, line_count))
            line_count += self._line_counts[byte_range]
        return line_count
