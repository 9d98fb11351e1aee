"""Opens the row sources of a request, and fits or extends the schema that encodes them."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ffmcli.backends.cpu.local import Sources
from ffmcli.config import limits
from ffmcli.config.messages import format_setting, log_info, suppress_messages, warn
from ffmcli.data.chunk import ChainedSource, Source
from ffmcli.data.inputs import Data
from ffmcli.data.labels import LabelStats, to_float_column, to_targets
from ffmcli.data.readers.arrays import is_sparse, to_matrix
from ffmcli.errors import UsageError
from ffmcli.losses.registry import get_training_loss
from ffmcli.models.registry import get_model_definition
from ffmcli.system.resources import resolve_thread_count
from ffmcli.system.threads import map_ordered
from ffmcli.tables.sources import (
    apply_array_columns,
    attach_labels,
    compute_array_columns,
    open_data_table,
    open_source,
)
from ffmcli.temporal.decay import HourCounts, HourFilter, convert_to_hours
from ffmcli.temporal.repeats import find_repeated_hours
from ffmcli.training.request import TrainRequest

if TYPE_CHECKING:
    from ffmcli.tables.encode.schema import Schema
    from ffmcli.tables.read.table import Table


class Encoding(NamedTuple):
    """How a request's tables become rows."""

    schema: "Schema | None" = None
    repeated_hours: np.ndarray = np.empty(0)  # whose rows the initial model was trained on
    warning: str = ""  # about the rows of `repeated_hours`

    def skip_repeated_hours(self, source: Source) -> Source:
        return HourFilter(source, self.repeated_hours) if len(self.repeated_hours) else source


class TableCache:
    """Opens each table of a request once, so that even a pipe can be read again."""

    def __init__(self, request: TrainRequest) -> None:
        self._task = None if request.is_ranking else request.settings.task
        self._tables: dict[str, Table] = {}

    def open_table(self, role: str, data: Data) -> "Table":
        if role not in self._tables:
            options = replace(data.table_options, task=self._task)
            self._tables[role] = open_data_table(replace(data, table_options=options))
            self._tables[role].allow_rereading()
        return self._tables[role]


def open_sources(
    request: TrainRequest, tables: TableCache, base_schema: "Schema | None"
) -> Sources:
    initial_model, encoding = request.initial_model, Encoding()
    train = apply_array_columns(
        request.train, initial_model.record.columns if initial_model else None
    )
    if train.is_array and not is_sparse(train.rows) and train.fields is None:
        width = to_matrix(train.rows).shape[1]
        if width <= limits.MAX_FIELDS or get_model_definition(request.settings.model).needs_fields:
            train = replace(train, fields=np.arange(width))
    if request.is_table:
        from ffmcli.tables.encode.encoder import TableSource

        encoding = choose_encoding(request, tables, base_schema)
        report_encoding(request, encoding)
        assert encoding.schema
        table = tables.open_table("train", request.train)
        source = attach_labels(
            train, TableSource(table, encoding.schema, is_training=not initial_model)
        )
    else:
        source = open_source(train, None)
    columns, schema = compute_array_columns(train), encoding.schema

    def open_input(role: str, data: Data | None, schema: "Schema | None") -> Source | None:
        if data and schema:
            return attach_labels(data, TableSource(tables.open_table(role, data), schema))
        return open_source(apply_array_columns(data, columns), None) if data else None

    valid, initial_valid = open_input("valid", request.valid, schema), None
    if schema and initial_model:
        initial_valid = open_input("valid", request.valid, initial_model.schema)
    if extra_source := open_input("extra_train", request.extra_train, schema):
        source = ChainedSource(source, extra_source)
    return Sources(encoding.skip_repeated_hours(source), valid, schema, columns, initial_valid)


