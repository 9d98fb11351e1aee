"""Column roles in a table of implicit feedback. An ambiguous role raises an error."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from ffmcli.config.messages import format_list, format_setting, quote_text
from ffmcli.config.table_options import DEFAULT_MULTI_SEP, TableOptions
from ffmcli.errors import DataError, UsageError
from ffmcli.tables.encode.item_lists import TYPED_LISTS
from ffmcli.tables.fields.parsing.lists import ListFormat
from ffmcli.tables.fit.infer import (
    LOW_CARDINALITY_LIMIT,
    infer_fields,
    is_id_name,
    is_measure_name,
    split_column_name,
)
from ffmcli.tables.fit.list_detection import find_code_list, find_list, read_declared_list
from ffmcli.tables.fit.sample import LabeledSample, count_value_rows, is_determined_by
from ffmcli.tables.read import arrow
from ffmcli.tables.read.block import Block

_USER_NAME = re.compile(r"uid|user( ?(id|name))?( token)?")


def assign_roles(
    options: TableOptions, columns: Sequence[str], roles: Mapping[str, str], sample: LabeledSample
) -> TableOptions:
    """Return `options` with the user, and with the `columns` that only describe the item.

    Such a column would leak the item if it were part of the context.
    """
    codes = {column: sample.block.get_cells(column).codes for column in (*columns, options.item[0])}
    item_attributes = [
        column for column in columns if is_determined_by(codes[column], codes[options.item[0]])
    ]
    user = options.user or _infer_user(columns, item_attributes, roles, sample)
    attributes = [
        column
        for column in item_attributes
        if column != user and not is_determined_by(codes[column], codes[user])
    ]
    return replace(options, user=user, item=(*options.item, *attributes))


def find_session_columns(user: str, columns: Sequence[str], block: Block) -> list[str]:
    """Return the `columns` that subdivide a user's rows, such as a session id or an order id.

    They have new values at prediction time, so a table of contexts may omit them.
    """
    users = block.get_cells(user)
    return [
        column
        for column in columns
        if len(block.get_cells(column).values.keys) > len(users.values.keys)
        and is_determined_by(users.codes, block.get_cells(column).codes)
    ]


def _infer_user(
    columns: Sequence[str],
    item_attributes: Sequence[str],
    roles: Mapping[str, str],
    sample: LabeledSample,
) -> str:
    """Return the one column that is named as the user, or the only one that can hold users."""
    columns = [column for column in columns if roles.get(column, "categorical") == "categorical"]
    named = [column for column in columns if _USER_NAME.fullmatch(split_column_name(column))]
    keys = [column for column in columns if _can_be_key(column, roles.get(column), sample)]
    keys = [column for column in keys if column not in item_attributes] or keys
    likely = [
        column
        for column in keys
        if is_id_name(split_column_name(column))
        or len(count_value_rows(sample.block.get_cells(column).values)) > LOW_CARDINALITY_LIMIT
    ]
    candidates, source = named or likely or keys, sample.block.header.source
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise DataError(
            f"{source} needs a column of categories beside those of {format_setting('item')}, "
            f"which says who took the item; name it with {format_setting('user')}"
        )
    raise UsageError(
        f"{source}: the user may be {format_list(candidates, separator=' or ')}; name that column "
        f"with {format_setting('user')}. Give {format_setting('ignore')} the columns that are not "
        "known when recommending, such as the id of an order"
    )


def _can_be_key(column: str, role: str | None, sample: LabeledSample) -> bool:
    """Return whether `column` holds repeating text, or integers and is not named as a measure."""
    fields, _ = infer_fields(column, role, sample)
    values = sample.block.get_cells(column).values
    if not fields or not fields[0].can_be_crossed or fields[0].column_spec.date_component:
        return False
    if fields[0].is_numeric:
        numbers = values.numbers[np.isfinite(values.numbers)]
        return not (is_measure_name(split_column_name(column)) or (numbers % 1).any())
    return not values.is_missing.all()


def find_item_lists(options: TableOptions, block: Block) -> ListFormat | None:
    """Return how the cells of the item's key list several items, or None if each is one item."""
    column = options.item[0]
    if arrow.is_list_like(block.get_column(column).type):
        return TYPED_LISTS
    sample = LabeledSample(block, None, len(block), options.multi_sep or DEFAULT_MULTI_SEP)
    if column in options.multi:
        return read_declared_list(column, sample).list_format._replace(pairing="")
    column_spec, is_certain = find_list(column, sample)
    column_spec = column_spec if column_spec and is_certain else find_code_list(column, sample)
    if column in options.categorical or not column_spec:
        return None
    if column_spec.bracket == "[" and not column_spec.pairing:
        return column_spec.list_format
    # Composite keys such as `store|sku` have a fixed length, and they repeat.
    lengths, text = column_spec.get_items(block).lengths, block.get_text(column)
    if np.ptp(lengths) == 0 and 2 * len(pc.unique(text)) < len(block):
        return None
    raise DataError(
        f"{block.header.source}: column {quote_text(column)} holds lists, such as "
        f"{quote_text(text[int(lengths.argmax())].as_py())}. Give "
        f"{format_setting('multi', column)} if each element is a positive item, or "
        f"{format_setting('categorical', column)} if each cell is one item"
    )
