"""Unattended incremental updates."""

import numpy as np
import pandas as pd
import pytest
from logs import compute_model_logloss, make_click_log
from synthetic import write_rows

import ffmcli
from ffmcli.config.messages import FfmWarning
from ffmcli.sklearn import FFMClassifier, FFMRegressor

pytestmark = pytest.mark.filterwarnings("ignore:.*look broken")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"ignore": "time"}])
def test_updates_follow_the_click_rate(options):
    model = ffmcli.train(make_click_log(60), label="click", **options)
    for day in range(60, 80):
        model = ffmcli.train(
            make_click_log(1, first_day=day, shift=lambda _: -1.2), init_model=model
        )
    future = make_click_log(10, first_day=80, shift=lambda _: -1.2)
    assert model.predict(future).mean() == pytest.approx(future["click"].mean(), rel=0.2)


def test_harmful_update_keeps_initial_model(tmp_path):
    model, valid = (
        ffmcli.train(make_click_log(30), label="click"),
        make_click_log(5, first_day=31, turnover=1),
    )
    with pytest.warns(FfmWarning, match="stays as it was"):
        updated = ffmcli.train(
            make_click_log(1, 5000, 30, flip_day=1, turnover=1), init_model=model, valid=valid
        )
    updated.save(tmp_path / "m")
    assert np.array_equal(ffmcli.load(tmp_path / "m").predict(valid), model.predict(valid))
    assert updated.trained.record.best_point.valid["logloss"] == pytest.approx(
        compute_model_logloss(model, valid)
    )


def test_already_seen_rows_are_skipped():
    rows = make_click_log(12)
    model = ffmcli.train(rows[:3000], label="click")
    with pytest.warns(FfmWarning, match="leaving out 900 of the 1,500 rows"):
        overlapping = ffmcli.train(rows[2100:], init_model=model)
    assert overlapping.trained.record.row_count == 3600
    assert overlapping.trained.features.counts.sum() == 3600 * len(model.field_names)


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [20, 100, 200])
@pytest.mark.parametrize("has_time", [True, False])
def test_small_update_makes_small_change(row_count, has_time):
    def generate_rows(days, first_day):
        rows = make_click_log(
            days, first_day=first_day, shift=lambda day: np.sin(day / 5), flip_day=38
        )
        return rows if has_time else rows.drop(columns="time")

    model = ffmcli.train(generate_rows(40, 0), label="click", half_life=0, threads=1)
    assert (model.trained.spec.label_scale < 0.9) == has_time
    updated = ffmcli.train(generate_rows(1, 40)[:row_count], init_model=model)
    future = generate_rows(3, 41)
    change = np.abs(updated.predict(future) - model.predict(future))
    assert change.mean() < 0.002 + row_count / 10_000


def test_small_update_keeps_calibration_of_downsampled_model():
    model = ffmcli.train(make_click_log(30), label="click", keep_negatives=0.5, epochs=3)
    updated = ffmcli.train(make_click_log(1, 20, first_day=30).assign(click=0), init_model=model)
    future = make_click_log(3, first_day=31)
    assert updated.predict(future).mean() == pytest.approx(model.predict(future).mean(), abs=0.03)


def test_small_partial_fit_makes_small_change():
    rows = make_click_log(21).drop(columns="time")
    labels = rows.pop("click")
    classifier = FFMClassifier(n_jobs=1).partial_fit(rows[:6000], labels[:6000])
    before = classifier.predict_proba(rows)
    classifier.partial_fit(rows[6000:6020], labels[6000:6020])
    assert np.abs(classifier.predict_proba(rows) - before).mean() < 0.004


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*already seen")
@pytest.mark.parametrize("days_ahead", [3, 25, 200, 3650])
@pytest.mark.parametrize("typo_count", [1, 150])
def test_mistyped_future_date_does_not_affect_updates(days_ahead, typo_count):
    def predict_after_updates(rows):
        model = ffmcli.train(rows, label="click", epochs=2)
        for day in range(20, 28):
            model = ffmcli.train(
                make_click_log(1, first_day=day, shift=lambda _: -2), init_model=model
            )
        return model.predict(make_click_log(2, first_day=28)).mean()

    clean, mistyped = make_click_log(20), make_click_log(20)
    mistyped.loc[6000 - typo_count :, "time"] += pd.Timedelta(days=days_ahead + 10)
    assert predict_after_updates(mistyped) == pytest.approx(predict_after_updates(clean), abs=0.04)


