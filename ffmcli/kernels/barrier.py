"""A spin barrier, for waits of microseconds that are too short for sleeping."""

import sys
from typing import Any, NamedTuple, Self

import numpy as np
from numba import types
from numba.extending import intrinsic

from ffmcli.config.messages import format_setting
from ffmcli.errors import ThreadError
from ffmcli.kernels.intrinsics import INT64, emit_call, load_acquire, store_release, yield_core
from ffmcli.kernels.jit import method

TIMEOUT_SECONDS = 300
_COUNTER_STRIDE = 16  # int64s between counters: two cache lines, as processors fetch them in pairs
_MAX_SPINS = 30_000  # about 20 µs; a slower thread has probably been descheduled
_ABORTED, _TIMED_OUT, _TIMEOUT = range(3)  # indices in `counters`, before the first thread's


@intrinsic
def _read_clock(_: Any) -> Any:
    """Return the whole seconds of the C library's `time(NULL)`."""
    name = "_time64" if sys.platform == "win32" else "time"
    return types.int64(), lambda _context, builder, *_: emit_call(builder, name, INT64, [INT64(0)])


class Barrier(NamedTuple):
    """A barrier in which each thread increments its counter and waits for the others to match."""

    counters: np.ndarray
    thread_count: int

    @classmethod
    def from_thread_count(cls, thread_count: int) -> Self:
        counters = np.zeros((thread_count + 1) * _COUNTER_STRIDE, np.int64)
        counters[_TIMEOUT] = TIMEOUT_SECONDS
        return cls(counters, thread_count)

    def abort(self) -> None:
        """Release all current and future waits, because a thread will never arrive."""
        self.counters[_ABORTED] = 1

    def check_timeout(self) -> None:
        """Raise if a wait timed out. Each thread calls this after its kernel returns."""
        if self.counters[_TIMED_OUT]:
            raise ThreadError(
                f"a training thread waited {self.counters[_TIMEOUT]} s for one of the other "
                f"{self.thread_count - 1}, so the weights are invalid. Check that the machine is "
                f"not swapping, or train with {format_setting('threads', 1)}."
            )

    @method
    def wait(self, thread_index: int) -> None:
        counter_index = (thread_index + 1) * _COUNTER_STRIDE
        arrival_count = self.counters[counter_index] + 1
        store_release(self.counters, counter_index, arrival_count)
        for other_index in range(self.thread_count):
            spin_count = waited_seconds = last_clock = 0
            while load_acquire(self.counters, (other_index + 1) * _COUNTER_STRIDE) < arrival_count:
                spin_count += 1
                if spin_count > _MAX_SPINS:
                    if load_acquire(self.counters, _ABORTED):
                        return
                    # Count the clock's changes, so that a suspended process or a clock that was
                    # set adds only one second.
                    clock = _read_clock()
                    waited_seconds += clock != last_clock
                    last_clock = clock
                    if waited_seconds > self.counters[_TIMEOUT] + 1:
                        store_release(self.counters, _TIMED_OUT, 1)
                        store_release(self.counters, _ABORTED, 1)
                    yield_core()
