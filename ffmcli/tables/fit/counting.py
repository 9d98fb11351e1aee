"""Passes over a table that assign ids to the new values of its fields and crosses."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ffmcli.config.table_options import TableOptions
from ffmcli.system.threads import map_ordered, run_for_each
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.fields.base import Field
from ffmcli.tables.fields.column_spec import ColumnSpec
from ffmcli.tables.fields.cross import CrossCounter
from ffmcli.tables.fields.spellings import DECIMAL_NUMBER_PATTERN, Spellings, find_spellings
from ffmcli.tables.fields.vocabulary import ValueCounter
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.cells import Values
from ffmcli.tables.read.table import Table


def count_values(
    fields: Sequence[Field],
    blocks: Iterator[Block],
    table: Table,
    options: TableOptions,
    threads: int,
    check_block: Callable[[Block], object],
    collect_block: Callable[[Block], object] = len,
) -> dict[ColumnSpec, ValueCounter]:
    """Count the values of the fields whose vocabulary holds every value.

    If bad rows are skipped, `check_block` rejects them. `collect_block` receives the other rows.
    """
    counters = {field.column_spec: ValueCounter() for field in fields if field.is_counted}
    cached_columns = [
        field.column_spec.column
        for field in fields
        if not (field.is_list or field.column_spec.number_style)
    ]

    def read_column(column_spec: ColumnSpec, block: Block) -> tuple[Values, Spellings]:
        is_key = column_spec.column in options.item[:1]
        spellings = {} if options.hash_bits else find_spellings(column_spec, block, is_key)
        return column_spec.get_cells(block)[0].values, spellings

    def read_columns(block: Block) -> list[tuple[Values, Spellings]]:
        if block.skip_bad_rows:
            check_block(block)
        return [read_column(column_spec, block) for column_spec in counters]

    def read_block(block: Block) -> tuple[Block, list[tuple[Values, Spellings]]]:
        is_restored = table.cache and table.cache.restore_block(block)
        block, columns = block.apply_to_valid_rows(read_columns)
        if table.cache and not is_restored:
            outcome_columns = [
                block.header.names[block.header.get_index(name)]
                for name in table.options.target_columns
                if name in block.header
            ]
            table.cache.save_block(block, cached_columns + outcome_columns)
        return block, columns

    def count_column(item: tuple[ValueCounter, tuple[Values, Spellings]]) -> None:
        counter, (values, spellings) = item
        counter.add_values(values)
        counter.spellings.update(spellings)

    for block, columns in map_ordered(read_block, blocks, threads):
        # Counting takes the blocks in order, and is about a tenth of the work.
        items = list(zip(counters.values(), columns, strict=True))
        run_for_each(count_column, items, max(threads // 2, 1))
        collect_block(block)
        block.memo.clear()
    return counters


def add_new_values(
    fields: Sequence[Field], counters: dict[ColumnSpec, ValueCounter], options: TableOptions
) -> list[Field]:
    """Add the counted values to the vocabularies. With hashing, even old values become digests."""

    def extend_field(field: Field) -> Field:
        vocabulary = field.vocabulary.to_digests() if options.hash_bits else field.vocabulary
        if field.column_spec not in counters or not field.is_counted:
            return replace(field, vocabulary=vocabulary)
        counter = counters[field.column_spec]
        # A known key such as 7 keeps its original text when a later table has 7.0.
        known_spellings = field.replace_vocabulary(vocabulary, counter.spellings).spellings
        numbers = {text for text in known_spellings if re.fullmatch(DECIMAL_NUMBER_PATTERN, text)}
        spellings = {
            text: spelling for text, spelling in counter.spellings.items() if text not in numbers
        }
        vocabulary, rare = counter.extend_vocabulary(vocabulary, field.min_count, field.rare)
        return replace(field, rare=rare).replace_vocabulary(vocabulary, field.spellings | spellings)

    return list(map(extend_field, fields))


def check_label(schema: Schema, block: Block) -> None:
    """If bad rows are skipped, reject invalid labels, so that those rows' values get no ids."""
    target = schema.target
    has_labels = block.skip_bad_rows and target and target.column in block.header
    if target and has_labels and not block.get_cells(target.column).values.is_missing.all():
        target.read_labels(block)


def add_cross_values(schema: Schema, table: Table, blocks: Iterator[Block], threads: int) -> Schema:
    """Return `schema` with ids for the cross values that are new in `blocks`."""

    def read_source_ids(block: Block) -> list[np.ndarray]:
        check_label(schema, block)
        return [
            np.stack([schema.compute_row_ids(index, block) for index in cross.source_fields])
            for cross in schema.crosses
        ]

    def read_block(block: Block) -> list[np.ndarray]:
        if table.cache:
            table.cache.restore_block(block)
        return block.apply_to_valid_rows(read_source_ids)[1]

    counters = list(map(CrossCounter, schema.crosses))
    for source_ids in map_ordered(read_block, blocks, threads):
        for counter, ids in zip(counters, source_ids, strict=True):
            counter.add_ids(ids)
    min_count = schema.options.min_count
    return schema.replace_crosses(counter.build_extended_cross(min_count) for counter in counters)
