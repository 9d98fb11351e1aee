"""Exact, weighted metrics. A soft label counts as that fraction of a positive row."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from ffmcli.config.settings import parse_metric_cutoff
from ffmcli.losses.base import Loss
from ffmcli.losses.list_metrics import RankedRows
from ffmcli.losses.registry import get_loss
from ffmcli.system.threads import map_blocks


def is_higher_better(metric: str) -> bool:
    return metric in ("auc", "acc", "prec", "recall", "f1") or parse_metric_cutoff(metric) > 0


class ScoredRows(NamedTuple):
    """Rows that a model has scored."""

    task: str
    scores: np.ndarray  # before the inverse link
    labels: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None  # for ranking metrics: each row's group index, or -1

    @classmethod
    def concatenate(cls, batches: Iterable["ScoredRows"]) -> "ScoredRows":
        tasks, *columns, _ = zip(*batches, strict=True)
        return cls(tasks[0], *(np.concatenate(column, dtype=float) for column in columns))

    @property
    def loss(self) -> Loss:
        return get_loss(self.task)

    def compute_mean(self, values: np.ndarray) -> float:
        return _divide((values * self.weights).sum(), self.weights.sum(), math.nan)

    def compute_predictions(self) -> np.ndarray:
        return self.loss.predict(self.scores)

    def compute_row_losses(self) -> np.ndarray:
        row_losses, compute_losses = np.empty(len(self.scores)), self.loss.compute_row_losses

        def fill_block(block: slice) -> None:
            with np.errstate(all="ignore"):  # a worker thread does not inherit the caller's state
                row_losses[block] = compute_losses(self.scores[block], self.labels[block])

        map_blocks(fill_block, len(row_losses))
        return row_losses

    def rank_groups(self) -> RankedRows:
        assert self.groups is not None
        return RankedRows.from_scores(
            self.scores, self.labels, np.where(self.weights > 0, self.groups, -1)
        )

    def compute_metrics(self, names: Iterable[str]) -> dict[str, float]:
        get_ranked_rows = cache(self.rank_groups)
        metrics = _METRICS | {self.loss.metric: _compute_loss_metric}
        return {
            name: get_ranked_rows().compute_metric(name)
            if parse_metric_cutoff(name)
            else metrics[name](self)
            for name in names
        }


class RunningLoss:
    """The weighted mean loss of rows that arrive in batches."""

    def __init__(self, task: str) -> None:
        self.task = task
        self.total = self.weight = 0.0

    def add_rows(self, rows: ScoredRows) -> None:
        with np.errstate(all="ignore"):  # a diverged training is reported by its loss
            self.total += float((rows.compute_row_losses() * rows.weights).sum())
        self.weight += float(rows.weights.sum())

    def merge_loss(self, other: "RunningLoss") -> None:
        self.total += other.total
        self.weight += other.weight

    @property
    def value(self) -> float:
        return get_loss(self.task).compute_metric(_divide(self.total, self.weight))


def compute_roc_steps(rows: ScoredRows, groups: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
    """Return the negatives' weight, the positives' weight and the group at each distinct score.

    Within each group, the scores are in descending order.
    """
    order = np.argsort(-rows.scores) if groups is None else np.lexsort((-rows.scores, groups))
    groups = np.zeros(len(order), np.intp) if groups is None else groups[order]
    is_new = (np.diff(rows.scores[order], prepend=np.inf) != 0) | (np.diff(groups, prepend=0) != 0)
    starts, positives = np.flatnonzero(is_new), rows.labels * rows.weights
    sums = (
        np.add.reduceat(weights[order], starts) for weights in (rows.weights - positives, positives)
    )
    return *sums, groups[starts]


def compute_aucs(rows: ScoredRows, groups: np.ndarray | None = None) -> np.ndarray:
    """Return the AUC of each group index, or NaN if the group lacks a class."""
    negatives, positives, groups = compute_roc_steps(rows, groups)
    with np.errstate(invalid="ignore"):
        totals = np.bincount(groups, positives)
        # Normalize first, or a heavy group would cost the later ones precision in the sum.
        fractions = np.nan_to_num(positives / totals[groups])
        recalls = np.cumsum(fractions) - fractions / 2 - (np.cumsum(totals > 0) - 1)[groups]
        areas = np.bincount(groups, negatives * recalls) / np.bincount(groups, negatives)
    return np.where(totals > 0, areas, np.nan)


def _divide(numerator: float, denominator: float, default: float = 0.0) -> float:
    return float(numerator / denominator) if denominator else default


def _compute_loss_metric(rows: ScoredRows) -> float:
    return rows.loss.compute_metric(rows.compute_mean(rows.compute_row_losses()))


def _compute_hit_fraction(rows: ScoredRows) -> float:
    return rows.compute_mean(rows.labels * (rows.scores > 0))


def _compute_errors(rows: ScoredRows) -> np.ndarray:
    return np.abs(rows.compute_predictions() - rows.labels)


_METRICS: dict[str, Callable[[ScoredRows], float]] = {
    "auc": lambda rows: float(compute_aucs(rows)[0]),
    "acc": lambda rows: rows.compute_mean(np.where(rows.scores > 0, rows.labels, 1 - rows.labels)),
    "prec": lambda rows: _divide(_compute_hit_fraction(rows), rows.compute_mean(rows.scores > 0)),
    "recall": lambda rows: _divide(_compute_hit_fraction(rows), rows.compute_mean(rows.labels)),
    "f1": lambda rows: _divide(
        2 * _compute_hit_fraction(rows), rows.compute_mean(rows.labels + (rows.scores > 0))
    ),
    "rmse": lambda rows: math.sqrt(rows.compute_mean(_compute_errors(rows) ** 2)),
    "mae": lambda rows: rows.compute_mean(_compute_errors(rows)),
    "mape": lambda rows: rows.compute_mean(
        _compute_errors(rows) / np.maximum(np.abs(rows.labels), 2.0**-52)
    ),
}
