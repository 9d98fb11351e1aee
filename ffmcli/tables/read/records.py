"""A reader of rows as dicts, from JSON or Python, with a column per key. Dots join nested keys."""

import datetime
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, permutations
from typing import Any

import numpy as np
import pyarrow as pa

from ffmcli.config.table_options import DEFAULT_MULTI_SEP, normalize_column_name
from ffmcli.errors import DataError
from ffmcli.tables.read import arrow
from ffmcli.tables.read.block import BLOCK_CELLS, Block, Header, TableRows, format_row_location
from ffmcli.tables.read.key_types import get_key_type

Record = dict[str, Any]  # no value is a dict
SCALAR_TYPES = frozenset({str, int, float, bool})  # `str` formats these as in a CSV file
LIST_TYPES = list, tuple, set, frozenset, np.ndarray
CONTAINER_TYPES = Mapping, *LIST_TYPES
_KEY_MEMBERS = "key", "name", "k"
_VALUE_MEMBERS = "value", "val", "v"


def iter_record_blocks(name: str, rows: Sequence[Any], expected: Sequence[str]) -> Iterator[Block]:
    records = rows
    if not _are_records(rows):
        leaf_keys = find_leaf_keys(expected)
        records = [
            parse_record(row, f"{name}, row {row_number}", leaf_keys)
            for row_number, row in enumerate(rows, 1)
        ]
    header = build_header(records, expected, name)

    def load_rows(first_row: int) -> TableRows:
        block_records = records[first_row : first_row + block_size]
        batch = arrange_columns(build_table(block_records), header, len(block_records))
        return TableRows(batch, partial(format_row_location, name, first_row + 1))

    block_size = max(BLOCK_CELLS // len(header.names), 1)
    return (
        Block(header, partial(load_rows, first_row))
        for first_row in range(0, len(records), block_size)
    )


def arrange_columns(table: pa.Table, header: Header, row_count: int) -> pa.RecordBatch:
    """Return the columns that `header` names, in its order. Those not in `table` are blank."""
    columns = arrow.make_blank_batch(row_count, len(header.names)).columns
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name in header:
            columns[header.get_index(name)] = column.combine_chunks()
    return arrow.make_batch(columns)


def _are_records(rows: Sequence[Any]) -> bool:
    """Return whether `rows` are already flat. This takes a tenth of the time of flattening them."""
    if set(map(type, rows)) != {dict}:
        return False
    value_types = set(map(type, chain.from_iterable(map(dict.values, rows))))
    if any(issubclass(value_type, LIST_TYPES) for value_type in value_types):
        lists = (value for row in rows for value in row.values() if isinstance(value, LIST_TYPES))
        if _has_instance(chain.from_iterable(lists), CONTAINER_TYPES):
            return False
    has_mapping = any(issubclass(value_type, Mapping) for value_type in value_types)
    return not has_mapping and all(key == format_cell(key) for key in _list_keys(rows))


def _has_instance(values: Iterable[Any], classes: Any) -> bool:
    """Return whether any of `values` is an instance of `classes`, testing each type only once."""
    return any(issubclass(value_type, classes) for value_type in set(map(type, values)))


def _list_keys(records: Iterable[Record]) -> list[str]:
    """Return the keys in order of first appearance. Rows with equal keys are merged first."""
    return [*dict.fromkeys(chain.from_iterable(dict.fromkeys(map(tuple, records))))]


def build_header(
    records: Sequence[Record],
    expected: Sequence[str],
    source: str,
    previous_columns: Sequence[str] = (),
) -> Header:
    """Return a header with `previous_columns`, the keys of `records` and the `expected` columns.

    Any row may lack a key, so `expected` is included unless none of it is among the other columns.
    """
    keys = _list_keys(records)
    parents = list_parent_keys([*previous_columns, *keys, *expected])
    # The key of a nested object that is always null is not a column.
    keys = [
        key
        for key in keys
        if normalize_column_name(key) not in parents
        or any(row.get(key) is not None for row in records)
    ]
    names = {normalize_column_name(name): name for name in (*previous_columns, *keys)}
    is_related = not names or names.keys() & map(normalize_column_name, expected)
    absent = {
        normalize_column_name(name): name
        for name in expected
        if is_related and normalize_column_name(name) not in names
    }
    return Header(
        [*names.values(), *absent.values()] or [""],
        source,
        absent_columns=[*absent.values()],
        key_types={normalize_column_name(key): get_key_type(records[0].get(key)) for key in keys},
    )


def list_parent_keys(names: Iterable[str]) -> set[str]:
    """Return the keys of the columns that `names` are nested in: `a` and `a.b` for `a.b.c`."""
    keys = [normalize_column_name(name) for name in names if "." in name]
    return {key[:index] for key in keys for index, char in enumerate(key) if char == "."}


def find_leaf_keys(expected: Sequence[str]) -> frozenset[str]:
    """Return the keys of the expected columns that have no members. Those are never flattened."""
    return frozenset(map(normalize_column_name, expected)) - list_parent_keys(expected)


def parse_record(row: Any, location: str, leaf_keys: Collection[str] = ()) -> Record:
    """Return `row` as a flat record. Error messages start with `location`."""
    if not isinstance(row, Mapping):
        raise DataError(f"{location} is a {type(row).__name__}; give a dict of its columns' values")
    try:
        return dict(flatten_record(row, leaf_keys))
    except (RecursionError, ValueError) as error:
        raise DataError(f"{location} cannot be read: {error}") from None


def flatten_record(
    content: Mapping[Any, Any], leaf_keys: Collection[str] = (), prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each column. `nested.py` does the same for Arrow arrays.

    A value is a scalar, a list of scalars or None. A dict in one of `leaf_keys` is a list of pairs.
    """
    for key, value in content.items():
        name = prefix + format_cell(key)
        if isinstance(value, LIST_TYPES):
            value = _flatten_list(value)
        if not isinstance(value, Mapping):
            yield name, None if isinstance(value, float) and value != value else value
        elif arrow.is_vector(list(value)) and isinstance(value["values"], LIST_TYPES):
            indices: Any = value.get("indices")
            is_sparse = isinstance(indices, LIST_TYPES) and len(indices)
            indices = indices if is_sparse else range(len(value["values"]))
            yield name, _format_pairs(zip(indices, value["values"], strict=True))
        elif normalize_column_name(name) in leaf_keys:
            yield name, _format_pairs(item for item in value.items() if item[1] is not None)
        else:
            yield from flatten_record(value, leaf_keys, f"{name}.")


def _flatten_list(values: Iterable[Any]) -> list[Any] | Record | None:
    """Return the scalar items, or the columns if the items are records. An empty list is None."""
    items = list(values)
    if not _has_instance(items, CONTAINER_TYPES):
        return items or None
    present = [item for item in items if item is not None]
    if all(type(item) is tuple and len(item) == 2 for item in present):  # Arrow's map in pandas
        return _format_pairs(present)
    if not all(isinstance(item, Mapping) for item in present):
        if not _has_instance(items, LIST_TYPES):
            return [*map(format_cell, items)]
        sublists = (item if isinstance(item, LIST_TYPES) else [item] for item in items)
        return _flatten_list(chain.from_iterable(sublists))
    if members := find_pair_members(_list_keys(present)):
        return _group_pairs(present, *members)
    records = [dict(flatten_record(item or {})) for item in items]
    return {name: [record.get(name) for record in records] for name in _list_keys(records)}


def find_pair_members(names: Sequence[Any]) -> tuple[str, str] | None:
    """Return the names of the key and of the value if records with these members are pairs."""
    for key, value in permutations(names) if len(names) == 2 else ():
        if str(key).lower() in _KEY_MEMBERS and str(value).lower() in _VALUE_MEMBERS:
            return key, value
    return None


def is_union(names: Iterable[Any]) -> bool:
    """Return whether a record holds one value, in a member for its type such as `int_value`."""
    return all(str(name).endswith(("_value", "Value")) for name in names)


def _group_pairs(pairs: list[Any], key_member: str, value_member: str) -> Record:
    """Return a column for each key. The values of a repeated key are joined as a list's are."""
    texts: dict[str, list[str]] = defaultdict(list)
    for pair in pairs:
        value = pair.get(value_member)
        if isinstance(value, Mapping) and is_union(value):
            value = "".join(map(format_cell, value.values()))
        for name, leaf in flatten_record({pair.get(key_member): value}):
            texts[name] += map(format_cell, leaf if isinstance(leaf, list) else [leaf])
    return {name: DEFAULT_MULTI_SEP.join(values) for name, values in texts.items()}


def _format_pairs(pairs: Iterable[tuple[Any, Any]]) -> list[str]:
    return [f"{format_cell(key)}{arrow.PAIR_SEPARATOR}{format_cell(value)}" for key, value in pairs]


def format_cell(value: Any) -> str:
    """Return `value` formatted as in a CSV file."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if value is None:
        return ""
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return format_cell(value.astype(f"{value.dtype.kind}8[us]").item())
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        return str(value.total_seconds())
    return arrow.format_bytes(value) if isinstance(value, bytes) else str(value)


def build_table(records: Sequence[Record]) -> pa.Table:
    """Return `records` as a table. Equivalent keys are merged, and all-null ones are dropped."""
    names, columns = {}, dict[str, list[Any]]()
    for name in _list_keys(records):
        key, values = normalize_column_name(name), [record.get(name) for record in records]
        if key in columns:
            values = [
                old if new is None else new for new, old in zip(values, columns[key], strict=True)
            ]
        if any(value is not None for value in values):
            names[key], columns[key] = name, values
    return pa.table([*map(_build_array, columns.values())], names=[*names.values()])


def _build_array(values: list[Any]) -> pa.Array:
    """Return an array of strings, or of lists of strings if any of `values` is a list."""
    value_types = set(map(type, values))
    if not any(issubclass(value_type, LIST_TYPES) for value_type in value_types):
        return arrow.from_strings(
            [*map(str if value_types <= SCALAR_TYPES else format_cell, values)]
        )
    lists = [value if isinstance(value, LIST_TYPES) else [value] for value in values]
    items = arrow.from_strings([*map(format_cell, chain.from_iterable(lists))])
    return arrow.make_lists(items, np.array([*map(len, lists)]))