def test_update_accepts_rows_without_clicks():
    model = ffmcli.train(make_click_log(10), label="click")
    negatives = make_click_log(1, first_day=10).assign(click=0)
    assert (
        ffmcli.train(negatives, init_model=model).predict(negatives).mean()
        < model.predict(negatives).mean()
    )


@pytest.mark.parametrize("hash_bits", [None, 30])
def test_rare_table_value_counts_accumulate_across_updates(tmp_path, hash_bits):
    def generate_day(day):
        return pd.DataFrame({"click": [0, 1] * 5, "a": ["x", "y"] * 4 + ["slow", f"once{day}"]})

    model = ffmcli.train(generate_day(0), label="click", min_count=3, hash_bits=hash_bits)
    sizes = []
    for day in range(1, 4):
        model.save(tmp_path / "m")
        model = ffmcli.train(generate_day(day), init_model=tmp_path / "m")
        sizes.append(len(model.trained.schema.fields[0].vocabulary))
    assert sizes == [2, 3, 3]
    assert hash_bits is None or b"slow" not in (tmp_path / "m").read_bytes()


def test_rare_id_counts_accumulate_across_updates(tmp_path):
    def generate_day(day):
        rows = [[(0, feature_id, 1), (1, 9, 1)] for feature_id in [2, 3] * 4 + [4, 100 + day]]
        return write_rows(tmp_path / "a.ffm", rows)

    model, known = ffmcli.train(generate_day(0), min_count=3), []
    for day in range(1, 4):
        model.save(tmp_path / "m")
        model = ffmcli.train(generate_day(day), init_model=tmp_path / "m")
        known.append([feature_id for feature_id in (4, 100) if feature_id in model.ids])
    assert known == [[], [4], [4]]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["ffm", "poly2"])
def test_expired_ids_are_dropped(tmp_path, model_type):
    model, sizes = ffmcli.train(make_click_log(3, turnover=20), label="click", model=model_type), {}
    for day in range(3, 130):
        model = ffmcli.train(make_click_log(1, first_day=day, turnover=20), init_model=model)
        sizes[day] = len(model.ids), len(model.trained.schema.fields[-1].vocabulary)
    assert np.all(np.array(sizes[129]) < 1.05 * np.array(sizes[70]))
    model.save(tmp_path / "m")
    loaded, latest = ffmcli.load(tmp_path / "m"), make_click_log(1, 3000, 129, seed=1, turnover=20)
    assert "item=i0" not in loaded.feature_names
    assert "item=i2600" in loaded.feature_names
    assert np.array_equal(loaded.predict(latest), model.predict(latest))
    assert np.corrcoef(loaded.predict(latest), latest["click"])[0, 1] > 0.12


@pytest.mark.parametrize("estimator", [FFMClassifier, FFMRegressor])
def test_estimators_learn_with_partial_fit(estimator):
    model, future, errors = estimator(), make_click_log(5, first_day=20), []
    for day in range(20):
        rows = make_click_log(1, first_day=day)
        model.partial_fit(rows.drop(columns="click"), rows["click"])
        errors.append(np.mean((model.model_.predict(future) - future["click"]) ** 2))
    assert model.model_.trained.record.rows_seen == 6000
    assert errors[-1] < errors[0] - 0.01


def test_retraining_skips_already_seen_validation_rows():
    table = make_click_log(12)
    old, new, unseen = table[:2400], table[2400:3000], table[3000:]
    model = ffmcli.train(old, label="click", epochs=0.25)
    valid = pd.concat([old[-600:], unseen])
    updated = ffmcli.train(new, init_model=model, valid=valid, retrain=True)
    assert updated.trained.record.row_count == len(table)
