"""The interface of the field types that read a column."""

import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow.compute as pc

from ffmcli.config.messages import format_setting, quote_text
from ffmcli.config.table_options import REFIT_HINT
from ffmcli.data.rare_counts import RareCounts
from ffmcli.errors import DataError
from ffmcli.kernels.jit import inline
from ffmcli.kernels.ragged import find_indices
from ffmcli.tables.fields.column_spec import ColumnSpec
from ffmcli.tables.fields.onnx.graph import GraphBuilder, Tensor, where
from ffmcli.tables.fields.onnx.text import GraphCells, map_lowercase, match_values
from ffmcli.tables.fields.slots import (
    FIRST_NUMERIC_SLOT,
    MISSING_SLOT,
    OTHER_NAME,
    OTHER_SLOT,
    FallbackRule,
    SlotRule,
    fill_fallback_slots,
    fill_slots,
)
from ffmcli.tables.fields.validation import check_type, check_valid
from ffmcli.tables.fields.vocabulary import DigestVocabulary, Vocabulary, hash_lines
from ffmcli.tables.read import arrow
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.cells import Values, compute_digests
from ffmcli.tables.read.records import CONTAINER_TYPES, SCALAR_TYPES, format_cell

FIELD_END, ITEM_END = "\0", "\1"  # the delimiters in the text of a single row


class UnsupportedRowError(Exception):
    """The single-row encoder cannot encode this row, so it must be read as a table."""


class BlockEntries(NamedTuple):
    """The entries of one field in a block."""

    ids: np.ndarray
    values: np.ndarray | None = None  # None if every value is 1
    lengths: np.ndarray | None = None  # entries per row; None if every row has one


class RowItems(NamedTuple):
    """The parsed items of a single row. Each array has one element per item."""

    keys: np.ndarray  # int64: the hash of the normalized text
    numbers: np.ndarray  # float64: NaN if the item is not a number
    is_missing: np.ndarray  # bool
    values: np.ndarray  # float32: the value of the item's entry, or 0 if it has no entry


