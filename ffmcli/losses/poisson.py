"""Poisson deviance, for counts. A score is the logarithm of the expected count."""

import math
from typing import Any, NamedTuple

import numpy as np

from ffmcli.kernels.jit import method
from ffmcli.kernels.vector import Vector, clip, exp
from ffmcli.losses.base import GradientContext, Loss

_MAX_SCORE = 80  # its exponential is finite in float32
_MAX_RAW_SCORE = 20.0  # the optimizers square the gradient, which must stay finite too
_MIN_MEAN = 1e-9


class PoissonGradient(NamedTuple):
    """The gradient (mean · exp(raw score) - label) / max(mean, 1).

    The divisor bounds the curvature at the mean label by 1, so that the defaults suit any scale.
    """

    mean: np.float32
    label_origin: np.float32
    divisor: np.float32

    @method
    def compute_gradients(self, scores: Vector, labels: Vector) -> Vector:
        predictions = exp(clip(scores, -_MAX_RAW_SCORE, _MAX_RAW_SCORE)) * self.mean
        return (predictions - (labels + self.label_origin)) / self.divisor


class PoissonLoss(Loss):
    task, metric, tree_objective = "poisson", "deviance", "poisson"
    metrics = evaluation_metrics = "deviance", "rmse", "mae"
    label_summary, label_requirement = "counts", "not a count, which is a number from 0 up"
    sgd_lr = 0.01

    def find_invalid_labels(self, labels: np.ndarray) -> np.ndarray:
        return ~((labels >= 0) & (labels <= np.finfo(np.float32).max))

    def apply_link(self, prediction: float) -> float:
        return math.log(max(prediction, _MIN_MEAN))

    def predict(self, scores: Any) -> Any:
        return np.exp(np.minimum(scores, _MAX_SCORE))

    def predict_scalar(self, score: float) -> float:
        return math.exp(min(score, _MAX_SCORE))

    def compute_curvatures(self, predictions: np.ndarray) -> np.ndarray:
        return predictions

    def compute_row_losses(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        scores, labels = np.asarray(scores, float), np.asarray(labels, float)
        log_labels = np.log(np.where(labels > 0, labels, 1))
        return 2 * (labels * (log_labels - scores - 1) + self.predict(scores))

    def fit_score_transform(self, mean: float, deviation: float) -> tuple[float, float]:
        """Round the offset, so that it does not depend on the order of summation."""
        return float(np.float32(self.apply_link(mean))), 1.0

    def get_gradient_variance(self, mean: float) -> float:
        return min(mean + 1e-3, 1.0)

    def create_gradient(self, context: GradientContext) -> PoissonGradient:
        mean = math.exp(context.score_offset)
        return PoissonGradient(*map(np.float32, (mean, context.label_origin, max(mean, 1))))
