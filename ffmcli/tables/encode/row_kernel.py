"""Encoding one row in a single compiled call. Arrow's fixed costs would take a millisecond."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ffmcli.data.chunk import Entries
from ffmcli.kernels.hash_table import wrap_key_table
from ffmcli.kernels.jit import inline, kernel
from ffmcli.kernels.ragged import Ragged, get_subarray
from ffmcli.tables.encode.derived import DerivedEncoder
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.fields.base import RowItems
from ffmcli.tables.fields.registry import FIELD_TYPES, dispatch_row_values
from ffmcli.tables.fields.slots import FIRST_NUMERIC_SLOT, OTHER_SLOT, FallbackRule, SlotRule
from ffmcli.tables.fields.tree import ROW_INPUT_DTYPE, compute_column_offsets, fill_row_input
from ffmcli.tables.read.cells import hash_salted_key, hash_text
from ffmcli.tables.read.normalization import MAX_GROWTH_BYTES, NUMBER_STYLES, normalize_cell

UNSUPPORTED_ROW = -1
_THOUSANDS_SEPARATOR = ord(",")
_MAX_BYTES, _MAX_ITEMS = 1 << 17, 1 << 13  # plus a few per field; a longer row is unsupported
_FIELD_DTYPE = np.dtype(
    [
        (name, np.int64)
        for name in ("index", "type", "style", "first_value_slot", "key_mask", "salt", "hash_mask")
    ]
)


class RowRules(NamedTuple):
    """Some fields of a schema, for compiled code. Most attributes are indexed by field."""

    fields: np.ndarray  # _FIELD_DTYPE
    parameters: Ragged  # see `Field.row_parameters`
    ids: Ragged
    tables: Ragged  # this and the next are the arrays of `SlotRule`
    edges: Ragged
    lowercase_keys: Ragged  # this and the next three are the arrays of `FallbackRule`
    lowercase_slots: Ragged
    midpoints: Ragged
    number_slots: Ragged
    tree_inputs: np.ndarray  # ROW_INPUT_DTYPE
    tree_keys: Ragged  # for each of `tree_inputs`
    derived: DerivedEncoder

    @classmethod
    def from_schema(
        cls, schema: Schema, field_indices: Sequence[int], derived: DerivedEncoder
    ) -> Self:
        fields = [schema.fields[index] for index in field_indices]
        fallbacks = zip(*(field.fallback_rule for field in fields), strict=True)
        positions = {index: position for position, index in enumerate(field_indices)}
        inputs = schema.tree_inputs
        columns = compute_column_offsets(inputs, schema.fields)
        records = [
            (positions[index], column, keys is not None, schema.fields[index].is_list)
            for (index, keys), column in zip(inputs, columns, strict=False)
            if index in positions
        ]
        return cls._make(
            [
                np.array([_make_record(schema, index) for index in field_indices], _FIELD_DTYPE),
                Ragged.from_arrays((field.row_parameters for field in fields), float),
                Ragged.from_arrays((schema.ids[index] for index in field_indices), np.uint64),
                Ragged.from_arrays(
                    (field.vocabulary.indexer.table.slots for field in fields), np.int64
                ),
                Ragged.from_arrays((field.edges for field in fields), float),
                *map(Ragged.from_arrays, fallbacks, (np.int64, np.int64, float, np.int64)),
                np.array(records, ROW_INPUT_DTYPE),
                Ragged.from_arrays(
                    (keys or () for index, keys in inputs if index in positions), np.int64
                ),
                derived,
            ]
        )


def _make_record(schema: Schema, index: int) -> tuple[int, ...]:
    field, hash_mask = schema.fields[index], (1 << (schema.options.hash_bits or 0)) - 1
    spec, type_index = field.column_spec, FIELD_TYPES.index(type(field))
    style = 0 if spec.separator or spec.date_component else NUMBER_STYLES.index(spec.number_style)
    hashing = (schema.salts[index], hash_mask) if field.is_hashed else (0, 0)
    return index, type_index, style, field.first_value_slot, field.vocabulary.key_mask, *hashing


class RowBuffers(NamedTuple):
    """One thread's buffers. The kernel reads the row from `text` and writes `entries`."""

    text: np.ndarray
    normalized: np.ndarray  # the normalized text of the current item
    item_starts: np.ndarray  # int64: each field's first item, and then its first lowercase item
    items: RowItems
    field_ids: np.ndarray  # uint64: the row's id in each field
    inputs: np.ndarray  # float64: the row of the trees' input matrix
    unparsed_field: np.ndarray  # int64 [1]: 1 + the index of a numeric field with unseen text, or 0
    entries: Entries

    @classmethod
    def from_schema(cls, schema: Schema) -> Self:
        field_count = len(schema.slot_counts)
        byte_count, item_count = _MAX_BYTES + 64 * field_count, _MAX_ITEMS + 4 * field_count
        return cls(
            np.empty(byte_count + 8, np.uint8),
            np.empty(2 * byte_count + 2 * MAX_GROWTH_BYTES, np.uint8),
            np.zeros(2 * field_count + 1, np.int64),
            RowItems(
                *(np.empty(item_count, dtype) for dtype in (np.int64, float, bool, np.float32))
            ),
            np.zeros(field_count, np.uint64),
            np.zeros(compute_column_offsets(schema.tree_inputs, schema.fields)[-1]),
            np.zeros(1, np.int64),
            Entries.allocate(np.zeros(2, np.int64), item_count // 2 + field_count),
        )


@kernel
def encode_row(state: tuple[RowRules, RowBuffers], byte_count: int) -> int:
    """Encode the text from `RowFormatter`. Return the number of entries, or UNSUPPORTED_ROW."""
    (rules, buffers), cursor = state, 0
    items, starts, out = buffers.items, buffers.item_starts, buffers.entries
    if not _parse_items(rules, buffers, byte_count):
        return UNSUPPORTED_ROW
    for position in range(len(rules.fields)):
        field, start, end = rules.fields[position], starts[position], starts[position + 1]
        arguments = items, start, end, get_subarray(rules.parameters, position)
        if not dispatch_row_values(field["type"], arguments):
            return UNSUPPORTED_ROW
        for item in range(start, end):
            if items.values[item] != 0:
                feature_id = _find_id(rules, buffers, position, item)
                out.fields[cursor], out.values[cursor] = field["index"], items.values[item]
                out.ids[cursor] = buffers.field_ids[field["index"]] = feature_id
                cursor += 1
    missing_key = hash_text(buffers.normalized, 0, 0)
    for index in range(len(rules.tree_inputs)):
        source, keys = rules.tree_inputs[index], get_subarray(rules.tree_keys, index)
        item_range = starts[source["field"]], starts[source["field"] + 1]
        fill_row_input(source, keys, items, item_range, missing_key, buffers.inputs)
    cursor = rules.derived.write_derived_entries(out, cursor, buffers.field_ids, buffers.inputs)
    out.starts[1] = cursor
    return cursor


@inline
def _parse_items(rules: RowRules, buffers: RowBuffers, byte_count: int) -> bool:
    """Fill `buffers.items`. Return False if they overflow, or if a cell contained a delimiter."""
    field_count, items, text = len(rules.fields), buffers.items, buffers.text
    start, item, position = 0, 0, 0
    for offset in range(byte_count):
        if text[offset] > 1:
            continue
        if item == len(items.keys) or position == 2 * field_count:
            return False
        style = rules.fields[position - field_count * (position >= field_count)]["style"]
        length, items.numbers[item] = normalize_cell(
            text, start, offset, (_THOUSANDS_SEPARATOR, style), buffers.normalized, 0
        )
        items.keys[item] = hash_text(buffers.normalized, 0, length)
        items.is_missing[item] = length == 0
        start, item, position = offset + 1, item + 1, position + (text[offset] == 0)
        if text[offset] == 0:
            buffers.item_starts[position] = item
    return position == 2 * field_count


@inline
def _find_id(rules: RowRules, buffers: RowBuffers, position: int, item: int) -> np.uint64:
    field, items = rules.fields[position], buffers.items
    key, number = items.keys[item], items.numbers[item]
    if field["hash_mask"] and not items.is_missing[item]:
        return np.uint64(hash_salted_key(key, field["salt"], field["hash_mask"]))
    table, edges = (
        wrap_key_table(get_subarray(rules.tables, position)),
        get_subarray(rules.edges, position),
    )
    rule = SlotRule(table, field["key_mask"], field["first_value_slot"], edges)
    slot = rule.find_value_slot(key, number, items.is_missing[item])
    if slot == OTHER_SLOT:
        fallback = FallbackRule(
            get_subarray(rules.lowercase_keys, position),
            get_subarray(rules.lowercase_slots, position),
            get_subarray(rules.midpoints, position),
            get_subarray(rules.number_slots, position),
        )
        lowercase_item = item + buffers.item_starts[len(rules.fields)]
        slot = fallback.find_fallback_slot(items.keys[lowercase_item], number)
        if field["first_value_slot"] > FIRST_NUMERIC_SLOT:
            buffers.unparsed_field[0] = 1 + field["index"]
    return get_subarray(rules.ids, position)[slot]
