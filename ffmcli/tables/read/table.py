"""A table in delimited text, JSON Lines or Parquet, read from files, a pipe or memory."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from ffmcli.config.table_options import TableOptions, get_records, is_table, normalize_column_name
from ffmcli.errors import UsageError
from ffmcli.system.inputs import (
    InputStream,
    get_base_directory,
    get_display_name,
    is_pipe,
    list_shards,
    open_input,
)
from ffmcli.system.resources import get_core_count, get_memory_limit
from ffmcli.system.spill import SpillFile, SpillReader
from ffmcli.tables.read.block import Block, Header, append_columns
from ffmcli.tables.read.cell_cache import CellCache
from ffmcli.tables.read.chunking import MAX_ROW_BYTES, TextReader
from ffmcli.tables.read.delimited import iter_delimited_blocks
from ffmcli.tables.read.frames import convert_to_arrow_table
from ffmcli.tables.read.json_lines import JsonKeys, is_json, iter_json_blocks
from ffmcli.tables.read.records import iter_record_blocks
from ffmcli.tables.read.sniffing import ExpectedColumns
from ffmcli.tables.read.typed import iter_frame_blocks, iter_parquet_blocks

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_MAX_CHUNK_SCALE = 4
_BYTES_PER_CORE = 256 << 20  # the memory that each step of the scale requires


def open_table(data: Any, options: TableOptions | None = None) -> "Table":
    """Open a path, a pandas, Polars or Arrow table, or dicts. No file is read yet."""
    options = options or TableOptions()
    if isinstance(data, str | os.PathLike):
        path = os.fspath(data)
        return Table(get_display_name(path), list_shards(path), options)
    if not is_table(data):
        raise UsageError(f"a table is a path, a data frame or a list of dicts, not {type(data)}")
    return Table("the table", [get_records(data) or convert_to_arrow_table(data)], options)


class Table:
    """A table of one or more shards, which is read block by block."""

    def __init__(self, name: str, shards: list[Any], options: TableOptions) -> None:
        self.name = name
        self.options = options
        self.cache: CellCache | None = None
        self.json_keys = JsonKeys()
        self._shards, self._chunk_scale = shards, 1
        self._spools: dict[str, SpillFile] = {}

    def enlarge_chunks(self) -> None:
        """Let the chunks of CSV grow if there are many cores, which would else wait for the GIL.

        The blocks then depend on the machine, so machines cannot divide them by index.
        """
        core_count = get_core_count()
        memory_scale = get_memory_limit() // (core_count * _BYTES_PER_CORE)
        self._chunk_scale = max(min(core_count // 4, memory_scale, _MAX_CHUNK_SCALE), 1)

    def allow_rereading(self) -> None:
        """Enable the cell cache and copy each pipe to an anonymous temporary file."""
        self.cache = self.cache or CellCache()
        for shard in self._shards:
            if isinstance(shard, str) and is_pipe(shard) and shard not in self._spools:
                with open_input(shard) as stream:
                    self._spools[shard] = _spool_stream(stream)

    def iter_blocks(
        self, names: Sequence[str] = (), hints: ExpectedColumns | None = None
    ) -> Iterator[Block]:
        """Yield the blocks of one pass over the table. A block may have no rows.

        `names` are the expected columns, which help to find the header. `hints` come from a fitted
        schema.
        """
        for block in self._iter_shard_blocks((hints or ExpectedColumns())._replace(names=names)):
            block.skip_bad_rows = self.options.skip_bad_rows
            yield block

    def _iter_shard_blocks(self, expected: ExpectedColumns) -> Iterator[Block]:
        options = (
            replace(self.options, header=False) if expected.headerless_layouts else self.options
        )
        for shard in self._shards:
            if isinstance(shard, list | tuple):
                yield from iter_record_blocks(self.name, shard, expected.names)
            elif not isinstance(shard, str):
                yield from iter_frame_blocks(self.name, shard, expected, options.header)
            elif len(self._shards) == 1 or os.path.getsize(shard):
                partition = _parse_partition(shard, self.name, expected.names)
                blocks = self._iter_file_blocks(shard, options, expected.drop_columns(partition))
                yield from append_columns(blocks, partial(_register_partition, partition))

    def _iter_file_blocks(
        self, path: str, options: TableOptions, expected: ExpectedColumns
    ) -> Iterator[Block]:
        with self._open_file(path) as stream:
            if stream.peek(5) == b"PAR1\x15":
                # Parquet's metadata is at the end of the file, so the input must be seekable.
                is_seekable = stream.is_uncompressed_file and not is_pipe(path)
                if not is_seekable and path not in self._spools:
                    self._spools[path] = _spool_stream(stream)
                spool = self._spools.get(path)
                source = SpillReader(spool) if spool else pa.OSFile(path)
                yield from iter_parquet_blocks(stream.name, source, expected, options.header)
                return
            reader = TextReader(stream, options.encoding, options.skip_bad_rows)
            while (
                options.header
                and expected.names
                and (chunk := reader.read_unrelated_line(expected.names))
            ):
                yield Block(
                    Header([*expected.names], reader.name),
                    partial(chunk.make_skipped_rows, len(expected.names)),
                )
            if is_json(reader, options):
                yield from iter_json_blocks(reader, options, expected.names, self.json_keys)
            # One of several shards may be empty.
            elif len(self._shards) == 1 or reader.buffered.tobytes().strip():
                yield from iter_delimited_blocks(reader, options, expected, self._chunk_scale)

    def _open_file(self, path: str) -> AbstractContextManager[InputStream]:
        if path in self._spools:
            return nullcontext(InputStream(SpillReader(self._spools[path]), get_display_name(path)))
        return open_input(path)


def _spool_stream(stream: InputStream) -> SpillFile:
    spool, line_bytes, is_text = SpillFile(f"a copy of {stream.name}"), 0, stream.peek(4) != b"PAR1"
    # Stop copying after an overlong row, which the reader rejects without reading the rest.
    while line_bytes <= 2 * MAX_ROW_BYTES and (data := stream.read(1 << 20)):
        spool.write_bytes(data)
        line_bytes = 0 if b"\n" in data or b"\r" in data or not is_text else line_bytes + len(data)
    return spool


def _parse_partition(shard_path: str, root_path: str, expected: Sequence[str]) -> dict[str, str]:
    """Return the Hive partition values in `shard_path`, such as `site=a/day=3/part-0.parquet`.

    Directories above `root_path` count only for `expected` columns, as when a single partition is
    scored. `pyarrow.dataset` parses partitions too, but it imports pandas.
    """
    expected_keys = set(map(normalize_column_name, expected))
    root_depth = len(Path(os.path.abspath(get_base_directory(root_path))).parts)
    directories = () if shard_path == "-" else Path(os.path.abspath(shard_path)).parent.parts
    columns = {}
    for depth, directory in enumerate(directories):
        name, is_pair, value = map(unquote, directory.partition("="))
        if (
            name
            and is_pair
            and (depth >= root_depth or normalize_column_name(name) in expected_keys)
        ):
            columns[name] = "" if value == _HIVE_NULL else value
    return columns


def _register_partition(partition: dict[str, str], header: Header) -> dict[str, str]:
    """Record in `header` the partition columns that the file lacks, and return their values."""
    header.partition_columns = [name for name in partition if name not in header]
    return {name: partition[name] for name in header.partition_columns}
