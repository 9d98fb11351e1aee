"""Degree-2 polynomial (Chang et al. 2010): Σ_{i<j} u[h(i, j)] xᵢxⱼ.

h hashes the unordered pair of ids into a fixed table (Juan et al. 2016). Each id is hashed
to an odd 32-bit key, and h is the top bits of the product of the two keys, modulo 2³².
"""

from typing import Any, NamedTuple

import numpy as np

from ffmcli.config import limits
from ffmcli.data.features import Features
from ffmcli.data.stats import DataStats
from ffmcli.kernels.intrinsics import (
    get_element,
    hash_splitmix64,
    set_element,
    shift_right,
    to_int64,
)
from ffmcli.kernels.jit import inline, kernel, method
from ffmcli.kernels.optimizers import PerWeightRates, prefetch_weights
from ffmcli.kernels.vector import splat_single
from ffmcli.models.base.batch import EntryQueue, RowBatch, add_to_element
from ffmcli.models.base.definition import (
    HashedPairs,
    Interactions,
    ModelDefinition,
    ScaledDefault,
    SizeParameter,
)
from ffmcli.models.base.linear import get_feature_capacity
from ffmcli.models.base.spec import ModelSpec
from ffmcli.models.base.tensors import Tensor, WeightAllocator

_QUEUE_LENGTH = 4096  # pairs queued at a time
_MAX_ROW_ENTRIES = 2 * limits.MAX_ROW_ENTRIES  # including the constant features added to a row
_PREFETCH_DISTANCE = 48  # in pairs


class _PairQueue(NamedTuple):
    """Pairs that are queued before processing, so that their weights can be prefetched."""

    slots: np.ndarray  # uint32
    products: np.ndarray  # float32: xᵢxⱼ


class Poly2(NamedTuple):
    """The Poly2 kernel. Each owner updates an equal range of the hash table."""

    start: int
    bits: int
    keys: np.ndarray  # uint32 [features]

    @method
    def score_batch(self, weights: np.ndarray, batch: RowBatch) -> None:
        _process_batch(self, weights, batch, (0, 1), None)

    @method
    def update_entries(
        self, weights: np.ndarray, batch: RowBatch, queue: EntryQueue, optimizer: PerWeightRates
    ) -> None:
        _process_batch(self, weights, batch, (queue.owner, queue.owner_count), optimizer)


@inline
def _process_batch(
    model: Poly2,
    weights: np.ndarray,
    batch: RowBatch,
    table_range: tuple[int, int],
    optimizer: PerWeightRates | None,
) -> None:
    """Score the pairs in range i of n of the table, or update them if `optimizer` is given."""
    rows, (range_index, range_count) = batch.rows, table_range
    words = batch.scratch.view(np.uint32)
    capacity = _QUEUE_LENGTH + _MAX_ROW_ENTRIES
    pairs = _PairQueue(words[:capacity], batch.scratch[capacity : 2 * capacity])
    keys = words[2 * capacity :]
    for row in range(batch.first, batch.last):
        first, end = rows.get_row_span(row)
        pair_count = 0
        for i in range(end - first):
            key, value = (
                get_element(model.keys, get_element(rows.features, first + i)),
                get_element(rows.values, first + i),
            )
            set_element(keys, i, key)
            for j in range(i):
                product = to_int64(np.uint32(key * get_element(keys, j)))
                slot = shift_right(product, 32 - model.bits)
                set_element(pairs.slots, pair_count, slot)
                set_element(pairs.products, pair_count, value * get_element(rows.values, first + j))
                pair_count += slot * range_count >> model.bits == range_index
            if pair_count >= _QUEUE_LENGTH or first + i == end - 1:
                queued_pairs = _PairQueue(pairs.slots[:pair_count], pairs.products)
                _process_pairs(weights, model.start, queued_pairs, (batch, row), optimizer)
                pair_count = 0


@inline
def _process_pairs(
    weights: np.ndarray,
    start: int,
    pairs: _PairQueue,
    batch_and_row: Any,
    optimizer: PerWeightRates | None,
) -> None:
    (batch, row), score = batch_and_row, np.float32(0)
    for index in range(-_PREFETCH_DISTANCE, len(pairs.slots)):
        if index + _PREFETCH_DISTANCE < len(pairs.slots):
            prefetch_weights(
                weights, start + get_element(pairs.slots, index + _PREFETCH_DISTANCE), optimizer
            )
        if index < 0:
            continue
        offset, product = (
            start + get_element(pairs.slots, index),
            get_element(pairs.products, index),
        )
        if optimizer is None:
            score += get_element(weights, offset) * product
        else:
            optimizer.step(
                weights,
                offset,
                splat_single(batch.get_score_gradient(row) * product),
            )
    if optimizer is None:
        add_to_element(batch.scores, row - batch.origin, score)


@kernel
def _hash_ids(ids: np.ndarray, keys: np.ndarray) -> None:
    for index in range(len(ids)):
        keys[index] = hash_splitmix64(to_int64(ids[index]) + 1) | 1


def build_interactions(
    spec: ModelSpec, features: Features, allocator: WeightAllocator
) -> Interactions:
    table_size = 1 << spec.pair_bits
    start = allocator.allocate(table_size)
    keys = np.ones(get_feature_capacity(features), np.uint32)
    # A key depends only on the id, so it does not change when features are reindexed.
    _hash_ids(features.seeds, keys)

    return Interactions(
        {"pairs": Tensor(table_size, 1, np.array(start), indexed_by="hash")},
        HashedPairs(keys, spec.pair_bits, start),
        row_kernel=Poly2(start, spec.pair_bits, keys),
        row_cost=features.entries_per_row.sum() ** 2 / 4,
        scratch_size=2 * _QUEUE_LENGTH + 3 * _MAX_ROW_ENTRIES,
    )


def _choose_pair_bits(stats: DataStats, features: Features) -> int:
    pair_count = min(len(features) ** 2, stats.entry_count**2 / stats.row_count) / 2
    return min(max(int(4 * pair_count).bit_length(), 16), 23)


MODEL = ModelDefinition(
    build_interactions,
    defaults={
        "lr": 0.26,
        "l2": ScaledDefault(2.5e-4, width_power=-1.75, sparse_power=-0.5, dense_power=-0.5),
        "accumulator": ScaledDefault(0.03, width_power=-0.55, sparse_power=-0.6, dense_power=-0.6),
        "linear_lr": 0.6,
    },
    size=SizeParameter("pair_bits", from_data=_choose_pair_bits),
)
