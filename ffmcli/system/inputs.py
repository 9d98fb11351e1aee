"""Opening of files, pipes and FIFOs for reading, with transparent decompression."""

import glob
import io
import os
import select
import stat
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ffmcli.errors import DataError
from ffmcli.system.compression import MAGIC_BYTES, detect_decompressor, open_zip_member
from ffmcli.system.random_access import RandomAccessFile

_IDLE_TIMEOUT_SECONDS, _REPLY_TIMEOUT_SECONDS = 0.002, 0.25
_MIN_BULK_BYTES = 4096  # the smallest write of a program that buffers its output
# These formats retain updated and deleted rows, and list the current files in a transaction log.
_TRANSACTION_LOGS = {
    "Delta": "_delta_log",
    "Iceberg": "metadata/*.metadata.json*",
    "Hudi": ".hoodie",
}


def get_display_name(path: str) -> str:
    """Return the name of the input `path` for messages."""
    return "standard input" if path == "-" else path


def is_pipe(path: str) -> bool:
    """Return whether `path` can be read only once."""
    return path == "-" or (
        os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    )


def list_shards(path: str) -> list[str]:
    """Return the sorted data files of `path`, which is a file, a directory or a glob pattern."""
    if os.path.isdir(path):
        roots = [path]
    elif path == "-" or os.path.exists(path):
        return [path]
    else:
        base_depth = len(get_base_directory(path).parts)
        matches = glob.glob(path, recursive=True)
        roots = [
            match
            for match in matches
            if not any(map(_is_metadata_name, Path(match).parts[base_depth:]))
        ]
    try:
        shards = sorted({shard for match in roots for shard in _iter_files(match)})
    except OSError as error:
        raise DataError(f"{error.filename}: {error.strerror}") from error
    if not shards:
        problem = "the directory has no data files" if os.path.isdir(path) else "no such file"
        raise DataError(f"{path}: {problem}")
    _reject_transactional_tables(shards)
    return _drop_linked_duplicates(shards)


def _drop_linked_duplicates(shards: list[str]) -> list[str]:
    """Drop shards under a symlink, such as `latest`, to a directory that is also listed."""
    real_paths = {
        directory: os.path.realpath(directory) for directory in set(map(os.path.dirname, shards))
    }
    # In the dict below, a real directory comes last and so replaces the symlinks to it.
    links_first = sorted(
        real_paths, key=lambda directory: (not os.path.islink(directory), directory)
    )
    retained = set({real_paths[directory]: directory for directory in links_first}.values())
    return [shard for shard in shards if os.path.dirname(shard) in retained]


def get_base_directory(path: str) -> Path:
    """Return the deepest directory in `path` that has no wildcard and contains all its shards."""
    if os.path.exists(path):
        return Path(path) if os.path.isdir(path) else Path(path).parent
    return next(
        (parent for parent in Path(path).parents if glob.escape(str(parent)) == str(parent)), Path()
    )


def _is_metadata_name(name: str) -> bool:
    """Return whether `name` is metadata, like Spark's `_SUCCESS` or `.crc`, unlike `_day=3`."""
    return name != ".." and (name[0] == "." or (name[0] == "_" and "=" not in name))


