"""Tests of the libffm and libsvm parser against a reference parser in Python."""

import bz2
import gzip
import lzma
import re
from unittest import mock

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffmcli.config import limits
from ffmcli.data.readers import sparse_text, text_blocks
from ffmcli.errors import DataError


def parse_file(path, block_bytes=text_blocks.BLOCK_BYTES):
    """Return each row as (line number, label, weight, entries)."""
    rows = []
    with mock.patch.object(text_blocks, "BLOCK_BYTES", block_bytes):
        for job in sparse_text.TextSource(str(path)).iter_jobs():
            chunk = job()
            starts, *columns = (array.tolist() for array in chunk.entries)
            entries = list(zip(*columns, strict=True))
            rows += [
                (
                    int(chunk.locate_row(row).split()[-1]),
                    None if chunk.labels is None else np.float32(chunk.labels[row]),
                    1 if chunk.weights is None else chunk.weights[row],
                    entries[starts[row] : starts[row + 1]],
                )
                for row in range(len(chunk))
            ]
    return rows


def parse_with_reference(content):
    rows = []
    for line_number, line in enumerate(re.split("\r\n|\r|\n", content.removeprefix("\ufeff")), 1):
        if tokens := line.split("#")[0].replace(",", " ").split():
            label, _, weight = tokens[0].lower().partition(":")
            parts = (token.split(":") for token in tokens[1:])
            entries = [
                (int(field), int(feature), np.float32(float(value)))
                for field, feature, value in parts
            ]
            label = np.float32(float({"true": 1, "false": 0, "yes": 1, "no": 0}.get(label, label)))
            rows.append(
                (
                    line_number,
                    label,
                    np.float32(weight or 1),
                    [entry for entry in entries if entry[2]],
                )
            )
    return rows


numbers = st.one_of(
    st.sampled_from(["1", "0", "1.0", "+1", "-.5", "5.", "1_000", "1E-3", "1e+05", "1e-60", "007"]),
    st.integers(1, 10).flatmap(lambda digits: st.floats(0, 10).map(f"{{:.{digits}f}}".format)),
    st.floats(-1e30, 1e30).map(repr),
    st.floats(-1e6, 1e6).map("{:.25f}".format),
)
integers = st.one_of(st.integers(0, 1200), st.integers(0, 2**64 - 1)).map(str) | st.just(
    "0" * 25 + "7"
)
separators = st.text(" \t,", min_size=1, max_size=2)
entries = st.lists(
    st.tuples(separators, st.tuples(integers, integers, numbers).map(":".join)).map("".join)
)
labels = st.one_of(numbers, st.sampled_from(["true", "FALSE", "True", "yes", "No"]))
rows = st.tuples(
    st.sampled_from(["", " "]),
    labels,
    st.sampled_from(["", "", ":2.5"]),
    entries.map("".join),
    st.sampled_from(["", " ", " # 1:2:3", "#"]),
).map("".join)
lines = st.tuples(
    rows | st.sampled_from(["", " ", "# a: note"]), st.sampled_from(["\n", "\r\n", "\r"])
)


@given(st.booleans(), st.lists(lines.map("".join)), rows, st.integers(1, 300))
def test_parser_matches_reference_across_blocks(tmp_path_factory, bom, body, last_row, block_bytes):
    content = "\ufeff" * bom + "1 0:0:1\n" + "".join(body) + last_row
    path = tmp_path_factory.getbasetemp() / "drawn.ffm"
    path.write_bytes(content.encode())
    assert parse_file(path, block_bytes) == parse_with_reference(content)
    path.write_bytes(gzip.compress(content.encode()))  # read as a stream, not by position
    assert parse_file(path, block_bytes) == parse_with_reference(content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1 3:0.5 7:1\n", [(1, 1, 1, [(0, 3, 0.5), (0, 7, 1)])]),
        ("3:0.5 7:1\n", [(1, None, 1, [(0, 3, 0.5), (0, 7, 1)])]),
        ("1:2\n0:3 4:5:1\n", [(1, 1, 2, []), (2, 0, 3, [(4, 5, 1)])]),
        ("4:5:1\n", [(1, None, 1, [(4, 5, 1)])]),
        ("1\n0 4:1\n", [(1, 1, 1, []), (2, 0, 1, [(0, 4, 1)])]),
        ("1 0:1:1\n\ufeff0 0:2:1\n", [(1, 1, 1, [(0, 1, 1)]), (2, 0, 1, [(0, 2, 1)])]),
    ],
)
def test_row_format_is_detected(tmp_path, content, expected):
    (tmp_path / "a").write_text(content)
    assert parse_file(tmp_path / "a") == expected


