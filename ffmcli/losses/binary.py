"""Log loss, for labels from 0 to 1. A score is a logit."""

import math
from typing import Any, NamedTuple

import numpy as np

from ffmcli.config.messages import format_setting
from ffmcli.kernels.jit import method
from ffmcli.kernels.vector import Vector, sigmoid
from ffmcli.losses.base import GradientContext, Loss

LABEL_ADVICE = (
    "0/1, -1/1, true/false, yes/no or a fraction; to predict a quantity, give "
    + format_setting("task", "regression")
)


def compute_probabilities(logits: Any) -> Any:
    return 1 / (1 + np.exp(np.minimum(-logits, 80)))


class LogisticGradient(NamedTuple):
    sampling_offset: np.float32

    @method
    def compute_gradients(self, scores: Vector, labels: Vector) -> Vector:
        return sigmoid(scores + self.sampling_offset) - labels


class LogisticLoss(Loss):
    task, metric, tree_objective = "binary", "logloss", "cross_entropy"
    metrics = "logloss", "auc", "acc", "prec", "recall", "f1", "rmse", "mae"
    evaluation_metrics = "logloss", "auc", "acc"
    label_summary, label_requirement = "binary", f"not binary. Use {LABEL_ADVICE}"
    is_classification = True
    sgd_lr = 0.3

    def find_invalid_labels(self, labels: np.ndarray) -> np.ndarray:
        return ~((labels >= 0) & (labels <= 1) | (labels == -1))

    def convert_labels(self, labels: np.ndarray) -> np.ndarray:
        return np.maximum(labels, 0)

    def apply_link(self, prediction: float) -> float:
        rate = min(max(prediction, 1e-9), 1 - 1e-9)
        return math.log(rate / (1 - rate))

    def predict(self, scores: Any) -> Any:
        return compute_probabilities(scores)

    def predict_scalar(self, score: float) -> float:
        return 1 / (1 + math.exp(min(-score, 80)))

    def compute_curvatures(self, predictions: np.ndarray) -> np.ndarray:
        return predictions * (1 - predictions)

    def compute_row_losses(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.log1p(np.exp(-np.abs(scores))) + (np.maximum(scores, 0) - labels * scores)

    def get_initial_bias(self, mean: float) -> float:
        return self.apply_link(mean)

    def get_gradient_variance(self, mean: float) -> float:
        return min(mean + 1e-3, 0.25)

    def get_divergence_threshold(self, largest_label: float) -> float:
        return 10.0

    def create_gradient(self, context: GradientContext) -> LogisticGradient:
        """Training uses raw logits: their offset and scale are only temperature scaling."""
        return LogisticGradient(np.float32(context.sampling_offset))


class ThresholdedLogisticLoss(LogisticLoss):
    """Log loss with the label rule of libffm and xLearn: any number above 0 is positive."""

    thresholds_labels = True

    def find_invalid_labels(self, labels: np.ndarray) -> np.ndarray:
        return np.isnan(labels)

    def convert_labels(self, labels: np.ndarray) -> np.ndarray:
        return (labels > 0).astype(float)
