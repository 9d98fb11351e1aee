"""CSV dialects and typed tables encode like a clean CSV, or raise an error with the cause."""

import csv
import gzip
import os
import threading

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
    save_table_file,
)

from ffmcli.config.table_options import TableOptions
from ffmcli.errors import DataError
from ffmcli.tables.encode.encoder import TableSource
from ffmcli.tables.encode.schema_json import deserialize_schema, serialize_schema
from ffmcli.tables.fit import fitting, profile
from ffmcli.tables.read import chunking, delimited
from ffmcli.tables.read.table import is_table, open_table

SHOP_COLUMNS = make_shop_columns()
CLEAN_CSV = format_csv(SHOP_COLUMNS)


def map_column(column, transform):
    return SHOP_COLUMNS | {column: [transform(cell) for cell in SHOP_COLUMNS[column]]}


def format_german_number(price):
    return f"{float(price):,.2f}".translate(str.maketrans(",.", ".,"))


def format_us_datetime(timestamp):
    return pd.Timestamp(timestamp).strftime("%m/%d/%Y %I:%M %p")


FILE_CONTENTS = {
    "windows": "\ufeff" + format_csv(SHOP_COLUMNS, lineterminator="\r\n"),
    "old mac": format_csv(SHOP_COLUMNS, lineterminator="\r"),
    "tabs": format_csv(SHOP_COLUMNS, delimiter="\t"),
    "decimal commas": format_csv(map_column("price", format_german_number), delimiter=";"),
    "thousands": format_csv(map_column("price", lambda price: f"${float(price):,.2f}")),
    "all quoted": format_csv(SHOP_COLUMNS, quoting=csv.QUOTE_ALL),
    "spaces before quotes": format_csv(SHOP_COLUMNS, quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "line breaks in cells": format_csv(map_column("city", lambda city: city.replace(" ", "\r\n"))),
    "spaces": format_csv(
        {f" {name} ": [f" {cell} " for cell in cells] for name, cells in SHOP_COLUMNS.items()}
    ),
    "upper-case header": format_csv({name.upper(): cells for name, cells in SHOP_COLUMNS.items()}),
    "title": "Orders\nExported:,today,,,,,,\n\n" + CLEAN_CSV,
    "separator hint": "sep=;\n" + format_csv(SHOP_COLUMNS, delimiter=";"),
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,,,,,,\n  \n,,\n"),
    "a block of empty rows": CLEAN_CSV + ",,,,,,,\n" * 1000 + "\n" * 7000,
    "empty last column": CLEAN_CSV.replace("\n", ",\n"),
    "no last newline": CLEAN_CSV[:-1],
    "whole floats": format_csv(map_column("stars", lambda stars: f"{stars}.0" if stars else "N/A")),
    "yes and no": format_csv(map_column("click", {"0": "No", "1": "YES"}.get)),
    "minus one": format_csv(map_column("click", {"0": "-1", "1": "+1"}.get)),
    "american dates": format_csv(map_column("when", format_us_datetime)),
    "gzip": gzip.compress(CLEAN_CSV.encode()),
}


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """Return the schema and the encoded rows of `CLEAN_CSV`."""
    path = save_table_file(tmp_path_factory.mktemp("clean"), CLEAN_CSV)
    schema = fit_table_schema(path)
    return schema, encode_table_rows(path, schema)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "_HEAD_BYTES", 700)
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", 3001)
    monkeypatch.setattr(delimited, "_CHUNK_BYTES_PER_COLUMN", 0)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("file_format", FILE_CONTENTS)
def test_csv_dialect_encodes_like_clean_csv(tmp_path, baseline, file_format):
    schema, rows = baseline
    path = save_table_file(tmp_path, FILE_CONTENTS[file_format])
    assert encode_table_rows(path, schema) == rows
    assert encode_table_rows(path, fit_table_schema(path)) == rows


