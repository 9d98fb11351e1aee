"""Detection of the few rows whose weights or labels dominate the loss."""

from collections.abc import Callable, Iterator
from functools import partial
from heapq import nlargest
from itertools import chain
from typing import NamedTuple

import numpy as np

from ffmcli.config.messages import warn
from ffmcli.data.chunk import Chunk
from ffmcli.data.labels import LabelStats
from ffmcli.losses.registry import get_loss

_MAX_REPORTED, _MIN_ROWS = 3, 200
_MIN_REPORTED_FRACTION, _DOMINANT_FRACTION = 0.02, 0.3  # fractions of the total


class Outlier(NamedTuple):
    label: float
    weight: float
    locate: Callable[[], str]

    def compute_weight_fraction(self, stats: LabelStats) -> float:
        return self.weight / (stats.total_weight or 1)

    def compute_error_fraction(self, stats: LabelStats) -> float:
        return self.weight * (self.label - stats.mean) ** 2 / (stats.squared_deviations or 1)


def find_outliers(chunk: Chunk, labels: np.ndarray, has_squared_loss: bool) -> list[Outlier]:
    if chunk.weights is None and not has_squared_loss:
        return []
    weights = np.ones(len(chunk)) if chunk.weights is None else chunk.weights
    magnitudes = [weights * (labels - labels.mean()) ** 2] if has_squared_loss else []
    magnitudes += [] if chunk.weights is None else [weights]
    count = min(_MAX_REPORTED, len(chunk))
    rows = sorted(
        {
            row
            for magnitude in magnitudes
            for row in np.argpartition(magnitude, -count)[-count:].tolist()
        }
    )
    return [
        Outlier(float(labels[row]), float(weights[row]), partial(chunk.locate_row, row))
        for row in rows
    ]


def prune_outliers(rows: list[Outlier], stats: LabelStats) -> list[Outlier]:
    """Return only the rows that a warning may list, because each references its chunk's text."""
    return list(dict.fromkeys(chain(*_select_outliers(rows, stats))))


def resolve_locations(rows: list[Outlier]) -> list[Outlier]:
    """Return `rows` without references to their text, so that they can be sent to another host."""
    return [row._replace(locate=partial(str, row.locate())) for row in rows]


def warn_of_outliers(outliers: list[Outlier], stats: LabelStats, row_count: int, task: str) -> None:
    if row_count < _MIN_ROWS:
        return
    weight_outliers, label_outliers = _select_outliers(outliers, stats)
    weight = sum(row.compute_weight_fraction(stats) for row in weight_outliers)
    if weight > _DOMINANT_FRACTION or (weight_outliers and stats.effective_rows < row_count / 100):
        warn(
            f"The weights are so uneven that the {row_count:,} rows have an effective sample "
            f"size of {stats.effective_rows:,.0f}. These hold {weight:.0%} of all the weight: "
            f"{_format_outliers(weight_outliers, 'weight')}. "
            "Cap the weights, unless this is intended."
        )
    elif (
        get_loss(task).has_identity_link
        and (error := sum(row.compute_error_fraction(stats) for row in label_outliers))
        > _DOMINANT_FRACTION
    ):
        warn(
            f"A few labels dominate the squared error, so the model will follow them at the cost "
            f"of the rest. These hold {error:.0%} of it: "
            f"{_format_outliers(label_outliers, 'label')}. "
            "Fix or remove them, or predict the labels' logarithm."
        )


def _select_outliers(rows: list[Outlier], stats: LabelStats) -> Iterator[list[Outlier]]:
    """Yield the rows with the largest fractions of the weight, and then of the squared error."""
    for compute_fraction in Outlier.compute_weight_fraction, Outlier.compute_error_fraction:
        significant = [row for row in rows if compute_fraction(row, stats) > _MIN_REPORTED_FRACTION]
        yield nlargest(_MAX_REPORTED, significant, key=partial(compute_fraction, stats=stats))


def _format_outliers(rows: list[Outlier], attribute: str) -> str:
    return "; ".join(f"{row.locate()} ({attribute} {getattr(row, attribute):g})" for row in rows)
