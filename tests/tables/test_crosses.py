"""Feature crosses requested with `--cross`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from logs import make_click_log

import ffmcli
from ffmcli.errors import DataError, UsageError
from ffmcli.tables.encode.schema_json import deserialize_schema, load_schema

pytestmark = pytest.mark.filterwarnings("ignore:.*look broken")
TABLE = "y,from,to,tags\n1,JFK,LAX,a|b\n0,JFK,LAX,b\n1,EWR,LAX,a\n0,EWR,LAX,b|a\n0,JFK,SFO,a\n"


def convert_and_get_cross_values(run, text, *options):
    Path("t.csv").write_text(text)
    lines = run("convert", "t.csv", "--schema", "s.json", *options).out.splitlines()
    ids = [int(line.split()[-1].split(":")[1]) for line in lines]
    return [name.removeprefix("from+to=") for name in load_schema("s.json").describe_ids(ids)]


def test_cross_values_seen_twice_get_ids(run):
    names = convert_and_get_cross_values(run, TABLE, "--label", "y", "--cross", "To, FROM")
    assert names == ["JFK+LAX", "JFK+LAX", "EWR+LAX", "EWR+LAX", "(other)"]
    assert json.loads(Path("s.json").read_text())["version"] == 3
    later_csv = "y,from,to,tags\n1,jfk,lax,a\n1,LGA,LAX,a\n"
    assert convert_and_get_cross_values(run, later_csv) == ["JFK+LAX", "(other)"]


def test_extending_schema_accumulates_cross_counts_and_keeps_ids(run):
    convert_and_get_cross_values(run, TABLE, "--label", "y", "--cross", "from,to")
    original_lines = run("convert", "t.csv", "--schema", "s.json").out.splitlines()
    extra_csv = "y,from,to,tags\n1,JFK,SFO,a\n1,LGA,LAX,a\n0,LGA,LAX,a\n"
    assert convert_and_get_cross_values(run, extra_csv, "--extend") == [
        "JFK+SFO",
        "LGA+LAX",
        "LGA+LAX",
    ]
    Path("t.csv").write_text(TABLE)
    assert run("convert", "t.csv", "--schema", "s.json").out.splitlines()[:4] == original_lines[:4]


def test_hashed_schema_stores_no_cross_values(run):
    assert (
        len(
            set(
                convert_and_get_cross_values(
                    run, TABLE, "--label", "y", "--cross", "from,to", "--hash", 30
                )
            )
        )
        == 3
    )
    assert "JFK" not in Path("s.json").read_text()


@pytest.mark.parametrize(
    ("cross", "message"),
    [
        ("from", "two or more"),
        ("from,From", "two or more"),
        ("from,nope", "'nope' is none of the fields"),
        ("from,y", "'y' is none of the fields"),
        ("from,tags", "multi-valued"),
    ],
)
def test_invalid_cross_is_rejected(run, cross, message):
    Path("t.csv").write_text(TABLE)
    options = "--label", "y", "--multi", "tags", "--cross", cross
    assert message in run("train", "t.csv", *options, code=2).err


def make_parity_table(row_count, seed=0):
    cells = np.random.default_rng(seed).integers(2, size=(row_count, 3))
    table = pd.DataFrame(cells, columns=["a", "b", "c"]).astype(str).radd("v")
    return table.assign(y=cells.sum(axis=1) % 2)


@pytest.mark.filterwarnings("ignore:The label can be told")
@pytest.mark.parametrize(
    ("model", "cross", "trees"),
    [("ffm", "a,b", 0), ("lr", [["a", "b", "c"]], 0), ("ffm", "a,b", 2)],
)
def test_crosses_capture_three_way_interactions(tmp_path, model, cross, trees):
    options = {"model": model, "cross": cross, "trees": trees, "epochs": 10}
    ffmcli.train(make_parity_table(2000), label="y", **options).save(tmp_path / "m", "text")
    test_table = make_parity_table(200, 1)
    assert np.abs(ffmcli.load(tmp_path / "m").predict(test_table) - test_table["y"]).max() < 0.2


def test_inspect_reports_cross_feature_names(run):
    ffmcli.train(make_parity_table(2000), label="y", cross="a,b", epochs=10).save("m")
    pair = json.loads(run("inspect", "m", "--json").out)["top_crosses"][0]
    assert "a+b=v" in json.dumps(pair)


def test_date_component_can_be_crossed():
    model = ffmcli.train(
        make_click_log(3), label="click", cross=["time.hour,site", "time,site"], epochs=1
    )
    assert model.field_names[-2:] == ["time.hour+site", "time.day+site"]


@pytest.mark.slow
def test_updates_keep_crosses_and_drop_expired_values():
    model = ffmcli.train(make_click_log(3, turnover=10), label="click", cross="site,item", epochs=1)
    with pytest.raises(UsageError, match="contradicts the schema"):
        ffmcli.train(make_click_log(1, first_day=3), init_model=model, cross="time,item")
    initial_names = {name for name in model.feature_names if name.startswith("site+item=s")}
    for day in range(3, 85):
        model = ffmcli.train(make_click_log(1, first_day=day, turnover=10), init_model=model)
    final_names = {name for name in model.feature_names if name.startswith("site+item=s")}
    assert (
        initial_names and final_names and len(initial_names & final_names) < len(initial_names) / 4
    )
    assert model.trained.schema.crosses[0].size - 1 == len(final_names)


@pytest.mark.parametrize(
    "corruption", [{"parts": [0, 9]}, {"parts": [-1, 0]}, {"values": ["1 2", "3"]}]
)
def test_corrupt_cross_is_rejected(corruption):
    content = ffmcli.train(make_parity_table(50), label="y", cross="a,b").trained.schema_json
    with pytest.raises(DataError, match="damaged"):
        deserialize_schema(content | {"crosses": [content["crosses"][0] | corruption]})


@pytest.mark.parametrize("options", [{"epochs": 3}, {}, {"days": False}])
def test_cross_with_the_day_keeps_later_days_calibrated(options):
    table = make_click_log(80, shift=lambda day: np.sin(day * 78.233) * 1.5)
    model = ffmcli.train(table, label="click", cross="time,site", half_life=0, **options)
    predictions = model.predict(make_click_log(10, first_day=80))
    assert predictions.mean() == pytest.approx(table["click"].mean(), rel=0.08)
