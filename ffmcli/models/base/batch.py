"""The arguments of a model's kernel: a batch of rows, and the entries that one thread updates."""

from typing import NamedTuple

import numpy as np

from ffmcli.data.rows import Rows
from ffmcli.kernels.intrinsics import (
    float_from_bits,
    float_to_bits,
    get_element,
    set_element,
    to_int64,
)
from ffmcli.kernels.jit import inline, method

ENTRY_WORDS = 3
_POSITION_BITS = 20  # enough for a packed row of the maximum length
MAX_BATCH_SIZE = 1 << 32 - _POSITION_BITS


class RowBatch(NamedTuple):
    """The rows from `first` to `last` of a batch. Row r has the index `r - origin` in buffers."""

    rows: Rows
    first: int
    last: int
    origin: int
    scores: np.ndarray  # float32 [rows]: a kernel adds its terms
    # float32 [rows]: a kernel adds the squares of the vectors that are other vectors' gradients.
    # It is empty unless the optimizer is `backends.cpu.rowwise`.
    squared_norms: np.ndarray
    # float32 [rows]: the gradient of the loss with respect to each score; empty in prediction.
    score_gradients: np.ndarray
    saved: np.ndarray  # float32: what a row kernel's scoring leaves for its update
    scratch: np.ndarray  # float32 [Interactions.scratch_size]: thread-local and initially zero

    @method
    def get_score_gradient(self, row: int) -> np.float32:
        return get_element(self.score_gradients, row - self.origin)

    @method
    def get_first_entry(self, row: int) -> int:
        return to_int64(get_element(self.rows.starts, row * self.rows.group_count))


@inline
def add_to_element(array: np.ndarray, index: int, term: np.float32) -> None:
    set_element(array, index, get_element(array, index) + term)


class QueuedEntry(NamedTuple):
    feature: int
    value: np.float32
    row_index: int  # in the batch's buffers
    position: int  # within the row

    @method
    def write_words(self, words: np.ndarray, offset: int) -> None:
        set_element(words, offset, self.feature)
        set_element(words, offset + 1, float_to_bits(self.value))
        set_element(words, offset + 2, self.row_index << _POSITION_BITS | self.position)


class EntryQueue(NamedTuple):
    """The entries of a batch whose features belong to `owner`, in row order."""

    words: np.ndarray  # uint32
    start: int
    end: int
    owner: int
    owner_count: int

    @method
    def get_offsets(self) -> range:
        return range(self.start, self.end, ENTRY_WORDS)

    @method
    def get_entry(self, offset: int) -> QueuedEntry:
        location = to_int64(get_element(self.words, offset + 2))
        return QueuedEntry(
            to_int64(get_element(self.words, offset)),
            float_from_bits(get_element(self.words, offset + 1)),
            location >> _POSITION_BITS,
            location & (1 << _POSITION_BITS) - 1,
        )

    @method
    def get_prefetch_feature(self, offset: int) -> int:
        """Return the feature of an entry that is processed soon after the one at `offset`."""
        return to_int64(
            get_element(self.words, min(offset + 16 * ENTRY_WORDS, self.end - ENTRY_WORDS))
        )
