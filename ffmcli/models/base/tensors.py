"""Named tensors of weights inside one flat array.

A model stores all its weights in one array, in the order that its kernel reads fastest, and an
optimizer stores its state in arrays of the same layout. Averaging or merging these arrays therefore
needs no knowledge of the model. A `Tensor` locates the weights of one name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ffmcli.kernels.intrinsics import get_element, hash_splitmix64, prefetch, set_element
from ffmcli.kernels.jit import kernel
from ffmcli.kernels.vector import (
    LANES,
    load_like,
    load_vector,
    splat,
    splat_quarter,
    store_vector,
    sum_lanes,
)
from ffmcli.system.resources import get_core_count
from ffmcli.system.threads import run_for_each

_RUN_LENGTH = 4  # floats in a quarter of a vector
_SCAN_FLOATS = 1 << 20


class StridedView(NamedTuple):
    """A strided view: element e of row i is `array[rows[i] * stride + offsets[e]]`."""

    array: np.ndarray
    rows: np.ndarray  # int64
    stride: int
    offsets: np.ndarray  # int64


@kernel
def copy_rows(source: StridedView, target: StridedView) -> None:
    """Copy each element of `source` to `target`, four at a time if all are in such runs."""
    width = len(source.offsets)
    has_runs = width % _RUN_LENGTH == 0
    for element in range(width):
        first = element & -_RUN_LENGTH
        has_runs &= source.offsets[element] - source.offsets[first] == element - first
        has_runs &= target.offsets[element] - target.offsets[first] == element - first
    for row in range(len(source.rows)):
        prefetch_offset = source.rows[min(row + 16, len(source.rows) - 1)] * source.stride
        for element in range(0, width, LANES):
            prefetch(source.array, prefetch_offset + get_element(source.offsets, element))
        source_start = source.rows[row] * source.stride
        target_start = target.rows[row] * target.stride
        for element in range(0, width, _RUN_LENGTH if has_runs else 1):
            source_offset = source_start + get_element(source.offsets, element)
            target_offset = target_start + get_element(target.offsets, element)
            if has_runs:
                run = load_like(source.array, source_offset, splat_quarter(0.0))
                store_vector(target.array, target_offset, run)
            else:
                set_element(target.array, target_offset, get_element(source.array, source_offset))


@kernel
def fill_uniform(target: StridedView, keys: np.ndarray, low: float, high: float) -> None:
    """Fill `target` with uniform values from `low` to `high` that depend only on `keys`."""
    step, min_value = np.float32((high - low) / 2**16), np.float32(low + (high - low) / 2**17)
    for row in range(len(target.rows)):
        target_offset, key = target.rows[row] * target.stride, hash_splitmix64(keys[row])
        bits = 0
        for element in range(len(target.offsets)):
            bits = bits >> 16 if element & 3 else hash_splitmix64(key + element)
            value = min_value + step * np.float32(bits & 0xFFFF)
            set_element(target.array, target_offset + get_element(target.offsets, element), value)


@dataclass(frozen=True)
class Tensor:
    """The layout of `row_count` rows of weights, each with the shape of `offsets`."""

    row_count: int
    stride: int
    offsets: np.ndarray  # the offsets of row 0 in the flat array
    indexed_by: Literal["feature", "field", "hash", "model"] = "feature"
    has_random_init: bool = False  # whether it needs random initial values, to break symmetry
    # Returns the initial values. If it is None, they are zero.
    initializer: Callable[[], np.ndarray] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.row_count, *self.offsets.shape)

    def get_view(self, array: np.ndarray, rows: np.ndarray) -> StridedView:
        return StridedView(array, rows.astype(np.int64), self.stride, self.offsets.ravel())

    def read_rows(self, array: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Return a contiguous copy of the tensor's `rows` in `array`, by default all rows."""
        rows = np.arange(self.row_count) if rows is None else rows
        values = np.empty((len(rows), *self.offsets.shape), np.float32)
        copy_rows(self.get_view(array, rows), _view_contiguous(values))
        return values

    def write_rows(
        self, array: np.ndarray, values: np.ndarray, rows: np.ndarray | None = None
    ) -> None:
        rows = np.arange(self.row_count) if rows is None else rows
        if values.shape != (len(rows), *self.offsets.shape):
            raise ValueError(
                f"values of shape {values.shape} do not fit a tensor of shape {self.shape}"
            )
        copy_rows(
            _view_contiguous(np.require(values, np.float32, ["C", "A", "W"])),
            self.get_view(array, rows),
        )

    def split_rows(self, rows: np.ndarray | None = None) -> list[np.ndarray]:
        """Split `rows` into blocks of about 1 MB, so that converting one stays within the cache."""
        rows = np.arange(self.row_count) if rows is None else rows
        rows_per_block = max(1, 2**18 // max(1, self.offsets.size))
        return [
            rows[start : start + rows_per_block] for start in range(0, len(rows), rows_per_block)
        ]


def _view_contiguous(values: np.ndarray) -> StridedView:
    width = values[:1].size
    return StridedView(values.reshape(-1), np.arange(len(values)), width, np.arange(width))


class WeightAllocator:
    """An allocator of ranges of the flat weight array, each aligned to a cache line."""

    def __init__(self, check_size: Callable[[int], None]) -> None:
        self.size = 0
        self._check_size = check_size  # raises if the total size is too large

    def allocate(self, float_count: int) -> int:
        start = self.size
        self.size += -(-float_count // LANES) * LANES
        self._check_size(self.size)
        return start


def allocate_aligned_zeros(size: int) -> np.ndarray:
    """Return `size` float32 zeros that are aligned to a cache line."""
    buffer = np.zeros(size + LANES, np.float32)
    start = -buffer.ctypes.data % (4 * LANES) // 4
    return buffer[start : start + size]


def is_all_finite(array: np.ndarray) -> bool:
    """Return whether a model's flat `array` has no NaN or infinity."""
    blocks = [array[start : start + _SCAN_FLOATS] for start in range(0, len(array), _SCAN_FLOATS)]
    return all(run_for_each(_is_block_finite, blocks, get_core_count()))


@kernel
def _is_block_finite(array: np.ndarray) -> bool:
    """Only NaN and infinity give a nonzero product with 0."""
    zeros = splat(0.0)
    for offset in range(0, len(array), LANES):
        zeros += load_vector(array, offset) * 0.0
    return sum_lanes(zeros) == 0
