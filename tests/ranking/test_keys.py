"""`recommend` preserves the text and type of keys, and matches them with the `seen` table."""

import datetime
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pytest
from conftest import DATASETS_DIRECTORY

import ffmcli
from ffmcli.errors import DataError

INTEGER_KEYS = DATASETS_DIRECTORY / "integer_keys.csv"
UNNORMALIZED_KEYS = [
    "Alien³",
    "8½",
    "Acme™ Soap",
    "ｱｲｽ",
    "Wait…",
    "2.50",
    "101.10",
    "10,000",
    "TRUE",
    "1.0",
]


def train_ranking_model(data, item="item", **options):
    return ffmcli.train(data, item=item, epochs=1, factors=4, **options)


@pytest.mark.parametrize("source", ["frame", "csv", "update"])
def test_item_keys_are_returned_verbatim(tmp_path, source):
    catalog = [*UNNORMALIZED_KEYS, "i1", "i2"]
    log = pd.DataFrame({"user": np.arange(240) % 17, "item": catalog * 20})
    log.to_csv(tmp_path / "log.csv", index=False)
    model = train_ranking_model(tmp_path / "log.csv" if source == "csv" else log)
    if source == "update":
        model = ffmcli.train(log, init_model=train_ranking_model(log[log["item"].str[0] == "i"]))
    model.save(tmp_path / "m")
    assert set(ffmcli.load(tmp_path / "m").recommend({"user": 1}, 99)["item"]) == set(catalog)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, dict])
@pytest.mark.parametrize(
    "make_key",
    [
        int,
        str,
        lambda number: number + 0.5,
        lambda number: 2**63 + number,
        lambda number: f" padded{number} ",
        lambda number: uuid.UUID(int=number),
        lambda number: datetime.date(2024, 1, 1 + number),
    ],
)
def test_keys_keep_their_type(tmp_path, convert, make_key):
    columns = {
        "user": [make_key(index % 7) for index in range(70)],
        "item": [*map(make_key, range(10))] * 7,
    }
    train_ranking_model(convert(columns), user="user").save(tmp_path / "m")
    model = ffmcli.load(tmp_path / "m")
    for options in {}, {"items": convert({"item": columns["item"]})}:
        recommendations = model.recommend(convert(columns), **options)
        for name in columns:
            assert set(recommendations[name].tolist()) == set(columns[name])
            assert type(recommendations[name].tolist()[0]) is type(columns[name][0])
    similar = model.similar(columns["item"][0], 9)
    assert {*similar["item"].tolist(), *similar["similar"].tolist()} == set(columns["item"])


def test_integer_keys_of_a_csv_file_join_with_its_frame():
    log = pd.read_csv(INTEGER_KEYS)
    recommendations = pd.DataFrame(train_ranking_model(INTEGER_KEYS, "item_id").recommend(log))
    assert recommendations["item_id"].isin(log["item_id"]).all()
    assert (
        len(recommendations.merge(log.drop_duplicates("item_id"), on="item_id"))
        == len(recommendations)
        == 800
    )


def test_update_with_float_keys_keeps_integer_key_type(tmp_path):
    pd.read_csv(INTEGER_KEYS, dtype=float).to_csv(tmp_path / "later.csv", index=False)
    with pytest.warns(ffmcli.FfmWarning):
        model = ffmcli.train(
            tmp_path / "later.csv", init_model=train_ranking_model(INTEGER_KEYS, "item_id")
        )
    assert model.recommend({"user_id": 1000})["item_id"].dtype == np.int64


def test_seen_items_match_without_their_leading_zeros(run):
    padded, stripped = (
        DATASETS_DIRECTORY / "zero_padded.csv",
        DATASETS_DIRECTORY / "zero_stripped.csv",
    )
    run("train", padded, "m", "--item", "item_id", "-t", 3)
    result = run("recommend", padded, "m", "--seen", stripped, "--top", 3, "--quiet")
    assert "'item_id' differ from the known ones in leading zeros" in result.err
    assert result.out == run("recommend", padded, "m", "--seen", padded, "--top", 3).out


