"""A reader of JSON Lines: one object per line, with a column per key. Dots join nested keys."""

import ast
import json
import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ffmcli.config.messages import quote_text
from ffmcli.config.table_options import TableOptions, normalize_column_name
from ffmcli.data.chunk import SkippedRow
from ffmcli.errors import DataError
from ffmcli.tables.read import arrow
from ffmcli.tables.read.block import BLOCK_CELLS, Block, Header, TableRows
from ffmcli.tables.read.chunking import TextChunk, TextReader
from ffmcli.tables.read.records import (
    Record,
    arrange_columns,
    build_header,
    build_table,
    find_leaf_keys,
    flatten_record,
)

_CHUNK_BYTES = 3 << 20
_OBJECT = re.compile(rb"""\s*\{ *(("|u?')[^\t]*|\} *)""")
_PYTHON_DICT = re.compile(rb"\{ *u?'")
_DOCUMENT = re.compile(rb'\s*(\[\s*(\{\s*["}]|\]\s*$)|\{ *[\r\n]\s*"|\[\[[^\t\r\n]*\]\]\s*$)')
_MAX_PYTHON_LINES = 4  # Python parses this many lines in less than Arrow's start-up time
_MAX_DEPTH = 32  # Arrow's parser recurses without a limit
_NON_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def is_json(reader: TextReader, options: TableOptions) -> bool:
    """Return whether either of the first two lines is a JSON object. The first may be truncated."""
    head = reader.peek_lines().text.tobytes()
    if options.delimiter:
        return False
    if options.header and _DOCUMENT.match(head):
        raise DataError(
            f"{reader.name} is one JSON document, but a table has an object on each line; write "
            "it as JSON Lines, with `jq -c '.[]'` or `to_json(orient='records', lines=True)`"
        )
    return any(map(_OBJECT.fullmatch, head.lstrip().splitlines()[:2]))


