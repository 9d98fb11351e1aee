"""Fitting a schema to a table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from ffmcli.config import limits
from ffmcli.config.messages import format_list, format_setting, quote_text, warn
from ffmcli.config.table_options import (
    TableOptions,
    normalize_column_name,
)
from ffmcli.errors import DataError, UsageError, import_extra
from ffmcli.losses.registry import LOGISTIC_LOSS
from ffmcli.system.resources import resolve_thread_count
from ffmcli.tables.encode.encoder import iter_checked_blocks
from ffmcli.tables.encode.item_lists import expand_item_lists
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.fields.column_spec import ColumnSpec
from ffmcli.tables.fields.cross import Cross
from ffmcli.tables.fields.derived import DerivedField
from ffmcli.tables.fields.parsing.lists import ListFormat
from ffmcli.tables.fields.vocabulary import ValueCounter
from ffmcli.tables.fit.counting import (
    add_cross_values,
    add_new_values,
    count_values,
)
from ffmcli.tables.fit.holdout_mask import HoldOutRule, include_duplicates
from ffmcli.tables.fit.profile import TableProfiler
from ffmcli.tables.fit.roles import find_item_lists, find_session_columns
from ffmcli.tables.fit.sample import RowSample
from ffmcli.tables.fit.target_fitter import NonBinaryLabelsError
from ffmcli.tables.fit.time_column import AmbiguousTimeError
from ffmcli.tables.fit.user_options import find_cross_fields, resolve_column_names
from ffmcli.tables.read.block import Block, Header, append_columns
from ffmcli.tables.read.cell_cache import CellCache
from ffmcli.tables.read.table import Table


def fit_schema(
    table: Table,
    options: TableOptions,
    threads: int | None = None,
    labels: np.ndarray | None = None,
    hold_out: HoldOutRule | None = None,
    for_model: bool = False,
) -> Schema:
    """Infer the fields of each column, and assign ids to their values.

    `labels` (0 to 1, or any numbers for regression) replace a label column. With `hold_out`, bins
    and trees are fitted without the rows that training may hold out. `for_model` rejects more
    fields than a model can have.

    One pass draws a sample and counts the values of the columns that are categorical in the first
    block. The sample decides the final types, so a column whose type changes needs a second pass.
    """
    if options.trees:
        import_extra("lightgbm", "trees")
    threads = resolve_thread_count(threads)
    table.allow_rereading()
    table.enlarge_chunks()
    reader = _FitReader(table, options)
    profiler, counters = _profile_table(reader, options, threads, labels, for_model)
    row_count, target = profiler.sample.rows_seen, profiler.target
    if labels is not None and len(labels) != row_count:
        raise DataError(f"{len(labels):,} labels for {row_count:,} rows")
    labeled_sample = profiler.build_labeled_sample(profiler.sample)
    try:
        time = profiler.find_time(labeled_sample.block)
    except AmbiguousTimeError:
        if for_model:
            raise
        time = None  # converted rows have no time
    profiler.assign_roles(labeled_sample, time)
    options = profiler.options
    labeled_sample.times = time.read_times(labeled_sample.block) if time else None
    times = np.empty(0) if labeled_sample.times is None else np.sort(labeled_sample.times)
    times = times[~np.isnan(times)]

    held_out = hold_out.list_selections(row_count, times) if hold_out else []

    def mark_held_out_rows(sample: RowSample) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the rows in `sample`, and a mask of the held-out ones."""
        block, row_indices = sample.build_block(table.name)
        sample_times = time.read_times(block) if time else 0.0 * row_indices
        is_held_out = np.zeros(len(block), bool)
        for selection in held_out:
            is_held_out |= selection.compute_mask(row_indices, sample_times)
        return row_indices, is_held_out

    if hold_out and (is_held_out := mark_held_out_rows(profiler.sample)[1]).any():
        labeled_sample.is_held_out = is_held_out
    fields, remarks, leaking_columns = profiler.infer_all_fields(labeled_sample)
    optional_columns = reader.late_columns
    if options.user:
        keys = (field.column_spec.column for field in fields if field.is_categorical)
        context = [name for name in dict.fromkeys(keys) if name not in options.item]
        optional_columns = optional_columns + find_session_columns(
            options.user, context, labeled_sample.block
        )
    del labeled_sample
    if options.item and time and time.column not in (*options.categorical, *options.binned):
        # Recommendations are for a future time, and their input is often only the users.
        fields = [field for field in fields if field.column_spec.column != time.column]
    if not fields:
        raise DataError(
            f"{table.name} has no column to learn from: each is left out or differs in every row; "
            f"keep one with {format_setting('categorical')}"
        )
    if for_model:
        _check_field_count(len(fields), options, table.name)
    if uncounted := [
        field for field in fields if field.is_counted and field.column_spec not in counters
    ]:
        counters |= count_values(
            uncounted, reader.read_blocks(), table, options, threads, profiler.check_block
        )
    fields = add_new_values(fields, counters, options)
    derived_fields: list[DerivedField] = []
    if profiler.tree_sample:
        from ffmcli.tables.fit.boosting import train_forest

        task = target.task if target else options.task or LOGISTIC_LOSS.task
        row_indices, is_held_out = mark_held_out_rows(profiler.tree_sample)
        used_columns = [*dict.fromkeys(field.column_spec.column for field in fields)]
        is_held_out = include_duplicates(
            is_held_out, profiler.tree_sample.build_block(table.name)[0], used_columns
        )
        profiler.tree_sample.drop_rows(row_indices[is_held_out])
        derived_fields += train_forest(
            fields, profiler.build_labeled_sample(profiler.tree_sample), options, task, threads
        ).trees
    header, item_key = profiler.header, options.item and normalize_column_name(options.item[0])
    schema = Schema(
        options,
        header.names,
        row_count,
        target,
        fields,
        remarks,
        derived_fields,
        leaking_columns=leaking_columns,
        decimal=header.detected_decimal,
        durations=profiler.duration_unit,
        time=time,
        sampled_times=times,
        dialect=header.dialect,
        optional_columns=optional_columns,
        item_key_type=header.key_types.get(item_key, "") if item_key else "",
        item_lists=reader.item_lists,
    )
    return add_crosses(schema, table, options.cross, threads)


