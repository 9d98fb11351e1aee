"""A cache of the cells parsed during schema fitting, which encoding then reuses."""

import shutil
import tempfile
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from ffmcli.errors import OutputError
from ffmcli.system.spill import SpillFile
from ffmcli.tables.read.arrow import allocate_pooled
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.cells import Cells, Values

_MAX_STORED_BYTES = 2 << 30


class _CacheEntry(NamedTuple):
    row_count: int
    columns: list[str]
    offset: int
    type_codes: str  # the dtype character of each array; a column has six arrays
    lengths: np.ndarray


class CellCache:
    """A temporary file of parsed cells. It stops growing at 2 GiB or 1/8 of the free disk space."""

    def __init__(self) -> None:
        self._blocks: dict[Hashable, _CacheEntry] = {}
        self._file, self._capacity = SpillFile("the cells"), 0
        with suppress(OSError):
            self._capacity = min(
                _MAX_STORED_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 8
            )

    def save_block(self, block: Block, columns: Iterable[str]) -> None:
        """Store `columns` of a block that was parsed from text, unless it has skipped rows."""
        if block.key is None or block.skipped or self._file.size >= self._capacity:
            return
        columns = list(dict.fromkeys(columns))
        arrays = [array for name in columns for array in _list_arrays(block.get_cells(name))]
        type_codes = "".join(dtype.char for _, dtype in arrays)
        lengths = np.array([len(array) for array, _ in arrays], np.int32)
        buffer, views = _allocate_views(type_codes, lengths)
        for view, (array, _) in zip(views, arrays, strict=True):
            view[:] = array
        with suppress(OutputError):
            offset = self._file.write_bytes(buffer)
            self._blocks[block.key] = _CacheEntry(len(block), columns, offset, type_codes, lengths)

    def restore_block(self, block: Block) -> bool:
        """Load the cells stored for the same rows into `block`. Return whether there were any."""
        if not (entry := self._blocks.get(block.key)):
            return False
        buffer, views = _allocate_views(entry.type_codes, entry.lengths)
        self._file.read_into(buffer, entry.offset)
        block.cached_length = entry.row_count
        for name in entry.columns:
            codes, text, starts, keys, numbers, counts = islice(views, 6)
            values = Values(text, starts.astype(np.int64), keys, numbers, counts.astype(np.int64))
            block.memo[name] = Cells(codes, values)
        return True


def _allocate_views(
    type_codes: str, lengths: np.ndarray
) -> tuple[np.ndarray, Iterator[np.ndarray]]:
    """Return one buffer and a view of it for each array. Pickling takes three times as long."""
    shapes = list(zip(map(np.dtype, type_codes), lengths.tolist(), strict=True))
    offsets = np.cumsum([0, *((dtype.itemsize * size + 7) & -8 for dtype, size in shapes)]).tolist()
    buffer = allocate_pooled(offsets[-1] + 8, np.uint8)
    return buffer, (
        np.frombuffer(buffer, *shape, offset)
        for shape, offset in zip(shapes, offsets, strict=False)
    )


def _list_arrays(cells: Cells) -> list[tuple[np.ndarray, np.dtype]]:
    """Return the six arrays of `cells`, each with the narrowest dtype that can store it."""
    codes, (text, starts, keys, numbers, counts) = cells
    code_type, offset_type, count_type = (
        np.min_scalar_type(len(array)) for array in (keys, text, codes)
    )
    dtypes = code_type, text.dtype, offset_type, keys.dtype, numbers.dtype, count_type
    return list(zip((codes, text, starts, keys, numbers, counts), dtypes, strict=True))
