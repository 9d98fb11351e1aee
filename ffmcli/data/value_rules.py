"""A model's rules for scaling entry values, and its constant entries."""

import math
from typing import NamedTuple

import numpy as np

from ffmcli.data.id_counts import IdCounts
from ffmcli.kernels.intrinsics import get_element
from ffmcli.kernels.jit import method

_MIN_SPAN = 0.1  # a model learns almost nothing from a narrower unscaled range
_MAX_MAGNITUDE_RATIO = 30  # of the largest to the smallest value; above it, 0 is plausible


class ValueRules(NamedTuple):
    rule_indices: np.ndarray  # int32 [features]: an index into `rules` or -1; empty without rules
    rules: np.ndarray  # float32 [numbers, 4]: low, high, centre, unit

    @method
    def scale_value(self, feature: int, value: np.float32, scale: np.float32) -> np.float32:
        """Scale `value` by the feature's rule, or else by `scale`, where 0 disables scaling."""
        if len(self.rule_indices) and feature >= 0 and get_element(self.rule_indices, feature) >= 0:
            rule = self.rules[get_element(self.rule_indices, feature)]
            value = (min(max(value, rule[0]), rule[1]) - rule[2]) / rule[3]
            scale = np.float32(1)
        if scale == 0:
            return value
        return np.float32(math.copysign(math.log(np.float32(1) + abs(value)) * scale, value))


class Constants(NamedTuple):
    """Entries that every training row had. They replace the corresponding entries of later rows."""

    features: np.ndarray  # int64
    fields: np.ndarray  # int64
    values: np.ndarray  # float32, unscaled
    scales: np.ndarray  # float32
    # int32 [fields]: the index of the constant that is its only feature, or -1
    index_by_field: np.ndarray
    index_by_feature: np.ndarray  # int32 [features]: its constant or -1; empty without constants


def find_numeric_features(data: IdCounts, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the numeric ids that need individual scaling, and a rule for each.

    An entry with the value 0 is absent, so only a column that stays far from 0 can be centred.
    """
    indices = np.flatnonzero(data.counts >= (row_count + 1) // 2)
    indices = indices[data.get_value_stats(indices)[:, 0] < data.get_value_stats(indices)[:, 1]]
    low, high, total = data.get_value_stats(indices).T
    peak, span = np.maximum(-low, high), high - low
    # Quantize the mean, because its last digits depend on the threads' order of summation.
    mean = (
        low
        + span * np.clip(np.round((total / data.counts[indices] - low) / span * 256), 1, 255) / 256
    )
    is_centred = (low * high > 0) & (_MAX_MAGNITUDE_RATIO * np.minimum(abs(low), abs(high)) >= peak)
    is_needed = is_centred & (peak > 1) | (span < _MIN_SPAN) & (data.counts[indices] >= row_count)
    if not is_needed.any():
        return indices[:0], np.empty((0, 4), np.float32)
    centred = low, high, mean, np.minimum(mean - low, high - mean) / 2
    uncentred = np.minimum(low, 0), np.maximum(high, 0), 0 * mean, np.maximum(abs(mean), peak / 16)
    rules = np.where(is_centred, centred, uncentred).T.astype(np.float32, order="C")
    is_usable = rules[:, 3] > 1e-30
    return indices[is_usable], rules[is_usable]


def find_constants(data: IdCounts, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the ids that every row has with one value, and those values."""
    indices = np.flatnonzero(data.counts == row_count)
    low, high, _ = data.get_value_stats(indices).T
    return indices[low == high], low[low == high].astype(np.float32)
