"""The interface of a task's loss. No other code branches on the task."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np


class GradientContext(NamedTuple):
    """What the training kernel needs to relate its raw scores to the stored labels."""

    score_offset: float  # a score is `score_offset + score_scale * raw score`
    score_scale: float
    label_origin: float  # records store each label minus this
    sampling_offset: float  # what down-sampling the negatives adds to a logit


class Loss(ABC):
    """A generalized linear model's loss, with its canonical link.

    A score is the model's output before the inverse link, and a prediction is the expected label.
    """

    task: str
    metric: str  # the name under which the loss is reported
    metrics: tuple[str, ...]  # all metrics that are valid for the task
    evaluation_metrics: tuple[str, ...]  # those that `evaluate` reports by default
    label_summary: str  # completes "label, " in the column summary
    label_requirement: str  # completes "the label 7 is "
    tree_objective: str  # the name of LightGBM's objective

    is_classification = False  # labels are probabilities, so classes and their options apply
    is_ranking = False  # rows have no labels, and scores only order items
    has_identity_link = False
    thresholds_labels = False  # any label above 0 counts as 1
    lr_factor = l2_factor = 1.0  # applied to a model's defaults
    sgd_lr = 0.05

    @abstractmethod
    def find_invalid_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return a mask of the labels that the loss is not defined for."""

    def convert_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return valid labels, as written in the data, as the targets of the loss."""
        return labels

    @abstractmethod
    def apply_link(self, prediction: float) -> float:
        """Return the score whose prediction is `prediction`."""

    @abstractmethod
    def predict(self, scores: Any) -> Any:
        """Apply the inverse link to an array, or to a value of an ONNX graph."""

    @abstractmethod
    def predict_scalar(self, score: float) -> float:
        """Apply the inverse link without NumPy, which would take a microsecond."""

    @abstractmethod
    def compute_curvatures(self, predictions: np.ndarray) -> np.ndarray:
        """Return the derivative of each prediction with respect to its score."""

    @abstractmethod
    def compute_row_losses(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray: ...

    def compute_metric(self, mean_loss: float) -> float:
        """Return the value of `metric` for the weighted mean of the row losses."""
        return mean_loss

    def fit_score_transform(self, mean: float, deviation: float) -> tuple[float, float]:
        """Return the offset and the scale of the scores for labels with these moments."""
        return 0.0, 1.0

    def get_initial_bias(self, mean: float) -> float:
        return 0.0

    def get_gradient_variance(self, mean: float) -> float:
        """Return the typical squared gradient of a row, for labels with this mean."""
        return 1.0

    def get_divergence_threshold(self, largest_label: float) -> float:
        """Return a value of `metric` that is far beyond that of any constant prediction."""
        return 100 * max(largest_label, 1)

    @abstractmethod
    def create_gradient(self, context: GradientContext) -> Any:
        """Return a named tuple whose compiled method `compute_gradients` the kernel calls."""
