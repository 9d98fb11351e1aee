"""A block of consecutive table rows, independent of the input format."""

import difflib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from ffmcli.config.messages import format_list, format_setting, quote_text
from ffmcli.config.table_options import normalize_column_name
from ffmcli.data.chunk import SkippedRow
from ffmcli.errors import DataError
from ffmcli.tables.read import arrow
from ffmcli.tables.read.cells import Cells, read_cells

if TYPE_CHECKING:
    from ffmcli.tables.read.sniffing import Dialect

MAX_COLUMNS = 20_000
BLOCK_CELLS = 1 << 20  # the maximum per block; encoding uses about 50 bytes per cell

Result = TypeVar("Result")


@dataclass(eq=False)
class Header:
    """The names of a table's columns, and what its reader detected about them."""

    names: list[str]
    source: str
    dialect: "Dialect | None" = None  # only for delimited text
    detected_decimal: str | None = None  # the decimal separator, if the text reveals it
    absent_columns: Sequence[str] = ()  # expected JSON keys that the first rows lack
    partition_columns: Sequence[str] = ()  # columns parsed from directory names
    key_types: dict[str, str] = field(default_factory=dict)  # by column key; see `key_types.py`
    nested_keys: frozenset[str] = frozenset()  # keys of the nested and null-typed columns

    def __post_init__(self) -> None:
        self.names = [
            " ".join(name.split()) or f"Unnamed: {index}" for index, name in enumerate(self.names)
        ]
        if len(self.names) > MAX_COLUMNS:
            raise DataError(
                f"{self.source}: {len(self.names):,} columns; the limit is {MAX_COLUMNS:,}"
            )
        self.indices: dict[str, int] = {}
        for index, name in enumerate(self.names):
            if self.indices.setdefault(normalize_column_name(name), index) != index:
                raise DataError(
                    f"{self.source}: the column name {quote_text(name)} is repeated; rename one, "
                    f"or give {format_setting('header', False)} if the first row is data"
                )

    def __contains__(self, name: str) -> bool:
        return normalize_column_name(name) in self.indices

    def is_optional(self, name: str) -> bool:
        """Return whether `name` is a member of a nested column, which any row may lack."""
        components = normalize_column_name(name).split(".")
        prefixes = (".".join(components[: end + 1]) for end in range(len(components)))
        return not self.nested_keys.isdisjoint(prefixes)

    def get_index(self, name: str, purpose: str = "") -> int:
        """Return the index of column `name`, or raise a DataError that includes `purpose`."""
        if name not in self:
            raise DataError(
                f"{self.source} has no column {quote_text(name)}{purpose}{self._format_hint(name)}"
            )
        return self.indices[normalize_column_name(name)]

    def _format_hint(self, name: str) -> str:
        """Return the suggestion that ends an error message about the missing column `name`."""
        if len(self.names) == 1:
            return (
                f"; its only column is {quote_text(self.names[0])}, so check "
                f"{format_setting('delimiter')}"
            )
        if close_matches := difflib.get_close_matches(
            normalize_column_name(name), self.indices, 1, 0.7
        ):
            return f"; did you mean {quote_text(self.names[self.indices[close_matches[0]]])}?"
        advice = f" (to name columns by number, give {format_setting('header', False)})"
        return f"; its columns are {format_list(self.names)}{advice if name.isdigit() else ''}"


class BadRowsError(DataError):
    """An error for the malformed `rows` of a block. The message describes the first one."""

    def __init__(self, rows: np.ndarray, explain: Callable[[int], str]) -> None:
        super().__init__(explain(int(rows[0])))
        self.rows, self.explain = rows, explain

    def __reduce__(self) -> tuple[Any, ...]:
        return DataError, (self.message,)


class TableRows(NamedTuple):
    """The parsed rows of a block. `locate(row)` formats a row's location for messages."""

    batch: pa.RecordBatch
    locate: Callable[[int], str]
    skipped: Sequence[SkippedRow] = ()
    empty_rows: np.ndarray = np.empty(0, np.int64)  # indices of the rows that have only delimiters

    def drop_rows(
        self, rows: np.ndarray, explain: Callable[[int], str] | None = None
    ) -> "TableRows":
        """Remove the sorted `rows`. With `explain`, record them as skipped with its message."""
        if not len(rows):
            return self
        retained_rows = np.delete(np.arange(self.batch.num_rows), rows)
        skipped = [*self.skipped]
        if explain:
            skipped += [SkippedRow(row, partial(explain, row)) for row in rows.tolist()]
        skipped.sort(key=lambda row: row.row_index)
        indices = np.searchsorted(retained_rows, [row.row_index for row in skipped]).tolist()
        locate = self.locate
        return TableRows(
            self.batch.take(arrow.from_integers(retained_rows)),
            lambda row: locate(int(retained_rows[row])),
            [row._replace(row_index=index) for row, index in zip(skipped, indices, strict=True)],
            np.flatnonzero(np.isin(retained_rows, self.empty_rows)),
        )


