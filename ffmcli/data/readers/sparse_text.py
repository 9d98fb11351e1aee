"""libffm and libsvm text as a source of chunks."""

import re
import statistics
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from ffmcli.config import limits
from ffmcli.config.messages import format_setting, quote_text
from ffmcli.data.chunk import Chunk, Entries, Job, SkippedRow
from ffmcli.data.readers.parser import ParseBuffers, ParseErrorCode, RowFormat, parse_lines
from ffmcli.data.readers.text_blocks import BlockLoader, TextBlock, iter_block_loaders
from ffmcli.errors import DataError
from ffmcli.system.inputs import InputStream, get_display_name, list_shards, open_input

_TOKEN = re.compile(rb"[^ \t,\r\n#]+")
_ROW = re.compile(rb"(?:^|(?<=\r))(?:\xef\xbb\xbf)?+[ \t,]*+([^\r\n#]+)", re.MULTILINE)
_TABLE_ADVICE = f"For a table, give {format_setting('label')}, or run ffmcli convert on it first."
_NAMES_ADVICE = (
    "Write the rows as a CSV file with a column for each field and the names in its cells, and "
    f"give {format_setting('label')}. ffmcli convert makes libffm text of that."
)


class TextMode(NamedTuple):
    is_prediction: bool = False  # if true, labels may be missing and piped lines are not delayed
    skips_bad_rows: bool = False


TRAINING_MODE = TextMode()


class TextSource:
    """A file, a pipe, or a directory or glob of shards."""

    def __init__(self, path: str, mode: TextMode = TRAINING_MODE) -> None:
        self.name = get_display_name(path)
        self._shards, self._mode = list_shards(path), mode

    def iter_jobs(self) -> Iterator[Job]:
        for shard in self._shards:
            with open_input(shard) as stream:
                yield from iter_text_jobs(stream, self._mode)


def iter_text_jobs(stream: InputStream, mode: TextMode) -> Iterator[Job]:
    """Split `stream` into blocks of lines, and yield a job that parses each."""
    return iter_block_jobs(iter_block_loaders(stream, mode.is_prediction), mode)


def iter_block_jobs(loaders: Iterable[BlockLoader], mode: TextMode) -> Iterator[Job]:
    """Yield a job that loads and parses each block. The first rows determine the format."""
    detected_format = None
    for load_block in loaders:
        if not detected_format:
            block = load_block()
            detected_format = _detect_format(block.text[: block.size].tobytes())
        row_format = RowFormat(*(detected_format or (True, True)), mode.is_prediction)
        yield partial(_parse_block, load_block, row_format, mode.skips_bad_rows)


def _detect_format(text: bytes) -> tuple[bool, bool] | None:
    """Return (has_labels, has_fields) by majority among the first rows that have entries."""
    rows = (row for row in _ROW.finditer(text) if b":" in row[1]) if b":" in text else ()
    colon_counts = []
    for row in islice(rows, 100):
        tokens = (token[0] for token in _TOKEN.finditer(row[1]) if not token[0].startswith(b"qid:"))
        colon_counts.append([token.count(b":") for token in islice(tokens, 3)] or [0])
    if not colon_counts:
        return None
    max_tokens = max(map(len, colon_counts))
    has_fields = statistics.mode([max(row) > 1 for row in colon_counts if len(row) == max_tokens])
    return statistics.mode([row[0] < 1 + has_fields for row in colon_counts]), has_fields


def _parse_block(load_block: BlockLoader, row_format: RowFormat, skips_bad_rows: bool) -> Chunk:
    block = load_block()
    out = ParseBuffers.allocate(block.line_count, block.colon_count // (1 + row_format.has_fields))
    skipped, offset, row_count = [], 0, 0
    while offset < block.size:
        error_code, error_offset, offset, row_count = parse_lines(
            block.text, offset, block.size, row_format, out, row_count
        )
        if error_code:
            format_error = partial(_format_error, block, error_code, error_offset, row_format)
            if not skips_bad_rows:
                raise DataError(format_error())
            skipped.append(SkippedRow(row_count, format_error))
    starts, *columns = out.entries
    has_weights, has_groups = out.optional_columns
    text_offsets = out.text_offsets  # so that `locate_row` does not keep the entries alive
    return Chunk(
        Entries(starts[: row_count + 1], *(column[: starts[row_count]] for column in columns)),
        labels=out.labels[:row_count] if row_format.has_labels else None,
        weights=out.weights[:row_count] if has_weights else None,
        locate_row=lambda row: block.locate_offset(text_offsets[row]),
        has_fields=row_format.has_fields,
        groups=out.groups[:row_count] if has_groups else None,
        skipped=skipped,
    )


def _format_error(block: TextBlock, error_code: int, offset: int, row_format: RowFormat) -> str:
    token = _TOKEN.match(block.text[offset : block.size].tobytes())
    reason = _diagnose_token(error_code, token[0] if token else b"", row_format)
    return f"{block.locate_offset(offset)}: {reason}"


def _diagnose_token(error_code: int, token: bytes, row_format: RowFormat) -> str:
    quoted_token, components = quote_text(token), token.split(b":")
    entry_format = "field:id:value" if row_format.has_fields else "id:value"
    if token.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "this is UTF-16 text. Save the file as UTF-8."
    if b"\0" in token or token.startswith((b"PK\x03\x04", b"PAR1")):
        return (
            f"{quoted_token} is not text. Give the data first and the model second. "
            + _TABLE_ADVICE
        )
    if token.startswith((b"|", b"'")):
        return (
            f"{quoted_token} is in Vowpal Wabbit's format, which ffmcli does not read. "
            + _NAMES_ADVICE
        )
    if token.startswith(b"qid:"):
        return f"{quoted_token} must be a whole number, and come right after the label."
    if error_code == ParseErrorCode.LONG_ROW:
        return (
            f"the row has more than {limits.MAX_ROW_ENTRIES:,} entries. Check for missing newlines."
        )
    if error_code == ParseErrorCode.WEIGHT:
        return f"the weight in {quoted_token} must be a number, 0 or more."
    if error_code == ParseErrorCode.LABEL:
        if len(components) > 1 + row_format.has_fields:
            return (
                f"the row starts with {quoted_token}, but earlier rows have a label. Add its label."
            )
        return (
            f"{quoted_token} is not a label. Rows look like '1 0:3:1 1:17:0.5', with no header. "
            + _TABLE_ADVICE
        )
    if len(components) != 2 + row_format.has_fields:
        if not row_format.has_labels and len(components) == 1:
            return f"found {quoted_token}, but earlier rows have no label. Label all rows or none."
        return f"{quoted_token} is not {entry_format}. Fix or remove the row. " + (
            _TABLE_ADVICE
            if len(components) == 1
            else "Check whether the file was truncated or concatenated."
        )
    keys = components[:-1]  # the field and the id
    if all(key.isdigit() and len(key) < 99 and int(key) < 2**64 for key in keys):
        return f"the value in {quoted_token} is not a finite number. Omit entries with no value."
    if any(re.search(rb"[^\W\d]", key) for key in keys):
        return (
            f"{quoted_token} has a name, but libffm and libsvm text take only numbers. "
            + _NAMES_ADVICE
        )
    return (
        f"in {quoted_token}, the id and field must be whole numbers from 0 to 2^64 - 1. "
        + _TABLE_ADVICE
    )
