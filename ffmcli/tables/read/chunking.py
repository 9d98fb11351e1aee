"""Splitting of delimited text into chunks of complete rows, which threads parse independently."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from ffmcli.config.messages import format_setting, quote_text
from ffmcli.config.table_options import NONE, normalize_column_name
from ffmcli.data.chunk import SkippedRow
from ffmcli.data.readers.line_reader import LineReader, count_lines, count_lines_before, is_line_end
from ffmcli.errors import DataError
from ffmcli.kernels.jit import inline, kernel
from ffmcli.system.inputs import InputStream
from ffmcli.tables.read.arrow import allocate_pooled, make_blank_batch
from ffmcli.tables.read.block import TableRows

MAX_ROW_BYTES = 64 << 20
_HEAD_BYTES = 1 << 17
_SPACE, _NEWLINE, _BACKSLASH = b" \n\\"
# The modes for `\"`: a backslash and a quote, an escaped quote, or an escaped quote that is
# rewritten in place as `""`.
_STANDARD, _ESCAPED, _REWRITTEN = range(3)
_HAS_ESCAPE, _MALFORMED, _UNCLOSED, _INCOMPLETE, _AMBIGUOUS = 1, 2, 4, 8, 16
_LITERAL_ADVICE = f"If quotes are literal characters, give {format_setting('quote', NONE)}"
_QUOTE_ERRORS = {
    _UNCLOSED: "opens a quote that is not closed at the end of its cell; close it, and double any "
    f"quote inside the cell. {_LITERAL_ADVICE}",
    _AMBIGUOUS: "opens a quote that closes on a later line, but each of those lines is also a "
    f"complete row. {_LITERAL_ADVICE}. If the cell spans lines, give "
    + format_setting("quote", '"'),
}
_OTHER_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    rb"PK\x03\x04": "an archive, such as a model, not a table",
    rb"ARROW1\0|ORC[\0-\x08\x0e-\x1f]|Obj\x01": "Arrow, ORC or Avro; export it as Parquet",
    rb".{257}ustar[ \0]": "a tar archive; unpack it",
    rb".{0,3}\0": f"not UTF-8 text; try {format_setting('encoding', 'utf-16')}",
}


class TextChunk(NamedTuple):
    """The bytes of consecutive complete rows, and their location."""

    text: np.ndarray
    source: str
    first_line: int  # the line number of the first row
    error_message: str = ""  # set if the chunk is a single line that cannot be parsed

    @property
    def key(self) -> tuple[str, int, int]:
        """A value that identifies these rows in every pass over the table."""
        return self.source, self.first_line, len(self.text)

    def replace_text(self, text: bytes) -> "TextChunk":
        return self._replace(text=np.frombuffer(text, np.uint8))

    def decode_lines(self, errors: str = "strict") -> io.StringIO:
        """Return the text as a stream of lines. Raise DataError if it is not valid UTF-8."""
        try:
            return io.StringIO(str(self.text.data, "utf-8", errors), newline="")
        except UnicodeDecodeError as error:
            raise DataError(
                f"{self.format_excerpt(error.start)} is not UTF-8 text; name the file's encoding, "
                f"such as {format_setting('encoding', 'cp1252')} or "
                f"{format_setting('encoding', 'utf-16')}"
            ) from error

    def parse_csv(
        self, names: list[str], data_type: pa.DataType, parse_options: csv.ParseOptions
    ) -> pa.Table:
        """Parse the chunk on the calling thread into columns of `data_type`."""
        read_options = csv.ReadOptions(
            use_threads=False, block_size=len(self.text) + 1, column_names=names
        )
        types = dict.fromkeys(names, data_type)
        convert_options = csv.ConvertOptions(check_utf8=False, column_types=types, null_values=[])
        return csv.read_csv(pa.py_buffer(self.text), read_options, parse_options, convert_options)

    def make_skipped_rows(self, column_count: int) -> TableRows:
        """Return an empty batch that records this chunk's invalid line as skipped."""
        skipped = [SkippedRow(0, partial(str, self.error_message))]
        return TableRows(make_blank_batch(0, column_count), str, skipped)

    def format_excerpt(self, start: int) -> str:
        """Return the location of byte `start` and the text that follows, for an error message."""
        line = self.first_line + count_lines_before(self.text, start)
        text = self.text[start : start + 30].tobytes().splitlines()[0]
        return f"{self.source}, line {line}: {quote_text(text)}"


