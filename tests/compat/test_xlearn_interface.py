import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import GOLDEN_DIRECTORY
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_iris, load_svmlight_file
from sklearn.model_selection import train_test_split

import ffmcli
import ffmcli.xlearn as xl
from ffmcli import FfmError
from ffmcli.cli import xlearn

FIELDS = np.arange(24) // 6


@pytest.fixture(autouse=True)
def empty_working_directory(run):
    pass


@pytest.fixture(scope="module")
def rows():
    X, y = load_svmlight_file(GOLDEN_DIRECTORY / "train.svm", zero_based=True)
    return X.toarray(), y


def test_iris_tutorial_reaches_expected_accuracy(run):
    iris = load_iris()
    table = pd.DataFrame(iris.data[:, :3].astype(int), columns=["a", "b", "c"])
    table["target"] = (iris.target == 2).astype(int)
    train, test = train_test_split(table, test_size=0.3, random_state=0)
    for name, split in ("train", train), ("test", test):
        split.to_csv(f"{name}.csv", index=False)
        run("convert", f"{name}.csv", f"{name}.ffm", "--label", "target", "--categorical", "a,b,c")

    model = xl.create_ffm()
    model.setTrain("train.ffm")
    model.setValidate("test.ffm")
    model.setTXTModel("model.txt")
    model.fit({"task": "binary", "lr": 0.2, "lambda": 0.002, "metric": "acc"}, "model.out")
    model.setTest("test.ffm")
    model.setSigmoid()
    assert model.predict("model.out", "output.txt") is None

    assert ((np.loadtxt("output.txt") > 0.5) == test["target"]).sum() == 41
    assert Path("model.txt").read_text().startswith("bias: ")


def test_handle_matches_command_and_retains_settings(run):
    data = GOLDEN_DIRECTORY / "train_reg.ffm"
    flags = "-s", 5, "-k", 8, "-b", 0.01, "-u", 0.3, "-e", 3, "-seed", 5, "--no-norm", "-nthread", 1
    run(data, *flags, "-m", "command", command=xlearn.train)
    model = xl.create_ffm()
    model.setTrain(data)
    for method in model.disableNorm, model.setNoBin, model.setOnDisk, model.disableLockFree:
        method()
    model.cv({"task": "reg", "k": 8, "lambda": 0.01, "log": "unused", "fold": 2})
    model.fit({"init": 0.3, "epoch": 3, "seed": 5}, "python")
    assert Path("python").read_bytes() == Path("command").read_bytes()


def test_predict_returns_float32(capfd):
    model = xl.create_ffm()
    model.setTest(GOLDEN_DIRECTORY / "test.ffm")
    scores = model.predict(GOLDEN_DIRECTORY / "xl_ffm.model")
    assert scores.dtype == np.float32
    assert scores == pytest.approx(np.loadtxt(GOLDEN_DIRECTORY / "xl_ffm.out"), abs=1e-4)
    assert "The test loss is: 0.44840" in capfd.readouterr().out
    model.setSign()
    assert np.array_equal(model.predict(GOLDEN_DIRECTORY / "xl_ffm.model"), scores > 0)


@pytest.mark.parametrize("fields", [None, FIELDS])
@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, sparse.csc_matrix])
def test_training_on_dmatrix_matches_training_on_file(rows, convert, fields):
    X, y = rows
    xl.write_data_to_xlearn_format(convert(X), y, "rows", fields)
    model = xl.create_ffm()
    for name, data in ("a", "rows"), ("b", xl.DMatrix(convert(X), pd.Series(y), fields)):
        model.setTrain(data)
        model.fit({}, name)
    assert Path("a").read_bytes() == Path("b").read_bytes()
    assert Path("rows").read_text().split()[1].count(":") == 1 + (fields is not None)


