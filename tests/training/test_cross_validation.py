"""No fold is scored on rows that chose its hyperparameters."""

import numpy as np
import pytest
import shop
from logs import make_click_log, make_noisy_table
from sklearn.model_selection import KFold, TimeSeriesSplit

import ffmcli
from ffmcli.training.progress import Observer


class FoldRecorder(Observer):
    """Records the settings and the epochs of each fold's run."""

    def __init__(self):
        self.choices = []

    def begin(self, model, settings, validates):
        self._choice = None if settings.early_stop else (settings, len(model.features.fields))

    def end(self, best_point):
        if self._choice:
            self.choices.append((*self._choice, best_point.epoch))


def record_choices(rows, **options):
    recorder = FoldRecorder()
    ffmcli.cross_validate(rows, label="click", observer=recorder, threads=1, **options)
    return recorder.choices


@pytest.mark.slow
@pytest.mark.parametrize("has_time", [False, True])
@pytest.mark.parametrize(
    "folds", [3, KFold(6), TimeSeriesSplit(5)], ids=lambda folds: type(folds).__name__
)
def test_choices_for_a_fold_do_not_depend_on_its_labels(has_time, folds):
    rows = make_click_log(12).join(
        make_noisy_table(3600)[["c1", "c2"]]
    )  # no duplicates, whose detection reads labels
    rows = rows if has_time else rows.drop(columns="time")
    labels = rows["click"].to_numpy().copy()
    np.random.default_rng(0).shuffle(labels[3000:])
    tables = rows, rows.assign(click=labels)
    expected, actual = (record_choices(table, folds=folds, patience=1) for table in tables)
    assert actual[-1] == expected[-1]


@pytest.mark.slow
def test_saved_model_equals_that_of_training_without_folds(run):
    rows, random = make_noisy_table(4000, column_count=4, cardinality=6), np.random.default_rng(0)
    first, second, third = (rows[name].str[1:].astype(int) for name in ("c1", "c2", "c3"))
    rates = random.choice([0.1, 0.9], (6, 6, 6))[first, second, third]
    rows.assign(click=random.binomial(1, rates)).to_csv("rows.csv", index=False)
    assert "Adding the cross" in run("train", "rows.csv", "unfolded", "--label", "click").err
    report = run("train", "rows.csv", "folded", "--label", "click", "--cv", 4).err
    assert ["Fold 1 of 4 overlaps" in report, "Fold 4 of 4 overlaps" in report] == [False, True]
    expected, actual = (ffmcli.load(name).predict("rows.csv") for name in ("unfolded", "folded"))
    assert np.array_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("folds", [3, KFold(3)], ids=["count", "splitter"])
def test_ranking_folds_choose_their_own_epochs(folds, caplog):
    caplog.set_level("INFO", "ffmcli")
    options = {"item": ["item", "kind", "tags"], "factors": 4, "patience": 2, "user_half_life": 0}
    metrics = ffmcli.cross_validate(shop.make_purchase_log(), folds=folds, **options)
    assert caplog.text.count("a hold-out from the fold's training rows") == 3
    assert min(fold["ndcg@10"] for fold in metrics) > 0.15


@pytest.mark.slow
def test_cluster_folds_match_local_folds(address, tmp_path):
    make_noisy_table(4000).to_csv(tmp_path / "rows.csv", index=False)
    options = {"label": "click", "folds": 2, "model": "lr", "patience": 0.5}
    local, distributed = (
        [
            fold["logloss"]
            for fold in ffmcli.cross_validate(tmp_path / "rows.csv", **options | cluster_options)
        ]
        for cluster_options in ({}, {"cluster": address})
    )
    assert distributed == pytest.approx(local, abs=0.02)
