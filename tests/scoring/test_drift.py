import re
import warnings

import numpy as np
import pandas as pd
import pytest
from conftest import SAMPLE_DIRECTORY
from synthetic import make_one_hot_rows, write_rows

import ffmcli
from ffmcli.cli import libffm
from ffmcli.sklearn import FFMClassifier

TRAIN, TEST = (
    pd.read_csv(SAMPLE_DIRECTORY / "train.csv"),
    pd.read_csv(SAMPLE_DIRECTORY / "test.csv"),
)
for frame in TRAIN, TEST:
    frame["plane_id"] = 2**62 + 7919 * (frame.flight % 500)
CORRUPTED_COLUMNS = {
    "carrier: 100% missing, 0% in training": {"carrier": None},
    "distance: 100% missing, 0% in training": {"distance": np.nan},
    "origin: 100% unseen, .% expected": {"origin": pd.factorize(TEST.origin)[0]},
    "plane_id: (9.|100)% unseen, .% expected": {"plane_id": TEST.plane_id.astype(float)},
}


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--hash", 22], ["--min-count", 3]])
@pytest.mark.parametrize("expected_pattern", CORRUPTED_COLUMNS)
def test_every_command_warns_about_corrupted_column(run, expected_pattern, options):
    TRAIN.to_csv("train.csv", index=False)
    TEST.assign(**CORRUPTED_COLUMNS[expected_pattern]).to_csv("test.csv", index=False)
    fit_arguments = ["train.csv", "m", "--label", "late", *options]
    commands = [
        ["train", *fit_arguments, "-t", 1, "-p", "test.csv", "-k", 4, "--no-crosses"],
        ["predict", "test.csv", "m"],
        ["evaluate", "test.csv", "m"],
        ["train", "test.csv", "n", "--init-model", "m", "-t", 1],
    ]
    run("convert", "train.csv", "--label", "late", *options)
    if (
        "--hash" not in options or "missing" in expected_pattern
    ):  # a hashed schema has no vocabulary
        commands.append(["convert", "test.csv"])
    for command in commands:
        assert re.search(expected_pattern, run(*command, "--quiet").err), command


def test_python_api_warns_about_corrupted_column():
    estimator = FFMClassifier(epochs=1).fit(TRAIN.drop(columns="late"), TRAIN.late)
    with pytest.warns(ffmcli.FfmWarning, match="carrier: 100% missing") as caught:
        estimator.model_.predict(TEST.assign(carrier=None))
    assert caught[0].filename == __file__
    with pytest.warns(ffmcli.FfmWarning, match="carrier: 100% missing"):
        estimator.predict(TEST.drop(columns="late").assign(carrier=None))


def test_later_days_and_unseen_ids_are_logged_without_warning(caplog):
    is_past = TRAIN.date < TRAIN.date.sort_values().iloc[15_000]
    model, later_rows = ffmcli.train(TRAIN[is_past], label="late", epochs=1), TRAIN[~is_past].copy()
    later_rows["tailnum"] = later_rows.tailnum.where(
        np.arange(len(later_rows)) % 4 == 0, later_rows.tailnum + "x"
    )
    with warnings.catch_warnings(), caplog.at_level("INFO", "ffmcli"):
        warnings.simplefilter("error")
        model.predict(later_rows)
        model.predict(later_rows[:1].assign(carrier=None))
    assert re.search(r"date.day 100%, tailnum 7\d", caplog.text)


@pytest.mark.parametrize("modulus", [1000, 17])
def test_field_missing_from_sparse_rows_is_reported(run, tmp_path, modulus):
    rows = [
        [(field, 2 + feature_id % modulus, value) for field, feature_id, value in row]
        for row in make_one_hot_rows(300)
    ]
    run("train", write_rows(tmp_path / "train", rows), "m")
    assert run("predict", "train", "m", "--quiet").err == ""
    write_rows(tmp_path / "test", [row[:2] + row[3:] for row in rows])
    assert "field 2: 100% missing, 0% in" in run("test", "m", "out", command=libffm.predict).err
