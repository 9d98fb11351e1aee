"""Rows in the layout that models read, with feature indices and scaled, normalised values.

For models that need fields, the fields form groups of four, and a row's entries form quads: one
entry of each field of a group. A missing field gets a filler entry with the value 0, and a field
with several entries makes its group several quads long. If rows lack most fields, they may be
sorted by field instead, in a few large groups and without fillers. Other models read a row as one
group, in input order.
"""

from typing import NamedTuple, Self

import numpy as np

from ffmcli.config import limits
from ffmcli.kernels.intrinsics import get_element, to_int64
from ffmcli.kernels.jit import method
from ffmcli.kernels.vector import LANES

QUAD = 4
BLOCK_ROWS = 64  # rows per word of `Rows.present`
FILLER_SPACING = 8  # between the fillers of two groups, so that threads do not contend


class Packing(NamedTuple):
    """The row layout that a model requires."""

    by_field: bool
    field_groups: np.ndarray  # int32 [at least fields] if rows are sorted by field, otherwise empty
    field_count: int
    group_count: int
    first_filler: int
    normalize: bool
    norm_includes_unseen: bool  # whether unseen entries contribute fully to a row's norm
    constant_count: int  # the number of constant entries that may be added to a row

    @method
    def uses_quads(self) -> bool:
        return self.by_field and len(self.field_groups) == 0


class Rows(NamedTuple):
    """Packed rows. The entries of group g of row r begin at `starts[r * group_count + g]`."""

    group_count: int
    starts: np.ndarray  # int32 [rows * groups + 1]
    # int64 [blocks]: a bit for each row, which is 0 if it has every field once, in order, with
    # value 1. For rows that are sorted by field, it is 0 if the row has no field twice.
    irregular: np.ndarray
    # int64 [blocks * groups]: a bit for each row that has the group, if any row is irregular
    present: np.ndarray
    features: np.ndarray  # uint32 [entries]
    values: np.ndarray  # float32 [entries]
    fields: np.ndarray  # uint16 [entries], if rows are sorted by field
    norms: np.ndarray  # float32 [rows]: 1/Σx² before normalising, or 1
    labels: np.ndarray  # float32 [rows]
    weights: np.ndarray  # float32 [rows]

    @classmethod
    def allocate(cls, packing: Packing, row_count: int, entry_count: int) -> Self:
        entry_count = (QUAD * entry_count if packing.uses_quads() else entry_count) + LANES
        return cls(
            packing.group_count,
            np.zeros(row_count * packing.group_count + 1, np.int32),
            np.empty(row_count // BLOCK_ROWS + 1, np.int64),
            np.empty((row_count // BLOCK_ROWS + 1) * packing.group_count, np.int64),
            np.empty(entry_count, np.uint32),
            np.empty(entry_count, np.float32),
            np.empty(entry_count if len(packing.field_groups) else 0, np.uint16),
            *(np.zeros(row_count + LANES, np.float32) for _ in range(3)),
        )

    def get_capacity(self, packing: Packing) -> int:
        """Return how many entries fit, for any distribution over fields."""
        return (len(self.features) - LANES) // (QUAD if packing.uses_quads() else 1)

    @method
    def get_row_span(self, row: int) -> tuple[int, int]:
        """Return the start and end offset of a row's entries."""
        return get_element(self.starts, row * self.group_count), get_element(
            self.starts, (row + 1) * self.group_count
        )

    @method
    def get_group_span(self, row: int, group: int) -> tuple[int, int]:
        group_index = row * self.group_count + group
        return to_int64(get_element(self.starts, group_index)), to_int64(
            get_element(self.starts, group_index + 1)
        )


class _SortBuffers(NamedTuple):
    """Scratch buffers for sorting one row's entries by field."""

    fields: np.ndarray  # int32 [entries]
    features: np.ndarray  # uint32 [entries]
    values: np.ndarray  # float32 [entries]
    depths: np.ndarray  # int32 [at least fields]: entries of each field, 0 between rows
    field_bits: np.ndarray  # int64: a bit for each field that the row has, 0 between rows
    has_constant: np.ndarray  # bool [constants]


class Packer(NamedTuple):
    """A thread's buffers for packing rows, which are reused because fresh memory is slow."""

    packing: Packing
    rows: Rows
    sort_buffers: _SortBuffers

    @classmethod
    def allocate(
        cls, packing: Packing, row_count: int, entry_count: int, previous: Self | None = None
    ) -> Self:
        """Return a packer of at least this capacity, reusing `previous` if it is large enough."""
        entry_count += row_count * packing.constant_count
        is_reusable = (
            previous
            and previous.packing is packing
            and row_count + LANES <= len(previous.rows.labels)
        )
        if previous and is_reusable and entry_count <= previous.rows.get_capacity(packing):
            return previous
        row_count, entry_count, fields = (
            row_count + row_count // 4,
            entry_count + entry_count // 4,
            packing.field_count + 2 * QUAD,
        )
        max_row_length = min(entry_count, limits.MAX_ROW_ENTRIES + packing.constant_count)
        columns = [np.empty(max_row_length, dtype) for dtype in (np.int32, np.uint32, np.float32)]
        counts = np.zeros(fields, np.int32), np.zeros(fields // 64 + 1, np.int64)
        buffers = _SortBuffers._make([*columns, *counts, np.zeros(packing.constant_count, bool)])
        return cls(packing, Rows.allocate(packing, row_count, entry_count), buffers)

    def create_view(self, first_row: int, preceding_entries: int) -> Self:
        """Return another thread's packer for the rows from `first_row`, a multiple of BLOCK_ROWS.

        The earlier rows may have `preceding_entries` before they are packed.
        """
        packing, rows, buffers = self
        block, groups = first_row // BLOCK_ROWS, packing.group_count
        entry_count = preceding_entries + first_row * packing.constant_count
        rows.starts[first_row * groups] = entry_count * (QUAD if packing.uses_quads() else 1)
        view = rows._replace(
            starts=rows.starts[first_row * groups :],
            irregular=rows.irregular[block:],
            present=rows.present[block * groups :],
            norms=rows.norms[first_row:],
            labels=rows.labels[first_row:],
            weights=rows.weights[first_row:],
        )
        arrays = [*map(np.empty_like, buffers[:3]), *map(np.zeros_like, buffers[3:])]
        return self._replace(rows=view, sort_buffers=_SortBuffers._make(arrays))
