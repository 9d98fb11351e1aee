"""Factorization machine (Rendle 2010): Σ_{i<j} ⟨vᵢ, vⱼ⟩ xᵢxⱼ, in time linear in the entries.

Each term xⱼvⱼ is multiplied by the sum of those before it. The gradient for vᵢ is
xᵢ(Σ xⱼvⱼ - xᵢvᵢ). The factors are split into planes of 4, 8 or 16, and scoring saves each sum.
"""

import math
from typing import NamedTuple

import numpy as np

from ffmcli.data.features import Features
from ffmcli.kernels.intrinsics import get_element, prefetch, to_int64
from ffmcli.kernels.jit import inline, method
from ffmcli.kernels.optimizers import EntryGradient, EntryOptimizer, prefetch_weights
from ffmcli.kernels.vector import (
    LANES,
    Vector,
    load_like,
    splat,
    splat_half,
    splat_quarter,
    store_vector,
    sum_lanes,
)
from ffmcli.models.base.batch import EntryQueue, RowBatch, add_to_element
from ffmcli.models.base.definition import (
    Interactions,
    ModelDefinition,
    ScaledDefault,
    SizeParameter,
    VectorPairs,
)
from ffmcli.models.base.linear import get_feature_capacity
from ffmcli.models.base.spec import ModelSpec
from ffmcli.models.base.tensors import Tensor, WeightAllocator

_PREFETCH_DISTANCE = 48  # in entries


class Fm(NamedTuple):
    start: int
    plane_size: int
    plane_count: int
    width: int
    normalize_twice: bool

    @method
    def score_batch(self, weights: np.ndarray, batch: RowBatch) -> None:
        for plane in range(self.plane_count):
            if self.width == LANES:
                _score_plane(self, weights, batch, plane, splat(0.0))
            elif self.width == 8:
                _score_plane(self, weights, batch, plane, splat_half(0.0))
            else:
                _score_plane(self, weights, batch, plane, splat_quarter(0.0))

    @method
    def update_entries(
        self, weights: np.ndarray, batch: RowBatch, queue: EntryQueue, optimizer: EntryOptimizer
    ) -> None:
        for plane in range(self.plane_count):
            arguments = self, weights, batch, plane, queue, optimizer
            if self.width == LANES:
                _update_plane(*arguments, splat(0.0))
            elif self.width == 8:
                _update_plane(*arguments, splat_half(0.0))
            else:
                _update_plane(*arguments, splat_quarter(0.0))


@inline
def _get_pair_scale(model: Fm, batch: RowBatch, row: int) -> np.float32:
    return get_element(batch.rows.norms, row) if model.normalize_twice else np.float32(1)


@inline
def _score_plane(model: Fm, weights: np.ndarray, batch: RowBatch, plane: int, zero: Vector) -> None:
    rows, start = batch.rows, model.start + plane * model.plane_size
    last_entry = batch.get_first_entry(batch.last) - 1
    for row in range(batch.first, batch.last):
        prefix_sum = pair_sum = zero
        for entry in range(batch.get_first_entry(row), batch.get_first_entry(row + 1)):
            next_feature = get_element(rows.features, min(entry + _PREFETCH_DISTANCE, last_entry))
            prefetch(weights, start + model.width * to_int64(next_feature))
            offset = start + model.width * to_int64(get_element(rows.features, entry))
            term = load_like(weights, offset, zero) * get_element(rows.values, entry)
            pair_sum, prefix_sum = pair_sum + term * prefix_sum, prefix_sum + term
        index = row - batch.origin
        add_to_element(
            batch.scores, index, sum_lanes(pair_sum) * _get_pair_scale(model, batch, row)
        )
        if len(batch.squared_norms):
            add_to_element(batch.squared_norms, index, sum_lanes(prefix_sum * prefix_sum))
        if len(batch.saved):
            store_vector(batch.saved, (index * model.plane_count + plane) * model.width, prefix_sum)


@inline
def _update_plane(
    model: Fm,
    weights: np.ndarray,
    batch: RowBatch,
    plane: int,
    queue: EntryQueue,
    optimizer: EntryOptimizer,
    zero: Vector,
) -> None:
    start = model.start + plane * model.plane_size
    for queue_offset in queue.get_offsets():
        next_feature = queue.get_prefetch_feature(queue_offset)
        prefetch_weights(weights, start + model.width * next_feature, optimizer)
        feature, value, index, position = queue.get_entry(queue_offset)
        offset, row = start + model.width * feature, batch.origin + index
        sums = load_like(batch.saved, (index * model.plane_count + plane) * model.width, zero)
        factor = batch.get_score_gradient(row) * _get_pair_scale(model, batch, row) * value
        others = sums - load_like(weights, offset, zero) * value
        entry = batch.get_first_entry(row) + position
        optimizer.step_entry(weights, offset, EntryGradient(entry, others, factor, False))


def build_interactions(
    spec: ModelSpec, features: Features, allocator: WeightAllocator
) -> Interactions:
    factor_indices = np.arange(spec.factors)
    width = min(max(1 << (spec.factors - 1).bit_length(), 4), LANES)
    plane_count = math.ceil(spec.factors / width)
    plane_size = width * get_feature_capacity(features)
    start = allocator.allocate(plane_count * plane_size)
    offsets = start + factor_indices // width * plane_size + factor_indices % width
    normalize_twice = spec.preset.normalizes_fm_pairs_twice
    return Interactions(
        {"latent": Tensor(len(features), width, offsets, has_random_init=True)},
        VectorPairs(norm_power=2 if normalize_twice else 1),
        row_kernel=Fm(start, plane_size, plane_count, width, normalize_twice),
        row_cost=plane_count * features.entries_per_row.sum() / 4,
        saved_per_row=plane_count * width,
        squared_norm_scale=1 / spec.factors,
    )


MODEL = ModelDefinition(
    build_interactions,
    defaults={
        "factors": 8,
        "lr": ScaledDefault(0.35, width_power=0.15, sparse_power=0.1, dense_power=0.1),
        "l2": ScaledDefault(1.4e-4, width_power=-1.2, sparse_power=-0.5, dense_power=-0.5),
        "accumulator": ScaledDefault(0.7, width_power=-0.45, sparse_power=-0.1, dense_power=-0.1),
        "init_scale": 0.2,
        "linear_lr": 1.4,
    },
    size=SizeParameter("factors", tuning_range=(2, 64)),
    supports_blending=True,
    ranking_defaults={"factors": 64, "lr": 0.2, "l2": 0.05, "accumulator": 5.0, "init_scale": 0.1},
    supports_rowwise=True,
)
