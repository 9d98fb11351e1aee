"""Writing predictions, explanations and recommendations as CSV, TSV or Parquet.

A result table has key columns, which identify a row, and then numeric value columns. The extension
of the output's path selects the format. Only Parquet and zstd import pyarrow.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ffmcli.compat.presets import FFMCLI
from ffmcli.formats.lines import LineFormat, format_lines
from ffmcli.system.extensions import check_extension, get_delimiter, get_file_format
from ffmcli.system.file_types import PARQUET_RESULT_KEY
from ffmcli.system.outputs import escape_formula, open_encoder, open_text_output

_ROW_GROUP_CELLS, _MIN_ROW_GROUP_ROWS = 1 << 20, 1024
_FORMULA_START = re.compile(r"\n[-+=@\s]")


class ResultFormat(NamedTuple):
    """A stateless encoder of batches of rows, which worker threads and processes can use."""

    path: str
    digits: int = FFMCLI.significant_digits  # significant digits of floats in text formats

    def encode_batch(
        self,
        keys: Sequence[Any],
        values: Sequence[np.ndarray] | np.ndarray,
        skipped_indices: Sequence[int] = (),
    ) -> Any:
        """Return a batch for `ResultWriter.write_encoded`.

        `keys` are lists, NumPy arrays or Arrow arrays, and `values` are arrays of finite numbers.
        A row of missing values is inserted before each row index in the sorted `skipped_indices`.
        """
        if get_file_format(self.path) == "parquet":
            return _encode_arrow(keys, values, skipped_indices)
        delimiter = get_delimiter(self.path)
        if not (keys or skipped_indices) and all(column.dtype.kind == "f" for column in values):
            return self._format_floats(np.transpose(values)).replace(b" ", delimiter.encode())
        columns = [*map(_format_keys, keys), *map(self._format_values, values)]
        rows = list(zip(*columns, strict=True))
        for index in reversed(skipped_indices):
            rows.insert(index, (*[""] * len(keys), *["nan"] * len(values)))
        return format_csv(rows, delimiter)

    def _format_floats(self, matrix: np.ndarray) -> bytes:
        return bytes(format_lines(matrix, LineFormat.from_template(), self.digits))

    def _format_values(self, column: np.ndarray) -> list[Any]:
        if column.dtype.kind != "f":
            return column.tolist()
        return self._format_floats(column[:, None]).decode().split()


class ResultWriter(NamedTuple):
    result_format: ResultFormat
    write_encoded: Callable[[Any], None]  # takes what `result_format.encode` returned

    def write_batch(self, keys: Sequence[Any], values: Sequence[np.ndarray] | np.ndarray) -> None:
        """Append a batch of rows, given as columns."""
        self.write_encoded(self.result_format.encode_batch(keys, values))


@contextmanager
def open_results(
    path: str, key_titles: Sequence[str], value_titles: Sequence[str], header: bool = True
) -> Iterator[ResultWriter]:
    """Yield a writer to `path`, or to standard output for `-`. Parquet ignores `header`."""
    check_extension(path, allow_parquet=True)
    result_format = ResultFormat(path)
    with open_text_output(path) as file:
        if get_file_format(path) == "parquet":
            with ExitStack() as stack:
                parquet = _ParquetWriter(file, stack, key_titles, value_titles)
                yield ResultWriter(result_format, parquet.append_table)
                parquet.finish_file()
            return

        def write_text(text: bytes) -> None:
            file.write(text)
            file.flush()  # the reader of a pipe may be waiting for these rows

        if header:
            titles = [*map(escape_formula, [*key_titles, *value_titles])]
            write_text(format_csv([titles], get_delimiter(path)))
        yield ResultWriter(result_format, write_text)


def format_csv(rows: Iterable[Iterable[object]], delimiter: str = ",") -> bytes:
    def format_rows(batch: Sequence[Iterable[object]], terminator: str) -> str:
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, lineterminator=terminator).writerows(batch)
        return text.getvalue()

    rows = list(rows)
    text = format_rows(rows, "\n")
    if "\r" in text:  # Python 3.11 quotes a CR only if the terminator has one
        text = "".join(format_rows([row], "\r\n")[:-2] + "\n" for row in rows)
    return text.encode()


def _format_keys(column: Any) -> list[str]:
    if isinstance(column, np.ndarray):
        column = column.tolist()
    elif hasattr(column, "to_pylist"):
        column = column.to_pylist()
    texts = ["" if key is None else str(key) for key in column]
    # One regex search over all keys avoids a call per key in most batches.
    return (
        [*map(escape_formula, texts)] if _FORMULA_START.search("\n".join(["", *texts])) else texts
    )


def _encode_arrow(
    keys: Sequence[Any], values: Iterable[np.ndarray], skipped_indices: Sequence[int]
) -> Any:
    import pyarrow as pa

    arrays = []
    for key in keys:
        array = key if isinstance(key, pa.Array | pa.ChunkedArray) else pa.array(key)
        if pa.types.is_dictionary(array.type):
            array = array.cast(array.type.value_type)
        arrays.append(array.cast(pa.string()) if pa.types.is_null(array.type) else array)
    for column in values:
        arrays.append(pa.array(column.astype(np.float64 if column.dtype.kind == "f" else np.int64)))
    table = pa.table(arrays, names=[*map(str, range(len(arrays)))])
    if not skipped_indices:
        return table
    indices = np.insert(np.arange(len(table)), skipped_indices, -1)
    return table.take(pa.array(indices, mask=indices < 0))


class _ParquetWriter:
    """A writer of equal-sized row groups, so that the bytes do not depend on the batch sizes."""

    def __init__(
        self,
        file: BinaryIO,
        stack: ExitStack,
        key_titles: Sequence[str],
        value_titles: Sequence[str],
    ) -> None:
        self._file, self._stack = file, stack
        self._names = _deduplicate_titles([*key_titles, *value_titles])
        self._group_rows = max(_ROW_GROUP_CELLS // len(self._names), _MIN_ROW_GROUP_ROWS)
        # The first rows determine the types. Without any, keys are strings and values are doubles.
        self._pending = _encode_arrow([[]] * len(key_titles), np.empty((len(value_titles), 0)), ())
        self._writer: Any = None

    def append_table(self, table: Any) -> None:
        import pyarrow as pa

        if self._writer or len(self._pending):
            self._pending = pa.concat_tables([self._pending, table.cast(self._pending.schema)])
        else:
            self._pending = table
        while len(self._pending) >= self._group_rows:
            self._write_row_group()

    def finish_file(self) -> None:
        if len(self._pending) or not self._writer:
            self._write_row_group()
        self._writer.add_key_value_metadata({PARQUET_RESULT_KEY: json.dumps(self._names)})

    def _write_row_group(self) -> None:
        from pyarrow.parquet import ParquetWriter

        group = (
            self._pending.slice(0, self._group_rows).combine_chunks().rename_columns(self._names)
        )
        if not self._writer:
            encoder = open_encoder(lambda sink: ParquetWriter(sink, group.schema), self._file)
            self._writer = self._stack.enter_context(encoder)
        self._writer.write_table(group)
        self._pending = self._pending.slice(len(group))


def _deduplicate_titles(titles: list[str]) -> list[str]:
    """Rename a repeated `x` to `x.1`, as pandas does for CSV. Readers of Parquet reject repeats."""
    reserved, names = set(titles), dict[str, None]()
    for title in titles:
        name, suffix = title, 0
        while name in names or (suffix and name in reserved):
            suffix += 1
            name = f"{title}.{suffix}"
        names[name] = None
    return list(names)
