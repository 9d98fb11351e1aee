"""Encoding a table's blocks as sparse rows with a schema."""

import math
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ffmcli.config import limits
from ffmcli.config.messages import format_list, format_setting, log_info
from ffmcli.config.table_options import REFIT_HINT, normalize_column_name
from ffmcli.data.chunk import Chunk, Entries, Job, concatenate_ranges
from ffmcli.errors import DataError
from ffmcli.tables.encode.derived import PartialRows
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.encode.target import Target, check_keys, read_weights
from ffmcli.tables.fields.base import BlockEntries
from ffmcli.tables.fields.column_spec import ColumnSpec
from ffmcli.tables.fields.tree import build_input_matrix
from ffmcli.tables.read.arrow import allocate_pooled
from ffmcli.tables.read.block import BadRowsError, Block, Header, TableRows, append_columns
from ffmcli.tables.read.sniffing import DecimalHint, ExpectedColumns
from ffmcli.tables.read.table import Table
from ffmcli.tables.read.typed import convert_durations_to_ticks

_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


class _Outcomes(NamedTuple):
    """The schema's target and weight column, or None for each that a table has no values of."""

    target: Target | None = None
    weight_column: str | None = None


class _EmptyRowCounter:
    """A counter of retained rows that have only empty cells. It reports after the last job."""

    def __init__(self, source_name: str) -> None:
        self._source_name, self._lock = source_name, threading.Lock()
        self._row_count, self._pending_jobs = 0, 1  # creating the jobs counts as one job

    def add_counts(self, job_count: int, row_count: int = 0) -> None:
        with self._lock:
            self._pending_jobs += job_count
            self._row_count += row_count
            if self._row_count and not self._pending_jobs:
                subject = "1 row has" if self._row_count == 1 else f"{self._row_count:,} rows have"
                log_info(
                    f"{self._source_name}: {subject} only empty cells, which count as missing "
                    "values."
                )


