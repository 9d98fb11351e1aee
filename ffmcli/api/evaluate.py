"""Evaluation of models of any task."""

from collections.abc import Mapping, Sequence
from typing import Any

from ffmcli.analysis.comparison import compare_models
from ffmcli.analysis.evaluation import EvaluationResult, evaluate_models
from ffmcli.api.model import Model
from ffmcli.config.messages import format_setting
from ffmcli.config.settings import RANKING_METRICS, parse_metric_cutoff
from ffmcli.data.inputs import Data
from ffmcli.errors import UsageError


def run_evaluation(
    models: Mapping[str, Model],
    data: Data,
    group: str | None,
    metrics: Sequence[str],
    seen: Data | None,
    items: Data | None,
    threads: int | None,
) -> tuple[dict[str, Any], EvaluationResult | None]:
    """Return the report and, for labelled rows, each model's scores.

    `metrics` are reported in addition to the task's default metrics.
    """
    trained = {name: model.trained for name, model in models.items()}
    first_model = next(iter(trained.values()))
    if all(model.spec.loss.is_ranking for model in trained.values()):
        from ffmcli.analysis.list_evaluation import evaluate_lists

        catalogs = {name: model.get_catalog(items) for name, model in models.items()}
        metrics = metrics or RANKING_METRICS
        return evaluate_lists(catalogs, data, seen, group, metrics, threads), None
    if seen or items:
        raise UsageError(
            f"{format_setting('seen' if seen else 'items')} is for models that were trained with "
            f"{format_setting('item')}"
        )
    supported = first_model.spec.loss.metrics
    if unsupported := [
        name for name in metrics if name not in supported and not parse_metric_cutoff(name)
    ]:
        choices = ", ".join(supported + RANKING_METRICS)
        raise UsageError(
            f"{format_setting('metrics', unsupported[0])} does not suit the model; choose from "
            f"{choices}"
        )
    if group is None and (list_metrics := [name for name in metrics if parse_metric_cutoff(name)]):
        if first_model.schema_json:
            raise UsageError(
                f"{format_setting('metrics', list_metrics[0])} ranks the rows of each "
                f"{format_setting('group')}"
            )
        group = "qid"
    evaluated = evaluate_models(trained, data, group, threads)
    default_metrics = () if group is None else RANKING_METRICS
    return compare_models(evaluated, metrics or default_metrics), evaluated
