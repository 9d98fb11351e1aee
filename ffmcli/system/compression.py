"""Decompression that detects truncated input, and reproducible compression."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ffmcli.config.messages import format_list
from ffmcli.errors import DataError, OutputError

MAGIC_BYTES = 6
_SPREADSHEET_MEMBERS = {"[Content_Types].xml", "mimetype"}


def detect_decompressor(magic: bytes) -> Callable[[Any], Any] | None:
    """Return a function that wraps a stream starting with `magic` in its decompressor, or None.

    A codec's module is imported only when it is needed.
    """
    if magic.startswith(b"\x1f\x8b"):
        import gzip

        return gzip.open
    if magic.startswith(b"BZh") and magic[4:] in (b"1A", b"\x17r"):
        import bz2

        return lambda file: _MultiStreamReader(file, bz2.BZ2Decompressor)
    if magic.startswith(b"\xfd7zXZ"):
        import lzma

        return lambda file: _MultiStreamReader(file, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ))
    is_skippable = magic[1:4] == b"\x2a\x4d\x18" and magic[0] >> 4 == 5  # pzstd's first frame
    if is_skippable or magic.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return lambda file: pyarrow.CompressedInputStream(file, "zstd")
    return None


def open_compressor(codec: str, sink: Any) -> Any:
    """Return a stream that compresses into `sink`, and stores neither a time nor a file name."""
    try:
        if codec == "gzip":
            import gzip

            return gzip.GzipFile("", "wb", compresslevel=6, fileobj=sink, mtime=0)
        if codec == "bz2":
            import bz2

            return bz2.BZ2File(sink, "wb")
        if codec == "xz":
            import lzma

            return lzma.LZMAFile(sink, "wb")
        import pyarrow

        return pyarrow.CompressedOutputStream(sink, codec)
    except ImportError as error:
        raise OutputError(
            f"this Python was built without {codec} ({error}); use another extension"
        ) from error


class _MultiStreamReader(io.RawIOBase):
    """A reader of concatenated bzip2 or xz streams, optionally separated by zero padding.

    `bz2.open` and `lzma.open` treat padding, or corruption early in a later stream, as end of file.
    """

    def __init__(self, file: Any, create_decompressor: Callable[[], Any]) -> None:
        self._file, self._create_decompressor = file, create_decompressor
        self._decompressor = create_decompressor()

    def readinto(self, buffer: Any) -> int:
        output = b""
        while len(buffer) and not output:
            data = b""
            if self._decompressor.eof:
                data = self._decompressor.unused_data.lstrip(b"\0")
                while not data and (block := self._file.read1()):
                    data = block.lstrip(b"\0")
                if not data:
                    break
                self._decompressor = self._create_decompressor()
            elif self._decompressor.needs_input and not (data := self._file.read1(1 << 18)):
                raise EOFError("the compressed stream is truncated")
            output = self._decompressor.decompress(data, len(buffer))
        buffer[: len(output)] = output
        return len(output)


@contextmanager
def open_zip_member(stream: Any, seekable_file: Any, name: str) -> Iterator[Any]:
    """Yield the single file in a zip archive.

    The index is at the end, so `stream` is copied to a temporary file if `seekable_file` is None.
    """
    import zipfile

    with ExitStack() as stack:
        try:
            if not seekable_file:
                seekable_file = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stream, seekable_file)
            archive = zipfile.ZipFile(seekable_file)
            member = archive.open(_get_single_member(archive.namelist(), name))
        except DataError:
            raise
        except Exception as error:  # a corrupt archive raises many exception types
            raise DataError(f"{name} cannot be read as a zip archive: {error}") from error
        yield member


def _get_single_member(members: list[str], archive_name: str) -> str:
    if _SPREADSHEET_MEMBERS.intersection(members):
        raise DataError(f"{archive_name} is a spreadsheet; save it as CSV")
    files = [path for path in members if path.rpartition("/")[2][:1] not in ("", ".")]
    files = [path for path in files if not path.endswith("_SUCCESS")]
    if len(files) != 1:
        raise DataError(
            f"{archive_name} is a zip archive of {format_list(files) or 'no files'}; "
            "only an archive with a single file can be read, so unpack it"
        )
    return files[0]
