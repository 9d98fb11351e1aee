"""Online selection of the fastest thread count during training.

Synchronizing threads is a net cost when a model has few fields or another program competes for the
cores. The result does not depend on the thread count, so other counts can be tried safely.
"""

import time

_CALL_SECONDS = 0.02  # short enough to respond to Ctrl-C promptly
_TRIAL_SECONDS = (0.001, 0.004, 0.004)  # the first calls only warm the CPU caches
_ABORT_SLOWDOWN = 4  # a trial ends early if it is this many times slower than the best
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 3.0  # between trials of a thread count


class ThreadTuner:
    def __init__(self, max_threads: int) -> None:
        thread_counts = [max_threads]
        while thread_counts[-1] > 1:
            thread_counts.append(-(-thread_counts[-1] // 2))
        self._best_count = max_threads
        self._row_times = [1.0]  # recent seconds per row with the best thread count
        self._candidate, self._trial_calls = 0, 0
        self._backoffs = dict.fromkeys(thread_counts, _MIN_BACKOFF_SECONDS)
        self._next_trial_times = dict.fromkeys(
            thread_counts, time.perf_counter() + _MIN_BACKOFF_SECONDS
        )

    def plan_next_call(self) -> tuple[int, int]:
        """Return the thread count and the approximate row count for the next kernel call."""
        if not self._candidate:
            now = time.perf_counter()
            due_counts = (
                count
                for count, trial_time in self._next_trial_times.items()
                if count != self._best_count and trial_time < now
            )
            self._candidate, self._trial_calls = next(due_counts, 0), 0
        seconds = _TRIAL_SECONDS[self._trial_calls] if self._candidate else _CALL_SECONDS
        return self._candidate or self._best_count, 1 + int(seconds / self._row_times[-1])

    def record_duration(self, row_count: int, seconds: float) -> None:
        """Record the duration of the call that `plan_next_call` planned."""
        row_time = max(seconds, 1e-6) / row_count
        if not self._candidate:
            self._row_times = [*self._row_times[-2:], row_time]
            return
        # The lower median is robust to one outlier.
        median_row_time = sorted(self._row_times)[(len(self._row_times) - 1) // 2]
        self._trial_calls += 1
        if self._trial_calls < len(_TRIAL_SECONDS) and row_time < _ABORT_SLOWDOWN * median_row_time:
            return
        slower_count = self._candidate
        if row_time < median_row_time:
            slower_count, self._best_count = self._best_count, self._candidate
            self._row_times = [row_time]
            self._backoffs[slower_count] = _MIN_BACKOFF_SECONDS
        self._backoffs[slower_count] = min(3 * self._backoffs[slower_count], _MAX_BACKOFF_SECONDS)
        self._next_trial_times[slower_count] = time.perf_counter() + self._backoffs[slower_count]
        self._candidate = 0
