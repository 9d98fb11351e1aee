"""Tests of constant columns, and of values, labels and weights of extreme magnitude."""

import gzip
import re

import numpy as np
import pandas as pd
import pytest
from conftest import SAMPLE_DIRECTORY
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import cross_val_score
from synthetic import make_interaction_labels, make_one_hot_rows, write_rows

import ffmcli
from ffmcli.config.settings import MODELS
from ffmcli.data.dataset import Dataset
from ffmcli.data.readers.sparse_text import TextSource
from ffmcli.losses.registry import get_loss
from ffmcli.sklearn import FFMClassifier


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODELS)
def test_constant_table_columns_have_no_effect(tmp_path, model_type):
    train, test = (pd.read_csv(SAMPLE_DIRECTORY / f"{name}.csv") for name in ("valid", "test"))
    constants = {"site": "a", "version": 3, "note": None}
    changed = {"site": None, "version": 4, "note": "x"}
    model = ffmcli.train(
        train.assign(**constants), label="late", model=model_type, valid=test.assign(**changed)
    )
    model.save(tmp_path / "m")
    expected = model.predict(test.assign(**constants))
    assert np.array_equal(ffmcli.load(tmp_path / "m").predict(test.assign(**changed)), expected)
    best = min(point["valid_logloss"] for point in model.history)
    assert best == pytest.approx(log_loss(test.late, expected), abs=1e-6)


@pytest.mark.parametrize("model_type", ["ffm", "lr"])
def test_constant_entries_of_sparse_rows_have_no_effect(tmp_path, model_type):
    rows = make_one_hot_rows(200, field_count=3)

    def predict_rows(model, *extra_entries):
        return model.predict(
            write_rows(tmp_path / "test", [[*extra_entries, *row] for row in rows])
        )

    constants = (7, 70, 0.5), (8, 80, 30), (0, 90, 1)
    model = ffmcli.train(
        write_rows(tmp_path / "a", [[*row, *constants] for row in rows]), model=model_type
    )
    for changed in (), [(7, 71, 1), (7, 72, 1)], [(8, 80, -2), (0, 90, 0.1)]:
        assert predict_rows(model, *changed) == pytest.approx(
            predict_rows(model, *constants), abs=1e-6
        )
    assert model.predict_row(*zip(*rows[0], strict=True)) == pytest.approx(
        predict_rows(model)[0], abs=1e-6
    )

    varied = [[*row, (7, 70 + index % 2, 0.5), constants[1]] for index, row in enumerate(rows)]
    model = ffmcli.train(write_rows(tmp_path / "b", varied), init_model=model, epochs=5)
    assert (predict_rows(model, (7, 71, 0.5)) > predict_rows(model, (7, 70, 0.5))).all()
    assert predict_rows(model, (8, 80, -2)) == pytest.approx(predict_rows(model), abs=1e-6)