@pytest.mark.usefixtures("small_chunks")
def test_chunks_grow_on_many_cores_without_changing_rows(tmp_path, baseline, monkeypatch):
    monkeypatch.setattr("ffmcli.tables.read.table.get_core_count", lambda: 16)
    monkeypatch.setattr("ffmcli.tables.read.table.get_memory_limit", lambda: 1 << 40)
    monkeypatch.setattr("ffmcli.tables.fit.fitting.resolve_thread_count", lambda _: 16)
    path = save_table_file(tmp_path, CLEAN_CSV)
    assert encode_table_rows(path, fit_table_schema(path)) == baseline[1]
    table = open_table(path)
    block_count = len(list(table.iter_blocks()))
    table.enlarge_chunks()
    assert len(list(table.iter_blocks())) < block_count


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_non_utf8_file_requires_encoding_option(tmp_path, baseline, encoding):
    schema, rows = baseline
    path = save_table_file(tmp_path, CLEAN_CSV.encode(encoding))
    assert encode_table_rows(path, schema, encoding=encoding) == rows
    with pytest.raises(DataError, match="`encoding="):
        encode_table_rows(path, schema)


@pytest.mark.parametrize("table_type", ["pandas", "categories", "polars", "arrow", "parquet"])
def test_typed_tables_encode_as_their_csv_does(tmp_path, baseline, table_type):
    frame = pd.read_csv(save_table_file(tmp_path, CLEAN_CSV), parse_dates=["when"])
    lists = pa.array([tags.split("|") for tags in SHOP_COLUMNS["tags"]])
    arrow = pa.Table.from_pandas(frame).set_column(6, "tags", lists)
    pyarrow.parquet.write_table(arrow, tmp_path / "table.parquet", row_group_size=100)
    data = {
        "pandas": frame.astype({"price": "float32"}),
        "categories": frame.astype({"city": "category", "stars": "category", "member": object}),
        "polars": pl.from_pandas(frame).cast({"city": pl.Categorical}),
        "arrow": arrow,
        "parquet": tmp_path / "table.parquet",
    }[table_type]
    schema, rows = baseline
    assert is_table(data) == (table_type != "parquet")
    assert encode_table_rows(data, schema) == rows
    assert encode_table_rows(data, fit_table_schema(data)) == rows


def test_frame_keeps_all_missing_row_and_allows_mixed_types():
    frame = pd.DataFrame({"a": [1, "x", 10**30, 1.0], "click": [0, 1, 0, 1]})
    rows = describe_table_rows(pd.DataFrame({"a": [None, 10**30, "1"]}), fit_table_schema(frame))
    assert rows == [["a=(missing)"], [f"a={10**30}"], ["a=1"]]


def test_shard_columns_are_matched_by_name(tmp_path, baseline):
    save_table_file(
        tmp_path, {name: cells[:100] for name, cells in SHOP_COLUMNS.items()}, "part-0.csv"
    )
    save_table_file(
        tmp_path,
        {name: cells[100:] for name, cells in reversed(SHOP_COLUMNS.items())},
        "part-1.csv",
    )
    save_table_file(tmp_path, "", "part-2.csv")
    assert encode_table_rows(tmp_path, fit_table_schema(tmp_path)) == baseline[1]


def test_schema_is_independent_of_block_boundaries(tmp_path, monkeypatch, request):
    monkeypatch.setattr(profile, "SAMPLE_ROWS", 90)
    path = save_table_file(tmp_path, make_shop_columns(1000))
    single_block_schema = fit_table_schema(path)
    rows = encode_table_rows(path, single_block_schema)
    request.getfixturevalue("small_chunks")
    options = TableOptions(label="click")
    table = open_table(path, options)
    schema = fitting.fit_schema(table, options)
    assert serialize_schema(schema) == serialize_schema(single_block_schema)
    training_chunks = [job() for job in TableSource(table, schema, is_training=True).iter_jobs()]
    assert len(training_chunks) > 5
    ids = [entry[1] for _, entries in rows for entry in entries]
    assert [feature for chunk in training_chunks for feature in chunk.entries.ids] == ids


