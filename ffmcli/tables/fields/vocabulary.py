"""The values of a column, indexed in order of first appearance.

A value is identified by the 64-bit hash of its text. Among ten million values, the probability of
any collision is three in a million.
"""

from functools import cached_property
from itertools import compress

import numpy as np

from ffmcli.data.rare_counts import RareCounts
from ffmcli.kernels.hash_table import KeyIndexer
from ffmcli.kernels.jit import kernel
from ffmcli.tables.read.cells import (
    DIGEST_MASK,
    NEWLINE,
    Values,
    compute_digests,
    hash_text,
    pad_text,
    read_strings,
)

_MAX_CASE_INSENSITIVE_VALUES = 100_000  # a column with more values holds ids


class Vocabulary:
    """An immutable list of values. It is stored as one string, which is fast for millions."""

    key_mask = -1  # the bits of a key that are compared

    def __init__(self, text: str = "") -> None:
        self.text = text  # a newline ends each value
        self._size = text.count("\n")

    def __len__(self) -> int:
        return self._size

    @property
    def names(self) -> list[str]:
        return self.text.split("\n")[:-1]

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.text,)

    def find_indices(self, keys: np.ndarray) -> np.ndarray:
        """Return the index of each key's value, or -1."""
        return self.indexer.find_indices((keys.view(np.int64) & self.key_mask).view(np.uint64))

    def append_values(self, text: str) -> "Vocabulary":
        return Vocabulary(self.text + text)

    def filter_values(self, is_retained: np.ndarray) -> "Vocabulary":
        lines = compress(self.names, is_retained.tolist())
        return type(self)("".join(f"{line}\n" for line in lines))

    def to_digests(self) -> "DigestVocabulary":
        """Return a vocabulary with the same indices that stores digests instead of text."""
        return DigestVocabulary().append_values(self.text)

    @cached_property
    def indexer(self) -> KeyIndexer:
        indexer = KeyIndexer()
        indexer.assign_indices(self._compute_keys().view(np.uint64))
        return indexer

    def _compute_keys(self) -> np.ndarray:
        return hash_lines(self.text)

    @cached_property
    def lowercase_index(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted lowercase keys that one value has, and its index; empty if many collide."""
        text = self.text.lower() if self._size <= _MAX_CASE_INSENSITIVE_VALUES else ""
        keys, indices, counts = np.unique(hash_lines(text), return_index=True, return_counts=True)
        is_unique = (counts == 1) & (np.sum(counts > 1) < 10)
        return keys[is_unique], indices[is_unique]

    @cached_property
    def numeric_index(self) -> tuple[np.ndarray, np.ndarray]:
        """The values that are finite numbers, sorted, and their indices."""
        codes, values = read_strings(self.names, np.arange(self._size))
        numbers = values.numbers[codes]
        indices = np.argsort(numbers)
        indices = indices[np.isfinite(numbers[indices])]
        return numbers[indices], indices


class DigestVocabulary(Vocabulary):
    """A vocabulary that stores a digest such as `#123` instead of each value."""

    key_mask = DIGEST_MASK

    def append_values(self, text: str) -> "DigestVocabulary":
        return DigestVocabulary(
            self.text + "".join(map("#{}\n".format, compute_digests(hash_lines(text)).tolist()))
        )

    def to_digests(self) -> "DigestVocabulary":
        return self

    def _compute_keys(self) -> np.ndarray:
        return np.array(self.text.replace("#", "").split(), np.int64)


def hash_lines(lines: str) -> np.ndarray:
    """Return the int64 hash of each newline-terminated line."""
    text = np.frombuffer(lines.encode(errors="replace"), np.uint8)
    ends = np.flatnonzero(text == NEWLINE)
    keys = np.empty(len(ends), np.int64)
    _fill_line_hashes(pad_text(text), ends, keys)
    return keys


class ValueCounter:
    """A counter of a column's values, block by block."""

    def __init__(self) -> None:
        self._indexer, self._counts = KeyIndexer(), np.zeros(0, np.int64)
        self.spellings: dict[str, str] = {}
        self._texts = [np.empty(0, np.uint8)]  # the new values of each block

    def add_values(self, values: Values) -> None:
        known_count = len(self._indexer)
        indices = self._indexer.assign_indices(values.keys.view(np.uint64))
        if len(self._indexer) > len(self._counts):
            self._counts = np.pad(self._counts, (0, len(self._indexer)))
        text = np.empty_like(values.text)
        if length := _count_values(values, indices, known_count, self._counts, text):
            self._texts.append(text[:length].copy())

    def extend_vocabulary(
        self, known: Vocabulary, min_count: int, rare: RareCounts
    ) -> tuple[Vocabulary, RareCounts]:
        """Return `known` plus the new values that reach `min_count`, and the others' counts."""
        text = np.concatenate(self._texts)
        lengths = np.diff(np.flatnonzero(text == NEWLINE), prepend=-1)
        is_retained = lengths > 1  # excludes the missing value
        if len(known):
            is_retained &= known.find_indices(self._indexer.keys) < 0
        if min_count > 1:
            keys = compute_digests(self._indexer.keys[is_retained]).view(np.uint64)
            counts = self._counts[: len(is_retained)]
            totals, rare = rare.accumulate_counts(keys, counts[is_retained], min_count, len(known))
            is_retained[is_retained] = totals >= min_count
        if not is_retained.all():
            text = text[np.repeat(is_retained, lengths)]
        return known.append_values(text.tobytes().decode()), rare


@kernel
def _fill_line_hashes(text: np.ndarray, ends: np.ndarray, keys: np.ndarray) -> None:
    for line in range(len(ends)):
        keys[line] = hash_text(text, ends[line - 1] + 1 if line else 0, ends[line])


@kernel
def _count_values(
    values: Values, indices: np.ndarray, known_count: int, counts: np.ndarray, text: np.ndarray
) -> int:
    """Add to `counts`, and write the new values to `text`. Return the length of that text."""
    length = 0
    for value_index, index in enumerate(indices):
        counts[index] += values.counts[value_index]
        if index == known_count:
            known_count += 1
            for offset in range(values.starts[value_index], values.starts[value_index + 1]):
                text[length] = values.text[offset]
                length += 1
    return length
