"""The field types for one component of a date, such as its day, its weekday or its hour."""

import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar

import numpy as np

from ffmcli.config.messages import quote_text, warn
from ffmcli.kernels.jit import inline
from ffmcli.tables.fields.base import (
    FIELD_END,
    ITEM_END,
    Field,
    RowItems,
    UnsupportedRowError,
    format_scalar,
)
from ffmcli.tables.fields.categorical import CategoricalField
from ffmcli.tables.fields.column_spec import ColumnSpec
from ffmcli.tables.fields.numeric import BinnedField
from ffmcli.tables.fields.onnx.graph import GraphBuilder, Tensor, where
from ffmcli.tables.fields.onnx.text import GraphCells
from ffmcli.tables.fields.parsing import dates, utc_offsets
from ffmcli.tables.fields.validation import check_valid
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.normalization import MISSING_WORDS

_COMPONENT_SIZES = {"weekday": 7, "month": 12, "hour": 24, "quarter_hour": 96}
_FIRST_DAY = -719_162  # 0001-01-01, in days since 1970


class _DateComponentField(Field):
    """The encoders that categorical and binned date components share."""

    roles: ClassVar[tuple[str, ...]] = ()
    type_name = "dates"

    def check_first_block(self, block: Block) -> None:
        spec = self.column_spec
        if spec.utc_offsets and (memo_key := (spec.column, "UTC offset")) not in block.memo:
            offsets = utc_offsets.read_utc_offsets(block.get_cells(spec.column).values)
            offsets, counts = np.unique(offsets, return_counts=True)
            offset = block.memo[memo_key] = offsets[counts.argmax()]
            utc_offsets.check_utc_offset(offset, spec.utc_offsets, spec.column)
        if self.is_numeric or spec.date_component in ("weekday", "hour"):
            self._check_mostly_parsed(block, "dates")

    def make_row_formatter(self, fields: Sequence[Field]) -> Callable[[Any], str]:
        components = tuple(field.column_spec.date_component for field in fields)
        format_components = lru_cache(4096)(
            partial(_format_row_components, self.column_spec, components)
        )
        return lambda value: format_components(format_scalar(value))

    @staticmethod
    @inline
    def fill_row_values(items: RowItems, start: int, end: int, parameters: np.ndarray) -> bool:
        """Merge the two items of a date component, its name and its number, into the first."""
        items.numbers[start] = items.numbers[start + 1]
        items.values[start], items.values[start + 1] = 1, 0
        return end - start == 2

    def add_onnx_input(self, graph: GraphBuilder) -> Tensor:
        description = "Unix seconds of the time as written. The least int64 is missing."
        if offsets := ", ".join(map(utc_offsets.format_utc_offset, self.column_spec.utc_offsets)):
            description += f" Training had the UTC offset {offsets}."
        return graph.add_input(self.column_spec.column, np.int64, description)

    def parse_onnx_cells(self, column: Tensor) -> GraphCells:
        seconds, known = column.expand_dims(), self._list_component_numbers()
        days = seconds.apply("Max", (_FIRST_DAY - 1) * 86400).astype(np.float64) // 86400
        hours = (seconds % 86400).astype(np.float64) / 3600
        is_missing = (days < _FIRST_DAY) | (days > dates.LAST_DAY)
        numbers = dates.compute_component(self.column_spec.date_component, days, hours)
        codes = numbers.astype(np.int64).map_keys(known, 1 + np.arange(len(known)))
        return GraphCells(where(is_missing, 0, codes), where(is_missing, np.nan, numbers))

    def list_onnx_values(self) -> tuple[np.ndarray, np.ndarray]:
        numbers = np.append(np.nan, self._list_component_numbers())
        codes, values = dates.make_component_cells(
            self.column_spec.date_component, numbers, np.isnan(numbers)
        )
        return values.keys[codes], self.find_slots(values)[codes]

    def _list_component_numbers(self) -> np.ndarray:
        """Return every possible number of a cyclic component, or the days in the vocabulary."""
        if size := _COMPONENT_SIZES.get(self.column_spec.date_component):
            return np.arange(size)
        days = np.array(
            [dates.parse_datetime(name, "year first")[0] for name in self.vocabulary.names]
        )
        return days[~np.isnan(days)].astype(np.int64)

    @classmethod
    def _read_parameters(cls, content: dict[str, Any]) -> dict[str, Any]:
        check_valid(content["date_form"] in dates.FORMATS, "date_form")
        return super()._read_parameters(content)

    @classmethod
    def is_type_of(cls, content: dict[str, Any]) -> bool:
        return content["kind"] == cls.kind and content.get("date_part") in dates.COMPONENTS


class DateField(_DateComponentField, CategoricalField):
    """A date component with one feature for each value."""


class BinnedDateField(_DateComponentField, BinnedField):
    """Days in bins, for a table that has too few rows per day."""

    def _format_edge(self, edge: float) -> str:
        return dates.format_day(edge)


def _format_row_components(spec: ColumnSpec, components: tuple[str, ...], text: str) -> str:
    if not (text := unicodedata.normalize("NFKC", text).strip()):
        return FIELD_END.join([ITEM_END] * len(components))
    day, hours = dates.parse_datetime(text, spec.date_format)
    if day != day and (hours != hours or spec.date_format not in dates.TEXT_FORMATS):
        if text.casefold() not in MISSING_WORDS:
            warn(
                f"The row's {quote_text(spec.column)} is not a date in the format of training "
                f"({spec.date_format})."
            )
        raise UnsupportedRowError
    if spec.utc_offsets and hours == hours:
        encoded = text.encode(errors="replace")
        offset = utc_offsets.parse_utc_offset(encoded, 0, len(encoded))
        utc_offsets.check_utc_offset(offset, spec.utc_offsets, spec.column)
        if minutes := utc_offsets.compute_shift(offset, spec.utc_offsets):
            day, hours = map(float, dates.add_minutes(day, hours, minutes))
    hours = hours if hours == hours else 0
    return FIELD_END.join(
        [
            _format_row_component(component, dates.compute_component(component, day, hours))
            for component in components
        ]
    )


@lru_cache(1 << 16)
def _format_row_component(component: str, number: float) -> str:
    return f"{dates.format_component(component, number)}{ITEM_END}{number}"
