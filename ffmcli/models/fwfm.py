"""Field-weighted factorization machine (Pan et al. 2018): Σ_{i<j} r[f(i), f(j)] ⟨vᵢ, vⱼ⟩ xᵢxⱼ.

r is symmetric, so only r[f, g] with f ≤ g is stored. With the field sums S[f] = Σ_{i in f} xᵢvᵢ,
the score is Σ_{f≤g} r[f, g] D[f, g], where D[f, g] = ⟨S[f], S[g]⟩ and D[f, f] has the pairs within
the field. D is the gradient for r, and that for vᵢ is xᵢ(Σ_g r[f(i), g] S[g] - r[f(i), f(i)] xᵢvᵢ).

A plane has 16 factors. For each entry and plane, scoring saves the gradient for vᵢ without its
factor xᵢ, S[f(i)], and the terms of D[f(i), f(i)]. The rows of r are divided among the owners.
"""

import math
from typing import NamedTuple

import numpy as np

from ffmcli.data.features import Features
from ffmcli.data.rows import QUAD, Rows
from ffmcli.kernels.intrinsics import get_element, prefetch, set_element, to_int64
from ffmcli.kernels.jit import inline, method
from ffmcli.kernels.optimizers import PerWeightRates, prefetch_weights
from ffmcli.kernels.vector import LANES, Vector, fma, load_vector, splat, store_vector, sum_lanes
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

_SAVED_SIZE = 3 * LANES


class _Scratch(NamedTuple):
    """A thread's scratch arrays, indexed by field. The vectors of absent fields are stale."""

    present_fields: np.ndarray  # int32 [fields]: the row's fields, in increasing order
    sums: np.ndarray  # S
    within_field_pairs: np.ndarray  # the lanes sum to D[f, f]
    partner_sums: np.ndarray  # Σ_{g≠f} r[f, g] S[g]
    dot_products: np.ndarray  # one row of D, which is zero between uses


class Fwfm(NamedTuple):
    start: int
    plane_size: int
    plane_count: int
    field_start: int  # the offset of r
    width: int  # of a row of r: the field count, rounded up to a multiple of LANES

    @method
    def get_scratch(self, batch: RowBatch) -> _Scratch:
        buffer, size = batch.scratch, LANES * self.width
        present_fields = buffer[3 * size : 3 * size + self.width].view(np.int32)
        dot_products = buffer[3 * size + self.width :]
        return _Scratch(
            present_fields,
            buffer[:size],
            buffer[size : 2 * size],
            buffer[2 * size : 3 * size],
            dot_products,
        )

    @method
    def get_saved_offset(self, batch: RowBatch, entry: int, plane: int) -> int:
        entry_index = entry - batch.get_first_entry(batch.origin)
        return _SAVED_SIZE * (entry_index * self.plane_count + plane)

    @method
    def score_batch(self, weights: np.ndarray, batch: RowBatch) -> None:
        rows, scratch = batch.rows, self.get_scratch(batch)
        for row in range(batch.first, batch.last):
            for plane in range(self.plane_count):
                vectors = weights[self.start + plane * self.plane_size :]
                for entry in range(*rows.get_row_span(min(row + 2, batch.last - 1))):
                    prefetch(vectors, LANES * to_int64(get_element(rows.features, entry)))
                present_count = _sum_fields(vectors, rows, row, scratch)
                score = _sum_weighted_pairs(
                    self, weights, scratch, present_count, len(batch.saved) > 0
                )
                add_to_element(batch.scores, row - batch.origin, sum_lanes(score))
                for field in scratch.present_fields[: present_count if len(batch.saved) else 0]:
                    weight = get_element(weights, self.field_start + field * (self.width + 1))
                    sums = load_vector(scratch.sums, LANES * field)
                    partner_sum = load_vector(scratch.partner_sums, LANES * field)
                    for entry in _get_entry_range(rows, row, field):
                        offset = self.get_saved_offset(batch, entry, plane)
                        others = sums - _load_term(vectors, rows, entry)
                        store_vector(batch.saved, offset, fma(others, weight, partner_sum))
                        store_vector(batch.saved, offset + LANES, sums)
                        within = load_vector(scratch.within_field_pairs, LANES * field)
                        store_vector(batch.saved, offset + 2 * LANES, within)

    @method
    def update_entries(
        self, weights: np.ndarray, batch: RowBatch, queue: EntryQueue, optimizer: PerWeightRates
    ) -> None:
        for plane in range(self.plane_count):
            start = self.start + plane * self.plane_size
            for queue_offset in queue.get_offsets():
                next_feature = queue.get_prefetch_feature(queue_offset)
                prefetch_weights(weights, start + LANES * next_feature, optimizer)
                feature, value, index, position = queue.get_entry(queue_offset)
                entry = batch.get_first_entry(batch.origin + index) + position
                gradient = load_vector(batch.saved, self.get_saved_offset(batch, entry, plane))
                factor = get_element(batch.score_gradients, index) * value
                optimizer.step(weights, start + LANES * feature, gradient * factor)
        for row in range(batch.first, batch.last):
            _update_field_weights(self, weights, batch, row, queue, optimizer)


