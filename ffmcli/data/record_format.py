"""The storage format of a row: a record of 32-bit words.

A record has a header, the label, the weight, an optional time, a fixed-width code for each entry's
(field, id) pair, and the values unless all are 1.
"""

from typing import Any, NamedTuple

import numpy as np

from ffmcli.kernels.intrinsics import (
    float_from_bits,
    float_to_bits,
    get_element,
    load_two_words,
    set_element,
    to_int64,
)
from ffmcli.kernels.jit import inline, kernel, method

HEADER_WORDS = 3
PADDING = 1  # words that reading the last code may touch beyond a record


class Record(NamedTuple):
    words: np.ndarray
    start: int
    entry_count: int
    bits: int
    has_values: bool
    is_ordered: bool  # whether its fields are strictly increasing
    has_time: bool

    @method
    def get_label(self) -> np.float32:
        return float_from_bits(get_element(self.words, self.start + 1))

    @method
    def get_weight(self) -> np.float32:
        return float_from_bits(get_element(self.words, self.start + 2))

    @method
    def get_time(self) -> float:
        if not self.has_time:
            return np.nan
        return np.int64(load_two_words(self.words, self.start + HEADER_WORDS)).view(np.float64)

    @method
    def get_code(self, index: int) -> int:
        bit = index * self.bits
        word = load_two_words(
            self.words, self.start + HEADER_WORDS + 2 * self.has_time + (bit >> 5)
        )
        return word >> (bit & 31) & (1 << self.bits) - 1

    @method
    def get_value(self, index: int) -> np.float32:
        if not self.has_values:
            return np.float32(1)
        return float_from_bits(
            get_element(self.words, self.get_end_offset() - self.entry_count + index)
        )

    @method
    def compute_hash(self, code_keys: np.ndarray) -> int:
        """Return an order-independent hash of the entries, given the hash of each code."""
        key = 0
        for index in range(self.entry_count):
            code_key = get_element(code_keys, self.get_code(index))
            key += code_key * (2 * to_int64(float_to_bits(self.get_value(index))) + 1)
        return key

    @method
    def get_end_offset(self) -> int:
        return self.start + count_record_words(
            self.entry_count, self.bits, self.has_values, self.has_time
        )


@inline
def read_record(words: np.ndarray, start: int) -> Record:
    header = to_int64(get_element(words, start))
    return Record(
        words, start, header >> 8, header >> 3 & 31, header & 1 > 0, header & 2 > 0, header & 4 > 0
    )


def read_entry_counts(words: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the entry count of the record at each offset in `starts`."""
    return words[starts] >> 8


@inline
def count_record_words(entry_count: Any, bits: int, has_values: bool, has_time: bool) -> Any:
    return HEADER_WORDS + 2 * has_time + (entry_count * bits + 31 >> 5) + entry_count * has_values


class CodedRows(NamedTuple):
    starts: np.ndarray  # as in `Entries`
    codes: np.ndarray  # uint32 [entries]
    values: np.ndarray  # float32 [entries], or empty if all are 1
    is_ordered: np.ndarray  # bool [rows]


@kernel
def write_records(
    rows: CodedRows, labels_and_weights: np.ndarray, times: np.ndarray, bits: int, words: np.ndarray
) -> None:
    """Serialize `rows` into `words`. `times` may be empty."""
    offset, has_values, has_time = 0, len(rows.values) > 0, len(times) > 0
    for row in range(len(rows.starts) - 1):
        first, end = rows.starts[row], rows.starts[row + 1]
        words[offset] = (
            (end - first) << 8 | bits << 3 | 4 * has_time | 2 * rows.is_ordered[row] | has_values
        )
        words[offset + 1], words[offset + 2] = (
            float_to_bits(labels_and_weights[0, row]),
            float_to_bits(labels_and_weights[1, row]),
        )
        offset += HEADER_WORDS
        if has_time:
            time = np.float64(times[row]).view(np.int64)
            words[offset], words[offset + 1] = time, time >> 32
            offset += 2
        bit_buffer = buffered_bits = 0
        for entry in range(first, end):
            bit_buffer, buffered_bits = (
                bit_buffer | to_int64(get_element(rows.codes, entry)) << buffered_bits,
                buffered_bits + bits,
            )
            set_element(words, offset, bit_buffer)
            offset, bit_buffer, buffered_bits = (
                offset + (buffered_bits >> 5),
                bit_buffer >> (buffered_bits & 32),
                buffered_bits & 31,
            )
        if buffered_bits:
            set_element(words, offset, bit_buffer)
            offset += 1
        for entry in range(first, end if has_values else first):
            set_element(words, offset, float_to_bits(get_element(rows.values, entry)))
            offset += 1