def test_invalid_usage_raises_ffm_error(rows):
    model = xl.create_fm()
    with pytest.raises(FfmError, match="call setTrain"):
        model.fit({}, "m")
    with pytest.raises(FfmError, match="a path or a DMatrix"):
        model.setTrain(rows[0])
    with pytest.raises(FfmError, match="only numbers"):
        xl.DMatrix(pd.DataFrame({"a": ["x"]}))
    model.setTrain("absent")
    for param, message in [
        ({"epochs": 3}, "'epochs' is not one of the keys"),
        ({"task": "regression"}, "binary, reg"),
        ({"lr": -1}, r"lr \(-r\)"),
        ({}, "no such file"),
    ]:
        with pytest.raises(FfmError, match=message):
            model.fit(param, "m")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LRModel", "FMModel", "FFMModel"])
def test_estimator_weights_reproduce_predictions(rows, name):
    X, y = np.pad(rows[0], [(0, 0), (0, 1)]), rows[1]
    fields = np.append(FIELDS, 3)
    model = clone(getattr(xl, name)(reg_lambda=0.001, lr=0.05, unknown=1))
    model.fit(X, y, fields, is_instance_norm=False, eval_set=[X[:50], y[:50]])
    linear, latent = model.weights
    scores = linear[0] + X @ linear[1:]
    if name != "LRModel":
        vectors = latent.reshape(25, -1, 4)[:, fields * (name == "FFMModel")]
        scores += np.einsum(
            "ri,ij,rj->r", X, np.triu(np.einsum("ijk,jik->ij", vectors, vectors), 1), X
        )
    predictions = pickle.loads(pickle.dumps(model)).predict(X)
    assert predictions == pytest.approx(1 / (1 + np.exp(-scores)), abs=1e-5)
    with pytest.raises(FfmError, match="24 columns"):
        xl.FMModel().fit(X, y).predict(X[:, 1:])


@pytest.mark.slow
def test_estimator_accepts_file_paths():
    model = xl.FFMModel(task="reg", reg_lambda=0.001)
    model.fit(
        str(GOLDEN_DIRECTORY / "train_reg.ffm"), eval_set=str(GOLDEN_DIRECTORY / "test_reg.ffm")
    )
    errors = model.predict(GOLDEN_DIRECTORY / "test_reg.ffm") - np.loadtxt(
        GOLDEN_DIRECTORY / "test_reg.ffm", usecols=0
    )
    assert np.mean(errors**2) / 2 < 0.2
    with pytest.raises(FfmError, match="pass fields"):
        model.fit(np.eye(2), [0, 1])


@pytest.mark.parametrize("output_path", [None, "out"])
def test_predict_accepts_placeholder_labels(output_path):
    ffmcli.train(GOLDEN_DIRECTORY / "train.ffm", epochs=1).save("m")
    Path("rows").write_text("7 0:1:1 1:7:1\n")
    model = xl.create_ffm()
    model.setTest("rows")
    returned_scores = model.predict("m", output_path)
    expected = ffmcli.load("m").predict("rows", raw=True)
    assert (np.loadtxt(output_path, ndmin=1) if output_path else returned_scores) == pytest.approx(
        expected, abs=1e-5
    )


def test_version_is_xlearn_interface_version():
    assert xl.__version__ == "0.4.4"


def test_ftrl_accepts_zero_beta():
    model = xl.create_ffm()
    model.setTrain(GOLDEN_DIRECTORY / "train.ffm")
    model.fit({"opt": "ftrl", "beta": 0, "lambda_2": 0}, "m")
    labels = np.loadtxt(GOLDEN_DIRECTORY / "train.ffm", usecols=0) > 0
    assert ((ffmcli.load("m").predict(GOLDEN_DIRECTORY / "train.ffm") > 0.5) == labels).mean() > 0.8


@pytest.mark.parametrize("is_file", [False, True])
def test_trailing_zero_column_is_included_in_saved_weights(rows, is_file):
    X, model = np.pad(rows[0], [(0, 0), (0, 1)]), xl.create_ffm()
    np.savetxt("rows.csv", np.column_stack([rows[1], X]), delimiter=",")
    model.setTrain("rows.csv" if is_file else xl.DMatrix(X, rows[1], np.append(FIELDS, 4)))
    model.setTXTModel("m.txt")
    model.fit({}, "m")
    for name in "m", "m.txt":
        assert ffmcli.load(name).weights()["latent"].shape == (25, 1 if is_file else 5, 4)
