"""ffmcli inspect."""

import json
from collections.abc import Iterator
from typing import Any

import click

from ffmcli.cli import options
from ffmcli.cli.command import SectionedCommand
from ffmcli.cli.display import check_plot_and_inputs, describe_model, format_metric, format_table
from ffmcli.config.messages import escape_unprintable, log_info
from ffmcli.config.settings import Settings
from ffmcli.data.inputs import Data

_ALWAYS_SHOWN_SETTINGS = ("optimizer", "lr", "l2", "seed")
_SETTINGS_SHOWN_IF_CHANGED = ("l1", "min_count", "keep_negatives", "scale", "early_stop")
_MAX_HISTORY_ROWS = 10


@click.command(cls=SectionedCommand)
@click.argument("model_path", metavar="MODEL")
@click.option(
    "--top",
    type=click.IntRange(1, 1000),
    default=10,
    metavar="N",
    help="The length of each list. Default: 10.",
)
@click.option("--schema", metavar="FILE", help="Name the features by this schema of convert.")
@click.option(
    "--data",
    metavar="FILE",
    help="Count the features in these labelled rows. libffm's and xLearn's models hold no counts.",
)
@options.plot
@options.as_json
@options.model_overrides
@options.table_format
def inspect(
    model_path: str, schema: str | None, data: str | None, plot: str | None, **user_options: Any
) -> None:
    """Show what a model has learned.

    That is its training, and its strongest features, field pairs and feature pairs.

    An effect is what a feature or a pair adds to the score of a row that has it. A strength is the
    root mean square of that over all rows, so rare values are weak. --plot draws the learning
    curves and a heat map of the field pairs.

    \b
    Example:
      ffmcli inspect clicks.model --top 5 --plot model.png
    """
    check_plot_and_inputs(plot, [model_path, schema, data])
    rows = (
        None if data is None else Data(data, table_options=options.pop_table_options(user_options))
    )

    from ffmcli.analysis.inspection import inspect_model
    from ffmcli.api.functions import load

    model = load(
        model_path, state=False, task=user_options["task"], normalize=user_options["normalize"]
    ).trained
    inspection = inspect_model(model, user_options["top"], schema, rows)
    if plot:
        from ffmcli.analysis.plots import plot_inspection

        plot_inspection(plot, inspection)
        log_info(f"Saved the plot in {plot}")
    report = inspection.report
    text = "\n\n".join(_iter_sections(describe_model(model), report))
    click.echo(json.dumps(report) if user_options["as_json"] else text)


def _iter_sections(title: str, report: dict[str, Any]) -> Iterator[str]:
    settings = report["settings"]
    changed_keys = [
        key for key in _SETTINGS_SHOWN_IF_CHANGED if settings.get(key) != getattr(Settings, key)
    ]
    descriptions = [
        f"{key} {settings[key]}"
        for key in (*_ALWAYS_SHOWN_SETTINGS, *changed_keys)
        if key in settings
    ]
    if not report["normalize"]:
        descriptions.append("rows not normalised")
    if report["dialect"] != Settings.dialect:
        descriptions.append(f"{report['dialect']}'s maths")
    yield f"{title}: {report['weights']:,} weights\n" + escape_unprintable(
        ", ".join([f"task {report['task']}", *descriptions])
    )
    if report["history"]:
        yield _format_history(report)
    if features := report["top_features"]:
        rows = [
            [
                entry["feature"],
                *_format_strength_and_effect(entry),
                f"{entry['count']:,}" if entry["count"] else "n/a",
            ]
            for entry in features
        ]
        yield format_table(["Strongest features", "strength", "effect", "count"], rows)
    if pairs := report["top_field_pairs"]:
        rows = [[" & ".join(entry["fields"]), f"{entry['strength']:#.3g}"] for entry in pairs]
        yield format_table(["Strongest field pairs", "strength"], rows)
    if pairs := report["top_crosses"]:
        rows = [
            [" & ".join(entry["features"]), *_format_strength_and_effect(entry)] for entry in pairs
        ]
        yield format_table(["Strongest feature pairs", "strength", "effect"], rows)
    if report["assumptions"]:
        yield "\n".join(report["assumptions"])


def _format_strength_and_effect(entry: dict[str, Any]) -> tuple[str, str]:
    return f"{entry['strength']:#.3g}", f"{entry['effect']:+#.3g}"


def _format_history(report: dict[str, Any]) -> str:
    """Return a table of evenly spaced validation points, plus the best and the last."""
    from ffmcli.losses.registry import get_loss

    history, best_point = report["history"], report["kept"]
    step = 1 << ((len(history) - 1) // _MAX_HISTORY_ROWS).bit_length()
    points = {
        point["epoch"]: point for point in (*history[step - 1 :: step], best_point, history[-1])
    }
    keys = [key for key in best_point if key != "epoch"]
    valid_prefix = "hold-out " if report["held_out"] else "valid "
    titles = [key.replace("valid_", valid_prefix) for key in keys]
    titles[keys.index("train_loss")] = f"train {get_loss(report['task']).metric}"
    rows = [
        [f"{epoch:g} (kept)" if epoch == best_point["epoch"] else f"{epoch:g}"]
        + ["n/a" if point[key] is None else format_metric(point[key]) for key in keys]
        for epoch, point in sorted(points.items())
    ]
    return format_table(["Epoch", *titles], rows)
