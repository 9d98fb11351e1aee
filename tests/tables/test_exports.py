"""Command-line tests on tests/exports, whose files imitate exports from common tools."""

import csv
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from conftest import ROOT
from table_helpers import (
    describe_table_rows,
    encode_table_chunks,
    encode_table_rows,
    fit_table_schema,
)

import ffmcli
from ffmcli.errors import DataError, UsageError

EXPORTS_DIRECTORY = ROOT / "tests" / "exports"


def predict_logloss(run, path):
    return float(re.search(r"logloss = ([\d.e-]+)", run("predict", path, "m").err)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["comma_tags.tsv", "space_tags.csv", "caret_tags.csv", "list_tags.csv", "short_tags.tsv"],
)
def test_list_columns_are_detected_without_options(run, name):
    assert "multi-valued" in run("train", EXPORTS_DIRECTORY / name, "m", "--label=click").err
    assert predict_logloss(run, EXPORTS_DIRECTORY / name) < 0.05


def test_list_separator_is_detected_per_column():
    schema = fit_table_schema(EXPORTS_DIRECTORY / "two_seps.csv")
    assert [field.column_spec.separator for field in schema.fields] == ["|", " "]


def test_hive_text_export_is_read(run):
    run("train", EXPORTS_DIRECTORY / "hive", "m", "--no-header", "--label=0")
    schema = ffmcli.load("m").trained.schema
    assert describe_table_rows(EXPORTS_DIRECTORY / "hive", schema)[0] == [
        "1=u0",
        "2=(missing)",
        "3=t1",
        "3=t2",
    ]


