"""Detection of a text table's delimiter, header and decimal separator from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, product
from typing import NamedTuple

from ffmcli.config.messages import format_setting, quote_text
from ffmcli.config.table_options import NONE, REFIT_HINT, TableOptions, normalize_column_name
from ffmcli.errors import DataError

_DELIMITERS = ",\t;|\x01"
_RARE_DELIMITER = re.compile(r"""[^\w\s"',.;()\[\]{}/\\+$%\udc80-\udcff-]{2,5}|[~^¦§\x1f]""")
SUBSTITUTE_DELIMITER = "\x1f"  # replaces a multi-byte delimiter, which the parsers do not support
_SAMPLE_ROWS = 50
_TYPE_NAME = re.compile(
    r"(nullable|lowcardinality|array|u?(tiny|small|big)?int(eger)?|long|float|double( precision)?|"
    r"real|decimal|numeric|number|bool(ean)?|(fixed)?str(ing)?|text|n?(var)?char|character varying|"
    r"utf|uuid|enum|date|time|datetime|timestamp(tz)?|object|category|categorical|nominal|"
    r"continuous|discrete|token)\d*(_seq)?\s*([(\[<].*)?",
    re.IGNORECASE,
)
_NUMBER_LIST = re.compile(r"\W*\d+(,\d+)*(,\d{1,2},\d+|,\d+,\d{1,2}|,\d{4,},\d+)(,\d+)*\W*")
_GROUPED = r"[1-9]\d{0,2}[.,]\d{3}"
_AMBIGUOUS_NUMBER = re.compile(rf"\W*{_GROUPED}\W*")
_SHORT_INTEGER = re.compile(r"-?\d{2,3}")
_DECIMAL_PATTERNS = {
    ".": re.compile(r"\W*([\d, ]*\.\d+|\d{1,3}(,\d{3}){2,})\W*"),
    ",": re.compile(r"\W*[\d. ]*,\d+\W*"),
}


class Dialect(NamedTuple):
    """The delimiter and quoting rules of a text table."""

    delimiter: str
    quote: str = '"'  # empty if quotes are literal characters
    is_aligned: bool = False  # a run of spaces is one delimiter


class CsvRow(NamedTuple):
    """A row and the zero-based range of lines that it spans."""

    cells: list[str]
    start: int
    end: int

    @property
    def is_empty(self) -> bool:
        return not any(cell.strip() for cell in self.cells)


class CsvLayout(NamedTuple):
    """The detected dialect and the first rows. `rows[0]` is the header, if there is one."""

    dialect: Dialect
    rows: list[CsvRow]
    width: int
    match_count: int  # the number of expected names in the header


def read_rows(
    lines: Iterable[str], dialect: Dialect, escape: str | None = None
) -> Iterator[CsvRow]:
    """Parse rows with the slow `csv` module, to inspect the first rows or find a row's line."""
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 30))
    delimiter, quote, is_aligned = dialect
    if is_aligned:
        lines = (line.rstrip() + "\n" for line in lines)
    if len(delimiter) > 1:
        lines = (line.replace(delimiter, SUBSTITUTE_DELIMITER) for line in lines)
    csv_delimiter = SUBSTITUTE_DELIMITER if len(delimiter) > 1 else delimiter
    reader = csv.reader(
        lines,
        delimiter=csv_delimiter,
        quotechar=quote or None,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        escapechar=escape,
        skipinitialspace=csv_delimiter != " " or is_aligned,
    )
    start = 0
    with suppress(csv.Error):
        for cells in reader:
            if cells:
                yield CsvRow(cells, start, reader.line_num)
            start = reader.line_num


