"""The FFM kernel for rows that have most fields.

One SIMD vector holds a feature's weights for a group of four target fields, in a plane of four
factors. A work unit is a tile: two groups in one plane, with four vectors of sums on each side. The
vectors for one target group in one plane form a contiguous column, so a tile accesses two columns.
"""

from typing import Any, NamedTuple

import numpy as np

from ffmcli.data.rows import BLOCK_ROWS, QUAD, Rows
from ffmcli.kernels.intrinsics import (
    count_trailing_zeros,
    get_element,
    shift_right,
    to_int64,
)
from ffmcli.kernels.jit import inline, method
from ffmcli.kernels.optimizers import EntryGradient, EntryOptimizer, prefetch_weights
from ffmcli.kernels.vector import (
    LANES,
    Tile,
    Vector,
    fma,
    join_quarters,
    load_like,
    load_vector,
    splat,
    splat_quarter,
    subtract_diagonal,
    sum_lanes,
)
from ffmcli.models.base.batch import RowBatch, add_to_element

_PREFETCH_DISTANCE = 32  # in rows; it divides BLOCK_ROWS


class HalfTile(NamedTuple):
    """The entries of one group of a tile, with their latent vectors for the other group."""

    weights: np.ndarray
    rows: Rows
    group: int
    column_offset: int
    norm_sampling: tuple[int, int]  # see `OneHotHalfTile.get_norm_weight`

    @method
    def get_row_entries(self, row: int) -> tuple[int, int]:
        """Return the start and end indices of the group's entries in `row`."""
        return self.rows.get_group_span(row, self.group)

    @method
    def get_value(self, entry: int) -> np.float32:
        return get_element(self.rows.values, entry)

    @method
    def get_common_factor(self, row: int) -> Any:
        """Return the factor of every xᵢxⱼ in `row` that `get_value` omits."""
        return np.float32(1)

    @method
    def has_all_fields(self) -> bool:
        return False

    @method
    def get_norm_weight(self, index: int) -> int:
        return 1


class OneHotHalfTile(NamedTuple):
    """A `HalfTile` for rows with one entry of value 1 per field, which need fewer loads."""

    weights: np.ndarray
    rows: Rows
    group: int
    column_offset: int
    norm_sampling: tuple[int, int]
    origin: int  # the group's entry index in row 0, if all rows were one-hot
    width: int

    @method
    def get_row_entries(self, row: int) -> tuple[int, int]:
        entry = self.origin + row * self.width
        return entry, entry + QUAD

    @method
    def get_value(self, entry: int) -> np.float32:
        return np.float32(1)

    @method
    def get_common_factor(self, row: int) -> Any:
        return get_element(self.rows.norms, row)

    @method
    def has_all_fields(self) -> bool:
        return True

    @method
    def get_norm_weight(self, index: int) -> int:
        """Return how often the tile counts in the squared norm of the batch's row `index`.

        Each row sums every nth tile only, as the sum just scales a learning rate.
        """
        period, tile_index = self.norm_sampling
        return 0 if index + tile_index & period - 1 else period


AnyHalfTile = HalfTile | OneHotHalfTile


@inline
def _to_one_hot(side: HalfTile, row: int) -> OneHotHalfTile:
    start, end = side.rows.get_row_span(row)
    width = to_int64(end - start)
    origin = start - row * width + QUAD * side.group
    weights, rows, group, column_offset, norm_sampling = side
    return OneHotHalfTile(weights, rows, group, column_offset, norm_sampling, origin, width)


@inline
def _get_weight_offset(side: AnyHalfTile, entry: int) -> int:
    return side.column_offset + LANES * to_int64(get_element(side.rows.features, entry))


@inline
def _load_terms(side: AnyHalfTile, entry: int) -> Tile:
    """Return xᵢ v[i, ·] for the four entries of the quad that starts at `entry`."""
    return (
        load_vector(side.weights, _get_weight_offset(side, entry)) * side.get_value(entry),
        load_vector(side.weights, _get_weight_offset(side, entry + 1)) * side.get_value(entry + 1),
        load_vector(side.weights, _get_weight_offset(side, entry + 2)) * side.get_value(entry + 2),
        load_vector(side.weights, _get_weight_offset(side, entry + 3)) * side.get_value(entry + 3),
    )


@inline
def _load_partners(side: AnyHalfTile, entry: int, lane: int) -> Vector:
    """Return xᵢ v[i, g] for the four entries i of a quad, where g is field `lane` of the target.

    Loading the quarters is faster than transposing whole vectors.
    """
    weights, start, zero = side.weights, QUAD * lane, splat_quarter(0.0)
    vectors = join_quarters(
        load_like(weights, start + _get_weight_offset(side, entry), zero),
        load_like(weights, start + _get_weight_offset(side, entry + 1), zero),
        load_like(weights, start + _get_weight_offset(side, entry + 2), zero),
        load_like(weights, start + _get_weight_offset(side, entry + 3), zero),
    )
    return vectors * join_quarters(
        splat_quarter(side.get_value(entry)),
        splat_quarter(side.get_value(entry + 1)),
        splat_quarter(side.get_value(entry + 2)),
        splat_quarter(side.get_value(entry + 3)),
    )


