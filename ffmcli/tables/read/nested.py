"""Flattening of nested Arrow columns, by the rules of `records.flatten_record`."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffmcli.config.table_options import normalize_column_name
from ffmcli.tables.read import arrow
from ffmcli.tables.read.records import build_table, find_pair_members, flatten_record, is_union

NamedColumns = Iterator[tuple[str, pa.Array]]


def is_nested(data_type: pa.DataType) -> bool:
    """Return whether the type is a record, or a list of records, whose members are columns."""
    if pa.types.is_struct(data_type):
        return data_type.num_fields > 0 and not arrow.is_list_like(data_type)
    is_list = arrow.is_list_like(data_type) and not pa.types.is_map(data_type)
    return is_list and is_nested(data_type.value_type)


def flatten_column(name: str, column: pa.Array, leaf_keys: Collection[str] = ()) -> NamedColumns:
    """Yield the name and the array of each column. One of `leaf_keys` becomes a list of pairs."""
    if not is_nested(column.type):
        yield name, _replace_views(column)
    elif normalize_column_name(name) in leaf_keys:
        records = [dict(flatten_record({name: cell}, leaf_keys)) for cell in column.to_pylist()]
        pairs = build_table(records).columns
        yield name, pairs[0].combine_chunks() if pairs else pa.nulls(len(column))
    else:
        for member, values in _split_members(column):
            yield from flatten_column(f"{name}.{member}", values, leaf_keys)


def _split_members(column: pa.Array) -> NamedColumns:
    if pa.types.is_struct(column.type):
        yield from zip((field.name for field in column.type), column.flatten(), strict=True)
        return
    lengths, items = arrow.get_list_lengths(column), pc.list_flatten(column)
    members = dict(_split_members(items))
    if pa.types.is_struct(items.type) and (pair := find_pair_members(list(members))):
        yield from _group_pairs(members[pair[0]], members[pair[1]], lengths)
    else:
        yield from ((name, arrow.make_lists(values, lengths)) for name, values in members.items())


def _group_pairs(keys: pa.Array, values: pa.Array, lengths: np.ndarray) -> NamedColumns:
    """Yield a column of text for each key. Row r has the next `lengths[r]` pairs."""
    leaves = {suffix: arrow.convert_to_text(leaf) for suffix, leaf in flatten_column("", values)}
    if pa.types.is_struct(values.type) and is_union(field.name for field in values.type):
        leaves = {"": pc.binary_join_element_wise(*leaves.values(), arrow.make_text_scalar(""))}
    encoded = pc.dictionary_encode(arrow.convert_to_text(keys))
    codes, rows = arrow.to_integers(encoded.indices), np.repeat(np.arange(len(lengths)), lengths)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    for key, indices in zip(encoded.dictionary.to_pylist(), groups, strict=False):
        counts = np.bincount(rows[indices], minlength=len(lengths))
        for suffix, leaf in leaves.items():
            texts = leaf.take(arrow.from_integers(indices))
            yield key + suffix, arrow.convert_to_text(arrow.make_lists(texts, counts))


def _replace_views(column: pa.Array) -> pa.Array:
    """Convert view types to text, because Arrow's `take` does not support them."""
    if "_view" not in str(column.type):
        return column
    convert = arrow.convert_to_lists if arrow.is_list_like(column.type) else arrow.convert_to_text
    try:
        return convert(column)
    except pa.ArrowException:  # the placeholder raises an error only if the column is used
        return pa.nulls(len(column), pa.struct([("unreadable", pa.null())]))
