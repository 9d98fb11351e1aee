"""Division of files into input splits that different machines can read."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from ffmcli.config.messages import format_setting
from ffmcli.data.chunk import Job
from ffmcli.data.inputs import Data
from ffmcli.data.readers.sparse_text import TextMode, iter_block_jobs
from ffmcli.data.readers.text_blocks import FileBlocks
from ffmcli.errors import DataError, UsageError
from ffmcli.system.inputs import list_shards, open_input
from ffmcli.tables.sources import open_source

if TYPE_CHECKING:
    from ffmcli.tables.encode.schema import Schema

_MAX_SPLIT_BYTES = 64 << 20


class InputSplit(NamedTuple):
    """The lines of a file that start in `byte_range`, or if that is None, its `blocks`."""

    path: str
    byte_range: tuple[int, int] | None = None
    blocks: slice = slice(None)


def list_shared_paths(data: Data) -> list[str]:
    """Return the absolute paths of the files of `data`. Raise for pipes and arrays."""
    paths = [os.path.abspath(path) for path in list_shards(data.path)] if data.path else []
    if data.path in (None, "-") or not all(map(os.path.isfile, paths)):
        raise UsageError(
            f"{format_setting('cluster')} needs files that workers can read, not pipes or arrays"
        )
    return paths


def split_input(data: Data, is_table: bool, min_split_count: int) -> list[InputSplit]:
    """Return splits in row order. Only uncompressed sparse text is split within a file."""
    paths = list_shared_paths(data)
    split_bytes = min(
        math.ceil((sum(map(os.path.getsize, paths)) + 1) / min_split_count), _MAX_SPLIT_BYTES
    )
    splits = []
    for path in filter(os.path.getsize, paths):
        with open_input(path) as stream:
            is_splittable = stream.is_uncompressed_file and not is_table
        starts = range(0, os.path.getsize(path), split_bytes)
        splits += (
            [InputSplit(path, (offset, offset + split_bytes)) for offset in starts]
            if is_splittable
            else [InputSplit(path)]
        )
    return splits


def assign_splits(data: Data, is_table: bool, reader_count: int) -> list[list[InputSplit]]:
    """Return each reader's splits, interleaved so that a sorted file is distributed evenly."""
    splits = split_input(data, is_table, 16 * reader_count)
    if len(splits) >= 4 * reader_count or (splits and len(splits) % reader_count == 0):
        return [splits[reader::reader_count] for reader in range(reader_count)]
    # There are too few splits to balance: each reader scans every file and parses only its blocks.
    block_slices = [slice(first_block, None, reader_count) for first_block in range(reader_count)]
    return [
        [
            split._replace(blocks=block_slices[(reader + index) % reader_count])
            for index, split in enumerate(splits)
        ]
        for reader in range(reader_count)
    ]


@dataclass(frozen=True)
class SplitSource:
    """A `Source` over input splits. It is small enough to send to the worker that reads them."""

    name: str
    data: Data
    splits: list[InputSplit]
    schema: "Schema | None" = None
    keep_columns: tuple[str, ...] = ()
    is_prediction: bool = False

    def iter_jobs(self) -> Iterator[Job]:
        for split in self.splits:
            yield from islice(
                self._iter_split_jobs(split), split.blocks.start, None, split.blocks.step
            )

    def _iter_split_jobs(self, split: InputSplit) -> Iterator[Job]:
        if split.byte_range is None:
            data = replace(self.data, rows=split.path)
            yield from open_source(
                data, self.schema, self.keep_columns, self.is_prediction
            ).iter_jobs()
            return
        with open_input(split.path) as stream:
            if not (file := stream.open_random_access()):
                raise DataError(f"{split.path} changed while it was being read")
        loaders = FileBlocks(file, split.path).iter_loaders(*split.byte_range)
        mode = TextMode(self.is_prediction, self.data.table_options.skip_bad_rows)
        yield from iter_block_jobs(loaders, mode)