def test_table_without_a_header_may_lack_its_label(tmp_path, baseline):
    click_first = {"click": None} | SHOP_COLUMNS
    path = save_table_file(tmp_path, format_csv(click_first, header=False, delimiter="\t"))
    schema = fit_table_schema(path, label=0, header=False)
    assert encode_table_rows(path, schema) == baseline[1]
    del click_first["click"]
    unlabelled = encode_table_rows(
        save_table_file(tmp_path, format_csv(click_first, header=False)), schema
    )
    assert unlabelled == [(None, entries) for _, entries in baseline[1]]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("last_lines", "message"),
    [
        ("1,2\n", "line 304: the row '1,2' has 2 cells, but the table has 8"),
        ("1,2,3,4,5,6,7,8,9\n", "line 304: .* has 9 cells"),
        ("1,,,,,,,\n", "line 304: the label 'click' is missing"),
        ("1,,,,,,,maybe\n", "line 304: the label 'click' is 'maybe'.*`positive`"),
        ("Total,,,,,,,150\n", "line 304: the label 'click' is '150'.*`task='regression'`"),
        ('1,,,,,,,"1\n1,,,,,,,0\n', "line 304: .* opens a quote"),
        ('1,,"a,,,,,1\n1,,"b,,,,,0\n', "line 304: .* opens a quote"),
    ],
)
def test_malformed_row_error_reports_line_number(tmp_path, last_lines, message):
    with pytest.raises(DataError, match=message):
        fit_table_schema(
            save_table_file(tmp_path, CLEAN_CSV + '0,,"two\nlines",,,,,0\n' + last_lines)
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,click\n", "has no rows"),
        ("a,A ,click\n1,2,0\n", "'A' is repeated"),
        ("a,clicks\n1,0\n", "no column 'click' for `label`; did you mean 'clicks'"),
        ("a/click\n1/0\n", "`delimiter`"),
        ("a,click\n1,0\n2,0\n", "only one class"),
        ("a,click\n1,1\n2,2\n", "`positive`"),
        ("click\n1\n0\n", "no column to learn from"),
        ("a;click\n1.234;0\n2.345;1\n", "line 2: .*'1.234'.*`decimal="),
        (b"PK\x03\x04", "zip archive"),
        (b"PAR1\x15 cut short", "Parquet"),
    ],
)
def test_invalid_table_error_reports_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        fit_table_schema(save_table_file(tmp_path, content))


def test_first_data_row_is_not_treated_as_header(tmp_path):
    with pytest.raises(DataError, match="`header=False`"):
        fit_table_schema(save_table_file(tmp_path, "0,5,a\n1,6,b\n0,7,c\n"), label=0)


def test_keep_columns_are_copied_verbatim(tmp_path, baseline):
    orders = [f" 00{order}.0" for order in SHOP_COLUMNS["order"]]
    (chunk,) = encode_table_chunks(
        save_table_file(tmp_path, SHOP_COLUMNS | {"order": orders}), baseline[0], keep=["Order"]
    )
    assert chunk.columns["Order"].to_pylist() == orders


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a FIFO")
def test_pipe_is_spooled_for_fitting_and_streamed_for_prediction(tmp_path, baseline):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[CLEAN_CSV.encode()], daemon=True).start()
    options = TableOptions(label="click")
    table = open_table(path, options)
    schema = fitting.fit_schema(table, options)
    assert sum(len(job()) for job in TableSource(table, schema).iter_jobs()) == 300

    header, *lines = CLEAN_CSV.encode().splitlines(keepends=True)
    with open(path, "r+b", buffering=0) as pipe:
        jobs = TableSource(open_table(path), schema).iter_jobs()
        pipe.write(header)
        for line, (_, entries) in zip(lines[:3], baseline[1], strict=False):
            pipe.write(line)
            assert next(jobs)().entries.ids.tolist() == [entry[1] for entry in entries]


@pytest.mark.parametrize(
    ("training_csv", "options", "prediction_csv", "expected"),
    [
        ('a,click\n"1,100",0\n"1100,5",1\n', {"decimal": ","}, 'a\n"1,100"\n', "1.1"),
        ("a\tclick\n1,1\t0\n1100\t1\n", {}, "a\tb\n1,100\tx\n", "1.1"),
        ("a;click\n1.1;0\n1,100;1\n", {}, "a;b\n1,100;x\n", "1100"),
        ("a;click\n1,1;0\n1100;1\n", {"decimal": ","}, "a,b\n1.100,2.5\n", "1.1"),
        ("a,click\n1.1,0\n1100,1\n", {}, "a;b\n1,100;x\n", "1.1"),
    ],
)
def test_schema_stores_decimal_separator(tmp_path, training_csv, options, prediction_csv, expected):
    schema = fit_table_schema(save_table_file(tmp_path, training_csv), categorical="a", **options)
    schema = deserialize_schema(serialize_schema(schema))
    assert describe_table_rows(save_table_file(tmp_path, prediction_csv), schema) == [
        [f"a={expected}"]
    ]
