"""The headline timings: `python -m benchmarks.run --libffm DIR --xlearn DIR [CASE]...`."""

import platform
from dataclasses import replace
from pathlib import Path

import click

from benchmarks import jobs
from benchmarks.compare import (
    Case,
    CaseTimer,
    Timing,
    add_benchmark_options,
    find_fastest,
    select_cases,
)
from benchmarks.jobs import (
    build_ffm_predict_job,
    build_ffm_train_job,
    build_ffmcli_train_job,
    build_reference_jobs,
    build_xlearn_train_job,
)
from benchmarks.measure import (
    LIBFFM,
    XLEARN,
    Job,
    describe_hardware,
    find_tools,
    open_runner,
    print_header,
    print_row,
)
from benchmarks.workloads import MAIN_WORKLOADS

AVX2 = "NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma,+avx,+sse4.2,+bmi2"
FIVE_EPOCHS = build_ffm_train_job("-t 5")
EARLY_STOPPING = build_ffmcli_train_job("-p valid.ffm")
LIBFFM_EARLY_STOPPING = build_ffm_train_job("--auto-stop", LIBFFM)
XLEARN_FIVE_EPOCHS = "-e 5 -k 4 -v valid.ffm --dis-es"

CASES = [
    *(Case(f"train-{name}", name, FIVE_EPOCHS, build_reference_jobs(5)) for name in MAIN_WORKLOADS),
    Case(
        "k16-avazu", "avazu", build_ffm_train_job("-t 5 -k 16"), build_reference_jobs(5, factors=16)
    ),
    *(
        Case(f"predict-{name}", name, build_ffm_predict_job(), [build_ffm_predict_job(LIBFFM)])
        for name in MAIN_WORKLOADS
    ),
    *(
        Case(f"train-{name}", f"{name}-large", FIVE_EPOCHS, build_reference_jobs(5))
        for name in ("sparse300", "ids5m")
    ),
    *(
        Case(f"autostop-{name}", name, EARLY_STOPPING, [LIBFFM_EARLY_STOPPING])
        for name in ("criteo", "avazu", "narrow", "ragged")
    ),
    *(
        Case(
            f"{model}-criteo",
            "criteo",
            build_ffmcli_train_job(f"--model {model} -t 5 -p valid.ffm --no-early-stop"),
            [build_xlearn_train_job(model, XLEARN_FIVE_EPOCHS, XLEARN)],
        )
        for model in ("lr", "fm")
    ),
    *(
        Case(
            f"xlearn-{model}-criteo",
            "criteo",
            build_xlearn_train_job(model, XLEARN_FIVE_EPOCHS),
            [build_xlearn_train_job(model, XLEARN_FIVE_EPOCHS, XLEARN)],
        )
        for model in jobs.XLEARN_MODELS
    ),
    Case(
        "evaluate-criteo",
        "criteo",
        Job("ffmcli evaluate train.ffm input.model", setup=jobs.FFMCLI_SETUP),
        [
            replace(
                jobs.build_predict_job(jobs.FFMCLI_PREDICT, jobs.FFMCLI_SETUP),
                title="ffmcli predict",
            )
        ],
    ),
]
if platform.machine() == "x86_64":
    avx2_job = replace(FIVE_EPOCHS, command=f"{AVX2} {FIVE_EPOCHS.command}")
    CASES.append(Case("avx2-criteo", "criteo", avx2_job, build_reference_jobs(5)))
# These take a server and 6 GB of disk, so they run only if they are named.
SERVER_CASES = [
    *(
        Case(f"10m-ffm-{name}", f"{name}-10m", EARLY_STOPPING, [LIBFFM_EARLY_STOPPING])
        for name in ("criteo", "narrow")
    ),
    *(
        Case(f"10m-{model}", "criteo-10m", build_ffmcli_train_job(f"--model {model} -p valid.ffm"))
        for model in ("fm", "lr")
    ),
]


def print_timing(case: Case, name: str, timing: Timing, best: Timing | None = None) -> None:
    ratios = ["", ""]
    if timing.result and best:
        ratios = [
            f"**{best.result.seconds / timing.result.seconds:.1f}x**",
            f"{timing.result.megabytes / best.result.megabytes:.2f}",
        ]
    print_row(case.name, name, timing.threads or "", *timing.format_cells(), *ratios)


@click.command(
    epilog=f"CASE is a name or a glob: {', '.join(case.name for case in CASES + SERVER_CASES)}."
)
@add_benchmark_options
def main(
    patterns: tuple[str, ...],
    threads: tuple[int, ...],
    repeat: int,
    reuse: bool,
    directory: Path,
    **tools: Path,
) -> None:
    """Time ffmcli against libffm and xLearn, and print a Markdown table."""
    cases, has_failed = select_cases(CASES + SERVER_CASES if patterns else CASES, patterns), False
    with open_runner(find_tools(**tools), directory) as runner:
        timer = CaseTimer(runner, directory, repeat, reuse)
        click.echo(f"{describe_hardware()}. Whole process; ffmcli is the best of {repeat}.")
        click.echo("Ratios are against the fastest baseline in the same case.")
        print_header(
            "Case", "Tool", "Threads", "Seconds", "Peak MB", "Logloss", "Speed-up", "Memory ratio"
        )
        for case in cases:
            baselines = []
            for timing in timer.time_jobs(case.baselines, case.workload, threads):
                print_timing(case, timing.title, timing)
                baselines.append(timing)
            for timing in timer.time_jobs([case.job], case.workload, threads):
                print_timing(case, f"**{timing.title}**", timing, find_fastest(baselines))
                has_failed |= not timing.result
    raise SystemExit(has_failed)


if __name__ == "__main__":
    main()
