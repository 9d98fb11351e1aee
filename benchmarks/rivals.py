"""ffmcli against LightGBM and CatBoost: `python -m benchmarks.rivals --data DIR [NAME]...`.

It needs `pip install lightgbm catboost`, and prepares the public tables that DIR lacks.
"""

from pathlib import Path

import click

from benchmarks.measure import (
    FFMCLI,
    Job,
    JobError,
    add_tool_options,
    describe_hardware,
    open_runner,
    print_header,
    print_row,
)
from benchmarks.public_data import LOGS, TABLES, prepare_dataset

TRAINERS = ("ffmcli train", "ffmcli tune", "LightGBM", "CatBoost")


def build_job(trainer: str, is_log: bool) -> Job:
    train, test, valid = ("past", "future", "") if is_log else ("train", "test", "valid")
    if not trainer.startswith(FFMCLI):
        command = (
            f'"$PYTHON" "$BENCHMARKS/boosters.py" {trainer.lower()} {train} {test} out {valid}'
        )
        return Job(command, labels=test)
    command = f"{trainer} {train} model --label label {valid and '-p valid'}"
    return Job(f"{command} && ffmcli predict {test} model out", labels=test)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*TABLES, *LOGS]))
@click.option("--data", type=Path, required=True, help="Directory of the data sets.")
@click.option("--only", default="", help="Only the trainers whose name contains this.")
@add_tool_options
def main(
    names: tuple[str, ...], data: Path, only: str, directory: Path, ffmcli: Path, **_: Path
) -> None:
    """Print a Markdown table of the test logloss, and the seconds to train and to predict."""
    trainers = [trainer for trainer in TRAINERS if only in trainer]
    click.echo(describe_hardware())
    print_header("Set", *trainers)
    with open_runner({FFMCLI: ffmcli.absolute()}, directory) as runner:
        for name in names or TABLES | LOGS:
            files, cells = prepare_dataset(data, name), []
            for trainer in trainers:
                try:
                    result = runner.run(build_job(trainer, name in LOGS), files)
                    cells.append(f"{result.loss:.4f} ({result.seconds:.1f} s)")
                except JobError as error:
                    cells.append(f"failed ({error})")
            print_row(name, *cells)


if __name__ == "__main__":
    main()
