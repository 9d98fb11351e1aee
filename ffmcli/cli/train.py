"""ffmcli train."""

import json
import math
import statistics
from typing import TYPE_CHECKING, Any

import click

from ffmcli.cli import options
from ffmcli.cli.command import SectionedCommand
from ffmcli.cli.display import describe_model, format_metric, format_metrics
from ffmcli.cli.terminal import print_stderr, print_stdout
from ffmcli.config.messages import log_info
from ffmcli.config.settings import BLEND_SETTINGS, Settings
from ffmcli.errors import UsageError
from ffmcli.training.progress import ValidationPoint
from ffmcli.training.progress_printer import ProgressPrinter
from ffmcli.training.request import TrainRequest

if TYPE_CHECKING:
    from ffmcli.models.trained import TrainedModel


class _TrainingReport(ProgressPrinter):
    """A table row per epoch on standard error, and optional JSON per validation on stdout."""

    column_separator = "  "

    def __init__(self, quiet: bool, as_json: bool) -> None:
        super().__init__(print_stderr, quiet)
        self._as_json = as_json
        self._pending_point: ValidationPoint | None = None

    def begin(self, model: "TrainedModel", settings: Settings, validates: bool) -> None:
        from ffmcli.losses.registry import list_validation_metrics

        loss_name = model.spec.loss.metric
        metrics = list_validation_metrics(settings) if validates else []
        titles = ["epoch", f"train {loss_name}", *(f"valid {name}" for name in metrics), "seconds"]
        self.column_widths = [*map(len, titles)]
        self.print_status(describe_model(model))
        self.print_row(*titles)

    def point(self, point: ValidationPoint) -> None:
        if self._as_json:
            print_stdout(json.dumps(point.to_json() | {"seconds": round(point.seconds, 3)}))
        self._pending_point = point
        if point.epoch == math.floor(point.epoch):
            self._flush_pending_row()

    def end(self, best_point: ValidationPoint) -> None:
        self._flush_pending_row()
        if best_point.valid:
            self.print_status(
                f"Keeping the model of epoch {best_point.epoch:g}: valid "
                f"{format_metrics(best_point.valid)}"
            )

    def folds(self, fold_metrics: list[dict[str, float]]) -> None:
        summary: dict[str, Any] = {"folds": len(fold_metrics)}
        for name in fold_metrics[0]:
            title, values = (
                f"{len(fold_metrics)}-fold {name}",
                [fold[name] for fold in fold_metrics],
            )
            if any(map(math.isnan, values)):
                print_stderr(f"{title}: not defined, as a fold has no rows or only one class")
                continue
            mean, std = statistics.fmean(values), statistics.stdev(values)
            summary |= {f"mean_{name}": mean, f"std_{name}": std}
            print_stderr(
                f"{title}: mean {format_metric(mean)}, standard deviation {format_metric(std)}"
            )
        if self._as_json:
            print_stdout(json.dumps(summary))

    def _flush_pending_row(self) -> None:
        self._close_bar()
        if point := self._pending_point:
            losses = map(format_metric, (point.train_loss, *point.valid.values()))
            self.print_row(f"{point.epoch:g}", *losses, f"{point.seconds:.1f}")
        self._pending_point = None


def _parse_blend(_context: Any, _option: Any, members: tuple[str, ...]) -> list[dict[str, Any]]:
    def parse_value(name: str, text: str) -> Any:
        return text if name == "model" else int(text) if text.isdigit() else float(text)

    try:
        parsed_members = (
            [map(str.strip, pair.split("=")) for pair in member.split(",")] for member in members
        )
        return [{name: parse_value(name, text) for name, text in pairs} for pairs in parsed_members]
    except ValueError:
        raise click.BadParameter(
            "expected name=value pairs, such as share=2,factors=8,lr=0.1"
        ) from None


@click.command(cls=SectionedCommand)
@click.argument("data")
@click.argument("model_path", metavar="[MODEL]", required=False)
@options.training
@click.option(
    "--cv",
    "folds",
    type=click.IntRange(2),
    metavar="N",
    help="Cross-validate on N folds. A model is then saved only if MODEL is named.",
)
@click.option(
    "--blend",
    metavar="share=X,...",
    multiple=True,
    callback=_parse_blend,
    help="One model of a blend, as tune prints it; repeatable. It may set "
    f"{', '.join(BLEND_SETTINGS)}.",
)
@options.as_json
@options.implicit_feedback
@options.table
def train(
    data: str, model_path: str | None, file_format: str, quiet: bool, **user_options: Any
) -> None:
    """Train a model on a table, or on libffm or libsvm text.

    DATA is a file, a directory or a quoted glob. With --label or --item it is a table.
    MODEL defaults to DATA's name with .model added, in the current directory.

    With neither -p nor -t, the latest tenth of the rows first finds the best number of epochs.

    \b
    Example:
      ffmcli train train.csv clicks.model --label click
      ffmcli train train.ffm clicks.model -p valid.ffm
    """
    folds, as_json = user_options.pop("folds"), user_options.pop("as_json")
    if model_path is None and not folds:
        model_path = options.get_default_model_path(data)
    if as_json and model_path == "-":
        raise UsageError("--json and the model cannot both go to standard output")
    outputs = {} if model_path is None else {file_format: model_path}
    request = TrainRequest.from_options(data, user_options, outputs=outputs, folds=folds)

    from ffmcli.api.functions import run_training

    with _TrainingReport(quiet, as_json) as report:
        model = run_training(request, report).model
    if model and (best_point := model.trained.record.best_point):
        log_info(f"Saved the model in {model_path}")
        if as_json:
            metrics = best_point.to_json()
            print_stdout(
                json.dumps({"best_epoch": metrics.pop("epoch"), **metrics, "model": model_path})
            )
