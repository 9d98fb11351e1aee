"""Positional reads of a file from many threads.

A memory map would be simpler, but the process would crash if the file were truncated while mapped.
"""

import io
import os
import threading
from typing import Any


class RandomAccessFile:
    """A thread-safe reader of byte ranges of a seekable file."""

    def __init__(self, file: Any, lock: Any = None) -> None:
        """`lock` guards the position of `file`, if others move it too."""
        self.size = file.seek(0, io.SEEK_END)
        self._file, self._lock = file, lock or threading.Lock()
        self._has_preadv = hasattr(os, "preadv") and isinstance(file, io.FileIO)

    def read_into(self, buffer: Any, offset: int) -> int:
        """Fill `buffer` from `offset`, unless the file ends. Return the byte count."""
        view, byte_count = memoryview(buffer).cast("B"), 0
        while byte_count < len(view) and (
            count := self._read_once(view[byte_count:], offset + byte_count)
        ):
            byte_count += count
        return byte_count

    def read_bytes(self, offset: int, size: int) -> bytes:
        """Return `size` bytes at `offset`, or fewer if the file ends first."""
        buffer = bytearray(size)
        return bytes(buffer[: self.read_into(buffer, max(offset, 0))])

    def _read_once(self, buffer: memoryview, offset: int) -> int:
        if self._has_preadv:
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffer)