def _iter_files(path: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    mode = os.stat(path).st_mode
    if stat.S_ISREG(mode):
        yield path
    elif stat.S_ISDIR(mode):
        if (real_path := os.path.realpath(path)) in ancestors:
            raise DataError(f"{path} is a link to one of its parent directories; remove the link")
        for name in os.listdir(path):
            if not _is_metadata_name(name):
                yield from _iter_files(os.path.join(path, name), (*ancestors, real_path))


def _reject_transactional_tables(shards: list[str]) -> None:
    directories = {Path(os.path.abspath(path)) for path in set(map(os.path.dirname, shards))}
    for directory in sorted(directories.union(*(directory.parents for directory in directories))):
        for table_format, log_pattern in _TRANSACTION_LOGS.items():
            if glob.glob(log_pattern, root_dir=directory):
                raise DataError(
                    f"{directory} is a table in {table_format} format, whose files may contain "
                    "deleted and outdated rows. Export it as plain Parquet or CSV"
                )


class InputStream(io.RawIOBase):
    """A byte stream that supports peeking, even on a pipe."""

    def __init__(self, stream: Any, name: str) -> None:
        self.name = name
        self._stream = stream
        self._peeked = b""
        self._is_bulk = self._was_idle = False  # the results of the last read and poll
        # `seekable` cannot detect a pipe: on Windows it returns True for one.
        self._mode = os.fstat(stream.fileno()).st_mode if isinstance(stream, io.FileIO) else None

    @property
    def is_uncompressed_file(self) -> bool:
        """Whether the stream reads directly from an uncompressed regular file."""
        return self._mode is not None and stat.S_ISREG(self._mode)

    def open_random_access(self) -> RandomAccessFile | None:
        """Return a reader that replaces this stream and may outlive it.

        Return None unless this is an uncompressed file of which nothing has been consumed. Files
        in /proc, whose size is 0, also give None.
        """
        if not (self.is_uncompressed_file and self._stream.tell() == len(self._peeked)):
            return None
        if not os.fstat(self._stream.fileno()).st_size:
            return None
        file = io.FileIO(os.dup(self._stream.fileno()))
        weakref.finalize(reader := RandomAccessFile(file), file.close)
        return reader

    def readable(self) -> bool:
        return True

    def peek(self, size: int, blocking: bool = False) -> bytes:
        """Return up to `size` bytes without consuming them.

        Unless `blocking` is set, stop reading after a newline, so that a short first line from a
        slow pipe is not delayed.
        """
        while len(self._peeked) < size and (blocking or b"\n" not in self._peeked):
            buffer = bytearray(size - len(self._peeked))
            byte_count = self._read_stream(buffer)
            if not byte_count:
                break
            self._peeked += buffer[:byte_count]
        return self._peeked[:size]

    def readinto(self, buffer: Any) -> int:
        if not self._peeked:
            return self._read_stream(buffer)
        byte_count = min(len(buffer), len(self._peeked))
        buffer[:byte_count] = self._peeked[:byte_count]
        self._peeked = self._peeked[byte_count:]
        return byte_count

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(1 << 22), b""))

    def is_writer_idle(self) -> bool:
        """Return whether the stream is a pipe that currently has no data."""
        is_interactive = self._was_idle and not self._is_bulk  # latency matters
        self._was_idle = self._is_idle_for(0 if is_interactive else _IDLE_TIMEOUT_SECONDS)
        return self._was_idle

    def is_writer_awaiting_reply(self) -> bool:
        """Return whether the writer sent a small message and appears to wait for a reply."""
        return not self._is_bulk and self._is_idle_for(_REPLY_TIMEOUT_SECONDS)

    def _is_idle_for(self, timeout_seconds: float) -> bool:
        if self._peeked or self._mode is None or self.is_uncompressed_file:
            return False
        if sys.platform == "win32":
            return True
        poller = select.poll()  # `select.select` rejects descriptors from 1,024 up
        poller.register(self._stream, select.POLLIN)
        # macOS cannot poll a terminal, and reports POLLNVAL.
        return all(events == select.POLLNVAL for _, events in poller.poll(1000 * timeout_seconds))

    def _read_stream(self, buffer: Any) -> int:
        try:
            byte_count = self._stream.readinto(buffer)
        except (DataError, MemoryError):
            raise
        except Exception as error:  # each decompressor has its own exception types
            raise DataError(f"{self.name}: cannot be read to its end: {error}") from error
        self._is_bulk = byte_count >= _MIN_BULK_BYTES
        return byte_count


@contextmanager
def open_input(path: str) -> Iterator[InputStream]:
    """Open `path`, or standard input for `-`, and decompress it according to its magic bytes."""
    name = get_display_name(path)
    try:
        file = io.FileIO(0, closefd=False) if path == "-" else io.FileIO(path)
    except OSError as error:
        raise DataError(f"{name}: {error.strerror}") from error
    with file:
        stream = InputStream(file, name)
        if _is_zipped_file(stream):
            with open_zip_member(
                stream, file if stream.is_uncompressed_file else None, name
            ) as member:
                yield _wrap_decompressor(InputStream(member, name))
        else:
            yield _wrap_decompressor(stream)


def _is_zipped_file(stream: InputStream) -> bool:
    """Return whether `stream` is a zip archive other than a model, which is read as an archive."""
    return stream.peek(4) == b"PK\x03\x04" and b".npy" not in stream.peek(60, blocking=True)[30:]


def _wrap_decompressor(raw: InputStream) -> InputStream:
    try:
        decompress = detect_decompressor(raw.peek(MAGIC_BYTES))
    except ImportError as error:
        raise DataError(
            f"{raw.name} is compressed in a way that this Python was built without ({error}); "
            "decompress it first"
        ) from error
    return InputStream(decompress(io.BufferedReader(raw, 1 << 18)), raw.name) if decompress else raw
