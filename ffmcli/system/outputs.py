"""Atomic file output, and checks that prevent overwriting the wrong file."""

import errno
import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from ffmcli.config.messages import format_setting
from ffmcli.errors import DataError, OutputError, UsageError
from ffmcli.system.compression import open_compressor
from ffmcli.system.extensions import check_extension, get_codec, get_delimiter
from ffmcli.system.file_types import (
    MODEL,
    PREDICTIONS,
    SPARSE_ROWS,
    TABLE,
    detect_file_type,
    is_result_parquet,
    is_result_text,
)
from ffmcli.system.inputs import list_shards, open_input

PRIVATE = ""  # as `permissions_from`: readable only by the owner

_COMPRESSION_BLOCK_BYTES = 1 << 20
# Numbers and URL-safe base64 ids such as -xK3 cannot call a function, and must remain join keys.
_FORMULA = re.compile(
    r"(?!-(?=[0-9A-Z_-]*[a-z])[0-9A-Za-z_-]+\Z)"
    r"\s*(?![-+]([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?\Z)[-+=@]"
)


def check_files(
    inputs: Iterable[str | None], outputs: Iterable[tuple[str | None, str]] = ()
) -> None:
    """Raise for a missing input or an output that must not be written, before any work starts.

    Each item of `outputs` is a path and a file type from `file_types`.
    """
    shards = [shard for path in inputs if path is not None for shard in list_shards(path)]
    if shards.count("-") > 1:
        raise UsageError("only one input can be read from standard input (-)")
    requested = [(path, file_type) for path, file_type in outputs if path is not None]
    real_paths = [os.path.realpath(path) for path, _ in requested]
    for path, file_type in requested:
        if real_paths.count(os.path.realpath(path)) > 1:
            raise UsageError(f"the outputs need a file each, but two are named {path}")
        if path != "-":
            _check_output(path, file_type, shards)


def _check_output(path: str, file_type: str, inputs: list[str]) -> None:
    if not path or os.path.isdir(path) or path.endswith(os.sep):
        raise OutputError(f"cannot write '{path}': give the name of a file, not of a directory")
    if file_type in (PREDICTIONS, SPARSE_ROWS):
        check_extension(path, allow_parquet=file_type == PREDICTIONS)
    if os.path.isfile(path):
        for source in inputs:
            with suppress(OSError):
                if os.path.samestat(os.stat(0 if source == "-" else source), os.stat(path)):
                    raise UsageError(f"{path} is also an input; give the output another name")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise OutputError(f"cannot write {path}: it is read-only")
    if not is_stream(path):
        _check_file_type(path, file_type)
        with _translate_write_errors(path), _open_temporary_file(os.path.realpath(path)):
            pass


def _check_file_type(path: str, file_type: str) -> None:
    existing_type = None
    with suppress(OSError), open(path, "rb") as file:  # `open_input` rejects spreadsheets
        existing_type = detect_file_type(file.read(1 << 16))
    with suppress(DataError), open_input(path) as stream:
        prefix = stream.peek(1 << 16, blocking=True)
        existing_type = detect_file_type(prefix) or existing_type
        if prefix.startswith(b"PAR1"):
            existing_type = PREDICTIONS if is_result_parquet(path) else existing_type
        elif (
            file_type == PREDICTIONS
            and get_delimiter(path) == "\t"
            and is_result_text(prefix, "\t")
        ):
            existing_type = PREDICTIONS
    if existing_type in (None, file_type):
        return
    hint = "Check the order of the arguments"
    if existing_type in (TABLE, SPARSE_ROWS):
        hint = "To read several files, name their directory or put a glob in quotes"
        if file_type == MODEL:
            hint = f"To validate on it, give {format_setting('valid', path)}. {hint}"
    raise UsageError(
        f"{path} holds {existing_type}, which {file_type} would replace. {hint}. "
        "To replace it, remove it first."
    )


@contextmanager
def open_output(path: str, permissions_from: str | None = None) -> Iterator[BinaryIO]:
    """Yield a file that atomically replaces `path` if the block exits without an exception.

    Its permissions are no wider than those of the replaced file or of `permissions_from`, which is
    a path or PRIVATE. Standard output (`-`), devices and FIFOs are written directly, and a symlink
    is followed.
    """
    with _translate_write_errors(path):
        if path == "-":
            with open(1, "wb", closefd=False) as stream:
                yield stream
        elif is_stream(path):
            with open(path, "ab") as stream:
                yield stream
        else:
            target = os.path.realpath(path)
            with _open_temporary_file(target) as (file, temporary_path):
                is_named = os.path.exists(temporary_path)
                _restrict_permissions(
                    temporary_path if is_named else file.fileno(), target, permissions_from
                )
                yield file
                _commit_file(file, temporary_path, target)