def test_users_match_without_their_leading_zeros():
    log = pd.read_csv(INTEGER_KEYS)
    padded = log.assign(user_id="00" + log["user_id"].astype(str))
    model = train_ranking_model(padded, "item_id")
    expected = model.recommend(padded, seen=padded)
    for contexts, seen in (log, padded), (padded, log):
        with pytest.warns(ffmcli.FfmWarning, match="'user_id' differ"):
            recommendations = model.recommend(contexts, seen=seen)
        assert recommendations["item_id"].tolist() == expected["item_id"].tolist()
        assert set(recommendations["user_id"]) == set(contexts["user_id"])


def test_seen_table_without_matching_users_warns():
    log = pd.read_csv(INTEGER_KEYS)
    with pytest.warns(ffmcli.FfmWarning, match="No 'user_id' of the contexts occurs in `seen`"):
        train_ranking_model(log, "item_id").recommend(log, seen=log.assign(user_id=-log["user_id"]))


@pytest.mark.parametrize("column", ["score", "rank", "similar"])
def test_key_column_name_takes_precedence_over_result_column(column):
    model = train_ranking_model({"user": [1, 2, 3, 4] * 6, column: [*"abc"] * 8}, column)
    for result in model.recommend({"user": 1}), model.similar("a"):
        assert len(result) == 4
        assert set(result[column]) <= set("abc")


def test_unknown_item_error_names_key_and_column():
    with pytest.raises(
        ffmcli.FfmError, match="'906' is not among the 60 items of column 'item_id'"
    ):
        train_ranking_model(INTEGER_KEYS, "item_id").similar("906")


def test_dict_of_columns_has_a_row_for_each_element():
    model = train_ranking_model(INTEGER_KEYS, "item_id")
    pairs = {"user_id": [1000, 1001], "item_id": [500, 501]}
    assert model.predict(pairs).tolist() == model.predict(pd.DataFrame(pairs)).tolist()
    assert model.recommend({"user_id": [1000, 1001]}, 1)["user_id"].tolist() == [1000, 1001]
    recommendations = model.recommend({"user_id": 1000}, items={"item_id": [500, 501, 502]})
    assert sorted(recommendations["item_id"]) == [500, 501, 502]
    with pytest.raises(DataError, match="column 'item_id' holds a list"):
        model.predict({"user_id": 1000, "item_id": [500, 501]})
    with pytest.raises(DataError, match="'user_id' has 1 values, 'item_id' has 2"):
        model.predict({"user_id": [1000], "item_id": [500, 501]})


def test_series_lists_and_lazy_frames_are_read():
    model, log = train_ranking_model(INTEGER_KEYS, "item_id"), pd.read_csv(INTEGER_KEYS)
    scores = model.predict(log)
    assert model.predict(log.iloc[0]) == pytest.approx(scores[:1])
    assert model.predict(pl.scan_csv(INTEGER_KEYS)).tolist() == scores.tolist()
    for users in log["user_id"], pl.from_pandas(log)["user_id"], log["user_id"].to_numpy():
        assert model.recommend(users, 1)["user_id"].tolist() == log["user_id"].unique().tolist()
    assert model.recommend([1000, 1001], 1)["user_id"].tolist() == [1000, 1001]
    with pytest.raises(DataError, match="not an object of type set"):
        model.predict({1000})


def test_parquet_output_has_typed_keys_and_the_same_lists(run):
    log = pd.read_csv(INTEGER_KEYS)
    log.to_parquet("log.parquet")
    train_ranking_model(log, "item_id").save("m")
    run("recommend", "log.parquet", "m", "lists.parquet")
    expected = pd.DataFrame(ffmcli.load("m").recommend(log))
    pd.testing.assert_frame_equal(pd.read_parquet("lists.parquet"), expected)
