"""An on-disk cache of compiled kernels.

Numba's cache misses edits to a callee in another file, raises when no directory is writable, and
shares an index between processes. This cache stores one file per kernel and signature, in a
directory named by a hash of the package source and the instruction set.
"""

import hashlib
import logging
import os
import pickle
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from llvmlite import binding, ir
from numba.core import caching, compiler, serialize

from ffmcli.errors import OutputError
from ffmcli.kernels.target import KernelDispatcher
from ffmcli.system.outputs import open_output

compile_log = logging.getLogger("ffmcli.compile")


class KernelCache(caching.NullCache):
    """The cache that a numba dispatcher queries before compiling and updates afterwards."""

    def __init__(self, name: str) -> None:
        self._name = name

    def load_overload(self, signature: Any, context: Any) -> Any:
        if path := self.get_path(signature):
            with suppress(OSError):
                checksum, _, content = path.read_bytes().partition(b"\n")
                # Corrupt code could crash or compute wrong results.
                if checksum == _compute_checksum(path, content):
                    return compiler.CompileResult._rebuild(context, *pickle.loads(content))
        _log_compilation_once()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if path := self.get_path(signature):
            with suppress(OutputError), open_output(str(path)) as file:
                content = serialize.dumps(_reduce_result(result))
                file.write(_compute_checksum(path, content) + b"\n" + content)

    def get_path(self, signature: Any) -> Path | None:
        directory = get_cache_directory()
        return directory and directory / f"{self._name}-{_compute_digest(repr(signature).encode())}"


def _reduce_result(result: Any) -> Any:
    """Return numba's serialized state of `result` with stub bitcode.

    Loading needs only the entry point name from the bitcode, and parsing all of it takes twice as
    long as the rest.
    """
    stub = ir.Module()
    symbol = result.fndesc.llvm_cpython_wrapper_name
    ir.GlobalVariable(stub, ir.IntType(8), symbol).initializer = ir.IntType(8)(0)
    result.library._shared_module = binding.parse_assembly(str(stub))
    return result._reduce()


@contextmanager
def try_lock(path: Path | None) -> Iterator[bool]:
    """Lock `path` in the cache, and yield False if another process has locked it.

    Where locks are unavailable it yields True, so that every process compiles for itself.
    """
    with ExitStack() as stack:
        is_ours = True
        if path and sys.platform != "win32":
            import fcntl

            # A lock on one byte of the file ends with its process, and a fork does not copy it.
            offset = zlib.crc32(path.name.encode()) >> 1
            try:
                descriptor = _open_lock_file()
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
                stack.callback(fcntl.lockf, descriptor, fcntl.LOCK_UN, 1, offset)
            except OSError as error:
                is_ours = not isinstance(error, BlockingIOError)
        yield is_ours


@cache
def _open_lock_file() -> int:
    """Return a descriptor that stays open, as closing any would release all of the locks."""
    return os.open(f"{get_cache_directory()}.lock", os.O_RDWR | os.O_CREAT, 0o600)


@cache
def _log_compilation_once() -> None:
    compile_log.info("Compiling for this processor. That happens once and takes some seconds.")


@cache
def get_cache_directory() -> Path | None:
    """Return the cache directory for this instruction set, or None if no directory is writable.

    It must be private to this user, as its pickles are executed.
    """
    instruction_set = KernelDispatcher.targetdescr.target_context.codegen().magic_tuple()
    user_id = os.getuid() if hasattr(os, "getuid") else None
    versions = (sys.version, numba.__version__, llvmlite.__version__, numba.config.BOUNDSCHECK)
    build_id = _compute_digest(repr((instruction_set, versions)).encode() + _read_package_source())
    cache_home = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    for get_parent in (lambda: os.path.expanduser(cache_home), tempfile.gettempdir):
        with suppress(OSError):
            root = Path(get_parent(), f"ffmcli-{user_id or 0}")
            if root.parts[0] == "~":
                continue
            root.mkdir(0o700, parents=True, exist_ok=True)
            status = root.lstat()
            if user_id is None or (status.st_uid == user_id and not status.st_mode & 0o077):
                (root / build_id).mkdir(exist_ok=True)
                return root / build_id
    return None


def _read_package_source() -> bytes:
    """Return the whole package's source, as kernels embed constants and types from any module."""
    sources = []
    for directory, subdirectories, names in os.walk(Path(__file__).parents[1]):
        subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(directory, name), "rb", buffering=0) as file:
                sources.append(file.read())
    return b"".join(sources)


def _compute_checksum(path: Path, content: bytes) -> bytes:
    return _compute_digest(f"{path.parent.name}/{path.name}".encode() + content).encode()


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]
