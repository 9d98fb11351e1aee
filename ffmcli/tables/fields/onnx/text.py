"""Parsing text in a graph, with the few string operators that ONNX has."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ffmcli.tables.fields.onnx.graph import Tensor, concatenate, where
from ffmcli.tables.fields.spellings import WHITESPACE
from ffmcli.tables.read.normalization import MISSING_WORDS

_MISSING_PATTERN = f"(?i)|{'|'.join(map(re.escape, MISSING_WORDS))}"
_NUMBER_PATTERN = r"[-+]?(\d{1,40}(\.\d{0,40})?|\.\d{1,40})([eE][-+]?\d\d?)?"
_INTEGER_PATTERN = r"(0|[1-9]\d{0,14})"  # short enough for a float64 to be exact
# By number style: the numbers that are one value however they are written.
_NORMALIZABLE_PATTERNS = {
    "": rf"[-+]?({_INTEGER_PATTERN}(\.\d*)?|\.\d+)([eE][-+][0-2]?\d)?",
    "codes": rf"-?{_INTEGER_PATTERN}(\.0*)?",
}
_NORMALIZED_NUMBER = re.compile(rf"-?{_INTEGER_PATTERN}(\.\d*[1-9])?")
_CLOSING_BRACKETS = dict(zip("[({<", "])}>", strict=True))


class GraphCells(NamedTuple):
    """The cells of one field in a graph. Each tensor has shape [rows, items]."""

    codes: Tensor  # int64: an index into `Field.list_onnx_values`, or -1 if the value is unseen
    numbers: Tensor  # float64: NaN if the cell is not a number
    text: Any = None  # a Tensor if the input is text
    amounts: Any = None  # for a list, a float64 Tensor that is 0 for absent items


def match_values(
    text: Tensor,
    names: Sequence[str],
    spellings: dict[str, str],
    number_style: str,
    needs_numbers: bool,
) -> GraphCells:
    """Return cells whose code is 1 + the index in `names`, 0 if missing, or -1 if unseen."""
    name_codes = {name: code for code, name in enumerate(names, 1)}
    number_codes = {
        float(name): code for name, code in name_codes.items() if _NORMALIZED_NUMBER.fullmatch(name)
    }
    for word in name_codes.keys() & {"true", "false"}:
        name_codes |= dict.fromkeys((word.title(), word.upper()), name_codes[word])
    aliases = {unicodedata.normalize("NFD", name): name for name in names if not name.isascii()}
    aliases |= {spelling.strip(WHITESPACE): name for spelling, name in spellings.items()}
    alias_codes = {alias: name_codes[name] for alias, name in aliases.items() if name in name_codes}
    text_codes = alias_codes | name_codes
    codes = text.map_keys([*text_codes], [*text_codes.values()])
    if number_codes or needs_numbers:
        numbers = parse_numbers(text)
    else:
        numbers = text.graph.add_constant(np.nan).broadcast_like(text)
    if number_codes:
        pattern = _NORMALIZABLE_PATTERNS.get(number_style, _NORMALIZABLE_PATTERNS[""])
        codes_by_number = (numbers + 0.0).map_keys([*number_codes], [*number_codes.values()])
        codes = where((codes < 0) & _match_pattern(text, pattern), codes_by_number, codes)
    return GraphCells(where(_match_pattern(text, _MISSING_PATTERN), 0, codes), numbers, text)


def map_lowercase(text: Tensor, slots_by_name: dict[str, int]) -> Tensor:
    """Return the slot of the name that each of `text` equals if case is ignored, or -1.

    Only the C locale exists on every machine, and it lowercases only ASCII. So a name with other
    letters is listed in each of its usual capitalizations.
    """
    lowercase_slots = {
        variant.encode().lower().decode(): slot
        for name, slot in slots_by_name.items()
        for variant in (name, name.lower(), name.upper(), name.title(), name.capitalize())
        if variant.lower() == name.lower()
    }
    # StringNormalizer rejects an empty tensor, so one element is appended.
    flat = concatenate([text.reshape(-1), text.to_tensor([""])])
    lowercase = flat.apply("StringNormalizer", case_change_action="LOWER", locale="C")
    slots = lowercase.map_keys([*lowercase_slots], [*lowercase_slots.values()])
    shape = text.apply("Shape", dtype=np.int64)
    return slots.apply("Slice", [0], [-1]).apply("Reshape", shape, allowzero=1)


def strip_brackets(items: Tensor, bracket: str) -> Tensor:
    """Return `items` without the list's brackets and, if it has those, their own quotes."""
    opening = bracket[-1:]
    for character in opening and f"{opening}{_CLOSING_BRACKETS.get(opening, '')}'\"":
        before, after = partition_text(items := trim_spaces(items), character)
        is_last = _match_pattern(items, f"[^{re.escape(character)}]*{re.escape(character)}")
        items = where(before.equals(""), after, where(is_last, before, items))
    return trim_spaces(items)


