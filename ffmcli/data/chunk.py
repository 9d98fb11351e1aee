"""Sparse rows as readers produce them, before ids are mapped to feature indices."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

NO_GROUP = np.uint64(2**64 - 1)


class Entries(NamedTuple):
    """Sparse rows in contiguous CSR arrays. Row r has entries `starts[r]` to `starts[r + 1]`."""

    starts: np.ndarray  # int64 [rows + 1]
    fields: np.ndarray  # uint64 [entries], 0 where the rows have no fields
    ids: np.ndarray  # uint64 [entries]
    values: np.ndarray  # float32 [entries], finite and not zero

    @classmethod
    def allocate(cls, starts: np.ndarray, entry_count: int) -> "Entries":
        fields, ids = np.empty(entry_count, np.uint64), np.empty(entry_count, np.uint64)
        return cls(starts, fields, ids, np.empty(entry_count, np.float32))

    @classmethod
    def concatenate(cls, batches: Iterable["Entries"]) -> "Entries":
        starts, *columns = zip(*batches, strict=True)
        lengths = np.concatenate([[0], *map(np.diff, starts)])
        return cls(np.cumsum(lengths), *map(np.concatenate, columns))

    def take_rows(self, rows: np.ndarray) -> "Entries":
        starts, indices = concatenate_ranges(self.starts[rows], self.starts[rows + 1])
        return Entries(starts, self.fields[indices], self.ids[indices], self.values[indices])

    def filter_entries(self, mask: np.ndarray) -> "Entries":
        """Return all rows with only the entries for which `mask` is true."""
        starts = np.append(0, np.cumsum(mask))[self.starts]
        return Entries(starts, self.fields[mask], self.ids[mask], self.values[mask])


def concatenate_ranges(begins: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the ranges `begins[i]:ends[i]`, and return their offsets and their indices."""
    starts = np.append(0, np.cumsum(ends - begins))
    return starts, np.repeat(begins - starts[:-1], ends - begins) + np.arange(starts[-1])


class SkippedRow(NamedTuple):
    """A malformed row that was skipped."""

    row_index: int  # the number of rows that precede it in the chunk
    format_error: Callable[[], str]  # returns the error message, with the row's location


@dataclass
class Chunk:
    """Consecutive rows of a source."""

    entries: Entries
    labels: np.ndarray | None  # float64 [rows], not yet checked; NaN is missing
    weights: np.ndarray | None  # float32 [rows], finite and not negative
    locate_row: Callable[[int], str]  # returns a row's location, such as "a.ffm, line 7"
    has_fields: bool = True
    columns: dict[str, Any] = field(default_factory=dict)  # the requested columns, as Arrow strings
    groups: np.ndarray | None = None  # uint64 [rows]: each row's `qid:`, or NO_GROUP
    skipped: list[SkippedRow] = field(default_factory=list)  # in row order
    times: np.ndarray | None = None  # float64 [rows]: in days since 1970; NaN is missing
    row_hashes: np.ndarray | None = None  # int64 [rows]: cell hashes; set if `times` is

    def __len__(self) -> int:
        return len(self.entries.starts) - 1

    def filter_rows(self, mask: np.ndarray) -> "Chunk":
        """Return the rows for which `mask` is true, for training."""
        entries = self.entries.take_rows(rows := np.flatnonzero(mask))
        names = "labels", "weights", "groups", "times", "row_hashes"
        row_arrays = {name: getattr(self, name) for name in names}
        filtered = {name: column[rows] for name, column in row_arrays.items() if column is not None}
        return replace(
            self, entries=entries, locate_row=lambda row: self.locate_row(rows[row]), **filtered
        )


Job = Callable[[], Chunk]


class Source(Protocol):
    """A source of rows."""

    @property
    def name(self) -> str:
        """The name of the source in messages."""

    def iter_jobs(self) -> Iterator[Job]:
        """Iterate over the data once. Each job returns one chunk and may run on any thread."""


class ChainedSource:
    """The concatenation of several sources."""

    def __init__(self, *sources: Source) -> None:
        self.name, self._sources = " and ".join(source.name for source in sources), sources

    def iter_jobs(self) -> Iterator[Job]:
        for source in self._sources:
            yield from source.iter_jobs()
