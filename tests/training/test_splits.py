"""The choice of hold-outs and folds."""

import numpy as np
import pandas as pd
import pytest
from logs import (
    START_TIME,
    compute_base_rate_logloss,
    compute_model_logloss,
    make_click_log,
    make_noisy_table,
)

import ffmcli
from ffmcli.errors import DataError, UsageError


@pytest.fixture
def train(caplog):
    """Return a function that trains on a table and returns the model and the logged notes."""
    caplog.set_level("INFO", "ffmcli")

    def train_with_notes(table, **options):
        caplog.clear()
        return ffmcli.train(table, label="click", **options), caplog.text

    return train_with_notes


@pytest.mark.slow
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_hold_out_is_latest_days_if_table_has_time(train, is_shuffled):
    table = make_click_log(30).sample(frac=1, random_state=0) if is_shuffled else make_click_log(30)
    assert "latest 10% of the rows, whose 'time' is 2024-01-28 or later" in train(table)[1]
    assert "a random 10%" in train(table, hold_out="random")[1]


def test_ignored_time_column_still_determines_hold_out(train):
    model, notes = train(make_click_log(30).sample(frac=1, random_state=0), ignore="time")
    assert "latest 10%" in notes
    assert model.field_names == ["site", "item"]


def test_single_day_log_is_split_within_day(train):
    assert "is 2024-01-01 21:" in train(make_click_log(1, rows_per_day=3000))[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["birthday", "upload_date", "d"])
def test_item_date_is_not_used_as_row_time(train, name):
    table = make_click_log(20).drop(columns="time")
    table[name] = START_TIME + pd.to_timedelta(table["item"].str[1:].astype(int) * 3, "D")
    assert "the last 10%" in train(table)[1]
    table["when"] = make_click_log(20)["time"]
    assert "whose 'when' is" in train(table.sample(frac=1, random_state=0))[1]


@pytest.mark.slow
def test_time_column_can_be_named_and_numeric(train):
    table = make_click_log(20).assign(time=np.repeat(np.arange(20), 300))
    assert "whose 'time' is 18 or later" in train(table, time_column="TIME")[1]
    with pytest.raises(DataError, match="needs dates or numbers"):
        train(table, time_column="site")


def test_sorted_file_gets_random_hold_out(train):
    table = make_noisy_table(12_000)
    for column, reason in ("click", "by their labels"), ("c1", "by a field"):
        model, notes = train(table.sort_values(column, kind="stable"))
        assert f"a random 10% of the rows, as they are sorted {reason}" in notes
        assert (
            compute_model_logloss(model, make_noisy_table(3000, seed=1))
            < compute_base_rate_logloss(make_noisy_table(3000, seed=1)) - 0.02
        )


@pytest.mark.slow
@pytest.mark.parametrize("copy_count", [2, 10])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_duplicates_do_not_cause_overfitting(train, copy_count, is_shuffled):
    table = pd.concat([make_noisy_table(6000)] * copy_count)
    model, notes = train(table.sample(frac=1, random_state=0) if is_shuffled else table)
    assert "as they repeat those" in notes
    assert (
        compute_model_logloss(model, make_noisy_table(3000, seed=1))
        < compute_base_rate_logloss(make_noisy_table(3000, seed=1)) - 0.02
    )


def test_rows_with_few_distinct_values_are_not_duplicates(train):
    assert "repeat" not in train(make_noisy_table(5000, column_count=2, cardinality=4))[1]


def test_sessions_with_shared_label_do_not_cause_overfitting(train):
    table = make_noisy_table(6000).iloc[np.repeat(np.arange(6000), 4)].reset_index(drop=True)
    table["c5"], table["session"] = make_noisy_table(24_000, seed=2)["c5"], table.index // 4
    model, _ = train(table.astype({"session": str}))
    assert (
        compute_model_logloss(model, make_noisy_table(3000, seed=1).assign(session="new"))
        < compute_base_rate_logloss(make_noisy_table(3000, seed=1)) - 0.02
    )


@pytest.mark.parametrize("has_time", [False, True])
@pytest.mark.slow
def test_bins_and_trees_do_not_depend_on_held_out_labels(train, has_time):
    table = make_click_log(30).assign(price=np.random.default_rng(0).integers(200, size=9000) / 4)
    table = table if has_time else table.drop(columns="time")
    relabeled = table.assign(
        click=np.where(table.index >= 8100, table["price"] * 4 % 2, table["click"])
    )
    schemas = [
        train(rows, trees=3, model="lr")[0].trained.schema_json for rows in (table, relabeled)
    ]
    assert schemas[0]["forest"] == schemas[1]["forest"]
    assert schemas[0]["fields"] == schemas[1]["fields"]


def test_folds_follow_time_and_exclude_duplicates(caplog):
    caplog.set_level("INFO", "ffmcli")
    ffmcli.cross_validate(make_click_log(30), label="click", folds=3, epochs=1)
    assert "Fold 2 of 3: the rows from 2024-01-21 on" in caplog.text
    doubled = pd.concat([make_noisy_table(4000)] * 2).sample(frac=1, random_state=0)
    folds = ffmcli.cross_validate(doubled, label="click", folds=3, epochs=10)
    assert min(fold["logloss"] for fold in folds) > compute_base_rate_logloss(doubled) - 0.06


@pytest.mark.slow
def test_tuning_with_hold_out_prints_reproducible_command(run, tmp_path):
    make_click_log(30, flip_day=20).to_csv("log.csv", index=False)
    tuned = run("tune", "log.csv", "m", "--label", "click", "--trials", 3)
    assert "latest 10%" in tuned.err
    assert "--half-life" in tuned.out
    predicted = ffmcli.load("m").predict("log.csv")
    run(*tuned.out.split()[1:])
    assert np.array_equal(ffmcli.load("m").predict("log.csv"), predicted)


@pytest.mark.parametrize("options", [{"hold_out": "first"}, {"retrain": True}, {"half_life": 3}])
def test_invalid_split_options_are_rejected(options):
    with pytest.raises(UsageError):
        ffmcli.train(make_noisy_table(100), label="click", **options)


def test_folds_ignore_time_with_too_few_values():
    table = make_click_log(3, rows_per_day=500).assign(time=lambda rows: rows["time"].dt.floor("D"))
    assert len(ffmcli.cross_validate(table[:500], label="click", epochs=1)) == 5
    with pytest.warns(ffmcli.FfmWarning, match="too few times for 5 folds"):
        assert len(ffmcli.cross_validate(table, label="click", epochs=1)) == 5