@contextmanager
def open_text_output(path: str) -> Iterator[BinaryIO]:
    """Wrap `open_output` in the compressor that the extension of `path` selects."""
    with open_output(path) as file:
        if codec := get_codec(path):
            with open_encoder(lambda sink: open_compressor(codec, sink), file) as compressor:
                block_writer: Any = _BlockWriter(compressor)
                yield block_writer
                compressor.write(block_writer.pending)
        else:
            yield file


@contextmanager
def open_encoder(create_encoder: Callable[[Any], Any], file: BinaryIO) -> Iterator[Any]:
    """Yield `create_encoder(sink)`, a compressor or a Parquet writer whose output goes to `file`.

    Closing it writes a trailer but leaves `file` open. After an error the trailer is discarded, so
    that the reader of a FIFO does not take a truncated output for a complete one.
    """
    sink = _DetachableSink(file)
    encoder = create_encoder(sink)
    try:
        yield encoder
    except BaseException:
        sink.file = None
        with suppress(Exception):
            encoder.close()
        raise
    encoder.close()


class _DetachableSink(io.RawIOBase):
    """A sink that forwards writes to `file`, or discards them once `file` is None."""

    def __init__(self, file: BinaryIO) -> None:
        self.file: BinaryIO | None = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self.file.write(data) if self.file else len(data)


class _BlockWriter:
    """A writer of fixed-size blocks, which makes compressed output independent of write sizes."""

    def __init__(self, compressor: Any) -> None:
        self._compressor, self.pending = compressor, bytearray()

    def write(self, data: Any) -> None:
        self.pending += data
        while len(self.pending) >= _COMPRESSION_BLOCK_BYTES:
            self._compressor.write(self.pending[:_COMPRESSION_BLOCK_BYTES])
            del self.pending[:_COMPRESSION_BLOCK_BYTES]

    def flush(self) -> None:
        """Do nothing: flushing a compressor would change its output."""


def is_closed_pipe(error: BaseException) -> bool:
    """Return whether `error` is a write to a closed pipe, which Windows reports as EINVAL."""
    on_windows = sys.platform == "win32" and getattr(error, "errno", None) == errno.EINVAL
    return isinstance(error, BrokenPipeError) or (on_windows and not getattr(error, "filename", ""))


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def is_stream(path: str) -> bool:
    is_descriptor_path = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor_path or (os.path.exists(path) and not os.path.isfile(path))


@contextmanager
def _translate_write_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_closed_pipe(error) and (path == "-" or is_stream(path)):
            raise BrokenPipeError from error
        name = "standard output" if path == "-" else path
        raise OutputError(f"cannot write {name}: {error.strerror or error}") from error


@contextmanager
def _open_temporary_file(target: str) -> Iterator[tuple[BinaryIO, str]]:
    """Yield a new file in the directory of `target`, and its current or future temporary path."""
    directory = os.path.dirname(target)
    temporary_path = os.path.join(directory, f".ffmcli-{os.urandom(6).hex()}")
    try:
        with open(_open_unnamed_file(directory) or temporary_path, "xb") as file:
            yield file, temporary_path
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary_path)


def _open_unnamed_file(directory: str) -> int | None:
    """Return an O_TMPFILE descriptor, which leaves no file even after SIGKILL, or None."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def _restrict_permissions(
    temporary_file: str | int, target: str, permissions_from: str | None
) -> None:
    references = [
        os.stat(path) for path in (target, permissions_from) if path and os.path.isfile(path)
    ]
    if not references and permissions_from != PRIVATE:
        return
    mode = 0o600 if permissions_from == PRIVATE else 0o7777
    for reference in references:
        mode &= stat.S_IMODE(reference.st_mode)
        if reference.st_gid != os.stat(temporary_file).st_gid:
            try:
                os.chown(temporary_file, -1, reference.st_gid)
            except OSError:
                mode &= ~stat.S_IRWXG
    with suppress(PermissionError):  # some file systems have no modes
        os.chmod(temporary_file, mode)


def _commit_file(file: BinaryIO, temporary_path: str, target: str) -> None:
    file.flush()
    if os.path.exists(target):  # otherwise a power failure could lose both files
        os.fsync(file.fileno())
    if not os.path.exists(temporary_path):
        # Only with a descriptor argument does os.link call linkat, which can follow this link.
        os.link(f"/proc/self/fd/{file.fileno()}", temporary_path, src_dir_fd=file.fileno())
    file.close()
    os.replace(temporary_path, target)
