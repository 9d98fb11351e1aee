"""The kernel that packs entries into `Rows`: it looks up, normalizes and sorts them."""

import math
from typing import Any, NamedTuple

import numpy as np

from ffmcli.data.chunk import Entries
from ffmcli.data.features import KNOWN, LOOKAHEAD, FeatureIndex
from ffmcli.data.labels import FLOAT32_MAX
from ffmcli.data.rows import BLOCK_ROWS, FILLER_SPACING, QUAD, Packer, Packing, Rows
from ffmcli.data.value_rules import Constants, ValueRules
from ffmcli.kernels.intrinsics import count_trailing_zeros, get_element, set_element, to_int64
from ffmcli.kernels.jit import inline, kernel, method
from ffmcli.kernels.vector import LANES, splat, splat_quarter, store_vector


class EntryFeed(NamedTuple):
    """An input of `pack_rows` that reads a reader's raw entries."""

    entries: Entries
    has_fields: bool
    lookup: FeatureIndex
    # int64 [fields + 1, 3]: entry counts by field and status; the last row is for unknown fields
    status_counts: np.ndarray

    @method
    def open_row(self, row: int, rows: Rows) -> tuple[int, int]:
        first = self.entries.starts[row]
        return first, self.entries.starts[row + 1] - first

    @method
    def read_entry(self, cursor: tuple[int, int], index: int) -> tuple[int, int, np.float32]:
        index += cursor[0]
        self.lookup.prefetch_id(
            get_element(self.entries.ids, min(index + LOOKAHEAD, len(self.entries.ids) - 1))
        )
        feature, field, scale, status = self.lookup.resolve_entry(
            get_element(self.entries.fields, index),
            get_element(self.entries.ids, index),
            self.has_fields,
        )
        unknown = len(self.status_counts) - 1
        counts = self.status_counts[np.uint64(unknown if field < 0 else min(field, unknown))]
        counts[KNOWN] += 1
        # Indexing by status would make each entry wait for the previous lookup.
        if status != KNOWN:
            counts[KNOWN] -= 1
            counts[status] += 1
        return (
            feature,
            field,
            self.lookup.value_rules.scale_value(
                feature, get_element(self.entries.values, index), scale
            ),
        )

    @method
    def try_fast_path(self, cursor: tuple[int, int], packer: Packer, start: int) -> bool:
        return False

    @method
    def get_constants_and_rules(self) -> tuple[Constants, ValueRules]:
        return self.lookup.constants, self.lookup.value_rules


