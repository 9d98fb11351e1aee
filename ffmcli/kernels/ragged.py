"""Ragged arrays as a single kernel argument, and binary search in sorted arrays."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ffmcli.kernels.intrinsics import INT64
from ffmcli.kernels.jit import inline


class Ragged(NamedTuple):
    """Concatenated arrays. Array i is `items[starts[i] : starts[i + 1]]`."""

    items: np.ndarray
    starts: np.ndarray  # int64 [arrays + 1]

    @classmethod
    def from_arrays(cls, arrays: Iterable[Any], dtype: type) -> Self:
        flattened: list[np.ndarray] = [
            np.empty(0, dtype),
            *(np.asarray(array, dtype).ravel() for array in arrays),
        ]
        return cls(np.concatenate(flattened), np.cumsum([len(array) for array in flattened]))


@intrinsic
def get_subarray(_: Any, ragged: Any, index: Any) -> Any:
    """Return a view of array `index` of `ragged`. A compiled function could not return a view."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        items, starts = (
            context.make_array(array_type)(
                context, builder, builder.extract_value(arguments[0], position)
            )
            for position, array_type in enumerate(ragged)
        )
        bound_indices = arguments[1], builder.add(arguments[1], INT64(1))
        start, end = (
            builder.load(builder.gep(starts.data, [bound_index])) for bound_index in bound_indices
        )
        items.data, items.nitems = builder.gep(items.data, [start]), builder.sub(end, start)
        items.shape = cgutils.pack_array(builder, [items.nitems])
        return items._getvalue()

    return ragged[0](ragged, types.int64), emit


@inline
def count_at_most(sorted_values: np.ndarray, limit: Any) -> int:
    """Return the number of `sorted_values` that are at most `limit`."""
    low, size = 0, len(sorted_values)
    while size > 1:
        half = size >> 1
        low, size = low + half * (sorted_values[low + half] <= limit), size - half
    return low + (size > 0 and sorted_values[low] <= limit)


@inline
def find_sorted_index(sorted_values: np.ndarray, search_key: Any) -> int:
    """Return the index of `search_key` in `sorted_values`, or -1."""
    index = count_at_most(sorted_values, search_key) - 1
    return index if index >= 0 and sorted_values[index] == search_key else -1


def find_indices(values: np.ndarray, search_keys: np.ndarray) -> np.ndarray:
    """Return the index of each search key in the unsorted, non-empty `values`, or -1."""
    order = np.argsort(values, kind="stable")
    indices = order[np.searchsorted(values, search_keys, sorter=order) % len(values)]
    return np.where(values[indices] == search_keys, indices, -1)
