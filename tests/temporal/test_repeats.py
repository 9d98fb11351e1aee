"""An update skips a row only if the model was trained on the same content and label."""

import numpy as np
import pandas as pd
import pytest
from logs import START_TIME, make_click_log

import ffmcli
from ffmcli.config.messages import FfmWarning
from ffmcli.sklearn import FFMClassifier

pytestmark = pytest.mark.filterwarnings("ignore:.*look broken", "error:.*already seen")


def train_one_epoch(rows, **options):
    return ffmcli.train(rows, label="click", epochs=1, **options)


def count_rows_after_update(model, rows, **options):
    return ffmcli.train(rows, init_model=model, **options).trained.record.row_count


@pytest.mark.parametrize("resolution", ["s", "D"])
def test_unsorted_batches_are_all_trained_on(resolution):
    rows = make_click_log(365, rows_per_day=10).sample(frac=1, random_state=0)
    rows["time"] = rows["time"].dt.floor(resolution)
    labels, classifier = rows.pop("click"), FFMClassifier(n_jobs=1)
    for start in range(0, 3650, 365):
        classifier.partial_fit(rows[start : start + 365], labels[start : start + 365])
    assert classifier.model_.trained.record.row_count == 3650


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: {"click": 1 - rows["click"]},
        lambda rows: {"click": rows["click"].sample(frac=1, random_state=0).to_numpy()},
        lambda rows: {"site": "other " + rows["site"]},
        lambda rows: {"weight": 2},
    ],
    ids=["labels", "permuted labels", "cells", "weights"],
)
def test_changed_rows_of_known_hours_are_trained_on(change):
    rows = make_click_log(4).assign(time=lambda rows: rows["time"].dt.floor("D"), weight=1)
    model = train_one_epoch(rows[:900], weight="weight")
    assert count_rows_after_update(model, rows.assign(**change(rows))) == 2100


def test_separately_given_labels_are_compared():
    rows = make_click_log(4)
    labels = rows.pop("click").to_numpy()
    model = ffmcli.train(rows[:900], labels[:900], epochs=1)
    assert count_rows_after_update(model, rows, labels=1 - labels) == 2100
    with pytest.warns(FfmWarning, match="leaving out 900 of the 1,200 rows"):
        assert count_rows_after_update(model, rows, labels=labels) == 1200


def test_repeated_file_is_reported_after_other_updates(tmp_path):
    first, second = make_click_log(3), make_click_log(3, seed=1)
    ffmcli.train(second, init_model=train_one_epoch(first)).save(tmp_path / "model")
    first.sample(frac=1, random_state=0).to_csv(tmp_path / "first.csv", index=False)
    with pytest.warns(FfmWarning, match="already seen these 900 rows"):
        assert count_rows_after_update(tmp_path / "model", tmp_path / "first.csv") == 2700


def test_sliding_windows_train_on_each_row_once():
    rows = make_click_log(6)
    model = train_one_epoch(rows[:900])
    for start in 300, 600, 900:
        with pytest.warns(FfmWarning, match="leaving out 600 of the 900 rows"):
            model = ffmcli.train(rows[start : start + 900], init_model=model)
    assert model.trained.record.row_count == 1800


def test_overlap_longer_than_the_recorded_hours_is_skipped():
    rows = make_click_log(1, rows_per_day=12_100).assign(
        time=START_TIME + pd.to_timedelta(np.arange(12_100), "h")
    )
    model = train_one_epoch(rows[:12_000], model="lr")
    with pytest.warns(FfmWarning, match="leaving out 12,000 of the 12,100 rows"):
        record = ffmcli.train(rows, init_model=model).trained.record
    assert record.row_count == 12_100
    assert sum(len(batch.checksums) for batch in record.batches) == 10_001
