"""The binary model format: an uncompressed `.npz` that ends in a CRC-32 of all other bytes."""

import io
import operator
import struct
import zipfile
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from ffmcli.errors import ModelFileError
from ffmcli.formats.checksum import Checksum
from ffmcli.formats.contents import StreamedArray, build_model, encode_header, iter_arrays
from ffmcli.formats.stored import StoredArray
from ffmcli.models.trained import TrainedModel
from ffmcli.system.random_access import RandomAccessFile
from ffmcli.system.resources import get_core_count
from ffmcli.system.spill import SpillReader
from ffmcli.system.threads import map_ordered, run_concurrently, run_for_each

_CHECKSUM_PREFIX = b"ffmcli crc32 "
_CHECKSUM_DIGITS = 8
_PLACEHOLDER_COMMENT = _CHECKSUM_PREFIX + b"?" * _CHECKSUM_DIGITS
# A zip member's local header, which ends with the lengths of its name and its extra field.
_LOCAL_HEADER = struct.Struct("<26xHH")
# The record after a member's data: a signature, the CRC-32, and the compressed and original size.
_DATA_DESCRIPTOR, _HAS_DATA_DESCRIPTOR = struct.Struct("<4sLQQ"), 0x08
_READ_BYTES = 1 << 20

_Chunk = tuple[memoryview, Checksum]


class _ChecksumWriter:
    """A file wrapper that replaces the placeholder in the zip comment with the checksum."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._checksum = file, Checksum()

    def write(self, data: bytes) -> None:
        if data == _PLACEHOLDER_COMMENT:
            checksum = self._checksum.concatenate(Checksum.from_bytes(_CHECKSUM_PREFIX))
            data = _CHECKSUM_PREFIX + b"%08x" % checksum.crc
        self._checksum = self._checksum.concatenate(Checksum.from_bytes(data))
        self._file.write(data)

    def tell(self) -> int:
        return self._checksum.byte_count

    def flush(self) -> None:
        self._file.flush()

    def write_member(self, array: StreamedArray, chunks: Iterable[_Chunk]) -> zipfile.ZipInfo:
        """Write what `ZipFile.open` would, but use the checksums that other threads computed."""
        entry = zipfile.ZipInfo(f"{array.name}.npy")  # its date of 1980 is reproducible
        entry.header_offset, entry.flag_bits = self.tell(), _HAS_DATA_DESCRIPTOR
        entry.external_attr = 0o600 << 16
        self.write(entry.FileHeader(zip64=True))
        description = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
        npy.write_array_header_1_0(header := io.BytesIO(), description)
        self._file.write(header.getvalue())
        checksum = Checksum.from_bytes(header.getvalue())
        for data, chunk_checksum in chunks:
            self._file.write(data)
            checksum = checksum.concatenate(chunk_checksum)
        self._checksum = self._checksum.concatenate(checksum)
        entry.CRC, entry.file_size = checksum
        entry.compress_size = entry.file_size
        self.write(_DATA_DESCRIPTOR.pack(b"PK\x07\x08", *checksum, entry.file_size))
        return entry


def _build_chunk(make_array: Callable[[], np.ndarray]) -> _Chunk:
    data = make_array().reshape(-1).view(np.uint8).data
    return data, Checksum.from_bytes(data)


def write_model(model: TrainedModel, file: BinaryIO) -> None:
    arrays = [
        StreamedArray.from_array("header", np.frombuffer(encode_header(model), np.uint8)),
        *iter_arrays(model),
    ]
    chunk_factories = (chunk for array in arrays for chunk in array.chunk_factories)
    chunks = map_ordered(_build_chunk, chunk_factories, get_core_count())
    writer: Any = _ChecksumWriter(file)
    entries = [
        writer.write_member(array, islice(chunks, len(array.chunk_factories))) for array in arrays
    ]
    chunks.close()
    with zipfile.ZipFile(writer, "w") as archive:  # writes the central directory
        archive.comment = _PLACEHOLDER_COMMENT
        archive.filelist += entries


def read_model(file: RandomAccessFile, with_state: bool) -> TrainedModel:
    """Read a model from `file` while other threads verify the checksum."""
    trailer = file.read_bytes(file.size - len(_PLACEHOLDER_COMMENT), len(_PLACEHOLDER_COMMENT))
    if not trailer.startswith(_CHECKSUM_PREFIX):
        raise ModelFileError("it is truncated, or it is a zip archive but not an ffmcli model")

    def verify_checksum() -> None:
        crc = _compute_crc32(file, file.size - _CHECKSUM_DIGITS)
        if trailer[-_CHECKSUM_DIGITS:] != b"%08x" % crc:
            raise ModelFileError("it is damaged: its checksum does not match. Restore a copy.")

    def load_model() -> TrainedModel:
        arrays = _index_arrays(file)
        return build_model(arrays["header"][:].tobytes(), arrays, with_state)

    jobs: list[Any] = [load_model, verify_checksum]
    try:
        return run_concurrently(operator.call, jobs)[0]
    except Exception:
        verify_checksum()  # a mismatch is the cause of any other error, so it takes precedence
        raise


def _compute_crc32(file: RandomAccessFile, end: int) -> int:
    """Return the CRC-32 of the first `end` bytes."""

    def check_chunk(offset: int) -> Checksum:
        buffer = np.empty(min(_READ_BYTES, end - offset), np.uint8)
        return Checksum.from_bytes(buffer[: file.read_into(buffer, offset)])

    checksums = run_for_each(check_chunk, range(0, end, _READ_BYTES), get_core_count())
    return reduce(Checksum.concatenate, checksums, Checksum()).crc


def _index_arrays(file: RandomAccessFile) -> dict[str, StoredArray]:
    """Return a lazy reader for each array. `numpy.load` would hold the weights in memory twice."""
    arrays, reader = {}, SpillReader(file)
    for entry in zipfile.ZipFile(reader).infolist():
        lengths = _LOCAL_HEADER.unpack(file.read_bytes(entry.header_offset, _LOCAL_HEADER.size))
        reader.seek(entry.header_offset + _LOCAL_HEADER.size + sum(lengths))
        npy.read_magic(reader)
        shape, _, dtype = npy.read_array_header_1_0(reader)
        arrays[entry.filename.removesuffix(".npy")] = StoredArray(file, reader.tell(), dtype, shape)
    return arrays
