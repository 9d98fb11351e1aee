"""xLearn's CSV format: no header, and in each row a label followed by the feature values."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa
from pyarrow import csv

from ffmcli.config.messages import quote_text
from ffmcli.data.chunk import Chunk, Job
from ffmcli.data.labels import FLOAT32_MAX
from ffmcli.data.readers.arrays import ArraySource
from ffmcli.errors import DataError
from ffmcli.system.inputs import InputStream
from ffmcli.tables.read.chunking import TextChunk, TextReader

_CHUNK_BYTES = 1 << 20
_FORMAT_HINT = "xLearn's CSV is all numbers, with no header. For other tables use ffmcli train."


class NumericCsvReader:
    """A reader that takes the delimiter and the column count from the first row."""

    def __init__(self, stream: InputStream) -> None:
        text_chunks = TextReader(stream, None).iter_chunks(_CHUNK_BYTES)
        first_chunk = next(text_chunk for text_chunk in text_chunks if any(_iter_rows(text_chunk)))
        location, row = next(_iter_rows(first_chunk))
        self._text_chunks = chain([first_chunk], text_chunks)
        self._delimiter = next((delimiter for delimiter in "\t;," if delimiter in row), None)
        self.column_count = len(self._split_cells(row))
        if self._parse_row(location, row) == list(range(max(self.column_count, 4))):
            raise DataError(
                f"{location}: {quote_text(row)} is a header of column indices. {_FORMAT_HINT}"
            )

    def iter_jobs(self) -> Iterator[Job]:
        return (partial(self._parse_chunk, text_chunk) for text_chunk in self._text_chunks)

    def _parse_chunk(self, text_chunk: TextChunk) -> Chunk:
        def locate_row(index: int) -> str:
            return next(islice(_iter_rows(text_chunk), index, None))[0]

        table = self._parse_with_arrow(text_chunk)
        if table is None:
            rows = [self._parse_row(location, row) for location, row in _iter_rows(text_chunk)]
            table = np.array(rows, np.float32).reshape(-1, self.column_count)
        chunk = ArraySource(table[:, 1:], None).read_chunk(0, len(table))
        return replace(chunk, labels=table[:, 0].astype(float), locate_row=locate_row)

    def _parse_with_arrow(self, text_chunk: TextChunk) -> np.ndarray | None:
        """Return the values, or None if errors, comments or padding require the slow path."""
        names = list(map(str, range(self.column_count)))
        parse_options = csv.ParseOptions(delimiter=self._delimiter or " ")
        try:
            table = text_chunk.parse_csv(names, pa.float32(), parse_options)
        except pa.ArrowInvalid:
            return None
        if not len(table):
            return None
        values = table.combine_chunks().to_batches()[0].to_tensor().to_numpy()
        return values if np.isfinite(values).all() else None

    def _split_cells(self, row: str) -> list[str]:
        """Return the cells of `row`, ignoring a trailing delimiter."""
        return row.rstrip(" ").removesuffix(self._delimiter or "").split(self._delimiter)

    def _parse_row(self, location: str, row: str) -> list[float]:
        cells = self._split_cells(row)
        if len(cells) != self.column_count:
            raise DataError(
                f"{location}: the row has {len(cells):,} cells, but the first has "
                f"{self.column_count:,}. Fix or remove it."
            )
        values = []
        for column, cell in enumerate(cells, 1):
            if not (text := cell.strip('" \t')):
                raise DataError(f"{location}: cell {column} is empty. Write 0 for a missing value.")
            try:
                values.append(float(text))
            except ValueError:
                raise DataError(
                    f"{location}: {quote_text(text)} is not a number. {_FORMAT_HINT}"
                ) from None
            if not abs(values[-1]) <= FLOAT32_MAX:
                raise DataError(
                    f"{location}: {quote_text(text)} is not a finite float32. Fix the row."
                )
        return values


def _iter_rows(text_chunk: TextChunk) -> Iterator[tuple[str, str]]:
    """Yield the location and the text of each non-empty line, without its comment."""
    for line_number, line in enumerate(
        text_chunk.text.tobytes().splitlines(), text_chunk.first_line
    ):
        row = line.partition(b"#")[0].decode(errors="replace")
        if row.strip(" \t,;\x1a"):
            yield f"{text_chunk.source}, line {line_number}", row