def warn_of_leaks(schema: Schema) -> None:
    if schema.leaking_columns:
        warn(
            f"The label can be told from {format_list(schema.leaking_columns, separator=' or ')} "
            "alone, in nearly every row. If that is not known at the time of predicting, the "
            "model will be useless: leave it out with "
            f"{format_setting('ignore', schema.leaking_columns[0])}."
        )


class _FitReader:
    """A reader of the rows to fit on, with every column that any shard of the table has."""

    def __init__(self, table: Table, options: TableOptions) -> None:
        self.table, self._options = table, options
        self.late_columns: list[str] = []  # the columns that the first shard lacks
        self.item_lists: ListFormat | None = None
        self._item_key: str | None = None
        self._new_columns: dict[str, str] = {}  # by key

    def read_blocks(self) -> Iterator[Block]:
        options, first_names = self._options, dict[str, str]()

        def list_absent(header: Header) -> dict[str, str]:
            names = {
                normalize_column_name(name): name for name in (*header.names, *self.late_columns)
            }
            first_names.update(() if first_names else names)
            self._new_columns |= {
                key: name for key, name in names.items() if key not in first_names
            }
            optional = (*filter(header.is_optional, first_names.values()), *self.late_columns)
            return {name: "" for name in optional if name not in header}

        expected = [*options.target_columns, *options.item]
        for block in append_columns(self.table.iter_blocks(expected), list_absent):
            if self._item_key:
                yield expand_item_lists(block, self._item_key, self.item_lists)
            else:
                yield block.drop_empty_rows() if options.label or options.item else block

    def detect_item_lists(self, options: TableOptions, first_block: Block) -> bool:
        """Return whether the item's key has lists that earlier passes did not expand."""
        if not options.item or self._item_key:
            return False
        self.item_lists = find_item_lists(options, first_block)
        self._item_key = options.item[0] if self.item_lists else None
        return bool(self.item_lists)

    def include_late_columns(self) -> bool:
        """Include newly discovered columns in the next pass, and return whether there are any."""
        new_columns, self._new_columns = self._new_columns, {}
        self.late_columns += new_columns.values()
        return self.table.json_keys.add_late_keys() or bool(new_columns)


