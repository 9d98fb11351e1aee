"""Sources for xLearn's three text formats: libffm rows, libsvm rows and numeric CSV."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ffmcli.data.chunk import Chunk, Job
from ffmcli.data.id_check import has_per_field_ids, warn_of_per_field_ids
from ffmcli.data.inputs import ArrayColumns
from ffmcli.data.readers.sparse_text import TextMode, iter_text_jobs
from ffmcli.errors import DataError
from ffmcli.system.inputs import InputStream, get_display_name, list_shards, open_input

_HEAD_BYTES = 1 << 16
_SECOND_TOKEN = re.compile(r"[^\s,;][\s,;]+[^\s,;]")


class FileSource:
    """A file, a pipe, a directory or a glob, whose format is detected for each file.

    Nothing marks the label of a CSV row, so a file without labels would be read with every feature
    shifted. `get_min_feature_count` is called when reading starts, to detect that.
    """

    def __init__(
        self, path: str, get_min_feature_count: Callable[[], int] = int, is_prediction: bool = False
    ) -> None:
        self.name, self.path = get_display_name(path), path
        self.csv_feature_count = 0
        self._get_min_feature_count, self._mode = get_min_feature_count, TextMode(is_prediction)

    @property
    def columns(self) -> ArrayColumns | None:
        return ArrayColumns(self.csv_feature_count, None) if self.csv_feature_count else None

    def iter_jobs(self) -> Iterator[Job]:
        for shard in list_shards(self.path):
            with open_input(shard) as stream:
                row = _peek_first_row(stream)
                is_csv = row is not None and ":" not in row and "\0" not in row
                yield from (
                    self._iter_csv_jobs(stream) if is_csv else iter_text_jobs(stream, self._mode)
                )

    def _iter_csv_jobs(self, stream: InputStream) -> Iterator[Job]:
        from ffmcli.compat.xlearn.numeric_csv import NumericCsvReader

        reader = NumericCsvReader(stream)
        min_count = max(self._get_min_feature_count(), self.csv_feature_count)
        if reader.column_count <= min_count:
            raise DataError(
                f"{stream.name} has {reader.column_count:,} columns, too few for a label and "
                f"{min_count:,} features. CSV rows always start with a label; to predict, use any "
                "number as a placeholder."
            )
        self.csv_feature_count = reader.column_count - 1
        return reader.iter_jobs()


def _peek_first_row(stream: InputStream) -> str | None:
    """Return the first row with more than a label. Block on a pipe only if it has sent none."""
    for blocking in False, True:
        for line in stream.peek(_HEAD_BYTES, blocking).decode(errors="replace").splitlines():
            row = line.partition("#")[0]
            if ":" in row or _SECOND_TOKEN.search(row):
                return row
    return None


class FieldAdapter:
    """A source with xLearn's field rules: FFM defaults to field 0; other models ignore fields."""

    def __init__(self, source: Any, has_fields: bool) -> None:
        self.path = source.path
        self.name, self._source, self._has_fields = source.name, source, has_fields

    @property
    def columns(self) -> ArrayColumns | None:
        columns = self._source.columns
        return columns if self._has_fields or not columns else columns._replace(fields=None)

    def iter_jobs(self) -> Iterator[Job]:
        return (
            partial(self._read_chunk, job, index == 0)
            for index, job in enumerate(self._source.iter_jobs())
        )

    def _read_chunk(self, job: Job, is_first: bool) -> Chunk:
        chunk = job()
        if not self._has_fields:
            if is_first and has_per_field_ids(chunk.entries):
                warn_of_per_field_ids(self.name)
            chunk.entries.fields[:] = 0
        return replace(chunk, has_fields=self._has_fields)
