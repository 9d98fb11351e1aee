"""JSON Lines, unusual delimiters and escapes, typed columns, and empty or malformed rows."""

import datetime
import json
import logging
import os
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from table_helpers import (
    describe_table_rows,
    encode_table_chunks,
    encode_table_rows,
    fit_table_schema,
    format_csv,
    make_shop_columns,
    round_trip_schema,
    save_table_file,
)

import ffmcli
from ffmcli.config.table_options import TableOptions
from ffmcli.errors import DataError
from ffmcli.tables.encode.encoder import TableSource
from ffmcli.tables.encode.schema_json import deserialize_schema, serialize_schema
from ffmcli.tables.fit import profile
from ffmcli.tables.read import delimited, json_lines
from ffmcli.tables.read.table import open_table

SHOP_COLUMNS = make_shop_columns()
RECORDS = [
    dict(zip(SHOP_COLUMNS, row, strict=True)) for row in zip(*SHOP_COLUMNS.values(), strict=True)
]
SMALL_TABLE = pa.table({"a": list("xyxy"), "b": list("ppqq"), "click": [0, 1, 1, 0]})


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def convert_to_json_types(record):
    numbers = {name: json.loads(record[name] or "null") for name in ("price", "stars", "member")}
    return record | numbers | {"tags": record["tags"].split("|"), "click": int(record["click"])}


def read_column_text(data, column, **options):
    blocks = open_table(data, TableOptions(**options)).iter_blocks([column])
    return [cell for block in blocks for cell in block.get_text(column).to_pylist()]


@pytest.fixture(params=["single chunk", pytest.param("small chunks", marks=pytest.mark.slow)])
def chunk_size(request, monkeypatch):
    for reader in (delimited, json_lines) if request.param == "small chunks" else ():
        monkeypatch.setattr("ffmcli.tables.read.chunking._HEAD_BYTES", 400)
        monkeypatch.setattr(reader, "_CHUNK_BYTES", 301)
    monkeypatch.setattr(delimited, "_CHUNK_BYTES_PER_COLUMN", 0)


FILE_CONTENTS = {
    "json text": format_json_lines(RECORDS),
    "json types": format_json_lines(map(convert_to_json_types, RECORDS)),
    "json mixed": format_json_lines(
        convert_to_json_types(record) if index % 3 else record
        for index, record in enumerate(RECORDS)
    ),
    "json sparse": format_json_lines(
        {key: value for key, value in record.items() if value} for record in RECORDS
    ),
    "json windows": "\ufeff" + format_json_lines(RECORDS).replace("\n", "\r\n\r\n"),
    "spark": format_csv(SHOP_COLUMNS, doublequote=False, escapechar="\\", quoting=1),
    "mysql": format_csv(SHOP_COLUMNS, escapechar="\\", quoting=3, quotechar=None),
    **{
        delimiter: format_csv(SHOP_COLUMNS, delimiter="\x07").replace("\x07", delimiter)
        for delimiter in ["::", "|~|", "@@", "¦", "~", "^^"]
    },
}


@pytest.mark.usefixtures("chunk_size")
@pytest.mark.parametrize("file_format", FILE_CONTENTS)
def test_file_format_encodes_like_csv(tmp_path, file_format):
    schema = fit_table_schema(clean_path := save_table_file(tmp_path, SHOP_COLUMNS, "clean.csv"))
    path = save_table_file(tmp_path, FILE_CONTENTS[file_format])
    assert encode_table_rows(path, schema) == encode_table_rows(clean_path, schema)
    assert list(map(sorted, describe_table_rows(path, fit_table_schema(path)))) == list(
        map(sorted, describe_table_rows(clean_path, schema))
    )


