"""Access to the arrays of a model file, without reading it whole."""

import math
from typing import Any

import numpy as np

from ffmcli.system.random_access import RandomAccessFile


class StoredArray:
    """An array in a file, whose rows are read when it is sliced."""

    def __init__(
        self, file: RandomAccessFile, offset: int, dtype: Any, shape: tuple[int, ...]
    ) -> None:
        self.dtype, self.shape = np.dtype(dtype), shape
        self._file, self._offset = file, offset
        self._row_bytes = self.dtype.itemsize * math.prod(shape[1:])
        self.end = offset + self._row_bytes * shape[0]
        if self.dtype.kind not in "iuf" or min(shape) < 0 or self.end > file.size:
            raise ValueError(
                f"an array of {self.dtype} with shape {shape} is not numeric or exceeds the file"
            )

    def __getitem__(self, rows: slice) -> np.ndarray:
        start_row, end_row, _ = rows.indices(self.shape[0])
        array = np.empty((end_row - start_row, *self.shape[1:]), self.dtype)
        content = array.reshape(-1).view(np.uint8)
        if self._file.read_into(content, self._offset + start_row * self._row_bytes) < len(content):
            raise ValueError("the file ends within an array")
        return array
