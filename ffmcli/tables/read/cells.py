"""Dictionary encoding of a column: its distinct values and a code for each row.

Most columns have many repeated values, so later steps process each distinct value only once.
"""

import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffmcli.kernels.hash_table import KeyTable
from ffmcli.kernels.intrinsics import get_element, hash_splitmix64, load_eight_bytes, set_element
from ffmcli.kernels.jit import inline, kernel
from ffmcli.tables.read import arrow
from ffmcli.tables.read.normalization import (
    MAX_GROWTH_BYTES,
    NUMBER_STYLES,
    is_normalized_word,
    normalize_cell,
)

NEWLINE = 10
DIGEST_MASK = 2**53 - 1
_Spans = tuple[np.ndarray, np.ndarray, np.ndarray]  # a padded text, starts and ends
_PADDING = 8  # text is hashed eight bytes at a time, which reads past its end


class Values(NamedTuple):
    """Normalized values. Value v is `text[starts[v]:starts[v + 1]]` without the final newline."""

    text: np.ndarray  # uint8
    starts: np.ndarray  # int64 [values + 1]
    keys: np.ndarray  # int64 [values], a hash of the text
    numbers: np.ndarray  # float64 [values], NaN for non-numeric values
    counts: np.ndarray  # int64 [values], the number of rows with the value

    @property
    def lengths(self) -> np.ndarray:
        """Return the length of each value in bytes."""
        return self.starts[1:] - self.starts[:-1] - 1

    @property
    def is_missing(self) -> np.ndarray:
        return self.lengths == 0

    def decode_texts(self) -> list[str]:
        """Return the text of each value."""
        return self.text.tobytes().decode().split("\n")[:-1]


class Cells(NamedTuple):
    """A column whose row r has value `codes[r]`. Values are in order of first appearance.

    Two raw strings that normalize to one value have different codes but the same text and key.
    """

    codes: np.ndarray  # integers [rows]
    values: Values

    def decode_cell(self, row: int) -> str:
        start, end = self.values.starts[self.codes[row] :][:2]
        return self.values.text[start : end - 1].tobytes().decode()

    def take_rows(self, codes: np.ndarray) -> "Cells":
        """Return the column whose row r equals row `codes[r]` of this one."""
        codes = self.codes[codes]
        counts = np.bincount(codes, minlength=len(self.values.keys))
        return Cells(codes, self.values._replace(counts=counts))


def read_cells(array: pa.Array, decimal: str = ".", style: str = "") -> Cells:
    """Read an Arrow column of any type. For primitive types, format only the distinct values."""
    if pa.types.is_primitive(array.type) and not pa.types.is_float16(array.type):
        encoded = pc.dictionary_encode(array, null_encoding="encode")
        distinct = read_cells(arrow.convert_to_text(encoded.dictionary))
        return distinct.take_rows(arrow.to_integers(encoded.indices))
    if array.null_count or array.type != pa.string():
        array = arrow.convert_to_text(array)
    bounds = arrow.get_offsets(array).astype(np.int64)
    bounds -= bounds[0]
    cells = read_spans(arrow.get_text_bytes(array), bounds[:-1], bounds[1:], decimal, style)
    normalized_text = cells.values.text
    if normalized_text.max(initial=0) < 128 or unicodedata.is_normalized(
        "NFKC", str(normalized_text.data, "utf-8")
    ):
        return cells
    _, first_rows = np.unique(cells.codes, return_index=True)
    distinct = array.take(arrow.from_integers(first_rows)).to_pylist()
    return read_strings(distinct, cells.codes, decimal, style)


def read_strings(
    strings: list[str], rows: np.ndarray, decimal: str = ".", style: str = ""
) -> Cells:
    """Read the column whose row r holds `strings[rows[r]]`.

    Accents, full-width digits and no-break spaces are normalized to Unicode's NFKC form.
    """
    encoded = [unicodedata.normalize("NFKC", text).encode(errors="replace") for text in strings]
    bounds = np.cumsum([0, *map(len, encoded)])
    text = np.frombuffer(b"".join(encoded), np.uint8)
    return read_spans(text, bounds[rows], bounds[rows + 1], decimal, style)


