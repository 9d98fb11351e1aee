"""The kernels of `ffmcli.ranking.softmax`, which defines u, z, N and q."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from ffmcli.data.rows import QUAD, Rows
from ffmcli.kernels.intrinsics import get_element, hash_to_uniform, prefetch, to_int64
from ffmcli.kernels.jit import kernel, method
from ffmcli.kernels.optimizers import Optimizer
from ffmcli.kernels.ragged import Ragged, count_at_most, get_subarray
from ffmcli.kernels.vector import (
    LANES,
    exp,
    fma,
    load_like,
    load_vector,
    splat,
    splat_quarter,
    splat_single,
    store_vector,
    sum_lanes,
)
from ffmcli.scoring.decomposition import StackingPlan
from ffmcli.scoring.field_sums import LatentVectors

_PREFETCH_DISTANCE = 4  # in rows


class BatchRows(NamedTuple):
    """The contexts or the items of a batch."""

    rows: Rows
    row_indices: np.ndarray  # int64: into `rows`; -1 means an empty row
    negative_count: int  # the number of leading rows that are negatives
    seed: int  # determines all of the batch's random draws

    @method
    def get_batch_entries(self, index: int) -> range:
        row = self.row_indices[min(index, len(self.row_indices) - 1)]
        start, end = self.rows.get_row_span(max(row, 0))
        return range(to_int64(start), to_int64(end) if row >= 0 else 0)


class SideState(NamedTuple):
    """The mapping from one side's weights to u or z, in groups of 4 floats, and its optimizers."""

    vectors: LatentVectors
    is_item: bool
    includes_field: np.ndarray  # bool [fields]
    sources: Ragged  # for each field, the offset of each group in a feature's weights
    targets: Ragged  # the corresponding offsets in u or z
    vector_size: int  # excludes the last group: 1 for a context, the item-only terms for an item
    dropout_rates: np.ndarray  # float64 [fields]: the probability of treating a value as unseen
    fallbacks: np.ndarray  # int32 [fields]: the feature that replaces a dropped value, or -1
    penalties: np.ndarray  # float32 [features]: λ for each positive row with the feature
    key_field: int  # the field of the user key or the item key
    key_optimizers: tuple[Optimizer, Optimizer]  # for the linear term and for the vectors
    attribute_optimizers: tuple[Optimizer, Optimizer]

    @classmethod
    def from_stacking(
        cls,
        vectors: LatentVectors,
        stacking: StackingPlan,
        is_item: bool,
        regularization: tuple[np.ndarray, np.ndarray, np.ndarray],
        key_field: int,
        *optimizers: Any,
    ) -> Self:
        """Build the state. `regularization` holds `dropout_rates`, `fallbacks` and `penalties`."""
        (vector_count, group_count), size = vectors.offsets.shape, max(vectors.get_vector_size(), 1)
        source_fields, vector_indices = np.divmod(stacking.sources // size, vector_count)
        masks = [source_fields == field for field in range(len(stacking.is_side_field))]
        sources = Ragged.from_arrays(
            (vectors.offsets[vector_indices[mask]] for mask in masks), np.int64
        )
        targets = (stacking.targets[mask, None] + QUAD * np.arange(group_count) for mask in masks)
        layout = (
            stacking.is_side_field,
            sources,
            Ragged.from_arrays(targets, np.int64),
            stacking.shared_size,
        )
        return cls(vectors, is_item, *layout, *regularization, key_field, *optimizers)

    @method
    def apply_dropout(self, batch: BatchRows, entry: int) -> int:
        """Return the entry's feature after dropout, or -1. All items of a batch share one draw."""
        field = get_element(batch.rows.fields, entry)
        if not self.includes_field[field]:
            return -1
        # Where a batch's entries start depends on the thread count.
        position = entry - batch.rows.get_row_span(max(batch.row_indices[0], 0))[0]
        is_dropped = (
            hash_to_uniform(batch.seed if self.is_item else ~batch.seed + position)
            < self.dropout_rates[field]
        )
        return (
            to_int64(self.fallbacks[field])
            if is_dropped
            else to_int64(get_element(batch.rows.features, entry))
        )

    @method
    def get_group_offsets(self, field: int) -> tuple[np.ndarray, np.ndarray]:
        return get_subarray(self.sources, field), get_subarray(self.targets, field)

    @method
    def has_pairs(self) -> bool:
        """Return whether an item's features interact, as they do with one vector per feature."""
        return self.is_item and len(self.vectors.offsets) == 1

    @method
    def prefetch_side_row(self, batch: BatchRows, index: int) -> None:
        """Prefetch the weights and the optimizer state of the batch's row `index`."""
        for entry in batch.get_batch_entries(index):
            sources = get_subarray(self.sources, get_element(batch.rows.fields, entry))
            start = to_int64(get_element(batch.rows.features, entry)) * self.vectors.stride
            for group in range(0, len(sources), QUAD):
                offset = start + get_element(sources, group)
                prefetch(self.vectors.weights, offset)
                self.key_optimizers[1].prefetch_state(offset)


class NegativeSampler(NamedTuple):
    key_field: int  # the field of the item key
    item_by_feature: np.ndarray  # int64 [features]: the item with that key, or -1
    cumulative_probabilities: np.ndarray  # float64 [items - 1]
    logit_corrections: np.ndarray  # float32 [items]: -ln(N q)

    @classmethod
    def from_weights(
        cls,
        key_field: int,
        key_features: np.ndarray,
        feature_count: int,
        weights: np.ndarray,
        sample_count: int,
    ) -> Self:
        """Build a sampler from each item's key feature and unnormalized probability."""
        item_by_feature, probabilities = np.full(feature_count + 1, -1), weights / weights.sum()
        item_by_feature[key_features] = np.arange(len(key_features))
        return cls(
            key_field,
            item_by_feature,
            np.cumsum(probabilities)[:-1],
            -np.log(sample_count * probabilities, dtype=np.float32),
        )


class SoftmaxBatch(NamedTuple):
    """The buffers of one batch."""

    items: np.ndarray  # int64: the negatives, followed by each row's positive
    loss_sums: np.ndarray  # float64 [2]: the total weighted loss and the total weight
    logit_corrections: np.ndarray  # float32 [negatives]
    score_gradients: np.ndarray  # float32 [rows, negatives]: the scores until `compute_gradients`
    u: np.ndarray  # float32 [rows, width]
    u_gradients: np.ndarray
    z: np.ndarray  # float32 [items, width]
    z_gradients: np.ndarray

    @classmethod
    def allocate_buffers(cls, row_count: int, negative_count: int, width: int) -> Self:
        shapes = (
            negative_count,
            (row_count, negative_count),
            *[(row_count, width)] * 2,
            *[(negative_count + row_count, width)] * 2,
        )
        arrays = (np.zeros(shape, np.float32) for shape in shapes)
        return cls(np.zeros(negative_count + row_count, np.int64), np.zeros(2), *arrays)


@kernel
def sample_items(sampler: NegativeSampler, contexts: BatchRows, batch: SoftmaxBatch) -> None:
    """Fill `batch.items` with sorted negatives and with the positive item of each context."""
    rows, negative_count = contexts.rows, len(batch.logit_corrections)
    for index in range(negative_count):  # stratified sampling makes duplicates rare
        quantile = (index + hash_to_uniform(contexts.seed + 1 + index)) / negative_count
        batch.items[index] = count_at_most(sampler.cumulative_probabilities, quantile)
        batch.logit_corrections[index] = sampler.logit_corrections[batch.items[index]]
    for index, row in enumerate(contexts.row_indices):
        batch.items[negative_count + index] = -1
        for entry in range(*rows.get_row_span(row)):
            if rows.fields[entry] == sampler.key_field:
                batch.items[negative_count + index] = sampler.item_by_feature[rows.features[entry]]


@kernel
def embed_rows(side: SideState, batch: BatchRows, embeddings: np.ndarray) -> None:
    """Write u or z for each row of `batch` to `embeddings`."""
    vectors, rows, zero = side.vectors, batch.rows, splat_quarter(0.0)
    for index in range(len(batch.row_indices)):
        output, linear, pairs = embeddings[index], np.float32(0), zero
        output[:] = 0
        side.prefetch_side_row(batch, index + _PREFETCH_DISTANCE)
        for entry in batch.get_batch_entries(index):
            feature, value = side.apply_dropout(batch, entry), rows.values[entry]
            if feature < 0:
                continue
            sources, targets = side.get_group_offsets(rows.fields[entry])
            linear += vectors.weights[vectors.linear_offset + feature] * value
            for group in range(len(sources)):
                offset, target = (
                    feature * vectors.stride + get_element(sources, group),
                    get_element(targets, group),
                )
                term = load_like(vectors.weights, offset, zero) * value
                partial_sum = load_like(output, target, zero)
                pairs = fma(term, partial_sum, pairs)
                store_vector(output, target, partial_sum + term)
        output[side.vector_size] = (
            linear + sum_lanes(pairs) * side.has_pairs() if side.is_item else 1
        )


@kernel
def compute_gradients(contexts: BatchRows, batch: SoftmaxBatch, weight_scale: float) -> None:
    """Replace the negatives' scores with the gradients of the loss with respect to them.

    `u_gradients` and `z_gradients` receive only the terms that come from the positives.
    """
    corrections, zero = batch.logit_corrections, splat_quarter(0.0)
    negative_count = len(corrections)
    batch.loss_sums[:] = 0
    for row, row_index in enumerate(contexts.row_indices):
        item, gradients = batch.items[negative_count + row], batch.score_gradients[row]
        u, z, products, odds = batch.u[row], batch.z[negative_count + row], zero, splat(0.0)
        for index in range(0, len(u), QUAD):
            products = fma(load_like(u, index, zero), load_like(z, index, zero), products)
        for index in range(0, negative_count, LANES):
            store_vector(
                gradients,
                index,
                exp(
                    load_vector(gradients, index)
                    + load_vector(corrections, index)
                    - sum_lanes(products)
                ),
            )
        index = count_at_most(batch.items[:negative_count], item)  # the negatives are sorted
        while index and batch.items[index - 1] == item:
            index -= 1
            gradients[index] = 0
        for index in range(0, negative_count, LANES):
            odds += load_vector(gradients, index)
        total_odds, weight = sum_lanes(odds), contexts.rows.weights[row_index] * (item >= 0)
        factor = np.float32(weight * weight_scale / (1 + total_odds))
        for index in range(0, negative_count, LANES):
            store_vector(gradients, index, load_vector(gradients, index) * factor)
        for index in range(0, len(u), QUAD):
            store_vector(
                batch.u_gradients[row], index, load_like(z, index, zero) * (-factor * total_odds)
            )
            store_vector(
                batch.z_gradients[negative_count + row],
                index,
                load_like(u, index, zero) * (-factor * total_odds),
            )
        batch.loss_sums[0] += weight * math.log1p(total_odds)
        batch.loss_sums[1] += weight


@kernel
def update_weights(
    side: SideState, batch: BatchRows, embeddings: np.ndarray, gradients: np.ndarray
) -> None:
    """Backpropagate `gradients` from `embeddings` (u or z), and step the side's optimizers."""
    vectors, rows, weights, zero = (
        side.vectors,
        batch.rows,
        side.vectors.weights,
        splat_quarter(0.0),
    )
    for index in range(len(batch.row_indices)):
        item_gradient = gradients[index, side.vector_size]
        pair_gradient = item_gradient * np.float32(side.has_pairs())
        side.prefetch_side_row(batch, index + _PREFETCH_DISTANCE)
        for entry in batch.get_batch_entries(index):
            feature, value = side.apply_dropout(batch, entry), rows.values[entry]
            if feature < 0:
                continue
            sources, targets = side.get_group_offsets(rows.fields[entry])
            penalty = side.penalties[feature] * np.float32(index >= batch.negative_count)
            is_key = rows.fields[entry] == side.key_field
            linear_optimizer, vector_optimizer = (
                side.key_optimizers if is_key else side.attribute_optimizers
            )
            if side.is_item:
                linear_optimizer.step(
                    weights, vectors.linear_offset + feature, splat_single(item_gradient * value)
                )
            for group in range(len(sources)):
                offset, target = (
                    feature * vectors.stride + get_element(sources, group),
                    get_element(targets, group),
                )
                vector = load_like(weights, offset, zero)
                other_terms = load_like(embeddings[index], target, zero) - vector * value
                gradient = fma(
                    other_terms, pair_gradient, load_like(gradients[index], target, zero)
                )
                vector_optimizer.step(
                    weights, offset, fma(vector, penalty * abs(value), gradient * value)
                )
