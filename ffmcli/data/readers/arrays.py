"""NumPy arrays and SciPy sparse matrices as sources of chunks. Column j has the id j."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ffmcli.config import limits
from ffmcli.data.chunk import Chunk, Entries, Job, Source
from ffmcli.data.labels import to_float_column
from ffmcli.errors import DataError

_CHUNK_ENTRIES = 1 << 17


def is_sparse(data: Any) -> bool:
    return hasattr(data, "tocsr")


def to_matrix(data: Any) -> Any:
    """Return `data` as a CSR matrix without duplicate entries, or as a 2-D numeric array."""
    if is_sparse(data):
        matrix = data.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
    else:
        matrix = np.asarray(data)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise DataError(
            f"the data must be a path, a table or a 2-D array of numbers, not {matrix.ndim}-D "
            f"{matrix.dtype}. For columns of text, pass a data frame."
        )
    return matrix


def to_field_array(fields: Any, column_count: int) -> np.ndarray:
    field_array = np.asarray(fields)
    if (
        field_array.shape != (column_count,)
        or field_array.dtype.kind not in "iuf"
        or np.any(field_array % 1)
        or np.any(field_array < 0)
    ):
        raise DataError(
            f"fields must be {column_count:,} whole numbers from 0, one for each column"
        )
    return field_array.astype(np.uint64)


class ArraySource:
    """A matrix as a Source. NaN is a missing entry. Without `fields`, rows are in libsvm form."""

    name = "the array"

    def __init__(self, matrix: Any, fields: np.ndarray | None) -> None:
        self._matrix, self._fields = matrix, fields

    def iter_jobs(self) -> Iterator[Job]:
        row_count, column_count = self._matrix.shape
        entry_count = self._matrix.nnz if is_sparse(self._matrix) else row_count * column_count
        step = max(1, _CHUNK_ENTRIES * row_count // (entry_count + row_count + 1))
        return (
            partial(self.read_chunk, first, min(first + step, row_count))
            for first in range(0, row_count, step)
        )

    def read_chunk(self, first: int, last: int) -> Chunk:
        def locate(row: int) -> str:
            return f"{self.name}, row {first + row}"

        matrix = self._matrix
        if is_sparse(matrix):
            span = slice(matrix.indptr[first], matrix.indptr[last])
            starts = matrix.indptr[first : last + 1].astype(np.int64) - span.start
            ids, values = matrix.indices[span].astype(np.int64), matrix.data[span]
        else:
            starts = np.arange(last - first + 1) * matrix.shape[1]
            ids, values = np.tile(np.arange(matrix.shape[1]), last - first), matrix[first:last]
        with np.errstate(over="ignore"):
            values = values.astype(np.float32, order="C").ravel()
        if not (np.isfinite(values).all() and values.all()):
            if np.isinf(values).any():
                row = np.searchsorted(starts, np.isinf(values).argmax(), "right") - 1
                raise DataError(
                    f"{locate(int(row))}: a value is infinite, or too large for float32"
                )
            nonzero = np.flatnonzero(np.abs(values) > 0)
            starts, ids, values = np.searchsorted(nonzero, starts), ids[nonzero], values[nonzero]
        if len(ids) > limits.MAX_ROW_ENTRIES and np.diff(starts).max() > limits.MAX_ROW_ENTRIES:
            row = int(np.diff(starts).argmax())
            raise DataError(
                f"{locate(row)}: the row has more than {limits.MAX_ROW_ENTRIES:,} entries"
            )
        fields = np.zeros(len(ids), np.uint64) if self._fields is None else self._fields.take(ids)
        entries = Entries(starts, fields, ids.view(np.uint64), values)
        return Chunk(entries, None, None, locate, has_fields=self._fields is not None)


class LabelledSource:
    """A source combined with labels and row weights that were passed separately."""

    def __init__(self, source: Source, labels: Any, weights: Any) -> None:
        self.name, self._source = source.name, source
        arguments = {"labels": labels, "weights": weights}
        self._columns = {
            name: to_float_column(values, name)
            for name, values in arguments.items()
            if values is not None
        }
        if weights is not None:
            if (self._columns["weights"] < 0).any():
                raise DataError("row weights must not be negative")
            self._columns["weights"] = self._columns["weights"].astype(np.float32)

    def iter_jobs(self) -> Iterator[Job]:
        columns, row_count = self._columns, 0
        for job in self._source.iter_jobs():
            chunk = job()
            slices: dict[str, Any] = {
                name: column[row_count : row_count + len(chunk)] for name, column in columns.items()
            }
            row_count += len(chunk)
            if all(len(values) == len(chunk) for values in slices.values()):
                yield partial(replace, chunk, **slices)
        for name, column in columns.items():
            if len(column) != row_count:
                raise DataError(f"there are {len(column):,} {name} for {row_count:,} rows")
