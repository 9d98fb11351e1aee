"""Merging of the updates that workers computed from the same initial weights.

Each worker i changed a weight by Δᵢ and raised its sum of squared gradients G by gᵢ. Then

    G ← G + Σ gᵢ        w ← w + Σ Δᵢ (P + c·gᵢ) / (P + c·Σ gᵢ),   with P = √G / η.

P acts as the weight's prior precision, and gᵢ estimates the curvature on worker i. Where P
dominates, as for a rare feature, the steps add up as they would on one machine. Where each worker
had enough data to converge alone, they are averaged. Averaging everything (Juan et al. 2017)
divides a rare feature's step by the number of workers. c grows with the entries per row, because
all of them are updated to reduce the same residual. For a vector, it also grows with the square of
the workers' agreement |Σ Δᵢ|² / Σ |Δᵢ|², since parallel steps correct the same residual several
times.
"""

from typing import NamedTuple, Self

import numpy as np

# c per entry of a row. At 0.3 the linear term overshoots; at 10 it converges slowly.
_LINEAR_COUPLING, _VECTOR_COUPLING = 1.5, 0.4


class Stripe(NamedTuple):
    """A contiguous range of a model's flat arrays, in cache lines of 16 floats."""

    weights: np.ndarray
    squares: np.ndarray


class MergeParameters(NamedTuple):
    """The merge parameters of each cache line of a stripe."""

    rates: np.ndarray  # learning rates
    is_linear: np.ndarray


class StripeDelta(NamedTuple):
    """One worker's update to a stripe. Unchanged cache lines are omitted."""

    lines: np.ndarray
    steps: np.ndarray
    square_increments: np.ndarray

    @classmethod
    def from_stripes(cls, before: Stripe, after: Stripe) -> Self:
        differs = (after.weights != before.weights) | (after.squares != before.squares)
        lines = np.flatnonzero(differs.view(np.uint64).any(axis=1)).astype(np.uint32)
        steps, square_increments = (
            new[lines] - old[lines] for old, new in zip(before, after, strict=True)
        )
        return cls(lines, steps, square_increments)


def merge_deltas(
    before: Stripe, parameters: MergeParameters, entries_per_row: float, *deltas: StripeDelta
) -> Stripe:
    """Return `before` with all `deltas` applied by the formula in the module docstring."""
    rates, is_linear = parameters
    squared_norms = np.full(len(rates), 1e-30, np.float32)
    steps, weighted_steps, square_increments = np.zeros((3, *before.weights.shape), np.float32)
    with np.errstate(all="ignore"):  # divergence is detected from the loss
        for delta in deltas:
            steps[delta.lines] += delta.steps
            weighted_steps[delta.lines] += delta.steps * delta.square_increments
            square_increments[delta.lines] += delta.square_increments
            squared_norms[delta.lines] += np.einsum("ij,ij->i", delta.steps, delta.steps)
        agreement = np.maximum(np.einsum("ij,ij->i", steps, steps) / squared_norms, 1)
        coupling = np.where(is_linear, _LINEAR_COUPLING, _VECTOR_COUPLING * agreement**2)[:, None]
        coupling *= entries_per_row
        squares = before.squares + square_increments
        precision = np.sqrt(squares) / rates[:, None] + np.float32(1e-12)
        step = (precision * steps + coupling * weighted_steps) / (
            precision + coupling * square_increments
        )
    return Stripe(before.weights + step, squares)