def find_layout(
    lines: list[str], options: TableOptions, expected: "ExpectedColumns"
) -> CsvLayout | None:
    """Return the layout that matches the most expected names, or else is most regular and widest.

    Without a header, an expected width counts as a match.
    """
    keys, widths = (
        set(map(normalize_column_name, expected.names)),
        set(map(len, expected.headerless_layouts)),
    )

    def read_layouts(dialects: Iterable[Dialect], escapes: list[str | None]) -> Iterator[CsvLayout]:
        for dialect, escape in product(dialects, escapes):
            non_empty_rows = (row for row in read_rows(lines, dialect, escape) if not row.is_empty)
            rows = list(islice(non_empty_rows, _SAMPLE_ROWS))
            if rows and options.header:
                yield _skip_title_rows(dialect, rows, keys)
            elif rows:
                width = _find_modal_width(rows)
                yield CsvLayout(dialect, rows, width, width in widths and width > 1)

    def make_dialect(delimiter: str) -> Dialect:
        if options.quote:
            return Dialect(delimiter, "" if options.quote == NONE else options.quote)
        fitted = expected.dialect
        return (
            Dialect(*fitted[:2]) if fitted and fitted.delimiter == delimiter else Dialect(delimiter)
        )

    def score_layout(layout: CsvLayout) -> tuple[int, bool, float, int, int]:
        (delimiter, *_), rows, width, match_count = layout
        regular_fraction = sum(len(row.cells) == width for row in rows) / len(rows)
        # A file delimited by tabs or semicolons may have as many decimal commas, but not the
        # reverse.
        rank = 1 if delimiter in "\t;" else 0 if delimiter in _DELIMITERS else -1
        if _is_part_of_longer_delimiter(delimiter, delimiters, lines):
            rank = -2
        return match_count, width > 1, regular_fraction, rank, width

    delimiters = [options.delimiter] if options.delimiter else _list_delimiter_candidates(lines)
    has_backslash = any("\\" in line for line in lines[:_SAMPLE_ROWS]) and "\\" not in delimiters
    dialects = (
        dialect for dialect in map(make_dialect, delimiters) if dialect.delimiter != dialect.quote
    )
    layouts = read_layouts(dialects, [None, "\\"] if has_backslash else [None])
    best = max(layouts, key=score_layout, default=None)
    if options.delimiter or not best or (best.width > 1 and best.match_count):
        return best
    # Spaces also occur inside cells, so a space delimiter requires rows of equal width and support
    # from the expected columns.
    space_dialect = make_dialect(" ")
    is_expected = not expected.names or (expected.dialect or best.dialect).delimiter == " "
    for layout in read_layouts([space_dialect._replace(is_aligned=True), space_dialect], [None]):
        is_rectangular = {len(row.cells) for row in layout.rows} == {layout.width}
        is_headerless = not options.header and best.width == 1 and (is_expected or not widths)
        if (
            is_rectangular
            and layout.width > 1
            and (layout.match_count > best.match_count or is_headerless)
        ):
            has_runs = re.search(r"(?m)^ |  | \r?$", "".join(lines[layout.rows[0].start :]))
            return layout if has_runs else layout._replace(dialect=space_dialect)
    return best


def is_type_row(layout: CsvLayout) -> bool:
    """Return whether the row below the header, and not the next, has only names of types."""
    has_only_types = [
        all(_TYPE_NAME.fullmatch(cell.strip()) for cell in row.cells) for row in layout.rows[1:3]
    ]
    return layout.width > 1 and has_only_types in ([True], [True, False])


