import gzip
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from conftest import GOLDEN_DIRECTORY, ROOT

import ffmcli
from ffmcli.cli import xlearn


@pytest.fixture
def train(run):
    for path in (*GOLDEN_DIRECTORY.glob("train*"), *GOLDEN_DIRECTORY.glob("test*")):
        shutil.copy(path, path.name)
    return partial(run, command=xlearn.train)


@pytest.fixture
def predict(run, train):
    return partial(run, command=xlearn.predict)


def parse_epoch_table(stdout):
    return np.array([line[14:].split() for line in stdout.splitlines() if "%" in line], float)


def parse_metric(stdout, title):
    return float(re.search(rf"{title}: (\S+)", stdout)[1])


@pytest.mark.parametrize(
    ("data", "model", "flags", "expected", "loss"),
    [
        ("test.svm", "linear", [], "linear", 0.485432),
        ("test_reg.svm", "fm_reg", [], "fm_reg", 0.117947),
        ("test.ffm", "ffm", ["--sigmoid"], "ffm_sigmoid", 0.448403),
        ("test.ffm", "ffm", ["--sign", "--disk", "-block", 9], "ffm_sign", 0.448403),
        ("test.ffm", "ffm", ["--sign", "--sigmoid"], "ffm", 0.448403),
        ("test.ffm", "ffm_nonorm", ["--no-norm", "-l", "log"], "ffm_nonorm", 0.569068),
        ("test_nolabel.ffm", "ffm", ["-nthread", 1], "ffm_nolabel", None),
    ],
)
def test_predictions_match_xlearn(predict, data, model, flags, expected, loss):
    stdout = predict(data, GOLDEN_DIRECTORY / f"xl_{model}.model", *flags).out
    expected = np.loadtxt(GOLDEN_DIRECTORY / f"xl_{expected}.out")
    assert np.loadtxt(f"{data}.out") == pytest.approx(expected, abs=1e-4)
    assert (
        parse_metric(stdout, "test loss is") == pytest.approx(loss, abs=1e-5)
        if loss
        else not stdout
    )


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adagrad", "sgd", "ftrl"])
@pytest.mark.parametrize(
    ("type_index", "xlearn_loss"), list(enumerate([0.4854, 0.4794, 0.4484, 0.1435, 0.1179, 0.0969]))
)
def test_each_model_type_reaches_xlearn_loss(train, predict, type_index, xlearn_loss, optimizer):
    data, test = (f"{name}{'_reg' * (type_index > 2)}.ffm" for name in ("train", "test"))
    stdout = train(data, "-s", type_index, "-p", optimizer, "-v", test, "--dis-es").out
    loss = parse_metric(predict(test, f"{data}.model").out, "test loss is")
    assert loss == pytest.approx(parse_epoch_table(stdout)[-1, 2], abs=2e-6)
    assert optimizer == "sgd" or loss < xlearn_loss + 0.02  # sgd is noisy on 300 rows
    spec = ffmcli.load(f"{data}.model").trained.spec
    assert spec.model_type == ("lr", "fm", "ffm")[type_index % 3]


def test_epoch_table_and_early_stopping_match_xlearn(train, predict):
    flags = "train.ffm", "-s", 2, "-v", "test.ffm", "-x", "auc", "-e", 50, "--no-norm"
    stdout = train(*flags).out
    golden = re.sub(r"\x1b\[\d+m", "", (GOLDEN_DIRECTORY / "xl_ffm_earlystop.stdout").read_text())
    header, row = stdout.splitlines()[:2]
    assert header in golden.splitlines()
    assert re.sub(r"\d", "0", row) in re.sub(r"\d", "0", golden).splitlines()
    rows = parse_epoch_table(stdout)
    best = rows[rows[:, 3].argmax()]
    assert (np.diff(rows[-4:, 3]) < 0).all()
    assert f"Early-stopping at epoch {best[0]:.0f}, best AUC: {best[3]:.6f}" in stdout
    # The model file records --no-norm, and --quiet does not change the model.
    assert "%" not in train(*flags, "--quiet").out
    loss = parse_metric(predict("test.ffm", "train.ffm.model").out, "test loss is")
    assert loss == pytest.approx(best[2], abs=2e-6)


