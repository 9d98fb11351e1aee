"""Extending a schema with the new values of a later table."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ffmcli.config.messages import log_info, quote_text
from ffmcli.config.table_options import DEFAULT_MULTI_SEP, ROLES
from ffmcli.system.resources import resolve_thread_count
from ffmcli.tables.encode.encoder import iter_checked_blocks
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.fields.base import Field
from ffmcli.tables.fit.counting import (
    add_cross_values,
    add_new_values,
    check_label,
    count_values,
)
from ffmcli.tables.fit.infer import infer_fields
from ffmcli.tables.fit.profile import SAMPLE_ROWS, complete_field
from ffmcli.tables.fit.sample import LabeledSample, RowSample
from ffmcli.tables.read.block import Block, TableRows
from ffmcli.tables.read.table import Table


def extend_schema(
    schema: Schema,
    table: Table,
    threads: int | None = None,
    is_excluded: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Schema:
    """Return `schema` with ids for the new values of `table`. Existing ids and bins stay.

    `is_excluded` maps the rows' times to a mask of the rows to skip.
    """
    table.allow_rereading()

    def drop_excluded_rows(block: Block) -> Block:
        if not (is_excluded and schema.time):
            return block
        block, times = block.apply_to_valid_rows(schema.time.read_times)
        return block.transform_rows(
            partial(TableRows.drop_rows, rows=np.flatnonzero(is_excluded(times)))
        )

    def read_blocks() -> Iterator[Block]:
        return (
            drop_excluded_rows(schema.select_outcome_rows(block))
            for block in iter_checked_blocks(table, schema)
        )

    threads, options = resolve_thread_count(threads), schema.options
    fields = _infer_empty_fields(schema, read_blocks(), table.name)
    counted_fields = [field for field in fields if not field.is_empty]
    counters = count_values(
        counted_fields, read_blocks(), table, options, threads, partial(check_label, schema)
    )
    extended = replace(schema, fields=add_new_values(fields, counters, options))
    return add_cross_values(extended, table, read_blocks(), threads) if schema.crosses else extended


def _infer_empty_fields(schema: Schema, blocks: Iterable[Block], source: str) -> list[Field]:
    """Return the fields, with a type for each that was empty so far and has values in `blocks`."""
    columns = [field.column_spec.column for field in schema.fields if field.is_empty]
    if not columns:
        return schema.fields
    separator = schema.options.multi_sep or DEFAULT_MULTI_SEP
    sampler, types = RowSample(columns, SAMPLE_ROWS, separator), {}
    for block in filter(len, blocks):
        sampler.add_block(block)
        types = {column: block.get_column(column).type for column in columns}
    if not sampler.rows_seen:
        return schema.fields
    row_count = schema.row_count + sampler.rows_seen
    sample = LabeledSample(
        sampler.build_block(source)[0], None, row_count, separator, column_types=types
    )
    return [
        _infer_field(schema, index, sample) if field.is_empty else field
        for index, field in enumerate(schema.fields)
    ]


def _infer_field(schema: Schema, index: int, sample: LabeledSample) -> Field:
    """Infer the type of an empty field. It keeps its index, so a date gets one component."""
    options, empty_field = schema.options, schema.fields[index]
    column = empty_field.column_spec.column
    if sample.block.get_cells(column).values.is_missing.all():
        return empty_field
    role = next((role for role in ROLES if column in getattr(options, role)), None)
    role = "categorical" if column == options.user else role
    fields, _ = infer_fields(column, role, sample, bool(options.hash_bits))
    # Trees and crosses depend on whether the field is a list.
    has_dependents = schema.forest or any(index in cross.source_fields for cross in schema.crosses)
    if has_dependents and fields and fields[0].is_list != empty_field.is_list:
        fields, _ = infer_fields(column, empty_field.roles[0], sample)
        fields = [field for field in fields if field.is_list == empty_field.is_list]
    if not fields:  # the column differs in every row, or its type cannot change
        return empty_field
    complete_field(field := fields[0], options, sample)
    log_info(f"Column {quote_text(column)} was empty so far, and is now {field.kind}.")
    return field
