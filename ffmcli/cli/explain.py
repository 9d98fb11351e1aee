"""ffmcli explain."""

from typing import Any

import click

from ffmcli.cli import options
from ffmcli.cli.command import SectionedCommand
from ffmcli.data.inputs import Data
from ffmcli.system.file_types import PREDICTIONS
from ffmcli.system.outputs import check_files


@click.command(cls=SectionedCommand)
@click.argument("data")
@click.argument("model_path", metavar="MODEL")
@click.argument("output_path", metavar="[OUT]", default="-")
@options.keys
@options.model_overrides
@options.table_format
@options.threads
@options.quiet
def explain(
    data: str, model_path: str, output_path: str, keys: tuple[str, ...], **user_options: Any
) -> None:
    """Write each column's contribution to each row's score, as CSV.

    A row adds up to its raw score: base is that of the mean row of the training, and each column
    raises or lowers it. Sparse rows get a contribution for each field.
    OUT defaults to standard output.
    An OUT named .parquet or .tsv has that format, and .gz, .bz2, .xz or .zst compresses text.

    \b
    Example:
      ffmcli explain test.csv clicks.model contributions.csv --id request
    """
    check_files([data, model_path], [(output_path, PREDICTIONS)])
    rows = Data(data, table_options=options.pop_table_options(user_options))

    from ffmcli.api.functions import load
    from ffmcli.scoring.predictions import PredictRequest

    model = load(
        model_path, state=False, task=user_options["task"], normalize=user_options["normalize"]
    )
    request = PredictRequest(
        rows,
        output_path,
        keep_columns=keys,
        computes_loss=False,
        threads=user_options["threads"],
        header=True,
        breakdown=model.explainer,
    )
    model.run_prediction(request)
