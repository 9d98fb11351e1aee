"""ffmcli tune."""

import shlex
import time
from collections.abc import Iterator
from typing import Any

import click

from ffmcli.cli import options
from ffmcli.cli.command import SectionedCommand
from ffmcli.cli.display import format_metrics
from ffmcli.cli.terminal import print_stderr
from ffmcli.cli.train import train
from ffmcli.config.messages import log_info
from ffmcli.config.settings import TUNABLE_SETTINGS
from ffmcli.config.table_options import join_names
from ffmcli.errors import UsageError
from ffmcli.training.progress import Trial
from ffmcli.training.progress_printer import ProgressPrinter
from ffmcli.training.request import DEFAULT_BUDGET, Budget, TrainRequest


class _TrialReport(ProgressPrinter):
    def __init__(self, quiet: bool, budget: Budget) -> None:
        super().__init__(print_stderr, quiet)
        self.best_trial = Trial({})
        self._budget, self._start_time, self._trial_count = budget, time.monotonic(), 0

    def trial(self, trial: Trial, is_best: bool) -> None:
        self.best_trial = trial if is_best else self.best_trial
        self._trial_count += 1
        metrics = f"{format_metrics(trial.best_point.valid)} at " if trial.best_point else ""
        tuned_options = {
            name: trial.options.get(name) for name in ("model", "trees", *TUNABLE_SETTINGS)
        }
        arguments, marker = " ".join(_iter_train_arguments(tuned_options)), "  *" if is_best else ""
        log_info(f"{self._trial_count:3}  {arguments:52} {metrics}{trial.status}{marker}")
        time_fraction = (time.monotonic() - self._start_time) / (self._budget.seconds or 1)
        self.update_bar("tuning", max(self._trial_count / self._budget.trials, time_fraction))


@click.command(cls=SectionedCommand)
@click.argument("data")
@click.argument("model_path", metavar="[MODEL]", required=False)
@click.option(
    "--trials",
    type=click.IntRange(1),
    metavar="N",
    help=f"Maximum trial count. With neither this nor --time, {DEFAULT_BUDGET.trials} "
    f"in {DEFAULT_BUDGET.seconds} seconds, or in the time of ten if that is longer.",
)
@click.option("--time", "seconds", type=click.FloatRange(0), metavar="SECONDS", help="Time limit.")
@options.training
@options.implicit_feedback
@options.table
def tune(
    data: str, model_path: str | None, file_format: str, quiet: bool, **user_options: Any
) -> None:
    """Find the best model that the time allows, and save it.

    It tries crosses, model types, trees, settings and a blend. The options you give stay fixed.
    Without -p, it holds out rows as train does.
    The command that trains the same model again goes to standard output.

    \b
    Example:
      ffmcli tune train.csv clicks.model --label click -p valid.csv --time 60
    """
    model_path = options.get_default_model_path(data) if model_path is None else model_path
    if model_path == "-":
        raise UsageError("tune prints a command, so the model cannot go to standard output")
    budget = Budget.from_limits(user_options.pop("trials"), user_options.pop("seconds"))
    request = TrainRequest.from_options(
        data, user_options, outputs={file_format: model_path}, budget=budget
    )

    from ffmcli.api.functions import run_training

    with _TrialReport(quiet, budget) as report:
        run_training(request, report)
    best = report.best_trial
    assert best.best_point
    log_info(
        f"Saved the best model in {model_path}: valid {format_metrics(best.best_point.valid)}\n"
        "This trains it again:"
    )
    omitted_params = dict.fromkeys(("cluster", "quiet", "checkpoint"))
    user_params = click.get_current_context().params | omitted_params
    user_params["file_format"] = None if file_format == "binary" else file_format
    arguments = _iter_train_arguments(user_params | best.options)
    click.echo(shlex.join(["ffmcli", "train", data, model_path, *arguments]))


def _iter_train_arguments(values: dict[str, Any]) -> Iterator[str]:
    """Yield the arguments of `ffmcli train` that set its parameters to `values`."""
    for option in train.params:
        value = values.get(option.name or "")
        if not isinstance(option, click.Option) or value is None:
            continue
        if option.is_flag:
            # Flags from `build_disable_flag` have a callback, and are False when they are set.
            yield from option.opts[:1] if value or option.callback else ()
            continue
        for element in value if option.multiple else [value]:
            yield option.opts[0]
            if isinstance(element, dict):
                yield ",".join(f"{name}={member_value}" for name, member_value in element.items())
            elif isinstance(element, list) or option.metavar == "COLS":
                yield join_names(element if isinstance(element, list) else [element])
            else:
                yield str(element)
