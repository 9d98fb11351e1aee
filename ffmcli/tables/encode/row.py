"""Encoding a dict of raw values in microseconds."""

import threading
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from ffmcli.config.messages import format_list, quote_text, warn
from ffmcli.config.table_options import normalize_column_name
from ffmcli.kernels.jit import bind_first_signature
from ffmcli.tables.encode.derived import DerivedEncoder
from ffmcli.tables.encode.row_kernel import UNSUPPORTED_ROW, RowBuffers, RowRules, encode_row
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.fields.base import FIELD_END, Field, UnsupportedRowError
from ffmcli.tables.read.records import find_leaf_keys, list_parent_keys, parse_record


class RowFormatter:
    """A formatter of dicts for `encode_row`. FIELD_END ends a field, and ITEM_END an item in it."""

    def __init__(self, fields: Sequence[Field], columns: Sequence[str]) -> None:
        """Prepare to format `fields`. A row may have any of `columns` without a warning."""
        groups = [[*group] for _, group in groupby(fields, lambda field: field.column_spec.column)]
        self._formatters = [
            (group[0].column_spec.column, group[0].make_row_formatter(group)) for group in groups
        ]
        self._known_keys = set(map(normalize_column_name, columns)) | list_parent_keys(columns)
        self._leaf_keys = find_leaf_keys(columns)
        self._never_missing = {
            field.column_spec.column for field in fields if not field.missing_fraction > 0
        }
        self._match_cached = lru_cache(256)(self._match_keys)

    def __call__(self, row: Mapping[Any, Any]) -> bytes:
        """Return the text of the fields, followed by the same text in lower case."""
        try:
            if type(row) is not dict:  # indexing a defaultdict would add keys
                raise KeyError
            cells = [format_cell(row[column]) for column, format_cell in self._formatters]
        except KeyError:
            record = parse_record(row, "the row", self._leaf_keys)
            pairs = zip(self._match_cached(tuple(record)), self._formatters, strict=True)
            cells = [format_cell(record.get(key)) for key, (_, format_cell) in pairs]
        text = FIELD_END.join(cells) + FIELD_END
        if not text.isascii():
            text = unicodedata.normalize("NFKC", text)
        return (text + text.lower()).encode(errors="replace")

    def _match_keys(self, keys: tuple[str, ...]) -> list[Any]:
        """Return the row's key for each column, or None. Warn if an absence looks like a typo."""
        row_keys = {normalize_column_name(key): key for key in keys}
        absent = [
            column
            for column, _ in self._formatters
            if normalize_column_name(column) not in row_keys
        ]
        if keys and len(absent) == len(self._formatters):
            raise UnsupportedRowError
        unknown = [key for key in keys if normalize_column_name(key) not in self._known_keys]
        if unexpected := [column for column in absent if column in self._never_missing or unknown]:
            hint = f" The model does not know its {format_list(unknown)}." if unknown else ""
            warn(f"The row lacks {format_list(unexpected)}, which counts as missing.{hint}")
        return [row_keys.get(normalize_column_name(column)) for column, _ in self._formatters]


class RowEncoder(threading.local):
    """A thread-safe encoder. Each thread finds the entries of its latest row in `buffers`."""

    def __init__(
        self, schema: Schema, formatter: RowFormatter, rules: RowRules, encode: Callable[..., int]
    ) -> None:
        self._schema, self._formatter = schema, formatter
        self.buffers = RowBuffers.from_schema(schema)
        self._text = self.buffers.text.data[:-8]
        self._unparsed_field = self.buffers.unparsed_field.data
        self._encode = partial(encode, (rules, self.buffers))

    @classmethod
    def from_schema(
        cls,
        schema: Schema,
        field_indices: Sequence[int] | None = None,
        derived: DerivedEncoder | None = None,
    ) -> "RowEncoder":
        """Build an encoder of `field_indices` and `derived`, by default of all fields."""
        indices = range(len(schema.fields)) if field_indices is None else field_indices
        formatter = RowFormatter([schema.fields[index] for index in indices], schema.columns)
        rules = RowRules.from_schema(schema, indices, derived or DerivedEncoder.from_schema(schema))
        return cls(schema, formatter, rules, bind_first_signature(encode_row))

    def encode_record(self, row: Mapping[Any, Any]) -> int:
        """Return the number of entries, or UNSUPPORTED_ROW if `row` must be read as a table."""
        try:
            text = self._formatter(row)
        except UnsupportedRowError:
            return UNSUPPORTED_ROW
        if len(text) > len(self._text):
            return UNSUPPORTED_ROW
        self._text[: len(text)] = text
        entry_count = self._encode(len(text))
        if position := self._unparsed_field[0]:
            self._unparsed_field[0], name = 0, self._schema.fields[position - 1].name
            warn(f"The row's {quote_text(name)} is not a number, and counts as an unseen value.")
        return entry_count
