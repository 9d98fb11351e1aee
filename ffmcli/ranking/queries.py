"""Held-out positives as ranking queries: contexts, each with its relevant items."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from ffmcli.config.settings import RANKING
from ffmcli.data.chunk import Entries
from ffmcli.kernels.hash_table import KeyIndexer
from ffmcli.losses.metrics import ScoredRows
from ffmcli.ranking.items import EncodedItems
from ffmcli.ranking.keys import ItemsByKey
from ffmcli.tables.encode.derived import PartialRows
from ffmcli.tables.read.cells import hash_keys


class PositiveBatch(NamedTuple):
    """A batch of positive rows."""

    contexts: Entries
    query_keys: np.ndarray  # uint64: rows with equal keys form a query, with the first's context
    users: np.ndarray  # uint64
    items: np.ndarray  # int64: catalog indices; those of unknown items exceed the catalog


def hash_contexts(rows: PartialRows, users: np.ndarray) -> np.ndarray:
    """Return a hash of each row's user and context."""
    (starts, _, ids, values), inputs = rows
    words = ids.view(np.int64) ^ values.view(np.uint32).astype(np.int64) << 32
    sums = np.cumsum(np.append(np.uint64(0), hash_keys(words, 1, 63)))
    keys = np.diff(sums[starts]) + hash_keys(users.view(np.int64), 2, 63)
    for salt, column in enumerate(inputs.T, 3):  # trees distinguish the values within a bin
        keys += hash_keys(column.copy().view(np.int64), salt, 63)
    return keys


def assign_key_indices(indexer: KeyIndexer, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each row's key, and the first row of each key new to `indexer`."""
    previous_count, indices = len(indexer), indexer.assign_indices(keys).astype(np.int64)
    distinct_indices, first_rows = np.unique(indices, return_index=True)
    return indices, first_rows[distinct_indices >= previous_count]


def find_last_rows(keys: np.ndarray) -> np.ndarray:
    """Return the index of the last row of each distinct key, in key order."""
    return len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]


class Queries(NamedTuple):
    contexts: PartialRows
    users: np.ndarray
    relevant_pairs: np.ndarray  # int64, sorted: query index << 32 | item index

    @classmethod
    def from_batches(cls, batches: Iterable[PositiveBatch]) -> Self:
        indexer, contexts, users, pairs = KeyIndexer(), [], [], []
        for batch in batches:
            query_indices, new_rows = assign_key_indices(indexer, batch.query_keys)
            contexts.append(batch.contexts.take_rows(new_rows))
            users.append(batch.users[new_rows])
            pairs.append(query_indices << 32 | batch.items)
        rows = PartialRows.from_entries(Entries.concatenate(contexts))
        return cls(rows, np.concatenate(users), np.unique(np.concatenate(pairs)))

    def select_queries(self, indices: np.ndarray) -> "Queries":
        """Return the queries at `indices`, which must be increasing."""
        pairs = self.relevant_pairs[np.isin(self.relevant_pairs >> 32, indices)]
        pairs = np.searchsorted(indices, pairs >> 32) << 32 | pairs & 0xFFFFFFFF
        return Queries(self.contexts.take_rows(indices), self.users[indices], pairs)

    def score_rankings(
        self, items: EncodedItems, seen: ItemsByKey, k: int, threads: int | None
    ) -> ScoredRows:
        """Return a row for each item that is relevant or in the top `k`, with the score -rank."""
        results = items.iter_top_k(self.contexts, self.users, seen, k, threads)
        top_items = np.concatenate([top_k.items for top_k in results])
        padding = k - top_items.shape[1]  # items missing from a short list must rank beyond k
        top_items = np.pad(top_items, [(0, 0), (0, padding)], constant_values=-1)
        queries, ranks = np.indices(top_items.shape).reshape(2, -1)
        pairs = queries << 32 | top_items.ravel()
        missed = self.relevant_pairs[~np.isin(self.relevant_pairs, pairs)] >> 32
        labels = np.append(np.isin(pairs, self.relevant_pairs), np.ones(len(missed)))
        scores = -np.append(ranks, np.full(len(missed), float(k)))
        return ScoredRows(RANKING, scores, labels, np.ones(len(labels)), np.append(queries, missed))
