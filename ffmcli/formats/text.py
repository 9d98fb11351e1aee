"""The text model format: the header, each array under a title line, and a checksum."""

import math
import operator
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO

import numpy as np

from ffmcli.errors import ModelFileError
from ffmcli.formats import contents
from ffmcli.formats.lines import PADDING, LineFormat, format_lines, read_lines
from ffmcli.models.trained import TrainedModel
from ffmcli.system.resources import get_core_count
from ffmcli.system.threads import map_ordered

MAGIC = b"ffmcli model "
_EXACT_DIGITS = 9  # enough to round-trip every float32
_ARRAY_TITLE = re.compile(rb"array (\S+) (float32|u?int(?:16|32|64))((?: \d+)+)\n")


def write_model(model: TrainedModel, file: BinaryIO) -> None:
    crc = 0
    for chunk in map_ordered(operator.call, _iter_chunk_factories(model), get_core_count()):
        crc = zlib.crc32(chunk, crc)
        file.write(chunk)
    file.write(b"crc32 %08x\n" % crc)


def _iter_chunk_factories(model: TrainedModel) -> Iterator[Callable[[], bytes | memoryview]]:
    yield lambda: b"%s%d\n%s\n" % (MAGIC, contents.VERSION, contents.encode_header(model))
    for array in contents.iter_arrays(model):
        yield f"array {array.name} {array.dtype} {' '.join(map(str, array.shape))}\n".encode
        yield from (partial(_format_chunk, make_chunk) for make_chunk in array.chunk_factories)


def _format_chunk(make_chunk: Callable[[], np.ndarray]) -> bytes | memoryview:
    """Format a chunk of floats as one line per row, or a chunk of integers as one line."""
    array = make_chunk()
    if array.dtype.kind != "f":
        return " ".join(map(str, array.tolist())).encode() + b"\n"
    rows = array.reshape(len(array), math.prod(array.shape[1:]))
    return format_lines(rows, LineFormat.from_template(), _EXACT_DIGITS)


def read_model(text: bytes, with_state: bool) -> TrainedModel:
    """Parse a model from `text`, which must end in PADDING."""
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n")
    header_offset = text.index(b"\n") + 1
    contents.check_version(int(text[len(MAGIC) : header_offset]))
    checksum_offset = text.rfind(b"\ncrc32 ") + 1
    crc = zlib.crc32(memoryview(text)[:checksum_offset])
    if text[checksum_offset : -len(PADDING)] != b"crc32 %08x\n" % crc:
        raise ModelFileError("it is truncated or modified: its checksum does not match")

    offset = text.index(b"\n", header_offset) + 1
    header, arrays = text[header_offset:offset], {}
    while title := _ARRAY_TITLE.match(text, offset):
        name, dtype, shape = title[1].decode(), title[2].decode(), list(map(int, title[3].split()))
        if name.rpartition(".")[2] in contents.STATE_NAMES and not with_state:
            offset = text.find(b"\narray ", title.end() - 1) + 1 or checksum_offset
        elif dtype == "float32":
            width = math.prod(shape[1:])
            values, offset = read_lines(
                text, title.end(), LineFormat.from_template(), shape[0], width
            )
            arrays[name] = values.reshape(shape)
        else:
            offset = text.index(b"\n", title.end()) + 1
            arrays[name] = np.array(list(map(int, text[title.end() : offset].split())), dtype)
    return contents.build_model(header, arrays, with_state)