def read_spans(
    text: np.ndarray, starts: np.ndarray, ends: np.ndarray, decimal: str, style: str = ""
) -> Cells:
    """Read the column whose row r holds `text[starts[r]:ends[r]]`."""
    row_count, spans = len(starts), (pad_text(text), starts, ends)
    codes, distinct = np.empty(row_count, np.int32), np.empty((3, row_count), np.int64)
    value_count, byte_count = _find_distinct(
        spans, KeyTable.with_capacity(row_count), codes, distinct
    )
    output = np.empty(2 * byte_count + (value_count + 1) * MAX_GROWTH_BYTES + _PADDING, np.uint8)
    first_rows, keys, counts = distinct[:, :value_count].copy()
    values = Values(
        output, np.empty(value_count + 1, np.int64), keys, np.empty(value_count), counts
    )
    thousands_separator = ord("," if decimal == "." else ".")
    _normalize_values(spans, first_rows, (thousands_separator, NUMBER_STYLES.index(style)), values)
    return Cells(codes, values._replace(text=output[: values.starts[-1]].copy()))


def pad_text(text: np.ndarray) -> np.ndarray:
    """Return a copy of `text` with the trailing padding that `hash_text` reads."""
    copy = np.empty(len(text) + _PADDING, np.uint8)
    copy[: len(text)] = text
    return copy


def compute_digests(keys: np.ndarray) -> np.ndarray:
    """Return 53-bit ids for values whose text is not stored. They are exact as JSON doubles."""
    return keys.view(np.int64) & DIGEST_MASK


def hash_keys(keys: np.ndarray, salt: int, bits: int) -> np.ndarray:
    """Return a hash below `2**bits` for each key, which depends only on the key and `salt`."""
    hashes = np.empty(len(keys), np.uint64)
    _hash_salted_keys(keys, salt, (1 << bits) - 1, hashes)
    return hashes


@inline
def hash_text(text: np.ndarray, start: int, end: int) -> int:
    """Return a 64-bit hash. It must not change: saved schemas with hashing or trees use it."""
    key = (end - start + 1) * 0x2545F4914F6CDD1D
    while end - start > 8:
        key = hash_splitmix64(key ^ load_eight_bytes(text, start))
        start += 8
    half_shift = 4 * (end - start)  # a single shift by 64 bits is undefined
    return hash_splitmix64(
        key ^ load_eight_bytes(text, start) & (1 << half_shift << half_shift) - 1
    )


@inline
def hash_salted_key(key: int, salt: int, mask: int) -> int:
    return hash_splitmix64(key ^ salt) & mask


@kernel
def _hash_salted_keys(keys: np.ndarray, salt: int, mask: int, hashes: np.ndarray) -> None:
    for i in range(len(keys)):
        hashes[i] = hash_salted_key(keys[i], salt, mask)


@kernel
def _find_distinct(
    spans: _Spans, table: KeyTable, codes: np.ndarray, distinct: np.ndarray
) -> tuple[int, int]:
    """Fill `codes`, and store the first row, key and count of each code in `distinct`.

    Return the number of distinct values and their total length in bytes.
    """
    (text, starts, ends), first_rows, keys, counts = spans, distinct[0], distinct[1], distinct[2]
    value_count = byte_count = 0
    for row in range(len(starts)):
        key = hash_text(text, starts[row], ends[row])
        slot, code = table.probe_slots(np.uint64(key), 0)
        if code < 0:
            code, value_count = value_count, value_count + 1
            byte_count += ends[row] - starts[row]
            first_rows[code], keys[code], counts[code] = row, key, 0
            table.fill_slot(slot, np.uint64(key), 0, code)
        codes[row] = code
        set_element(counts, code, get_element(counts, code) + 1)
    return value_count, byte_count


@kernel
def _normalize_values(
    spans: _Spans, first_rows: np.ndarray, rules: tuple[int, int], values: Values
) -> None:
    text, starts, ends = spans
    offset = values.starts[0] = 0
    for code in range(len(values.keys)):
        start, stop = starts[first_rows[code]], ends[first_rows[code]]
        if is_normalized_word(text, start, stop):  # the text is unchanged, so its key is too
            end, values.numbers[code] = offset + stop - start, np.nan
            for i in range(stop - start):
                set_element(values.text, offset + i, get_element(text, start + i))
        else:
            end, values.numbers[code] = normalize_cell(
                text, start, stop, rules, values.text, offset
            )
            values.keys[code] = hash_text(values.text, offset, end)
        values.text[end] = NEWLINE
        offset = values.starts[code + 1] = end + 1
