"""Labelled data, parsed once and stored as compact records.

Consecutive records form segments of about equal size, which are the units of shuffling.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from operator import call
from typing import NamedTuple

import numpy as np

from ffmcli.data.chunk import Chunk, Job, Source
from ffmcli.data.id_counts import MIXED_FORMATS_MESSAGE, IdCounts
from ffmcli.data.labels import FLOAT32_MAX, LabelStats, get_chunk_targets
from ffmcli.data.outliers import Outlier, find_outliers, prune_outliers, resolve_locations
from ffmcli.data.record_encoder import RecordEncoder, UnresolvedEntries
from ffmcli.data.record_format import (
    HEADER_WORDS,
    PADDING,
    CodedRows,
    count_record_words,
    write_records,
)
from ffmcli.data.skipped_rows import SkippedRowCounts
from ffmcli.data.stats import DataStats
from ffmcli.errors import DataError
from ffmcli.kernels.intrinsics import get_element, hash_splitmix64, to_int64
from ffmcli.kernels.jit import kernel
from ffmcli.losses.base import Loss
from ffmcli.system.resources import get_memory_limit, resolve_thread_count
from ffmcli.system.spill import WordStore
from ffmcli.system.threads import map_ordered, run_for_each
from ffmcli.temporal.decay import HourCounts

SEGMENT_SIZE = 4096  # entries and header words
_MAX_UNSHIFTED_LABEL = 4096  # float32 is precise enough for labels up to this magnitude


class _EncodedChunk(NamedTuple):
    """What remains of a chunk after its codes were looked up."""

    rows: CodedRows
    unresolved: UnresolvedEntries
    targets: np.ndarray
    weights: np.ndarray | None
    times: np.ndarray  # empty if the rows have no time
    has_fields: bool
    locate_row: Callable[[int], str]
    labels: LabelStats
    outliers: list[Outlier]
    hours: HourCounts


_WriteTask = Callable[[], None]


class Dataset:
    """All rows of a source. It is independent of any model, so several can train on it."""

    def __init__(self, name: str, memory: int) -> None:
        self.name = name
        self.row_count = self.entry_count = 0
        # Records store each label minus this, because float32 may be too imprecise.
        self.label_origin = 0.0
        self.words = WordStore(memory)
        self._labels, self._skipped = LabelStats(), SkippedRowCounts()
        self._outliers: list[Outlier] = []
        self._hours: list[HourCounts] = []
        self._has_fields: bool | None = None
        self._encoder = RecordEncoder()
        self._segment_starts: list[np.ndarray] = []
        self._last_segment = -1

    @classmethod
    def from_source(
        cls,
        source: Source,
        loss: Loss,
        memory: int,
        threads: int | None,
        on_rows: Callable[[int], None] | None = None,
    ) -> "Dataset":
        """Read `source` on `threads` threads.

        Workers parse the chunks. The calling thread takes them in order, only to assign the new
        codes and to reserve space. It queues the writing of the records for the workers' next jobs.
        """
        dataset, thread_count = cls(source.name, memory), resolve_thread_count(threads)
        write_tasks: deque[_WriteTask] = deque()

        def iter_work() -> Iterator[tuple[list[_WriteTask], Job]]:
            for job in source.iter_jobs():
                yield [write_tasks.popleft() for _ in range(len(write_tasks))], job

        def run_work(
            work: tuple[list[_WriteTask], Job],
        ) -> tuple[_EncodedChunk | None, SkippedRowCounts]:
            tasks, job = work
            while tasks:
                tasks.pop()()
            chunk = job()
            encoded = dataset._encode_chunk(chunk, loss) if len(chunk) else None
            return encoded, SkippedRowCounts.from_chunk(chunk)

        for encoded, row_counts in map_ordered(run_work, iter_work(), thread_count):
            if encoded:
                write_tasks.append(dataset._append_chunk(encoded))
            dataset._skipped += row_counts
            if on_rows:
                on_rows(row_counts.valid_count)
        run_for_each(call, list(write_tasks), thread_count)
        return dataset

    @cached_property
    def id_counts(self) -> IdCounts:
        """The counts of each (field, id) pair. The first access frees the encoder's hash table."""
        return self.__dict__.pop("_encoder").merge_id_counts(self._has_fields is not False)

    def get_stats(self) -> DataStats:
        counts = self.row_count, self.entry_count, self.id_counts
        outliers, hours = resolve_locations(self._outliers), HourCounts.merge_counts(self._hours)
        return DataStats(self.name, *counts, self._labels, outliers, self._skipped, hours)

    @cached_property
    def code_keys(self) -> np.ndarray:
        """The hash of each code's (field, id) pair, which is the same in every dataset."""
        counts = self.id_counts
        keys = np.empty(len(counts.ids), np.int64)
        _hash_pairs(counts.fields, counts.ids, keys)
        return keys

    def load_segments(self, segments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a word array that contains `segments`, and a table that locates them.

        The table has each segment's offset in the array, first row index and row count.
        """
        store, starts = self.words, self.segment_offsets[segments]
        sizes = self.segment_offsets[segments + 1] - starts
        words, offsets = store.in_memory_words, starts[:, 0]
        if store.length + PADDING > len(words):
            words = np.empty(sizes[:, 0].sum() + PADDING, np.uint32)
            offsets = np.cumsum(sizes[:, 0]) - sizes[:, 0]
            for start, offset, size in np.column_stack(
                [starts[:, 0], offsets, sizes[:, 0]]
            ).tolist():
                store.read_into(words[offset : offset + size], start)
        return words, np.column_stack([offsets, starts[:, 1], sizes[:, 1]])

    @cached_property
    def segment_offsets(self) -> np.ndarray:
        """The word, row and entry offset of each segment, followed by the totals."""
        return np.vstack(
            [*self._segment_starts, [self.words.length, self.row_count, self.entry_count]]
        )

    def sum_segment_sizes(self, segments: np.ndarray) -> list[int]:
        """Return the word, row and entry count of `segments`."""
        offsets = self.segment_offsets
        return (offsets[segments + 1] - offsets[segments]).sum(axis=0).tolist()

    def _encode_chunk(self, chunk: Chunk, loss: Loss) -> _EncodedChunk:
        targets = get_chunk_targets(chunk, loss)
        return _EncodedChunk(
            *self._encoder.encode_entries(chunk.entries),
            targets,
            chunk.weights,
            np.empty(0) if chunk.times is None else chunk.times,
            chunk.has_fields,
            chunk.locate_row,
            LabelStats.from_labels(chunk.labels, targets, chunk.weights),
            find_outliers(chunk, targets, loss.has_identity_link),
            HourCounts.from_chunk(chunk),
        )

    def _append_chunk(self, chunk: _EncodedChunk) -> _WriteTask:
        """Do the work that depends on all earlier chunks, and return the remaining work."""
        rows, targets, first_entry = chunk.rows, chunk.targets, self.entry_count
        if len(rows.codes):
            if self._has_fields not in (None, chunk.has_fields):
                raise DataError(f"{chunk.locate_row(0)}: {MIXED_FORMATS_MESSAGE}")
            self._has_fields = chunk.has_fields
        try:
            self._encoder.resolve_codes(rows, chunk.unresolved)
        except DataError as error:
            raise DataError(f"{self.name}: {error.message}") from None
        if not self.row_count and abs(targets[0]) > _MAX_UNSHIFTED_LABEL:
            self.label_origin = float(targets[0])
        self._labels += chunk.labels
        if outliers := self._outliers + chunk.outliers:
            self._outliers = prune_outliers(outliers, self._labels)
        self._hours.append(chunk.hours)
        bits, weights, times = self._encoder.code_bits, chunk.weights, chunk.times
        word_count = self._split_segments(rows, bits, len(times) > 0)
        first_word = self.words.reserve_words(word_count)
        self.row_count += len(targets)
        self.entry_count += len(rows.codes)

        def store_records() -> None:
            self._encoder.count_codes(rows, first_entry)
            columns = np.empty((2, len(targets)), np.float32)
            columns[0] = (
                np.clip(targets - self.label_origin, -FLOAT32_MAX, FLOAT32_MAX)
                if self.label_origin
                else targets
            )
            columns[1] = 1 if weights is None else weights
            words = np.empty(word_count, np.uint32)
            write_records(rows, columns, times, bits, words)
            self.words.write_words(words, first_word)

        return store_records

    def _split_segments(self, rows: CodedRows, bits: int, has_time: bool) -> int:
        """Record the segments that start in `rows`, and return the word count of the records."""
        size = len(rows.codes) + HEADER_WORDS * len(rows.is_ordered)
        starts = np.empty((size // SEGMENT_SIZE + 2, 3), np.int64)
        totals = self.words.length, self.row_count, self.entry_count
        start_count, end_word, self._last_segment = _find_segment_starts(
            rows, bits, has_time, totals, self._last_segment, starts
        )
        self._segment_starts.append(starts[:start_count])
        return end_word - self.words.length


@kernel
def _find_segment_starts(
    rows: CodedRows,
    bits: int,
    has_time: bool,
    totals: tuple[int, int, int],
    last_segment: int,
    out: np.ndarray,
) -> tuple[int, int, int]:
    """Write the word, row and entry offset of each row that starts a segment to `out`.

    `totals` has these offsets for the first row. Return the number of starts, the end offset of the
    records, and the last segment. Segments depend on row content only, so that line endings and
    chunk sizes do not affect results.
    """
    (word, first_row, first_entry), count = totals, 0
    for index in range(len(rows.is_ordered)):
        start, end = get_element(rows.starts, index), get_element(rows.starts, index + 1)
        row, entry = first_row + index, first_entry + start
        segment = (HEADER_WORDS * row + entry) // SEGMENT_SIZE
        if segment != last_segment:
            out[count, 0], out[count, 1], out[count, 2] = word, row, entry
            count, last_segment = count + 1, segment
        word += count_record_words(end - start, bits, len(rows.values) > 0, has_time)
    return count, word, last_segment


@kernel
def _hash_pairs(fields: np.ndarray, ids: np.ndarray, keys: np.ndarray) -> None:
    for code in range(len(keys)):
        keys[code] = hash_splitmix64(
            hash_splitmix64(to_int64(fields[code]) + 1) + to_int64(ids[code])
        )


def get_memory_budget(requested_bytes: int | None) -> int:
    """Return how many bytes of records stay in memory before they spill to a temporary file."""
    memory = get_memory_limit()
    return memory // 4 if requested_bytes is None else min(requested_bytes, memory * 3 // 4)