@kernel
def pack_rows(feed: Any, row_count: int, packer: Packer) -> None:
    """Pack `row_count` rows of `feed` into `packer.rows`.

    `feed.open_row` returns a cursor whose second item is the row's length. `feed.try_fast_path` may
    write the features of a row that needs neither sorting nor values.
    """
    packing, rows, _ = packer
    is_sorted = len(packing.field_groups) > 0
    allows_fast_path = not (packing.constant_count or is_sorted)
    for first in range(0, row_count, BLOCK_ROWS):
        last, irregular = min(first + BLOCK_ROWS, row_count), 0
        for row in range(first, last):
            cursor = feed.open_row(row, rows)
            start, length = to_int64(get_element(rows.starts, row * packing.group_count)), cursor[1]
            summary = 0, 0, False, 0.0
            if not (allows_fast_path and feed.try_fast_path(cursor, packer, start)):
                for index in range(length):
                    summary = _put_entry(
                        packer, start, index, feed.read_entry(cursor, index), summary
                    )
            if packing.constant_count:
                length, summary = _restore_constants(
                    packer, start, length, *feed.get_constants_and_rules()
                )
            is_unordered, feature_bits, has_values, square_sum = summary
            is_unordered |= length ^ packing.field_count

            if feature_bits < 0:
                square_sum = _fill_unseen(packer, start, length)
            if has_values or feature_bits < 0:
                _normalize_row(packer, row, length, square_sum)
            else:
                _normalize_ones(packer, row, length)
            if not packing.by_field:
                set_element(rows.starts, row + 1, start + length)
            elif is_sorted:
                is_unordered, has_values = _sort_by_field(packer, row, length), False
            elif is_unordered:
                _sort_into_quads(packer, row, length)
            else:
                _pad_last_quad(packer, row)
            irregular |= to_int64(is_unordered != 0 or has_values) << row - first
        rows.irregular[first // BLOCK_ROWS] = irregular
        if packing.uses_quads() and irregular:
            _mark_present(rows, first, last)


_UNSEEN = 2**32 - 1  # the feature index -1, as `Rows.features` stores it


# The items are: nonzero if fields are out of order, negative if any feature is unseen, whether any
# value is not 1, and Σx².
_RowSummary = tuple[int, int, bool, float]


@inline
def _put_entry(
    packer: Packer, start: int, index: int, entry: Any, summary: _RowSummary
) -> _RowSummary:
    feature, field, value = entry
    set_element(packer.sort_buffers.fields, index, field)
    set_element(packer.rows.features, start + index, feature)
    set_element(packer.rows.values, start + index, value)
    is_unordered, feature_bits, has_values, square_sum = summary
    square_sum += np.float64(value) * value
    return (
        is_unordered | field ^ index,
        feature_bits | feature,
        has_values | (value != 1),
        square_sum,
    )


@inline
def _restore_constants(
    packer: Packer, start: int, length: int, constants: Constants, rules: ValueRules
) -> tuple[int, _RowSummary]:
    """Write each constant over the first entry that corresponds to it, or else append it."""
    _, rows, buffers = packer
    count, summary = 0, (0, 0, False, 0.0)
    for index in range(length + len(constants.features)):
        constant, feature, field, value = index - length, -1, -1, np.float32(0)
        if index < length:
            feature = to_int64(np.int32(get_element(rows.features, start + index)))
            field, value = (
                to_int64(get_element(buffers.fields, index)),
                get_element(rows.values, start + index),
            )
            constant = (
                constants.index_by_field[field]
                if 0 <= field < len(constants.index_by_field)
                else -1
            )
            if constant < 0 <= feature:
                constant = constants.index_by_feature[feature]
        if constant >= 0:
            is_duplicate = buffers.has_constant[constant]
            buffers.has_constant[constant] = index < length
            if is_duplicate:
                continue
            feature, field = constants.features[constant], constants.fields[constant]
            value = rules.scale_value(
                feature, constants.values[constant], constants.scales[constant]
            )
        summary = _put_entry(packer, start, count, (feature, field, value), summary)
        count += 1
    return count, summary


@inline
def _normalize_ones(packer: Packer, row: int, length: int) -> None:
    packing, rows, _ = packer
    norm = np.float32(1) / np.float32(max(length, 1) if packing.normalize else 1)
    set_element(rows.norms, row, norm)
    index = start = to_int64(get_element(rows.starts, row * packing.group_count))
    while index < start + length:
        store_vector(rows.values, index, splat(math.sqrt(norm)))
        index += LANES


@inline
def _fill_unseen(packer: Packer, start: int, length: int) -> float:
    """Replace unseen entries with fillers, and return the row's Σx²."""
    (packing, rows, buffers), square_sum = packer, 0.0
    for index in range(length):
        value = np.float64(get_element(rows.values, start + index))
        square: float = value * value
        if get_element(rows.features, start + index) == _UNSEEN:
            field = get_element(buffers.fields, index)
            if not packing.norm_includes_unseen:
                square = min(square, 1.0) if field >= 0 else 0.0
            set_element(rows.features, start + index, _get_filler(packing, field))
            set_element(rows.values, start + index, 0)
        square_sum += square
    return square_sum


@inline
def _normalize_row(packer: Packer, row: int, length: int, square_sum: float) -> None:
    packing, rows, _ = packer
    start = to_int64(get_element(rows.starts, row * packing.group_count))
    norm = 1 / square_sum if packing.normalize and square_sum > 0 else 1.0
    set_element(rows.norms, row, min(norm, FLOAT32_MAX))
    factor = np.float32(min(math.sqrt(norm), FLOAT32_MAX))
    for index in range(start, start + length):
        set_element(rows.values, index, get_element(rows.values, index) * factor)


@inline
def _get_filler(packing: Packing, field: int) -> int:
    """Return the filler feature of `field`. Updates of one shared filler would be serialized."""
    field = max(field, 0) if packing.uses_quads() else 0
    return packing.first_filler + FILLER_SPACING * (field >> 2) + (field & 3)


@inline
def _pad_last_quad(packer: Packer, row: int) -> None:
    """Finish a row that has one entry for each field, in order. This is the common, fast case."""
    packing, rows, _ = packer
    group_index = row * packing.group_count
    start, group = to_int64(get_element(rows.starts, group_index)), 0
    width = packing.field_count
    while width % QUAD:
        set_element(rows.features, start + width, _get_filler(packing, width))
        set_element(rows.values, start + width, 0)
        width += 1
    while QUAD * group < width:
        group += 1
        set_element(rows.starts, group_index + group, start + QUAD * group)
    set_element(rows.starts, group_index + packing.group_count, start + width)


@inline
def _copy_to_sort_buffers(packer: Packer, start: int, length: int) -> int:
    """Copy a row's nonzero entries to the sort buffers, and return their count."""
    _, rows, buffers = packer
    count = 0
    for index in range(length):
        field, value = get_element(buffers.fields, index), get_element(rows.values, start + index)
        if value != 0:
            set_element(buffers.fields, count, field)
            set_element(buffers.features, count, get_element(rows.features, start + index))
            set_element(buffers.values, count, value)
            set_element(buffers.depths, field, get_element(buffers.depths, field) + 1)
            count += 1
    return count


@inline
def _sort_by_field(packer: Packer, row: int, length: int) -> int:
    """Counting-sort a row, visiting only its fields. Return the number of repeated entries."""
    packing, rows, buffers = packer
    group_index = row * packing.group_count
    end = to_int64(get_element(rows.starts, group_index))
    count = repeats = _copy_to_sort_buffers(packer, end, length)
    for field in buffers.fields[:count]:
        set_element(
            buffers.field_bits,
            field >> 6,
            get_element(buffers.field_bits, field >> 6) | 1 << (field & 63),
        )
    rows.starts[group_index + 1 : group_index + packing.group_count + 1] = end
    for word in range(len(buffers.field_bits)):
        field_bits, buffers.field_bits[word] = buffers.field_bits[word], 0
        while field_bits:
            field, field_bits = (
                64 * word + count_trailing_zeros(field_bits),
                field_bits & field_bits - 1,
            )
            end, repeats = end + get_element(buffers.depths, field), repeats - 1
            set_element(buffers.depths, field, end)
            set_element(
                rows.starts, group_index + get_element(packing.field_groups, field) + 1, end
            )
    for index in range(group_index + 1, group_index + packing.group_count + 1):
        set_element(
            rows.starts,
            index,
            max(get_element(rows.starts, index), get_element(rows.starts, index - 1)),
        )
    for index in range(count - 1, -1, -1):
        field = get_element(buffers.fields, index)
        offset = get_element(buffers.depths, field) - 1
        set_element(buffers.depths, field, offset)
        set_element(rows.features, offset, get_element(buffers.features, index))
        set_element(rows.values, offset, get_element(buffers.values, index))
        set_element(rows.fields, offset, field)
    for field in buffers.fields[:count]:
        set_element(buffers.depths, field, 0)
    return repeats


@inline
def _sort_into_quads(packer: Packer, row: int, length: int) -> None:
    packing, rows, buffers = packer
    group_index = row * packing.group_count
    end = to_int64(get_element(rows.starts, group_index))
    count = _copy_to_sort_buffers(packer, end, length)
    for group in range(packing.group_count):
        depths, first = buffers.depths, QUAD * group
        max_depth = max(
            max(get_element(depths, first), get_element(depths, first + 1)),
            max(get_element(depths, first + 2), get_element(depths, first + 3)),
        )
        while max_depth:
            for lane in range(QUAD):
                set_element(rows.features, end + lane, _get_filler(packing, first) + lane)
            store_vector(rows.values, end, splat_quarter(0.0))
            end, max_depth = end + QUAD, max_depth - 1
        set_element(rows.starts, group_index + group + 1, end)
    for index in range(count - 1, -1, -1):
        field = get_element(buffers.fields, index)
        depth = get_element(buffers.depths, field) - 1
        set_element(buffers.depths, field, depth)
        offset = get_element(rows.starts, group_index + (field >> 2)) + QUAD * depth + (field & 3)
        set_element(rows.features, offset, get_element(buffers.features, index))
        set_element(rows.values, offset, get_element(buffers.values, index))


@inline
def _mark_present(rows: Rows, first: int, last: int) -> None:
    present = rows.present[first // BLOCK_ROWS * rows.group_count :]
    for group in range(rows.group_count):
        set_element(present, group, 0)
    for row in range(first, last):
        for group in range(rows.group_count):
            group_index = row * rows.group_count + group
            has_entries = to_int64(
                get_element(rows.starts, group_index) < get_element(rows.starts, group_index + 1)
            )
            set_element(present, group, get_element(present, group) | has_entries << (row - first))
