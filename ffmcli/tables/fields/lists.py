"""The field types for cells with several items: lists of categories, and vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ffmcli.config.messages import quote_text
from ffmcli.kernels.jit import inline
from ffmcli.kernels.ragged import find_indices, find_sorted_index
from ffmcli.tables.fields.base import (
    ITEM_END,
    BlockEntries,
    Field,
    RowItems,
    UnsupportedRowError,
    format_scalar,
)
from ffmcli.tables.fields.onnx.graph import (
    GraphBuilder,
    Tensor,
    concatenate,
    make_unsupported_error,
    where,
)
from ffmcli.tables.fields.onnx.text import (
    GraphCells,
    parse_numbers,
    partition_text,
    split_text,
    strip_brackets,
    trim_spaces,
    trim_whitespace,
)
from ffmcli.tables.fields.parsing.lists import (
    POSITIONAL_PAIRING,
    SPARK_BRACKET,
    ListFormat,
    split_cell,
)
from ffmcli.tables.fields.slots import scale_number
from ffmcli.tables.fields.validation import check_valid
from ffmcli.tables.read.arrow import PAIR_SEPARATOR
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.cells import DIGEST_MASK, compute_digests
from ffmcli.tables.read.records import LIST_TYPES


class ListField(Field):
    """A list of categories. Each of a row's n items has the value 1/n."""

    kind = "multi"
    roles: ClassVar[tuple[str, ...]] = ("multi",)
    is_list = True
    can_be_crossed = False

    def format_summary(self) -> str:
        separator = quote_text(self.column_spec.separator)
        return f"multi-valued, split at {separator}, {self._format_value_count()}"

    def get_value_prior(self, entries_per_row: float) -> tuple[int | None, float, bool]:
        return None, 1 / max(entries_per_row, 1), False

    def encode_block(self, ids: np.ndarray, block: Block) -> BlockEntries:
        lengths = self.column_spec.get_items(block).lengths
        return BlockEntries(ids, np.repeat(1 / lengths, lengths), lengths)

    def make_row_formatter(self, fields: Sequence[Field]) -> Callable[[Any], str]:
        return partial(_format_row_items, self.column_spec.list_format)

    @staticmethod
    @inline
    def fill_row_values(items: RowItems, start: int, end: int, parameters: np.ndarray) -> bool:
        """Also set each item's number to 1, which is its amount for the trees."""
        item_count = 0
        for index in range(start, end):
            item_count += not items.is_missing[index]
        for index in range(start, end):
            items.numbers[index] = 1
            items.values[index] = 0 if items.is_missing[index] else 1 / item_count
        if not item_count:
            items.values[start] = 1
        return True

    def add_onnx_input(self, graph: GraphBuilder) -> Tensor:
        separator, pairing = self.column_spec.separator, self.column_spec.pairing
        pairs = f", each a name, {pairing!r} and a number" * (
            pairing not in ("", POSITIONAL_PAIRING)
        )
        noun = "Numbers" if pairing == POSITIONAL_PAIRING else "Items"
        description = f"{noun} with {separator!r} between them{pairs}."
        return graph.add_input(self.column_spec.column, object, description)

    def parse_onnx_cells(self, column: Tensor) -> GraphCells:
        """Append the missing item to each row, with the amount 1 if the row has no other."""
        bracket = self.column_spec.bracket
        if len(bracket) > 1:
            before, after = partition_text(column, bracket)
            column = before.apply("StringConcat", after)
        items = trim_whitespace(split_text(column, 1, delimiter=self.column_spec.separator))
        cells, amounts = self._parse_onnx_items(strip_brackets(items, bracket))
        amounts = where(cells.codes.equals(0) | np.isnan(amounts), 0, amounts)
        is_empty = np.abs(amounts).sum(1, keepdims=True).equals(0)
        missing_item = (
            tensor.to_tensor(value).broadcast_like(is_empty)
            for tensor, value in zip(cells[:3], (0, np.nan, ""), strict=True)
        )
        last_column = *missing_item, is_empty.astype(np.float64)
        pairs = zip((*cells[:3], amounts), last_column, strict=True)
        return GraphCells._make(map(concatenate, pairs))

    def _parse_onnx_items(self, items: Tensor) -> tuple[GraphCells, Tensor]:
        """Return the names and the amounts of `items`."""
        cells = self._match_onnx_text(items)
        return cells, cells.numbers.to_tensor(1)

    def compute_onnx_values(self, cells: GraphCells) -> Tensor:
        return cells.amounts / cells.amounts.sum(1, keepdims=True)