@inline
def _sum_partners(side: AnyHalfTile, row: int) -> Tile:
    """Return the field sums of `side`, with one vector for each field of the other side."""
    entry, end = side.get_row_entries(row)
    a = b = c = d = splat(-0.0)  # adding to this takes no instruction
    while entry != end:
        a, b = a + _load_partners(side, entry, 0), b + _load_partners(side, entry, 1)
        c, d = c + _load_partners(side, entry, 2), d + _load_partners(side, entry, 3)
        entry += QUAD
    return a, b, c, d


@inline
def _accumulate_dot(left: Tile, right: Tile, accumulator: Vector) -> Vector:
    return fma(
        left[0],
        right[0],
        fma(left[1], right[1], fma(left[2], right[2], fma(left[3], right[3], accumulator))),
    )


@inline
def _score_row(left: AnyHalfTile, right: AnyHalfTile, batch: RowBatch, row: int) -> None:
    partner_sums, zero = _sum_partners(right, row), splat(-0.0)
    sums, products = (zero, zero, zero, zero), zero
    entry, end = left.get_row_entries(row)
    if left.group != right.group:
        while entry != end:
            terms, entry = _load_terms(left, entry), entry + QUAD
            sums = sums[0] + terms[0], sums[1] + terms[1], sums[2] + terms[2], sums[3] + terms[3]
        products = _accumulate_dot(sums, partner_sums, zero)
    else:
        while entry != end:
            terms, entry = _load_terms(left, entry), entry + QUAD
            products = _accumulate_dot(terms, subtract_diagonal(partner_sums, terms), products)
        products *= 0.5
    factor, index = left.get_common_factor(row), row - batch.origin
    add_to_element(batch.scores, index, sum_lanes(products) * factor)
    weight = left.get_norm_weight(index)
    if weight and len(batch.squared_norms):
        squares = _accumulate_dot(sums, sums, _accumulate_dot(partner_sums, partner_sums, zero))
        add_to_element(batch.squared_norms, index, sum_lanes(squares) * factor * np.float32(weight))


@inline
def _update_entry(
    side: AnyHalfTile, entry: int, partner_sum: Vector, step: tuple[Any, ...]
) -> None:
    optimizer, score_gradient, is_dense = step
    gradient = EntryGradient(entry, partner_sum, score_gradient * side.get_value(entry), is_dense)
    optimizer.step_entry(side.weights, _get_weight_offset(side, entry), gradient)


@inline
def _update_side(
    side: AnyHalfTile,
    row: int,
    partner_sums: Tile,
    score_gradient: np.float32,
    optimizer: EntryOptimizer,
    is_diagonal: bool,
) -> None:
    step = optimizer, score_gradient, side.has_all_fields() and not is_diagonal
    entry, end = side.get_row_entries(row)
    while entry != end:
        partners = partner_sums
        if is_diagonal:
            partners = subtract_diagonal(partner_sums, _load_terms(side, entry))
        _update_entry(side, entry, partners[0], step)
        _update_entry(side, entry + 1, partners[1], step)
        _update_entry(side, entry + 2, partners[2], step)
        _update_entry(side, entry + 3, partners[3], step)
        entry += QUAD


@inline
def _update_row(
    left: AnyHalfTile,
    right: AnyHalfTile,
    row: int,
    score_gradient: np.float32,
    optimizer: EntryOptimizer,
) -> None:
    score_gradient *= left.get_common_factor(row)
    is_diagonal, right_sums = left.group == right.group, _sum_partners(right, row)
    if is_diagonal:
        _update_side(left, row, right_sums, score_gradient, optimizer, is_diagonal)
    else:
        left_sums = _sum_partners(left, row)
        _update_side(left, row, right_sums, score_gradient, optimizer, is_diagonal)
        _update_side(right, row, left_sums, score_gradient, optimizer, is_diagonal)


@inline
def _prefetch_row(
    left: AnyHalfTile, right: AnyHalfTile, row: int, optimizer: EntryOptimizer | None
) -> None:
    left_entry, right_entry = left.get_row_entries(row)[0], right.get_row_entries(row)[0]
    for lane in range(QUAD):
        prefetch_weights(left.weights, _get_weight_offset(left, left_entry + lane), optimizer)
        prefetch_weights(right.weights, _get_weight_offset(right, right_entry + lane), optimizer)


