"""Deterministic, multithreaded assignment of a code to each (field, id) pair.

Codes are assigned in row order. Any thread looks up the pairs that already have a code, and lists
the other entries as unresolved. One thread then takes the chunks in order and resolves those few
entries. Finally any thread counts the codes.
"""

import threading
from typing import NamedTuple

import numpy as np

from ffmcli.data.chunk import Entries
from ffmcli.data.features import check_count_limits
from ffmcli.data.id_counts import HIGH, LOW, NO_VALUES, SUM, IdCounts
from ffmcli.data.record_format import CodedRows
from ffmcli.kernels.hash_table import KeyIndexer, KeyTable
from ffmcli.kernels.intrinsics import get_element, prefetch, set_element, to_int64
from ffmcli.kernels.jit import kernel
from ffmcli.system.threads import map_blocks

_DIRECT_TAG_LIMIT = 1 << 22  # a field below this is used directly as its tag in the code table
_COUNT = 3  # the column after those of `IdCounts.values`
_LOOKAHEAD = 32  # entries
_UNIT_VALUES = np.empty(0, np.float32)


class UnresolvedEntries(NamedTuple):
    """The entries of a chunk whose pairs had no code when they were looked up."""

    indices: np.ndarray
    fields: np.ndarray
    ids: np.ndarray


@kernel
def _look_up_codes(
    entries: Entries, table: KeyTable, out: CodedRows, unresolved: np.ndarray
) -> tuple[int, bool]:
    """Return the number of indices written to `unresolved`, and whether any value is not 1."""
    count, has_values, field_bits, size = 0, False, 0, len(entries.ids)
    home_slots = out.codes  # halved to fit in 32 bits; each is later replaced by the code
    for entry in range(size):  # a separate loop, which LLVM vectorizes
        field = to_int64(get_element(entries.fields, entry))
        set_element(
            home_slots, entry, table.get_home_slot(get_element(entries.ids, entry), field) >> 1
        )
        has_values |= get_element(entries.values, entry) != 1
        field_bits |= field
    has_large_fields = not 0 <= field_bits < _DIRECT_TAG_LIMIT
    for entry in range(size):
        if entry + _LOOKAHEAD < size:
            prefetch(table.slots, 2 * get_element(home_slots, entry + _LOOKAHEAD))
        field, slot = (
            to_int64(get_element(entries.fields, entry)),
            2 * to_int64(get_element(home_slots, entry)),
        )
        code = table.probe_from_slot(get_element(entries.ids, entry), field, slot)[1]
        set_element(out.codes, entry, code)
        if code < 0 or (has_large_fields and not 0 <= field < _DIRECT_TAG_LIMIT):
            set_element(unresolved, count, entry)
            count += 1
    for row in range(len(entries.starts) - 1):
        is_ordered = True
        for entry in range(entries.starts[row] + 1, entries.starts[row + 1]):
            is_ordered &= get_element(entries.fields, entry - 1) < get_element(
                entries.fields, entry
            )
        out.is_ordered[row] = is_ordered
    return count, has_values


@kernel
def _count_codes(rows: CodedRows, counts: np.ndarray, value_stats: np.ndarray) -> None:
    """Add the entries of `rows` to `value_stats`, or to `counts` if all their values are 1."""
    for entry in range(0 if len(rows.values) else len(rows.codes)):
        code = get_element(rows.codes, entry)
        set_element(counts, code, get_element(counts, code) + 1)
    for entry in range(len(rows.values)):
        code, value = get_element(rows.codes, entry), get_element(rows.values, entry)
        if value < value_stats[code, LOW] or not value_stats[code, _COUNT]:
            value_stats[code, LOW] = value
        if value > value_stats[code, HIGH] or not value_stats[code, _COUNT]:
            value_stats[code, HIGH] = value
        value_stats[code, SUM] += value
        value_stats[code, _COUNT] += 1