@dataclass(kw_only=True)
class VectorField(ListField):
    """A dense or sparse vector. Each item's value is its amount, scaled to [-1, 1]."""

    kind = "vector"
    roles = ("multi", "numeric")
    has_amounts = True

    # One row per scaled item, sorted by digest: the digest, the center, the unit and the limit.
    entry_scales: np.ndarray

    def format_summary(self) -> str:
        return f"a vector, {self._format_value_count('component')}"

    def get_value_prior(self, entries_per_row: float) -> tuple[int | None, float, bool]:
        return None, 0, True

    @np.errstate(over="ignore")
    def encode_block(self, ids: np.ndarray, block: Block) -> BlockEntries:
        (codes, values), lengths, amounts = self.column_spec.get_items(block)
        assert amounts is not None
        if len(self.entry_scales):
            indices = find_indices(self.entry_scales[:, 0], compute_digests(values.keys))[codes]
            scaled_items, amounts = np.flatnonzero(indices >= 0), amounts.copy()
            scales = self.entry_scales[indices[scaled_items], 1:].T
            amounts[scaled_items] = scale_number(amounts[scaled_items], *scales)
        return BlockEntries(ids, _clip_amount(amounts), lengths)

    @property
    def row_parameters(self) -> Any:
        return np.append(self.entry_scales[:, 0], self.entry_scales[:, 1:])

    @staticmethod
    @inline
    def fill_row_values(items: RowItems, start: int, end: int, parameters: np.ndarray) -> bool:
        """Read alternating names and amounts. Set each name's number to its amount."""
        scale_count, is_empty = len(parameters) // 4, True
        items.values[start:end] = 0
        for index in range(start, end, 2):
            amount = items.numbers[index] = items.numbers[index + 1]
            if amount != amount and not items.is_missing[index + 1]:
                return False
            if abs(amount) > 0 and not items.is_missing[index]:
                match = find_sorted_index(parameters[:scale_count], items.keys[index] & DIGEST_MASK)
                if match >= 0:
                    scale = parameters[scale_count + 3 * match :]
                    amount = scale_number(amount, scale[0], scale[1], scale[2])
                items.values[index], is_empty = _clip_amount(amount), False
        if is_empty:
            items.is_missing[start], items.numbers[start], items.values[start] = True, 1, 1
        return True

    def check_onnx_support(self) -> None:
        column, pairing = quote_text(self.column_spec.column), self.column_spec.pairing
        if self.column_spec.bracket == SPARK_BRACKET:
            operation = f"read Spark's printed vectors in {column}"
            raise make_unsupported_error(operation, "Train on them as Parquet")
        if pairing != POSITIONAL_PAIRING and pairing in self.vocabulary.text:
            operation = f"split {column}, whose names hold {quote_text(pairing)}"
            raise make_unsupported_error(operation, "Rename those")

    def _parse_onnx_items(self, items: Tensor) -> tuple[GraphCells, Tensor]:
        if self.column_spec.pairing == POSITIONAL_PAIRING:
            is_item = (
                ~items.equals("") if self.column_spec.separator == " " else items.equals(items)
            )
            indices = is_item.astype(np.int64).apply("CumSum", 1, exclusive=1)
            return self._match_onnx_text(indices.astype(object)), parse_numbers(items)
        names, amounts = partition_text(items, self.column_spec.pairing)
        cells = self._match_onnx_text(strip_brackets(names, self.column_spec.bracket))
        return cells, parse_numbers(trim_spaces(amounts))

    def compute_onnx_values(self, cells: GraphCells) -> Tensor:
        values = amounts = cells.amounts
        if len(self.entry_scales):
            indices = self.find_onnx_digests(cells, self.entry_scales[:, 0])
            scales = map(indices.index_into, self.entry_scales[:, 1:].T)
            values = where(indices < 0, amounts, scale_number(amounts, *scales))
        return where(amounts.equals(0), 0, _clip_amount(values))

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"entry_scales": self.entry_scales.tolist()}

    @classmethod
    def _read_parameters(cls, content: dict[str, Any]) -> dict[str, Any]:
        scales = np.array(content.get("entry_scales", []), float).reshape(-1, 4)
        check_valid(np.isfinite(scales).all() and (scales[:, 2:] > 0).all(), "entry_scales")
        return {"entry_scales": scales}


@inline
def _clip_amount(amount: Any) -> Any:
    """Clip `amount` to [-1, 1] and away from 0, so that an item at its center keeps its entry."""
    return np.copysign(np.minimum(np.maximum(np.abs(amount), 1e-30), 1.0), amount)


def _format_row_items(list_format: ListFormat, value: Any) -> str:
    separator, bracket, pairing, _ = list_format
    if is_list := isinstance(value, LIST_TYPES):
        text = separator.join(
            [item if type(item) is str else format_scalar(item) for item in value]
        )
    else:
        text = format_scalar(value)
    has_typed_pairs = pairing != PAIR_SEPARATOR and PAIR_SEPARATOR in text
    if ITEM_END in text or has_typed_pairs or (bracket == SPARK_BRACKET and not is_list):
        raise UnsupportedRowError
    return ITEM_END.join(split_cell(text, list_format, is_list))