@dataclass(kw_only=True)
class Field(ABC):
    """A field that reads one column. By default, each row has one entry with the value 1."""

    kind: ClassVar[str]  # the type's name in files
    roles: ClassVar[tuple[str, ...]]  # the table options that declare a column of this type
    is_categorical: ClassVar[bool] = False  # whether each cell is one category
    is_numeric: ClassVar[bool] = False  # whether the slot or the value follows from a number
    is_list: ClassVar[bool] = False  # whether a row can have several entries
    has_amounts: ClassVar[bool] = False  # whether each item of a list has its own amount
    can_be_crossed: ClassVar[bool] = True  # whether each row has exactly one entry, of value 1

    column_spec: ColumnSpec = dataclasses.field(kw_only=False)
    vocabulary: Vocabulary = dataclasses.field(default_factory=Vocabulary)
    # The lower bound of each bin after the first.
    edges: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0))
    min_count: int = 1
    is_hashed: bool = False  # whether values are hashed to ids, without a vocabulary
    missing_fraction: float = np.nan  # of the rows that the schema was fitted on
    is_ordered: bool = False  # whether an unseen number maps to the nearest known one
    ignores_case: bool = False  # whether an unseen `ua` maps to a known `UA`
    rare: RareCounts = dataclasses.field(default_factory=RareCounts)  # keyed by digest
    spellings: dict[str, str] = dataclasses.field(default_factory=dict)  # see `spellings.py`
    is_transient: bool = False  # whether each value occurs in one burst, like invoice numbers

    @property
    def name(self) -> str:
        return ".".join(filter(None, (self.column_spec.column, self.column_spec.date_component)))

    @property
    def type_name(self) -> str:
        """The name of the column's type in messages."""
        return self.kind

    @property
    def is_counted(self) -> bool:
        """Whether fitting counts the column's values to build the vocabulary."""
        return not (self.is_numeric or self.is_hashed)

    @property
    def is_empty(self) -> bool:
        """Whether every cell so far was missing, so that the type is still provisional."""
        return (
            self.missing_fraction == 1
            and not len(self.vocabulary)
            and not self.column_spec.date_component
        )

    @property
    def first_value_slot(self) -> int:
        """The slot of the first value in the vocabulary."""
        return FIRST_NUMERIC_SLOT + self.is_numeric + len(self.edges)

    @property
    def size(self) -> int:
        return self.first_value_slot + len(self.vocabulary)

    @property
    def fallback_rule(self) -> FallbackRule:
        empty, offset = (np.empty(0, np.int64),) * 2, self.first_value_slot
        keys, key_indices = self.vocabulary.lowercase_index if self.ignores_case else empty
        numbers, number_indices = self.vocabulary.numeric_index if self.is_ordered else empty
        midpoints = np.nextafter(numbers[:-1] / 2 + numbers[1:] / 2, np.inf)
        return FallbackRule(keys, key_indices + offset, midpoints, number_indices + offset)

    def replace_vocabulary(self, vocabulary: Vocabulary, spellings: dict[str, str]) -> "Field":
        """Return a copy with `vocabulary` and those of `spellings` whose values are in it."""
        if spellings:
            indices = vocabulary.find_indices(hash_lines("\n".join([*spellings.values(), ""])))
            spellings = dict(compress(spellings.items(), indices >= 0))
        return dataclasses.replace(self, vocabulary=vocabulary, spellings=spellings)

    def list_slot_names(self) -> list[str]:
        return [OTHER_NAME, "(missing)", *self._list_numeric_names(), *self.vocabulary.names]

    def _list_numeric_names(self) -> list[str]:
        return []

    @abstractmethod
    def format_summary(self) -> str:
        """Return a short description of the field for messages."""

    def _format_value_count(self, noun: str = "value") -> str:
        count = len(self.vocabulary)
        threshold = f" seen {self.min_count} times or more" * (self.min_count > 1)
        return "hashed" if self.is_hashed else f"{count:,} {noun}{'s' * (count != 1)}{threshold}"

    def get_value_prior(self, entries_per_row: float) -> tuple[int | None, float, bool] | None:
        """Return a slot (None for all), the mean value of its entries, and whether that varies.

        The result is None if every entry has the value 1.
        """
        return None

    # The Arrow encoder

    def encode_block(self, ids: np.ndarray, block: Block) -> BlockEntries:
        """Return the entries of `block`. `ids` has the id of each cell, or of each list item."""
        return BlockEntries(ids)

    def find_slots(self, values: Values) -> np.ndarray:
        slots = np.empty(len(values.keys), np.int64)
        table, key_mask = self.vocabulary.indexer.table, self.vocabulary.key_mask
        fill_slots(SlotRule(table, key_mask, self.first_value_slot, self.edges), values, slots)
        if (self.ignores_case or self.is_ordered) and (slots == OTHER_SLOT).any():
            rule, keys = self.fallback_rule, values.keys
            if len(rule.lowercase_keys):
                keys = hash_lines(values.text.tobytes().decode().lower())
            fill_fallback_slots(rule, keys, values.numbers, slots)
        return slots

    def check_block(self, block: Block) -> None:  # noqa: B027
        """Reject the rows that `encode_block` would reject."""

    def check_first_block(self, block: Block) -> None:  # noqa: B027
        """Raise DataError if a new table's cells do not have the format of the fitted ones."""

    def _check_mostly_parsed(self, block: Block, expected: str) -> None:
        """Raise DataError if most cells are unparsed text, which would all be unseen values."""
        (codes, values), _ = self.column_spec.get_cells(block)
        is_unparsed = np.isnan(values.numbers) & (self.find_slots(values) == OTHER_SLOT)
        if values.counts[is_unparsed].sum() > max(len(block) / 2, 2):
            row, column = int(is_unparsed[codes].argmax()), self.column_spec.column
            raise DataError(
                f"{block.locate(row)}: column {quote_text(column)} holds "
                f"{quote_text(block.get_cells(column).decode_cell(row))}, but the schema has "
                f"{expected} there; fix the column, or {REFIT_HINT}"
            )

    def check_cell_type(self, block: Block) -> None:
        """Reject typed lists or dicts that would silently be encoded as one unseen value."""
        column = self.column_spec.column
        if (
            not arrow.is_list_like(block.get_column(column).type)
            or self.has_amounts
            or self.is_empty
        ):
            return
        # A scalar field that was fitted on typed lists has joined lists in its vocabulary.
        cell_types = {arrow.PAIR_SEPARATOR: "a dict"} | ({} if self.is_list else {"|": "a list"})
        for marker, cell_type in cell_types.items():
            has_marker = arrow.to_integers(pc.match_substring(block.get_text(column), marker)) > 0
            if has_marker.any() and not (self.is_hashed or marker in self.vocabulary.text):
                block.reject_rows(
                    has_marker,
                    lambda _, actual=cell_type: (  # type: ignore[misc]
                        f"column {quote_text(column)} holds {actual}, but it was trained as "
                        f"{self.format_summary()}; give cells as in training, or a list under "
                        "every key for several rows, or train with "
                        f"{format_setting('multi', column)}"
                    ),
                )

    # The single-row encoder

    def make_row_formatter(self, fields: Sequence["Field"]) -> Callable[[Any], str]:
        """Return a function that formats a cell as the items of `fields`, which share a column."""
        return format_scalar

    @property
    def row_parameters(self) -> Any:
        """The floats that `fill_row_values` receives as `parameters`."""
        return ()

    @staticmethod
    @inline
    def fill_row_values(items: RowItems, start: int, end: int, parameters: np.ndarray) -> bool:
        """Set `items.values[start:end]`. Return False if the row must be read as a table."""
        items.values[start] = 1
        return end - start == 1

    # The ONNX encoder

    def check_onnx_support(self) -> None:  # noqa: B027
        """Raise ModelFileError if a graph cannot encode this field."""

    def add_onnx_input(self, graph: GraphBuilder) -> Tensor:
        description = "A value as text. The empty text is missing."
        return graph.add_input(self.column_spec.column, object, description)

    def parse_onnx_cells(self, column: Tensor) -> GraphCells:
        """Return the cells of `column`, the input with its whitespace trimmed."""
        return self._match_onnx_text(column.expand_dims())

    def _match_onnx_text(self, text: Tensor) -> GraphCells:
        needs_numbers = self.is_numeric or self.is_ordered
        names, number_style = self.vocabulary.names, self.column_spec.number_style
        return match_values(text, names, self.spellings, number_style, needs_numbers)

    def list_onnx_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the key and the slot for each of `GraphCells.codes`. Code 0 is missing."""
        slots = np.append(MISSING_SLOT, self.first_value_slot + np.arange(len(self.vocabulary)))
        return hash_lines(f"\n{self.vocabulary.text}"), slots

    def find_onnx_digests(self, cells: GraphCells, known_digests: Any) -> Tensor:
        """Return the index of each cell's digest in `known_digests`, or -1."""
        indices = find_indices(
            np.append(known_digests, -1), compute_digests(self.list_onnx_values()[0])
        )
        return cells.codes.index_into(np.append(indices, -1))

    def compute_onnx_slots(self, cells: GraphCells) -> Tensor:
        slots = cells.codes.index_into(np.append(self.list_onnx_values()[1], OTHER_SLOT))
        is_text, rule = np.isnan(cells.numbers), self.fallback_rule
        if self.is_numeric:
            # The runtime may round the last digit differently, and an edge belongs to the next bin.
            edges = self.edges - np.abs(self.edges) * 2.0**-51
            slots = where(is_text, slots, cells.numbers.search_sorted(edges) + FIRST_NUMERIC_SLOT)
        if cells.text and len(rule.lowercase_keys):
            names = self.list_slot_names()
            matches = map_lowercase(
                cells.text, {names[slot]: slot for slot in rule.lowercase_slots}
            )
            slots = where(slots.equals(OTHER_SLOT) & (matches >= 0), matches, slots)
        if len(rule.number_slots):
            nearest = cells.numbers.search_sorted(rule.midpoints).index_into(rule.number_slots)
            slots = where(slots.equals(OTHER_SLOT) & ~is_text, nearest, slots)
        return slots

    def compute_onnx_values(self, cells: GraphCells) -> Tensor | None:
        """Return the value of each entry, or None if every value is 1."""
        return None

    # Serialization

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes under their file keys, which must never change."""
        return self.column_spec.to_dict() | {
            "kind": self.kind,
            "min_count": self.min_count,
            "hashed": self.is_hashed,
            "edges": self.edges.tolist(),
            "scale": [0.0, 1.0, 1.0],  # the format has this key and `entry_scales` for every type
            "values": self.vocabulary.text,
            "missing_share": None if np.isnan(self.missing_fraction) else self.missing_fraction,
            "is_digested": isinstance(self.vocabulary, DigestVocabulary),
            "is_ordered": self.is_ordered,
            "any_case": self.ignores_case,
            "entry_scales": [],
            "rare": self.rare.to_text(),
            "spellings": self.spellings,
            "is_transient": self.is_transient,
        }

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        spec, text = ColumnSpec.from_dict(content), check_type(content["values"], str)
        is_digested, missing_fraction = content.get("is_digested"), content.get("missing_share")
        spellings = dict(content.get("spellings", {}).items())
        check_valid(bool(spec.separator) == cls.is_list, "separator")
        check_valid(bool(spec.pairing) == cls.has_amounts, "pairing")
        check_valid(not is_digested or re.fullmatch(r"(#[0-9]{1,16}\n)*+", text), "values")
        check_valid(text[-1:] in "\n", "values")
        check_valid("\n" not in "".join(spellings.values()), "spellings")
        return cls(
            spec,
            vocabulary=DigestVocabulary(text) if is_digested else Vocabulary(text),
            min_count=check_type(content["min_count"], int),
            is_hashed=check_type(content["hashed"], bool),
            missing_fraction=np.nan if missing_fraction is None else float(missing_fraction),
            is_ordered=bool(content.get("is_ordered")),
            ignores_case=bool(content.get("any_case")),
            rare=RareCounts.from_text(content.get("rare", "")),
            spellings=spellings,
            is_transient=bool(content.get("is_transient")),
            **cls._read_parameters(content),
        )

    @classmethod
    def _read_parameters(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Validate the keys that are specific to the type, and return its own attributes."""
        return {}

    @classmethod
    def is_type_of(cls, content: dict[str, Any]) -> bool:
        """Return whether `content` is a serialized field of this type."""
        return content["kind"] == cls.kind and not content.get("date_part")


def format_scalar(value: Any) -> str:
    if type(value) in SCALAR_TYPES:
        return str(value)
    if isinstance(value, CONTAINER_TYPES):
        raise UnsupportedRowError
    return format_cell(value)
