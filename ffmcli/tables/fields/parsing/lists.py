"""Parsing cells that hold several items: tags, histories, or a vector's names and amounts."""

import ast
import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffmcli.config.messages import quote_text
from ffmcli.tables.read import arrow
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.cells import Cells, read_cells, read_strings

POSITIONAL_PAIRING = "place"  # the pairing of a dense vector, whose entries are named 0, 1, 2...
SPARK_BRACKET = "(size,["  # denotes Spark's notation for vectors: (9,[0,4],[1.0,0.5])
SPARK_VECTOR_PATTERN = (
    r"^(?:\(\d+,\[(?P<indices>\d{1,9}(?:,\d{1,9})*)?\],)?\[(?P<values>[^\]]*)\]\)?$"
)
ITEM_TRIM_CHARACTERS = "[](){}<>'\" \t\r\n"  # trimmed from the items of a bracketed list
_LITERAL = re.compile(r"\s*(?:\[(.*)\]|\((.*)\)|\{(.*)\})\s*", re.DOTALL)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[^()]*)\)|({_QUOTED})")
_ITEM_BETWEEN_COMMAS = re.compile(rf"({_QUOTED})(?=\s*(?:,|$))|([^,\s][^,]*)")
_ITEM_BETWEEN_SPACES = re.compile(rf"({_QUOTED})|(\S+)")
_PRINTED_ARRAY = re.compile(
    rf"(?:\s*(?:{_QUOTED}|[-+.\d][-+.\de]*|nan|None|True|False)(?=\s|$))*\s*"
)


class CellItems(NamedTuple):
    """The items of all rows. A row without items has a single missing one."""

    cells: Cells
    lengths: np.ndarray  # int64 [rows]
    amounts: np.ndarray | None  # float64 [items], for a vector; never zero


class ListFormat(NamedTuple):
    """The notation of the lists in a column."""

    separator: str
    bracket: str = ""  # the opening bracket
    pairing: str = ""  # POSITIONAL_PAIRING, or the separator between a name and its amount
    is_typed: bool = False  # whether training had typed lists


def split_items(block: Block, column: str, list_format: ListFormat) -> tuple[pa.Array, np.ndarray]:
    """Return the text of all items, and the offset of each row's first one and of the end."""
    separator, bracket, pairing, _ = list_format
    text = block.get_text(column, separator)
    if arrow.is_list_like(block.get_column(column).type):
        if pairing not in ("", POSITIONAL_PAIRING):
            text = pc.replace_substring(text, arrow.PAIR_SEPARATOR, pairing)
    elif bracket == SPARK_BRACKET:
        text = _convert_spark_vectors(block, column, text)
    elif len(bracket) > 1:  # such as `WrappedArray(`
        text = pc.replace_substring(text, bracket, "")
    else:
        text = _join_list_literals(text, list_format)
    lists = pc.split_pattern(text, separator)
    items = pc.ascii_trim(lists.flatten(), ITEM_TRIM_CHARACTERS) if bracket else lists.flatten()
    return items, arrow.get_offsets(lists)


def read_items(block: Block, column: str, list_format: ListFormat) -> CellItems:
    items, offsets = split_items(block, column, list_format)
    if list_format.pairing:
        cells, amounts = _parse_vector_items(block, column, items, offsets, list_format)
    else:
        cells, amounts = read_cells(items, block.decimal), None
    is_retained = ~cells.values.is_missing[cells.codes]
    lengths = np.add.reduceat(is_retained, offsets[:-1], dtype=np.int64)
    is_retained[offsets[:-1][lengths == 0]] = True
    retained_indices = np.flatnonzero(is_retained)
    return CellItems(
        cells.take_rows(retained_indices),
        np.maximum(lengths, 1),
        None if amounts is None else amounts[retained_indices],
    )


def split_cell(text: str, list_format: ListFormat, is_joined: bool) -> list[str]:
    """Split one cell as `read_items` does. In a vector, each name is followed by its amount.

    `is_joined` says that `text` was joined from a typed list.
    """
    separator, bracket, pairing, _ = list_format
    if len(bracket) > 1:
        text = text.replace(bracket, "")
    elif not is_joined and text.lstrip()[:1] in "[({":
        text = _join_list_literal(text, list_format)
    items = text.split(separator)
    if bracket:
        items = [item.strip(ITEM_TRIM_CHARACTERS) for item in items]
    if not pairing:
        return items
    if pairing == POSITIONAL_PAIRING:
        amounts = list(filter(None, items)) if separator == " " else items
        return [text for pair in enumerate(amounts) for text in map(str, pair)] or ["", ""]
    pairs = (item.rsplit(pairing, 1) for item in items)
    return [text for pair in pairs for text in (pair[0].strip(ITEM_TRIM_CHARACTERS), pair[-1])]


def _convert_spark_vectors(block: Block, column: str, text: pa.Array) -> pa.Array:
    """Convert Spark's printed vectors to the text of typed sparse vectors."""
    matches = pc.extract_regex(pc.replace_substring(text, " ", ""), SPARK_VECTOR_PATTERN)
    groups = [arrow.convert_to_text(group) for group in matches.flatten()]
    indices, amounts = (
        pc.split_pattern(
            pc.if_else(
                pc.binary_length(group).cast(pa.bool_()), group, pa.nulls(len(group), pa.string())
            ),
            ",",
        )
        for group in groups
    )
    index_counts, amount_counts = map(arrow.get_list_lengths, (indices, amounts))
    codes, values = block.get_cells(column)
    is_malformed = (arrow.to_integers(matches.is_null()) > 0) & ~values.is_missing[codes]
    block.reject_rows(
        is_malformed | (index_counts > 0) & (index_counts != amount_counts),
        lambda row: (
            f"{quote_text(text[row].as_py())} in column {quote_text(column)} is not a vector; fix "
            "it"
        ),
    )
    members = [indices.cast(pa.list_(pa.int64())), amounts]
    return arrow.convert_to_text(pa.StructArray.from_arrays(members, ["indices", "values"]), ",")