class RecordEncoder:
    def __init__(self) -> None:
        self._fields, self._pairs = KeyIndexer(), KeyIndexer()
        # The arguments of `_count_codes` for each thread. New ones are used after 2³¹ entries, so
        # that the uint32 counts do not overflow.
        self._counters: dict[tuple[int, int], list[np.ndarray]] = {}

    @property
    def code_bits(self) -> int:
        """The bit width that holds every code assigned so far."""
        return len(self._pairs).bit_length()

    def encode_entries(self, entries: Entries) -> tuple[CodedRows, UnresolvedEntries]:
        """Look up the codes of `entries`. Any thread may call this."""
        starts, fields, ids, values = entries
        codes, indices = np.empty(len(ids), np.uint32), np.empty(len(ids), np.int64)
        rows = CodedRows(starts, codes, values, np.empty(len(starts) - 1, bool))
        count, has_values = _look_up_codes(entries, self._pairs.table, rows, indices)
        indices = indices[:count].copy()
        unresolved = UnresolvedEntries(indices, fields[indices], ids[indices])
        return rows if has_values else rows._replace(values=_UNIT_VALUES), unresolved

    def resolve_codes(self, rows: CodedRows, unresolved: UnresolvedEntries) -> None:
        """Assign codes to the `unresolved` entries. Call this on one thread, in chunk order."""
        indices, fields, ids = unresolved
        field_indices = self._fields.assign_indices(fields)
        check_count_limits(len(self._fields), len(self._pairs))
        if self._fields.keys.max(initial=0) >= _DIRECT_TAG_LIMIT:
            fields = np.where(fields < _DIRECT_TAG_LIMIT, fields, _DIRECT_TAG_LIMIT + field_indices)
        rows.codes[indices] = self._pairs.assign_indices(ids, fields.astype(np.uint32))

    def count_codes(self, rows: CodedRows, first_entry: int) -> None:
        """Count the resolved `rows`, which follow `first_entry` entries, on any thread."""
        counters = self._counters.setdefault(
            (threading.get_ident(), first_entry >> 31), [np.zeros(0, np.uint32), np.zeros((0, 4))]
        )
        has_values, code_count = len(rows.values) > 0, len(self._pairs)
        if len(previous := counters[has_values]) < code_count:
            counters[has_values] = np.zeros((2 * code_count, *previous.shape[1:]), previous.dtype)
            counters[has_values][: len(previous)] = previous
        _count_codes(rows, *counters)

    def merge_id_counts(self, has_fields: bool) -> IdCounts:
        """Merge the counts of all threads into arrays that are indexed by code."""
        size, has_values = len(self._pairs), any(len(stats) for _, stats in self._counters.values())
        fields, counts = np.empty(size, np.uint64), np.zeros(size, np.int64)
        values = np.empty((size, 3)) if has_values else NO_VALUES

        def merge_block(codes: slice) -> None:
            fields[codes] = tags = self._pairs.tags[codes]
            is_large = tags >= _DIRECT_TAG_LIMIT
            fields[codes][is_large] = self._fields.keys[tags[is_large] - _DIRECT_TAG_LIMIT]
            for unit_counts, _ in self._counters.values():
                counts[codes][: len(unit_counts[codes])] += unit_counts[codes]
            if has_values:
                thread_stats = [stats[codes] for _, stats in self._counters.values()]
                _merge_value_stats(thread_stats, counts[codes], values[codes])

        map_blocks(merge_block, size)
        return IdCounts(fields, self._pairs.keys, counts, values, has_fields)


def _merge_value_stats(thread_stats: list[np.ndarray], counts: np.ndarray, out: np.ndarray) -> None:
    """Merge `thread_stats` and `counts` entries of value 1 into `out`, and update `counts`."""
    out[:, :SUM], out[:, SUM] = np.where(counts[:, None] > 0, 1.0, [np.inf, -np.inf]), counts
    for stats in thread_stats:
        merged, is_seen = out[: len(stats)], stats[:, _COUNT] > 0
        np.minimum(merged[:, LOW], stats[:, LOW], out=merged[:, LOW], where=is_seen)
        np.maximum(merged[:, HIGH], stats[:, HIGH], out=merged[:, HIGH], where=is_seen)
        merged[:, SUM] += stats[:, SUM]
        counts[: len(stats)] += stats[:, _COUNT].astype(np.int64)
