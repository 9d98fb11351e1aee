"""The rows' times: each hour's row count and checksum, and weights that decay with age."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from ffmcli.data.chunk import Chunk, Job, Source
from ffmcli.kernels.intrinsics import GOLDEN_RATIO_64
from ffmcli.kernels.jit import method

MAX_RECORDED_HOURS = 10_000
_OUTLIER_DAY_COUNT = 2  # up to this many median days' worth of rows may have mistyped dates
_OUTLIER_GAP_DAYS = 4


def convert_to_hours(times: np.ndarray) -> np.ndarray:
    """Convert `times` in days to whole hours."""
    return np.floor(times * 24 + 1e-6)


def _compute_row_checksums(chunk: Chunk) -> np.ndarray:
    """Return a uint32 hash of each row's cells, time, label and weight, or 0 without row hashes."""
    if chunk.row_hashes is None:
        return np.zeros(len(chunk), np.uint32)
    hashes = chunk.row_hashes.astype(np.uint64)
    for column in chunk.times, chunk.labels, chunk.weights:
        values = np.ones(len(chunk)) if column is None else column.astype(np.float64)
        hashes += values.view(np.uint64)
        for _ in range(2):  # nonlinear, so that swapping labels between rows changes the sum
            hashes ^= hashes >> np.uint64(32)
            hashes *= np.uint64(GOLDEN_RATIO_64 % 2**64)
    return (hashes >> np.uint64(32)).astype(np.uint32)


class HourCounts(NamedTuple):
    """The row count and checksum of each hour. Both are sums, so row order does not matter."""

    hours: np.ndarray = np.empty(0)  # since 1970, increasing
    row_counts: np.ndarray = np.empty(0, np.int64)
    checksums: np.ndarray = np.empty(0, np.uint32)

    @classmethod
    def from_chunk(cls, chunk: Chunk) -> Self:
        if chunk.times is None:
            return cls()
        by_row = cls(
            convert_to_hours(chunk.times),
            np.ones(len(chunk), np.int64),
            _compute_row_checksums(chunk),
        )
        return cls.merge_counts([by_row.select_hours(~np.isnan(chunk.times))])

    @classmethod
    def merge_counts(cls, partial_counts: Iterable[Self]) -> Self:
        hours, rows, checksums = map(np.concatenate, zip(cls(), *partial_counts, strict=True))
        order = np.argsort(hours)
        distinct, starts = np.unique(hours[order], return_index=True)
        sums = (
            np.add.reduceat(column[order], starts, dtype=column.dtype)
            for column in (rows, checksums)
        )
        return cls(distinct, *sums)

    @classmethod
    def from_lists(cls, lists: tuple[list[float], list[int]] | None) -> Self:
        """Restore the result of `to_lists`, which has no checksums."""
        hours, rows = lists or ([], [])
        checksums = np.zeros(len(hours), np.uint32)
        return cls.merge_counts([cls(np.array(hours), np.array(rows, np.int64), checksums)])

    def to_lists(self) -> tuple[list[float], list[int]] | None:
        """Return the latest `MAX_RECORDED_HOURS` hours and their row counts."""
        hours, rows, _ = self.select_hours(slice(-MAX_RECORDED_HOURS, None))
        return (list(map(int, hours)), rows.tolist()) if len(hours) else None

    def compute_quantile(self, fraction: float) -> float:
        """Return the time, in days, by which `fraction` of the rows have occurred."""
        return self.times[
            np.searchsorted(np.cumsum(self.row_counts), fraction * self.row_counts.sum())
        ]

    @property
    def times(self) -> np.ndarray:
        return self.hours / 24

    def select_hours(self, selection: np.ndarray | slice) -> Self:
        return type(self)(*(column[selection] for column in self))

    def find_latest_time(self) -> float:
        """Return the latest time, in days, ignoring a few rows that lie well after all others."""
        _, day_indices = np.unique(self.hours // 24, return_inverse=True)
        outlier_rows = _OUTLIER_DAY_COUNT * np.median(np.bincount(day_indices, self.row_counts))
        bulk_end = self.compute_quantile(max(1 - outlier_rows / self.row_counts.sum(), 0.5))
        return float(self.times[self.times <= bulk_end + _OUTLIER_GAP_DAYS][-1])


class RecencyWeights(NamedTuple):
    """Row weights that decay exponentially with age, and have a mean of 1."""

    rate: float = 0.0  # per day
    latest_time: float = 0.0
    scale: float = 1.0

    @classmethod
    def from_counts(cls, counts: HourCounts, half_life: float | None) -> Self:
        if not (half_life and len(counts.hours)):
            return cls()
        rate = math.log(2) / half_life
        latest = min(float(counts.compute_quantile(0.995)), counts.find_latest_time())
        mean = np.average(
            np.exp(rate * np.minimum(counts.times - latest, 0)), weights=counts.row_counts
        )
        return cls(rate, latest, float(1 / mean))

    @method
    def compute_weight(self, time: float) -> float:
        if time != time:  # NaN
            return 1.0
        # The exponent is clamped because tiny weights cause denormal numbers, which are slow.
        return self.scale * math.exp(max(self.rate * min(time - self.latest_time, 0), -12))


class HourFilter:
    """A source that omits the rows of `source` in `hours`."""

    def __init__(self, source: Source, hours: np.ndarray) -> None:
        self.name, self._source, self._hours = source.name, source, hours

    def iter_jobs(self) -> Iterator[Job]:
        return (partial(self._run_job, job) for job in self._source.iter_jobs())

    def _run_job(self, job: Job) -> Chunk:
        chunk = job()
        if chunk.times is None:
            return chunk
        return chunk.filter_rows(~np.isin(convert_to_hours(chunk.times), self._hours))
