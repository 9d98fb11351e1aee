"""ffmcli evaluate."""

import json
from typing import Any

import click

from ffmcli.cli import options
from ffmcli.cli.command import SectionedCommand
from ffmcli.cli.display import check_plot_and_inputs, format_metric, format_table
from ffmcli.config.messages import log_info
from ffmcli.data.inputs import Data
from ffmcli.errors import UsageError

_METRIC_TITLES = {
    "rmse": "RMSE",
    "mae": "MAE",
    "auc": "AUC",
    "group_auc": "group AUC",
    "acc": "accuracy",
    "relative_loss": "loss/base",
    "mean_prediction": "mean pred",
    "calibration_slope": "slope",
}
_VERDICTS = {True: "worse", False: "within noise", None: "too little data"}


@click.command(cls=SectionedCommand)
@click.argument("data")
@click.argument("model_paths", metavar="MODEL...", nargs=-1, required=True)
@click.option(
    "--group",
    metavar="COL",
    help="The user or query of each row: a column, or in sparse rows a field index or qid. "
    "Adds AUC, NDCG, MAP and recall within groups, and accounts for them in the paired test.",
)
@options.build_metrics_option(
    "Report this too, such as f1, ndcg@5, map@5 or recall@100; repeatable."
)
@options.seen
@options.items
@options.plot
@options.as_json
@options.model_overrides
@options.table_format
@options.threads
@options.quiet
def evaluate(
    data: str, model_paths: tuple[str, ...], plot: str | None, **user_options: Any
) -> None:
    """Compare models on labelled data, in one pass.

    A MODEL may be ffmcli's, libffm's or xLearn's. With several, a paired test says whether each is
    behind the best by more than noise. With a time column, the loss is also shown by period.
    --plot draws ROC and calibration curves. A model of positives is evaluated on its lists.

    \b
    Example:
      ffmcli evaluate test.csv lr.model ffm.model --group user --plot roc.png
    """
    check_plot_and_inputs(plot, [data, *model_paths, user_options["seen"], user_options["items"]])
    table_options = options.pop_table_options(user_options)
    overrides = {name: user_options[name] for name in ("task", "normalize")}

    from ffmcli.api.evaluate import run_evaluation
    from ffmcli.api.model import Model
    from ffmcli.formats.files import read_model

    models = {
        path: Model(read_model(path, lenient=len(model_paths) > 1, **overrides))
        for path in model_paths
    }
    if plot and any(model.trained.spec.loss.is_ranking for model in models.values()):
        raise UsageError("--plot draws the predictions for labelled rows, and these have no labels")
    seen, items = (
        Data.from_optional(user_options[name], table_options) for name in ("seen", "items")
    )
    report, evaluated = run_evaluation(
        models,
        Data(data, table_options=table_options),
        user_options["group"],
        user_options["metrics"] or (),
        seen,
        items,
        user_options["threads"],
    )
    if plot and evaluated:
        from ffmcli.analysis.plots import plot_evaluation

        plot_evaluation(plot, evaluated.scored_rows, report)
        log_info(f"Saved the plot in {plot}")
    click.echo(json.dumps(report) if user_options["as_json"] else _format_report(report))


def _format_report(report: dict[str, Any]) -> str:
    from ffmcli.losses.registry import get_loss

    models = report["models"]
    loss = get_loss(report["task"])
    keys = [key for key in dict.fromkeys([loss.metric, *_METRIC_TITLES]) if key in models[0]]
    keys += [
        key for key in models[0] if key not in (*keys, "model", "behind_best", "noise", "differs")
    ]
    titles = ["model", *(_METRIC_TITLES.get(key, key) for key in keys)]
    rows = [[result["model"], *(_format_cell(result[key]) for key in keys)] for result in models]
    if len(models) > 1:
        titles += ["behind best", "verdict"]
        for row, result in zip(rows, models, strict=True):
            if result["model"] == report["best"]:
                row += ["", "best"]
            else:
                difference = " ± ".join(map(_format_cell, (result["behind_best"], result["noise"])))
                row += [difference, _VERDICTS[result["differs"]]]
    summary = f"{report['rows']:,} rows"
    if "groups" in report:
        summary += f" in {report['groups']:,} groups"
    if loss.is_ranking:
        return f"{summary}, lists from {report['items']:,} items\n{format_table(titles, rows)}"
    if "groups_with_auc" in report:
        summary += f" ({report['groups_with_auc']:,} with both classes)"
    return (
        f"{summary}, mean label {format_metric(report['mean_label'])}, "
        f"base {loss.metric} {format_metric(report['base_loss'])}\n"
        + format_table(titles, rows)
        + _format_periods(report, loss.metric)
    )


def _format_periods(report: dict[str, Any], loss_name: str) -> str:
    if "periods" not in report:
        return ""
    models = report["models"]
    if len(models) > 1:
        keys, names = [loss_name], [result["model"] for result in models]
    else:
        keys = [loss_name, "mean_prediction"]
        names = [_METRIC_TITLES.get(key, key) for key in keys]
    rows = [
        [period["from"], f"{period['rows']:,}", _format_cell(period["mean_label"])]
        + [_format_cell(result[key]) for result in period["models"] for key in keys]
        for period in report["periods"]
    ]
    return f"\n\n{_METRIC_TITLES.get(loss_name, loss_name)} by period\n" + format_table(
        ["from", "rows", "mean label", *names], rows
    )


def _format_cell(value: float | None) -> str:
    if value is None:
        return "n/a"
    return format_metric(value) if abs(value) >= 0.001 else f"{value:.2g}"
