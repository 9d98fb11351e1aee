"""Matching the keys of users and items between tables."""

import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from ffmcli.config.messages import quote_text, warn
from ffmcli.config.table_options import normalize_column_name
from ffmcli.data.chunk import concatenate_ranges
from ffmcli.kernels.hash_table import KeyIndexer
from ffmcli.kernels.ragged import Ragged
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.fields.vocabulary import DigestVocabulary, Vocabulary, hash_lines
from ffmcli.tables.read import arrow
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.cells import read_strings

_PADDING = re.compile(r"^(?:0+(?=\d)|'(?=[-+=@]))", re.MULTILINE)  # zeros, or a formula's escape
_MAX_COLLISIONS = 10  # with more, letter case or leading zeros are significant


class KeyColumn:
    """The keys that are known for one column: those of training, and `extra_keys`."""

    def __init__(self, name: str, schema: Schema, extra_keys: list[str] | None = None) -> None:
        self.name, self._extra_keys = name, extra_keys or []
        fields = (
            field
            for field in schema.fields
            if normalize_column_name(field.column_spec.column) == normalize_column_name(name)
        )
        self._field = next(fields, None)
        self.number_style = self._field.column_spec.number_style if self._field else ""

    def hash_cells(self, block: Block) -> np.ndarray:
        """Return a uint64 for each row's cell, which is equal for equal normalized values."""
        codes, values = block.get_cells(self.name, self.number_style)
        return values.keys[codes].view(np.uint64)

    def hash_texts(self, texts: list[str]) -> np.ndarray:
        codes, values = read_strings(texts, np.arange(len(texts)), ".", self.number_style)
        return values.keys[codes].view(np.uint64)

    def find_near_matches(self, block: Block) -> dict[int, str]:
        """Map the code of each unknown key to the only known key that it could be.

        The two differ in leading zeros, which pandas and spreadsheets drop, or in letter case.
        """
        values = block.get_cells(self.name, self.number_style).values
        unknown = np.flatnonzero(
            (self._known_keys.find_indices(values.keys) < 0) & ~values.is_missing
        )
        if not (len(unknown) and len(self._known_keys)):
            return {}
        fuzzy_hashes, names = self._fuzzy_index
        search_keys = _hash_fuzzy(values.text.tobytes().decode())[unknown]
        indices = np.searchsorted(fuzzy_hashes, search_keys)
        is_match = np.append(fuzzy_hashes, 0)[indices] == search_keys
        return dict(zip(unknown[is_match].tolist(), names[indices[is_match]], strict=True))

    @cached_property
    def _known_keys(self) -> Vocabulary:
        known = self._field.vocabulary if self._field and self._field.is_categorical else None
        known = Vocabulary() if known is None or isinstance(known, DigestVocabulary) else known
        if not self._extra_keys:
            return known
        values = read_strings(
            self._extra_keys, np.arange(len(self._extra_keys)), ".", self.number_style
        )
        names = dict.fromkeys([*known.names, *values.values.decode_texts()])
        return Vocabulary("\n".join([*names, ""]))

    @cached_property
    def _fuzzy_index(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted fuzzy hashes that belong to exactly one known key, and those keys."""
        text = self._known_keys.text
        keys, indices, counts = np.unique(_hash_fuzzy(text), return_index=True, return_counts=True)
        is_unique = (counts == 1) & (np.sum(counts > 1) < _MAX_COLLISIONS)
        return keys[is_unique], np.array(text.split("\n"), object)[indices[is_unique]]


class KeyRepair:
    """A filter for one table's blocks that replaces near matches with known keys. It warns once."""

    def __init__(self, column: KeyColumn) -> None:
        self._column, self._has_warned = column, False

    def hash_cells(self, block: Block) -> np.ndarray:
        """Return the hash of each row's key after the repair."""
        return self._column.hash_cells(self.repair_block(block))

    def repair_block(self, block: Block) -> Block:
        name = self._column.name
        if not len(block) or not (matches := self._column.find_near_matches(block)):
            return block
        codes = block.get_cells(name, self._column.number_style).codes
        first_rows = np.unique(codes, return_index=True)[1]
        texts = block.get_text(name).take(arrow.from_integers(first_rows)).to_pylist()
        if not self._has_warned:
            self._has_warned, (code, known) = True, next(iter(matches.items()))
            warn(
                f"{block.header.source}: some keys in column {quote_text(name)} differ from the "
                f"known ones in leading zeros or letter case, so {quote_text(texts[code])} counts "
                f"as {quote_text(known)}. Read and write such keys as text."
            )
        repaired = arrow.from_strings([matches.get(code, text) for code, text in enumerate(texts)])
        index, cells = block.header.get_index(name), repaired.take(arrow.from_integers(codes))
        return block.transform_rows(
            lambda rows: rows._replace(batch=rows.batch.set_column(index, "", cells))
        )


class ItemsByKey:
    """A multimap from a key, such as a user's, to item indices."""

    def __init__(self, batches: Iterable[tuple[np.ndarray, np.ndarray]] = ()) -> None:
        self._indexer = KeyIndexer()
        pairs = [
            self._indexer.assign_indices(keys).astype(np.int64) << 32 | items
            for keys, items in batches
        ]
        self._pairs = np.concatenate([np.empty(0, np.int64), *pairs])
        self._pairs.sort()

    def __len__(self) -> int:
        return len(self._pairs)

    def has_any_key(self, keys: np.ndarray) -> bool:
        return bool((self._indexer.find_indices(keys) >= 0).any())

    def get_items(self, keys: np.ndarray) -> Ragged:
        """Return the sorted item indices of each key, including duplicates."""
        indices = self._indexer.find_indices(keys)
        bounds = (np.searchsorted(self._pairs, bound << 32) for bound in (indices, indices + 1))
        starts, pair_indices = concatenate_ranges(*bounds)
        return Ragged(self._pairs[pair_indices] & 0xFFFFFFFF, starts)


def read_keys(block: Block, column: str, rows: np.ndarray | None = None) -> list[str]:
    """Return a column's cells as written. Spaces around the cells of delimited text are padding."""
    text = block.get_text(column)
    keys = (text if rows is None else text.take(arrow.from_integers(rows))).to_pylist()
    return [key.strip() for key in keys] if block.header.dialect else keys


def _hash_fuzzy(lines: str) -> np.ndarray:
    """Hash each line, ignoring letter case and leading zeros."""
    return hash_lines(_PADDING.sub("", lines.lower()))
