"""Thread pools for work that releases the GIL."""

import os
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from ffmcli.config.messages import format_setting
from ffmcli.errors import ThreadError
from ffmcli.system.resources import get_core_count, limit_malloc_arenas, retain_freed_memory

Item = TypeVar("Item")
Result = TypeVar("Result")

_PENDING_ITEMS_PER_THREAD = 2  # in flight in `map_ordered`, including the caller's current one
# How long `run_concurrently` waits for other items after a failure.
_DRAIN_TIMEOUT_SECONDS = 60.0
_BLOCK_ELEMENTS = 1 << 16  # so that NumPy's temporary arrays stay in the CPU caches


def _start_thread(target: Callable[[], None]) -> None:
    limit_malloc_arenas()
    try:
        threading.Thread(target=target, name="ffmcli", daemon=True).start()
    except RuntimeError as error:
        raise ThreadError(
            f"cannot start a thread beside the {threading.active_count()} running ({error}). Lower "
            f"{format_setting('threads')}, or raise the limits on processes and on virtual memory."
        ) from error


def map_ordered(
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item, in order, computed on `thread_count` threads.

    Workers pull the items themselves, so a blocking source delays no finished result, and they run
    only a few items ahead, which bounds memory use. If only some of the threads can be started,
    those do all the work.
    """
    if thread_count <= 1:
        yield from map(function, items)
        return
    retain_freed_memory()
    source = iter(items)
    results: queue.SimpleQueue[Future[Result] | BaseException | None] = queue.SimpleQueue()
    source_lock, done = threading.Lock(), threading.Event()
    semaphore = threading.Semaphore(_PENDING_ITEMS_PER_THREAD * thread_count)

    def run_worker() -> None:
        try:
            while semaphore.acquire() and not done.is_set():
                result: Future[Result] = Future()
                with source_lock:
                    try:
                        item = next(source)
                    except BaseException as error:
                        # Within the lock, or another worker could report the end first.
                        results.put(None if isinstance(error, StopIteration) else error)
                        return
                    results.put(result)
                try:
                    result.set_result(function(item))
                except BaseException as error:
                    result.set_exception(error)
        except BaseException as error:  # such as MemoryError; the consumer must not wait for ever
            results.put(error)

    try:
        _start_thread(partial(copy_context().run, run_worker))
        with suppress(ThreadError):
            for _ in range(thread_count - 1):
                _start_thread(partial(copy_context().run, run_worker))
        while (pending := results.get()) is not None:
            if isinstance(pending, BaseException):
                raise pending
            yield pending.result()
            semaphore.release()
    finally:
        done.set()
        semaphore.release(thread_count)


class _SingleThreadedBlas:
    """A context that limits BLAS to one thread.

    BLAS threads do not speed up small matrix products, and compete with the worker threads. The
    limit is process-wide, so only the last context to exit restores it.
    """

    def __init__(self) -> None:
        self._lock, self._depth = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._limit = self._controller.limit(limits=1, user_api="blas")
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._limit.restore_original_limits()

    @cached_property
    def _controller(self) -> Any:
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController()


single_threaded_blas = _SingleThreadedBlas()


def run_for_each(
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> list[Result]:
    """Return `function(item)` for every item, giving each thread a contiguous partition."""
    thread_count = min(thread_count, len(items) or 1)
    partial_results = run_partitioned(
        lambda partition: list(map(function, items[partition])), len(items), thread_count
    )
    return [result for results in partial_results for result in results]


def run_concurrently(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    on_failure: Callable[[], None] | None = None,
) -> list[Result]:
    """Run `function` on all items concurrently, the first on the calling thread.

    `on_failure` is called once, by the thread that fails first, to release the items that wait for
    it. That failure is then raised, since later ones may follow from it. Without `on_failure`, the
    exception is that of the first failed item in the order of `items`.
    """
    group = _TaskGroup(function, items, on_failure)
    try:
        # No item starts before each has a thread, as the items may wait for each other.
        for index, worker in enumerate(_acquire_workers(len(items) - 1), 1):
            group.running.add(index)
            worker.put((group, index))
        if len(items):
            group.run_item(0)
        group.wait_for_workers()
    except BaseException as error:  # an interrupt, or a thread that cannot start
        group.record_failure(0, error)
        group.wait_for_workers()
        raise
    if group.errors:
        raise group.pop_error()
    return group.results


class _TaskGroup(Generic[Item]):
    """The state of one call of `run_concurrently`."""

    def __init__(
        self,
        function: Callable[[Item], Any],
        items: Sequence[Item],
        on_failure: Callable[[], None] | None,
    ) -> None:
        self._function, self._items, self._on_failure = function, items, on_failure
        self.results: list[Any] = [None] * len(items)
        self.errors: dict[int, BaseException] = {}  # by item index, in order of occurrence
        self.running: set[int] = set()  # the indices that workers have yet to finish
        self.wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._failure_lock = threading.Lock()

    def run_item(self, index: int) -> None:
        try:
            self.results[index] = self._function(self._items[index])
        except BaseException as error:
            if index == 0 and not isinstance(error, Exception):
                raise  # an interrupt takes precedence over the workers' errors
            self.record_failure(index, error)

    def record_failure(self, index: int, error: BaseException) -> None:
        with self._failure_lock:
            is_first = not self.errors
            self.errors[index] = error
        if is_first and self._on_failure:
            self._on_failure()

    def wait_for_workers(self) -> None:
        while self.running and not self.errors:
            self.wakeups.get()
        deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        with suppress(queue.Empty):
            while self.running:
                self.wakeups.get(timeout=max(deadline - time.monotonic(), 0))

    def pop_error(self) -> BaseException:
        """Remove it, as its traceback refers to this group and would keep the arrays in a cycle."""
        with self._failure_lock:
            return self.errors.pop(
                next(iter(self.errors)) if self._on_failure else min(self.errors)
            )


_Inbox = queue.SimpleQueue[tuple[_TaskGroup[Any], int]]
_idle_workers: list[_Inbox] = []
if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=_idle_workers.clear)


def _acquire_workers(worker_count: int) -> list[_Inbox]:
    """Return the inboxes of idle workers for the caller's sole use, starting threads as needed."""
    workers: list[_Inbox] = []
    try:
        while len(workers) < worker_count:
            try:
                inbox = _idle_workers.pop()
            except IndexError:
                inbox = queue.SimpleQueue()
                _start_thread(partial(_serve_inbox, inbox))
            workers.append(inbox)
    except BaseException:
        _idle_workers.extend(workers)
        raise
    return workers


def _serve_inbox(inbox: _Inbox) -> None:
    while True:
        group, index = inbox.get()
        running, wakeups = group.running, group.wakeups
        try:
            group.run_item(index)
            _idle_workers.append(inbox)  # before the caller resumes, so its next call reuses this
        finally:
            del group  # an idle worker must not keep the arrays alive
            running.discard(index)
            wakeups.put(None)


def run_partitioned(
    function: Callable[[slice], Result], size: int, thread_count: int
) -> list[Result]:
    """Split `range(size)` into `thread_count` slices, and run `function` on them concurrently."""
    bounds = [size * index // thread_count for index in range(thread_count + 1)]
    return run_concurrently(
        function, [slice(bounds[index], bounds[index + 1]) for index in range(thread_count)]
    )


def map_blocks(function: Callable[[slice], Result], size: int) -> list[Result]:
    """Return `function(block)` for each of the fixed-size slices of `range(size)`, on all cores."""
    starts = range(0, size, _BLOCK_ELEMENTS)
    blocks = [slice(start, min(start + _BLOCK_ELEMENTS, size)) for start in starts]
    return run_for_each(function, blocks, get_core_count())