@pytest.mark.parametrize(
    ("content", "options", "cells"),
    [
        (
            'a,b\n"C:\\dir\\",1\n"5\\"",2\n"\\"x\\", y",3\n\\N,4',
            {},
            ["C:\\dir\\", '5"', '"x", y', "\\N"],
        ),
        ("a\tb\nx\\\ty\t1\n\\N\t2\nx\\\ny\t3\nz\t4\n", {}, ["x\ty", "\\N", "x\ny", "z"]),
        ('a::b\n"x::y"::1\nk: v::2\n', {}, ["x::y", "k: v"]),
        ("a||b\nx|y||1\n||2\n", {}, ["x|y", ""]),
        ("a--b\nx--1\n", {"delimiter": "--"}, ["x"]),
        ("a\x01b\nx\x011\n", {"delimiter": "\\001"}, ["x"]),
        ('{"a":12345678901234567890123}\n{"a":7}', {}, ["12345678901234567890123", "7"]),
        ('{"a":9007199254740993}\n{"a":0.5}', {}, ["9007199254740993", "0.5"]),
        ('{"a":"2024-01-31T23:00:00-05:00"}', {}, ["2024-01-31T23:00:00-05:00"]),
    ],
)
def test_escaped_and_typed_cells_are_parsed_exactly(tmp_path, content, options, cells):
    assert read_column_text(save_table_file(tmp_path, content), "a", **options) == cells


def test_doubled_delimiter_is_detected_without_header(tmp_path):
    assert read_column_text(save_table_file(tmp_path, "1||x||p\n0||y||q\n"), "1", header=False) == [
        "x",
        "y",
    ]
    assert read_column_text(
        save_table_file(tmp_path, "1,x::y::z\n0,a::b::c\n"), "0", header=False
    ) == [
        "1",
        "0",
    ]


@pytest.mark.usefixtures("chunk_size")
def test_late_and_nested_json_keys_become_columns(tmp_path):
    records = [
        {"click": index % 2, "user": {"os": "ab"[index % 2 > index % 3]}} for index in range(200)
    ]
    path = save_table_file(tmp_path, format_json_lines([*records, {"click": 1, "coupon": "yes"}]))
    assert describe_table_rows(path, fit_table_schema(path))[-1] == [
        "user.os=(missing)",
        "coupon=yes",
    ]
    assert fit_table_schema(path, ignore="user").field_names == ["coupon"]
    assert fit_table_schema(path, ignore="coupon").field_names == ["user.os"]
    assert fit_table_schema(pa.Table.from_pylist(records)).field_names == ["user.os"]


def test_single_json_line_is_read_and_json_document_is_rejected(tmp_path):
    schema = fit_table_schema(SMALL_TABLE)
    assert describe_table_rows(save_table_file(tmp_path, '{"A": "x"}'), schema) == [
        ["a=x", "b=(missing)"]
    ]
    for content, message in [
        ('[{"a": "x", "b": "p"}]', "JSON Lines"),
        ('{\n  "a": "x"\n}', "JSON Lines"),
        ('{"c": "x"}', "lacks 'a', 'b'"),
        ("c,d", "lacks 'a', 'b'"),
        ('{"a": "x"}\n{"a": "x"} {"a": "y"}\n', "line 2: .* not a JSON object"),
        ('{"a": "x"}\n{"a": ' + "[" * 10**5 + "]" * 10**5 + "}", "line 2: .* not a JSON object"),
    ]:
        with pytest.raises(DataError, match=message):
            encode_table_rows(save_table_file(tmp_path, content), schema)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a FIFO")
@pytest.mark.parametrize(
    ("header", "lines"),
    [
        (b"", [b'{"a": "x"', b'{"a": "x"}', b"oops", b"{}"]),
        (b"a,b\n", [b"x", b"x,p", b"1,2,3", b","]),
    ],
)
def test_pipe_is_streamed_by_line_and_skips_malformed_lines(tmp_path, header, lines):
    os.mkfifo(path := tmp_path / "pipe")
    with open(path, "r+b", buffering=0) as pipe:
        jobs = TableSource(
            open_table(path, TableOptions(skip_bad_rows=True)), fit_table_schema(SMALL_TABLE)
        ).iter_jobs()
        pipe.write(header)
        for line_index, line in enumerate(lines):
            pipe.write(line + b"\n")
            chunk = next(jobs)()
            assert (len(chunk), len(chunk.skipped)) == (line_index % 2, 1 - line_index % 2)


