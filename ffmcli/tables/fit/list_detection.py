"""Detection of columns whose cells are lists or vectors, and of their syntax.

Commas and spaces also occur in names, prose and numbers. In a list column, the same items recur in
other cells and at any position.
"""

import re
import string
from collections import Counter
from collections.abc import Collection
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffmcli.tables.fields.column_spec import ColumnSpec
from ffmcli.tables.fields.parsing.lists import (
    ITEM_TRIM_CHARACTERS,
    POSITIONAL_PAIRING,
    SPARK_BRACKET,
    SPARK_VECTOR_PATTERN,
)
from ffmcli.tables.fit.sample import LabeledSample, count_value_rows
from ffmcli.tables.read import arrow
from ffmcli.tables.read.cells import read_cells

_MAX_SAMPLE_CELLS, _MAX_SAMPLE_BYTES = 2000, 1 << 18
_WORD_BYTES = f"{string.ascii_letters}{string.digits}.".encode()
_HIVE_SEPARATOR = "\x02"
_COMMON_SEPARATORS = ",;^\t\n"
_PROSE_PUNCTUATION = set("-_/\\:+&'\"*=@%$()!? ")
_BRACKETED = re.compile(
    r"((?:array|WrappedArray|Array(?:Seq|Buffer)?|List|Vector|c)?\()(.*)\)|(\[)(.*)\]|(\{)(.*)\}|(<)(.*)>",
    re.DOTALL,
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf|nan?|null|none|", re.IGNORECASE)
_FRACTION = re.compile(r"\.\d*[1-9]|e-")
_STOP_WORDS = set(
    """an and are at be but by for from has have in is it my not of on or that the this to very was
    we with you das der die ist mit und de du el en est et la le les los que un""".split()  # noqa: SIM905
)


def find_list(column: str, sample: LabeledSample) -> tuple[ColumnSpec | None, bool]:
    """Return the spec of `column` if its cells are lists, or None, and whether that is certain."""
    text, values = sample.block.get_text(column), sample.block.get_cells(column).values
    punctuation = arrow.get_text_bytes(text).tobytes().translate(None, _WORD_BYTES)
    has_words = (np.isnan(values.numbers) & ~values.is_missing).any()
    has_custom_separator = sample.separator != "|"
    if not (
        has_custom_separator
        or (punctuation and has_words)
        or b"," in punctuation
        or b" " in punctuation
    ):
        return None, True
    distinct = pc.unique(text)
    cells = _sample_cells(distinct)
    if has_words and (column_spec := _detect_bracketed_list(column, cells)):
        return column_spec, True
    default_separator = (
        _HIVE_SEPARATOR if _HIVE_SEPARATOR.encode() in punctuation else sample.separator
    )
    if any(default_separator in cell or arrow.PAIR_SEPARATOR in cell for cell in cells):
        column_spec = ColumnSpec(
            column,
            default_separator,
            pairing=_detect_pairing(_split_cells(cells, default_separator)),
        )
        if column_spec.pairing or _has_repeated_items(column_spec, sample):
            return column_spec, True
    uncertain_spec = None
    for separator in _list_separator_candidates(cells):
        lists = _split_cells(cells, separator)
        if _are_numbers(cells, lists, separator):
            continue
        # Otherwise the cells are a few fixed points, such as map coordinates.
        is_varied = len(distinct) > len(text) / 4
        if is_varied and separator in " ,;^" and (pairing := _detect_pairing(lists)):
            return ColumnSpec(column, separator, pairing=pairing), True
        are_lists = _are_lists([list(filter(None, items)) for items in lists], separator)
        if are_lists:
            return ColumnSpec(column, separator), True
        if are_lists is None and not uncertain_spec:
            uncertain_spec = ColumnSpec(column, separator)
    return uncertain_spec, uncertain_spec is None


def find_code_list(column: str, sample: LabeledSample) -> ColumnSpec | None:
    """Return the column spec if the cells split into codes that repeat at any position."""
    cells = _sample_cells(pc.unique(sample.block.get_text(column)))
    for separator in " ,;":
        counts = Counter(item for items in _split_cells(cells, separator) for item in items)
        if counts.total() >= max(2 * len(cells), 3 * len(counts), 1) and _are_codes(counts):
            return ColumnSpec(column, separator)
    return None


def _are_codes(items: Collection[str]) -> bool:
    return sum(bool(re.fullmatch(r"\S*\d\S*", item)) for item in items) > 0.9 * len(items)


def read_declared_list(column: str, sample: LabeledSample) -> ColumnSpec:
    """Return the spec of a column that is known to hold lists."""
    if arrow.is_list_like(sample.get_type(column)):
        # The sample holds typed lists as joined text.
        lists = _split_cells(
            _sample_cells(pc.unique(sample.block.get_text(column))), sample.separator
        )
        return ColumnSpec(column, sample.separator, pairing=_detect_pairing(lists), is_typed=True)
    text = arrow.get_text_bytes(sample.block.get_text(column)).tobytes().decode()
    detected = find_list(column, sample)[0] or find_code_list(column, sample)
    if detected and (sample.separator not in text or detected.separator == sample.separator):
        return detected
    separators = (
        separator for separator in (sample.separator, _HIVE_SEPARATOR, *",;^") if separator in text
    )
    return ColumnSpec(column, next(separators, sample.separator))


def _sample_cells(distinct: pa.Array) -> list[str]:
    """Return evenly spaced cells of `distinct`, without the missing ones."""
    step_for_bytes = min(
        len(arrow.get_text_bytes(distinct)) // _MAX_SAMPLE_BYTES, len(distinct) // 50
    )
    step = 1 + max(step_for_bytes, len(distinct) // _MAX_SAMPLE_CELLS)
    sampled = distinct.take(arrow.from_integers(np.arange(0, len(distinct), step)))
    codes, values = read_cells(sampled)
    return [cell.strip() for cell in compress(sampled.to_pylist(), ~values.is_missing[codes])]


def _split_cells(
    cells: list[str], separator: str, strip_characters: str | None = None
) -> list[list[str]]:
    delimiter = None if separator == " " else separator
    return [[item.strip(strip_characters) for item in cell.split(delimiter)] for cell in cells]


def _detect_bracketed_list(column: str, cells: list[str]) -> ColumnSpec | None:
    if any(
        cell[:1] == "(" and re.match(SPARK_VECTOR_PATTERN, cell.replace(" ", "")) for cell in cells
    ):
        return ColumnSpec(column, ",", bracket=SPARK_BRACKET, pairing=arrow.PAIR_SEPARATOR)
    matches = [
        [*filter(None, match.groups()), ""][:2]
        for match in map(_BRACKETED.fullmatch, cells)
        if match
    ]
    if 2 * len(matches) <= len(cells):
        return None
    bracket = Counter(opening for opening, _ in matches).most_common(1)[0][0]
    contents = [content for _, content in matches]
    text = "\0".join(contents)
    # Each separator maps to the text that indicates it.
    indicators = {" '": "' '", "><": "><", ",": ",", ";": ";", "|": "|"}
    indicators |= {" ": " "} if bracket == "[" else {}
    separator = next(
        (candidate for candidate, indicator in indicators.items() if indicator in text), ""
    )
    if not separator and bracket != "[":
        return None
    lists = _split_cells(contents, separator or ",", ITEM_TRIM_CHARACTERS)
    if _is_prose(lists, separator) and not re.search("['\"]", text):
        return None
    pairing = _detect_pairing(lists, allow_integers=bracket == "{")
    return ColumnSpec(column, separator or ",", bracket=bracket, pairing=pairing)


def _has_repeated_items(column_spec: ColumnSpec, sample: LabeledSample) -> bool:
    """Return whether at least 2% of the cells have several items, and the items repeat."""
    cells, lengths, _ = column_spec.get_items(sample.block)
    return (
        bool(np.mean(lengths > 1) >= 0.02)
        and 2 * len(count_value_rows(cells.values)) <= lengths.sum()
    )


def _list_separator_candidates(cells: list[str]) -> list[str]:
    text = "\0".join(cells)
    runs = Counter(re.findall(r"[^\w\s.\0]+|_", text)).most_common(3)
    candidates = dict.fromkeys(
        [*_COMMON_SEPARATORS, *(run for run, _ in runs if len(run) < 5), " "]
    )
    return [
        separator
        for separator in candidates
        if sum(separator in cell for cell in cells) > 0.02 * len(cells)
    ]


def _detect_pairing(lists: list[list[str]], allow_integers: bool = False) -> str:
    """Return how vector items encode their values, or "" if `lists` are not vectors."""
    lists = [items for items in lists if any(items)]
    items = [item for items in lists for item in items]
    for separator in arrow.PAIR_SEPARATOR, ":", "=":
        if items and all(separator in item for item in items if item):
            amounts = [item.rpartition(separator)[2].strip() for item in items]
            are_weights = (
                separator == arrow.PAIR_SEPARATOR
                or allow_integers
                or any(map(_FRACTION.search, amounts))
            )
            return separator if are_weights and all(map(_NUMBER.fullmatch, amounts)) else ""
    if len(items) <= 1.5 * len(lists) or not all(map(_NUMBER.fullmatch, items)):
        return ""
    has_fixed_length, distinct_count = len(set(map(len, lists))) == 1, len(set(items))
    if any(map(_FRACTION.search, items)):
        return POSITIONAL_PAIRING if has_fixed_length or distinct_count > 32 else ""
    # Flags and counts, unlike tags, repeat within a cell.
    repeating_count = sum(len(set(items)) < len(items) for items in lists)
    return (
        POSITIONAL_PAIRING
        if has_fixed_length and distinct_count <= 32 and repeating_count > 0.9 * len(lists)
        else ""
    )


def _are_numbers(cells: list[str], lists: list[list[str]], separator: str) -> bool:
    """Return whether `separator` is part of numbers, as in `1,234`, `3,5` and `12:05`."""
    long_lists = [items for items in lists if len(items) > 1]
    zero_padded_counts = [
        sum(item[:1] == "0" and item[:2].isdigit() and len(item) > 1 for item in items)
        for items in (
            [items[0] for items in long_lists],
            [item for items in long_lists for item in items[1:]],
        )
    ]
    if not zero_padded_counts[0] and zero_padded_counts[1] > 0.03 * len(long_lists):
        return True
    values = read_cells(arrow.from_strings([cell for cell in cells if separator in cell])).values
    if np.isnan(values.numbers).sum() > min(2, len(values.keys) / 4):
        return False
    later_items = {item for items in long_lists for item in items[1:]}
    # As decimals, 5 and 50 would be the same value.
    if any(len(item) == 1 and f"{item}0" in later_items for item in later_items):
        return False
    # Lists of ids such as 106,121 have items of a single width.
    widths = {len(item) for items in long_lists for item in items}
    return len(widths) > 1 or widths == {1}


def _are_lists(lists: list[list[str]], separator: str) -> bool | None:
    """Return whether the cells that `separator` split are lists, or None if that is uncertain."""
    lists = [items for items in lists if items]
    counts = Counter(item for items in lists for item in items)
    if not counts or _is_prose(lists, separator):
        return False
    lengths = Counter(map(len, lists))
    has_varying_length = max(lengths.values()) < 0.97 * len(lists)
    are_codes = _are_codes(counts)
    is_unambiguous = not set(separator) <= _PROSE_PUNCTUATION or (separator == " " and are_codes)
    if is_unambiguous and are_codes and len(lengths) >= 4:
        return True
    first_items = {items[0] for items in lists}
    also_occurs_first = [
        item in first_items for items in lists for item in items[1:] if counts[item] > 1
    ]
    mean_item_count = counts.total() / len(counts)
    reordered_fraction = sum(also_occurs_first) / max(len(also_occurs_first), 1)
    if is_unambiguous:
        if mean_item_count < 1.5 or reordered_fraction < 0.3:
            return False
        is_grouped = separator in ", " and all(item.isdigit() and len(item) == 3 for item in counts)
        return True if not is_grouped or len(lists) >= 30 else None
    if mean_item_count < 3 or reordered_fraction < 0.5:
        return False
    has_many_combinations = len(lists) >= 2 * len(counts)
    if separator == " ":
        # Words repeat within a cell, but tags do not.
        repeating_count = sum(len(set(items)) < len(items) for items in lists)
        has_many_combinations &= repeating_count < 0.3 * len(lists)
        return True if has_many_combinations and (has_varying_length or min(lengths) > 2) else None
    return has_varying_length and (has_many_combinations or reordered_fraction > 0.7)


def _is_prose(lists: list[list[str]], separator: str) -> bool:
    rows = [" ".join(items).lower().split() for items in lists]
    word_count = sum(map(len, rows))
    if word_count < 2.5 * (len(rows) if separator == " " else sum(map(len, lists))):
        return False
    stop_words = [_STOP_WORDS.intersection(row) for row in rows]
    has_grammar = sum(map(bool, stop_words)) > 0.2 * len(rows) and len(set().union(*stop_words)) > 1
    return has_grammar or 2 * sum(bool(row) and row[-1][-1] in ".!?" for row in rows) > len(rows)