def iter_json_blocks(
    reader: TextReader, options: TableOptions, expected: Sequence[str], keys: "JsonKeys"
) -> Iterator[Block]:
    head, leaf_keys = reader.peek_lines(), find_leaf_keys(expected)
    records, _ = _read_records(head, _split_lines(head), options.skip_bad_rows, leaf_keys)
    header = build_header([*records.values()] or [{}], expected, reader.name, keys.columns)
    keys.columns = header.names
    parser = _JsonParser(header, options.skip_bad_rows, keys, leaf_keys)
    row_bytes = len(reader.buffered) // (len(records) + 1) + 1
    chunk_bytes = min(_CHUNK_BYTES, BLOCK_CELLS * row_bytes // len(header.names))
    for chunk in reader.iter_chunks(chunk_bytes):
        yield Block(header, partial(parser.parse_chunk, chunk), key=chunk.key)


class JsonKeys:
    """The keys found in the passes over a JSON Lines table."""

    def __init__(self) -> None:
        self.columns: list[str] = []
        self.late_keys: set[str] = set()  # keys first seen after the columns were fixed

    def add_late_keys(self) -> bool:
        """Add `late_keys` to the columns of the next pass. Return whether there were any."""
        late_keys, self.late_keys = sorted(self.late_keys), set()
        self.columns = [*self.columns, *late_keys]
        return bool(late_keys)


class _JsonParser(NamedTuple):
    header: Header
    skip_bad_rows: bool
    keys: JsonKeys
    leaf_keys: frozenset[str]

    def parse_chunk(self, chunk: TextChunk) -> TableRows:
        lines = _split_lines(chunk)
        # Separate truncated and non-JSON lines, so that the others stay on the fast path.
        irregular_lines = {
            index: text for index, text in lines.items() if text[:1] != b"{" or text[-1:] != b"}"
        }
        line_indices = [index for index in lines if index not in irregular_lines]
        table = None
        if len(line_indices) > _MAX_PYTHON_LINES:
            table = _read_with_arrow([lines[index] for index in line_indices], self.leaf_keys)
        if table is None:
            records, errors = _read_records(chunk, lines, self.skip_bad_rows, self.leaf_keys)
            line_indices, table = list(records), build_table(list(records.values()))
        else:
            _, errors = _read_records(chunk, irregular_lines, self.skip_bad_rows, self.leaf_keys)
        skipped = [
            SkippedRow(bisect(line_indices, index), partial(str, message))
            for index, message in errors.items()
        ]
        self.keys.late_keys.update(
            name
            for name, column in zip(table.column_names, table.columns, strict=True)
            if name not in self.header and normalize_column_name(name) and _has_values(column)
        )

        def locate(row: int) -> str:
            return f"{chunk.source}, line {chunk.first_line + line_indices[row]}"

        return TableRows(arrange_columns(table, self.header, len(line_indices)), locate, skipped)


def _has_values(column: pa.ChunkedArray) -> bool:
    values = pc.list_flatten(column) if pa.types.is_list(column.type) else column
    return values.null_count < len(values)


def _split_lines(chunk: TextChunk) -> dict[int, bytes]:
    """Return the non-blank lines by their line index in `chunk`."""
    lines = (line.strip(b" \t\x1a") for line in chunk.text.tobytes().splitlines())
    return {index: line for index, line in enumerate(lines) if line}


def _read_with_arrow(lines: list[bytes], leaf_keys: frozenset[str]) -> pa.Table | None:
    """Parse `lines`, or return None if errors, mixed types or huge numbers need the slow path."""
    text = b"\n".join(lines)
    brackets = np.frombuffer(text.translate(None, _NON_BRACKETS), np.uint8)
    # Opening brackets have bit 1 set and closing ones do not, so the sum is the nesting depth.
    if (
        np.cumsum((brackets & 2).astype(np.int32) - 1).max() > _MAX_DEPTH
        or b"]" * _MAX_DEPTH in text
    ):
        return None
    try:
        table = _parse_json(text, None)
        types = [_replace_timestamp_types(field) for field in table.schema]
        if types != list(table.schema):  # Arrow would convert timestamps to UTC
            table = _parse_json(text, pa.schema(types))
        while any(map(pa.types.is_struct, table.schema.types)):
            structs = [field for field in table.schema if pa.types.is_struct(field.type)]
            if any(
                arrow.is_list_like(field.type) or normalize_column_name(field.name) in leaf_keys
                for field in structs
            ):
                return None
            table = table.flatten()
        table.validate(full=True)
        key_count = len({*map(normalize_column_name, table.column_names)})
        is_complete = table.shape == (len(lines), key_count)
        return table if is_complete and all(map(_is_exact, table.columns)) else None
    except (pa.ArrowException, UnicodeError):
        return None


def _parse_json(text: bytes, schema: pa.Schema | None) -> pa.Table:
    read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
    parse_options = pyarrow.json.ParseOptions(explicit_schema=schema)
    return pyarrow.json.read_json(pa.py_buffer(text), read_options, parse_options)


def _replace_timestamp_types(field: pa.Field) -> pa.Field:
    data_type = field.type
    if pa.types.is_struct(data_type):
        return field.with_type(pa.struct(map(_replace_timestamp_types, data_type)))
    if pa.types.is_list(data_type):
        return field.with_type(pa.list_(_replace_timestamp_types(data_type.value_field)))
    return field.with_type(pa.string()) if pa.types.is_timestamp(data_type) else field


def _is_exact(column: pa.ChunkedArray) -> bool:
    """Return whether `column` is flat and has no integer that was rounded to a float."""
    items = pc.list_flatten(column) if pa.types.is_list(column.type) else column
    if pa.types.is_floating(items.type):
        return (pc.max(pc.abs(items)).as_py() or 0) < 2**53
    return not pa.types.is_nested(items.type)


def _read_records(
    chunk: TextChunk, lines: dict[int, bytes], skip_bad_rows: bool, leaf_keys: frozenset[str]
) -> tuple[dict[int, Record], dict[int, str]]:
    """Parse `lines` in Python. Return the records and the error messages, both by line index."""
    records, errors = {}, {}
    for index, line in lines.items():
        try:
            # Some public data sets store records as Python literals. `literal_eval` runs no code.
            content = (ast.literal_eval if _PYTHON_DICT.match(line) else json.loads)(line.decode())
            if not isinstance(content, dict):
                raise ValueError("it has no keys")
            records[index] = dict(flatten_record(content, leaf_keys))
        except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError) as error:
            errors[index] = (
                f"{chunk.source}, line {chunk.first_line + index}: {quote_text(line)} is not a "
                f"JSON object ({getattr(error, 'msg', error)}); fix or remove the line"
            )
            if not skip_bad_rows:
                raise DataError(errors[index]) from error
    return records, errors