class Block:
    """Columns of equal length, which are loaded on first use, possibly on another thread."""

    def __init__(
        self,
        header: Header,
        load: Callable[[], TableRows],
        decimal: str = ".",
        key: Hashable = None,
    ) -> None:
        self.header, self.decimal = header, decimal
        self.key = key  # identifies the same rows in every pass
        self.skip_bad_rows = False  # whether malformed rows are skipped instead of raising an error
        self.cached_length: int | None = None  # the row count, if restored from a `CellCache`
        self.memo: dict[Hashable, Any] = {}
        # `locate` reloads the rows, so a chunk that stores it does not keep the cells in memory.
        self.locate: Callable[[int], str] = lambda row: load().locate(row)
        self._load = load
        self._rows: TableRows | None = None

    def __len__(self) -> int:
        return self.batch.num_rows if self.cached_length is None else self.cached_length

    @property
    def rows(self) -> TableRows:
        if self._rows is None:
            self._rows = self._load()
        return self._rows

    @property
    def batch(self) -> pa.RecordBatch:
        return self.rows.batch

    @property
    def skipped(self) -> list[SkippedRow]:
        return [*self.rows.skipped] if self.cached_length is None else []

    def transform_rows(
        self,
        transform: Callable[[TableRows], TableRows],
        key: Hashable = None,
        header: Header | None = None,
    ) -> "Block":
        """Return a new block that applies `transform` to this block's rows on first use."""
        rows, load = self._rows, self._load
        block = Block(header or self.header, lambda: transform(rows or load()), self.decimal, key)
        block.skip_bad_rows = self.skip_bad_rows
        return block

    def drop_empty_rows(self) -> "Block":
        return self.transform_rows(
            lambda rows: rows.drop_rows(rows.empty_rows), self.key and (self.key, "non-empty")
        )

    def apply_to_valid_rows(self, function: Callable[["Block"], Result]) -> tuple["Block", Result]:
        """Return the block that `function` accepted, and its result.

        If bad rows are skipped, remove the rows that `function` rejects and call it again.
        """
        block = self
        while True:
            try:
                return block, function(block)
            except BadRowsError as error:
                if not self.skip_bad_rows:
                    raise
                block = block.transform_rows(
                    partial(TableRows.drop_rows, rows=error.rows, explain=error.explain)
                )

    def reject_rows(self, is_invalid: np.ndarray, describe_error: Callable[[int], str]) -> None:
        """Raise BadRowsError if any row `is_invalid`. `describe_error(row)` returns the reason."""
        if is_invalid.any():
            locate = self.locate
            raise BadRowsError(
                np.flatnonzero(is_invalid), lambda row: f"{locate(row)}: {describe_error(row)}"
            )

    def get_column(self, name: str) -> pa.Array:
        """Return column `name` with its original type."""
        return self.batch.column(self.header.get_index(name))

    def get_text(self, name: str, separator: str = "|") -> pa.Array:
        return self._convert_column(name, lambda column: arrow.convert_to_text(column, separator))

    def get_cells(self, name: str, style: str = "") -> Cells:
        key = (name, style) if style else name
        if key not in self.memo:
            self.memo[key] = self._convert_column(
                name, lambda cells: read_cells(cells, self.decimal, style)
            )
        return self.memo[key]

    def _convert_column(self, name: str, convert: Callable[[pa.Array], Any]) -> Any:
        column = self.get_column(name)
        try:
            return convert(column)
        except arrow.ConversionError as error:
            raise DataError(f"{self.header.source}: column {quote_text(name)} {error}") from error
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise DataError(
                f"{self.header.source}: column {quote_text(name)} holds "
                f"{quote_text(str(column.type))}, which is neither text nor numbers; leave it out "
                f"with {format_setting('ignore')}"
            ) from error


def append_columns(
    blocks: Iterable[Block], choose_values: Callable[[Header], Mapping[str, str]]
) -> Iterator[Block]:
    """Append to each block the constant columns that `choose_values` returns for its header."""
    header = None
    for block in blocks:
        if block.header is not header:
            header, values = block.header, choose_values(block.header)
            extended_header = replace(header, names=[*header.names, *values]) if values else header
            extend_rows = partial(_append_constants, [*values.values()])
        yield block.transform_rows(extend_rows, block.key, extended_header) if values else block


def _append_constants(values: Sequence[str], rows: TableRows) -> TableRows:
    constants = [pa.repeat(arrow.make_text_scalar(value), len(rows.batch)) for value in values]
    return rows._replace(batch=arrow.make_batch([*rows.batch.columns, *constants]))


def format_row_location(source: str, first_row: int, row: int) -> str:
    """Format the location of index `row` in a block whose first row has the number `first_row`."""
    return f"{source}, row {first_row + row}"