@inline
def _select_bits(block_mask: int, first: int, last: int) -> int:
    """Return the bits of the rows from `first` to `last`, which are in one block."""
    return shift_right(block_mask, first % BLOCK_ROWS) & (1 << last - first) - 1


@inline
def _get_row_mask(left: HalfTile, right: HalfTile, first: int, last: int) -> int:
    """Return a bit for each row from `first` to `last` that has entries on both sides."""
    rows, block, row_mask = left.rows, (last - 1) // BLOCK_ROWS, -1
    if get_element(rows.irregular, block):
        mask_index = block * rows.group_count
        row_mask = get_element(rows.present, mask_index + left.group) & get_element(
            rows.present, mask_index + right.group
        )
    return _select_bits(row_mask, first, last)


@inline
def _process_row(
    left: AnyHalfTile,
    right: AnyHalfTile,
    batch: RowBatch,
    row: int,
    optimizer: EntryOptimizer | None,
) -> None:
    if optimizer is None:
        _score_row(left, right, batch, row)
    elif batch.get_score_gradient(row) != 0:
        _update_row(left, right, row, batch.get_score_gradient(row), optimizer)


@inline
def _process_one_hot_rows(
    left: OneHotHalfTile,
    right: OneHotHalfTile,
    batch: RowBatch,
    span: tuple[int, int, int],
    optimizer: EntryOptimizer | None,
) -> None:
    first, last, prefetch_distance = span
    for row in range(first, last):
        _prefetch_row(left, right, row + prefetch_distance, optimizer)
        _process_row(left, right, batch, row, optimizer)


@inline
def _process_tile(
    left: HalfTile, right: HalfTile, batch: RowBatch, optimizer: EntryOptimizer | None
) -> None:
    """Score a tile, or update it if `optimizer` is given, while prefetching later rows.

    The two types of half tile round differently, so a row's type does not depend on other rows.
    """
    rows, first = batch.rows, batch.first
    while first < batch.last:
        last = min((first | _PREFETCH_DISTANCE - 1) + 1, batch.last)
        prefetch_end = min(last + _PREFETCH_DISTANCE, batch.last)
        irregular = get_element(rows.irregular, first // BLOCK_ROWS)
        is_mixed = irregular | get_element(rows.irregular, (prefetch_end - 1) // BLOCK_ROWS) != 0
        one_hot_mask = _select_bits(~irregular, first, last)
        while one_hot_mask:
            start = count_trailing_zeros(one_hot_mask)
            end = count_trailing_zeros(one_hot_mask + (1 << start))
            one_hot_mask &= -1 << end
            span = first + start, first + end, 0 if is_mixed else prefetch_end - last
            one_hot_left, one_hot_right = _to_one_hot(left, span[0]), _to_one_hot(right, span[0])
            # Each branch compiles to a loop for only one type of tile.
            if left.group == right.group:
                _process_one_hot_rows(one_hot_left, one_hot_left, batch, span, optimizer)
            else:
                _process_one_hot_rows(one_hot_left, one_hot_right, batch, span, optimizer)
        if is_mixed:
            pending = _get_row_mask(left, right, first, last) & _select_bits(irregular, first, last)
            prefetched = _get_row_mask(left, right, last, prefetch_end)
            while pending | prefetched:
                if prefetched:
                    _prefetch_row(left, right, last + count_trailing_zeros(prefetched), optimizer)
                    prefetched &= prefetched - 1
                if pending:
                    _process_row(
                        left, right, batch, first + count_trailing_zeros(pending), optimizer
                    )
                    pending &= pending - 1
        first = last


class TileKernel(NamedTuple):
    start: int
    column_size: int
    group_count: int
    norm_period: int  # a power of two

    @method
    def get_half_tiles(
        self, weights: np.ndarray, rows: Rows, unit: np.ndarray
    ) -> tuple[HalfTile, HalfTile]:
        left_group, right_group, plane = to_int64(unit[0]), to_int64(unit[1]), to_int64(unit[2])
        start = self.start + plane * self.group_count * self.column_size
        sampling = self.norm_period, right_group * (right_group + 1) // 2 + left_group + plane
        return (
            HalfTile(weights, rows, left_group, start + right_group * self.column_size, sampling),
            HalfTile(weights, rows, right_group, start + left_group * self.column_size, sampling),
        )

    @method
    def score_unit(self, weights: np.ndarray, batch: RowBatch, unit: np.ndarray) -> None:
        left, right = self.get_half_tiles(weights, batch.rows, unit)
        _process_tile(left, right, batch, None)

    @method
    def update_unit(
        self, weights: np.ndarray, batch: RowBatch, unit: np.ndarray, optimizer: EntryOptimizer
    ) -> None:
        left, right = self.get_half_tiles(weights, batch.rows, unit)
        _process_tile(left, right, batch, optimizer)
