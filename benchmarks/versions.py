"""Time two versions alternately: `python -m benchmarks.versions --other DIR [CASE]...`."""

from pathlib import Path

import click

from benchmarks import run, wide
from benchmarks.compare import CaseTimer, add_benchmark_options, select_cases
from benchmarks.measure import FFMCLI, describe_hardware, open_runner, print_header, print_row


@click.command(epilog="CASE is a name or a glob from benchmarks.run or benchmarks.wide.")
@click.option(
    "--other", type=Path, required=True, help="Directory of the other version's commands."
)
@add_benchmark_options
def main(
    other: Path,
    patterns: tuple[str, ...],
    threads: tuple[int, ...],
    repeat: int,
    directory: Path,
    ffmcli: Path,
    **_: object,
) -> None:
    """Print a Markdown table of both versions at the highest thread count, and the speed-up."""
    with (
        open_runner({FFMCLI: ffmcli.absolute()}, directory) as runner,
        open_runner({FFMCLI: other.absolute()}, directory) as other_runner,
    ):
        timers = [
            CaseTimer(runner, directory, 1, False),
            CaseTimer(other_runner, directory, 1, False),
        ]
        click.echo(f"{describe_hardware()}. Whole process; each is the best of {repeat}.")
        metric_titles = ("Seconds", "Peak MB", "Loss")
        print_header(
            "Case", *metric_titles, *(f"Other's {name}" for name in metric_titles), "Speed-up"
        )
        for case in select_cases(run.CASES + wide.CASES, patterns):
            rounds = [
                [
                    next(timer.time_jobs([case.job], case.workload, [max(threads)]))
                    for timer in timers
                ]
                for _ in range(repeat)
            ]
            new, old = (
                min(timings, key=lambda timing: timing.result.seconds if timing.result else 1e9)
                for timings in zip(*rounds, strict=True)
            )
            speedup = (
                new.result and old.result and f"{old.result.seconds / new.result.seconds:.2f}x"
            )
            print_row(case.name, *new.format_cells(), *old.format_cells(), speedup or "")


if __name__ == "__main__":
    main()
