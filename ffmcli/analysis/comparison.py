"""The evaluation report: metrics overall and by period, and significance tests between models."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from ffmcli.analysis.evaluation import EvaluationResult
from ffmcli.config.table_options import format_time
from ffmcli.losses.calibration import fit_calibration_slope
from ffmcli.losses.metrics import ScoredRows, compute_aucs
from ffmcli.temporal.decay import convert_to_hours

SIGNIFICANCE_LEVEL = 0.05  # over all pairs of models, because the best is selected afterwards
MIN_OBSERVATIONS = 5  # the independent rows or groups that a significance test requires
_MAX_PERIODS = 16


def compare_models(evaluated: EvaluationResult, metrics: Sequence[str] = ()) -> dict[str, Any]:
    """Return the evaluation report as JSON values, with None for undefined metrics."""
    scored_rows, groups, times, time_format = evaluated
    first_rows = next(iter(scored_rows.values()))
    loss_name, mean_label = first_rows.loss.metric, first_rows.compute_mean(first_rows.labels)
    base_loss = _compute_base_loss(first_rows, mean_label)
    report: dict[str, Any] = {"task": first_rows.task, "rows": len(first_rows.labels)}
    report |= {"mean_label": mean_label, "base_loss": base_loss}
    models: dict[str, dict[str, Any]] = {}
    for name, rows in scored_rows.items():
        model_metrics = models[name] = rows.compute_metrics(rows.loss.evaluation_metrics)
        model_metrics |= rows._replace(groups=groups).compute_metrics(metrics)
        if groups is not None and rows.loss.is_classification:
            model_metrics["group_auc"], report["groups_with_auc"] = compute_group_auc(rows, groups)
        model_metrics["relative_loss"] = (
            model_metrics[loss_name] / base_loss if base_loss else math.nan
        )
        model_metrics["mean_prediction"] = rows.compute_mean(rows.compute_predictions())
        model_metrics["calibration_slope"] = fit_calibration_slope(rows)
    if groups is not None:
        report["groups"] = int(groups.max()) + 1
    best = report["best"] = min(models, key=lambda name: models[name][loss_name])
    for name in models.keys() - {best}:
        difference = models[name][loss_name] - models[best][loss_name]
        differences = (
            scored_rows[name].compute_row_losses() - scored_rows[best].compute_row_losses()
        )
        margin = _compute_margin(first_rows.weights, differences, groups, math.comb(len(models), 2))
        # Convert the margin from the unit of row losses to that of the metric.
        if mean_difference := first_rows.compute_mean(differences):
            margin *= difference / mean_difference
        models[name] |= _describe_difference(difference, margin)
    report["models"] = [
        {"model": name}
        | {key: value if value == value else None for key, value in model_metrics.items()}
        for name, model_metrics in models.items()
    ]
    if times is not None and (periods := _evaluate_by_period(scored_rows, times, time_format)):
        report["periods"] = periods
    return report


def _compute_base_loss(rows: ScoredRows, mean: float) -> float:
    """Return the loss of always predicting the mean label."""
    if not rows.loss.compute_curvatures(np.array(mean)):  # all labels are at one end of their range
        return 0.0
    constant = rows._replace(scores=np.full(len(rows.labels), rows.loss.apply_link(mean)))
    return constant.compute_metrics([rows.loss.metric])[rows.loss.metric]


def compute_group_auc(rows: ScoredRows, groups: np.ndarray) -> tuple[float, int]:
    """Return the unweighted mean AUC of the groups that have both classes, and their count."""
    group_aucs = compute_aucs(rows, groups + 1)[1:]  # -1 is no group
    group_aucs = group_aucs[~np.isnan(group_aucs)]
    return float(group_aucs.mean()) if len(group_aucs) else math.nan, len(group_aucs)


def run_paired_test(differences: np.ndarray, model_count: int) -> dict[str, Any]:
    """Test whether a model is worse than the best, given `differences` in independent groups."""
    weights, test_count = np.ones(len(differences)), math.comb(model_count, 2)
    margin = _compute_margin(weights, differences, None, test_count)
    return _describe_difference(float(differences.mean()), margin)


def _describe_difference(difference: float, margin: float) -> dict[str, Any]:
    """Return the report's keys for a model's `difference` from the best. `margin` may be NaN."""
    if math.isnan(margin):
        return {"behind_best": difference, "noise": None, "differs": None}
    return {"behind_best": difference, "noise": margin, "differs": difference > margin}


def _compute_margin(
    weights: np.ndarray, differences: np.ndarray, groups: np.ndarray | None, test_count: int
) -> float:
    """Return the confidence margin of the weighted mean of `differences`.

    A group counts as one observation. The level is Bonferroni-corrected for `test_count` tests.
    """
    residuals = weights * (differences - (differences * weights).sum() / weights.sum())
    if groups is not None:
        observation_indices = np.where(groups < 0, groups.max() + np.cumsum(groups < 0), groups)
        residuals, weights = (
            np.bincount(observation_indices, residuals),
            np.bincount(observation_indices, weights),
        )
    degrees_of_freedom = int(np.count_nonzero(weights)) - 1
    if degrees_of_freedom + 1 < MIN_OBSERVATIONS:
        return math.nan
    standard_error = (
        math.sqrt(np.square(residuals).sum() * (degrees_of_freedom + 1) / degrees_of_freedom)
        / weights.sum()
    )
    z = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2 / test_count)
    # Approximate Student's t quantile from the normal one, adequate from 4 degrees of freedom.
    return float(standard_error) * math.sqrt(
        degrees_of_freedom
        * math.expm1(z * z * (degrees_of_freedom - 1.5) / (degrees_of_freedom - 1) ** 2)
    )


def _evaluate_by_period(
    scored_rows: Mapping[str, ScoredRows], times: np.ndarray, time_format: str
) -> list[Any]:
    """Return each period's metrics as JSON values, or [] if there is only one period.

    Rows without a time are excluded.
    """
    first_rows = next(iter(scored_rows.values()))
    timed_indices = np.flatnonzero(~np.isnan(times) & (first_rows.weights > 0))
    hours, hour_indices = np.unique(convert_to_hours(times[timed_indices]), return_inverse=True)
    starts, periods = np.unique(_compute_period_starts(hours, time_format), return_inverse=True)
    report = []
    for period_index, start in enumerate(starts.tolist() if len(starts) > 1 else []):
        indices, models = timed_indices[(periods == period_index)[hour_indices]], []
        for name, all_rows in scored_rows.items():
            rows = ScoredRows(all_rows.task, *(column[indices] for column in all_rows[1:4]))
            models.append(
                {"model": name, **rows.compute_metrics([rows.loss.metric])}
                | {"mean_prediction": rows.compute_mean(rows.compute_predictions())}
            )
        summary = {"rows": len(indices), "mean_label": rows.compute_mean(rows.labels)}
        report.append({"from": format_time(start, time_format), **summary, "models": models})
    return report


def _compute_period_starts(hours: np.ndarray, time_format: str) -> np.ndarray:
    """Return the period start of each of `hours`, in the shortest unit that gives few periods."""
    days = hours // 24
    candidates = [hours / 24, hours // 6 / 4, days]
    if time_format:
        dates = days.astype("M8[D]")
        candidates.append((days + 3) // 7 * 7 - 3)  # from Monday
        candidates += [
            dates.astype(unit).astype("M8[D]").astype(float) for unit in ("M8[M]", "M8[Y]")
        ]
    step = np.ceil((np.ptp(days) + 1) / _MAX_PERIODS) if len(days) else 1
    uniform_starts = days[:1] + (days - days[:1]) // step * step
    return next(
        (starts for starts in candidates if len(np.unique(starts)) <= _MAX_PERIODS), uniform_starts
    )
