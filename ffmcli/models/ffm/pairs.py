"""The FFM kernel for rows that lack most fields. It iterates over the pairs of present fields.

Entries are sorted by field. A work unit pairs a group of fields with a range of groups, in
planes of four factors.
"""

from typing import NamedTuple

import numpy as np

from ffmcli.data.rows import BLOCK_ROWS, Rows
from ffmcli.kernels.intrinsics import get_element, to_int64
from ffmcli.kernels.jit import inline, method
from ffmcli.kernels.optimizers import EntryGradient, EntryOptimizer, prefetch_weights
from ffmcli.kernels.vector import Vector, fma, load_like, splat_quarter, sum_lanes
from ffmcli.models.base.batch import RowBatch, add_to_element


class _Plane(NamedTuple):
    weights: np.ndarray
    rows: Rows
    column_offsets: np.ndarray
    start: int
    stride: int
    has_repeats: bool  # whether a field may have several entries


class _FieldRange(NamedTuple):
    """The range of a row's entries that belong to one field."""

    first: int
    end: int
    column_offset: int  # the offset of the latent vectors for this target field


@inline
def _get_field_range(plane: _Plane, first: int, limit: int) -> _FieldRange:
    field, end = get_element(plane.rows.fields, first), first + 1
    while plane.has_repeats and end < limit and get_element(plane.rows.fields, end) == field:
        end += 1
    return _FieldRange(first, end, plane.start + get_element(plane.column_offsets, field))


@inline
def _get_weight_offset(plane: _Plane, entry: int, target_field: _FieldRange) -> int:
    return target_field.column_offset + plane.stride * to_int64(
        get_element(plane.rows.features, entry)
    )


@inline
def _load_term(plane: _Plane, entry: int, target_field: _FieldRange) -> Vector:
    vector = load_like(
        plane.weights, _get_weight_offset(plane, entry, target_field), splat_quarter(0.0)
    )
    return vector * get_element(plane.rows.values, entry)


@inline
def _sum_field(plane: _Plane, field: _FieldRange, target_field: _FieldRange) -> Vector:
    sums, entry = _load_term(plane, field.first, target_field), field.first + 1
    while entry != field.end:
        sums, entry = sums + _load_term(plane, entry, target_field), entry + 1
    return sums


@inline
def _update_entry(
    plane: _Plane,
    entry: int,
    target_field: _FieldRange,
    partner_sum: Vector,
    optimizer: EntryOptimizer,
) -> None:
    gradient = EntryGradient(entry, partner_sum, get_element(plane.rows.values, entry), False)
    optimizer.step_entry(plane.weights, _get_weight_offset(plane, entry, target_field), gradient)


@inline
def _update_field(
    plane: _Plane,
    field: _FieldRange,
    target_field: _FieldRange,
    partner_sum: Vector,
    optimizer: EntryOptimizer,
) -> None:
    entry = field.first
    while entry != field.end:
        _update_entry(plane, entry, target_field, partner_sum, optimizer)
        entry += 1


@inline
def _get_right_span(rows: Rows, row: int, unit: np.ndarray) -> tuple[int, int]:
    return rows.get_group_span(row, unit[1])[0], rows.get_group_span(row, unit[2] - 1)[1]


@inline
def _process_row(
    plane: _Plane, batch: RowBatch, row: int, unit: np.ndarray, optimizer: EntryOptimizer | None
) -> None:
    """Score `row`, or update its weights if `optimizer` is given."""
    left_entry, left_end = plane.rows.get_group_span(row, unit[0])
    right_start, right_end = _get_right_span(plane.rows, row, unit)
    score = squares = splat_quarter(0.0)
    score_gradient = np.float32(0) if optimizer is None else batch.get_score_gradient(row)
    while left_entry != left_end:
        left_field = _get_field_range(plane, left_entry, left_end)
        left_entry = left_field.end
        if unit[0] == unit[1] and left_field.end - left_field.first > 1:
            sums = _sum_field(plane, left_field, left_field)
            squares = fma(sums, sums, squares)
            for entry in range(left_field.first, left_field.end):
                term = _load_term(plane, entry, left_field)
                if optimizer is None:
                    score = fma(term * 0.5, sums - term, score)
                else:
                    _update_entry(
                        plane, entry, left_field, (sums - term) * score_gradient, optimizer
                    )
        right_entry = max(left_entry, right_start)
        while right_entry != right_end:
            right_field = _get_field_range(plane, right_entry, right_end)
            right_entry = right_field.end
            left_sum = _sum_field(plane, left_field, right_field)
            right_sum = _sum_field(plane, right_field, left_field)
            if optimizer is None:
                score = fma(left_sum, right_sum, score)
                squares = squares + fma(left_sum, left_sum, right_sum * right_sum)
            else:
                _update_field(plane, left_field, right_field, right_sum * score_gradient, optimizer)
                _update_field(plane, right_field, left_field, left_sum * score_gradient, optimizer)
    if optimizer is None:
        add_to_element(batch.scores, row - batch.origin, sum_lanes(score))
        if len(batch.squared_norms):
            add_to_element(batch.squared_norms, row - batch.origin, sum_lanes(squares))


@inline
def _prefetch_row(
    plane: _Plane, row: int, unit: np.ndarray, optimizer: EntryOptimizer | None
) -> None:
    """Prefetch the weights of `row`, and their state if `optimizer` is given."""
    left_start, left_end = plane.rows.get_group_span(row, unit[0])
    right_start, right_end = _get_right_span(plane.rows, row, unit)
    for left_entry in range(left_start, left_end):
        left_field = _get_field_range(plane, left_entry, left_entry)
        for right_entry in range(max(left_entry + 1, right_start), right_end):
            right_field = _get_field_range(plane, right_entry, right_entry)
            offsets = (
                _get_weight_offset(plane, left_entry, right_field),
                _get_weight_offset(plane, right_entry, left_field),
            )
            for side in range(2):
                prefetch_weights(plane.weights, offsets[side], optimizer)


class PairKernel(NamedTuple):
    # int64 [fields]: the offset of each target field's latent vectors in the first plane.
    column_offsets: np.ndarray
    stride: int  # in floats, between consecutive features
    plane_count: int
    plane_size: int

    @method
    def process_batch(
        self,
        weights: np.ndarray,
        batch: RowBatch,
        unit: np.ndarray,
        optimizer: EntryOptimizer | None,
    ) -> None:
        rows = batch.rows
        for row in range(batch.first, batch.last):
            for start in range(0, self.plane_count * self.plane_size, self.plane_size):
                plane = _Plane(weights, rows, self.column_offsets, start, self.stride, False)
                if row + 1 < batch.last:
                    _prefetch_row(plane, row + 1, unit, optimizer)
                # With a constant `has_repeats`, this call compiles without the loops over repeats.
                if not get_element(rows.irregular, row // BLOCK_ROWS):
                    _process_row(plane, batch, row, unit, optimizer)
                else:
                    plane = _Plane(weights, rows, self.column_offsets, start, self.stride, True)
                    _process_row(plane, batch, row, unit, optimizer)

    @method
    def score_unit(self, weights: np.ndarray, batch: RowBatch, unit: np.ndarray) -> None:
        self.process_batch(weights, batch, unit, None)

    @method
    def update_unit(
        self, weights: np.ndarray, batch: RowBatch, unit: np.ndarray, optimizer: EntryOptimizer
    ) -> None:
        self.process_batch(weights, batch, unit, optimizer)
