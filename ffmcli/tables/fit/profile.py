"""Profiling during the counting pass: row samples and validation of labels and weights."""

from itertools import islice

import numpy as np

from ffmcli.config.table_options import DEFAULT_MULTI_SEP, NONE, ROLES, TableOptions
from ffmcli.data.labels import to_targets
from ffmcli.data.skipped_rows import SkippedRowCounts
from ffmcli.losses.registry import get_loss
from ffmcli.tables.encode.target import Target, check_keys, read_weights
from ffmcli.tables.fields.base import Field
from ffmcli.tables.fields.parsing.dates import TimeColumn
from ffmcli.tables.fields.spellings import find_spellings
from ffmcli.tables.fit.infer import infer_fields
from ffmcli.tables.fit.leaks import is_label_leak
from ffmcli.tables.fit.roles import assign_roles
from ffmcli.tables.fit.sample import LabeledSample, RowSample
from ffmcli.tables.fit.target_fitter import TargetFitter
from ffmcli.tables.fit.time_column import (
    find_time,
    is_time_duplicate,
    is_time_name,
    read_time_column,
)
from ffmcli.tables.read.block import Block

SAMPLE_ROWS, _SAMPLE_CELLS = 40_000, 1_000_000
_TREE_SAMPLE_ROWS, _TREE_SAMPLE_CELLS = 500_000, 20_000_000
_CELL_BYTES = 32  # longer cells, such as vectors, count as several


