"""Estimate how a command scales: `python -m benchmarks.critical_path train DATA -p VALID`.

The command sees 16 cores, but its partitions run one after another, and each is timed. The critical
path is the serial time, start-up included, plus the longest partition of each parallel stage. It
leaves out barriers, memory bandwidth, traffic between caches, and waits for Python's global lock.
"""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ffmcli.system import threads

CORE_COUNT = 16
SAMPLED_BATCHES = 3  # for each call of the training kernel


class StageTimes:
    """The CPU seconds of each parallel stage. Nested stages count as part of the outer one."""

    def __init__(self) -> None:
        self.work: dict[str, float] = defaultdict(float)
        self.critical_path: dict[str, float] = defaultdict(float)
        self.sampling_seconds = 0.0
        self._depth = 0

    def time_call(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
        start_time, self._depth = time.thread_time(), self._depth + 1
        try:
            return function(*arguments), time.thread_time() - start_time
        finally:
            self._depth -= 1

    def add_stage(self, work: float, critical_path: float) -> None:
        frame = sys._getframe(1)
        while frame.f_code.co_filename in (threads.__file__, __file__):
            frame = frame.f_back
        if not self._depth:
            self.work[frame.f_code.co_qualname] += work
            self.critical_path[frame.f_code.co_qualname] += critical_path

    def run_concurrently(self, function: Callable[..., Any], items: Sequence[Any]) -> list[Any]:
        timed_results = [self.time_call(function, item) for item in items]
        durations = [seconds for _, seconds in timed_results]
        self.add_stage(sum(durations), max(durations, default=0))
        return [result for result, _ in timed_results]

    def map_ordered(
        self, function: Callable[..., Any], items: Iterable[Any], thread_count: int
    ) -> Iterator[Any]:
        """Run a pipeline, whose workers overlap with its serial source and consumer."""
        start_time, durations = time.thread_time(), [0.0]
        for item in items:
            result, seconds = self.time_call(function, item)
            durations.append(seconds)
            yield result
        work = time.thread_time() - start_time
        serial_seconds = work - sum(durations)
        self.add_stage(work, max(serial_seconds, work / thread_count, max(durations)))


def patch_training(times: StageTimes) -> None:
    """Train on one thread, and time each thread's part of a few batches alone."""
    from ffmcli.backends.cpu import updater

    def time_partition(trainer: Any, call: Any, thread_index: int) -> float:
        plan = call.plan
        first, end = np.append(plan.thread_starts[0], len(plan.tasks))[thread_index:][:2]
        tasks = np.vstack([plan.tasks[first:end], [-1, -1, 0, 0, 0]])
        own_plan = plan._replace(
            tasks=tasks,
            phase_starts=np.array([0, len(tasks)]),
            thread_starts=0 * plan.thread_starts,
        )
        barrier = updater.Barrier.from_thread_count(call.barrier.thread_count)
        # The other threads appear to have passed every barrier.
        counters = barrier.counters.reshape(barrier.thread_count + 1, -1)[1:, 0]
        counters[np.arange(len(counters)) != thread_index] = 2**62
        claims = np.zeros(updater.CLAIM_STRIDE * len(tasks), np.int64)
        own_call = call._replace(plan=own_plan, barrier=barrier, claims=claims)
        arguments = trainer._state, own_call, thread_index, trainer._scratches[0]
        return times.time_call(updater.train_rows, *arguments)[1]

    def run_threads(trainer: Any, rows: Any, batches: Any, scores: Any, count: int) -> None:
        work = times.time_call(run_real_threads, trainer, rows, batches, scores, 1)[1]
        start_time, plan, ratios = time.thread_time(), trainer._get_plan(count), []
        assert len(plan.phase_starts) == 2, "ids that occur in several fields are not supported"
        for batch in batches[:: len(batches) // SAMPLED_BATCHES + 1, None]:
            barrier = updater.Barrier.from_thread_count(count)
            call = updater.TrainCall(rows, batch.copy(), scores.copy(), plan, barrier, None)
            plan.queue_ends[:] = 0
            # The first pass fills the queues. Calls without rows measure the cost of calling.
            _, durations, overheads = (
                np.array([time_partition(trainer, each, index) for index in range(count)])
                for each in (call, call, call._replace(batches=call.batches[:0]))
            )
            ratios.append((durations - overheads).max() / np.diff(batch).item())
        times.sampling_seconds += time.thread_time() - start_time
        times.add_stage(work, min(np.median(ratios) * np.diff(batches).sum(), work))

    run_real_threads = updater.WeightUpdater._run_threads
    updater.WeightUpdater._run_threads = run_threads
    updater.ThreadTuner.plan_next_call = lambda _: (CORE_COUNT, 10**9)


def main() -> None:
    times = StageTimes()
    os.sched_getaffinity = lambda _: set(range(CORE_COUNT))
    threads.map_ordered = times.map_ordered
    threads.run_concurrently = lambda function, items, *_: times.run_concurrently(function, items)
    patch_training(times)
    from ffmcli.cli.main import ffmcli
    from ffmcli.cli.shell import execute_command

    if exit_code := execute_command(ffmcli, "ffmcli", sys.argv[1:]):
        raise SystemExit(exit_code)
    total = time.thread_time() - times.sampling_seconds
    times.work["serial"] = times.critical_path["serial"] = total - sum(times.work.values())
    times.work["all"], times.critical_path["all"] = total, sum(times.critical_path.values())
    print("| Stage | Work, s | Critical path, s | Ratio |\n|---|---|---|---|")
    for stage, work in sorted(times.work.items(), key=lambda item: item[1]):
        if (critical_path := times.critical_path[stage]) > 0.005:
            print(f"| {stage} | {work:.2f} | {critical_path:.2f} | {work / critical_path:.1f} |")


if __name__ == "__main__":
    main()
