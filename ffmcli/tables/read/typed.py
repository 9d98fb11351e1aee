"""Readers of tables with typed columns: Parquet files and Arrow tables."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from ffmcli.config.messages import escape_unprintable, quote_text
from ffmcli.config.table_options import normalize_column_name
from ffmcli.errors import DataError
from ffmcli.tables.read import arrow
from ffmcli.tables.read.block import BLOCK_CELLS, Block, Header, TableRows, format_row_location
from ffmcli.tables.read.frames import KEY_TYPE_METADATA
from ffmcli.tables.read.nested import flatten_column, is_nested
from ffmcli.tables.read.records import find_leaf_keys
from ffmcli.tables.read.sniffing import ExpectedColumns

_KEY_TYPE_TESTS = {
    "boolean": pa.types.is_boolean,
    "integer": pa.types.is_integer,
    "float": pa.types.is_floating,
    "decimal": pa.types.is_decimal,
    "datetime": pa.types.is_timestamp,
    "date": pa.types.is_date,
    "uuid": lambda data_type: getattr(data_type, "extension_name", "") == "arrow.uuid",
}


def iter_frame_blocks(
    name: str, table: pa.Table, expected: ExpectedColumns, has_header: bool
) -> Iterator[Block]:
    byte_count = table.get_total_buffer_size()
    with suppress(pa.ArrowException):  # older Arrow cannot measure a slice of a view type
        byte_count = table.nbytes
    cell_count = byte_count // (8 if any(map(arrow.is_list_like, table.schema.types)) else 64)
    batches = table.to_batches(_choose_batch_size(cell_count, len(table), table.num_columns))
    return _iter_blocks(name, table.schema, batches, expected, has_header)


def iter_parquet_blocks(
    name: str, source: Any, expected: ExpectedColumns, has_header: bool
) -> Iterator[Block]:
    from pyarrow.parquet import ParquetFile

    try:
        # Spark's int96 times would overflow as nanoseconds after the year 2262.
        with (
            source,
            ParquetFile(source, pre_buffer=False, coerce_int96_timestamp_unit="us") as file,
        ):
            yield from _iter_blocks(
                name, file.schema_arrow, _iter_validated_batches(file), expected, has_header
            )
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(
            f"{name} cannot be read as Parquet: {escape_unprintable(str(error))}"
        ) from error


def _choose_batch_size(cell_count: int, row_count: int, column_count: int) -> int:
    """Return the row count of a batch of about BLOCK_CELLS cells. List items count as cells."""
    return max(BLOCK_CELLS // max(cell_count // max(row_count, 1), column_count, 1), 1)


def _iter_blocks(
    name: str,
    schema: pa.Schema,
    batches: Iterable[Any],
    expected: ExpectedColumns,
    has_header: bool,
) -> Iterator[Block]:
    leaf_keys = find_leaf_keys(expected.names if has_header else ())
    nested_keys = frozenset(
        normalize_column_name(field.name)
        for field in schema
        if is_nested(field.type) or pa.types.is_null(field.type)
    )
    previous_names, first_row = None, 1
    for batch in batches:
        # The names can differ between batches, as each key of a list of pairs is a column.
        leaves = [
            (leaf_name, leaf, field)
            for field, column in zip(schema, batch, strict=True)
            for leaf_name, leaf in flatten_column(
                field.name, _decode_periods(field, column), leaf_keys
            )
        ]
        names = [leaf_name for leaf_name, _, _ in leaves]
        if names != previous_names:
            header_names = names if has_header else expected.get_headerless_names(len(names), name)
            header = Header(header_names, name, nested_keys=nested_keys)
            header.key_types = {
                normalize_column_name(column): _get_key_type(leaf.type, field)
                for column, (_, leaf, field) in zip(header.names, leaves, strict=True)
            }
            previous_names = names
        columns = arrow.make_batch([leaf for _, leaf, _ in leaves] or [pa.nulls(len(batch))])
        locate = partial(format_row_location, name, first_row)
        yield Block(
            header if names else replace(header, names=[""]), partial(TableRows, columns, locate)
        )
        first_row += batch.num_rows


def _get_key_type(data_type: pa.DataType, field: pa.Field) -> str:
    if stored := (field.metadata or {}).get(KEY_TYPE_METADATA):
        return stored.decode()
    while hasattr(data_type, "value_type"):  # unwrap lists and dictionaries
        data_type = data_type.value_type
    return next((name for name, test in _KEY_TYPE_TESTS.items() if test(data_type)), "text")


def _decode_periods(field: pa.Field, column: pa.Array) -> pa.Array:
    """Return the text of pandas' periods, which are stored as ordinals, or else the column."""
    metadata = field.metadata or {}
    if getattr(field.type, "extension_name", None) == "pandas.period":
        frequency, column = field.type.freq, column.storage
    elif metadata.get(b"ARROW:extension:name") == b"pandas.period":
        frequency = json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
    else:
        return column
    try:
        import pandas
    except ImportError as error:
        raise DataError(
            f"column {quote_text(field.name)} has pandas periods; install pandas"
        ) from error
    ordinals = column.dictionary_encode()
    periods = (
        pandas.Period(ordinal=ordinal, freq=frequency)
        for ordinal in ordinals.dictionary.to_pylist()
    )
    return arrow.from_strings(list(map(str, periods))).take(ordinals.indices)


def _iter_validated_batches(file: Any) -> Iterator[pa.RecordBatch]:
    """Yield validated batches. Arrow does not check UTF-8, and stops silently at some bad pages."""
    remaining_rows, column_count, batch_size = file.metadata.num_rows, file.metadata.num_columns, 1
    if file.metadata.num_row_groups:
        group = file.metadata.row_group(0)
        list_columns = (
            index for index in range(column_count) if file.schema.column(index).max_repetition_level
        )
        batch_size = _choose_batch_size(
            sum(group.column(index).num_values for index in list_columns),
            group.num_rows,
            column_count,
        )
    for batch in file.iter_batches(batch_size):
        batch.validate(full=True)
        remaining_rows -= batch.num_rows
        yield batch
    if remaining_rows:
        raise OSError(f"its pages do not hold the {file.metadata.num_rows:,} rows that it declares")


def convert_durations_to_ticks(rows: TableRows) -> TableRows:
    """Return `rows` with each duration as an integer count of its column's unit."""
    columns = [
        column.cast(pa.int64()) if pa.types.is_duration(column.type) else column
        for column in rows.batch
    ]
    return rows._replace(batch=arrow.make_batch(columns))
