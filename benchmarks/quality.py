"""Test logloss of every trainer on real data: `python -m benchmarks.quality --data DIR`."""

import gzip
import shlex
import shutil
from pathlib import Path

import click

from benchmarks.jobs import (
    XLEARN_MODELS,
    build_ffm_train_job,
    build_ffmcli_train_job,
    build_xlearn_train_job,
)
from benchmarks.measure import (
    FFMCLI,
    LIBFFM,
    XLEARN,
    Job,
    JobError,
    Runner,
    add_tool_options,
    find_tools,
    open_runner,
    print_header,
    print_row,
)

FILES = [
    f"{split}.{extension}" for split in ("train", "valid", "test") for extension in ("ffm", "csv")
]
MODELS = ("lr", "poly2", "fm", "fwfm", "plm", "ffm")


def build_trainer_jobs(label: str) -> dict[str, Job]:
    """Return jobs with default settings and early stopping on the validation split."""
    jobs = {
        f"ffmcli {model}": build_ffmcli_train_job(
            f"--model {model} -p valid.ffm", test_file="test.ffm"
        )
        for model in MODELS
    }
    for model in (*MODELS, "lr --trees 30", "ffm --trees 30"):
        options = f"--model {model} -p valid.csv --label {label}"
        jobs[f"ffmcli {model}, from the CSV"] = build_ffmcli_train_job(
            options, "train.csv", "test.csv"
        )
    for tool, name in {FFMCLI: "ffmcli's ffm-train", LIBFFM: "libffm"}.items():
        jobs[name] = build_ffm_train_job("--auto-stop", tool, "test.ffm")
    for tool, name in {FFMCLI: "ffmcli's xlearn_train", XLEARN: "xLearn"}.items():
        for model in XLEARN_MODELS:
            jobs[f"{name} {model}"] = build_xlearn_train_job(
                model, "-v valid.ffm", tool, "test.ffm"
            )
    return jobs


def decompress_dataset(data: Path, name: str, scratch_directory: Path) -> dict[str, Path]:
    """Decompress a data set, because libffm and xLearn cannot read gzip."""
    inputs = {file: scratch_directory / f"{name}.{file}" for file in FILES}
    for path in inputs.values():
        with gzip.open(data / f"{path.name}.gz") as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
    return inputs


def measure_loss_cell(runner: Runner, job: Job, inputs: dict[str, Path]) -> str:
    try:
        return f"{runner.run(job, inputs).loss:.5f}"
    except JobError as error:
        return f"failed ({error})"


@click.command()
@click.argument("names", nargs=-1)
@click.option(
    "--data",
    type=Path,
    required=True,
    help="Directory of NAME.{train,valid,test}.{ffm,csv}.gz: the same rows in both formats.",
)
@click.option("--label", default="label", show_default=True, help="The tables' label column.")
@click.option("--only", default="", help="Only the trainers whose name contains this.")
@add_tool_options
def main(
    names: tuple[str, ...], data: Path, label: str, only: str, directory: Path, **tools: Path
) -> None:
    """Print a Markdown table of test logloss on the data sets NAMES; by default on all."""
    suffix = ".train.ffm.gz"
    dataset_names = names or sorted(
        path.name.removesuffix(suffix) for path in data.glob(f"*{suffix}")
    )
    for path in (
        data / f"{name}.{file}.gz" for name in dataset_names or ["NAME"] for file in FILES
    ):
        if not path.exists():
            raise click.UsageError(f"{path} does not exist")
    with open_runner(find_tools(**tools), directory) as runner:
        inputs = [
            decompress_dataset(data, name, runner.scratch_directory) for name in dataset_names
        ]
        print_header("Trainer", *dataset_names)
        for name, job in build_trainer_jobs(shlex.quote(label)).items():
            if job.tool in runner.tools and only in name:
                print_row(name, *(measure_loss_cell(runner, job, files) for files in inputs))


if __name__ == "__main__":
    main()
