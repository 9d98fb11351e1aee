"""Options that several commands share. An omitted option has the value None."""

import logging
import os
import re
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import click

from ffmcli.config import limits
from ffmcli.config.messages import log
from ffmcli.config.settings import HOLD_OUT_STRATEGIES, MODELS, OPTIMIZERS, TASKS
from ffmcli.config.table_options import MAX_HASH_BITS, MAX_TREES, TableOptions, split_names

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def combine_options(*decorators: Decorator) -> Decorator:
    def apply_decorators(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def build_disable_flag(flag: str, name: str, help_text: str) -> Decorator:
    """Return a `flag` that sets the parameter `name` to False, which is otherwise None."""
    return click.option(
        flag,
        name,
        is_flag=True,
        help=help_text,
        callback=lambda _, __, is_set: False if is_set else None,
    )


def build_quiet_option(help_text: str) -> Decorator:
    def set_log_level(_context: Any, _option: Any, is_quiet: bool) -> bool:
        log.setLevel(logging.WARNING if is_quiet else logging.INFO)
        return is_quiet

    return click.option("--quiet", is_flag=True, help=help_text, callback=set_log_level)


def get_default_model_path(data_path: str) -> str:
    name = "stdin" if data_path == "-" else os.path.basename(os.path.abspath(data_path))
    return f"{name if os.path.exists(data_path) else re.sub(r'[][*?]', '_', name)}.model"


def _build_choice_option(*names: str, choices: tuple[str, ...], **attributes: Any) -> Decorator:
    return click.option(*names, type=click.Choice(choices, case_sensitive=False), **attributes)


def build_metrics_option(help_text: str) -> Decorator:
    return click.option(
        "--metric",
        "metrics",
        metavar="NAME",
        multiple=True,
        callback=lambda _, __, names: tuple(map(str.lower, names)) or None,
        help=help_text,
    )


_build_int_option = partial(click.option, type=int, metavar="N")
_build_float_option = partial(click.option, type=float, metavar="X")

threads = _build_int_option(
    "-s",
    "--threads",
    type=click.IntRange(1, limits.MAX_THREADS),
    help="Default: the cores that the process may use.",
)
quiet = build_quiet_option("Print only warnings and errors.")
cluster = click.option(
    "--cluster",
    metavar="ADDRESS",
    help="Run on this Dask scheduler's workers; local:N starts N worker processes here.",
)
keys = click.option(
    "--id",
    "keys",
    metavar="COL",
    multiple=True,
    help="Copy this column of a table first; repeatable.",
)
seen = click.option(
    "--seen", metavar="TABLE", help="Leave out of each user's list the items that it has here."
)
items = click.option(
    "--items", metavar="TABLE", help="The items to list. Default: those of the training."
)
plot = click.option("--plot", metavar="FILE", help="Save a plot: .png, .svg or .pdf.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON on standard output.")

model_overrides = combine_options(
    _build_choice_option(
        "--task", choices=TASKS, help="For xLearn's TXT models, which do not record it."
    ),
    build_disable_flag(
        "--no-norm", "normalize", "For xLearn's models that were trained with --no-norm."
    ),
)

training = combine_options(
    click.option(
        "-p",
        "--valid",
        metavar="FILE",
        help="Validation data: stop early, and keep the best model.",
    ),
    click.option(
        "--retrain",
        is_flag=True,
        help="With -p: once the epochs are known, train on the validation rows too.",
    ),
    _build_choice_option(
        "--hold-out",
        choices=HOLD_OUT_STRATEGIES,
        help="Without -p: the rows to validate on. Default: follow the data.",
    ),
    _build_float_option(
        "--half-life",
        metavar="DAYS",
        help="The age at which a row's weight halves; 0 for no decay. Default: validate it.",
    ),
    build_disable_flag("--no-days", "days", "Do not make each day of the rows' time a feature."),
    build_disable_flag("--no-crosses", "crosses", "Do not search for feature crosses."),
    _build_float_option(
        "-t",
        "--epochs",
        metavar="N",
        help="The maximum epoch count with -p; without it, the exact count.",
    ),
    _build_choice_option(
        "--model",
        choices=MODELS,
        help="The model type. Default: ffm, or fm for libsvm rows and a lone --item.",
    ),
    _build_choice_option("--task", choices=TASKS, help="Default: binary."),
    _build_int_option("-k", "--factors", help="Latent factors, for the models that have them."),
    _build_int_option("--regions", help="Regions of plm. Default: 12."),
    _build_float_option(
        "-r", "--lr", help="Learning rate. Like -k and -l, it defaults to suit the model."
    ),
    _build_float_option("-l", "--l2", help="L2 penalty."),
    _build_float_option(
        "--accumulator",
        help="AdaGrad's initial sum of squares. A small one speeds up rare values.",
    ),
    _build_float_option(
        "--l1", help="L1 penalty, for exact zeros and a smaller file. Implies ftrl."
    ),
    _build_choice_option(
        "--optimizer", choices=OPTIMIZERS, help="Default: rowwise for FFM, else adagrad."
    ),
    build_metrics_option(
        "Report this too; repeatable. Early stopping watches the first. Such as "
        "auc, acc, prec, recall, f1, rmse, mae or mape; with --item, ndcg@K, map@K or recall@K."
    ),
    _build_float_option("--patience", metavar="N", help="Stop after N epochs without improvement."),
    build_disable_flag("--no-early-stop", "early_stop", "Run all epochs, and keep the last model."),
    build_disable_flag("--no-norm", "normalize", "Do not scale rows to unit length."),
    build_disable_flag(
        "--no-scale", "scale", "Do not compress the fields that have values beyond ±1."
    ),
    _build_float_option(
        "--keep-negatives",
        metavar="SHARE",
        help="Train on this fraction of the negatives. Predictions stay calibrated.",
    ),
    click.option("--init-model", metavar="FILE", help="Resume training from this model."),
    click.option(
        "--checkpoint",
        metavar="FILE",
        help="Save the progress here periodically, and resume from it if it exists.",
    ),
    _build_choice_option(
        "--format",
        "file_format",
        choices=("binary", "text"),
        default="binary",
        help="The file format of MODEL.",
    ),
    _build_int_option("--seed", help="For the initial weights and the shuffling. Default: 0."),
    threads,
    click.option(
        "--memory",
        metavar="SIZE",
        help="Parsed data beyond this, such as 4G, goes to a temporary file. "
        "Default: a quarter of the memory.",
    ),
    cluster,
    quiet,
)


def pop_table_options(user_options: dict[str, Any]) -> TableOptions:
    """Remove the table options from `user_options`, and return them."""
    names = user_options.keys() & {field.name for field in fields(TableOptions)} - {"task"}
    return TableOptions(
        **{name: value for name in names if (value := user_options.pop(name)) is not None}
    )


def _build_columns_option(flag: str, help_text: str) -> Decorator:
    def split_lists(_context: Any, _option: Any, lists: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for text in lists for name in split_names(text))

    return click.option(flag, metavar="COLS", multiple=True, callback=split_lists, help=help_text)


def _build_option(usage: str, help_text: str, *name: str, value_type: Any = None) -> Decorator:
    flag, metavar = usage.split()
    return click.option(flag, *name, metavar=metavar, help=help_text, type=value_type)


table_format = combine_options(
    _build_option(
        "--delimiter TEXT", "What separates cells, such as ';', '::' or 'tab'. Default: detect."
    ),
    _build_option(
        "--quote CHAR", "The quote character, or 'none' if quotes are literal. Default: '\"'."
    ),
    _build_option("--decimal CHAR", "The decimal mark, '.' or ','. Default: detect."),
    _build_option("--encoding NAME", "The table's encoding, such as cp1252. Default: UTF-8."),
    build_disable_flag(
        "--no-header", "header", "The first row is data. Columns are named 0, 1, 2 and so on."
    ),
    click.option(
        "--skip-bad-rows",
        is_flag=True,
        default=None,
        help="Count and skip malformed rows, unless they are many. predict writes nan for each.",
    ),
)
implicit_feedback = combine_options(
    _build_columns_option(
        "--item",
        "In place of --label: every row is a positive. "
        "These describe the item; the first is its key.",
    ),
    _build_option(
        "--user COL", "With --item: the column that identifies the user. Default: detect."
    ),
    click.option(
        "--user-half-life",
        type=float,
        metavar="SHARE",
        help="With --item: a row counts half if this fraction of its user's rows came later. "
        "Default: validate it.",
    ),
)
table = combine_options(
    _build_option("--label COL", "The table's column to predict."),
    click.option(
        "--positive",
        metavar="VALUE",
        multiple=True,
        help="A label that counts as 1, or a comparison such as '>=4'; repeatable.",
    ),
    _build_option("--impressions COL", "The label counts clicks out of this column's number."),
    _build_option("--weight COL", "The column of row weights."),
    _build_option(
        "--time-column COL", "The column that says when a row happened, or 'none'. Default: detect."
    ),
    _build_columns_option("--categorical", "Columns in which each value is a feature."),
    _build_columns_option("--numeric", "Columns to keep as one scaled number."),
    _build_columns_option("--binned", "Columns of numbers to cut into ranges."),
    _build_columns_option("--multi", "Columns with several values in a cell."),
    _build_columns_option(
        "--ignore",
        "Columns to leave out, or components such as date.day. COLS are separated by commas.",
    ),
    click.option(
        "--cross",
        metavar="A,B",
        multiple=True,
        help="Join these columns into one more field; repeatable.",
    ),
    _build_option("--multi-sep TEXT", "What separates the values in a cell. Default: detect."),
    _build_option(
        "--min-count N",
        "Values seen fewer than N times share one id in each field.",
        value_type=click.IntRange(1),
    ),
    _build_option(
        "--hash BITS",
        "Hash a table's values to ids below 2^BITS, and keep no list of them.",
        "hash_bits",
        value_type=click.IntRange(1, MAX_HASH_BITS),
    ),
    _build_option(
        "--trees N",
        "Grow N boosted trees on a table, and add each as a field. Try 30.",
        value_type=click.IntRange(0, MAX_TREES),
    ),
    table_format,
)
