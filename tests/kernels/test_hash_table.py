"""Tests of the hash table against a dict."""

import numpy as np
import pytest

from ffmcli.kernels.hash_table import KeyIndexer


@pytest.mark.parametrize("stride", [1, 1000, 2**12, 2**32, 0x9E3779B97F4A7C15])
@pytest.mark.parametrize("tag_count", [1, 300])
def test_indices_follow_first_occurrence(stride, tag_count):
    random = np.random.default_rng(0)
    keys = random.integers(60_000 // tag_count, size=100_000, dtype=np.uint64) * np.uint64(stride)
    tags = random.integers(tag_count, size=len(keys), dtype=np.uint32)
    indexer, expected = KeyIndexer(), {}
    for batch in np.split(np.arange(len(keys)), [0, 7, 1000, 1001, 50_000]):
        pairs = zip(keys[batch].tolist(), tags[batch].tolist(), strict=True)
        indices = indexer.assign_indices(keys[batch], tags[batch])
        assert indices.tolist() == [expected.setdefault(pair, len(expected)) for pair in pairs]
    queries = np.append(keys, keys + np.uint64(1))
    assert indexer.find_indices(queries).tolist() == [
        expected.get((key, 0), -1) for key in queries.tolist()
    ]
