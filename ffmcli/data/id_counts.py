"""Counts and value statistics of each (field, id) pair in a dataset."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ffmcli.data.chunk import Chunk
from ffmcli.errors import DataError
from ffmcli.kernels.hash_table import KeyIndexer
from ffmcli.system.threads import map_blocks

LOW, HIGH, SUM = range(3)
NO_VALUES = np.empty((0, 3))
MIXED_FORMATS_MESSAGE = "libffm rows and libsvm rows are mixed. Use one format for all rows."


class IdCounts(NamedTuple):
    fields: np.ndarray  # uint64
    ids: np.ndarray  # uint64
    counts: np.ndarray  # int64
    values: np.ndarray  # float64 [ids, 3]: LOW, HIGH and SUM; empty if every value is 1
    has_fields: bool

    @property
    def peaks(self) -> np.ndarray:
        """The maximum absolute value of each pair. It is empty if every value is 1."""
        return np.maximum(-self.values[:, LOW], self.values[:, HIGH], dtype=np.float32)

    def get_value_stats(self, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return `values[indices]`, computing it from the counts if every value is 1."""
        if len(self.values):
            return self.values[indices]
        counts = self.counts[indices]
        return np.column_stack([np.ones((len(counts), 2)), counts])

    @classmethod
    def from_chunk(cls, chunk: Chunk) -> "IdCounts":
        """Count the pairs of `chunk`, ignoring their values."""
        _, fields, ids, _ = chunk.entries
        return cls.merge(
            [cls(fields, ids, np.ones(len(ids), np.int64), NO_VALUES, chunk.has_fields)]
        )

    @classmethod
    def merge(cls, partial_counts: Sequence["IdCounts"]) -> "IdCounts":
        formats = {shard.has_fields for shard in partial_counts if len(shard.ids)}
        if len(formats) > 1:
            raise DataError(MIXED_FORMATS_MESSAGE)
        fields, ids, counts = (
            np.concatenate([shard[index] for shard in partial_counts]) for index in range(3)
        )
        field_indexer, pairs, values = KeyIndexer(), KeyIndexer(), NO_VALUES
        codes = pairs.assign_indices(ids, field_indexer.assign_indices(fields))
        if any(len(shard.values) for shard in partial_counts):
            values = np.tile([np.inf, -np.inf, 0], (len(pairs), 1))
            value_stats = np.concatenate([shard.get_value_stats() for shard in partial_counts])
            for column, combine in enumerate((np.minimum, np.maximum, np.add)):
                combine.at(values[:, column], codes, value_stats[:, column])
        totals = np.bincount(codes, counts, len(pairs)).astype(np.int64)
        return cls(field_indexer.keys[pairs.tags], pairs.keys, totals, values, all(formats))


def sum_by_group(groups: np.ndarray, counts: np.ndarray | None, group_count: int) -> np.ndarray:
    """Return `np.bincount` as int64, in parallel and without copying the arrays, for few groups."""

    def sum_block(block: slice) -> np.ndarray:
        return np.bincount(groups[block], None if counts is None else counts[block], group_count)

    return sum(map_blocks(sum_block, len(groups)), np.zeros(group_count)).astype(np.int64)