def _profile_table(
    reader: _FitReader,
    options: TableOptions,
    threads: int,
    labels: np.ndarray | None,
    for_model: bool,
) -> tuple[TableProfiler, dict[ColumnSpec, ValueCounter]]:
    """Run the first pass. It restarts if it discovers a column or the task too late."""
    table, blocks, skipped = reader.table, reader.read_blocks(), []
    for first_block in blocks:
        if len(first_block):
            break
        skipped += first_block.skipped[:1]
    else:
        cause = f" that can be read. {skipped[0].format_error()}" if skipped else ""
        raise DataError(f"{table.name} has no rows{cause}")
    try:
        may_grow = table.json_keys.columns or first_block.header.nested_keys
        if may_grow and not all(name in first_block.header for name in options.named_columns):
            # Read the whole table, because the column may be a key of later rows.
            sum(map(len, reader.read_blocks()))
        resolved_options = resolve_column_names(
            replace(options, header=table.options.header), first_block.header
        )
        if reader.detect_item_lists(resolved_options, first_block):
            return _profile_table(reader, options, threads, labels, for_model)
        profiler = TableProfiler(resolved_options, first_block, labels)
        if for_model:
            _check_field_count(len(profiler.features), options, table.name)
        guessed_fields = profiler.infer_initial_fields(first_block)
        blocks = chain([first_block], blocks)
        del first_block  # frees its parsed cells
        counters = count_values(
            guessed_fields,
            blocks,
            table,
            resolved_options,
            threads,
            profiler.check_block,
            profiler.add_block,
        )
        profiler.finish_pass(table.name)
    except NonBinaryLabelsError:
        if options.task or not table.options.skip_bad_rows:
            raise
        options = replace(options, task=LOGISTIC_LOSS.task)
    except DataError:
        if not reader.include_late_columns():
            raise
    else:
        if not reader.include_late_columns():
            return profiler, counters
    table.cache = CellCache()
    return _profile_table(reader, options, threads, labels, for_model)


def _check_field_count(field_count: int, options: TableOptions, name: str) -> None:
    if (count := field_count + (options.trees or 0) + len(options.cross)) > limits.MAX_FIELDS:
        raise DataError(
            f"{name} would give {count:,} fields, one for each column, part of a date, tree and "
            f"cross, but a model has at most {limits.MAX_FIELDS:,}; leave some out with "
            + format_setting("ignore")
        )


def add_crosses(
    schema: Schema, table: Table, crosses: Sequence[Sequence[str]], threads: int | None
) -> Schema:
    """Return `schema` with its crosses replaced by `crosses`, counted on its fitted `table`."""
    sources = dict.fromkeys(find_cross_fields(names, schema) for names in crosses)
    for source_fields in sources:
        if 0 < len({*source_fields} & {*schema.item_fields}) < len(source_fields):
            raise UsageError(
                f"with {format_setting('item')}, a cross joins columns of the item or of the "
                f"context, but {quote_text(schema.format_cross_name(source_fields))} has both"
            )
    id_ranges = [
        id_range for id_range in schema.id_ranges if id_range[0] < schema.first_cross_index
    ]
    schema = schema.replace_crosses(map(Cross.from_source_fields, sources), id_ranges=id_ranges)
    if not sources:
        return schema
    blocks = (
        schema.select_outcome_rows(block) if schema.label or schema.options.item else block
        for block in iter_checked_blocks(table, schema)
    )
    return add_cross_values(schema, table, blocks, resolve_thread_count(threads))