@pytest.mark.parametrize(
    "token",
    [
        *("0:1", "0:1:", "0::1", ":1:1", "0:1:1:1", "0:1:1x", "0:1:inf", "0:1:1e39", "0:1:1e"),
        *(
            "0:1:.",
            "0:1:1__0",
            "0:1.5:1",
            f"0:{2**64}:1",
            f"{10**30}:1:1",
            "-1:1:1",
            "5",
            "qid:3",
            "0:a:1",
        ),
    ],
)
def test_malformed_entry_error_reports_token_and_line(tmp_path, token):
    (tmp_path / "a").write_text(f"1 0:1:1 1:2:1 2:3:1\n\n0 0:1:1 {token}\n")
    with pytest.raises(DataError, match=f"a, line 3: .*'{re.escape(token)}'"):
        parse_file(tmp_path / "a", 24)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1 0:1:1\n0:1:1\n", "line 2: .*earlier rows have a label"),
        (b"0:1:1\n1 0:1:1\n", "line 2: .*earlier rows have no label"),
        (b"1:-2 0:1:1\n", "line 1: the weight"),
        (b"nan 0:1:1\n", "line 1: 'nan' is not a label"),
        ("1 0:1:1\n".encode("utf-16"), "UTF-16"),
        (b"1 0:1:\x1b[2J\n", r"\\x1b\[2J"),
        (b"1" + b" 0:1:1" * (limits.MAX_ROW_ENTRIES + 1), "more than 100,000 entries"),
        (
            b"1 0:1:1\n" + b"1" * (limits.MAX_LINE_BYTES + 9),
            "line 2: the line is longer than 16 MB",
        ),
        (gzip.compress(b"1 0:1:1\n" * 99)[:-9], "cannot be read to its end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_parse_errors_report_cause(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(DataError, match=message):
        parse_file(tmp_path / "a")


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
@pytest.mark.parametrize("line_end", [b"\n", b"\r", b"\r\n"])
def test_line_length_limit_is_exact(tmp_path, monkeypatch, encode, line_end):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 10_000)
    rows = [b"1 0:1:1", b"1 0:2:1".ljust(9_999), b"1 0:3:1", b"1 0:4:1".ljust(10_001), b"1 0:5:1"]
    (tmp_path / "a").write_bytes(encode(line_end.join(rows)))
    with pytest.raises(DataError, match="line 4: the line is longer"):
        parse_file(tmp_path / "a", 50)


def test_line_number_is_correct_before_earlier_blocks_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", 30)
    (tmp_path / "a").write_bytes(b"1 0:1:1\r\n\n1 0:2:1\r" * 100 + b"1 0:x:1")
    *_, last_job = sparse_text.TextSource(str(tmp_path / "a")).iter_jobs()
    with pytest.raises(DataError, match="a, line 301: "):
        last_job()


def test_file_that_is_truncated_during_reading_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", 30)
    (tmp_path / "a").write_bytes(b"1 0:1:1\n" * 100)
    *_, last_job = sparse_text.TextSource(str(tmp_path / "a")).iter_jobs()
    (tmp_path / "a").write_bytes(b"1 0:1:1\n" * 99)
    with pytest.raises(DataError, match="truncated while it was being read"):
        last_job()


def compress_zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, compress_zstd])
def test_compression_is_recognised_by_content(tmp_path, compress):
    (tmp_path / "a").write_bytes(compress(b"1 0:1:1\n") + compress(b"0 0:2:1\n"))
    assert parse_file(tmp_path / "a") == [(1, 1, 1, [(0, 1, 1)]), (2, 0, 1, [(0, 2, 1)])]


def test_directory_or_glob_reads_shards_in_order(tmp_path):
    for name, content in {"b.ffm": "0 0:2:1", "a.ffm": "1 0:1:1", "_SUCCESS": "done"}.items():
        (tmp_path / name).write_text(content)
    expected = [(1, 1, 1, [(0, 1, 1)]), (1, 0, 1, [(0, 2, 1)])]
    assert parse_file(tmp_path) == parse_file(tmp_path / "*.ffm") == expected
