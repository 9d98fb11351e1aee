"""Functions that open the `Source` or `Table` for a caller's data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ffmcli.config.table_options import is_table
from ffmcli.data.chunk import Source
from ffmcli.data.inputs import ArrayColumns, Data
from ffmcli.data.readers.arrays import ArraySource, LabelledSource, to_field_array, to_matrix
from ffmcli.data.readers.sparse_text import TextMode, TextSource
from ffmcli.errors import DataError, UsageError

if TYPE_CHECKING:
    from ffmcli.tables.encode.schema import Schema
    from ffmcli.tables.read.table import Table


def open_source(
    data: Data,
    schema: "Schema | None",
    keep_columns: Sequence[str] = (),
    is_prediction: bool = False,
) -> Source:
    """Open `data`. With a `schema`, it is a table from which `keep_columns` are copied."""
    if schema:
        from ffmcli.tables.encode.encoder import TableSource

        table = open_data_table(data)
        if is_prediction:
            table.enlarge_chunks()
        source = TableSource(table, schema, keep_columns, is_prediction=is_prediction)
        return attach_labels(data, source)
    if keep_columns or is_table(data.rows):
        raise UsageError(
            "the model was not trained from a table, so it cannot read one or its columns"
        )
    if data.is_source:
        return data.rows
    if data.path is not None:
        return attach_labels(
            data, TextSource(data.path, TextMode(is_prediction, data.table_options.skip_bad_rows))
        )
    matrix = to_matrix(data.rows)
    fields = None if data.fields is None else to_field_array(data.fields, matrix.shape[1])
    return attach_labels(data, ArraySource(matrix, fields))


def open_data_table(data: Data) -> "Table":
    from ffmcli.tables.read.table import open_table

    if data.path is None and not is_table(data.rows):
        description = "an array" if hasattr(data.rows, "shape") else "an object"
        raise DataError(
            f"the model was trained from a table, so it needs one, not {description} of type "
            f"{type(data.rows).__name__}; pass a path, a data frame, a dict or a list of dicts"
        )
    return open_table(data.path or data.rows, data.table_options)


def attach_labels(data: Data, source: Source) -> Source:
    """Return `source` with the labels and weights that were passed beside the rows, if any."""
    is_unlabeled = data.labels is None and data.weights is None
    return source if is_unlabeled else LabelledSource(source, data.labels, data.weights)


def compute_array_columns(data: Data) -> ArrayColumns | None:
    """Return an array's width and its run-length encoded fields, or None for other data."""
    if not data.is_array:
        return None
    width = to_matrix(data.rows).shape[1]
    if data.fields is None:
        return ArrayColumns(width, None)
    fields = to_field_array(data.fields, width)
    run_starts = np.flatnonzero(np.append(True, fields[1:] != fields[:-1])[:width])
    return ArrayColumns(
        width, [fields[run_starts].tolist(), np.diff(run_starts, append=width).tolist()]
    )


def apply_array_columns(data: Data, columns: ArrayColumns | None) -> Data:
    """Return array `data` with the fields in `columns`, unless it already specifies its fields."""
    if not columns or not data.is_array or data.fields is not None:
        return data
    if (width := to_matrix(data.rows).shape[1]) != columns.width:
        raise DataError(f"the array has {width:,} columns, but training had {columns.width:,}")
    return replace(data, fields=expand_column_fields(columns))


def expand_column_fields(columns: ArrayColumns) -> Any:
    """Return the field of each column, or None if `columns` has no fields."""
    runs = columns.fields
    return runs and np.repeat(np.array(runs[0], np.uint64), runs[1])
