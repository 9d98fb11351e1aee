"""xlearn_train and xlearn_predict: xLearn's flags, algorithm, output and model files."""

import os
from typing import Any

import click

from ffmcli.cli import options, shell, terminal
from ffmcli.compat.xlearn.epoch_table import EpochTable
from ffmcli.compat.xlearn.params import METRICS, Params
from ffmcli.config.settings import COMPAT_OPTIMIZERS
from ffmcli.training.progress_printer import LineWriter

_CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "show_default": True}
_IGNORED_OPTION: dict[str, Any] = {"expose_value": False, "help": "Has no effect."}
_MODEL_TYPES_AND_TASKS = [
    (model_type, task) for task in ("binary", "reg") for model_type in ("lr", "fm", "ffm")
]

_threads_option = click.option("-nthread", type=int, help="Threads; by default one for each core.")
_log_option = click.option("-l", metavar="PREFIX", **_IGNORED_OPTION)
_no_bin_option = click.option("--no-bin", is_flag=True, **_IGNORED_OPTION)


def _select_writer(*output_paths: str) -> LineWriter:
    """Return the writer for status lines, which avoids standard output if a file goes there."""
    return terminal.print_stderr if "-" in output_paths else terminal.print_stdout


def _build_params(user_options: dict[str, Any]) -> Params:
    return Params(**{name: value for name, value in user_options.items() if value is not None})


def _derive_path(data: str, suffix: str) -> str:
    return ("stdin" if data == "-" else data.rstrip(os.sep)) + suffix


@click.command(context_settings=_CONTEXT_SETTINGS, no_args_is_help=True)
@click.argument("data", metavar="TRAIN_FILE")
@click.option(
    "-s",
    "type_index",
    type=click.IntRange(0, 5),
    default=0,
    help="0, 1, 2: linear, FM, FFM for two classes. 3, 4, 5: the same for regression.",
)
@click.option(
    "-x", "metric", type=click.Choice(METRICS), default="none", help="Metric for early stopping."
)
@click.option(
    "-p", "opt", type=click.Choice(COMPAT_OPTIMIZERS), help="Optimiser.  [default: adagrad]"
)
@click.option("-v", "valid", metavar="FILE", help="Validation data, for early stopping.")
@click.option(
    "-m", "model_path", metavar="FILE", help="Model, or 'none'.  [default: TRAIN_FILE.model]"
)
@click.option("-t", "text_path", metavar="FILE", default="none", help="TXT model.")
@click.option("-pre", "initial_model_path", metavar="FILE", help="Resume training from this model.")
@click.option("-k", type=int, help="Latent factors.  [default: 4]")
@click.option("-r", "lr", default=Params.lr, help="Learning rate.")
@click.option("-b", "reg_lambda", default=Params.reg_lambda, help="L2 penalty.")
@click.option("-u", "init", default=Params.init, help="Scale of the initial weights.")
@click.option("-e", "epoch", default=Params.epoch, help="Maximum epoch count.")
@click.option("-alpha", default=Params.alpha, help="FTRL's learning rate.")
@click.option("-beta", default=Params.beta, help="FTRL's smoothing.")
@click.option("-lambda_1", default=Params.lambda_1, help="FTRL's L1 penalty.")
@click.option("-lambda_2", default=Params.lambda_2, help="FTRL's L2 penalty.")
@click.option("--cv", is_flag=True, help="Cross-validate, and save no model.")
@click.option("-f", "fold", default=Params.fold, help="Folds for --cv.")
@click.option("-sw", "stop_window", default=Params.stop_window, help="Early-stopping window.")
@click.option("-seed", default=Params.seed, help="Seed of initial weights and shuffling.")
@_threads_option
@click.option("--disk", "on_disk", is_flag=True, help="Keep only -block MB of rows in memory.")
@click.option("-block", "block_size", default=Params.block_size, help="Megabytes for --disk.")
@options.build_disable_flag("--dis-lock-free", "lock_free", "Train on one thread.")
@options.build_disable_flag("--dis-es", "early_stop", "Run all epochs, and keep the last.")
@options.build_disable_flag("--no-norm", "normalize", "Do not scale rows to unit length.")
@options.build_quiet_option("Print no table.")
@_log_option
@_no_bin_option
def train(
    data: str, model_path: str | None, text_path: str, cv: bool, quiet: bool, **user_options: Any
) -> None:
    """Train as xLearn does, on libffm rows, libsvm rows or numeric CSV, and save in its format."""
    model_type, task = _MODEL_TYPES_AND_TASKS[user_options.pop("type_index")]
    valid, initial_model_path = user_options.pop("valid"), user_options.pop("initial_model_path")
    params = _build_params(user_options | {"model_type": model_type, "task": task})
    model_path = _derive_path(data, ".model") if model_path is None else model_path

    from ffmcli.compat.xlearn.jobs import TrainingJob

    job = TrainingJob(params, data, valid, initial_model_path)
    with EpochTable(params, _select_writer(model_path, text_path), quiet, show_bar=True) as table:
        if cv:
            job.cross_validate(table)
        else:
            job.fit_model(table, model_path, text_path)


@click.command(context_settings=_CONTEXT_SETTINGS, no_args_is_help=True)
@click.argument("data", metavar="TEST_FILE")
@click.argument("model_path", metavar="MODEL_FILE")
@click.option("-o", "output_path", metavar="FILE", help="Output.  [default: TEST_FILE.out]")
@click.option("--sigmoid", is_flag=True, help="Write probabilities.")
@click.option("--sign", is_flag=True, help="Write 1 where the score is above 0, and else 0.")
@options.build_disable_flag(
    "--no-norm", "normalize", "For a model that xLearn trained with this flag."
)
@_threads_option
@click.option("--disk", is_flag=True, **_IGNORED_OPTION)
@click.option("-block", type=int, **_IGNORED_OPTION)
@_log_option
@_no_bin_option
def predict(data: str, model_path: str, output_path: str | None, **user_options: Any) -> None:
    """Write each row's raw score, and print the loss if the rows have labels."""
    params = _build_params(user_options)
    output_path = _derive_path(data, ".out") if output_path is None else output_path

    from ffmcli.compat.xlearn.jobs import predict_with_saved_model

    predict_with_saved_model(params, data, model_path, output_path, _select_writer(output_path))


def train_main() -> None:
    shell.run_process(train, "xlearn_train")


def predict_main() -> None:
    shell.run_process(predict, "xlearn_predict")
