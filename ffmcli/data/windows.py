"""Iteration over a dataset in windows of about a hundred segments, shuffled and packed.

Every window takes its segments evenly from the whole file, so a sorted file trains as well as a
shuffled one, and the row order does not depend on how many rows are in memory.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from ffmcli.data.dataset import Dataset
from ffmcli.data.features import FeatureMapping
from ffmcli.data.packing import pack_rows
from ffmcli.data.record_format import Record, read_record
from ffmcli.data.rows import BLOCK_ROWS, Packer, Packing, Rows
from ffmcli.data.scans import list_records
from ffmcli.data.selection import Selection
from ffmcli.data.value_rules import Constants, ValueRules
from ffmcli.kernels.intrinsics import get_element, prefetch, set_element, to_int64
from ffmcli.kernels.jit import method
from ffmcli.system.threads import run_concurrently
from ffmcli.temporal.decay import RecencyWeights

Result = TypeVar("Result")

_SEGMENTS_PER_WINDOW = 128
_MAX_GROUP_ENTRIES = 1 << 25  # of the windows that are packed together
_LOOKAHEAD = 8  # rows


class Window(NamedTuple):
    rows: Rows
    size: int


class ShuffledRows(NamedTuple):
    """Rows of consecutive windows, which lie in one validation interval."""

    rows: Rows
    ranges: list[tuple[int, int]]  # the first row and the end of the rows of each window
    completed_intervals: float  # the intervals of the epoch that are complete after these rows


class _RecordFeed(NamedTuple):
    """An input of `pack_rows` that reads a dataset's records."""

    words: np.ndarray
    offsets: np.ndarray  # int64: the offset of each row's record
    mapping: FeatureMapping
    is_scaled: bool
    preserves_field_order: bool  # whether the model's field indices increase with the raw fields
    recency: RecencyWeights

    @method
    def open_row(self, row: int, rows: Rows) -> tuple[Record, int]:
        prefetch_offset = self.offsets[min(row + _LOOKAHEAD, len(self.offsets) - 1)]
        for cache_line_offset in range(0, 48, 16):
            prefetch(self.words, prefetch_offset + cache_line_offset)
        record = read_record(self.words, self.offsets[row])
        rows.labels[row], rows.weights[row] = record.get_label(), record.get_weight()
        if self.recency.rate:
            rows.weights[row] *= self.recency.compute_weight(record.get_time())
        return record, record.entry_count

    @method
    def read_entry(self, cursor: tuple[Record, int], index: int) -> tuple[int, int, np.float32]:
        code, value = cursor[0].get_code(index), cursor[0].get_value(index)
        feature = to_int64(get_element(self.mapping.features, code))
        if self.is_scaled:
            value = self.mapping.value_rules.scale_value(
                feature, value, get_element(self.mapping.scales, code)
            )
        return feature, to_int64(get_element(self.mapping.fields, code)), value

    @method
    def try_fast_path(self, cursor: tuple[Record, int], packer: Packer, start: int) -> bool:
        (record, length), packing, feature_bits = cursor, packer.packing, 0
        is_in_order = (
            self.preserves_field_order and record.is_ordered and length == packing.field_count
        )
        if self.is_scaled or record.has_values or (packing.by_field and not is_in_order):
            return False
        for index in range(length):
            feature = get_element(self.mapping.features, record.get_code(index))
            set_element(packer.rows.features, start + index, feature)
            feature_bits |= feature
        return feature_bits >= 0

    @method
    def get_constants_and_rules(self) -> tuple[Constants, ValueRules]:
        return self.mapping.constants, self.mapping.value_rules


def _preserves_field_order(fields: np.ndarray, mapping: FeatureMapping, packing: Packing) -> bool:
    if not packing.by_field or mapping.fields.max(initial=0) >= packing.field_count:
        return False
    raw_fields = np.zeros(packing.field_count + 1, np.uint64)  # the last item is for unknown fields
    raw_fields[mapping.fields] = fields
    return bool(np.all(raw_fields[:-2] < raw_fields[1:-1]))


