"""ffm-train and ffm-predict: libffm's flags, algorithm, output and model file."""

from statistics import fmean
from typing import TYPE_CHECKING, Any

import click

from ffmcli.cli import options, shell, terminal
from ffmcli.compat.presets import LIBFFM
from ffmcli.config.settings import Settings
from ffmcli.data.inputs import Data
from ffmcli.errors import UsageError
from ffmcli.system.file_types import PREDICTIONS
from ffmcli.system.outputs import check_files
from ffmcli.training.progress import ValidationPoint
from ffmcli.training.progress_printer import ProgressPrinter
from ffmcli.training.request import TrainRequest

if TYPE_CHECKING:
    from ffmcli.models.trained import TrainedModel

_CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "show_default": True}


class _EpochTable(ProgressPrinter):
    column_widths = 4, 13, 13, 13

    def begin(self, model: "TrainedModel", settings: Settings, validates: bool) -> None:
        self.print_row("iter", "tr_logloss", *(["va_logloss"] if validates else []), "tr_time")

    def point(self, point: ValidationPoint) -> None:
        losses = [f"{loss:.5f}" for loss in (point.train_loss, *point.valid.values())]
        self.print_row(
            f"{point.epoch:.0f}", *losses, *([] if point.stops_early else [f"{point.seconds:.1f}"])
        )
        if point.stops_early:
            self.print_status(f"Auto-stop. Use model at {point.epoch - 1:.0f}th iteration.")


@click.command(context_settings=_CONTEXT_SETTINGS, no_args_is_help=True)
@click.argument("data", metavar="TRAINING_FILE")
@click.argument("model_path", metavar="[MODEL_FILE]", required=False)
@click.option("-l", "l2", default=0.00002, help="L2 penalty.")
@click.option("-k", "factors", default=4, help="Latent factors.")
@click.option("-t", "epochs", default=15, help="Epochs.")
@click.option("-r", "lr", default=0.2, help="Learning rate.")
@click.option("-s", "threads", default=1, help="Threads.")
@click.option("-p", "valid", metavar="FILE", help="Validation data.")
@click.option("--auto-stop", "early_stop", is_flag=True, help="Stop at the best epoch; needs -p.")
@options.build_disable_flag("--no-norm", "normalize", "Do not scale rows to unit length.")
@options.build_quiet_option("Print nothing.")
@click.option(
    "-v", "folds", type=int, help="Cross-validate on this number of folds, and save no model."
)
@click.option("--no-rand", "--on-disk", is_flag=True, expose_value=False, help="Have no effect.")
def train(
    data: str, model_path: str | None, folds: int | None, quiet: bool, **user_options: Any
) -> None:
    """Train an FFM as libffm does, and save it in libffm's format."""
    if user_options["early_stop"] and not user_options["valid"]:
        raise UsageError("--auto-stop needs validation data; give it with -p")
    model_path = options.get_default_model_path(data) if model_path is None else model_path
    outputs = {"libffm": model_path} if folds is None else {}
    fixed_settings = {"model": "ffm", "dialect": LIBFFM.name}
    request = TrainRequest.from_options(
        data, user_options, fixed_settings, outputs=outputs, folds=folds
    )

    from ffmcli.api.functions import run_training

    with _EpochTable(terminal.print_stdout, quiet or model_path == "-") as table:
        if losses := run_training(request, table).folds:
            click.echo(f"avg. {fmean(fold['logloss'] for fold in losses):.5f}")


@click.command(context_settings=_CONTEXT_SETTINGS, no_args_is_help=True)
@click.argument("data", metavar="TEST_FILE")
@click.argument("model_path", metavar="MODEL_FILE")
@click.argument("output_path", metavar="OUTPUT_FILE")
def predict(data: str, model_path: str, output_path: str) -> None:
    """Write each row's probability, and print the log loss."""
    check_files([data, model_path], [(output_path, PREDICTIONS)])

    from ffmcli.api.functions import load
    from ffmcli.scoring.predictions import PredictRequest

    request = PredictRequest(Data(data), output_path, preset=LIBFFM)
    if (loss := load(model_path, state=False).run_prediction(request).loss) is not None:
        click.echo(f"logloss = {loss:.5f}", err=output_path == "-")


def train_main() -> None:
    shell.run_process(train, "ffm-train")


def predict_main() -> None:
    shell.run_process(predict, "ffm-predict")