def test_row_of_empty_cells_is_scored_unless_table_has_labels(tmp_path, caplog):
    schema, missing = fit_table_schema(SMALL_TABLE), ["a=(missing)", "b=(missing)"]
    caplog.set_level(logging.INFO, "ffmcli")
    for content in "a,b\n,\n\nx,p\n  \n,,,\n", "a,b,click\n,,\nx,p,\n,\n":
        assert describe_table_rows(save_table_file(tmp_path, content), schema) == [
            missing,
            ["a=x", "b=p"],
            missing,
        ]
        assert "2 rows have only empty cells" in caplog.messages.pop()
    assert describe_table_rows(save_table_file(tmp_path, "a,b,click\n,,\nx,p,1\n,\n"), schema) == [
        ["a=x", "b=p"]
    ]
    headerless_schema = fit_table_schema(
        save_table_file(tmp_path, "1,x,p\n0,y,q\n"), header=False, label=0
    )
    assert len(encode_table_rows(save_table_file(tmp_path, ",\nx,p\n"), headerless_schema)) == 2


def test_single_column_table_keeps_quoted_empty_cell_and_skips_blank_line(tmp_path):
    rows = describe_table_rows(
        save_table_file(tmp_path, 'a\n""\n\nx\n  \n" "\n'),
        fit_table_schema(SMALL_TABLE, ignore="b"),
    )
    assert rows == [["a=(missing)"], ["a=x"], ["a=(missing)"]]


@pytest.mark.usefixtures("chunk_size")
@pytest.mark.parametrize(
    "bad_line",
    [
        b"z",
        b"z,1,1,1,1",
        b"z,1,1,",
        b"z,1,1,maybe",
        b"z,1,1,150",
        b"z,1,-1,0",
        b"z,many,1,0",
        b'"z,1,1,0',
        b"z\xff,1,1,0",
    ],
)
def test_skipped_row_reports_index_and_is_excluded_from_schema(tmp_path, bad_line):
    lines = [
        b'"%s",%d,1,%d' % (b"xy"[index % 3 % 2 :][:1], index % 7, index % 2) for index in range(300)
    ]
    options = {"weight": "w", "numeric": "n"}
    clean_schema = fit_table_schema(
        save_table_file(tmp_path, b"\n".join([b"a,n,w,click", *lines])), **options
    )
    content = [b"a,n,w,click", bad_line, *lines[:150], b"", bad_line, b",,,", *lines[150:]]
    path = save_table_file(tmp_path, b"\n".join(content))
    with pytest.raises(DataError, match="line 2"):
        encode_table_rows(path, clean_schema)
    schema = fit_table_schema(path, skip_bad_rows=True, **options)
    assert serialize_schema(schema)["fields"] == serialize_schema(clean_schema)["fields"]
    assert (schema.row_count, schema.task) == (300, "binary")
    skipped_rows, row_count = [], 0
    for chunk in encode_table_chunks(path, schema, skip_bad_rows=True):
        skipped_rows += [
            (row_count + row.row_index, row.format_error().partition(": ")[0][-8:])
            for row in chunk.skipped
        ]
        row_count += len(chunk)
    assert (row_count, [row_index for row_index, _ in skipped_rows]) == (300, [0, 150])
    assert skipped_rows[1][1] == "line 154"


def test_too_many_malformed_rows_fail_conversion(run, tmp_path):
    for labels in ["won", "lost"] * 50, [0, 1, 0, "?"] * 25:
        path = save_table_file(tmp_path, {"a": ["x"] * 100, "click": labels})
        error = run("convert", path, "out", "--label=click", "--skip-bad-rows", code=1).err
        assert "too many" in error and os.listdir() == ["table.csv"]


def test_row_with_invalid_label_is_still_predicted(tmp_path):
    table = open_table(save_table_file(tmp_path, "a,b,click\nx,p,1\nx,p,\ny,q,maybe\ny,p,0\n"))
    (job,) = TableSource(table, fit_table_schema(SMALL_TABLE), is_prediction=True).iter_jobs()
    np.testing.assert_equal(job().labels, [1, np.nan, np.nan, 0])