class TableSource:
    """The `Source` of a table.

    `keep_columns` are copied into the chunks as text. `is_training` says that the schema was fitted
    on this table, so it must have labels. With `is_prediction`, a row with an invalid label or
    weight is retained, and its label is NaN.
    """

    def __init__(
        self,
        table: Table,
        schema: Schema,
        keep_columns: Sequence[str] = (),
        is_training: bool = False,
        is_prediction: bool = False,
    ) -> None:
        self.name, self.table, self.schema = table.name, table, schema
        self._keep_columns = keep_columns
        self._is_training, self._is_prediction = is_training, is_prediction

    def iter_jobs(self) -> Iterator[Job]:
        """Yield a job for each block. The first rows determine whether labels and weights exist."""
        outcomes, empty_rows = None, _EmptyRowCounter(self.name)
        schema, weight_column = self.schema, self.schema.options.weight
        for block in iter_checked_blocks(self.table, schema, self._keep_columns):
            if schema.options.item and not self._is_prediction:
                block = schema.select_outcome_rows(block)
            if outcomes is None and len(block):
                if not self._is_training:
                    block.apply_to_valid_rows(self._check_first_block)
                outcomes = _Outcomes(
                    schema.target if self._has_values(block, schema.label) else None,
                    weight_column if self._has_values(block, weight_column) else None,
                )
            if outcomes and outcomes.target:
                block = block.drop_empty_rows()
            if outcomes or block.skipped:
                empty_rows.add_counts(job_count=1)
                yield partial(self._run_job, outcomes or _Outcomes(), empty_rows, block)
        empty_rows.add_counts(job_count=-1)

    def _has_values(self, block: Block, column: str | None) -> bool:
        """Return whether `column` has values. Tables for prediction often have an empty label."""
        if column is None or column not in block.header:
            return False
        return self._is_training or not block.get_cells(column).values.is_missing.all()

    def _check_first_block(self, block: Block) -> None:
        """Report extra columns, and let each field check the format of its cells."""
        fitted = set(map(normalize_column_name, [*self.schema.columns, *self._keep_columns]))
        if extra := [
            name for name in block.header.names if normalize_column_name(name) not in fitted
        ]:
            log_info(
                f"{self.name}: leaving out {format_list(extra)}, which the schema does not have"
            )
        for field in self.schema.fields:
            field.check_first_block(block)

    def _run_job(self, outcomes: _Outcomes, empty_rows: _EmptyRowCounter, block: Block) -> Chunk:
        # Work on a copy, so that its memo is freed on return.
        block = block.transform_rows(lambda rows: rows, block.key)
        is_cached = self.table.cache and self.table.cache.restore_block(block)
        _, chunk = block.apply_to_valid_rows(partial(self._encode_block, outcomes))
        empty_rows.add_counts(
            job_count=-1, row_count=0 if is_cached else len(block.rows.empty_rows)
        )
        return chunk

    def _encode_block(self, outcomes: _Outcomes, block: Block) -> Chunk:
        schema = self.schema
        if schema.options.item and not self._is_prediction:
            check_keys(block, schema.options.item[0], "item")
        labels, weights = self._read_outcomes(outcomes, block)
        fields = [_encode_field(schema, index, block) for index in range(len(schema.fields))]
        for derived, ids in zip(schema.derived_fields, schema.ids[len(fields) :], strict=True):
            fields.append(
                BlockEntries(ids[derived.compute_block_slots(schema.fields, fields, block)])
            )
        entries = _interleave_fields(fields, len(block), range(len(fields)))
        block.reject_rows(
            np.diff(entries.starts) > limits.MAX_ROW_ENTRIES,
            lambda _: (
                f"the row has more than {limits.MAX_ROW_ENTRIES:,} entries; shorten its lists"
            ),
        )
        columns = {name: block.get_text(name) for name in self._keep_columns}
        chunk = Chunk(
            entries, labels, weights, block.locate, columns=columns, skipped=block.skipped
        )
        if schema.time and not self._is_prediction and schema.time.column in block.header:
            chunk.times = schema.time.read_times(block)
            chunk.row_hashes = hash_rows([field.column_spec for field in schema.fields], block)
        return chunk

    def _read_outcomes(
        self, outcomes: _Outcomes, block: Block
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return the labels and the weights."""
        target, weight_column = outcomes
        if (
            self._is_prediction
            and target
            and (target.impressions or target.column) not in block.header
        ):
            target = None
        try:
            labels = target.read_labels(block) if target else None
            return labels, read_weights(
                block, weight_column, target.impressions if target else None
            )
        except BadRowsError as error:
            if not self._is_prediction:
                raise
            valid_rows = np.delete(np.arange(len(block)), error.rows)
            valid_block = block.transform_rows(partial(TableRows.drop_rows, rows=error.rows))
        labels, weights = np.full(len(block), np.nan), np.ones(len(block), np.float32)
        results = self._read_outcomes(outcomes, valid_block)
        for output, result in zip((labels, weights), results, strict=True):
            output[valid_rows] = output[valid_rows] if result is None else result
        return labels if target else None, weights


def _encode_field(schema: Schema, index: int, block: Block) -> BlockEntries:
    field = schema.fields[index]
    if block.cached_length is None and field.column_spec.column not in schema.options.categorical:
        field.check_cell_type(block)
    return field.encode_block(schema.compute_row_ids(index, block), block)


def hash_rows(column_specs: Sequence[ColumnSpec], block: Block) -> np.ndarray:
    """Return an int64 hash of each row's normalized cells, which does not depend on any id."""
    row_hashes = np.zeros(len(block), np.int64)
    for column_spec in column_specs:
        (codes, values), lengths = column_spec.get_cells(block)
        keys = values.keys[codes]
        if lengths is not None and len(block):
            keys = np.add.reduceat(keys, np.cumsum(lengths) - lengths)
        row_hashes *= _HASH_MULTIPLIER
        row_hashes += keys
    return row_hashes


def encode_fields(schema: Schema, field_indices: Sequence[int], block: Block) -> PartialRows:
    """Encode only the column fields with `field_indices`, without derived fields."""
    fields = [_encode_field(schema, index, block) for index in field_indices]
    matrix = build_input_matrix(schema.tree_inputs, schema.fields, block, field_indices)
    return PartialRows(_interleave_fields(fields, len(block), field_indices), matrix)


def get_read_hints(schema: Schema) -> ExpectedColumns:
    """Return the hints for reading a later table, which come from the fitted one."""
    layouts = []
    if not schema.options.header:
        label, weight, impressions = schema.label, schema.options.weight, schema.options.impressions
        absent = ((), (label,), (label, impressions), (label, impressions, weight))
        layouts = [[name for name in schema.columns if name not in names] for names in absent]
    decimal = schema.options.decimal
    return ExpectedColumns(
        (), layouts, DecimalHint(decimal or schema.decimal, bool(decimal)), schema.dialect
    )


def add_subset_layouts(
    hints: ExpectedColumns, schema: Schema, columns: Sequence[str]
) -> ExpectedColumns:
    """Let a table without a header have only `columns`, with or without the time, in order.

    If they were the first columns in training, any other columns may follow them.
    """
    if not hints.headerless_layouts:
        return hints
    time = schema.time.column if schema.time else None
    subsets = ({*columns}, {*columns, time})
    layouts = ([name for name in schema.columns if name in subset] for subset in subsets)
    all_layouts = [*hints.headerless_layouts, *filter(None, layouts)]
    first_columns = schema.columns[: len({*columns})]
    return hints._replace(
        headerless_layouts=all_layouts,
        leading_names=first_columns * ({*first_columns} == {*columns}),
    )


def iter_checked_blocks(
    table: Table,
    schema: Schema,
    keep_columns: Sequence[str] = (),
    required_columns: Sequence[str] | None = None,
    hints: ExpectedColumns | None = None,
) -> Iterator[Block]:
    """Yield the blocks of a table that must have `required_columns`, by default all inputs."""
    required_columns = schema.input_columns if required_columns is None else required_columns

    def list_absent(header: Header) -> dict[str, str]:
        absent = (name for name in required_columns if name not in header)
        return {
            name: ""
            for name in absent
            if header.is_optional(name) or name in schema.optional_columns
        }

    header, blocks = None, table.iter_blocks(schema.columns, hints or get_read_hints(schema))
    for block in append_columns(blocks, list_absent):
        if block.header is not header:
            header = block.header
            if absent_columns := [name for name in required_columns if name not in header]:
                raise DataError(
                    f"{header.source} does not fit the schema: it lacks "
                    f"{format_list(absent_columns)}; its columns are {format_list(header.names)}. "
                    f"Add the absent columns, or {REFIT_HINT} and "
                    f"{format_setting('ignore', absent_columns[0])}"
                )
            for name in keep_columns:
                header.get_index(name)
        if schema.durations == "ticks":
            block = block.transform_rows(convert_durations_to_ticks, block.key)
        yield block


def read_times(table: Table, schema: Schema) -> Iterator[np.ndarray]:
    """Yield the times of each block's rows, if the table has the schema's time column."""
    for block in map(schema.select_outcome_rows, iter_checked_blocks(table, schema)):
        if schema.time and schema.time.column in block.header:
            yield block.apply_to_valid_rows(schema.time.read_times)[1]


def _interleave_fields(
    fields: list[BlockEntries], row_count: int, field_indices: Sequence[int]
) -> Entries:
    """Convert entries from field-major to row-major order."""
    if all(field.lengths is None for field in fields):
        shape = row_count, len(fields)
        columns, row_fields, ids = (
            allocate_pooled(math.prod(shape), np.uint64).reshape(shape) for _ in range(3)
        )
        ids[:] = np.stack([field.ids for field in fields], out=columns.reshape(shape[::-1])).T
        row_fields[:] = field_indices
        values = allocate_pooled(ids.size, np.float32)
        values[:] = 1
        starts = np.arange(row_count + 1, dtype=np.int64) * len(fields)
        return Entries(starts, row_fields.ravel(), ids.ravel(), values)
    lengths = [
        np.ones(row_count, np.int64) if field.lengths is None else field.lengths for field in fields
    ]
    starts = np.concatenate([[0], np.cumsum(np.sum(lengths, axis=0))])
    entries = Entries.allocate(starts, starts[-1])
    cursors = starts[:-1].copy()
    for index, field, counts in zip(field_indices, fields, lengths, strict=True):
        _, positions = concatenate_ranges(cursors, cursors + counts)
        entries.fields[positions], entries.ids[positions] = index, field.ids
        entries.values[positions] = 1 if field.values is None else field.values
        cursors += counts
    return entries