class TableProfiler:
    """A collector of row samples and label statistics, from which it infers the fields."""

    def __init__(
        self, options: TableOptions, first_block: Block, labels: np.ndarray | None
    ) -> None:
        self.options, self.header = options, first_block.header
        self.target: Target | None = None  # set by `finish_pass`
        self._separator = options.multi_sep or DEFAULT_MULTI_SEP
        self._labels, self._skipped = labels, SkippedRowCounts()
        self._roles = {name: role for role in ROLES for name in getattr(options, role)}
        self._roles |= dict.fromkeys(filter(None, (*options.item[:1], options.user)), "categorical")
        self._repeated_times: list[str] = []
        names = [name for name in first_block.header.names if name not in options.target_columns]
        self.features = [name for name in names if self._roles.get(name) != "ignore"]
        # The time column is needed even if it is not a feature.
        self._ignored_times = [
            name
            for name in set(names) - set(self.features)
            if name == options.time_column or (not options.time_column and is_time_name(name))
        ]
        used = {*self.features, *self._ignored_times, *options.target_columns}
        self._columns = [name for name in first_block.header.names if name in used]
        self._column_types = {name: first_block.get_column(name).type for name in self._columns}
        has_durations = any(
            "duration" in str(data_type) for data_type in self._column_types.values()
        )
        self.duration_unit = "seconds" if has_durations else ""
        self._target_fitter = (
            TargetFitter(options.label, options, first_block) if options.label else None
        )
        self._guessed_fields: list[Field] = []
        first_rows = first_block.transform_rows(
            lambda rows: rows._replace(batch=rows.batch.slice(0, 100))
        )
        byte_count = sum(first_rows.get_text(name).nbytes for name in self._columns)
        self._row_bytes = byte_count // len(first_rows)
        self.sample = self._create_sample(SAMPLE_ROWS, _SAMPLE_CELLS)
        self.tree_sample = (
            self._create_sample(_TREE_SAMPLE_ROWS, _TREE_SAMPLE_CELLS) if options.trees else None
        )

    def _create_sample(self, max_rows: int, max_cells: int) -> RowSample:
        size = min(max_rows, max(max_cells // max(len(self._columns), 1), 4000))
        rows_within_budget = (_CELL_BYTES * max_cells) >> max(self._row_bytes.bit_length() - 2, 0)
        return RowSample(self._columns, min(size, max(rows_within_budget, 1000)), self._separator)

    def infer_initial_fields(self, first_block: Block) -> list[Field]:
        """Return the fields inferred from `first_block` alone."""

        def infer_from_block(block: Block) -> list[Field]:
            sample = LabeledSample(
                block, None, len(block), self._separator, column_types=self._column_types
            )
            return self.infer_all_fields(sample)[0]

        _, self._guessed_fields = first_block.apply_to_valid_rows(infer_from_block)
        return self._guessed_fields

    def check_block(self, block: Block) -> None:
        """Reject the rows that encoding would reject."""
        if self._target_fitter:
            self._target_fitter.check_block(block)
        for key in self.options.item[:1]:
            check_keys(block, key, "item")
        read_weights(block, self.options.weight)
        for field in self._guessed_fields:
            field.check_block(block)

    def add_block(self, block: Block) -> None:
        self._skipped += SkippedRowCounts.from_chunk(block)
        if len(block):
            for collector in (self._target_fitter, self.sample, self.tree_sample):
                if collector:
                    collector.add_block(block)
            read_weights(block, self.options.weight)

    def finish_pass(self, source: str) -> None:
        # Otherwise the encoding pass reports the skipped rows.
        if self._skipped.malformed_count > self._skipped.valid_count:
            self._skipped.report_skipped()
        self.target = self._target_fitter.build_target(source) if self._target_fitter else None

    def build_labeled_sample(self, sample: RowSample) -> LabeledSample:
        """Return the rows of `sample` with its labels and weights."""
        block, rows = sample.build_block(self.header.source)
        labels = None if self._labels is None else self._labels[rows]
        if target := self.target:
            labels = to_targets(target.read_labels(block), get_loss(target.task), block.locate)
        weights = read_weights(block, self.options.weight, self.options.impressions)
        return LabeledSample(
            block, labels, sample.rows_seen, self._separator, weights, None, self._column_types
        )

    def find_time(self, block: Block) -> TimeColumn | None:
        options = self.options
        if options.time_column == NONE and NONE not in self.header:
            return None
        if options.time_column:
            return read_time_column(options.time_column, block)
        context_columns = [
            name for name in self.features if name not in (*options.item, options.user)
        ]
        return find_time(
            [*context_columns, *sorted(self._ignored_times)], block, self.header.partition_columns
        )

    def assign_roles(self, sample: LabeledSample, time: TimeColumn | None) -> None:
        """Find the user, the item attributes and duplicates of `time` from the whole sample."""
        keys = (
            name
            for name in self.header.partition_columns
            if name in self.features and name not in self._roles
        )
        self._repeated_times = [
            name for name in keys if time and is_time_duplicate(name, time, sample.block)
        ]
        self.features = [name for name in self.features if name not in self._repeated_times]
        if self.options.item:
            reserved = *self.options.item, time and time.column
            context = [name for name in self.features if name not in reserved]
            self.options = assign_roles(self.options, context, self._roles, sample)
            self._roles[str(self.options.user)] = "categorical"

    def infer_all_fields(
        self, sample: LabeledSample
    ) -> tuple[list[Field], dict[str, str], list[str]]:
        """Return the fields, the remarks by column, and the columns that leak the label."""
        options, block = self.options, sample.block
        remarks = {name: "ignored" for name in options.ignore if name in self.header}
        remarks |= dict.fromkeys(self._repeated_times, "it repeats the rows' time")
        all_fields, leaking_columns = [], []
        for column in self.features:
            role = self._roles.get(column)
            fields, remark = infer_fields(column, role, sample, bool(options.hash_bits))
            fields = [field for field in fields if field.name not in options.ignore]
            for field in fields:
                complete_field(field, options, sample)
            if fields and is_label_leak(block.get_cells(column), sample):
                leaking_columns.append(column)
            all_fields += fields
            remarks |= {column: remark} if remark else {}
            block.memo.clear()
        return all_fields, remarks, leaking_columns


def complete_field(field: Field, options: TableOptions, sample: LabeledSample) -> None:
    """Set the attributes of `field` that derive from `options` and from `sample`."""
    column_spec, block = field.column_spec, sample.block
    cells = (
        column_spec.get_items(block).cells if field.is_list else block.get_cells(column_spec.column)
    )
    values = cells.values
    field.missing_fraction = float(values.counts[values.is_missing].sum() / max(len(block), 1))
    field.is_transient = field.is_categorical and sample.is_transient(cells)
    if field.is_counted:
        min_count = 1 if column_spec.date_component == "day" else options.min_count
        field.ignores_case = not (options.hash_bits or column_spec.date_component)
        field.is_hashed = bool(options.hash_bits) and (min_count or 1) == 1
        field.min_count = 1 if field.is_hashed else min_count or field.min_count
    elif len(field.vocabulary) and not options.hash_bits:
        spellings = find_spellings(column_spec, block)
        # The example records a number format that an ONNX graph cannot parse.
        example = dict(islice(spellings.items(), 1))
        field.spellings = example | field.replace_vocabulary(field.vocabulary, spellings).spellings
