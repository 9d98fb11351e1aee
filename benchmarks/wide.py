"""Every model, input format, model format and command, timed on small and large inputs.

Training runs two epochs. If libffm and xLearn cannot read an input format, they read the same
rows as libffm text.
"""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click

from benchmarks import jobs
from benchmarks.compare import Case, CaseTimer, add_benchmark_options, find_fastest, select_cases
from benchmarks.jobs import (
    build_ffm_predict_job,
    build_ffm_train_job,
    build_ffmcli_train_job,
    build_predict_job,
    build_xlearn_train_job,
)
from benchmarks.measure import (
    FFMCLI,
    LIBFFM,
    XLEARN,
    Job,
    describe_hardware,
    find_tools,
    open_runner,
    print_header,
    print_row,
)
from benchmarks.workloads import SHAPES

LOWEST_SPEEDUP_COUNT = 10
TWO_EPOCHS = "-t 2 -p valid.ffm"
XLEARN_TWO_EPOCHS = "-e 2 -v valid.ffm --dis-es"
WRITE_INPUT_FORMATS = '"$PYTHON" "$BENCHMARKS/input_formats.py"'
LIBFFM_TRAIN = build_ffm_train_job("-t 2 -k 4", LIBFFM)
LIBFFM_PREDICT = build_ffm_predict_job(LIBFFM)
XLEARN_PREDICT = jobs.build_xlearn_predict_job(XLEARN)


def build_xlearn_job(
    model: str, options: str = "", tool: str = XLEARN, regression: bool = False
) -> Job:
    return build_xlearn_train_job(
        model, f"{XLEARN_TWO_EPOCHS} {options}", tool, regression=regression
    )


def build_python_command(code: str) -> str:
    return f'"$PYTHON" -c {shlex.quote(f"import ffmcli, numpy as np; {code}")}'


def build_load_job(setup: str) -> Job:
    """Return a job that only loads the model, as the baseline of commands that read one."""
    return Job(
        build_python_command("ffmcli.load('input.model', state=False)"),
        setup=setup,
        title="loading",
    )


def iter_shape_cases() -> Iterator[Case]:
    for shape, workload in SHAPES.items():
        if workload.regression:
            job = build_ffmcli_train_job(f"{TWO_EPOCHS} --task regression")
            yield Case("task-regression", shape, job, [build_xlearn_job("ffm", regression=True)])
        else:
            yield Case(f"train-{shape}", shape, build_ffmcli_train_job(TWO_EPOCHS), [LIBFFM_TRAIN])
            job = build_predict_job(jobs.FFMCLI_PREDICT, jobs.FFMCLI_SETUP)
            yield Case(f"predict-{shape}", shape, job, [LIBFFM_PREDICT])


def iter_setting_cases() -> Iterator[Case]:
    for name, options, baselines in [
        *((f"k{k}", f"-k {k}", [build_ffm_train_job(f"-t 2 -k {k}", LIBFFM)]) for k in (1, 6, 32)),
        *(
            (f"model-{model}", f"--model {model}", [build_xlearn_job(model)])
            for model in ("lr", "fm")
        ),
        *(
            (f"model-{model}", f"--model {model}", [LIBFFM_TRAIN])
            for model in ("fwfm", "poly2", "plm")
        ),
        *(
            (
                f"optimizer-{optimizer}",
                f"--optimizer {optimizer}",
                [build_xlearn_job("ffm", f"-p {optimizer}")],
            )
            for optimizer in ("sgd", "ftrl")
        ),
        ("write-text", "--format text", [build_xlearn_job("ffm", "-t model.txt")]),
    ]:
        yield Case(name, "plain", build_ffmcli_train_job(f"{TWO_EPOCHS} {options}"), baselines)


