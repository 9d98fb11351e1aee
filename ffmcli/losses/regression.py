"""Squared error. Training standardizes the labels, so the defaults suit any unit."""

import math
from typing import Any, NamedTuple

import numpy as np

from ffmcli.kernels.jit import method
from ffmcli.kernels.vector import Vector
from ffmcli.losses.base import GradientContext, Loss


class SquaredGradient(NamedTuple):
    """The gradient of half the squared error against the standardized label."""

    mean: np.float32
    scale: np.float32

    @method
    def compute_gradients(self, scores: Vector, labels: Vector) -> Vector:
        return scores - (labels - self.mean) / self.scale


class SquaredLoss(Loss):
    task, metric, tree_objective = "regression", "rmse", "regression"
    metrics, evaluation_metrics = ("rmse", "mae", "mape"), ("rmse", "mae")
    label_summary, label_requirement = "numbers for regression", "not a finite number"
    has_identity_link = True
    lr_factor, l2_factor = 0.7, 4.0  # its gradients are twice as large as those of log loss

    def find_invalid_labels(self, labels: np.ndarray) -> np.ndarray:
        return ~(np.abs(labels) <= np.finfo(np.float32).max)

    def apply_link(self, prediction: float) -> float:
        return prediction

    def predict(self, scores: Any) -> Any:
        return scores

    def predict_scalar(self, score: float) -> float:
        return score

    def compute_curvatures(self, predictions: np.ndarray) -> np.ndarray:
        return np.ones_like(predictions)

    def compute_row_losses(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.square(scores - labels, dtype=float)

    def compute_metric(self, mean_loss: float) -> float:
        return math.sqrt(mean_loss)

    def fit_score_transform(self, mean: float, deviation: float) -> tuple[float, float]:
        """Both are rounded, so that they do not depend on the order of summation."""
        scale = float(np.float32(deviation)) or 1.0
        if abs(mean) > 1000 * scale:  # float32 would be too coarse
            return round(mean, 4 - int(math.log10(scale))), scale
        return float(np.float32(mean)), scale

    def create_gradient(self, context: GradientContext) -> SquaredGradient:
        mean = context.score_offset - context.label_origin
        return SquaredGradient(np.float32(mean), np.float32(context.score_scale))
