"""Table layouts of public data sets and data warehouses, tested on synthetic files."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from conftest import DATASETS_DIRECTORY

import ffmcli
from ffmcli.errors import DataError


def count_values(model):
    return {field.name: len(field.vocabulary) for field in model.trained.schema.fields}


def train_ranking_model(data, item, **options):
    return ffmcli.train(data, item=item, epochs=1, factors=4, **options)


def test_literal_quotes_are_an_error_until_quote_is_given(run):
    path = DATASETS_DIRECTORY / "literal_quotes.tsv"
    error = run("train", path, "m", "--label", "liked", code=1).err
    assert "line 7" in error and "--quote none" in error
    run("train", path, "m", "--label", "liked", "--quote", "none")
    assert len(run("predict", path, "m").out.splitlines()) == 200


def test_explicit_quote_option_allows_multiline_cells(run, tmp_path):
    (tmp_path / "a.tsv").write_text('a\tb\ty\nx\t"p\tq\nr\ts"\t1\nz\tt\t0\n')
    assert "--quote '\"'" in run("train", "a.tsv", "m", "--label", "y", code=1).err
    run("train", "a.tsv", "m", "--label", "y", "--quote", '"')
    assert len(run("predict", "a.tsv", "m", "--quote", '"').out.splitlines()) == 2


def test_another_quote_character_is_read(tmp_path):
    (tmp_path / "a.csv").write_text("a,y\n'p,\nq',1\n\"r,0\n'it''s',1\n")
    model = ffmcli.train(tmp_path / "a.csv", label="y", quote="'")
    assert set(model.feature_names) == {"a=p, q", 'a="r', "a=it's"}


@pytest.mark.parametrize("name", ["type_row.tsv", "repeated_header.csv"])
def test_row_of_types_and_repeated_header_are_not_data(run, name):
    run("train", DATASETS_DIRECTORY / name, "m", "--item", "item_id", "-t", 1)
    assert count_values(ffmcli.load("m")) == {"user_id": 80, "item_id": 60}
    assert (
        len(run("recommend", DATASETS_DIRECTORY / name, "m", "--top", 100).out.splitlines()) == 4801
    )


@pytest.mark.parametrize("types", ["int64,Nullable(String),bool", "BIGINT,VARCHAR(20),boolean"])
def test_concatenated_files_with_types_give_the_rows_of_both(tmp_path, types):
    header, rows = "id,site,click\r\n", "1,a,1\r\n2,b,0\r\n" * 5
    (tmp_path / "a").write_text(f"{header}{types}\r\n{rows}\ufeff{header}{rows}", "utf-8")
    assert ffmcli.train(tmp_path / "a", label="click").trained.record.row_count == 20


@pytest.mark.parametrize("layout", ["{} {} {}", "{:>6} {:>8}  {} "])
def test_space_delimited_table_is_detected(run, tmp_path, layout):
    rows = (
        line.split()
        for line in (DATASETS_DIRECTORY / "space_delimited.txt").read_text().splitlines()
    )
    text = "".join(layout.format(*row) + "\n" for row in rows)
    (tmp_path / "bare").write_text(text)
    (tmp_path / "named").write_text("user item stars\n" + text)
    run("train", "bare", "m", "--no-header", "--item", 1, "--ignore", 2, "-t", 1)
    assert count_values(ffmcli.load("m")) == {"0": 80, "1": 60}
    assert len(run("predict", "bare", "m").out.splitlines()) == 560
    run("train", "named", "m", "--item", "item", "--ignore", "stars", "-t", 1)
    assert count_values(ffmcli.load("m")) == {"user": 80, "item": 60}


def test_headerless_tables_may_have_only_the_needed_columns(run, tmp_path):
    log, users, items = (
        DATASETS_DIRECTORY / f"headerless{suffix}.dat" for suffix in ("", "_users", "_items")
    )
    run("train", log, "m", "--no-header", "--item", 1, "-t", 1)

    def get_recommendations(*options):
        return list(
            csv.reader(io.StringIO(run("recommend", users, "m", "--no-header", *options).out))
        )[1:]

    assert len(get_recommendations()) == 20
    recommendations = get_recommendations("--items", items, "--item", 0)
    assert len(recommendations) == 20 and {int(row[1]) for row in recommendations} <= set(
        range(500, 560, 2)
    )
    pd.read_csv(items, sep="\t", header=None)[[1, 0]].to_csv("items", header=False, index=False)
    assert get_recommendations("--items", "items", "--item", 1) == recommendations
    pd.read_csv(log, sep="\t", header=None)[[0, 1]].to_csv("seen", header=False, index=False)
    assert (
        get_recommendations("--seen", "seen")
        == get_recommendations("--seen", log)
        != get_recommendations()
    )


def test_python_literals_are_read():
    model = train_ranking_model(DATASETS_DIRECTORY / "python_literals.json", "product_id")
    assert model.trained.record.row_count == 300
    assert model.trained.schema.columns == ["username", "product_id", "early"]


def test_python_literals_run_no_code(tmp_path):
    (tmp_path / "a").write_text(f"{{'a': open({str(tmp_path / 'b')!r}, 'w'), 'y': 1}}\n")
    with pytest.raises(DataError, match=r"line 1.* is not a JSON object"):
        ffmcli.train(tmp_path / "a", label="y")
    assert not (tmp_path / "b").exists()


def load_in_format(path, file_format, directory):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    pyarrow.parquet.write_table(pa.Table.from_pylist(records), directory / "a.parquet")
    sources = {"json": path, "dicts": records, "pandas": pd.DataFrame(records)}
    return sources.get(file_format, directory / "a.parquet")


@pytest.mark.parametrize("file_format", ["json", "parquet", "dicts", "pandas"])
def test_key_value_records_become_columns(tmp_path, file_format):
    data = load_in_format(DATASETS_DIRECTORY / "key_value_events.jsonl", file_format, tmp_path)
    model = ffmcli.train(data, label="bought")
    assert model.field_names == ["event_params.source", "event_params.last_source"]
    assert ffmcli.evaluate(data, model, metrics="acc")["models"][0]["acc"] == 1


def test_key_that_only_later_shards_have_is_a_column(tmp_path):
    for index, keys in enumerate([["a"], ["a", "b"], ["b"]]):
        rows = [
            {"y": row_index % 2, "p": [{"key": key, "value": row_index % 3} for key in keys]}
            for row_index in range(9)
        ]
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / f"{index}.parquet")
    model = ffmcli.train(tmp_path, label="y")
    assert model.field_names == ["p.a", "p.b"] and len(model.predict(tmp_path)) == 27


def test_column_that_the_first_shard_lacks_is_learned(tmp_path):
    (tmp_path / "1.csv").write_text("a,y\n" + "x,0\nx,1\n" * 20)
    (tmp_path / "2.csv").write_text("b,a,y\n" + "p,x,0\nq,x,1\n" * 200)
    scores = ffmcli.train(tmp_path, label="y").predict(tmp_path)
    assert scores[-2] < 0.2 < scores[0] < 0.8 < scores[-1]


@pytest.mark.parametrize("file_format", ["json", "parquet", "dicts", "pandas"])
def test_event_list_expands_to_one_row_per_event(tmp_path, file_format):
    data = load_in_format(DATASETS_DIRECTORY / "nested_events.jsonl", file_format, tmp_path)
    model = train_ranking_model(data, "events.aid", ignore="events.type")
    assert model.trained.record.row_count == ffmcli.evaluate(data, model)["rows"] == 210
    assert count_values(model) == {"session": 30, "events.aid": 59}
    assert model.trained.schema.time.column == "events.ts"
    seen = {
        event["aid"]
        for event in load_in_format(DATASETS_DIRECTORY / "nested_events.jsonl", "dicts", tmp_path)[
            0
        ]["events"]
    }
    assert len(model.recommend(0, 99, seen=data)["events.aid"]) == 59 - len(seen)


def test_bracketed_baskets_are_expanded_without_an_option(tmp_path):
    baskets = pd.DataFrame({"user": range(40), "items": [[1, 2, 3], [2, 4], [5], []] * 10})
    baskets.to_csv(tmp_path / "a.csv", index=False)
    for data in baskets, tmp_path / "a.csv":
        model = train_ranking_model(data, "items")
        assert model.trained.record.row_count == 60
        for seen in baskets, tmp_path / "a.csv":
            assert sorted(model.recommend(0, seen=seen)["items"]) == [4, 5]


def test_delimited_item_lists_are_an_error_until_declared(run):
    command = (
        "train",
        DATASETS_DIRECTORY / "impression_lists.tsv",
        "m",
        "--no-header",
        "--item",
        3,
        "-t",
        1,
    )
    error = run(*command, code=1).err
    assert "column '3' holds lists" in error and "--multi 3" in error and "--categorical 3" in error
    run(*command, "--multi", 3, "--user", 1)
    assert ffmcli.load("m").trained.record.row_count == 800
    run(*command, "--categorical", 3)
    assert ffmcli.load("m").trained.record.row_count == 200


@pytest.mark.parametrize("name", ["year_last_time", "nanosecond_time", "basic_iso_time"])
def test_time_formats_of_data_sets_give_the_hour(name):
    model = ffmcli.train(DATASETS_DIRECTORY / f"{name}.csv", label="click")
    assert model.field_names[:3] == ["time.day", "time.weekday", "time.hour"]
    assert ffmcli.evaluate(DATASETS_DIRECTORY / f"{name}.csv", model)["models"][0]["logloss"] < 0.2


@pytest.mark.parametrize(
    "pattern",
    [
        "%a %b %d %H:%M:%S +0000 %Y",
        "%a %b %d %H:%M:%S UTC %Y",
        "%a %b %e %H:%M:%S %Y",
        "%Y%m%dT%H%M%SZ",
        "%Y%m%dT%H%M%S.%f+01:00",
        "%Y%m%dT%H%M",
        "%Y%m%d_%H%M%S",
        "[%d/%b/%Y:%H:%M:%S -0700]",
        "%d/%b/%Y:%H:%M:%S",
        "%Y-%m-%d %H.%M.%S",
        "%I:%M %p, %b %d, %Y",
        "%H:%M %d.%m.%Y",
        "%a %b %d %Y %H:%M:%S GMT+0100 (CET)",
        "%m/%d/%y %I:%M %p",
    ],
)
@pytest.mark.slow
def test_time_layouts_give_the_same_predictions(pattern):
    log = pd.read_csv(DATASETS_DIRECTORY / "nanosecond_time.csv")
    log["time"] = pd.to_datetime(log["time"])
    expected = ffmcli.train(log, label="click", epochs=1).predict(log)
    log["time"] = log["time"].dt.strftime(pattern)
    model = ffmcli.train(log, label="click", epochs=1)
    assert model.predict(log) == pytest.approx(expected, abs=1e-6)
    assert model.predict(log.to_dict("records")) == pytest.approx(expected, abs=1e-6)


def test_generated_ids_are_not_nanoseconds():
    ids = np.sort(np.random.default_rng(0).integers(17 * 10**17, 172 * 10**16, 300))
    log = {"author": np.repeat(ids, 2), "click": [0, 1] * 300}
    assert ffmcli.train(log, label="click", epochs=1).field_names == ["author"]
