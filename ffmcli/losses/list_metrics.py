"""NDCG, MAP and recall of the first K rows of each group, by their scores.

A row's label is its gain, and it is relevant if that is above 0. Rows of equal score count with
the mean of all their orders, so that the row order of a file cannot leak labels.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from ffmcli.config.settings import parse_metric_cutoff


class RankedRows(NamedTuple):
    """Rows sorted by group and descending score. Tied rows have the mean of their values."""

    groups: np.ndarray
    ranks: np.ndarray  # from 0
    gains: np.ndarray
    ideal_gains: np.ndarray  # in the ideal order
    hits: np.ndarray  # the probability that the row at this rank is relevant
    precisions: np.ndarray  # `hits` times the precision at this rank

    @classmethod
    def from_scores(cls, scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Self:
        """Rank the rows, excluding those of group -1."""
        order = np.lexsort((-scores, groups))[np.count_nonzero(groups < 0) :]
        scores, gains, groups = scores[order], np.maximum(labels[order], 0), groups[order]
        indices, is_first = np.arange(len(order)), np.diff(groups, prepend=-1) != 0
        is_new = is_first | (np.diff(scores, prepend=np.inf) != 0)
        group_start, tie = np.maximum.accumulate(indices * is_first), np.cumsum(is_new) - 1
        tie_start, tie_size = indices[is_new][tie], np.bincount(tie)[tie]
        tie_hits, hit_sums = np.bincount(tie, gains > 0)[tie], np.append(0, np.cumsum(gains > 0))
        tied_before = (indices - tie_start) * (tie_hits - 1) / np.maximum(tie_size - 1, 1)
        hit_counts = hit_sums[tie_start] - hit_sums[group_start] + tied_before + 1
        return cls(
            groups,
            indices - group_start,
            np.bincount(tie, gains)[tie] / tie_size,
            gains[np.lexsort((-gains, groups))],
            tie_hits / tie_size,
            tie_hits / tie_size * hit_counts / (indices - group_start + 1),
        )

    def compute_group_metrics(self, metric: str) -> np.ndarray:
        """Return `metric` for each group that has a relevant row."""
        cutoff = parse_metric_cutoff(metric)
        hit_counts = np.bincount(self.groups, self.ideal_gains > 0)

        def sum_top(values: np.ndarray) -> np.ndarray:
            return np.bincount(self.groups, values * (self.ranks < cutoff))[hit_counts > 0]

        if metric.startswith("ndcg"):
            dishit_counts = np.log2(self.ranks + 2)
            return sum_top(self.gains / dishit_counts) / sum_top(self.ideal_gains / dishit_counts)
        if metric.startswith("map"):
            return sum_top(self.precisions) / np.minimum(hit_counts[hit_counts > 0], cutoff)
        return sum_top(self.hits) / hit_counts[hit_counts > 0]

    def compute_metric(self, metric: str) -> float:
        values = self.compute_group_metrics(metric)
        return float(values.mean()) if len(values) else math.nan
