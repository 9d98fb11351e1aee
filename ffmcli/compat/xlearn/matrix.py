"""xLearn's in-memory data matrix, and its conversion to text."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ffmcli.conversion.writer import format_rows
from ffmcli.data.chunk import Job
from ffmcli.data.inputs import Data
from ffmcli.data.readers.arrays import is_sparse, to_matrix
from ffmcli.errors import DataError
from ffmcli.system.file_types import SPARSE_ROWS
from ffmcli.system.outputs import check_files, open_text_output
from ffmcli.tables.sources import compute_array_columns, open_source


class DMatrix:
    """A copy of an array, a numeric data frame or a sparse matrix. NaN is a missing value.

    Column i is feature i, in the field `field_map[i]`.
    """

    name, path = "the DMatrix", None

    def __init__(self, data: Any, label: Any = None, field_map: Any = None) -> None:
        try:
            copy = data.copy() if is_sparse(data) else np.array(data, np.float32)
        except (TypeError, ValueError) as error:
            raise DataError(
                f"a DMatrix holds only numbers ({error}). ffmcli.train takes columns of text."
            ) from None
        matrix = to_matrix(copy)
        self.shape = matrix.shape
        fields = None if field_map is None else np.ravel(field_map)
        data = Data(matrix, label, fields=fields)
        self._source, self.columns = open_source(data, None), compute_array_columns(data)

    def iter_jobs(self) -> Iterator[Job]:
        return self._source.iter_jobs()


def write_data_to_xlearn_format(X: Any, y: Any, filepath: Any, fields: Any = None) -> None:
    """Write libffm rows, or libsvm rows if there are no `fields`. Without `y`, the labels are 0."""
    matrix = DMatrix(X, np.zeros(np.shape(X)[0]) if y is None else y, fields)
    check_files([], [(os.fspath(filepath), SPARSE_ROWS)])
    with open_text_output(os.fspath(filepath)) as file:
        for job in matrix.iter_jobs():
            text = bytes(format_rows(job()))
            file.write(text.replace(b" 0:", b" ") if fields is None else text)