@pytest.mark.parametrize("model_type", ["ffm", "lr"])
def test_constant_and_empty_array_columns_have_no_effect(model_type):
    X = np.random.default_rng(0).normal(size=(300, 6))
    constants = np.hstack([X[:, :3], np.tile([5, 0, np.nan], (300, 1))])
    model = ffmcli.train(constants, X[:, 0] > 0, model=model_type)
    assert model.predict(X) == pytest.approx(model.predict(constants), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("input_format", ["array", "libffm", "libsvm"])
@pytest.mark.parametrize(
    ("centre", "unit"), [(2005, 8), (40.7, 0.05), (-3e6, 1e3), (0.5, 0.002), (0, 0.001)]
)
def test_numeric_features_of_any_magnitude_are_learned(tmp_path, input_format, centre, unit):
    random = np.random.default_rng(0)
    signal = random.normal(size=(4000, 3))
    labels = (random.random(4000) < 1 / (1 + np.exp(-2 * signal[:, 0]))).astype(int)

    def build_input(numbers):
        X = np.column_stack([centre + unit * numbers, signal[: len(numbers), 1:]])
        entry = "{0}:{0}:{1}" if input_format == "libffm" else "{0}:{1}"
        lines = (" ".join(entry.format(*pair) for pair in enumerate(row)) for row in X)
        (tmp_path / "a").write_text("".join(map("{} {}\n".format, labels, lines)))
        return X if input_format == "array" else tmp_path / "a"

    ffmcli.train(build_input(signal[:, 0]), labels if input_format == "array" else None).save(
        tmp_path / "m", "text"
    )
    model = ffmcli.load(tmp_path / "m")
    assert (
        roc_auc_score(labels, model.predict(build_input(signal[:, 0])))
        > roc_auc_score(labels, signal[:, 0]) - 0.02
    )
    max_prediction = model.predict(build_input(signal[:, 0].max(keepdims=True)))
    assert model.predict(build_input(np.array([1e4]))) == pytest.approx(max_prediction, abs=1e-3)
    assert (tmp_path / "m").read_text().startswith("ffmcli model 3\n")


def test_breast_cancer_auc_is_at_least_0_99():
    X, y = load_breast_cancer(return_X_y=True)
    assert cross_val_score(FFMClassifier(), X, y, scoring="roc_auc").mean() >= 0.99


@pytest.mark.parametrize("input_format", ["text", "table", "converted"])
@pytest.mark.slow
def test_labels_far_from_zero_are_learned_and_written(run, tmp_path, input_format):
    rows = make_one_hot_rows(2000)
    labels = np.array([1.7e9 + 40 * row[0][1] + 0.25 for row in rows])
    write_rows(tmp_path / "text", rows, labels)
    pd.DataFrame({"a": [f"v{row[0][1]}" for row in rows], "y": labels}).to_csv("table", index=False)
    run("convert", "table", "converted", "--label", "y")
    run(
        "train",
        input_format,
        "m",
        "--task",
        "regression",
        *(["--label", "y"] if input_format == "table" else []),
    )
    assert np.loadtxt(run("predict", input_format, "m").out.split()) == pytest.approx(labels, abs=5)


def test_dominant_label_is_reported(run, tmp_path):
    rows, labels = make_one_hot_rows(3000), np.random.default_rng(0).lognormal(size=3000)
    command = "train", tmp_path / "a", "--task", "regression", "-t", 1, "--quiet"
    write_rows(tmp_path / "a", rows, labels)
    assert run(*command).err == ""
    labels[1233] = 1e6
    write_rows(tmp_path / "a", rows, labels)
    assert re.search(r"hold 100% of it: \S+, line 1234 \(label 1e\+06\)\.", run(*command).err)


def test_heavy_tailed_weights_are_reported_and_loss_stays_near_baseline():
    train, test = (pd.read_csv(SAMPLE_DIRECTORY / f"{name}.csv") for name in ("train", "test"))
    weights = np.random.default_rng(0).lognormal(0, 4, len(train))
    with pytest.warns(
        ffmcli.FfmWarning, match=f"all the weight: the table, row {weights.argmax() + 1} "
    ):
        model = ffmcli.train(train, label="late", weights=weights)
    constant = np.full(len(test), np.average(train.late, weights=weights))
    assert log_loss(test.late, model.predict(test)) < log_loss(test.late, constant) + 0.005


def test_codes_and_counts_do_not_depend_on_thread_count(tmp_path, monkeypatch):
    monkeypatch.setattr("ffmcli.data.readers.text_blocks.BLOCK_BYTES", 500)
    monkeypatch.setattr("ffmcli.data.dataset.resolve_thread_count", lambda threads: threads)
    rows = [
        [
            (field if field else 2**40, feature, 1 + index % 50 // 49 * feature)
            for field, feature, _ in row
        ]
        for index, row in enumerate(make_one_hot_rows(3000, cardinality=900))
    ]
    expected = {}
    for field, feature, value in (entry for row in rows for entry in row):
        expected.setdefault((field, feature), []).append(value)
    for threads in 1, 5:
        source = TextSource(str(write_rows(tmp_path / "a", rows, make_interaction_labels(rows))))
        id_counts = Dataset.from_source(source, get_loss("binary"), 1 << 20, threads).id_counts
        assert list(zip(id_counts.fields.tolist(), id_counts.ids.tolist(), strict=True)) == list(
            expected
        )
        assert id_counts.counts.tolist() == list(map(len, expected.values()))
        assert id_counts.values.tolist() == [
            [min(values), max(values), sum(values)] for values in expected.values()
        ]


def test_model_file_does_not_depend_on_blocks_line_endings_or_compression(tmp_path, monkeypatch):
    rows = make_one_hot_rows(3000, cardinality=900)
    path = write_rows(tmp_path / "a", rows, make_interaction_labels(rows))
    text = path.read_bytes()

    def train_model():
        ffmcli.train(path, epochs=2, memory=20_000).save(tmp_path / "model")
        return (tmp_path / "model").read_bytes()

    expected = train_model()
    monkeypatch.setattr("ffmcli.data.readers.text_blocks.BLOCK_BYTES", 700)
    monkeypatch.setattr("ffmcli.system.threads._BLOCK_ELEMENTS", 100)
    monkeypatch.setattr("ffmcli.data.dataset.resolve_thread_count", lambda _: 16)
    for content in text, text.replace(b"\n", b"\r\n"), gzip.compress(text):
        path.write_bytes(content)
        assert train_model() == expected
