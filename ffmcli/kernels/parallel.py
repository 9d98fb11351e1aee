"""Compilation in several processes, which share the work through the cache.

A process locks a kernel while it compiles it. Another process that needs the same kernel compiles
others of its job meanwhile. At a job's first cache miss, worker processes start on its kernels too.
"""

import gc
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import numba
from numba.core.compiler_lock import global_compiler_lock

from ffmcli.kernels.cache import KernelCache, get_cache_directory, try_lock
from ffmcli.kernels.signatures import Job, decode_record, list_records
from ffmcli.kernels.target import KernelDispatcher
from ffmcli.system.resources import get_core_count, get_memory_limit

_LOCK_TIMEOUT_SECONDS = 30  # the lock's owner may be suspended
_POLL_SECONDS = 0.02
_KERNELS_PER_WORKER = 4  # fewer do not repay its start
_MAX_WORKERS = 7  # with more, the largest kernel alone determines the time
_MEMORY_PER_WORKER = 2**30  # a few times its use, to leave most of the memory to the job
_WORKER_SCRIPT = f"from {__name__} import run_worker; run_worker()"

progress_log = logging.getLogger("ffmcli.compile.progress")


class CachedKernel(KernelDispatcher):
    """A kernel that only one process compiles, and that all others load from the cache."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache = KernelCache(f"{function.__module__}.{function.__name__}")

    def compile(self, signature: Any) -> Any:
        task = _Task(self, signature)
        if not task.is_done():
            (_active_plans[-1] if _active_plans else _Plan(None)).complete_task(task)
        return super().compile(signature)


class _Task(NamedTuple):
    kernel: Any  # a CachedKernel
    signature: Any

    def is_done(self) -> bool:
        path = self.kernel._cache.get_path(self.signature)
        return self.signature in self.kernel.overloads or bool(path and os.path.exists(path))

    def try_compile(self) -> bool:
        """Compile unless another process is doing so, and return whether the task is done."""
        with global_compiler_lock, try_lock(self.kernel._cache.get_path(self.signature)) as is_ours:
            if is_ours:
                KernelDispatcher.compile(self.kernel, self.signature)
            return is_ours


class _Plan:
    """The kernels that a job will probably call, and the workers that compile them."""

    def __init__(self, job: Job | None) -> None:
        self._job, self._is_started = job, False
        self.resources = ExitStack()

    @cached_property
    def tasks(self) -> list[_Task]:
        """The tasks in the order of their first calls."""
        tasks = []
        for record in list_records(self._job) if self._job else ():
            with suppress(ImportError, AttributeError):  # a stale record
                tasks.append(_Task(*decode_record(record)))
        return tasks

    def complete_task(self, task: _Task) -> None:
        """Compile `task`, or compile other tasks until another process has compiled it."""
        pending = [other for other in self.tasks if other != task and not other.is_done()]
        with global_compiler_lock:
            if not self._is_started:
                self._is_started = True
                self._start_workers(len(pending) // _KERNELS_PER_WORKER)
            deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
            try:
                self._report_progress()
                while not task.try_compile() and time.monotonic() < deadline:
                    if _compile_next_task(pending):
                        self._report_progress()
                    else:
                        time.sleep(_POLL_SECONDS)
            finally:
                progress_log.debug("Compiled.", extra={"fraction": None})

    def _report_progress(self) -> None:
        if self.tasks and progress_log.isEnabledFor(logging.DEBUG):
            fraction = sum(task.is_done() for task in self.tasks) / len(self.tasks)
            progress_log.debug("Compiling: %.0f%%", 100 * fraction, extra={"fraction": fraction})

    def _start_workers(self, max_count: int) -> None:
        # joblib lowers NUMBA_NUM_THREADS in its own workers.
        core_count = min(get_core_count(), numba.config.NUMBA_NUM_THREADS)
        max_count = min(max_count, _MAX_WORKERS, get_memory_limit() // _MEMORY_PER_WORKER)
        count, directory = min(core_count - 1, max_count), get_cache_directory()
        if not (self._job and count > 0 and directory and os.access(directory, os.W_OK)):
            return
        # An application that embeds Python may have set `sys.executable` to itself.
        if os.name != "posix" or not os.path.basename(sys.executable or "").startswith("python"):
            return
        if not self.resources.enter_context(try_lock(directory)):  # another process has workers
            return
        with suppress(OSError):
            for _ in range(count):
                worker = subprocess.Popen(
                    [sys.executable, "-P", "-c", _WORKER_SCRIPT, *self._job],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                )
                self.resources.enter_context(worker)
                self.resources.callback(worker.kill)


_active_plans: list[_Plan] = []


@contextmanager
def compile_in_parallel(job: Job) -> Iterator[None]:
    """Compile the kernels of `job` on all cores if one misses the cache. Workers end on exit."""
    plan = _Plan(job)
    _active_plans.append(plan)
    try:
        yield
    finally:
        _active_plans.remove(plan)
        plan.resources.close()


def _compile_next_task(pending: list[_Task]) -> bool:
    """Remove and compile the first task that no process has locked. Return False if none is."""
    for task in pending:
        with suppress(Exception):  # from a stale record; a real call would raise it again
            if not (task.is_done() or task.try_compile()):
                continue
        pending.remove(task)
        return True
    return False


def run_worker() -> None:
    """Compile the job in `sys.argv`, but exit as soon as the parent does."""

    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the pipe closes
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    gc.disable()
    # Start with the largest kernels, which have the longest signatures.
    pending = sorted(_Plan(Job(*sys.argv[1:])).tasks, key=lambda task: -len(str(task.signature)))
    while _compile_next_task(pending):
        pass
    os._exit(0)
