"""Each field's contribution to a row's score, relative to the mean training row.

With t(a, b) for the pair terms between two fields, and μ for a field's mean, field f receives ½
[t(f, g) + t(f, μg) - t(μf, g) - t(μf, μg)] for each other field g. That is its Shapley value if the
fields are independent.
"""

import math
from functools import partial

import numpy as np

from ffmcli.analysis.effects import find_top_indices
from ffmcli.analysis.population import estimate_population
from ffmcli.data.rows import QUAD, Rows
from ffmcli.kernels.jit import kernel
from ffmcli.models.base.definition import HashedPairs, VectorPairs
from ffmcli.models.trained import TrainedModel
from ffmcli.scoring.field_sums import FieldSums, LatentVectors

_MAX_PARTNERS = 2048  # the mean of hashed pairs is estimated from this many most frequent features
_QUADRATURE_NODES = 6  # gradient evaluations on the path from the mean row to a row
_BATCH_ELEMENTS = 1 << 18  # the element count of an array that is processed at once


def create_contributions(model: TrainedModel) -> "FieldContributions":
    pair_term = model.layout.pair_term
    if isinstance(pair_term, HashedPairs):
        return _HashedContributions(model, pair_term)
    if pair_term and pair_term.score:
        return _GradientContributions(model, pair_term)
    return FieldContributions(model)


class FieldContributions:
    """Contributions in the kernel's unit. `base` is the mean row's score without the bias."""

    def __init__(self, model: TrainedModel) -> None:
        self._vectors, features = LatentVectors.from_model(model), model.features
        self._field_count, pair_term = len(features.fields), model.layout.pair_term
        self._is_twice_normalized = bool(pair_term and pair_term.norm_power == 2)
        population = estimate_population(model, model.schema)
        # Files of libffm and xLearn have no counts, so their mean row is empty.
        self._mean_values = (
            population.expected_values * math.sqrt(population.norm) * features.counts.any()
        )
        order = np.argsort(features.first_fields, kind="stable")
        mean_row = Rows.allocate(model.layout.packing, 1, 0)._replace(
            group_count=1,
            starts=np.array([0, len(order)], np.int32),
            features=order.astype(np.uint32),
            values=self._mean_values[order].astype(np.float32),
            fields=features.first_fields[order].astype(np.uint16),
            norms=np.array([population.norm], np.float32),
        )
        entries_per_row = np.bincount(
            features.first_fields, population.frequencies, self._field_count
        )
        self._mean_sums = self._vectors.allocate_sums(self._field_count)
        self._centers = self._compute_uncentered(mean_row, 1, self._mean_sums)[0]
        # In a row with n entries in a field, each entry pairs with only n - 1 others.
        self._centers -= self._mean_sums.within_field_pairs / np.maximum(entries_per_row, 1)
        self.base = float(self._centers.sum())

    def compute_contributions(self, rows: Rows, row_count: int) -> np.ndarray:
        """Return the contributions as [rows, fields]. `rows` must be sorted by field."""
        sums = self._vectors.allocate_sums(self._field_count)
        return self._compute_uncentered(rows, row_count, sums) - self._centers

    def _compute_uncentered(self, rows: Rows, row_count: int, sums: FieldSums) -> np.ndarray:
        """Return the contributions plus `_centers`. `sums` receives the last row's field sums."""
        contributions = np.zeros((row_count, self._field_count))
        _add_contributions(
            self._vectors, rows, sums, self._mean_sums, self._is_twice_normalized, contributions
        )
        return contributions


