"""A reader of CSV and TSV files that parses one chunk at a time with Arrow."""

import re
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import InvalidRow, ParseOptions

from ffmcli.config.messages import format_setting, quote_text
from ffmcli.config.table_options import TableOptions
from ffmcli.errors import DataError
from ffmcli.tables.read import arrow
from ffmcli.tables.read.block import BLOCK_CELLS, Block, Header, TableRows
from ffmcli.tables.read.chunking import CellLayout, TextChunk, TextReader
from ffmcli.tables.read.sniffing import (
    SUBSTITUTE_DELIMITER,
    CsvLayout,
    CsvRow,
    Dialect,
    ExpectedColumns,
    find_decimal,
    find_layout,
    is_type_row,
    read_rows,
)

_CHUNK_BYTES, _MAX_CHUNK_BYTES = 4 << 20, 32 << 20
_CHUNK_BYTES_PER_COLUMN = 1 << 14  # each column of each chunk has a fixed cost
_EXTRA_SPACES = re.compile(rb'("[^"]*")|^ +| +(?= |\r?$)', re.MULTILINE)
_BLANK = " \t\r\n\x1a"
_REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def iter_delimited_blocks(
    reader: TextReader, options: TableOptions, expected: ExpectedColumns, chunk_scale: int
) -> Iterator[Block]:
    """Detect the layout, then yield one block per chunk, and at least one block.

    Later chunks are up to `chunk_scale` times as large as the first.
    """
    layout, lines = _read_head(reader, options, expected)
    dialect, (first_row, *_), width, _ = layout
    delimiter = dialect.delimiter
    names = first_row.cells if options.header else expected.get_headerless_names(width, reader.name)
    header = Header(names, reader.name, dialect)
    header_line_count = layout.rows[is_type_row(layout)].end if options.header else 0
    header_bytes = "".join(lines[:header_line_count]).encode(errors="surrogateescape")
    # Validate the header's encoding, because only data rows may be skipped as invalid UTF-8.
    reader.peek_lines().replace_text(header_bytes).decode_lines()
    reader.consume_bytes(len(header_bytes), header_line_count)
    body = lines[header_line_count:]
    decimal = options.decimal or find_decimal(
        body, dialect, expected.decimal, reader.name, reader.line_number
    )
    # With a comma delimiter, a decimal point says nothing about the locale.
    if (decimal, delimiter) != (".", ","):
        header.detected_decimal = decimal
    chunk_bytes = min(max(_CHUNK_BYTES, width * _CHUNK_BYTES_PER_COLUMN), _MAX_CHUNK_BYTES)
    if body:
        chunk_bytes = min(chunk_bytes, BLOCK_CELLS * sum(map(len, body)) // (len(body) * width) + 1)
    parser = _CsvParser(
        header.names, dialect, options.skip_bad_rows, first_row.cells * options.header
    )
    # Prose contains commas, so two or three of its lines may resemble complete rows by chance.
    ambiguous_line_count = 10 if delimiter in ", " else 2
    cell_layout = CellLayout(
        np.array([*delimiter.encode()], np.uint8),
        width,
        ord(dialect.quote or "\0"),
        sys.maxsize if options.quote or width == 1 else ambiguous_line_count,
    )
    chunk, max_bytes = None, min(chunk_scale * chunk_bytes, _MAX_CHUNK_BYTES)
    for chunk in reader.iter_chunks(chunk_bytes, cell_layout, max_bytes):
        yield Block(header, partial(parser.parse_chunk, chunk), decimal or ".", chunk.key)
    if chunk is None:
        yield Block(header, lambda: TableRows(arrow.make_blank_batch(0, width), str))


def _read_head(
    reader: TextReader, options: TableOptions, expected: ExpectedColumns
) -> tuple[CsvLayout, list[str]]:
    """Return the layout and the first lines.

    A slow pipe needs to send only the header and one row before this returns.
    """
    while True:
        errors = "surrogateescape" if options.skip_bad_rows else "strict"
        lines = reader.peek_lines().decode_lines(errors).readlines()
        if layout := find_layout(lines, options, expected):
            is_sample_complete = reader.is_exhausted or len(lines) > 100 or not options.header
            has_data_row = any(line.strip(" \r\n") for line in lines[layout.rows[0].end :])
            if is_sample_complete or (layout.match_count and has_data_row):
                return layout, lines
        if reader.is_exhausted:
            raise DataError(f"{reader.name} is empty")
        reader.extend_head()


class _CsvParser(NamedTuple):
    names: list[str]
    dialect: Dialect
    skip_bad_rows: bool
    header_cells: list[str]  # as written; empty without a header

    @property
    def delimiter(self) -> str:
        return self.dialect.delimiter

    @property
    def arrow_delimiter(self) -> str:
        """Return the single-byte delimiter that is passed to Arrow."""
        return self.delimiter if len(self.delimiter.encode()) == 1 else SUBSTITUTE_DELIMITER

    def parse_chunk(self, chunk: TextChunk) -> TableRows:
        """Parse `chunk`. Blank lines are dropped; a line of any number of delimiters is a row."""
        if chunk.error_message:
            if not self.skip_bad_rows:
                raise DataError(chunk.error_message)
            return chunk.make_skipped_rows(len(self.names))
        chunk, has_invalid_bytes = self._ensure_utf8(chunk)
        batch, ragged_rows, escape = self._parse_detecting_escapes(chunk)

        def iter_csv_rows() -> Iterator[CsvRow]:
            return read_rows(chunk.decode_lines(), self.dialect, escape)

        def locate(row: int) -> str:
            csv_row = next(islice(iter_csv_rows(), row, None), None)
            return f"{chunk.source}, line {chunk.first_line + (csv_row.start if csv_row else 0)}"

        batch = _insert_blank_rows(batch, list(ragged_rows))
        dropped_rows = [
            row
            for row, ragged_row in ragged_rows.items()
            if not ragged_row.text.strip(_BLANK.replace(self.arrow_delimiter, ""))
        ]
        dropped_rows += _find_repeated_headers(batch, self.header_cells)
        empty_rows = _find_empty_rows(batch)
        # In a one-column table, an empty cell is a row only if it is quoted.
        if len(self.names) == 1 and len(empty_rows):
            lines, starts = chunk.decode_lines().readlines(), [row.start for row in iter_csv_rows()]
            first_lines = (
                (row, lines[starts[row]]) for row in empty_rows.tolist() if row < len(starts)
            )
            dropped_rows += [row for row, line in first_lines if not line.strip(_BLANK)]
        errors = {
            row: self._describe_ragged_row(ragged_row)
            for row, ragged_row in ragged_rows.items()
            if self._has_text(ragged_row)
        }
        if has_invalid_bytes:
            message = (
                f"the row is not UTF-8 text; fix it, or give the right {format_setting('encoding')}"
            )
            errors |= dict.fromkeys(_find_rows_containing(batch, _REPLACEMENT_CHARACTER), message)
        if errors and not self.skip_bad_rows:
            raise DataError(f"{locate(min(errors))}: {errors[min(errors)]}")
        bad_rows = np.array(sorted(errors), np.int64)
        rows = TableRows(batch, locate, (), empty_rows).drop_rows(
            bad_rows, lambda row: f"{locate(row)}: {errors[row]}"
        )
        dropped_indices = np.unique(np.array(dropped_rows, np.int64))
        return rows.drop_rows(dropped_indices - np.searchsorted(bad_rows, dropped_indices))

    def _has_text(self, row: InvalidRow) -> bool:
        return bool(row.text.strip(f'{_BLANK}"{self.arrow_delimiter}'))

    def _describe_ragged_row(self, row: InvalidRow) -> str:
        return (
            f"the row {quote_text(row.text.replace(self.arrow_delimiter, self.delimiter))} has "
            f"{row.actual_columns} cells, but the table has {len(self.names)} columns; fix the "
            f"row, and put quotes around a cell that holds {quote_text(self.delimiter)}"
        )

    def _ensure_utf8(self, chunk: TextChunk) -> tuple[TextChunk, bool]:
        """Return `chunk` as valid UTF-8, and whether invalid bytes were replaced."""
        try:
            if chunk.text.max() > 127:
                chunk.decode_lines()
        except DataError:
            if not self.skip_bad_rows:
                raise
            return chunk.replace_text(chunk.decode_lines("replace").read().encode()), True
        return chunk, False

    def _parse_detecting_escapes(
        self, chunk: TextChunk
    ) -> tuple[pa.RecordBatch, dict[int, InvalidRow], str | None]:
        """Return the batch, the ragged rows, and the escape character if it reduces their count.

        MySQL and Hive write a backslash before a delimiter or a line break inside a cell.
        """
        batch, ragged_rows = self._parse_batch(chunk, None)
        if self.arrow_delimiter == self.delimiter != "\\" and any(
            "\\" in row.text for row in ragged_rows.values()
        ):
            # Arrow would drop the other backslashes too, and read \N as N.
            literal_backslashes = re.compile(
                rb"\\\\|\\(?![\n%s])" % re.escape(self.arrow_delimiter.encode())
            )
            text = literal_backslashes.sub(rb"\g<0>\g<0>", chunk.text.tobytes())
            escaped, escaped_ragged_rows = self._parse_batch(chunk.replace_text(text), "\\")
            if len(escaped_ragged_rows) < len(ragged_rows):
                return escaped, escaped_ragged_rows, "\\"
        return batch, ragged_rows, None

    def _parse_batch(
        self, chunk: TextChunk, escape: str | None
    ) -> tuple[pa.RecordBatch, dict[int, InvalidRow]]:
        """Return the rows with the expected cell count, and the other rows by row index."""
        ragged_rows: dict[int, InvalidRow] = {}

        def record_ragged_row(row: InvalidRow) -> str:
            ragged_rows[row.number - 1] = row
            return "skip"

        if self.arrow_delimiter != self.delimiter:
            text = chunk.text.tobytes().replace(
                self.delimiter.encode(), self.arrow_delimiter.encode()
            )
            chunk = chunk.replace_text(text)
        if self.dialect.is_aligned:
            chunk = chunk.replace_text(_EXTRA_SPACES.sub(rb"\1", chunk.text.tobytes()))
        parse_options = ParseOptions(
            delimiter=self.arrow_delimiter,
            quote_char=self.dialect.quote or False,
            escape_char=escape or False,
            newlines_in_values=True,
            invalid_row_handler=record_ragged_row,
        )
        try:
            table = chunk.parse_csv(self.names, pa.string(), parse_options).combine_chunks()
        except pa.ArrowInvalid as error:
            reason = quote_text(str(error))
            raise DataError(f"{chunk.source}, from line {chunk.first_line}: {reason}") from error
        batch = table.to_batches()[0] if len(table) else arrow.make_blank_batch(0, len(self.names))
        if self.arrow_delimiter != self.delimiter and ord(self.dialect.quote or "\0") in chunk.text:
            batch = arrow.make_batch(
                [
                    pc.replace_substring(column, SUBSTITUTE_DELIMITER, self.delimiter)
                    for column in batch
                ]
            )
        return batch, ragged_rows


def _insert_blank_rows(batch: pa.RecordBatch, indices: list[int]) -> pa.RecordBatch:
    """Insert empty rows at the `indices` that Arrow skipped, so that row indices are preserved."""
    if not indices:
        return batch
    insertion_points = np.array(indices) - np.arange(len(indices))
    order = arrow.from_integers(
        np.insert(np.arange(batch.num_rows), insertion_points, batch.num_rows)
    )
    blank = arrow.from_strings([""])
    return arrow.make_batch([pa.concat_arrays([column, blank]).take(order) for column in batch])


def _find_repeated_headers(batch: pa.RecordBatch, header_cells: list[str]) -> list[int]:
    """Return the indices of the rows that equal the header, as in concatenated files.

    A header of one column, or of only single letters and numbers, could be data and never matches.
    """
    names = [cell.strip() for cell in header_cells]
    if (
        len(names) < 2
        or not len(batch)
        or not any(len(name) > 1 and not name.isdigit() for name in names)
    ):
        return []
    is_header = np.ones(batch.num_rows, bool)
    # Compare the longest name in the shortest column first, as it excludes the most rows.
    pairs = sorted(
        zip(names, batch, strict=True), key=lambda pair: pair[1].nbytes / len(batch) - len(pair[0])
    )
    for name, column in pairs:
        # The lengths rule out most rows several times faster than comparing the text.
        is_header &= np.diff(arrow.get_offsets(column)) >= len(name.encode())
        rows = np.flatnonzero(is_header)
        if not len(rows):
            return []
        cells = pc.utf8_trim(column.take(arrow.from_integers(rows)), f"{_BLANK}\ufeff")
        is_header[rows] = arrow.to_integers(pc.equal(cells, arrow.make_text_scalar(name)))
    return np.flatnonzero(is_header).tolist()


def _find_empty_rows(batch: pa.RecordBatch) -> np.ndarray:
    is_empty = np.ones(batch.num_rows, bool)
    for column in batch:
        if not is_empty.any():
            break
        is_empty &= np.diff(arrow.get_offsets(pc.ascii_trim(column, _BLANK))) == 0
    return np.flatnonzero(is_empty)


def _find_rows_containing(batch: pa.RecordBatch, text: str) -> list[int]:
    match_counts = sum(arrow.to_integers(pc.match_substring(column, text)) for column in batch)
    return np.flatnonzero(match_counts).tolist()
