"""Implicit feedback logs in which a cell lists several items, such as a basket or a session."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffmcli.config.table_options import normalize_column_name
from ffmcli.tables.fields.parsing.lists import ListFormat, split_items
from ffmcli.tables.read import arrow
from ffmcli.tables.read.block import Block, Header, TableRows

TYPED_LISTS = ListFormat("\x1e", is_typed=True)  # no key has this separator, so none is split


def expand_item_lists(block: Block, column: str, list_format: ListFormat | None) -> Block:
    """Return the non-empty rows of `block`, with a row for each item that `column` lists.

    Typed lists are always expanded, and text only with a `list_format`.
    """
    block = block.drop_empty_rows()
    expand = partial(_expand_rows, block.header, column, list_format)
    return block.transform_rows(expand, block.key and (block.key, "expanded"))


def _expand_rows(
    header: Header, column: str, list_format: ListFormat | None, rows: TableRows
) -> TableRows:
    index = header.get_index(column)
    if _is_list(cells := rows.batch.column(index)):
        lengths, items = arrow.get_list_lengths(cells), pc.list_flatten(cells)
    elif list_format:
        items, offsets = split_items(Block(header, lambda: rows), column, list_format)
        lengths = np.diff(offsets)
    else:
        return rows
    is_present = (
        np.diff(arrow.get_offsets(pc.ascii_trim_whitespace(arrow.convert_to_text(items)))) > 0
    )
    source_rows = np.repeat(np.arange(len(lengths)), lengths)[is_present]
    item_indices = arrow.from_integers(np.flatnonzero(is_present))
    record_key = normalize_column_name(column).rpartition(".")[0]

    def expand_column(name: str, values: pa.Array) -> pa.Array:
        """Expand one column. Other members of the item's record, such as its time, follow it."""
        is_member = record_key and normalize_column_name(name).startswith(f"{record_key}.")
        if (
            is_member
            and _is_list(values)
            and np.array_equal(arrow.get_list_lengths(values), lengths)
        ):
            return pc.list_flatten(values).take(item_indices)
        return values.take(arrow.from_integers(source_rows))

    columns = [
        items.take(item_indices) if column_index == index else expand_column(name, values)
        for column_index, (name, values) in enumerate(zip(header.names, rows.batch, strict=True))
    ]
    locate = rows.locate
    return TableRows(
        arrow.make_batch(columns), lambda row: locate(int(source_rows[row])), rows.skipped
    )


def _is_list(cells: pa.Array) -> bool:
    return arrow.is_list_like(cells.type) and hasattr(cells.type, "value_type")
