"""Timing of an ffmcli job and its baselines on a generated workload."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import click

from benchmarks import workloads
from benchmarks.measure import FFMCLI, Job, JobError, Result, Runner, add_tool_options
from ffmcli.system.resources import get_core_count


class Case(NamedTuple):
    name: str
    workload: str
    job: Job
    baselines: Sequence[Job] = ()  # Jobs of libffm or xLearn, or a simpler job for comparison.


class Timing(NamedTuple):
    title: str
    threads: int | None  # None if the command has no thread option.
    result: Result | None
    error_message: str = ""

    def format_cells(self) -> list[str]:
        """Return the table cells for seconds, peak memory and loss."""
        if not self.result:
            return [f"failed ({self.error_message})", "", ""]
        seconds, megabytes, loss = self.result
        return [f"{seconds:.2f}", f"{megabytes:,.0f}", "" if loss is None else f"{loss:.5f}"]


class CaseTimer:
    def __init__(self, runner: Runner, directory: Path, repeat: int, reuse: bool) -> None:
        self.runner, self.directory, self.repeat = runner, directory, repeat
        self.warmed_up: set[tuple[Job, str, int]] = set()
        self.cache_path = directory / "reference_results.json"
        self.cached_results = (
            json.loads(self.cache_path.read_text()) if self.cache_path.exists() else {}
        )
        self.reusable_keys = set(self.cached_results) if reuse else set()

    def time_jobs(
        self, jobs: Sequence[Job], workload: str, threads: Sequence[int]
    ) -> Iterator[Timing]:
        """Yield a timing for each job whose tool is installed, at each thread count."""
        for job in jobs:
            if job.tool not in self.runner.tools:
                continue
            time_job = self.time_ffmcli if job.tool == FFMCLI else self.time_reference
            for thread_count in threads if "$THREADS" in job.command else [None]:
                try:
                    yield Timing(
                        job.title or job.tool,
                        thread_count,
                        time_job(job, workload, thread_count or 1),
                    )
                except JobError as error:
                    yield Timing(job.title or job.tool, thread_count, None, str(error))

    def time_ffmcli(self, job: Job, workload: str, threads: int) -> Result:
        """Return the fastest of `repeat` runs, after a small warm-up run that compiles kernels."""
        small_workload = f"{workload.partition('-')[0]}-small"
        if (key := (job, small_workload, threads)) not in self.warmed_up:
            self.runner.run(
                replace(job, score_command="", labels=""),
                self.prepare_inputs(small_workload),
                threads,
            )
            self.warmed_up.add(key)
        runs = (
            self.runner.run(job, self.prepare_inputs(workload), threads) for _ in range(self.repeat)
        )
        return min(runs, key=lambda result: result.seconds)

    def time_reference(self, job: Job, workload: str, threads: int) -> Result:
        """Run a libffm or xLearn job, or return the cached result of an identical run."""
        key = f"{workload} {threads} {self.runner.tools[job.tool]} {job}"
        if key not in self.reusable_keys:
            self.cached_results[key] = self.runner.run(job, self.prepare_inputs(workload), threads)
            self.reusable_keys.add(key)
            self.cache_path.write_text(json.dumps(self.cached_results, indent=1))
        return Result(*self.cached_results[key])

    def prepare_inputs(self, workload: str) -> dict[str, Path]:
        train, valid = workloads.ensure_files(workload, self.directory)
        return {"train.ffm": train, "valid.ffm": valid}


def find_fastest(timings: Sequence[Timing]) -> Timing | None:
    return min(
        (timing for timing in timings if timing.result),
        key=lambda timing: timing.result.seconds,
        default=None,
    )


def select_cases(cases: Sequence[Case], patterns: Sequence[str]) -> list[Case]:
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in cases):
            names = ", ".join(case.name for case in cases)
            raise click.UsageError(f"no case matches '{pattern}'; the cases are {names}")
    return [
        case
        for case in cases
        if any(fnmatchcase(case.name, pattern) for pattern in patterns or ["*"])
    ]


def add_benchmark_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        add_tool_options,
        click.option("--reuse", is_flag=True, help="Reuse cached libffm and xLearn results."),
        click.option(
            "--repeat",
            type=click.IntRange(1),
            default=1,
            help="Time ffmcli N times and report the fastest.",
        ),
        click.option(
            "--threads",
            type=click.IntRange(1),
            multiple=True,
            default=sorted({1, get_core_count()}),
            help="Repeatable; by default 1 and all the cores.",
        ),
        click.argument("patterns", nargs=-1, metavar="[CASE]..."),
    ):
        command = option(command)
    return command
