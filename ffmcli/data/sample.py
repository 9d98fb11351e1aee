"""A bounded sample of a dataset's rows, decoded from their records."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from ffmcli.data.chunk import Chunk, Entries, Job
from ffmcli.data.dataset import Dataset
from ffmcli.data.scans import list_records, read_records
from ffmcli.data.selection import Selection
from ffmcli.kernels.jit import kernel

_OVERSAMPLING = 8  # rows read per sampled row, so that few sampled rows are adjacent
_ENTRIES_PER_CHUNK = 200_000


class Sample(NamedTuple):
    """A Source of sampled rows. The entries of `extra_fields` are appended to each row."""

    name: str
    entries: Entries
    labels: np.ndarray
    weights: np.ndarray
    times: np.ndarray
    extra_fields: tuple[tuple[int, np.ndarray], ...] = ()  # each field and its id in every row

    @classmethod
    def concatenate(cls, samples: Sequence[Self]) -> Self:
        names, entries, *row_arrays, _ = zip(*samples, strict=True)
        return cls._make(
            [names[0], Entries.concatenate(entries), *map(np.concatenate, row_arrays), ()]
        )

    def get_id_columns(self, fields: Sequence[int]) -> np.ndarray:
        """Return the ids of `fields`, each of which every row has once, as [fields, rows]."""
        column_indices = np.full(
            int(self.entries.fields.max(initial=max(fields, default=0))) + 1, -1
        )
        column_indices[list(fields)] = np.arange(len(fields))
        columns = np.zeros((len(fields), len(self.labels)), np.uint64)
        _fill_columns(self.entries, column_indices, columns)
        return columns

    def iter_jobs(self) -> Iterator[Job]:
        row_count = len(self.labels)
        step = math.ceil(row_count / (len(self.entries.ids) // _ENTRIES_PER_CHUNK + 1))
        for first in range(0, row_count, step or 1):
            yield partial(self._build_chunk, slice(first, min(first + step, row_count)))

    def _build_chunk(self, rows: slice) -> Chunk:
        starts = self.entries.starts[rows.start : rows.stop + 1]
        fields = np.array([field for field, _ in self.extra_fields], np.uint64)
        ids = np.array([ids[rows] for _, ids in self.extra_fields], np.uint64)
        extended_starts = starts - starts[0] + len(fields) * np.arange(len(starts))
        entries = Entries.allocate(extended_starts, extended_starts[-1])
        original = self.entries._replace(starts=starts)
        _append_fields(original, fields, ids.reshape(len(fields), len(starts) - 1), entries)
        chunk = Chunk(entries, self.labels[rows], self.weights[rows], lambda _: self.name)
        chunk.times = None if np.isnan(self.times[rows]).all() else self.times[rows]
        return chunk


def sample_rows(dataset: Dataset, selection: Selection, fraction: float) -> Sample:
    """Return a deterministic sample of about `fraction` of the selected rows, in row order."""
    random, segment_count = np.random.default_rng(0), len(dataset.segment_offsets) - 1
    segments = np.linspace(
        0,
        segment_count - 1,
        min(segment_count, math.ceil(_OVERSAMPLING * fraction * segment_count)),
    ).astype(int)
    words, offsets = list_records(dataset, segments, selection)
    offsets = offsets[random.random(len(offsets)) < fraction * segment_count / len(segments)]
    return Sample(dataset.name, *read_records(dataset, words, offsets))


@kernel
def _fill_columns(entries: Entries, column_indices: np.ndarray, columns: np.ndarray) -> None:
    for row in range(len(entries.starts) - 1):
        for index in range(entries.starts[row], entries.starts[row + 1]):
            if column_indices[entries.fields[index]] >= 0:
                columns[column_indices[entries.fields[index]], row] = entries.ids[index]


@kernel
def _append_fields(original: Entries, fields: np.ndarray, ids: np.ndarray, out: Entries) -> None:
    offset = 0
    for row in range(len(original.starts) - 1):
        for index in range(original.starts[row], original.starts[row + 1]):
            out.fields[offset], out.ids[offset] = original.fields[index], original.ids[index]
            out.values[offset] = original.values[index]
            offset += 1
        for index in range(len(fields)):
            out.fields[offset], out.ids[offset], out.values[offset] = (
                fields[index],
                ids[index, row],
                1,
            )
            offset += 1