class _HashedContributions(FieldContributions):
    def __init__(self, model: TrainedModel, pair_term: HashedPairs) -> None:
        super().__init__(model)
        self._get_weights = partial(pair_term.get_weights, model.weights)
        feature_fields = model.features.first_fields
        self._partners = find_top_indices(np.abs(self._mean_values), _MAX_PARTNERS)
        is_in_field = feature_fields[self._partners, None] == np.arange(self._field_count)
        self._means = (is_in_field * self._mean_values[self._partners, None]).astype(np.float32)
        self._mean_pairs = np.full((len(feature_fields), self._field_count), np.nan, np.float32)
        pairs = self._means.T @ self._get_mean_pairs(self._partners)
        self._centers += (pairs.sum(axis=1) - pairs.diagonal()) / 2
        self.base = float(self._centers.sum())

    def _get_mean_pairs(self, features: np.ndarray) -> np.ndarray:
        """Return the pair term of each of `features` with the mean of each field."""
        uncached = np.unique(features[np.isnan(self._mean_pairs[features, -1])])
        for batch in np.array_split(uncached, len(uncached) * _MAX_PARTNERS // _BATCH_ELEMENTS + 1):
            self._mean_pairs[batch] = (
                self._get_weights(batch[:, None], self._partners) @ self._means
            )
        return self._mean_pairs[features]

    def compute_contributions(self, rows: Rows, row_count: int) -> np.ndarray:
        contributions = super().compute_contributions(rows, row_count)
        lengths = np.diff(rows.starts[: row_count + 1])
        for length in np.unique(lengths[lengths > 0]).tolist():
            indices = np.flatnonzero(lengths == length)
            batch_count = min(len(indices) * length**2 // _BATCH_ELEMENTS + 1, len(indices))
            for batch in np.array_split(indices, batch_count):
                entries = rows.starts[batch, None] + np.arange(length)
                features, values, fields = (
                    array[entries] for array in (rows.features, rows.values, rows.fields)
                )
                pairs = self._get_weights(features[..., None], features[:, None])
                pairs *= ~np.eye(length, dtype=bool)
                mean_pairs = self._get_mean_pairs(features) * values[..., None]
                entry_totals = values * (pairs @ values[..., None])[..., 0] + mean_pairs.sum(axis=2)
                np.add.at(contributions, (batch[:, None], fields), entry_totals / 2)
                contributions[batch] -= mean_pairs.sum(axis=1) / 2
        return contributions


class _GradientContributions(FieldContributions):
    """Integrated gradients (Sundararajan et al. 2017), for a score without pair terms."""

    def __init__(self, model: TrainedModel, pair_term: VectorPairs) -> None:
        super().__init__(model)
        assert pair_term.score and pair_term.gradient
        self._gradient, tensor_count = pair_term.gradient, len(pair_term.tensors)
        size = model.layout.tensors[pair_term.tensors[0]].offsets.size
        self._is_used = np.tile(np.arange(-(-size // QUAD) * QUAD) < size, tensor_count)
        self._baseline = self._split_by_field(self._mean_sums.vectors[None])
        self.base = float(
            pair_term.score(*np.split(self._baseline.sum(axis=1), tensor_count, axis=1))[0]
        )

    def _split_by_field(self, sums: np.ndarray) -> np.ndarray:
        return sums.reshape(len(sums), self._field_count, -1)[..., self._is_used].astype(float)

    def compute_contributions(self, rows: Rows, row_count: int) -> np.ndarray:
        contributions = np.zeros((row_count, self._field_count))
        scratch = self._vectors.allocate_sums(self._field_count)
        nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODES)
        for first in range(0, row_count, step := _BATCH_ELEMENTS // len(scratch.vectors) + 1):
            flat = np.empty((min(step, row_count - first), len(scratch.vectors)), np.float32)
            _sum_rows(self._vectors, rows, first, scratch, flat)
            deltas, start = self._split_by_field(flat) - self._baseline, self._baseline.sum(axis=1)
            direction = deltas.sum(axis=1)
            gradients = [self._gradient(start + direction * (node + 1) / 2) for node in nodes]
            mean_gradient = np.tensordot(weights / 2, gradients, 1)
            contributions[first : first + step] = np.einsum("nfk,nk->nf", deltas, mean_gradient)
        return contributions


@kernel
def _sum_rows(
    vectors: LatentVectors, rows: Rows, first: int, scratch: FieldSums, out: np.ndarray
) -> None:
    for row in range(len(out)):
        vectors.sum_fields(rows, first + row, 1.0, scratch)
        for index in range(out.shape[1]):
            out[row, index] = scratch.vectors[index]


@kernel
def _add_contributions(
    vectors: LatentVectors,
    rows: Rows,
    row_sums: FieldSums,
    mean_sums: FieldSums,
    is_twice_normalized: bool,
    contributions: np.ndarray,
) -> None:
    """Add each field's contribution, except for the terms that are the same in every row.

    For the mean row itself, `row_sums` and `mean_sums` are the same buffers.
    """
    for row in range(len(contributions)):
        factor = np.sqrt(rows.norms[row]) if is_twice_normalized else 1.0
        for field in row_sums.present_fields[: vectors.sum_fields(rows, row, factor, row_sums)]:
            contributions[row, field] += (
                row_sums.linear[field] / factor + row_sums.within_field_pairs[field]
            )
            for other_field in range(contributions.shape[1]):
                if other_field != field:
                    row_pairs = vectors.compute_pair_term(
                        row_sums.vectors, row_sums.vectors, field, other_field
                    )
                    mean_pairs = vectors.compute_pair_term(
                        row_sums.vectors, mean_sums.vectors, field, other_field
                    )
                    contributions[row, field] += (row_pairs + mean_pairs) / 2
                    contributions[row, other_field] -= mean_pairs / 2