def iter_input_cases() -> Iterator[Case]:
    gzipped = build_ffmcli_train_job(TWO_EPOCHS, "train.ffm.gz")
    piped = build_ffmcli_train_job(TWO_EPOCHS, "-")
    jobs_by_input = {
        "gzip": replace(gzipped, setup="gzip -1 < train.ffm > train.ffm.gz"),
        "pipe": replace(piped, command=f"cat train.ffm | {piped.command}"),
    }
    for extension in ("csv", "parquet"):
        options = f"-t 2 -p valid.{extension} --label label --no-early-stop"  # Disables the search.
        job = build_ffmcli_train_job(options, f"train.{extension}", f"valid.{extension}")
        jobs_by_input[extension] = replace(job, setup=WRITE_INPUT_FORMATS)
    for name, job in jobs_by_input.items():
        yield Case(f"input-{name}", "plain", job, [LIBFFM_TRAIN])
    trees = replace(jobs_by_input["csv"], command=f"{jobs_by_input['csv'].command} --trees 10")
    ten_trees = (
        "import lightgbm, pandas; X = pandas.read_csv('train.csv', dtype='category'); "
        "y = X.pop('label').astype(int); lightgbm.train({}, lightgbm.Dataset(X, y), 10)"
    )
    trees_only_job = Job(
        f'"$PYTHON" -c {shlex.quote(ten_trees)}',
        setup=WRITE_INPUT_FORMATS,
        title="LightGBM, 10 trees",
    )
    yield Case("model-trees", "plain", trees, [trees_only_job])
    search = build_ffmcli_train_job("-p valid.csv --label label", "train.csv", "valid.csv")
    boosting = '"$PYTHON" "$BENCHMARKS/boosters.py" lightgbm train.csv valid.csv out valid.csv'
    booster = Job(boosting, labels="valid.ffm", setup=WRITE_INPUT_FORMATS, title="LightGBM")
    yield Case("search", "plain", replace(search, setup=WRITE_INPUT_FORMATS), [booster])
    setup = f"{WRITE_INPUT_FORMATS} && ffmcli train train.csv input.model --label label -t 1"
    job = build_predict_job("ffmcli predict train.csv input.model out", setup)
    yield Case("predict-csv", "plain", job, [LIBFFM_PREDICT])


def iter_format_cases() -> Iterator[Case]:
    """Yield cases that export each model format from a compatible model, and read it back."""
    sources = {
        jobs.FFMCLI_SETUP: (["binary", "text", "vectors"], LIBFFM_PREDICT),
        jobs.LIBFFM_SETUP: (["libffm", "libffm-text"], LIBFFM_PREDICT),
        jobs.XLEARN_SETUP: (["xlearn", "xlearn-text"], XLEARN_PREDICT),
    }
    for setup, (formats, baseline) in sources.items():
        for name in formats:
            export = f"ffmcli export input.model exported --format {name}"
            yield Case(f"export-{name}", "plain", Job(export, setup=setup), [build_load_job(setup)])
            if name not in ("binary", "vectors"):  # predict-plain reads the binary format
                job = build_predict_job(
                    "ffmcli predict train.ffm exported out", f"{setup} && {export}"
                )
                yield Case(f"read-{name}", "plain", job, [baseline])


def iter_command_cases() -> Iterator[Case]:
    convert = '"$PYTHON" "$BENCHMARKS/convert_pandas.py" train.csv converted'
    folds = "xlearn_train train.ffm -s 2 -e 2 --cv -f 3 -nthread $THREADS -l ./.xlearn"
    manual_search = "for r in .1 .2 .4 .8; do ffmcli train train.ffm model -p valid.ffm -r $r; done"
    for name, job, *baselines in [
        ("ffm-train", replace(LIBFFM_TRAIN, tool=FFMCLI), LIBFFM_TRAIN),
        ("ffm-predict", build_ffm_predict_job(), LIBFFM_PREDICT),
        ("xlearn_train", build_xlearn_job("ffm", tool=FFMCLI), build_xlearn_job("ffm")),
        ("xlearn_predict", jobs.build_xlearn_predict_job(), XLEARN_PREDICT),
        (
            "convert",
            Job("ffmcli convert train.csv converted --label label", setup=WRITE_INPUT_FORMATS),
            Job(convert, setup=WRITE_INPUT_FORMATS, title="pandas"),
        ),
        (
            "evaluate",
            Job("ffmcli evaluate train.ffm input.model", setup=jobs.FFMCLI_SETUP),
            LIBFFM_PREDICT,
        ),
        (
            "inspect",
            Job("ffmcli inspect input.model", setup=jobs.FFMCLI_SETUP),
            build_load_job(jobs.FFMCLI_SETUP),
        ),
        (
            "tune",
            Job("ffmcli tune train.ffm model -p valid.ffm --trials 4"),
            Job(manual_search, title="four trainings"),
        ),
        ("cv", Job("ffmcli train train.ffm -t 2 --cv 3 -s $THREADS"), Job(folds, tool=XLEARN)),
    ]:
        yield Case(name, "plain", job, baselines)


def iter_serving_cases() -> Iterator[Case]:
    """Yield cases that use a model trained on the CSV, with `ffmcli predict` as the baseline."""
    setup = f"{WRITE_INPUT_FORMATS} && ffmcli train train.csv input.model --label label -t 1"
    baseline = Job("ffmcli predict train.csv input.model out", setup=setup, title="ffmcli predict")
    for name, command in {
        "explain": "ffmcli explain train.csv input.model out",
        "export-onnx": "ffmcli export input.model out.onnx",
        "export-no-state": "ffmcli export input.model out --no-state",
        "python-explain": build_python_command(
            "ffmcli.load('input.model').importance('train.csv')"
        ),
    }.items():
        yield Case(name, "plain", Job(command, setup=setup), [baseline])
    rows = "import csv; rows = list(csv.DictReader(open('valid.csv')))"
    job = Job(
        build_python_command(f"{rows}; ffmcli.load('input.model').predict(rows)"), setup=setup
    )
    dicts_only_job = Job(build_python_command(rows), setup=setup, title="making the dicts")
    yield Case("python-dicts", "plain", job, [dicts_only_job])


