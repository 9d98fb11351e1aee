"""Row selections for hold-outs and folds."""

import math
from typing import NamedTuple, Self

import numpy as np

from ffmcli.kernels.intrinsics import GOLDEN_RATIO_64, hash_to_uniform, shift_right
from ffmcli.kernels.jit import kernel, method

BY_POSITION, BY_RANDOM, BY_TIME, BY_LIST = range(4)

_HOLDOUT_FRACTION, _MAX_HOLDOUT_ROWS, MIN_ROWS_FOR_HOLDOUT = 0.1, 200_000, 1000
_MAX_BLOCK_SIZE, _MIN_BLOCKS = 16, 500


class Selection(NamedTuple):
    """The rows whose key is inside, or outside, the range from `low` to `high`.

    The key is a row's time, or else a number in [0, 1): the row's relative position, or a random
    number that is drawn for each block of rows.
    """

    mode: int = BY_POSITION
    low: float = -math.inf
    high: float = math.inf
    inside: bool = True
    seed: int = 0
    row_count: int = 1  # the row count of the whole dataset
    block_size: int = 1
    excluded_keys: np.ndarray = np.empty(0, np.int64)  # the sorted hashes of rows to exclude
    keep_negatives: float = 1.0
    row_mask: np.ndarray = np.empty(0, bool)  # the row mask for BY_LIST

    def compute_mask(self, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return a mask of the rows with these indices and times that the selection includes."""
        mask = np.empty(len(rows), bool)
        _fill_mask(self, rows, times, mask)
        return mask

    def get_complement(self) -> Self:
        return self._replace(inside=not self.inside)

    @method
    def includes_row(self, row: int, time: float) -> bool:
        if self.mode == BY_LIST:
            return self.row_mask[row] == self.inside
        key = row / self.row_count
        if self.mode == BY_TIME:
            key = time if time == time else -math.inf
        elif self.mode == BY_RANDOM:
            key = (
                shift_right(row // self.block_size * GOLDEN_RATIO_64, 11) * 2.0**-53
                + hash_to_uniform(self.seed)
            ) % 1
        return (self.low <= key < self.high) == self.inside


@kernel
def _fill_mask(selection: Selection, rows: np.ndarray, times: np.ndarray, mask: np.ndarray) -> None:
    for index in range(len(rows)):
        mask[index] = selection.includes_row(rows[index], times[index])


def get_holdout_fraction(row_count: int) -> float:
    """Return the fraction of rows to hold out, or 0 if `row_count` is too small."""
    return (
        min(_HOLDOUT_FRACTION, _MAX_HOLDOUT_ROWS / row_count)
        if row_count >= MIN_ROWS_FOR_HOLDOUT
        else 0
    )


def select_range(row_count: int, seed: int, is_random: bool, low: float, high: float) -> Selection:
    """Return the rows whose key is in [`low`, `high`).

    Random keys are drawn per block of rows, which keeps most runs of related rows together.
    """
    if not is_random:
        return Selection(BY_POSITION, float(low), float(high), row_count=row_count)
    block_size = min(max(row_count // _MIN_BLOCKS, 1), _MAX_BLOCK_SIZE)
    return Selection(BY_RANDOM, float(low), float(high), seed=seed, block_size=block_size)


def select_latest_rows(sorted_times: np.ndarray, fraction: float) -> Selection | None:
    cutoff = find_time_cutoff(sorted_times, fraction)
    return None if cutoff is None else Selection(BY_TIME, cutoff)


def find_time_cutoff(times: np.ndarray, fraction: float) -> float | None:
    """Return a cutoff with about `fraction` of sorted `times` at or after it.

    The result is None if ties prevent such a cutoff. A nearby midnight is preferred, because future
    days will also be entirely unseen.
    """
    if not len(times):
        return None
    quantile = times[min(int(len(times) * (1 - fraction)), len(times) - 1)]
    next_time = times[min(np.searchsorted(times, quantile, "right"), len(times) - 1)]
    for cutoffs, max_fraction in (
        ([quantile // 1, quantile // 1 + 1], 2 * fraction),
        ([quantile, next_time], max(fraction, 0.6)),
    ):
        fractions = {
            float(cutoff): 1 - np.searchsorted(times, cutoff) / len(times) for cutoff in cutoffs
        }
        if candidates := [
            cutoff
            for cutoff, held_out in fractions.items()
            if fraction / 3 <= held_out <= max_fraction and held_out < 1
        ]:
            return min(candidates, key=lambda cutoff: abs(math.log(fractions[cutoff] / fraction)))
    return None
