"""Detection of label leakage, such as a purchase time column when the label is `purchased`."""

import numpy as np

from ffmcli.tables.fit.sample import LabeledSample
from ffmcli.tables.read.cells import Cells

_MIN_MINORITY_ROWS = 20
_MAX_ERROR_RATIO = 0.02  # relative to the errors of always predicting the majority class


def is_label_leak(cells: Cells, sample: LabeledSample) -> bool:
    """Return whether the column's value, or one threshold on it, predicts nearly every label."""
    labels = sample.labels
    if labels is None or len(labels) < 2 * _MIN_MINORITY_ROWS:
        return False
    if ((labels != 0) & (labels != 1)).any():
        return _is_rank_correlated(cells.values.numbers[cells.codes], labels)
    minority_count = min(labels.sum(), len(labels) - labels.sum())
    counts = cells.values.counts
    positives = np.bincount(cells.codes, labels, len(counts))
    error_count = min(
        _count_lookup_errors(counts, positives),
        _count_threshold_errors(cells.values.numbers, counts, positives),
    )
    return bool(
        minority_count >= _MIN_MINORITY_ROWS and error_count <= _MAX_ERROR_RATIO * minority_count
    )


def _count_lookup_errors(counts: np.ndarray, positives: np.ndarray) -> float:
    """Count the errors of predicting each value's majority label.

    A rare value would memorize the labels of its rows, so all rare values form one group.
    """
    is_rare = counts < 10
    counts, positives = (
        np.append(sums[~is_rare], sums[is_rare].sum()) for sums in (counts, positives)
    )
    return np.minimum(positives, counts - positives).sum()


def _count_threshold_errors(
    numbers: np.ndarray, counts: np.ndarray, positives: np.ndarray
) -> float:
    """Count the errors of the best threshold. Non-numeric values form a separate group."""
    is_non_numeric = np.isnan(numbers)
    order = np.argsort(numbers)[: np.sum(~is_non_numeric)]
    rows_below, positives_below = (
        np.append(0, np.cumsum(sums[order])) for sums in (counts, positives)
    )
    negatives_below = rows_below - positives_below
    ascending_errors = positives_below + negatives_below[-1] - negatives_below
    non_numeric_errors = min(
        positives[is_non_numeric].sum(), (counts - positives)[is_non_numeric].sum()
    )
    return min(ascending_errors.min(), rows_below[-1] - ascending_errors.max()) + non_numeric_errors


def _is_rank_correlated(numbers: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether the rank correlation of `numbers` and `labels` is nearly 1 or -1."""
    is_numeric = ~np.isnan(numbers)
    if is_numeric.mean() < 0.9:
        return False
    ranks = [
        np.searchsorted(np.sort(array[is_numeric]), array[is_numeric])
        for array in (numbers, labels)
    ]
    ranks = [rank + np.bincount(rank)[rank] / 2 for rank in ranks]  # ties get their average rank
    return all(rank.std() for rank in ranks) and bool(abs(np.corrcoef(*ranks)[0, 1]) > 0.9995)