def iter_python_cases() -> Iterator[Case]:
    """Yield scripts that load data, train, save the model and score the validation rows."""
    arrays = "arrays = np.load('train.npz')"
    matrix = (
        f"{arrays}; from scipy.sparse import load_npz; read = lambda s: load_npz(s + '.sparse.npz')"
    )
    dense = f"{arrays}; read = lambda s: np.load(s + '.npz')['values']"
    frame = "import pandas; read = lambda s: pandas.read_parquet(s + '.parquet')"
    for name, shape, reader, arguments in [
        ("path", "plain", "read = lambda s: s + '.ffm'", ""),
        ("sparse", "plain", matrix, "arrays['labels'], fields=arrays['fields'],"),
        ("array", "real", dense, "arrays['labels'], fields=arrays['fields'],"),
        ("frame", "plain", frame, "label='label',"),
    ]:
        code = (
            f"{reader}; ffmcli.train(read('train'), {arguments} epochs=2).save('model'); "
            "ffmcli.load('model').predict(read('valid')).tofile('out', sep=' ')"
        )
        job = Job(build_python_command(code), labels="valid.ffm", setup=WRITE_INPUT_FORMATS)
        yield Case(f"python-{name}", shape, job, [LIBFFM_TRAIN])
    code = (
        "import ffmcli.xlearn as xl; m = xl.create_ffm(); m.setTrain('train.ffm'); "
        "m.setValidate('valid.ffm'); m.disableEarlyStop(); m.fit({'epoch': 2}, 'model')"
    )
    job = replace(build_xlearn_job("ffm", tool=FFMCLI), command=build_python_command(code))
    yield Case("python-xlearn", "plain", job, [build_xlearn_job("ffm")])


CASE_GENERATORS = (
    iter_shape_cases,
    iter_setting_cases,
    iter_input_cases,
    iter_format_cases,
    iter_command_cases,
    iter_serving_cases,
    iter_python_cases,
)
CASES = [
    case._replace(name=f"{case.name}/{size}", workload=f"{case.workload}-{size}")
    for size in ("small", "large")
    for iter_cases in CASE_GENERATORS
    for case in iter_cases()
]


def print_case(timer: CaseTimer, case: Case, threads: tuple[int, ...]) -> float | None:
    """Print a case's row, and return its speed-up: 0 on failure, None without a baseline."""
    (timing,) = timer.time_jobs([case.job], case.workload, [max(threads)])
    baselines = list(timer.time_jobs(case.baselines, case.workload, threads))
    baseline = find_fastest(baselines) or next(iter(baselines), None)
    cells, speedup = [""] * 4, None if timing.result else 0.0
    if baseline:
        cells = [
            baseline.title + (f" ({baseline.threads})" if baseline.threads else ""),
            *baseline.format_cells(),
        ]
        if timing.result and baseline.result:
            speedup = baseline.result.seconds / timing.result.seconds
    print_row(case.name, *timing.format_cells(), *cells, f"{speedup:.2f}x" if speedup else "")
    return speedup


@click.command(epilog="CASE is a name or a glob, such as '*/large' or 'model-*'.")
@add_benchmark_options
def main(
    patterns: tuple[str, ...],
    threads: tuple[int, ...],
    repeat: int,
    reuse: bool,
    directory: Path,
    **tools: Path,
) -> None:
    """Time everything that ffmcli does, and print a Markdown table and the lowest speed-ups."""
    cases = select_cases(CASES, patterns)
    with open_runner(find_tools(**tools), directory) as runner:
        timer = CaseTimer(runner, directory, repeat, reuse)
        click.echo(
            f"{describe_hardware()}. Whole process; each baseline at its fastest thread count."
        )
        metric_titles = ("Seconds", "Peak MB", "Loss")
        print_header("Case", *metric_titles, "Baseline (threads)", *metric_titles, "Speed-up")
        speedups = {case.name: print_case(timer, case, threads) for case in cases}
    for size in ("large", "small"):
        ranked_speedups = sorted(
            (speedup, name) for name, speedup in speedups.items() if speedup and name.endswith(size)
        )
        if ranked_speedups:
            print_header(f"Lowest speed-ups on {size} inputs", "Speed-up")
        for speedup, name in ranked_speedups[:LOWEST_SPEEDUP_COUNT]:
            print_row(name, f"{speedup:.2f}x")
    if failed := [name for name, speedup in speedups.items() if speedup == 0]:
        raise click.ClickException(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