def choose_encoding(
    request: TrainRequest, tables: TableCache, base_schema: "Schema | None"
) -> Encoding:
    """Fit a schema to the training table, or extend that of the initial model.

    `base_schema` is that of a request that differed only in its crosses.
    """
    from ffmcli.tables.fit import extending, fitting, user_options

    threads = request.settings.threads
    roles = {"train": request.train, "extra_train": request.extra_train}
    inputs = [(data, tables.open_table(role, data)) for role, data in roles.items() if data]
    unfitted, hours, warning = [table for _, table in inputs], np.empty(0), ""
    if base_schema:
        crosses = request.train.table_options.cross
        schema = fitting.add_crosses(base_schema, unfitted.pop(0), crosses, threads)
    elif not request.initial_model:
        schema = _fit_schema(request, unfitted.pop(0))
    elif request.initial_model.schema:
        schema = request.initial_model.schema
        user_options.check_against_schema(schema, unfitted[0].options)
        hours, warning = _find_repeats(request, schema, inputs)
    else:
        raise UsageError("the initial model was not trained from a table, so it takes none")
    is_skipped = (lambda times: np.isin(convert_to_hours(times), hours)) if len(hours) else None
    for table in unfitted:
        schema = extending.extend_schema(schema, table, threads, is_skipped)
    return Encoding(schema, hours, warning)


def _fit_schema(request: TrainRequest, table: "Table") -> "Schema":
    from ffmcli.tables.fit import fitting, holdout_mask

    settings, labels = request.settings, request.train.labels
    if (table.options.label is None) == (labels is None) and not request.is_ranking:
        raise UsageError(
            "for a table, give either the name of its label column or the labels; or if every row "
            f"is a positive, give {format_setting('item')}"
        )
    if labels is not None:
        for name in "positive", "impressions", "skip_bad_rows":
            if getattr(table.options, name):
                raise UsageError(
                    f"{format_setting(name)} needs the label column: give {format_setting('label')}"
                )
        raw_labels, loss = to_float_column(labels, "labels"), get_training_loss(settings)
        labels = to_targets(raw_labels, loss, lambda row: f"{table.name}, row {row + 1}")
        if len(labels):
            LabelStats.from_labels(raw_labels, labels, None).check_trainable(table.name, loss)
    hold_out = (
        holdout_mask.HoldOutRule(request.hold_out, settings.seed)
        if request.needs_hold_out
        else None
    )
    requested = request.train.table_options  # `table` may have been opened for another request
    options = replace(table.options, cross=requested.cross, trees=requested.trees)
    return fitting.fit_schema(table, options, settings.threads, labels, hold_out, True)


def _find_repeats(
    request: TrainRequest, schema: "Schema", inputs: list[tuple[Data, "Table"]]
) -> tuple[np.ndarray, str]:
    """Return the hours to skip in an update, and the warning about them, if any."""
    from ffmcli.tables.encode.encoder import TableSource, read_times

    assert request.initial_model
    if not (batches := request.initial_model.record.batches):
        return np.empty(0), ""
    thread_count = resolve_thread_count(request.settings.threads)
    end_hour = max(batch.last_hour for batch in batches)
    block_times = (times for _, table in inputs for times in read_times(table, schema))
    sources = (attach_labels(data, TableSource(table, schema)) for data, table in inputs)
    with suppress_messages():  # training reads these rows again, and reports on them then
        if not any((convert_to_hours(times) <= end_hour).any() for times in block_times):
            return np.empty(0), ""  # the usual case, which needs no encoding pass
        jobs = ChainedSource(*sources).iter_jobs()
        counts = HourCounts.merge_counts(
            map_ordered(lambda job: HourCounts.from_chunk(job()), jobs, thread_count)
        )
    repeated, name = find_repeated_hours(batches, counts), inputs[0][1].name
    repeated_count, row_count = repeated.row_counts.sum(), counts.row_counts.sum()
    if not repeated_count:
        return np.empty(0), ""
    if repeated_count < row_count:
        return repeated.hours, (
            f"{name}: leaving out {repeated_count:,} of the {row_count:,} rows, which the model "
            "has already seen with the same labels."
        )
    return np.empty(0), (
        f"{name}: the model has already seen these {row_count:,} rows with the same labels. "
        "Training on them again may overfit."
    )


def report_encoding(request: TrainRequest, encoding: Encoding) -> None:
    if encoding.warning:
        warn(encoding.warning)
    if encoding.schema and not request.initial_model:
        from ffmcli.tables.fit import fitting

        log_info("\n  ".join(["Columns:", *encoding.schema.format_summary()]))
        fitting.warn_of_leaks(encoding.schema)