class Windows:
    """A selection of a dataset's rows, packed for one model."""

    def __init__(
        self,
        dataset: Dataset,
        selection: Selection,
        mapping: FeatureMapping,
        packing: Packing,
        threads: int,
        recency: RecencyWeights,
        weight_factors: np.ndarray | None = None,
    ) -> None:
        """Prepare the windows. `weight_factors` multiplies the weight of each dataset row."""
        self._dataset, self._selection = dataset, selection
        self._mapping, self._packing = mapping, packing
        self._is_scaled = bool(mapping.scales.any() or len(mapping.value_rules.rules))
        self._preserves_field_order = _preserves_field_order(
            dataset.id_counts.fields, mapping, packing
        )
        self._recency, self._weight_factors = recency, weight_factors
        self.label_origin = dataset.label_origin
        self._threads = threads
        self._packers: dict[int, Packer] = {}
        self._segment_count = len(dataset.segment_offsets) - 1
        # Rows that lack most fields take far more memory when packed than when stored.
        expansion = max(
            1,
            packing.group_count
            * dataset.row_count
            // (8 * (dataset.entry_count + dataset.row_count) + 1),
        )
        self.window_count = math.ceil(
            self._segment_count / max(1, _SEGMENTS_PER_WINDOW // expansion)
        )
        windows_that_fit = _MAX_GROUP_ENTRIES * self.window_count // (dataset.entry_count + 1)
        self._group_size = max(min(threads, windows_that_fit), 1)

    def iter_shuffled(
        self, seed: int, epoch: int, interval_count: int, intervals: range
    ) -> Iterator[ShuffledRows]:
        """Yield the shuffled rows of `intervals`, out of an epoch's `interval_count` equal ones.

        Each thread packs one window at a time. A result is valid until the next is requested.
        """
        if not self.window_count:
            return
        random = np.random.default_rng([seed, epoch])
        strata = math.ceil(self._segment_count / self.window_count)
        assignments = random.permuted(
            np.arange(strata * self.window_count).reshape(strata, -1), axis=1
        )
        seeds = random.integers(1, 2**62, self.window_count).tolist()
        # The epoch has window_count * interval_count steps. A window spans `interval_count` of
        # them, and an interval spans `window_count`.
        cursor, end = intervals.start * self.window_count, intervals.stop * self.window_count
        window_indices = range(cursor // interval_count, math.ceil(end / interval_count))
        for start in range(0, len(window_indices), self._group_size):
            group = window_indices[start : start + self._group_size]
            segments = [
                assignments[assignments[:, index] < self._segment_count, index] for index in group
            ]
            rows, locations = self._pack_group(segments, seeds[group.start : group.stop])
            ranges = []
            for index, (first_row, size) in zip(group, locations, strict=True):
                first_step, end_step = index * interval_count, (index + 1) * interval_count
                while cursor < min(end, end_step):
                    stop = min(end_step, (cursor // self.window_count + 1) * self.window_count)
                    first, last = (
                        first_row + size * (step - first_step) // interval_count
                        for step in (cursor, stop)
                    )
                    ranges.append((first, last))
                    cursor = stop
                    if stop % self.window_count == 0 or stop == group.stop * interval_count:
                        yield ShuffledRows(rows, ranges, stop / self.window_count)
                        ranges = []

    def map_windows(self, function: Callable[[Window], Result]) -> Iterator[Result]:
        """Apply `function` to every window on threads, and yield the results in file order."""
        threads = self._threads
        # A quarter of a window stays in the caches, but many threads would then mostly wait for
        # Python's global lock.
        count = self.window_count * 8 / min(max(threads, 2), 16)
        count = min(math.ceil(count / threads) * threads, self._segment_count // 16)
        count = max(count, math.ceil(self.window_count / 2), 1)
        partitions = np.array_split(np.arange(self._segment_count), count)

        def process_window(slot: int, segments: np.ndarray) -> Result:
            previous = self._packers.get(slot)
            packer = Packer.allocate(self._packing, *self._count_rows(segments), previous)
            self._packers[slot] = packer
            return function(Window(packer.rows, self._pack_window(packer, segments, 0)))

        for first in range(0, len(partitions), threads):
            group = list(enumerate(partitions[first : first + threads]))
            yield from run_concurrently(lambda item: process_window(*item), group)

    def _count_rows(self, segments: np.ndarray) -> tuple[int, int]:
        """Return the row count and the entry count of `segments`."""
        offsets = self._dataset.segment_offsets
        _, row_count, entry_count = (offsets[segments + 1] - offsets[segments]).sum(axis=0).tolist()
        return row_count, entry_count

    def _pack_group(
        self, segments: list[np.ndarray], seeds: list[int]
    ) -> tuple[Rows, list[tuple[int, int]]]:
        """Pack several windows into one `Rows`. Return it, and each one's first row and size."""
        # The gaps keep the threads from writing to the same block or beyond their entries.
        sizes = np.array([[0, 0], *map(self._count_rows, segments)])
        sizes[1:] = sizes[1:] // BLOCK_ROWS * BLOCK_ROWS + 2 * BLOCK_ROWS
        *starts, (row_count, entry_count) = np.cumsum(sizes, axis=0).tolist()
        packer = Packer.allocate(self._packing, row_count, entry_count, self._packers.get(0))
        self._packers[0] = packer

        def pack_window(index: int) -> tuple[int, int]:
            view = packer.create_view(*starts[index])
            return starts[index][0], self._pack_window(view, segments[index], seeds[index])

        return packer.rows, run_concurrently(pack_window, range(len(segments)))

    def _pack_window(self, packer: Packer, segments: np.ndarray, seed: int) -> int:
        """Pack the selected rows of `segments`, shuffled unless `seed` is 0. Return their count."""
        has_factors = self._weight_factors is not None
        row_indices = np.empty(self._count_rows(segments)[0] if has_factors else 0, np.int64)
        words, offsets = list_records(self._dataset, segments, self._selection, seed, row_indices)
        count = len(offsets)
        feed = _RecordFeed(
            words,
            offsets,
            self._mapping,
            self._is_scaled,
            self._preserves_field_order,
            self._recency,
        )
        pack_rows(feed, count, packer)
        if self._weight_factors is not None:
            packer.rows.weights[:count] *= self._weight_factors[row_indices[:count]]
        return count
