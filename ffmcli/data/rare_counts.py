"""Counts of values that are still too rare for a feature. They accumulate over updates."""

from typing import NamedTuple, Self

import numpy as np

from ffmcli.kernels.hash_table import KeyIndexer

_MIN_CAPACITY = 10_000


class RareCounts(NamedTuple):
    """Keys and their counts, ordered from least to most recently seen."""

    keys: np.ndarray = np.empty(0, np.uint64)
    counts: np.ndarray = np.empty(0, np.int64)

    def accumulate_counts(
        self, keys: np.ndarray, counts: np.ndarray, min_count: int, feature_count: int
    ) -> tuple[np.ndarray, Self]:
        """Return the accumulated totals of `keys`, and the counts that remain below `min_count`.

        It retains at most as many keys as there are features, so that it stops growing when they
        do.
        """
        known = KeyIndexer()
        known.assign_indices(self.keys)
        indices = known.find_indices(keys)
        totals = counts + np.append(self.counts, 0)[indices]
        absent = np.delete(np.arange(len(self.keys)), indices[indices >= 0])
        rare = np.flatnonzero(totals < min_count)
        rare = rare[np.argsort(totals[rare], kind="stable")]
        latest = slice(-max(feature_count + len(keys) - len(rare), _MIN_CAPACITY), None)
        pairs = (self.keys, keys), (self.counts, totals)
        return totals, type(self)(
            *(np.append(old[absent], new[rare])[latest] for old, new in pairs)
        )

    def to_text(self) -> str:
        return " ".join(
            map(str, np.column_stack([self.keys.view(np.int64), self.counts]).ravel().tolist())
        )

    @classmethod
    def from_text(cls, text: str) -> Self:
        keys, counts = np.array(text.split(), np.int64).reshape(-1, 2).T.copy()
        return cls(keys.view(np.uint64), counts)
