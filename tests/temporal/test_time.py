"""Unseen days, and row weights that decay with age."""

import json

import numpy as np
import pandas as pd
import pytest
from logs import compute_model_logloss, make_click_log

import ffmcli
from ffmcli.config.settings import MODELS


def get_daily_shift(day):
    return 2 * np.sin(day * 2.3) - 1


@pytest.mark.parametrize("options", [{}, {"hash_bits": 30}, {"min_count": 5}, {"model": "lr"}])
def test_predictions_for_unseen_days_are_calibrated(options):
    past = make_click_log(60, shift=get_daily_shift)
    model = ffmcli.train(past, label="click", epochs=3, **options)
    predicted = model.predict(make_click_log(14, first_day=60)).mean()
    assert predicted == pytest.approx(past["click"].mean(), rel=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODELS)
def test_saved_model_scores_unseen_days_identically(tmp_path, model_type):
    model, future = (
        ffmcli.train(make_click_log(20), label="click", model=model_type),
        make_click_log(2, first_day=20),
    )
    model.save(tmp_path / "m")
    assert np.array_equal(ffmcli.load(tmp_path / "m").predict(future), model.predict(future))


@pytest.mark.parametrize("first_day", [0, 15, 20])
def test_validation_loss_matches_model_on_known_and_unseen_days(first_day):
    valid = make_click_log(10, first_day=first_day, seed=1, shift=get_daily_shift)
    model = ffmcli.train(
        make_click_log(20, shift=get_daily_shift), label="click", valid=valid, model="lr"
    )
    assert model.trained.record.best_point.valid["logloss"] == pytest.approx(
        compute_model_logloss(model, valid), 1e-5
    )


@pytest.mark.slow
def test_half_life_is_chosen_only_on_significant_gain():
    assert not ffmcli.train(make_click_log(60), label="click").trained.record.settings.half_life
    past, future = make_click_log(60, flip_day=40), make_click_log(5, first_day=60, flip_day=40)
    decayed, unweighted = (ffmcli.train(past, label="click", half_life=days) for days in (None, 0))
    assert decayed.trained.record.settings.half_life
    assert compute_model_logloss(decayed, future) < compute_model_logloss(unweighted, future) - 0.03


def test_date_component_can_be_ignored():
    model = ffmcli.train(
        make_click_log(5), label="click", ignore=["Time.day", "time.hour"], epochs=1
    )
    assert model.field_names == ["time.weekday", "site", "item"]


def test_large_log_has_quarter_hour_feature():
    model = ffmcli.train(
        make_click_log(10, rows_per_day=10_000), label="click", model="lr", epochs=1
    )
    assert "time.quarter_hour=13:45" in model.feature_names
    assert (
        "time.quarter_hour"
        not in ffmcli.train(make_click_log(10), label="click", epochs=1).field_names
    )


@pytest.mark.slow
@pytest.mark.parametrize("as_table", [True, False])
def test_retraining_learns_from_the_validation_rows(run, as_table):
    make_click_log(20).to_csv("a.csv", index=False)
    make_click_log(5, first_day=20, turnover=2).to_csv("b.csv", index=False)
    data, valid, options = "a.csv", "b.csv", ["--label", "click"]
    if not as_table:
        run("convert", data, "a.ffm", *options)
        run("convert", valid, "b.ffm", "--extend")
        data, valid, options = "a.ffm", "b.ffm", []
    run("train", data, "baseline", "-p", valid, *options)
    run("train", data, "retrained", "-p", valid, "--retrain", *options)
    baseline, retrained = (ffmcli.load(name).trained for name in ("baseline", "retrained"))
    assert (baseline.record.row_count, retrained.record.row_count) == (6000, 7500)
    assert retrained.record.epochs == baseline.record.best_point.epoch
    assert len(retrained.features) > len(baseline.features) + 40


def test_epochs_can_be_fractional():
    assert (
        ffmcli.train(make_click_log(10), label="click", epochs=1.25).trained.record.rows_seen
        == 3750
    )


@pytest.mark.slow
def test_evaluate_reports_calibration_slope_and_loss_by_period(run):
    make_click_log(20).to_csv("a.csv", index=False)
    future = make_click_log(30, first_day=21)
    future.to_csv("b.csv", index=False)
    run("train", "a.csv", "m", "--label", "click")
    assert "2024-02-05  2,100" in run("evaluate", "b.csv", "m").out
    report = json.loads(run("evaluate", "b.csv", "m", "--json").out)
    week = future[future["time"] < pd.Timestamp("2024-01-29")]
    assert report["periods"][0]["models"][0]["logloss"] == pytest.approx(
        compute_model_logloss(ffmcli.load("m"), week)
    )
    from sklearn.linear_model import LogisticRegression

    scores = ffmcli.load("m").predict(future, raw=True)[:, None]
    fit = LogisticRegression(C=1e9, tol=1e-8).fit(scores, future["click"])
    assert report["models"][0]["calibration_slope"] == pytest.approx(fit.coef_[0, 0], abs=1e-4)


@pytest.mark.slow
def test_sentinel_date_is_not_latest_time():
    past, future = (
        make_click_log(60, flip_day=40).astype({"time": str}),
        make_click_log(5, first_day=60, flip_day=40),
    )
    clean = ffmcli.train(past, label="click", half_life=10)
    past.loc[[5, 900], "time"] = "9999-12-31 00:00:00"
    model = ffmcli.train(past, label="click", half_life=10)
    assert compute_model_logloss(model, future) == pytest.approx(
        compute_model_logloss(clean, future), abs=0.01
    )


@pytest.mark.slow
def test_naming_detected_time_column_changes_nothing():
    table = make_click_log(20).rename(columns={"time": "date"})
    table["date"] = (table["date"] - pd.Timestamp("1899-12-30")).dt.days
    detected, named = (
        ffmcli.train(table, label="click", time_column=name) for name in (None, "date")
    )
    assert named.trained.schema.time == detected.trained.schema.time
    assert np.array_equal(named.predict(table), detected.predict(table))
