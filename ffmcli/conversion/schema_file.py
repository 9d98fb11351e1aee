"""Atomic replacement of a schema file, with detection of concurrent changes."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ffmcli.errors import DataError
from ffmcli.system.outputs import open_output
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.encode.schema_json import serialize_schema


class SchemaChangedError(DataError):
    """Another process wrote the schema file while this one was running."""


class SchemaFile:
    """A schema file and its identity at construction. `is_new` means that it did not exist."""

    def __init__(self, path: str, is_new: bool) -> None:
        self.path = path
        self._initial_identity = None if is_new else self._read_identity()

    def check_unchanged(self) -> None:
        if self._read_identity() != self._initial_identity:
            raise SchemaChangedError(
                f"another call wrote {self.path} while this one was fitting, and their ids "
                "would disagree; convert the training table first, and the others after it"
            )

    @contextmanager
    def replace_on_success(self, schema: Schema) -> Iterator[None]:
        """Replace the file with `schema` if the block succeeds, holding a lock meanwhile."""
        text = json.dumps(serialize_schema(schema), indent=1).encode() + b"\n"
        with _lock_directory(os.path.dirname(os.path.realpath(self.path))):
            self.check_unchanged()
            with open_output(self.path) as file:
                file.write(text)
                file.flush()
                yield

    def _read_identity(self) -> tuple[int, int, int] | None:
        """Return the inode, size and modification time. A schema is never modified in place."""
        with suppress(OSError):
            status = os.stat(self.path)
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None


@contextmanager
def _lock_directory(directory: str) -> Iterator[None]:
    """Lock `directory`, which needs no lock file. Windows and some network disks do not lock."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(directory, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