@pytest.mark.parametrize("glob", ["", "/*/*", "/*", "/**/part-*"])
@pytest.mark.parametrize(
    ("name", "row_count", "first_feature", "last_feature"),
    [
        ("partitioned", 400, "site=s0", "site=s1"),
        ("by_day", 80, "dt.day=2024-01-01", "dt.weekday=Tue"),
    ],
)
def test_partition_directory_names_become_columns(
    run, glob, name, row_count, first_feature, last_feature
):
    run("train", path := f"{EXPORTS_DIRECTORY / name}{glob}", "m", "--label=label")
    schema = ffmcli.load("m").trained.schema
    actual = describe_table_rows(path, schema)
    assert len(actual) == row_count and first_feature in actual[0] and last_feature in actual[-1]
    assert (
        describe_table_rows(max((EXPORTS_DIRECTORY / name).glob("*/part-*")), schema)
        == actual[row_count // 2 :]
    )


def test_backslash_escaped_quotes_are_read(run):
    run("train", path := EXPORTS_DIRECTORY / "backslash_quote.csv", "m", "--label=click")
    rows = csv.DictReader(path.read_text().splitlines(), escapechar="\\")
    titles = [row[1] for row in describe_table_rows(path, ffmcli.load("m").trained.schema)]
    assert titles == [f"title={row['title']}" for row in rows]


def test_spark_vector_is_encoded_as_entries(run):
    run("train", path := EXPORTS_DIRECTORY / "spark_vector.parquet", "m", "--label=label")
    first_row = describe_table_rows(path, ffmcli.load("m").trained.schema)[0]
    assert first_row == ["features=0", "features=133", "features=390"]


def test_float_list_is_encoded_as_valued_entries(run):
    run("train", path := EXPORTS_DIRECTORY / "float_list.parquet", "m", "--label=label")
    rows = encode_table_rows(path, ffmcli.load("m").trained.schema)
    values = np.array([[entry[2] for entry in entries[1:]] for _, entries in rows])
    stored = np.array(pyarrow.parquet.read_table(path)["emb"].to_pylist())
    assert all(
        np.corrcoef(encoded_column, stored_column)[0, 1] > 0.98
        for encoded_column, stored_column in zip(values.T, stored.T, strict=True)
    )
    loss_with_vector = predict_logloss(run, path)
    run("train", path, "m", "--label=label", "--ignore=emb")
    assert loss_with_vector < predict_logloss(run, path) - 0.05


def test_single_file_zip_archive_is_read(run):
    run("train", EXPORTS_DIRECTORY / "train.csv.zip", "m", "--label=label")
    assert len(run("predict", EXPORTS_DIRECTORY / "train.csv.zip", "m").out.split()) == 60


def test_two_character_delimiter_is_detected(run):
    run(
        "train",
        EXPORTS_DIRECTORY / "ratings.dat",
        "m",
        "--no-header",
        "--label=2",
        "--task=regression",
    )
    assert ffmcli.load("m").trained.schema.columns == list("0123")


def test_positive_option_accepts_thresholds_and_multiple_values(run):
    path = EXPORTS_DIRECTORY / "half_stars.csv"
    error = run("train", path, "m", "--label=rating", "--positive=4,5", code=2).err
    assert "--positive 4 --positive 5" in error and "'>=4'" in error
    ratings = np.loadtxt(path, delimiter=",", skiprows=1)[:, 2]
    for positives, expected in [
        (["4", "5"], np.isin(ratings, [4, 5])),
        ([">=4"], ratings >= 4),
        (["< 3.5", "5.0"], (ratings < 3.5) | (ratings == 5)),
    ]:
        run(
            "train",
            path,
            "m",
            "--label=rating",
            *(f"--positive={positive}" for positive in positives),
        )
        rows = encode_table_rows(path, ffmcli.load("m").trained.schema)
        assert [label for label, _ in rows] == expected.tolist()


def test_positive_class_may_contain_comparison_operator_or_comma():
    for labels in [">30", "<30", "NO", "NO"], ["a,b", "a", "b", "a"]:
        data = pa.table({"a": list("xyxy"), "click": labels})
        assert [
            label
            for label, _ in encode_table_rows(data, fit_table_schema(data, positive=labels[0]))
        ] == [
            1,
            0,
            0,
            0,
        ]
    with pytest.raises(DataError, match=r"row 3: .* needs a number"):
        fit_table_schema(pa.table({"a": list("xyx"), "click": ["1", "5", "good"]}), positive=">=4")


def test_aggregated_impressions_match_expanded_rows(run):
    path = EXPORTS_DIRECTORY / "counts.tsv"
    assert (
        "--impressions" in run("train", path, "m", "--label=clicks", "--weight=views", code=1).err
    )
    run("train", path, "m", "--label=clicks", "--impressions=views", "--model=lr", "-t200")
    model = ffmcli.load("m")
    assert model.field_names == ["ad", "pos"]
    rows = list(csv.DictReader(path.read_text().splitlines(), delimiter="\t"))
    expanded = pa.Table.from_pylist(
        [
            {"ad": row["ad"], "pos": row["pos"], "y": view < int(row["clicks"])}
            for row in rows
            for view in range(int(row["views"]))
        ]
    )
    expected = ffmcli.train(expanded, label="y", model="lr", epochs=200).predict(expanded)
    assert model.predict(expanded.drop_columns("y")) == pytest.approx(expected, abs=0.02)


def test_impressions_multiply_weights_and_bound_the_clicks():
    data = pa.table({"a": list("xyx"), "click": [1, 0, 3], "n": [4, 0, 3], "w": [0.5, 1, 2]})
    schema = fit_table_schema(data, impressions="n", weight="w")
    (chunk,) = encode_table_chunks(data, schema)
    assert (chunk.labels.tolist(), chunk.weights.tolist()) == ([0.25, 0, 1], [2, 0, 6])
    with pytest.raises(DataError, match=r"row 1: .* 4, which is more than the 1 in 'click'"):
        fit_table_schema(data, label="n", impressions="click")
    with pytest.raises(UsageError, match="contradicts"):
        fit_table_schema(data, impressions="n", positive=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "label", "column"),
    [("leak.csv", "clk", "nonclk"), ("conv_train.csv", "label", "conversionTime")],
)
def test_label_leak_warning_names_column(run, name, label, column):
    for command in "train", "convert":
        stderr = run(command, EXPORTS_DIRECTORY / name, command, "--label", label, "--quiet").err
        assert f"from '{column}' alone" in stderr and f"--ignore {column}" in stderr
    result = run(
        "train", EXPORTS_DIRECTORY / name, "m", "--label", label, "--ignore", column, "--quiet"
    )
    assert result.err == ""


def test_skip_bad_rows_skips_ragged_row(run):
    path = EXPORTS_DIRECTORY / "ragged.csv"
    assert "line 32" in run("train", path, "m", "--label=label", code=1).err
    run("train", path, "m", "--label=label", "--skip-bad-rows")
    assert ffmcli.load("m").trained.record.row_count == 59
    result = run("convert", path, "--label=label", "--skip-bad-rows", "--quiet")
    assert len(result.out.splitlines()) == 59
    assert re.search("1 malformed row was skipped, of 60.*line 32", result.err)
