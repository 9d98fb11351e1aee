"""Bin edges and scaling parameters for numeric columns."""

from itertools import pairwise

import numpy as np

from ffmcli.tables.fields.parsing.lists import CellItems
from ffmcli.tables.fields.slots import compute_signed_log
from ffmcli.tables.read.cells import compute_digests

_MIN_BIN_ROWS = 10
_MAX_SCALED_ENTRIES = 10_000


def find_edges(numbers: np.ndarray, counts: np.ndarray, bin_count: float) -> np.ndarray:
    """Return edges for about `bin_count` equal-frequency bins of the sorted, distinct `numbers`.

    `counts` are their frequencies. A frequent value gets exactly one bin, so a column that is
    mostly one value keeps its resolution. Bin sizes halve towards both ends, to resolve long tails.
    """
    if len(numbers) < 2:
        return np.empty(0)
    min_bin_rows = min(_MIN_BIN_ROWS, max(counts.sum() / 8, 1))
    bin_size = float(counts.sum())
    while (
        next_size := max(np.minimum(counts, bin_size).sum() / bin_count, min_bin_rows)
    ) < 0.999 * bin_size:
        bin_size = next_size
    weights = np.minimum(counts, bin_size)
    cumulative, total = np.cumsum(weights)[:-1], weights.sum()
    tails = bin_size / 2.0 ** np.arange(1, 5)
    tails = tails[tails >= 2 * min_bin_rows]
    cut_points = np.sort(
        [*np.arange(bin_size, total - bin_size / 2, bin_size), *tails, *(total - tails)]
    )
    bin_indices = np.searchsorted(cut_points, cumulative + 1e-6)
    is_cut = (
        (np.diff(bin_indices, prepend=0) > 0) | (counts[:-1] >= bin_size) | (counts[1:] >= bin_size)
    )
    return np.array(
        [_choose_edge(*numbers[cut : cut + 2].tolist()) for cut in np.flatnonzero(is_cut)]
    )


def compute_separating_edges(numbers: np.ndarray) -> np.ndarray:
    """Return edges that put each of the sorted `numbers` in a separate bin."""
    return np.array([_choose_edge(*pair) for pair in pairwise(numbers.tolist())])


def find_entry_scales(items: CellItems) -> np.ndarray:
    """Return a row (digest, center, unit, limit) for each vector entry that exceeds ±1."""
    assert items.amounts is not None
    entry_ids = compute_digests(items.cells.values.keys)[items.cells.codes]
    large_ids = entry_ids[np.abs(items.amounts) > 1]
    needs_scaling = np.isin(entry_ids, large_ids) & np.isfinite(items.amounts)
    order = np.flatnonzero(needs_scaling)[np.argsort(entry_ids[needs_scaling], kind="stable")]
    distinct, starts, counts = np.unique(entry_ids[order], return_index=True, return_counts=True)
    scales = []
    for index in np.sort(np.argsort(-counts, kind="stable")[:_MAX_SCALED_ENTRIES]):
        amounts = np.clip(items.amounts[order[starts[index] :][: counts[index]]], -1e100, 1e100)
        # An absent entry is 0, so a sparse entry cannot be centered.
        if counts[index] < len(items.lengths):
            amounts = np.append(amounts, 0)
        scales.append([distinct[index], *find_scale(*np.unique(amounts, return_counts=True))])
    return np.array(scales, float).reshape(-1, 4)


def find_scale(numbers: np.ndarray, counts: np.ndarray) -> tuple[float, float, float]:
    """Return the center, unit and limit that map the sorted `numbers` into [-1, 1]."""
    if not numbers.any():
        return 0.0, 1.0, 1.0
    low, high = numbers[0], numbers[-1]
    is_far_from_zero = 0 < high - low < min(abs(low), abs(high))  # such as years or latitudes
    center = float(low / 2 + high / 2) if is_far_from_zero else 0.0
    magnitudes = np.repeat(np.abs(numbers - center), counts)
    unit = max(float(np.median(magnitudes[magnitudes > 0])), magnitudes.max() * 1e-100)
    return center, float(unit), float(np.abs(compute_signed_log(numbers, center, unit)).max())


def _choose_edge(low: float, high: float) -> float:
    """Return a number in (low, high] with few digits, so that bin names are readable."""
    if high % 1 == 0 and low % 1 == 0:
        return float(low + (high - low + 1) // 2) if abs(low) < 2**52 > abs(high) else float(high)
    rounded = (float(f"{low / 2 + high / 2:.{digits}g}") for digits in range(1, 18))
    return next((number for number in rounded if low < number < high), float(high))
