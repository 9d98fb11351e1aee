"""Min-heaps that retain the top-k items of each context while scores arrive in blocks."""

from typing import NamedTuple, Self

import numpy as np

from ffmcli.kernels.jit import inline, kernel, method
from ffmcli.kernels.ragged import Ragged, find_sorted_index, get_subarray
from ffmcli.kernels.vector import LANES, clip, load_vector, splat, sum_lanes

SCAN_WIDTH = 4 * LANES  # the number of scores compared with the heap's minimum at once


class TopK(NamedTuple):
    """A min-heap for each context. On equal scores, the higher item index ranks lower."""

    items: np.ndarray  # int64 [contexts, k]: -1 in empty slots
    scores: np.ndarray  # float32 [contexts, k]
    excluded: Ragged  # the sorted excluded items of each context; no rows if there are none

    @classmethod
    def allocate_heaps(cls, context_count: int, k: int, excluded: Ragged) -> Self:
        shape = context_count, k
        return cls(np.full(shape, -1), np.full(shape, -np.inf, np.float32), excluded)

    @method
    def push_scores(self, row: int, scores: np.ndarray, first_item: int, item_count: int) -> None:
        """Push `item_count` consecutive items. `scores` is padded to a multiple of SCAN_WIDTH."""
        heap_items, heap_scores = self.items[row], self.scores[row]
        has_exclusions = len(self.excluded.starts) > 1
        excluded = get_subarray(self.excluded, row) if has_exclusions else self.excluded.items
        for start in range(0, item_count, SCAN_WIDTH):
            excess, min_score = splat(0.0), heap_scores[0]
            for index in range(start, start + SCAN_WIDTH, LANES):
                excess += clip(load_vector(scores, index) - min_score, 0.0, np.inf)
            if sum_lanes(excess) == 0:
                continue
            for index in range(start, min(start + SCAN_WIDTH, item_count)):
                item = first_item + index
                if scores[index] > heap_scores[0] and find_sorted_index(excluded, item) < 0:
                    _replace_root(heap_items, heap_scores, len(heap_scores), item, scores[index])


@inline
def _replace_root(
    items: np.ndarray, scores: np.ndarray, heap_size: int, item: int, score: float
) -> None:
    """Replace the heap's minimum with `item`, and sift it down."""
    parent = 0
    while 2 * parent + 1 < heap_size:
        child = 2 * parent + 1
        if child + 1 < heap_size:
            child += (scores[child + 1], items[child]) < (scores[child], items[child + 1])
        if (score, items[child]) <= (scores[child], item):
            break
        items[parent], scores[parent], parent = items[child], scores[child], child
    items[parent], scores[parent] = item, score


@kernel
def push_scores(
    top_k: TopK, row: int, scores: np.ndarray, first_item: int, item_count: int
) -> None:
    top_k.push_scores(row, scores, first_item, item_count)


@kernel
def sort_heaps(top_items: np.ndarray, top_scores: np.ndarray) -> None:
    """Sort each row's heap in place, by descending score."""
    for row in range(len(top_items)):
        items, scores = top_items[row], top_scores[row]
        for heap_size in range(len(items) - 1, 0, -1):
            item, score = items[heap_size], scores[heap_size]
            items[heap_size], scores[heap_size] = items[0], scores[0]
            _replace_root(items, scores, heap_size, item, score)
