"""Summary statistics of a dataset that has been read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from ffmcli.data.id_counts import IdCounts
from ffmcli.data.labels import LabelStats
from ffmcli.data.outliers import Outlier
from ffmcli.data.skipped_rows import SkippedRowCounts
from ffmcli.kernels.hash_table import KeyIndexer
from ffmcli.temporal.decay import HourCounts


@dataclass(frozen=True)
class DataStats:
    name: str
    row_count: int
    entry_count: int
    id_counts: IdCounts
    labels: LabelStats
    outliers: list[Outlier]
    skipped: SkippedRowCounts
    hours: HourCounts

    @property
    def id_count(self) -> int:
        """The number of distinct (field, id) pairs."""
        return len(self.id_counts.ids)

    @cached_property
    def field_count(self) -> int:
        fields = KeyIndexer()
        fields.assign_indices(self.id_counts.fields)
        return len(fields)

    @classmethod
    def merge(cls, shard_stats: Sequence[Self]) -> Self:
        return cls(
            shard_stats[0].name,
            sum(stats.row_count for stats in shard_stats),
            sum(stats.entry_count for stats in shard_stats),
            IdCounts.merge([stats.id_counts for stats in shard_stats]),
            sum((stats.labels for stats in shard_stats), LabelStats()),
            [row for stats in shard_stats for row in stats.outliers],
            sum((stats.skipped for stats in shard_stats), SkippedRowCounts()),
            HourCounts.merge_counts(stats.hours for stats in shard_stats),
        )