@inline
def _update_field_weights(
    model: Fwfm,
    weights: np.ndarray,
    batch: RowBatch,
    row: int,
    queue: EntryQueue,
    optimizer: PerWeightRates,
) -> None:
    """Update the rows of r that belong to the owner of `queue`."""
    rows, scratch, present_count = batch.rows, model.get_scratch(batch), 0
    fields, saved_offsets = scratch.present_fields, scratch.sums.view(np.int64)
    for field in range(QUAD * rows.group_count):
        entries = _get_entry_range(rows, row, field)
        if entries.start < entries.stop and get_element(rows.values, entries.start) != 0:
            set_element(fields, present_count, field)
            set_element(
                saved_offsets, present_count, model.get_saved_offset(batch, entries.start, 0)
            )
            present_count += 1
    for first_index in range(present_count):
        field = to_int64(get_element(fields, first_index))
        if np.uint32(field) % np.uint32(queue.owner_count) != queue.owner:
            continue
        for plane_offset in range(0, model.plane_count * _SAVED_SIZE, _SAVED_SIZE):
            offset = get_element(saved_offsets, first_index) + plane_offset
            sums = load_vector(batch.saved, offset + LANES)
            within = sum_lanes(load_vector(batch.saved, offset + 2 * LANES))
            add_to_element(scratch.dot_products, field, within)
            for second_index in range(first_index + 1, present_count):
                offset = get_element(saved_offsets, second_index) + plane_offset
                product = sum_lanes(sums * load_vector(batch.saved, offset + LANES))
                add_to_element(scratch.dot_products, get_element(fields, second_index), product)
        for column in range(field // LANES * LANES, model.width, LANES):
            gradient = load_vector(scratch.dot_products, column) * batch.get_score_gradient(row)
            optimizer.step(weights, model.field_start + field * model.width + column, gradient)
            store_vector(scratch.dot_products, column, splat(0.0))


@inline
def _load_term(vectors: np.ndarray, rows: Rows, entry: int) -> Vector:
    vector = load_vector(vectors, LANES * to_int64(get_element(rows.features, entry)))
    return vector * get_element(rows.values, entry)


@inline
def _get_entry_range(rows: Rows, row: int, field: int) -> range:
    group_index = row * rows.group_count + field // QUAD
    return range(
        get_element(rows.starts, group_index) + field % QUAD,
        to_int64(get_element(rows.starts, group_index + 1)),
        QUAD,
    )


@inline
def _sum_fields(vectors: np.ndarray, rows: Rows, row: int, scratch: _Scratch) -> int:
    """Write the field sums of `row` to `scratch`, and return the number of fields present."""
    present_count = 0
    for field in range(QUAD * rows.group_count):
        sums = within = splat(0.0)
        is_present = False
        for entry in _get_entry_range(rows, row, field):
            term = _load_term(vectors, rows, entry)
            within, sums = fma(term, sums, within), sums + term
            is_present |= get_element(rows.values, entry) != 0
        if is_present:
            set_element(scratch.present_fields, present_count, field)
            store_vector(scratch.sums, LANES * field, sums)
            store_vector(scratch.within_field_pairs, LANES * field, within)
            store_vector(scratch.partner_sums, LANES * field, splat(0.0))
            present_count += 1
    return present_count


@inline
def _sum_weighted_pairs(
    model: Fwfm, weights: np.ndarray, scratch: _Scratch, present_count: int, is_training: bool
) -> Vector:
    """Return the score's lanes. With `is_training`, also complete `scratch.partner_sums`."""
    score, partner_sums = splat(0.0), scratch.partner_sums
    for first_index in range(present_count):
        field = to_int64(get_element(scratch.present_fields, first_index))
        row_offset, later_sum = model.field_start + field * model.width, splat(0.0)
        field_sum = load_vector(scratch.sums, LANES * field)
        for second_index in range(first_index + 1, present_count):
            other_field = to_int64(get_element(scratch.present_fields, second_index))
            weight, offset = get_element(weights, row_offset + other_field), LANES * other_field
            later_sum = fma(load_vector(scratch.sums, offset), weight, later_sum)
            if is_training:
                store_vector(
                    partner_sums, offset, fma(field_sum, weight, load_vector(partner_sums, offset))
                )
        earlier_sum = load_vector(partner_sums, LANES * field)
        store_vector(partner_sums, LANES * field, earlier_sum + later_sum)
        within = load_vector(scratch.within_field_pairs, LANES * field)
        score += fma(later_sum, field_sum, within * get_element(weights, row_offset + field))
    return score


def build_interactions(
    spec: ModelSpec, features: Features, allocator: WeightAllocator
) -> Interactions:
    field_count, factor_indices = len(features.fields), np.arange(spec.factors)
    group_count, plane_count = math.ceil(field_count / QUAD), math.ceil(spec.factors / LANES)
    plane_size = LANES * get_feature_capacity(features, group_count)
    width = math.ceil(field_count / LANES) * LANES
    start = allocator.allocate(plane_count * plane_size)
    field_start = allocator.allocate(field_count * width)
    offsets = start + factor_indices // LANES * plane_size + factor_indices % LANES
    field_weights = Tensor(
        field_count,
        width,
        field_start + np.arange(field_count),
        "field",
        initializer=lambda: np.tri(field_count).T,
    )
    return Interactions(
        {
            "latent": Tensor(len(features), LANES, offsets, has_random_init=True),
            "field_weights": field_weights,
        },
        VectorPairs(field_weights="field_weights"),
        row_kernel=Fwfm(start, plane_size, plane_count, field_start, width),
        row_cost=plane_count * (features.field_densities.sum() + 2) ** 2 / 8,
        saved_per_entry=plane_count * _SAVED_SIZE,
        group_count=group_count,
        scratch_size=(3 * LANES + 2) * width,
    )


MODEL = ModelDefinition(
    build_interactions,
    defaults={
        "factors": 12,
        "lr": ScaledDefault(0.35, width_power=0.15, sparse_power=0.1, dense_power=0.1),
        "l2": ScaledDefault(2.2e-4, width_power=-1.2, sparse_power=-0.5, dense_power=-0.5),
        "accumulator": ScaledDefault(2.8, width_power=-0.45, sparse_power=-0.1, dense_power=-0.1),
        "init_scale": 0.3,
        "linear_lr": 1.4,
    },
    size=SizeParameter("factors", tuning_range=(2, 64)),
    needs_fields=True,
    supports_blending=True,
)