def test_training_writes_only_requested_files(train, predict):
    original_files = set(os.listdir())
    train("train.svm", "-m", "none", "-l", "log", "--no-bin", "--disk", "-block", 0)
    train("train.svm", "--cv", "--dis-lock-free")
    train("train.svm", "-s", 1, "-k", 6, "-t", "fm.txt")
    assert set(os.listdir()) - original_files == {"train.svm.model", "fm.txt"}
    binary, text = (
        predict("test.svm", path, "-o", "-").out for path in ("train.svm.model", "fm.txt")
    )
    assert np.array(text.split(), float) == pytest.approx(np.array(binary.split(), float), abs=1e-4)


def test_cross_validation_averages_last_epochs(train):
    stdout = train("train_reg.svm", "-s", 4, "--cv", "-f", 4, "-e", 3, "-x", "rmsd").out
    last_epochs = parse_epoch_table(stdout)[2::3]
    assert len(last_epochs) == 4
    assert last_epochs[:, 2] == pytest.approx(last_epochs[:, 3] ** 2 / 2, abs=1e-5)
    assert parse_metric(stdout, "Average mse_loss") == pytest.approx(
        last_epochs[:, 2].mean(), abs=2e-6
    )
    assert parse_metric(stdout, "Average RMSD") == pytest.approx(last_epochs[:, 3].mean(), abs=2e-6)


def test_metric_for_other_task_is_ignored_with_warning(train):
    result = train("train.svm", "-v", "test.svm", "-x", "mae")
    assert "MAE" not in result.out and "mae" in result.err


def test_ftrl_uses_only_ftrl_hyperparameters(train):
    train("train.svm", "-p", "ftrl", "-m", "a")
    train("train.svm", "-p", "ftrl", "-m", "b", "-r", 5, "-b", 1)
    train("train.svm", "-p", "ftrl", "-m", "c", "-lambda_1", 1000)
    assert Path("a").read_bytes() == Path("b").read_bytes()
    assert ffmcli.load("a").weights()["linear"].any()
    assert not ffmcli.load("c").weights()["linear"].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xl_ffm_k6", "xl_ffm_ftrl"])
def test_warm_start_can_overwrite_initial_model(train, name):
    shutil.copy(GOLDEN_DIRECTORY / f"{name}.model", "m")
    from_scratch = parse_epoch_table(train("train.ffm", "-s", 2, "-e", 1).out)
    resumed = parse_epoch_table(train("train.ffm", "-s", 2, "-e", 1, "-pre", "m", "-m", "m").out)
    assert resumed[0, 1] < from_scratch[0, 1] - 0.05
    assert Path("m").stat().st_size == (GOLDEN_DIRECTORY / f"{name}.model").stat().st_size


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-e", 0], "epoch (-e) must be"),
        (["-k"], "requires an argument"),
        (["-s", 6], "-s"),
        (["--cv", "-f", 1], "from 2 folds"),
        (["-m", "train.ffm"], "also an input"),
        (["-m", "m", "-t", "m"], "a file each"),
        (["-s", 1, "-pre", GOLDEN_DIRECTORY / "xl_ffm.model"], "(-s) contradicts"),
        (["-s", 2, "-p", "ftrl", "-pre", GOLDEN_DIRECTORY / "xl_ffm.model"], "(-p) contradicts"),
        (["-s", 2, "-pre", GOLDEN_DIRECTORY / "libffm_k4.model"], "not in xLearn's format"),
    ],
)
def test_invalid_flags_are_usage_errors(train, flags, message):
    assert message in train("train.ffm", *flags, code=2).err


def test_libsvm_features_default_to_field_zero(train, predict):
    Path("zero.ffm").write_text(Path("train.svm").read_text().replace(" ", " 0:"))
    train("train.svm", "-s", 2, "-v", "test.svm", "--dis-es")
    train("zero.ffm", "-s", 2)
    assert Path("train.svm.model").read_bytes() == Path("zero.ffm.model").read_bytes()
    predict("test.svm", "train.svm.model")
    assert (
        "needs each entry's field"
        in predict("test.svm", GOLDEN_DIRECTORY / "xl_ffm.model", code=1).err
    )
    assert "field" in train("train.ffm", "-s", 2, "-v", "test.svm", code=1).err


