"""The field types for numbers: one feature for each bin, or one feature with a scaled value."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ffmcli.config.messages import format_setting, quote_text, warn
from ffmcli.kernels.jit import inline
from ffmcli.tables.fields.base import BlockEntries, Field, RowItems
from ffmcli.tables.fields.onnx.graph import GraphBuilder, Tensor, where
from ffmcli.tables.fields.onnx.text import GraphCells
from ffmcli.tables.fields.slots import FIRST_NUMERIC_SLOT, scale_number
from ffmcli.tables.fields.validation import check_valid
from ffmcli.tables.read.block import Block


class _NumberField(Field):
    """A column of numbers. Its ONNX input is float64, unless its vocabulary has text values."""

    is_numeric = True

    def add_onnx_input(self, graph: GraphBuilder) -> Tensor:
        if len(self.vocabulary):
            return super().add_onnx_input(graph)
        return graph.add_input(self.column_spec.column, np.float64, "A number. NaN is missing.")

    def parse_onnx_cells(self, column: Tensor) -> GraphCells:
        if len(self.vocabulary):
            return super().parse_onnx_cells(column)
        numbers = column.expand_dims()
        return GraphCells(np.isnan(numbers).astype(np.int64) - 1, numbers)


class BinnedField(_NumberField):
    """Numbers in bins. The vocabulary holds the column's non-numeric values."""

    kind = "binned"
    roles: ClassVar[tuple[str, ...]] = ("binned",)

    def _list_numeric_names(self) -> list[str]:
        bounds = ["-inf", *map(self._format_edge, self.edges.tolist()), "inf"]
        return list(map("[{}, {})".format, bounds, bounds[1:]))

    def _format_edge(self, edge: float) -> str:
        return f"{edge:.15g}"

    def format_summary(self) -> str:
        suffix = f", and {self._format_value_count()} that are not numbers"
        return f"binned, {len(self.edges) + 1} bins{suffix if len(self.vocabulary) else ''}"

    def check_first_block(self, block: Block) -> None:
        self._check_mostly_parsed(block, "numbers")

    def parse_onnx_cells(self, column: Tensor) -> GraphCells:
        names = set(self.vocabulary.names)
        if texts := [text for text, value in self.spellings.items() if value not in names]:
            warn(
                f"Column {quote_text(self.name)} has numbers such as {quote_text(texts[0])}, "
                "which an ONNX graph cannot parse. Send them as "
                f"{quote_text(self.spellings[texts[0]])}."
            )
        return super().parse_onnx_cells(column)

    @classmethod
    def _read_parameters(cls, content: dict[str, Any]) -> dict[str, Any]:
        edges = np.array(content["edges"], float)
        is_ascending = edges.ndim == 1 and (np.diff(edges) > 0).all()
        check_valid(is_ascending and np.isfinite(edges).all(), "edges")
        return {"edges": edges}


@dataclass(kw_only=True)
class NumericField(_NumberField):
    """One feature whose value is the number scaled to [-1, 1]. A value of 0 has no entry."""

    kind = "numeric"
    roles = ("numeric",)
    can_be_crossed = False

    scale: tuple[float, ...]  # the center, unit and limit for `scale_number`

    def _list_numeric_names(self) -> list[str]:
        return ["(number)"]

    def format_summary(self) -> str:
        return "one scaled number"

    def get_value_prior(self, entries_per_row: float) -> tuple[int | None, float, bool]:
        return FIRST_NUMERIC_SLOT, 0, True

    def encode_block(self, ids: np.ndarray, block: Block) -> BlockEntries:
        values = self._compute_scaled_values(block)
        has_entry = values != 0
        return BlockEntries(ids[has_entry], values[has_entry], has_entry.astype(np.int64))

    def check_block(self, block: Block) -> None:
        self._compute_scaled_values(block)

    @np.errstate(over="ignore")
    def _compute_scaled_values(self, block: Block) -> np.ndarray:
        """Return each row's scaled number, or 1 if it is missing. Reject rows with other text."""
        cells, _ = self.column_spec.get_cells(block)
        numbers, is_missing = cells.values.numbers, cells.values.is_missing
        block.reject_rows(
            (np.isnan(numbers) & ~is_missing)[cells.codes],
            lambda row: (
                f"{quote_text(cells.decode_cell(row))} in column {quote_text(self.name)} is not a "
                f"number, as {format_setting('numeric')} needs; fix it, or use "
                f"{format_setting('binned')}"
            ),
        )
        values = np.where(is_missing, 1, scale_number(numbers, *self.scale))
        return values.astype(np.float32)[cells.codes]

    @property
    def row_parameters(self) -> Any:
        return self.scale

    @staticmethod
    @inline
    def fill_row_values(items: RowItems, start: int, end: int, parameters: np.ndarray) -> bool:
        number, is_missing = items.numbers[start], items.is_missing[start]
        value = scale_number(number, parameters[0], parameters[1], parameters[2])
        items.values[start] = 1 if is_missing else value
        return end - start == 1 and (is_missing or number == number)

    def compute_onnx_values(self, cells: GraphCells) -> Tensor:
        return where(cells.codes.equals(0), 1, scale_number(cells.numbers, *self.scale))

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"scale": list(self.scale)}

    @classmethod
    def _read_parameters(cls, content: dict[str, Any]) -> dict[str, Any]:
        scale = np.array(content["scale"], float)
        is_finite = scale.shape == (3,) and np.isfinite(scale).all()
        check_valid(is_finite and min(scale[1:]) > 0, "scale")
        return {"scale": tuple(scale.tolist())}
