"""A click command with sectioned help and with hints for common usage errors."""

import os
from itertools import pairwise

import click

from ffmcli.config.messages import escape_unprintable

_MIN_OPTIONS_FOR_SECTIONS = 9
_DEFAULT_SECTION = "Other options"
# The parameter names of each section, in display order.
_SECTIONS = {
    "To start with": (
        "label valid item user keys id top seen items group raw write_header trials seconds"
    ),
    "The model": "model task factors regions cross crosses trees blend normalize scale",
    "Labels and weights": "positive impressions weight",
    "The columns": "ignore categorical numeric binned multi multi_sep min_count hash_bits",
    "How long it trains": "epochs metrics patience early_stop hold_out retrain folds",
    "Logs and updates": "time_column half_life user_half_life days init_model checkpoint",
    "The optimiser": "lr l2 l1 optimizer accumulator keep_negatives seed",
    "The schema": "schema refit extend",
    "Reading a table": "delimiter quote decimal encoding header skip_bad_rows",
    "Speed and memory": "threads memory cluster",
}
_TRAINING_SECTIONS = "The model", "How long it trains"
_OUTPUT_FLAGS = "-o", "--out", "--output", "--save", "--model-out", "--model-file", "--model-path"
_INPUT_FLAGS = "-i", "-d", "--in", "--input", "--data", "--train", "--test"
# Flags that other tools use for each parameter.
_FOREIGN_FLAGS = {
    "label": ("--target", "--target-column", "--label-column", "-y", "--y"),
    "valid": ("-v", "--val", "--validation", "--eval", "--eval-set", "--dev", "--test"),
    "epochs": ("-e", "--iterations", "--iters", "--passes"),
    "lr": ("--learning-rate", "--eta"),
    "l2": ("--lambda", "--reg"),
    "ignore": ("--drop", "--exclude"),
    "delimiter": ("--sep",),
    "quote": ("--quotechar", "--quote-char", "--quoting"),
    "threads": ("-j", "--jobs", "--n-jobs", "--nthread"),
    "id": ("--user",),
    "top": ("-n", "-k"),
}


class SectionedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        if len(options) < _MIN_OPTIONS_FOR_SECTIONS:
            return super().format_options(ctx, formatter)
        records = {option.name: row for option in options if (row := option.get_help_record(ctx))}
        titles = [
            title for title in _SECTIONS if "label" in records or title not in _TRAINING_SECTIONS
        ]
        sections = {
            title: [records.pop(name) for name in _SECTIONS[title].split() if name in records]
            for title in titles
        }
        for title, rows in (sections | {_DEFAULT_SECTION: [*records.values()]}).items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
        return None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        original_args = [*args]  # click consumes `args`
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if hint := self._find_hint(ctx, error, original_args):
                raise click.UsageError(escape_unprintable(hint), ctx) from None
            raise

    def _find_hint(
        self, context: click.Context, error: click.UsageError, arguments: list[str]
    ) -> str | None:
        options = {param.name: param for param in self.params if isinstance(param, click.Option)}
        usage = " ".join([context.command_path, *self.collect_usage_pieces(context)[1:]])
        if isinstance(error, click.NoSuchOption):
            flag = error.option_name.lower().replace("_", "-")
            for name, foreign_flags in _FOREIGN_FLAGS.items():
                if flag in foreign_flags and name in options:
                    return f"There is no option {flag}. Use {'/'.join(options[name].opts)}."
            if flag in (*_OUTPUT_FLAGS, *_INPUT_FLAGS, "-m", "--model"):
                return f"There is no option {flag}. Files are positional arguments: {usage}"
        elif isinstance(error, click.BadParameter):
            is_model_option = error.param and error.param is options.get("model")
            tokens = [token for argument in arguments for token in argument.split("=", 1)]
            values = (value for flag, value in pairwise(tokens) if flag == "--model")
            if is_model_option and {".", os.sep} & set(next(values, "")):
                return (
                    "--model is the model type, such as ffm. The model file is a positional "
                    f"argument: {usage}. To resume training a saved model, use --init-model."
                )
        elif "valid" in options and not context.params.get("valid"):
            second_path = context.params.get("model_path")  # the error is an extra argument
            if second_path and os.path.exists(second_path):
                return (
                    f"There are too many file arguments: {usage}. To validate on {second_path}, "
                    "put -p before it. To train on several files, name their directory or put a "
                    "glob in quotes."
                )
        return None
