"""The spellings in a table that differ from their normalized values.

With them, an item key is returned as it was written, and an ONNX graph matches cells that it cannot
normalize.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffmcli.tables.fields.column_spec import ColumnSpec
from ffmcli.tables.fields.parsing.lists import split_items
from ffmcli.tables.read import arrow
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.cells import Cells, read_cells

Spellings = dict[str, str]  # the normalized value of each spelling

WHITESPACE = "".join(map(chr, range(33)))  # the characters that normalization trims
DECIMAL_NUMBER_PATTERN = r"[-+]?(\d{1,15}(\.\d*)?|\.\d+)([eE][-+][0-2]?\d)?"
_COMMA, _SPACE, _ASCII_SIZE = ord(","), ord(" "), 128


def find_spellings(spec: ColumnSpec, block: Block, is_key: bool = False) -> Spellings:
    """Return the spellings in `block`. Those of decimal numbers are included only if `is_key`."""
    if spec.date_component or spec.pairing:
        return {}
    if pa.types.is_integer(data_type := block.get_column(spec.column).type):
        return {}
    if pa.types.is_primitive(data_type) and not is_key:
        return {}
    text = block.get_text(spec.column)
    content = arrow.get_text_bytes(text)
    is_printable_ascii = (
        content.max(initial=0) < _ASCII_SIZE and content.min(initial=_SPACE) >= _SPACE
    )
    if spec.separator:
        if is_printable_ascii:
            return {}
        text = split_items(block, spec.column, spec.list_format)[0]
        return _compare_spellings(text, read_cells(text, block.decimal), is_key, is_padded=False)
    cells = spec.get_cells(block)[0]
    values = cells.values
    if is_printable_ascii and not is_key:
        is_same_size = len(content) == values.lengths @ values.counts
        if np.isnan(values.numbers).all() or (is_same_size and not (content == _COMMA).any()):
            return {}
    return _compare_spellings(text, cells, is_key, is_padded=is_key and not block.header.dialect)


def _compare_spellings(text: pa.Array, cells: Cells, is_key: bool, is_padded: bool) -> Spellings:
    """Return the cells of `text` that normalization changes.

    `is_padded` says that the spaces around a cell belong to it, as they do in a data frame.
    """
    codes, values = cells
    rows = np.zeros(len(values.keys), np.int64)
    rows[codes] = np.arange(len(codes))
    written = text.take(arrow.from_integers(rows))
    written = written if is_padded else pc.ascii_trim(written, WHITESPACE)
    buffers = [None, pa.py_buffer(values.starts.astype(np.int32)), pa.py_buffer(values.text)]
    normalized = pc.ascii_rtrim(pa.Array.from_buffers(pa.string(), len(rows), buffers), "\n")
    differs = arrow.to_integers(pc.not_equal(written, normalized)) > 0
    indices = arrow.from_integers(np.flatnonzero(differs & ~values.is_missing))
    written, normalized = written.take(indices), normalized.take(indices)
    if not is_key:  # a graph parses these itself
        is_retained = pc.invert(pc.match_substring_regex(written, f"^({DECIMAL_NUMBER_PATTERN})$"))
        written, normalized = written.filter(is_retained), normalized.filter(is_retained)
    return dict(zip(written.to_pylist(), normalized.to_pylist(), strict=True))
