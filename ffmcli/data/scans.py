"""Scans over a dataset's records: listing, duplicate detection and statistics of row order."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from ffmcli.data.chunk import Entries
from ffmcli.data.dataset import Dataset
from ffmcli.data.record_format import read_entry_counts, read_record
from ffmcli.data.selection import BY_POSITION, Selection
from ffmcli.kernels.intrinsics import hash_to_uniform, prefetch
from ffmcli.kernels.jit import kernel
from ffmcli.kernels.ragged import find_sorted_index
from ffmcli.system.resources import get_core_count
from ffmcli.system.threads import map_ordered

_SEGMENTS_PER_BATCH, _SAMPLE_SEGMENTS = 256, 400
_NO_KEYS = np.empty(0, np.int64)


def list_records(
    dataset: Dataset,
    segments: np.ndarray,
    selection: Selection,
    seed: int = 0,
    row_indices: np.ndarray = _NO_KEYS,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a word array and the offsets in it of the selected records of `segments`.

    A nonzero `seed` shuffles the offsets. Unless `row_indices` is empty, it receives each record's
    row index in the dataset.
    """
    words, segment_table = dataset.load_segments(segments)
    offsets = np.empty(segment_table[:, 2].sum(), np.int64)
    code_keys = dataset.code_keys if len(selection.excluded_keys) else _NO_KEYS
    count = _list_offsets(
        words,
        segment_table,
        selection._replace(row_count=dataset.row_count),
        (code_keys, seed),
        (offsets, row_indices),
    )
    return words, offsets[:count]


@kernel
def _list_offsets(
    words: np.ndarray,
    segments: np.ndarray,
    selection: Selection,
    keys_and_seed: tuple[np.ndarray, int],
    out: tuple[np.ndarray, np.ndarray],
) -> int:
    (code_keys, seed), (offsets, row_indices), count = keys_and_seed, out, 0
    is_unbounded = selection.low <= 0 and selection.high >= 1
    selects_all = selection.inside and selection.mode == BY_POSITION and is_unbounded
    for segment in segments:
        offset = segment[0]
        for row in range(segment[1], segment[1] + segment[2]):
            prefetch(words, offset + 512)
            record = read_record(words, offset)
            is_selected = selects_all or selection.includes_row(row, record.get_time())
            if selection.keep_negatives < 1 and record.get_label() == 0:
                is_selected &= hash_to_uniform(~seed - row) < selection.keep_negatives
            if is_selected and len(selection.excluded_keys):
                is_selected = (
                    find_sorted_index(selection.excluded_keys, record.compute_hash(code_keys)) < 0
                )
            if is_selected:
                swap_index = int(hash_to_uniform(seed + count) * (count + 1)) if seed else count
                offsets[count] = offsets[swap_index]
                offsets[swap_index] = offset
                if len(row_indices):
                    row_indices[count], row_indices[swap_index] = row_indices[swap_index], row
                count += 1
            offset = record.get_end_offset()
    return count


class KeyCounts(NamedTuple):
    """The hash key, count, minimum label and maximum label of each distinct row."""

    keys: np.ndarray  # sorted
    row_counts: np.ndarray
    min_labels: np.ndarray
    max_labels: np.ndarray

    @classmethod
    def merge(cls, partial_counts: list[Self]) -> Self:
        keys, row_counts, min_labels, max_labels = map(
            np.concatenate, zip(*partial_counts, strict=True)
        )
        permutation = np.argsort(keys)
        distinct, starts = np.unique(keys[permutation], return_index=True)
        reductions = (np.add, row_counts), (np.minimum, min_labels), (np.maximum, max_labels)
        return cls(
            distinct, *(ufunc.reduceat(values[permutation], starts) for ufunc, values in reductions)
        )


def count_keys(dataset: Dataset, selection: Selection, key_filter: np.ndarray | None) -> KeyCounts:
    """Count the selected rows by key, optionally only those whose key is in sorted `key_filter`."""
    code_keys = dataset.code_keys

    def count_batch(segments: np.ndarray) -> KeyCounts:
        words, offsets = list_records(dataset, segments, selection)
        keys, labels = np.empty(len(offsets), np.int64), np.empty(len(offsets), np.float32)
        _read_keys(words, offsets, code_keys, keys, labels)
        if key_filter is not None:
            is_requested = key_filter[np.searchsorted(key_filter, keys) % len(key_filter)] == keys
            keys, labels = keys[is_requested], labels[is_requested]
        values = labels + np.float64(dataset.label_origin)
        return KeyCounts(keys, np.ones(len(keys), np.int64), values, values)

    return KeyCounts.merge(
        list(map_ordered(count_batch, _split_into_batches(dataset), get_core_count()))
    )