def _parse_vector_items(
    block: Block, column: str, items: pa.Array, offsets: np.ndarray, list_format: ListFormat
) -> tuple[Cells, np.ndarray]:
    """Return the names and the amounts. An item with a zero or missing amount is missing."""
    separator, pairing = list_format.separator, list_format.pairing
    if pairing == POSITIONAL_PAIRING:
        is_item = (
            np.diff(arrow.get_offsets(items)) > 0 if separator == " " else np.ones(len(items), int)
        )
        item_indices = np.cumsum(is_item) - is_item  # NumPy pads numbers with extra spaces
        codes = item_indices - np.repeat(item_indices[offsets[:-1]], np.diff(offsets))
        names, texts = list(map(str, range(codes.max(initial=0) + 1))), items
    else:
        pairs = pc.split_pattern(items, pairing, max_splits=1, reverse=True)
        tokens, starts = pairs.flatten(), arrow.get_offsets(pairs)
        texts = tokens.take(arrow.from_integers(starts[1:] - 1))
        keys = pc.ascii_trim(tokens.take(arrow.from_integers(starts[:-1])), ITEM_TRIM_CHARACTERS)
        codes, values = read_cells(keys)
        names = values.decode_texts()
    amounts, is_text = _parse_amounts(texts, "." if "," in separator else block.decimal)
    if is_text.any():
        block.reject_rows(
            np.logical_or.reduceat(is_text, offsets[:-1]),
            lambda row: (
                f"{quote_text(items[offsets[row] + is_text[offsets[row] :].argmax()].as_py())} in "
                f"column {quote_text(column)} is not a number, as a vector's entries must be; fix "
                "it"
            ),
        )
    is_absent = ~(np.abs(amounts) > 0)
    distinct = read_strings([*names, ""], np.arange(len(names) + 1))
    cells = distinct.take_rows(np.where(is_absent, len(names), codes))
    return cells, np.where(is_absent, 1, amounts)


def _parse_amounts(texts: pa.Array, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the number in each of `texts`, and whether it is neither a number nor missing."""
    try:  # a cast avoids deduplicating numbers that all differ
        numbers = texts.cast(pa.float64())
        return np.frombuffer(numbers.buffers()[1] or b"", float, len(texts)), np.zeros(0, bool)
    except pa.ArrowInvalid:
        codes, values = read_cells(texts, decimal)
        return values.numbers[codes], (np.isnan(values.numbers) & ~values.is_missing)[codes]


def _parse_list_literal(text: str, is_typed: bool) -> list[str] | None:
    """Return the items of a printed list such as `['a', 'b']`, or None if `text` is not one.

    An item such as `[deleted]` or `(none)` has brackets too. So unquoted words count as a list only
    in square brackets with a comma, or if the column `is_typed`: it had typed lists in training.
    """
    if not (match := _LITERAL.fullmatch(text)):
        return None
    content = _NUMPY_SCALAR.sub(r"\1\2", match[match.lastindex or 1]).strip()
    is_square = match[1] is not None
    if _PRINTED_ARRAY.fullmatch(content) and (is_square or content[:1] in "'\""):
        tokens = _ITEM_BETWEEN_SPACES.findall(content)
    elif content[:1] in "'\"" or (is_square and "," in content) or (is_typed and not match[2]):
        tokens = _ITEM_BETWEEN_COMMAS.findall(content)
    else:
        return None
    return [_unquote(quoted) if quoted else bare.strip() for quoted, bare in tokens]


def _unquote(token: str) -> str:
    if "\\" in token:
        with suppress(SyntaxError, ValueError):
            return ast.literal_eval(token)
    return token[1:-1]


def _join_list_literal(text: str, list_format: ListFormat) -> str:
    """Return a cell with `separator` between its items, if it is a list in another notation."""
    separator, bracket, _, is_typed = list_format
    if bracket:
        is_other_notation = separator == "," and separator not in text and " " in text
    else:
        is_other_notation = separator in ", " or separator not in text or is_typed
    items = _parse_list_literal(text, is_typed) if is_other_notation else None
    return text if items is None else separator.join(items)


def _join_list_literals(text: pa.Array, list_format: ListFormat) -> pa.Array:
    """Apply `_join_list_literal` to each distinct cell, unless none can be in another notation."""
    content = arrow.get_text_bytes(text).tobytes()
    if list_format.bracket:
        may_match = list_format.separator == "," and b" " in content.replace(b", ", b"")
    else:
        may_match = any(opening in content for opening in b"[({")
    if not may_match:
        return text
    pattern = r"^[^,]* [^,]*$" if list_format.bracket else r"^\s*[\[({]"
    is_candidate = pc.match_substring_regex(text, pattern)
    if not np.any(arrow.to_integers(is_candidate)):
        return text
    codes = pc.dictionary_encode(text.filter(is_candidate))
    joined = [_join_list_literal(cell, list_format) for cell in codes.dictionary.to_pylist()]
    return pc.replace_with_mask(text, is_candidate, arrow.from_strings(joined).take(codes.indices))
