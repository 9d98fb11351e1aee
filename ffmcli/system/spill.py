"""Storage for data that exceeds memory, in unnamed temporary files that end with the process."""

import io
import mmap
import os
import sys
import tempfile
import threading
import weakref
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from ffmcli.config.messages import format_setting
from ffmcli.errors import OutputError
from ffmcli.system.random_access import RandomAccessFile
from ffmcli.system.resources import get_free_address_space

_GROWTH_STEP_BYTES = 2 << 20  # a huge page


class SpillFile:
    """A temporary file with thread-safe positional writes and reads."""

    def __init__(self, description: str) -> None:
        self.size = 0
        self._description = description  # for error messages
        self._lock = threading.Lock()
        self._file: Any = None
        self._reader: RandomAccessFile | None = None

    def write_bytes(self, data: Any, offset: int | None = None) -> int:
        """Write `data` at the byte `offset`, by default at the end, and return that offset."""
        remaining = memoryview(data).cast("B")
        try:
            with self._lock:
                if self._reader is None:
                    self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                    self._reader = RandomAccessFile(self._file, self._lock)
                offset = self._file.seek(self.size if offset is None else offset)
                while remaining:
                    remaining = remaining[self._file.write(remaining) :]
                self.size = max(self.size, self._file.tell())
        except OSError as error:
            raise OutputError(
                f"cannot write {self._description} to a temporary file: {error.strerror}. "
                "Set TMPDIR to a directory with more free space."
            ) from error
        return offset

    def read_into(self, buffer: Any, offset: int) -> int:
        """Read from `offset` until `buffer` is full or the file ends, and return the byte count."""
        return self._reader.read_into(buffer, offset) if self._reader else 0


class SpillReader(io.RawIOBase):
    """A file object with an independent position over an object with `size` and `read_into`."""

    def __init__(self, file: Any) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        byte_count = self._file.read_into(buffer, self._position)
        self._position += byte_count
        return byte_count


class WordStore:
    """A growable uint32 array whose first `memory_budget` bytes stay in memory.

    `in_memory_words` is one allocation of that size, whose pages cost nothing until written. Under
    an address-space limit they do count, so it is then a mapping that grows without a copy. No view
    of it may be held during `reserve_words`.
    """

    def __init__(self, memory_budget: int) -> None:
        if free_bytes := get_free_address_space():
            # The model and the threads need the other half.
            memory_budget = min(memory_budget, free_bytes // 2)
        self._max_bytes = memory_budget // 4 * 4
        self._mapping: mmap.mmap | None = None
        if sys.platform == "linux" and memory_budget > _GROWTH_STEP_BYTES and free_bytes:
            self._mapping = mmap.mmap(-1, _GROWTH_STEP_BYTES, mmap.MAP_PRIVATE)
            with suppress(OSError):  # as NumPy does; a kernel may lack huge pages
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
            self.in_memory_words = np.frombuffer(self._mapping, np.uint32)
        else:
            self.in_memory_words = np.empty(memory_budget // 4, np.uint32)
        self.length = 0
        self._mapping_lock = nullcontext() if self._mapping is None else threading.Lock()
        self._spill_file = SpillFile(f"the rows beyond {format_setting('memory')}")

    @property
    def has_spilled(self) -> bool:
        return self.length > len(self.in_memory_words)

    def reserve_words(self, word_count: int) -> int:
        """Extend the array by `word_count` words, and return the offset of the first."""
        with self._mapping_lock:
            self._grow_mapping(self.length + word_count)
        self.length += word_count
        return self.length - word_count

    def write_words(self, words: np.ndarray, start: int) -> None:
        """Fill a reserved range. Threads may do so concurrently, and in any order."""
        with self._mapping_lock:
            spill_start = start - len(self.in_memory_words)
            resident_count = min(max(-spill_start, 0), len(words))
            self.in_memory_words[start : start + resident_count] = words[:resident_count]
        if resident_count < len(words):
            self._spill_file.write_bytes(words[resident_count:], 4 * (spill_start + resident_count))

    def _grow_mapping(self, word_count: int) -> None:
        """Extend the mapping past `word_count` words, as readers need padding after the last."""
        if self._mapping is None or self.has_spilled:
            return
        if 4 * word_count + mmap.PAGESIZE > len(self._mapping):
            step_count = 4 * word_count * 9 // 8 // _GROWTH_STEP_BYTES + 1
            del self.in_memory_words  # a mapping with an exported buffer cannot be resized
            with suppress(OSError):  # the address space is exhausted, so the rest is spilled
                self._mapping.resize(min(step_count * _GROWTH_STEP_BYTES, self._max_bytes))
            self.in_memory_words = np.frombuffer(self._mapping, np.uint32)

    def read_into(self, out: np.ndarray, start: int) -> None:
        resident = self.in_memory_words[start : start + len(out)]
        out[: len(resident)] = resident
        if len(resident) < len(out):
            self._spill_file.read_into(
                out[len(resident) :], 4 * (start + len(resident) - len(self.in_memory_words))
            )
