"""Every byte of every shard of an input is read, or reading raises an error."""

import bz2
import gzip
import io
import lzma
import os
import struct
import sys
import threading
import zipfile

import pyarrow as pa
import pytest

from ffmcli.errors import DataError
from ffmcli.system.inputs import InputStream, list_shards, open_input

TEXT = b"".join(b"1 0:%d:1\n" % row for row in range(1000))
COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda text: pa.compress(text, "zstd", asbytes=True),
}


@pytest.fixture
def read_input(tmp_path):
    def read_content(content):
        (tmp_path / "input").write_bytes(content)
        with open_input(str(tmp_path / "input")) as stream:
            return stream.readall()

    return read_content


@pytest.fixture
def create_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_files(*paths):
        for path in paths:
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_bytes(TEXT)

    return write_files


def build_zip(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_concatenated_streams_are_read_and_corruption_raises(read_input, codec):
    stream = COMPRESSORS[codec](TEXT)
    assert read_input(stream * 4) == TEXT * 4
    for corrupt_stream in (
        b"?" + stream[1:],
        stream[:3] + b"??????" + stream[9:][::-1],
        stream[:-3],
        stream[:1],
    ):
        with pytest.raises(DataError, match="cannot be read to its end"):
            read_input(stream + corrupt_stream)


@pytest.mark.parametrize("codec", ["gzip", "bzip2", "xz"])
def test_padding_between_streams_is_skipped(read_input, codec):
    assert read_input((COMPRESSORS[codec](TEXT) + bytes(300_000)) * 3) == TEXT * 3


def test_zstd_may_start_with_a_skippable_frame(read_input):
    frame = COMPRESSORS["zstd"](TEXT)
    assert read_input((struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame) * 2) == TEXT * 2


def test_other_codecs_are_read_without_lzma_module(read_input, monkeypatch):
    xz = lzma.compress(TEXT)
    monkeypatch.setitem(sys.modules, "lzma", None)
    assert read_input(TEXT) == read_input(gzip.compress(TEXT)) == TEXT
    with pytest.raises(DataError, match="built without"):
        read_input(xz)


def test_zip_archive_is_read_only_with_one_valid_file(read_input):
    assert read_input(build_zip({"a/": "", "a/b.ffm": TEXT, "__MACOSX/a/._b.ffm": "x"})) == TEXT
    assert read_input(build_zip({"b.gz": gzip.compress(TEXT)})) == TEXT
    with pytest.raises(DataError, match="archive of 'a', 'b'"):
        read_input(build_zip({"a": TEXT, "b": TEXT}))
    with pytest.raises(DataError, match="spreadsheet"):
        read_input(build_zip({"[Content_Types].xml": "", "xl/workbook.xml": ""}))
    corrupt_archive = bytearray(build_zip({"a": TEXT}))
    corrupt_archive[500] ^= 1
    with pytest.raises(DataError, match="to its end"):
        read_input(corrupt_archive)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a FIFO")
def test_zip_archive_is_read_from_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_bytes, args=[build_zip({"a": TEXT})], daemon=True).start()
    with open_input(str(path)) as stream:
        assert stream.readall() == TEXT


def test_seekable_pipe_as_on_windows_is_detected_as_pipe():
    class SeekablePipe(io.FileIO):
        def seekable(self):
            return True

    read_descriptor, write_descriptor = os.pipe()
    with SeekablePipe(read_descriptor) as pipe, io.FileIO(write_descriptor, "w"):
        stream = InputStream(pipe, "a pipe")
        assert stream.is_writer_idle() and not stream.is_uncompressed_file


@pytest.mark.parametrize("path", ["logs", "logs/**/*.ffm", "logs/**", "logs/*", "lo?s"])
def test_subdirectories_are_listed_without_metadata_files(create_files, path):
    shards = ["logs/_day=2/b.ffm", "logs/a.ffm", "logs/x/y/c.ffm"]
    create_files(*shards, "logs/_SUCCESS", "logs/x/.c.ffm.crc", "logs/_temporary/0/d.ffm")
    assert list_shards(path) == list(map(os.path.normpath, shards))


def test_sparse_text_in_subdirectories_is_scored(create_files, run):
    create_files("logs/a.ffm", "logs/later/b.ffm")
    run("train", "logs", "m", "--task=regression", "-t1")
    assert len(run("predict", "logs", "m").out.splitlines()) == 2000


@pytest.mark.parametrize("path", ["t", "t/data", "t/data/*.parquet", "."])
@pytest.mark.parametrize(
    ("table_format", "log_path"),
    [
        ("Delta", "_delta_log/0.json"),
        ("Iceberg", "metadata/v1.metadata.json"),
        ("Hudi", ".hoodie/a"),
    ],
)
def test_transactional_table_is_rejected(create_files, path, table_format, log_path):
    create_files("t/data/a.parquet", f"t/{log_path}")
    with pytest.raises(DataError, match=table_format):
        list_shards(path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_directory_with_symlink_to_it_is_listed_once(create_files):
    create_files("logs/day=1/a.ffm")
    os.symlink("day=1", "logs/latest")
    assert list_shards("logs") == ["logs/day=1/a.ffm"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
@pytest.mark.parametrize(("target", "message"), [("gone", "No such file"), (".", "is a link")])
def test_dangling_or_cyclic_symlink_among_shards_raises(create_files, target, message):
    create_files("logs/a.ffm")
    os.symlink(target, "logs/b.ffm")
    with pytest.raises(DataError, match=message):
        list_shards("logs")