@kernel
def _read_keys(
    words: np.ndarray,
    offsets: np.ndarray,
    code_keys: np.ndarray,
    keys: np.ndarray,
    labels: np.ndarray,
) -> None:
    for row in range(len(offsets)):
        record = read_record(words, offsets[row])
        keys[row], labels[row] = record.compute_hash(code_keys), record.get_label()


class DecodedRows(NamedTuple):
    """Rows decoded from records."""

    entries: Entries
    labels: np.ndarray
    weights: np.ndarray
    times: np.ndarray  # NaN if the rows have no time


def read_records(dataset: Dataset, words: np.ndarray, offsets: np.ndarray) -> DecodedRows:
    starts = np.append(0, np.cumsum(read_entry_counts(words, offsets), dtype=np.int64))
    row_arrays = np.empty(len(offsets)), np.empty(len(offsets), np.float32), np.empty(len(offsets))
    rows = DecodedRows(Entries.allocate(starts, starts[-1]), *row_arrays)
    _read_records(words, offsets, dataset.id_counts[:2], rows)
    return rows._replace(labels=rows.labels + dataset.label_origin)


@kernel
def _read_records(
    words: np.ndarray, offsets: np.ndarray, pairs: tuple[np.ndarray, np.ndarray], rows: DecodedRows
) -> None:
    fields, ids = pairs
    out, labels, weights, times = rows
    for row in range(len(offsets)):
        record = read_record(words, offsets[row])
        labels[row], weights[row], times[row] = (
            record.get_label(),
            record.get_weight(),
            record.get_time(),
        )
        for index in range(record.entry_count):
            code, entry = record.get_code(index), out.starts[row] + index
            out.fields[entry], out.ids[entry] = fields[code], ids[code]
            out.values[entry] = record.get_value(index)


def iter_rows(dataset: Dataset, selection: Selection) -> Iterator[tuple[DecodedRows, np.ndarray]]:
    """Yield batches of the selected rows in order, each with its row indices in the dataset."""
    for segments in _split_into_batches(dataset):
        row_indices = np.empty(dataset.sum_segment_sizes(segments)[1], np.int64)
        words, offsets = list_records(dataset, segments, selection, row_indices=row_indices)
        yield read_records(dataset, words, offsets), row_indices[: len(offsets)]


def _split_into_batches(dataset: Dataset) -> list[np.ndarray]:
    segments = np.arange(len(dataset.segment_offsets) - 1)
    return np.array_split(segments, len(segments) // _SEGMENTS_PER_BATCH + 1)


def read_labels(dataset: Dataset) -> np.ndarray:
    """Return the labels of all rows, in row order."""
    return np.concatenate([rows.labels for rows, _ in iter_rows(dataset, Selection())])


class AdjacentRows(NamedTuple):
    """A sample that shows how similar adjacent rows are."""

    labels: np.ndarray  # in row order
    fields: np.ndarray  # the field of each entry that the previous row has at the same index


def sample_adjacent_rows(dataset: Dataset) -> AdjacentRows:
    segment_count = len(dataset.segment_offsets) - 1
    segments = np.unique(
        np.linspace(0, segment_count - 1, min(segment_count, _SAMPLE_SEGMENTS)).astype(int)
    )
    words, offsets = list_records(dataset, segments, Selection())
    labels = np.empty(len(offsets), np.float32)
    repeats = np.empty(dataset.sum_segment_sizes(segments)[2], np.int64)
    repeat_count = _find_repeats(words, offsets, labels, repeats)
    return AdjacentRows(
        labels + dataset.label_origin, dataset.id_counts.fields[repeats[:repeat_count]]
    )


@kernel
def _find_repeats(
    words: np.ndarray, offsets: np.ndarray, labels: np.ndarray, repeats: np.ndarray
) -> int:
    count = 0
    for row in range(len(offsets)):
        record, previous = (
            read_record(words, offsets[row]),
            read_record(words, offsets[max(row - 1, 0)]),
        )
        labels[row] = record.get_label()
        for index in range(min(record.entry_count, previous.entry_count)):
            if record.get_code(index) == previous.get_code(index):
                repeats[count] = record.get_code(index)
                count += 1
    return count
