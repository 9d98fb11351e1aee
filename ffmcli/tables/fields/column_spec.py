"""The source column of a field, and the format of its cells."""

from typing import Any, NamedTuple, Self

import numpy as np

from ffmcli.tables.fields.parsing import dates
from ffmcli.tables.fields.parsing.lists import CellItems, ListFormat, read_items
from ffmcli.tables.fields.parsing.utc_offsets import UtcOffsets
from ffmcli.tables.fields.validation import check_type, check_valid, read_utc_offset_list
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.cells import Cells
from ffmcli.tables.read.normalization import NUMBER_STYLES

# The file keys of the text attributes of `ColumnSpec`, in order.
_TEXT_KEYS = "column", "separator", "date_form", "date_part", "style", "bracket", "pairing"


class ColumnSpec(NamedTuple):
    """A column's name and the options with which its cells are parsed."""

    column: str
    separator: str = ""  # between the items of a list
    date_format: str = ""  # one of `dates.FORMATS`
    date_component: str = ""  # one of `dates.COMPONENTS`
    number_style: str = ""  # one of the number styles in `normalization`
    bracket: str = ""  # the opening bracket of a list
    pairing: str = ""  # how a vector's names are paired with their amounts; see `ListFormat`
    is_typed: bool = False  # whether the training table had typed lists
    utc_offsets: UtcOffsets = ()

    @property
    def list_format(self) -> ListFormat:
        return ListFormat(self.separator, self.bracket, self.pairing, self.is_typed)

    def get_cells(self, block: Block) -> tuple[Cells, np.ndarray | None]:
        """Return the parsed cells and None, or for lists the items and each row's item count."""
        if self.separator:
            return self.get_items(block)[:2]
        if not self.date_component:
            return block.get_cells(self.column, self.number_style), None
        if self not in block.memo:
            source = dates.TimeColumn(self.column, self.date_format, self.utc_offsets)
            block.memo[self] = dates.extract_component(block, source, self.date_component)
        return block.memo[self], None

    def get_items(self, block: Block) -> CellItems:
        if self not in block.memo:
            block.memo[self] = read_items(block, self.column, self.list_format)
        return block.memo[self]

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes under their file keys, which must never change."""
        texts = dict(zip(_TEXT_KEYS, self, strict=False))
        return texts | {"is_typed": self.is_typed, "utc_offsets": list(self.utc_offsets)}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        texts = [check_type(content.get(key, ""), str) for key in _TEXT_KEYS]
        "".join(texts).encode()  # raises on a lone surrogate, which JSON allows and Arrow does not
        offsets = read_utc_offset_list(content.get("utc_offsets", []))
        spec = cls._make([*texts, bool(content.get("is_typed")), offsets])
        check_valid(spec.number_style in NUMBER_STYLES, "style")
        return spec
