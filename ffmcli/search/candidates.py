"""Ranks the pairs of fields as candidates for a cross.

A cross helps if its two fields interact strongly, or if they interact with a third. Both show in
the residuals of a model without interactions: rows with the same values have correlated errors.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from ffmcli.kernels.hash_table import KeyIndexer
from ffmcli.kernels.intrinsics import GOLDEN_RATIO_64, get_element, shift_right, to_int64
from ffmcli.kernels.jit import kernel
from ffmcli.kernels.vector import load_like, splat_quarter, store_vector
from ffmcli.losses.registry import get_loss
from ffmcli.system.threads import run_for_each

_MAX_PAIR_COLUMNS, _MAX_TRIPLE_COLUMNS = 48, 20  # the strongest are used
_MAX_ROW_VISITS = 60_000_000  # rows * (pairs + triples)
_PRIOR_CURVATURE = 10.0  # at which a cell's mean is shrunk by half
_CELL_BITS = 17
_MIN_Z_SCORE = 4
_BACKFITTING_SWEEPS = 3


class _EncodedRows(NamedTuple):
    codes: np.ndarray  # uint32 [columns + 1, rows]; the last column is all 0
    cardinalities: np.ndarray  # int64 [columns + 1]
    terms: np.ndarray  # float32 [rows * 4]: each row's residual r, its curvature h, r² and r⁴


class RankedColumns(NamedTuple):
    columns: list[int]  # the strongest first
    pairs: dict[tuple[int, int], float]  # the loss that each explains, if that is significant


def rank_columns(
    columns: np.ndarray, labels: np.ndarray, weights: np.ndarray, task: str, threads: int
) -> RankedColumns:
    """Rank `columns`, an array of ids with shape [columns, rows], and their pairs."""
    group_count = (
        min(len(columns), _MAX_PAIR_COLUMNS) ** 2 / 2
        + min(len(columns), _MAX_TRIPLE_COLUMNS) ** 3 / 6
    )
    rows = slice(None, None, int(group_count * len(labels) / _MAX_ROW_VISITS) + 1)
    codes = np.stack(
        [KeyIndexer().assign_indices(ids[rows].copy()) for ids in (*columns, 0 * columns[0])]
    )
    terms, strengths = _fit_main_effects(codes[:-1], labels[rows], weights[rows], task)
    encoded = _EncodedRows(codes, codes.max(axis=1) + np.int64(1), terms)
    strongest = np.argsort(-strengths, kind="stable").tolist()
    pairs = list(combinations(sorted(strongest[:_MAX_PAIR_COLUMNS]), 2))
    triples = list(combinations(sorted(strongest[:_MAX_TRIPLE_COLUMNS]), 3))
    groups = [(*pair, len(columns)) for pair in pairs] + triples
    results = np.zeros((len(groups), 2))

    def measure_partition(thread: int) -> None:
        partition = np.array(groups[thread::threads], np.int64).reshape(-1, 3)
        output, cells = np.zeros((len(partition), 2)), np.zeros(4 << _CELL_BITS, np.float32)
        _measure_gains(encoded, partition, cells, output)
        results[thread::threads] = output

    run_for_each(measure_partition, range(threads), threads)
    gains, thresholds = results[:, 0].tolist(), (_MIN_Z_SCORE * np.sqrt(results[:, 1])).tolist()
    pair_gains = {pair: max(gain, 0) for pair, gain in zip(pairs, gains, strict=False)}
    scores = {
        pair: pair_gains[pair] * (pair_gains[pair] > threshold)
        for pair, threshold in zip(pairs, thresholds, strict=False)
    }
    for index, triple in enumerate(triples, len(pairs)):
        subpairs = list(combinations(triple, 2))
        extra_gain = gains[index] - sum(map(pair_gains.__getitem__, subpairs))
        if extra_gain > thresholds[index]:
            for pair in subpairs:
                scores[pair] += extra_gain
    return RankedColumns(strongest, {pair: score for pair, score in scores.items() if score})


def _fit_main_effects(
    codes: np.ndarray, labels: np.ndarray, weights: np.ndarray, task: str
) -> tuple[np.ndarray, np.ndarray]:
    """Fit each value's effect by Newton steps. Return the row terms and the column strengths."""
    weights, strengths = weights / weights.mean(dtype=float), np.zeros(len(codes))
    mean, loss = np.average(labels, weights=weights), get_loss(task)
    if loss.has_identity_link:
        labels, mean = (labels - mean) / (labels.std() or 1), 0
    scores = np.full(len(labels), loss.apply_link(mean), float)
    for sweep in range(_BACKFITTING_SWEEPS + 1):
        predictions = loss.predict(scores)
        residuals = weights * (labels - predictions)
        curvatures = weights * loss.compute_curvatures(predictions)
        initial_residuals = residuals.copy()
        for index, column in enumerate(
            codes.astype(np.intp) if sweep < _BACKFITTING_SWEEPS else ()
        ):
            curvature_sums = np.bincount(column, curvatures) + 1
            if not sweep:
                residual_sums = np.bincount(column, initial_residuals)
                cross_terms = residual_sums**2 - np.bincount(column, initial_residuals**2)
                strengths[index] = np.sum(cross_terms / curvature_sums)
            steps = np.clip(np.bincount(column, residuals) / curvature_sums, -1, 1)[column]
            scores += steps
            residuals -= curvatures * steps
    terms = np.column_stack([residuals, curvatures, residuals**2, np.square(residuals**2)])
    return terms.astype(np.float32).ravel(), strengths


@kernel
def _measure_gains(
    rows: _EncodedRows, groups: np.ndarray, cells: np.ndarray, output: np.ndarray
) -> None:
    """For each group of columns a, b, c, write the gain of shrunk cell means and its variance.

        gain = ½ Σ_cells ((Σr)² - Σr²) / (Σh + prior)

    Subtracting Σr² makes the expected gain 0 on noise. Cells are hashed if there are too many.
    """
    for index, group in enumerate(groups):
        a, b, c = rows.codes[group[0]], rows.codes[group[1]], rows.codes[group[2]]
        b_size, c_size = rows.cardinalities[group[1]], rows.cardinalities[group[2]]
        cell_count = min(rows.cardinalities[group[0]] * b_size * c_size, 1 << _CELL_BITS)
        is_hashed = cell_count == 1 << _CELL_BITS
        for row in range(len(a)):
            pair = to_int64(get_element(a, row)) * b_size + to_int64(get_element(b, row))
            cell = pair * c_size + to_int64(get_element(c, row))
            cell = 4 * (shift_right(cell * GOLDEN_RATIO_64, 64 - _CELL_BITS) if is_hashed else cell)
            terms = load_like(rows.terms, 4 * row, splat_quarter(0.0))
            store_vector(cells, cell, load_like(cells, cell, terms) + terms)
        gain = variance = 0.0
        for cell in range(0, 4 * cell_count, 4):
            scale, squares = (
                0.5 / (get_element(cells, cell + 1) + _PRIOR_CURVATURE),
                get_element(cells, cell + 2),
            )
            gain += scale * (get_element(cells, cell) ** 2 - squares)
            variance += 2 * scale * scale * (squares * squares - get_element(cells, cell + 3))
            store_vector(cells, cell, splat_quarter(0.0))
        output[index, 0], output[index, 1] = gain, max(variance, 0)