def _find_modal_width(rows: Iterable[CsvRow]) -> int:
    """Return the most frequent cell count, the first one in a tie, or 0 without rows."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=counts.__getitem__, default=0)


def _list_delimiter_candidates(lines: list[str]) -> list[str]:
    first_line = next(filter(str.strip, lines), "")
    rare = Counter(_RARE_DELIMITER.findall(first_line)).most_common(1)
    return [*_DELIMITERS, *(delimiter for delimiter, _ in rare)]


def _is_part_of_longer_delimiter(delimiter: str, delimiters: list[str], lines: list[str]) -> bool:
    """Return whether `delimiter` occurs only inside a longer candidate, as `|` does in `||`."""
    longest, head = max(delimiters, key=len), "".join(lines[:_SAMPLE_ROWS])
    return (
        delimiter != longest and delimiter in longest and delimiter not in head.replace(longest, "")
    )


def _skip_title_rows(dialect: Dialect, rows: list[CsvRow], keys: set[str]) -> CsvLayout:
    """Return the layout from the header row on. Spreadsheets pad title rows with empty cells."""
    width = _find_modal_width(reversed(rows))

    def score_header(index: int) -> tuple[int, bool]:
        names = [normalize_column_name(cell) for cell in rows[index].cells]
        is_full = len(names) >= width and (2 * sum(map(bool, names)) > width or bool(names[-1]))
        return len(keys.intersection(names)), is_full

    header_index = max(range(len(rows)), key=score_header)
    return CsvLayout(
        dialect, rows[header_index:], len(rows[header_index].cells), score_header(header_index)[0]
    )


class DecimalHint(NamedTuple):
    """The decimal separator of the table that a schema was fitted on."""

    separator: str | None = None
    is_explicit: bool = False


class ExpectedColumns(NamedTuple):
    """The information about a table's columns that is available before it is read."""

    names: Sequence[str] = ()  # used to find the header row
    headerless_layouts: Sequence[
        Sequence[str]
    ] = ()  # without a header, the names for each possible width
    decimal: DecimalHint = DecimalHint()
    dialect: Dialect | None = None  # the dialect of the table that the schema was fitted on
    leading_names: Sequence[str] = ()  # for any other width: the names of the first columns

    def drop_columns(self, names: Collection[str]) -> "ExpectedColumns":
        lists = [
            [name for name in group if name not in names]
            for group in (self.names, *self.headerless_layouts)
        ]
        return self._replace(names=lists[0], headerless_layouts=lists[1:])

    def get_headerless_names(self, column_count: int, source: str) -> list[str]:
        """Return the names for a table without a header that has `column_count` columns."""
        names = next(
            (names for names in self.headerless_layouts if len(names) == column_count), None
        )
        if names is None and 0 < len(self.leading_names) <= column_count:
            return [*self.leading_names, *[""] * (column_count - len(self.leading_names))]
        if names is None and self.headerless_layouts:
            widths = " or ".join(map(str, sorted(set(map(len, self.headerless_layouts)))))
            raise DataError(
                f"{source} has {column_count} columns, but the schema was fitted on "
                f"{len(self.headerless_layouts[0])} with no header, and takes {widths} here; fix "
                f"the table, or {REFIT_HINT}"
            )
        return list(names or map(str, range(column_count)))


def find_decimal(
    lines: list[str], dialect: Dialect, hint: DecimalHint, source: str, line: int
) -> str | None:
    """Return the decimal separator that the cells imply, if any, to read cells like `1,234`."""
    delimiter = dialect.delimiter
    rows = [row for row in read_rows(lines, dialect) if not row.is_empty]
    width = _find_modal_width(rows)
    rows = [row for row in rows if len(row.cells) == width]
    votes: Counter[str] = Counter()
    ambiguous_examples: dict[str, str] = {}
    for column in zip(*(row.cells for row in rows), strict=True):
        cells = set(column)
        punctuated = [cell for cell in cells if "," in cell or "." in cell]
        if any(cell.count(",") > 1 and _NUMBER_LIST.fullmatch(cell[:40]) for cell in punctuated):
            continue  # in a column that contains 3,17,5, the cell 3,17 is also a list
        ambiguous = set(filter(_AMBIGUOUS_NUMBER.fullmatch, punctuated))
        unambiguous = [cell for cell in punctuated if cell not in ambiguous and len(cell) < 40]
        for separator, pattern in _DECIMAL_PATTERNS.items():
            votes[separator] += sum(1 for cell in unambiguous if pattern.fullmatch(cell))
        if ambiguous:
            cell = min(ambiguous)
            separator, other_separator = ".," if "." in cell else ",."
            ambiguous_examples[separator] = cell
            if hint == (separator, True) and not unambiguous:
                return separator
            if (
                delimiter != ","
                and not (unambiguous or hint.separator)
                and any(map(_SHORT_INTEGER.fullmatch, cells))
            ):
                # 987 in a column with 1.234 implies a thousands separator.
                votes[other_separator] += 1
    if votes["."] != votes[","]:
        return max(votes, key=votes.__getitem__)
    if hint.separator:
        return hint.separator
    usual, unusual = ",." if delimiter == ";" else ".,"
    if delimiter != "," and unusual in ambiguous_examples:
        cell = ambiguous_examples[unusual]
        line += next(row.start for row in rows if cell in row.cells)
        raise DataError(
            f"{source}, line {line}: the separator in {quote_text(cell)} may be a decimal or a "
            f"thousands separator; give {format_setting('decimal', '.')} or "
            f"{format_setting('decimal', ',')}"
        )
    return usual if usual in ambiguous_examples else None