def split_text(text: Tensor, min_length: int, **attributes: Any) -> Tensor:
    """Split `text` along a new axis, which is padded with `min_length` empty strings."""
    padding = text.to_tensor([""] * min_length).broadcast_like(text.expand_dims())
    return concatenate([text.apply("StringSplit", **attributes), padding])


def partition_text(text: Tensor, delimiter: str) -> tuple[Tensor, Tensor]:
    """Return the text before the first `delimiter`, and the text between it and the next."""
    tokens = split_text(text, 2, delimiter=delimiter)
    return tokens.take_column(0), tokens.take_column(1)


def trim_spaces(text: Tensor) -> Tensor:
    return split_text(text, 1, maxsplit=0).take_column(0)


def trim_whitespace(text: Tensor) -> Tensor:
    """Trim spaces and control characters from a matrix. StringSplit itself trims only spaces."""

    def trim_controls() -> Tensor:
        trimmed = text
        for character in WHITESPACE[1:-1]:  # a runtime may truncate an attribute at a NUL
            tokens = split_text(trimmed, 1, delimiter=character)
            has_text = _match_pattern(tokens, r"(?s).*[^\x00-\x20].*").astype(np.int64)
            index, token_count = has_text.apply("ArgMax", axis=2, keepdims=1), has_text.sum(2)
            only_token = tokens.apply("GatherElements", index, axis=2).take_column(0)
            trimmed = where(token_count > 1, trimmed, where(token_count > 0, only_token, ""))
        return trimmed

    has_controls = _match_pattern(text, r"(?s).*[\x01-\x1f].*").astype(np.int64).sum([0, 1]) > 0
    return trim_spaces(text.graph.add_branch(has_controls, trim_controls, text))


def _match_pattern(text: Tensor, pattern: str) -> Tensor:
    return text.apply("RegexFullMatch", dtype=bool, pattern=pattern)


def parse_numbers(text: Tensor) -> Tensor:
    """Return each text's number, or NaN.

    Cast fails on other text, and it expects the decimal mark of the process's locale. So `1.25e3`
    is cast as `125e1`.
    """
    is_number = _match_pattern(text, _NUMBER_PATTERN)
    mantissa, exponent = partition_text(where(is_number, text, "0"), "e")
    mantissa, upper_exponent = partition_text(mantissa, "E")
    exponent = exponent.apply("StringConcat", upper_exponent)
    integer, fraction = partition_text(mantissa, ".")
    # With a 1 before its n digits, the fraction is in [10^n, 2 * 10^n).
    shifted = text.to_tensor("1").apply("StringConcat", fraction).astype(np.float64)
    digit_count = (np.log(shifted) / np.log(10) + 0.35).astype(np.int64)
    power = where(exponent.equals(""), "0", exponent).astype(np.int64) - digit_count
    digits = integer.apply("StringConcat", fraction).apply("StringConcat", "e")
    numbers = digits.apply("StringConcat", power.astype(object)).astype(np.float64)
    return where(is_number, numbers, np.nan)