def test_durations_do_not_depend_on_their_unit():
    def make_duration_table(unit):
        durations = [datetime.timedelta(seconds=seconds) for seconds in (0, 90, 3600, 86400)]
        return SMALL_TABLE.set_column(0, "a", pa.array(durations, pa.duration(unit)))

    schema = round_trip_schema(fit_table_schema(make_duration_table("ns"), categorical="a"))
    for unit in "s", "ms", "us":
        assert [row[0] for row in describe_table_rows(make_duration_table(unit), schema)] == [
            "a=0",
            "a=90",
            "a=3600",
            "a=86400",
        ]
    legacy_content = serialize_schema(
        fit_table_schema(
            SMALL_TABLE.set_column(0, "a", make_duration_table("ms")["a"].cast(pa.int64())),
            categorical="a",
        )
    )
    del legacy_content["durations"]  # Version 0.1.0 did not write this key.
    assert (
        describe_table_rows(make_duration_table("ms"), deserialize_schema(legacy_content))[1][0]
        == "a=90000"
    )


def test_int96_timestamps_after_2262_are_read(tmp_path):
    times = pa.array([datetime.datetime(9999, 12, 31)], pa.timestamp("us"))
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pa.table({"a": times}), path, use_deprecated_int96_timestamps=True)
    assert read_column_text(path, "a") == ["9999-12-31"]


def test_string_view_columns_larger_than_sample_are_read(monkeypatch):
    monkeypatch.setattr(profile, "SAMPLE_ROWS", 50)
    string_table = pa.table(
        {"a": SHOP_COLUMNS["city"], "b": [["x", "y"], ["y"]] * 150, "click": SHOP_COLUMNS["click"]}
    )
    view_table = string_table.set_column(0, "a", pa.array(SHOP_COLUMNS["city"], pa.string_view()))
    view_table = view_table.set_column(
        1, "b", pa.array(string_table["b"].to_pylist(), pa.list_(pa.string_view()))
    )
    assert encode_table_rows(view_table, fit_table_schema(view_table)) == encode_table_rows(
        string_table, fit_table_schema(string_table)
    )


def test_uuids_and_128_bit_integers_are_read_as_text():
    ids = [uuid.UUID(int=2**127 + index) for index in range(2)]
    stored = pa.array([value.bytes for value in ids], pa.binary(16))
    for column in stored, pa.ExtensionArray.from_storage(pa.uuid(), stored):
        assert read_column_text(pa.table({"a": column}), "a") == list(map(str, ids))
    int128_frame = pl.DataFrame({"a": pl.Series([2**100], dtype=pl.Int128)})
    assert (
        read_column_text(int128_frame, "a")
        == read_column_text(int128_frame.select(pl.concat_list("a")), "a")
        == [str(2**100)]
    )


def test_stored_pandas_index_is_ignored(tmp_path):
    frame = pd.concat([SMALL_TABLE.to_pandas()] * 20)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv")
    for name in "a.parquet", "a.csv":
        assert fit_table_schema(tmp_path / name).field_names == ["a", "b"]


def test_null_and_escaped_partitions_are_read_from_headerless_shards(tmp_path):
    for directory_name, line in {"a%2Fb": "1,x\n", "__HIVE_DEFAULT_PARTITION__": "0,y\n"}.items():
        (directory := tmp_path / "run=3" / f"site={directory_name}").mkdir(parents=True)
        save_table_file(directory, line)
    schema = fit_table_schema(tmp_path / "run=3", header=False, label=0)
    assert describe_table_rows(tmp_path / "run=3", schema) == [
        ["1=y", "site=(missing)"],
        ["1=x", "site=a/b"],
    ]


def test_too_many_fields_are_rejected_before_type_inference(tmp_path, monkeypatch):
    path = save_table_file(tmp_path, {f"c{index}": [0, 1] for index in range(4098)})
    monkeypatch.setattr(profile.TableProfiler, "infer_initial_fields", None)
    with pytest.raises(DataError, match=r"4,097 fields.*at most 4,096"):
        ffmcli.train(path, label="c0", model="lr")


def test_block_size_is_bounded_for_wide_table(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CELLS", 10**5)
    path = save_table_file(tmp_path, {f"c{index}": [0, 1] * 1000 for index in range(500)})
    assert max(len(block) for block in open_table(path).iter_blocks()) * 500 < 3 * 10**5
