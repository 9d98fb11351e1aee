"""Measurement and correction of the calibration of scores."""

import math

import numpy as np

from ffmcli.losses.base import Loss
from ffmcli.losses.metrics import ScoredRows

_OVERCONFIDENCE_THRESHOLD, _MIN_SCALE = 0.97, 0.7


def fit_calibration_slope(rows: ScoredRows) -> float:
    """Return the coefficient of the scores in a regression of the labels, or NaN if there is none.

    A value below 1 means that the scores are overconfident.
    """
    centered = rows.scores - rows.compute_mean(rows.scores)
    if not (deviation := math.sqrt(rows.compute_mean(centered**2))) > 1e-9:
        return math.nan
    loss = rows.loss
    if loss.has_identity_link:
        return rows.compute_mean(centered * rows.labels) / deviation**2
    mean_label = rows.compute_mean(rows.labels)
    terms = np.stack([np.ones_like(centered), centered / deviation])
    if not loss.compute_curvatures(np.array(mean_label)) > 0:
        return math.nan
    coefficients = np.array([loss.apply_link(mean_label), 0])
    for _ in range(30):  # Newton's method, which diverges if the scores separate the classes
        predictions = loss.predict(coefficients @ terms)
        hessian = (terms * (rows.weights * loss.compute_curvatures(predictions))) @ terms.T
        if not np.linalg.det(hessian / rows.weights.sum()) > 1e-18:
            break
        step = np.linalg.solve(hessian, terms @ (rows.weights * (rows.labels - predictions)))
        coefficients += step / max(np.abs(step).max() / 2, 1)
        if np.abs(step).max() < 1e-7:
            return float(coefficients[1] / deviation)
    return math.nan


def fit_score_shift(
    loss: Loss, scores: np.ndarray, rate: float, weights: np.ndarray | None = None
) -> float:
    """Return the constant to add to `scores` so that the mean prediction is `rate`."""
    shift, weights = 0.0, weights if weights is not None and weights.any() else None
    for _ in range(4):  # Newton's method
        predictions = loss.predict(scores + shift)
        if (curvature := np.average(loss.compute_curvatures(predictions), weights=weights)) > 0:
            shift += min(max((rate - np.average(predictions, weights=weights)) / curvature, -1), 1)
    return float(shift)


def fit_temperature_scaling(rows: ScoredRows) -> tuple[float, float] | None:
    """Return a shift and a scale for overconfident logits, which keep the mean prediction."""
    if (
        not rows.loss.is_classification
        or not (scale := fit_calibration_slope(rows)) < _OVERCONFIDENCE_THRESHOLD
    ):
        return None
    scale, mean_prediction = max(scale, _MIN_SCALE), rows.compute_mean(rows.compute_predictions())
    return fit_score_shift(rows.loss, scale * rows.scores, mean_prediction, rows.weights), scale
