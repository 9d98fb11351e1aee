"""Conversion of a table to libffm text, using a schema that is stored in a file."""

import operator
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ffmcli.config.messages import FfmWarning, format_setting, log_info, quote_text
from ffmcli.conversion.request import ConvertRequest
from ffmcli.conversion.schema_file import SchemaChangedError, SchemaFile
from ffmcli.conversion.writer import format_rows
from ffmcli.data.chunk import Job
from ffmcli.data.labels import LabelStats, get_chunk_targets
from ffmcli.data.skipped_rows import SkippedRowCounts
from ffmcli.errors import DataError
from ffmcli.losses.registry import get_loss
from ffmcli.scoring.drift import compute_schema_baseline, count_marker_ids, report_drift
from ffmcli.system.outputs import is_closed_pipe, is_stream, open_text_output
from ffmcli.system.resources import resolve_thread_count
from ffmcli.system.threads import map_ordered
from ffmcli.tables.encode.encoder import TableSource
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.encode.schema_json import load_schema
from ffmcli.tables.fit import fitting
from ffmcli.tables.fit.extending import extend_schema
from ffmcli.tables.fit.user_options import check_against_schema
from ffmcli.tables.read.table import Table, open_table

_MIN_FULL_FIT_ROWS = 10_000  # a fit on fewer rows may have been a trial on a table's head


class _Totals(NamedTuple):
    """Statistics of converted rows. Each field is summed over the chunks."""

    row_count: int = 0
    labeled_count: int = 0
    weighted_count: int = 0
    drift_counts: Any = 0  # per field, from `scoring.drift`
    labels: LabelStats = LabelStats()
    skipped: SkippedRowCounts = SkippedRowCounts()


_FormattedChunk = tuple[memoryview, _Totals]


def run_conversion(request: ConvertRequest) -> None:
    """Fit, extend or load the schema, and write the table as libffm text."""
    table, path = open_table(request.data, request.options), request.schema_path
    if request.needs_fit:
        schema_file = SchemaFile(path, is_new=not request.refit)
        schema = fitting.fit_schema(table, request.options, request.threads)
        schema_file.check_unchanged()
        log_info("\n  ".join([f"Fitted the schema {path}:", *schema.format_summary()]))
        fitting.warn_of_leaks(schema)
        _write_and_save(request, table, schema, schema_file)
        return
    log_info(f"Using the schema {path}.")
    while request.extend:
        with suppress(SchemaChangedError):  # retry, so new ids follow the other process's
            _extend_and_write(request, table, SchemaFile(path, is_new=False))
            return
    schema = load_schema(path)
    check_against_schema(schema, request.options)
    with open_text_output(request.out) as file:
        _write_rows(request, table, schema, file)


def _extend_and_write(request: ConvertRequest, table: Table, schema_file: SchemaFile) -> None:
    previous = load_schema(schema_file.path)
    check_against_schema(previous, request.options)
    schema = extend_schema(previous, table, request.threads)
    if request.out == "-" or is_stream(request.out):
        # Output to a pipe cannot be undone, so validate the rows before saving the new ids.
        _write_rows(request, table, schema, None)
        with schema_file.replace_on_success(schema):
            pass
        with open_text_output(request.out) as file:
            _write_rows(request, table, schema, file)
    else:
        _write_and_save(request, table, schema, schema_file)
    added_count = sum(schema.slot_counts) - sum(previous.slot_counts)
    log_info(f"Extended the schema {schema_file.path} by {added_count:,} ids.")


def _write_and_save(
    request: ConvertRequest, table: Table, schema: Schema, schema_file: SchemaFile
) -> None:
    """Write the rows and the schema in full before either replaces its destination."""
    try:
        with ExitStack() as schema_commit, open_text_output(request.out) as file:
            _write_rows(request, table, schema, file)
            schema_commit.enter_context(schema_file.replace_on_success(schema))
    except OSError as error:
        if is_closed_pipe(error):  # the reader stopped early, as `head` does
            with schema_file.replace_on_success(schema):
                pass
        raise


def _write_rows(
    request: ConvertRequest, table: Table, schema: Schema, file: BinaryIO | None
) -> None:
    """Write the encoded rows to `file`, or only validate them if `file` is None."""
    chunks = _format_chunks(TableSource(table, schema, is_training=request.needs_fit), request)
    totals = _Totals()
    if not (request.needs_fit or request.schema) and schema.row_count < _MIN_FULL_FIT_ROWS:
        chunks = _buffer_up_to(10 * schema.row_count, chunks, request, schema)
    for text, chunk_totals in chunks:
        if file:
            file.write(text)
            file.flush()
        totals = _Totals(*map(operator.add, totals, chunk_totals))
    with warnings.catch_warnings(action=None if file else "ignore", category=FfmWarning):
        totals.skipped.report_skipped()
    if not totals.skipped.valid_count:
        raise DataError(f"{table.name} has no rows")
    totals.labels.validate(table.name, get_loss(str(schema.task)))
    if file:
        _report_totals(request, table.name, schema, totals)


def _report_totals(
    request: ConvertRequest, table_name: str, schema: Schema, totals: _Totals
) -> None:
    log_info(f"Converted {totals.row_count:,} rows with {len(schema.field_names)} fields.")
    if not request.needs_fit:
        report_drift(
            table_name,
            totals.row_count,
            totals.drift_counts,
            compute_schema_baseline(schema),
            "the schema",
        )
    if not totals.labeled_count:
        log_info(
            f"The table has no labels in {quote_text(str(schema.label))}, so the rows have none. "
            "libffm and xLearn misread such rows: for them, give "
            f"{format_setting('fill_label', 0)}."
        )
    elif totals.weighted_count:
        log_info(
            "The rows have weights, which libffm and xLearn misread: for them, fit without them."
        )


def _format_chunks(source: TableSource, request: ConvertRequest) -> Iterator[_FormattedChunk]:
    def format_chunk(job: Job) -> _FormattedChunk:
        chunk, stats = job(), LabelStats()
        if chunk.labels is not None:
            labels = get_chunk_targets(chunk, get_loss(str(source.schema.task)))
            stats = LabelStats.from_labels(chunk.labels, labels, None)
            chunk = replace(chunk, labels=labels)
        elif request.fill_label is not None:
            chunk = replace(chunk, labels=np.full(len(chunk), float(request.fill_label)))
        _, fields, ids, _ = chunk.entries
        drift_counts = 0 if request.needs_fit else count_marker_ids(source.schema, fields, ids)
        return format_rows(chunk), _Totals(
            row_count=len(chunk),
            labeled_count=0 if chunk.labels is None else len(chunk),
            weighted_count=0 if chunk.weights is None else len(chunk),
            drift_counts=drift_counts,
            labels=stats,
            skipped=SkippedRowCounts.from_chunk(chunk),
        )

    return map_ordered(format_chunk, source.iter_jobs(), resolve_thread_count(request.threads))


def _buffer_up_to(
    max_rows: int, chunks: Iterator[_FormattedChunk], request: ConvertRequest, schema: Schema
) -> Iterator[_FormattedChunk]:
    """Buffer `chunks` and raise beyond `max_rows`, so that a pipe gets no partial output."""
    buffered, row_count, path = [], 0, request.schema_path
    for text, totals in chunks:
        buffered.append((text, totals))
        if (row_count := row_count + totals.row_count) > max_rows:
            raise DataError(
                f"{request.data} has over ten times the {schema.row_count:,} rows that {path} was "
                f"fitted on, so that fit looks like a trial. Fit again with "
                f"{format_setting('refit', True)}, or keep it with {format_setting('schema', path)}"
            )
    return iter(buffered)
