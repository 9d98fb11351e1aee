"""ffmcli predict."""

from typing import Any

import click

from ffmcli.cli import options
from ffmcli.cli.command import SectionedCommand
from ffmcli.cli.display import format_metric
from ffmcli.config.messages import log_info
from ffmcli.data.inputs import Data
from ffmcli.errors import UsageError
from ffmcli.system.file_types import PREDICTIONS
from ffmcli.system.outputs import check_files


@click.command(cls=SectionedCommand)
@click.argument("data")
@click.argument("model_path", metavar="MODEL")
@click.argument("output_path", metavar="[OUT]", default="-")
@click.option("--raw", is_flag=True, help="Write the score, which for a binary task is the logit.")
@click.option("--sign", is_flag=True, help="Write 1 where the score is above 0, and else 0.")
@options.keys
@click.option(
    "--header", "write_header", is_flag=True, help="Write a first line that names the columns."
)
@options.model_overrides
@options.table_format
@options.threads
@options.cluster
@options.quiet
def predict(
    data: str,
    model_path: str,
    output_path: str,
    raw: bool,
    sign: bool,
    keys: tuple[str, ...],
    **user_options: Any,
) -> None:
    """Write each row's probability, or its value for another task.

    MODEL may be ffmcli's, libffm's or xLearn's. One that was trained from a table takes a table.
    OUT defaults to standard output. If DATA has labels, the loss goes to standard error.
    An OUT named .parquet or .tsv has that format, and .gz, .bz2, .xz or .zst compresses text.

    \b
    Example:
      ffmcli predict test.csv clicks.model predictions.csv --id request
      zcat test.ffm.gz | ffmcli predict - clicks.model | head
    """
    if raw and sign:
        raise UsageError("--raw and --sign contradict each other; give one")
    check_files([data, model_path], [(output_path, PREDICTIONS)])
    rows = Data(data, table_options=options.pop_table_options(user_options))

    from ffmcli.api.functions import load
    from ffmcli.scoring.predictions import PredictRequest

    model = load(
        model_path, state=False, task=user_options["task"], normalize=user_options["normalize"]
    )
    output_type: Any = "score" if raw else "sign" if sign else "prediction"
    request = PredictRequest(
        rows,
        output_path,
        output_type,
        keys,
        threads=user_options["threads"],
        cluster=user_options["cluster"],
        header=user_options["write_header"],
    )
    if (loss := model.run_prediction(request).loss) is not None:
        log_info(f"{model.trained.spec.loss.metric} = {format_metric(loss)}")