class TextReader(LineReader):
    """A reader that returns a stream's rows as UTF-8.

    With `skip_bad_rows`, a line with an unclosed quote is skipped at once if the writer is waiting
    for a response.
    """

    def __init__(
        self, stream: InputStream, encoding: str | None, skip_bad_rows: bool = False
    ) -> None:
        self._skip_bad_rows, self._is_waiting = skip_bad_rows, stream.is_writer_awaiting_reply
        encoding = codecs.lookup(encoding or "utf-8").name
        text = stream if encoding == "utf-8" else _TranscodingStream(stream, encoding)
        super().__init__(text, is_streaming=True, allocate=allocate_pooled)

    def read_more(self, size: int) -> None:
        if len(self.buffered) > MAX_ROW_BYTES:
            raise DataError(
                f"{self.name}, line {self.line_number}: a row is longer than "
                f"{MAX_ROW_BYTES >> 20} MB; look for a quote that is never closed"
            )
        super().read_more(size)
        if self.line_number == 1:
            _reject_other_formats(self.buffered[:300].tobytes(), self.name)
        if self.buffered[:3].tobytes() == codecs.BOM_UTF8:
            self.consume_bytes(3, 0)

    def peek_lines(self) -> TextChunk:
        """Return the buffered complete lines, unconsumed. Read until one is not blank."""
        while True:
            end = count_lines(self.buffered, 0)[1]
            if self.is_exhausted or self.buffered[:end].max(initial=0) > _SPACE:
                return TextChunk(self.buffered[:end], self.name, self.line_number)
            self.extend_head()

    def read_unrelated_line(self, names: Sequence[str]) -> TextChunk | None:
        """Consume and return a first line without any of `names`, if the writer is waiting."""
        head = self.peek_lines()
        if self.is_exhausted or not (self._skip_bad_rows and self.is_writer_idle()):
            return None
        text = normalize_column_name(head.decode_lines("replace").read())
        patterns = (
            rf"(?<!\w){re.escape(normalize_column_name(name.partition('.')[0]))}(?!\w)"
            for name in names
        )
        if any(re.search(pattern, text) for pattern in patterns) or not self._is_waiting():
            return None
        start = int((head.text > _SPACE).argmax())
        self.consume_bytes(start, count_lines_before(head.text, start))
        return self._consume_bad_line(
            f"{head.format_excerpt(start)} names none of the model's columns"
        )

    def extend_head(self) -> None:
        """Read more input, so that `peek_lines` returns more lines."""
        self.read_more(max(_HEAD_BYTES, len(self.buffered)))

    def iter_chunks(
        self, size: int, layout: "CellLayout | None" = None, max_size: int = 0
    ) -> Iterator[TextChunk]:
        """Yield the rest of the stream in chunks of about `size` bytes, growing to `max_size`.

        With a `layout`, a line break inside quotes does not end a row.
        """
        if not self.is_exhausted and not self.is_writer_idle():
            self.read_more(size)
        while True:
            buffered = TextChunk(self.buffered, self.name, self.line_number)
            line_count, end, quote_count = count_lines(self.buffered, layout.quote if layout else 0)
            error_code = opening = 0
            if layout and layout.quote and quote_count:
                end, opening, error_code = _scan_quotes(self.buffered, layout, self.is_exhausted)
                is_too_long = not end and line_count > 0 and len(self.buffered) > MAX_ROW_BYTES
                open_line_count = count_lines(self.buffered[end:], 0)[0]
                if not error_code and (
                    is_too_long
                    or (open_line_count > 0 and self._skip_bad_rows and self._is_waiting())
                ):
                    error_code = _UNCLOSED
                line_count -= open_line_count
            elif layout and self._ends_with_escape(end):
                end = 0
            if end:
                self.consume_bytes(end, line_count)
                size = max(size, min(size + end // 16, max_size))
                yield buffered._replace(text=buffered.text[:end])
            if error_code:
                yield self._consume_bad_line(
                    f"{buffered.format_excerpt(opening)} {_QUOTE_ERRORS[error_code]}"
                )
            elif self.is_exhausted:
                return
            else:
                self.read_more(max(size, len(self.buffered)))

    def _ends_with_escape(self, end: int) -> bool:
        """Return whether the last newline is escaped, so the next line belongs in this chunk."""
        is_escaped = self.buffered[max(end - 2, 0) : end].tobytes() == b"\\\n"
        can_wait = not self.is_exhausted and len(self.buffered) < MAX_ROW_BYTES // 4
        return is_escaped and can_wait and not self.is_writer_idle()

    def _consume_bad_line(self, error_message: str) -> TextChunk:
        line_break = re.search(rb"\r\n?|\n", self.buffered.data)
        line = self.buffered[: line_break.end() if line_break else None]
        chunk = TextChunk(line, self.name, self.line_number, error_message)
        self.consume_bytes(len(line), 1)
        return chunk


def _reject_other_formats(head: bytes, name: str) -> None:
    for pattern, description in _OTHER_FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            raise DataError(f"{name} is {description}")


class CellLayout(NamedTuple):
    """The parameters that the quote scanner needs to find cell and row boundaries."""

    delimiter: np.ndarray  # uint8
    width: int  # the number of cells in a row
    quote: int  # the quote byte, or 0 if quoting is disabled
    # A quoted cell that spans this many complete rows may be a pair of literal quotes.
    ambiguous_line_count: int


class _TranscodingStream:
    """A stream that converts text from another encoding to UTF-8."""

    def __init__(self, stream: InputStream, encoding: str) -> None:
        self.name, self._stream, self._encoding = stream.name, stream, encoding
        self._texts = codecs.iterdecode(iter(partial(stream.read, _HEAD_BYTES), b""), encoding)
        self._pending = memoryview(b"")

    def is_writer_idle(self) -> bool:
        return not self._pending and self._stream.is_writer_idle()

    def readinto(self, buffer: memoryview) -> int:
        try:
            self._pending = self._pending or memoryview(next(self._texts, "").encode())
        except UnicodeError as error:
            raise DataError(
                f"{self.name} is not {self._encoding} text; give the right "
                f"{format_setting('encoding')}"
            ) from error
        count = min(len(buffer), len(self._pending))
        buffer[:count], self._pending = self._pending[:count], self._pending[count:]
        return count


@kernel
def _scan_quotes(text: np.ndarray, layout: CellLayout, is_last: bool) -> tuple[int, int, int]:
    """Return the end of the last complete row, the last opening quote, and its error code or 0.

    An unclosed quote would join all lines up to the next quote. `\\"` is either Spark's escaped
    quote or the end of a Windows path. It counts as an escape only if the row is invalid otherwise.
    """
    start = opening = 0
    while start < len(text):
        end, opening, flags = _scan_row(text, start, layout, _STANDARD)
        if flags & _HAS_ESCAPE and flags != _HAS_ESCAPE:
            escaped_end, _, escaped_flags = _scan_row(text, start, layout, _ESCAPED)
            if escaped_flags == _HAS_ESCAPE:
                _scan_row(text, start, layout, _REWRITTEN)
                end, flags = escaped_end, 0
            elif escaped_flags & _INCOMPLETE and not (is_last or escaped_flags & _UNCLOSED):
                return start, opening, 0
        if flags & (_UNCLOSED | _INCOMPLETE):
            return start, opening, _UNCLOSED if is_last or flags & _UNCLOSED else 0
        if flags & _AMBIGUOUS:
            return start, opening, _AMBIGUOUS
        start = end
    return start, opening, 0


@inline
def _scan_row(text: np.ndarray, cursor: int, layout: CellLayout, mode: int) -> tuple[int, int, int]:
    """Return the end of the row at `cursor`, its last opening quote, and its flags.

    An opening quote after spaces is moved in front of them, because Arrow recognizes it only as the
    first byte of a cell.
    """
    start = opening = cell_start = cursor
    is_blank, cell_count, flags, is_multiline = True, 1, 0, False
    while cursor < len(text):
        byte = text[cursor]
        if byte == layout.quote and is_blank:
            text[cursor] = _SPACE
            text[cell_start] = layout.quote
            opening, is_blank = cell_start, False
            cursor, spans_lines, has_escape = _find_closing_quote(
                text, cursor + 1, layout.quote, mode
            )
            is_multiline |= spans_lines
            flags |= _HAS_ESCAPE * has_escape
            if (
                cursor + 1 < len(text)
                and text[cursor + 1] > _SPACE
                and not _is_delimiter_at(text, cursor + 1, layout)
            ):
                if spans_lines and cursor + len(layout.delimiter) < len(text):
                    return cursor, opening, flags | _UNCLOSED
                flags |= _MALFORMED
        elif byte == layout.delimiter[0] and _is_delimiter_at(text, cursor, layout):
            cursor += len(layout.delimiter) - 1
            cell_start, is_blank, cell_count = cursor + 1, True, cell_count + 1
        elif is_line_end(text, cursor):
            if (
                is_multiline
                and _count_complete_rows(text[start : cursor + 1], layout)
                >= layout.ambiguous_line_count
            ):
                flags |= _AMBIGUOUS
            return cursor + 1, opening, flags | _MALFORMED * (cell_count != layout.width)
        elif byte != _SPACE:
            is_blank = False
        cursor += 1
    return cursor, opening, flags | _INCOMPLETE


@inline
def _count_complete_rows(text: np.ndarray, layout: CellLayout) -> int:
    """Return the line count if every line has `layout.width` cells, ignoring quotes; else 0."""
    line_count, cell_count = 0, 1
    for index in range(len(text)):
        cell_count += _is_delimiter_at(text, index, layout)
        if text[index] == _NEWLINE:
            if cell_count != layout.width:
                return 0
            line_count, cell_count = line_count + 1, 1
    return line_count


@inline
def _find_closing_quote(
    text: np.ndarray, cursor: int, quote: int, mode: int
) -> tuple[int, bool, bool]:
    """Return the closing quote's offset, and whether the cell has a newline, and has `\\"`."""
    spans_lines = has_escape = False
    while cursor + 1 < len(text) and (text[cursor] != quote or text[cursor + 1] == quote):
        spans_lines |= text[cursor] == _NEWLINE
        step = 2 if text[cursor] == quote else 1
        if text[cursor] == _BACKSLASH:
            has_escape |= text[cursor + 1] == quote
            step = 1 if mode == _STANDARD else 2
            if mode == _REWRITTEN and text[cursor + 1] == quote:
                text[cursor] = quote
        cursor += step
    return cursor, spans_lines, has_escape


@inline
def _is_delimiter_at(text: np.ndarray, offset: int, layout: CellLayout) -> bool:
    """Return whether the delimiter starts at `text[offset]`."""
    for i in range(len(layout.delimiter)):
        if offset + i >= len(text) or text[offset + i] != layout.delimiter[i]:
            return False
    return True
