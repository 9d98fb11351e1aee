"""Validation and statistics of labels from any source."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ffmcli.config.messages import escape_unprintable, format_setting
from ffmcli.data.chunk import Chunk
from ffmcli.errors import DataError
from ffmcli.kernels.intrinsics import get_element
from ffmcli.kernels.jit import kernel
from ffmcli.losses.base import Loss
from ffmcli.losses.binary import LABEL_ADVICE

LABEL_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}  # in any letter case
FLOAT32_MAX = float(np.finfo(np.float32).max)  # the maximum magnitude of a label, weight or value


def get_chunk_targets(chunk: Chunk, loss: Loss) -> np.ndarray:
    """Return the labels of `chunk` as the targets of `loss`."""
    if loss.is_ranking:
        chunk.labels = np.ones(len(chunk))
    if chunk.labels is None:
        raise DataError(
            f"{chunk.locate_row(0)}: the rows have no labels, which are required here. "
            "Start each row with its label; a table needs its label column."
        )
    return to_targets(chunk.labels, loss, chunk.locate_row)


def to_targets(labels: np.ndarray, loss: Loss, locate: Callable[[int], str]) -> np.ndarray:
    """Return `labels` as the targets of `loss`, or raise DataError for the first invalid one."""
    if (is_missing := np.isnan(labels)).any():
        raise DataError(f"{locate(int(is_missing.argmax()))}: the label is missing.")
    if (is_invalid := loss.find_invalid_labels(labels)).any():
        row = int(is_invalid.argmax())
        raise DataError(f"{locate(row)}: the label {labels[row]:g} is {loss.label_requirement}.")
    return loss.convert_labels(labels)


def to_float_column(values: Any, name: str) -> np.ndarray:
    """Convert the labels or weights of a Python caller to a 1-D array of finite floats."""
    try:
        column = np.asarray(values)
        if column.dtype.kind in "OU":
            cells = [
                LABEL_WORDS.get(str(cell).strip().lower(), cell) for cell in column.ravel().tolist()
            ]
            column = np.array(cells, object).reshape(column.shape)
        column = column.astype(float)
    except (TypeError, ValueError) as error:
        raise DataError(f"the {name} must be numbers: {escape_unprintable(str(error))}") from None
    if (
        column.shape[1:] not in ((), (1,))
        or not column.ndim
        or not (abs(column) <= FLOAT32_MAX).all()
    ):
        raise DataError(f"the {name} must be finite numbers, one for each row")
    return column.ravel()


@kernel
def _summarize_labels(
    labels: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[float, float, float, float, float, bool, bool, tuple[float, float], float]:
    """Return the fields of `LabelStats`. `weights` is empty if all are 1."""
    total_weight = total = squared_weights = squared_deviations = 0.0
    minimum, maximum, min_positive, max_label = np.inf, -np.inf, np.inf, -np.inf
    has_zero = has_minus_one = False
    for row in range(len(labels)):
        label, target = get_element(labels, row), get_element(targets, row)
        weight = get_element(weights, row) if len(weights) else 1.0
        total_weight, total = total_weight + weight, total + weight * target
        squared_weights += weight * weight
        if weight > 0:
            minimum, maximum = min(minimum, target), max(maximum, target)
        has_zero, has_minus_one = has_zero | (label == 0), has_minus_one | (label == -1)
        if (label > 0) & (label < min_positive):
            min_positive = label
        max_label = max(max_label, label)
    mean = total / total_weight
    for row in range(len(labels)):
        weight = get_element(weights, row) if len(weights) else 1.0
        deviation = get_element(targets, row) - mean
        squared_deviations += weight * deviation * deviation
    moments = total_weight, mean, squared_deviations, minimum, maximum
    return (*moments, has_zero, has_minus_one, (min_positive, max_label), squared_weights)


@dataclass(frozen=True)
class LabelStats:
    """Weighted moments of the targets. `+` merges the statistics of two sets of rows."""

    total_weight: float = 0.0
    mean: float = 0.0
    squared_deviations: float = 0.0
    minimum: float = math.inf
    maximum: float = -math.inf
    has_zero: bool = False  # among the raw labels
    has_minus_one: bool = False
    positive_range: tuple[float, ...] = ()  # the minimum and maximum of the labels above 0
    squared_weights: float = 0.0

    @classmethod
    def from_encoding(cls, labels: Any) -> "LabelStats":
        """Compute only the flags that `validate` needs, which is faster than `from_labels`."""
        return cls(has_zero=bool((labels == 0).any()), has_minus_one=bool((labels == -1).any()))

    @classmethod
    def from_labels(
        cls, labels: Any, targets: np.ndarray, weights: np.ndarray | None
    ) -> "LabelStats":
        columns = (
            np.require(column, float, ["C", "A", "W"])
            for column in (labels, targets, () if weights is None else weights)
        )
        stats = cls(*_summarize_labels(*columns))
        if not stats.total_weight:
            return cls()
        return stats if stats.positive_range[1] > 0 else replace(stats, positive_range=())

    def __add__(self, other: "LabelStats") -> "LabelStats":
        weight, positives = (
            self.total_weight + other.total_weight,
            self.positive_range + other.positive_range,
        )
        fraction, mean_difference = other.total_weight / (weight or 1), other.mean - self.mean
        return LabelStats(
            weight,
            self.mean + fraction * mean_difference,
            self.squared_deviations
            + other.squared_deviations
            + self.total_weight * fraction * mean_difference**2,
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.has_zero or other.has_zero,
            self.has_minus_one or other.has_minus_one,
            positives and (min(positives), max(positives)),
            self.squared_weights + other.squared_weights,
        )

    @property
    def effective_rows(self) -> float:
        """Kish's effective sample size: the unweighted row count with an equally precise mean."""
        return self.total_weight**2 / self.squared_weights

    def has_one_class(self, loss: Loss) -> bool:
        return loss.is_classification and self.minimum == self.maximum and self.minimum in (0, 1)

    @property
    def standard_deviation(self) -> float:
        return math.sqrt(self.squared_deviations / self.total_weight)

    def validate(self, name: str, loss: Loss) -> None:
        """Raise DataError if binary labels mix the -1/1 and the 0/1 encoding."""
        if (
            loss.is_classification
            and not loss.thresholds_labels
            and self.has_zero
            and self.has_minus_one
        ):
            raise DataError(f"{name}: the labels include both -1 and 0. Use {LABEL_ADVICE}.")

    def check_trainable(self, name: str, loss: Loss, is_update: bool = False) -> None:
        """Raise DataError if the labels cannot train a model.

        An update may have only one class, because an hour of a log may contain no click.
        """
        if not self.total_weight:
            raise DataError(
                f"{name}: every row has the weight zero. At least one weight must be positive."
            )
        self.validate(name, loss)
        if self.has_one_class(loss) and not is_update:
            raise DataError(
                f"{name}: there is only one class, as every row is "
                f"{'positive' if self.minimum else 'negative'}. Training needs rows of both."
                + (
                    f" To learn from positives alone, give {format_setting('item')} and no label."
                    if self.minimum
                    else ""
                )
            )
