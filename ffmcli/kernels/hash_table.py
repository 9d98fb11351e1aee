"""A hash table, readable from kernels, that maps 64-bit keys to dense indices."""

from typing import NamedTuple, Self

import numpy as np

from ffmcli.kernels.intrinsics import (
    GOLDEN_RATIO_64,
    count_trailing_zeros,
    get_element,
    load_acquire,
    prefetch,
    set_element,
    shift_right,
    store_release,
    to_int64,
)
from ffmcli.kernels.jit import inline, kernel, method

_PREFETCH_MIN_KEYS, _PREFETCH_DISTANCE = 4096, 24  # a smaller table fits in the CPU cache
_BUCKET_WORDS = 8  # one cache line
_TAG_SPACING = 257  # slots between the same key with consecutive tags
_NO_TAGS = np.empty(0, np.uint32)


class KeyTable(NamedTuple):
    """An open-addressing map from (key, tag) to an index.

    A slot is two words: the key, then `tag << 32 | index + 1`, which is 0 if the slot is empty.
    Consecutive keys have consecutive home slots, so dense ids share cache lines and do not collide.
    A search probes the four slots of a bucket, and then rehashes to choose another bucket.
    """

    slots: np.ndarray  # int64 [2 * 2^bits]
    bits: int

    @classmethod
    def with_capacity(cls, key_count: int) -> Self:
        bits = max(3 * key_count // 2, 255).bit_length()
        words = np.zeros((2 << bits) + _BUCKET_WORDS, np.int64)
        start = -words.ctypes.data // words.itemsize % _BUCKET_WORDS
        return cls(words[start : start + (2 << bits)], bits)

    @method
    def get_home_slot(self, key: np.uint64, tag: int) -> int:
        offset = shift_right((to_int64(key) >> self.bits) * GOLDEN_RATIO_64, 32)
        return 2 * (to_int64(key) + offset + tag * _TAG_SPACING) & len(self.slots) - 1

    @method
    def probe_slots(self, key: np.uint64, tag: int) -> tuple[int, int]:
        """Return the slot and the index of `key` and `tag`, or an empty slot for them and -1.

        One other thread may insert keys concurrently.
        """
        return self.probe_from_slot(key, tag, self.get_home_slot(key, tag))

    @method
    def probe_from_slot(self, key: np.uint64, tag: int, slot: int) -> tuple[int, int]:
        """Do the work of `probe_slots`, given the home `slot`."""
        probe_count = 0
        while True:
            word = load_acquire(self.slots, slot + 1)
            if (word >> 32 == tag and get_element(self.slots, slot) == to_int64(key)) or not word:
                return slot, (word & 0xFFFFFFFF) - 1
            probe_count += 2
            slot = slot & -_BUCKET_WORDS | slot + 2 & _BUCKET_WORDS - 1
            if not probe_count & _BUCKET_WORDS - 1:
                mixed = (to_int64(key) + (tag << 40) + (probe_count << 24)) * GOLDEN_RATIO_64
                slot = 2 * shift_right(mixed, 64 - self.bits)

    @method
    def find_key_index(self, key: np.uint64, tag: int) -> int:
        """Return the index of `key` and `tag`, or -1."""
        return self.probe_slots(key, tag)[1]

    @method
    def fill_slot(self, slot: int, key: np.uint64, tag: int, index: int) -> None:
        set_element(self.slots, slot, to_int64(key))
        store_release(self.slots, slot + 1, tag << 32 | index + 1)


@inline
def wrap_key_table(slots: np.ndarray) -> KeyTable:
    return KeyTable(slots, count_trailing_zeros(len(slots)) - 1)


class _TaggedKeys(NamedTuple):
    keys: np.ndarray  # uint64
    tags: np.ndarray  # uint32, empty if all are 0

    @method
    def get_tagged_key(self, position: int) -> tuple[np.uint64, int]:
        tag = to_int64(get_element(self.tags, position)) if len(self.tags) else 0
        return get_element(self.keys, position), tag


@kernel
def _assign_indices(
    table: KeyTable, known: _TaggedKeys, key_count: int, new: _TaggedKeys, indices: np.ndarray
) -> tuple[int, int]:
    """Fill `indices` until `known` is full. Return the number of indices, and `key_count`."""
    for position in range(len(indices)):
        if key_count > _PREFETCH_MIN_KEYS and position + _PREFETCH_DISTANCE < len(indices):
            key, tag = new.get_tagged_key(position + _PREFETCH_DISTANCE)
            prefetch(table.slots, table.get_home_slot(key, tag))
        key, tag = new.get_tagged_key(position)
        slot, index = table.probe_slots(key, tag)
        if index < 0:
            if key_count == len(known.keys):
                return position, key_count
            index, key_count = key_count, key_count + 1
            known.keys[index], known.tags[index] = key, tag
            table.fill_slot(slot, key, tag, index)
        set_element(indices, position, index)
    return len(indices), key_count


@kernel
def _find_indices(table: KeyTable, keys: np.ndarray, indices: np.ndarray) -> None:
    for position in range(len(keys)):
        prefetch(
            table.slots,
            table.get_home_slot(keys[min(position + _PREFETCH_DISTANCE, len(keys) - 1)], 0),
        )
        indices[position] = table.find_key_index(keys[position], 0)


class KeyIndexer:
    """A mapping of keys to the indices 0, 1, 2... in order of first occurrence."""

    def __init__(self, key_count: int = 0) -> None:
        self.table = KeyTable.with_capacity(key_count)
        capacity = len(self.table.slots) // 3
        self._known = _TaggedKeys(np.empty(capacity, np.uint64), np.empty(capacity, np.uint32))
        self._key_count = 0

    def __len__(self) -> int:
        return self._key_count

    @property
    def keys(self) -> np.ndarray:
        return self._known.keys[: self._key_count]

    @property
    def tags(self) -> np.ndarray:
        return self._known.tags[: self._key_count]

    def assign_indices(self, keys: np.ndarray, tags: np.ndarray = _NO_TAGS) -> np.ndarray:
        """Return the uint32 index of each key, adding new ones. The tag is part of the key."""
        indices, initial_count, position = np.empty(len(keys), np.uint32), len(self), 0
        while True:
            remaining = _TaggedKeys(keys[position:], tags[position:])
            index_count, self._key_count = _assign_indices(
                self.table, self._known, self._key_count, remaining, indices[position:]
            )
            position += index_count
            if position == len(keys):
                return indices
            new_fraction = (len(self) - initial_count) / (position + 1)
            self._grow_table(2 * len(self) + int(new_fraction * (len(keys) - position)))

    def find_indices(self, keys: np.ndarray) -> np.ndarray:
        """Return the index of each untagged key, or -1 for an unknown key."""
        indices = np.empty(len(keys), np.int64)
        _find_indices(self.table, keys, indices)
        return indices

    def _grow_table(self, key_count: int) -> None:
        """Replace `table` only when the new one is complete, as other threads may be reading."""
        grown = KeyIndexer(key_count)
        grown.assign_indices(self.keys, self.tags)
        self.table, self._known = grown.table, grown._known