CSV_VARIANTS = {
    "unchanged": lambda text: text,
    "tabs": lambda text: text.replace(b",", b"\t"),
    "spaces": lambda text: text.replace(b",", b" "),
    "aligned": lambda text: text.replace(b",", b"   ").replace(b"\n", b" \n"),
    "padded": lambda text: text.replace(b",", b", "),
    "trailing": lambda text: text.replace(b"\n", b",\n"),
    "semicolons": lambda text: text.replace(b",", b";"),
    "windows": lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n").rstrip(),
    "comments": lambda text: b"# made at 12:30\n\n" + text + b",,\n\n",
    "gzip": gzip.compress,
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_numeric_csv_variants_match_xlearn_predictions(predict, variant):
    Path("rows").write_bytes(CSV_VARIANTS[variant](Path("test.csv").read_bytes()))
    predict("rows", GOLDEN_DIRECTORY / "xl_fm.model")
    expected = np.loadtxt(GOLDEN_DIRECTORY / "xl_fm_csv.out")
    expected[44] = (
        ffmcli.load(GOLDEN_DIRECTORY / "xl_fm.model").weights()["bias"].item()
    )  # all zeros
    assert np.loadtxt("rows.out") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y,a,b\n1,2,3\n", "line 1: 'y' is not a number"),
        ("0,1,2,3\n1,2,3,5\n", "line 1: '0,1,2,3' is a header of column indices"),
        ("1,2,3\n\n0,,3\n", "line 3: cell 2 is empty"),
        ("1\t2\t3\n0\t\t3\n", "line 2: cell 2 is empty"),
        ("1,2,3\n0,3,\n", "line 2: the row has 2 cells"),
        ("1,2,\n0,3,4\n", "line 2: the row has 3 cells"),
        ("1,2,3\n0,3\n", "line 2: the row has 2 cells"),
        ("1,2,3\n0,nan,3\n", "line 2: 'nan' is not a finite"),
        ("1,2,3\n0,1e39,3\n", "line 2: '1e39' is not a finite"),
        ("1;0,5\n", "line 1: '0,5' is not a number"),
        pytest.param("1,2,3\n" * 400_000 + "0,x,3\n", "line 400001: 'x'", id="later_chunk"),
        ("", "no rows"),
    ],
)
def test_invalid_csv_error_reports_location(train, text, message):
    Path("rows").write_text(text)
    assert message in train("rows", code=1).err


def test_csv_without_label_column_is_rejected(train, predict):
    np.savetxt("bare.csv", np.loadtxt("test.csv", delimiter=",")[:, 1:], delimiter=",")
    assert "start with a label" in predict("bare.csv", GOLDEN_DIRECTORY / "xl_fm.model", code=1).err
    assert "start with a label" in train("test.csv", "-v", "bare.csv", code=1).err


def run_entry_point(entry_point, *arguments, prelude="", **options):
    code = f"import sys; {prelude}from ffmcli.cli.xlearn import {entry_point}; {entry_point}()"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, **options)


@pytest.mark.slow
def test_training_on_piped_csv_matches_file(train):
    piped = run_entry_point(
        "train_main", "-", "-m", "-", input=gzip.compress(Path("test.csv").read_bytes())
    )
    train("test.csv")
    assert piped.stdout == Path("test.csv.model").read_bytes()


@pytest.mark.parametrize(
    ("entry_point", "arguments", "code"),
    [("train_main", ["--help"], 0), ("predict_main", ["-h"], 0), ("train_main", ["x", "-e0"], 2)],
)
def test_help_and_usage_need_no_heavy_imports(entry_point, arguments, code):
    prelude = "sys.modules.update(numba=None, pyarrow=None); "
    assert run_entry_point(entry_point, *arguments, prelude=prelude).returncode == code
