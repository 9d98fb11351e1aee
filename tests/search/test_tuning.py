"""The `tune` command."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from conftest import GOLDEN_DIRECTORY, SAMPLE_DIRECTORY

import ffmcli
from ffmcli.config.settings import MODELS

pytestmark = pytest.mark.slow

DATA = (GOLDEN_DIRECTORY / "train.ffm", "m", "-p", GOLDEN_DIRECTORY / "test.ffm")


def read_valid_loss(path):
    return ffmcli.load(path).trained.record.best_point.valid["logloss"]


def test_printed_command_reproduces_model(run):
    options = [
        "--label",
        "late",
        "-p",
        SAMPLE_DIRECTORY / "test.csv",
        "--ignore",
        "tailnum,hour",
        "--no-norm",
    ]
    command = run(
        "tune", SAMPLE_DIRECTORY / "valid.csv", "my model", "--trials", 6, "--seed", 3, *options
    ).out
    tuned_bytes = Path("my model").read_bytes()
    Path("my model").unlink()
    run(*shlex.split(command)[1:])
    assert Path("my model").read_bytes() == tuned_bytes


def test_tuning_beats_defaults_and_keeps_user_settings(run):
    run("train", *DATA, "-k", 2)
    default_loss = read_valid_loss("m")
    assert "-k 2 " in run("tune", *DATA, "-k", 2, "--trials", 12).out
    assert read_valid_loss("m") < default_loss


def test_default_trial_finishes_with_zero_time_budget(run):
    run("train", *DATA)
    default_loss = read_valid_loss("m")
    run("tune", *DATA, "--time", 0)
    assert read_valid_loss("m") == default_loss


def test_missing_extra_reports_one_line(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    (line,) = run("tune", *DATA, code=1).err.splitlines()
    assert "pip install 'ffmcli[tune]'" in line


def test_printed_command_reproduces_model_without_early_stopping(run):
    command = run("tune", *DATA, "--trials", 2, "--no-early-stop").out
    tuned_bytes = Path("m").read_bytes()
    run(*shlex.split(command)[1:])
    assert Path("m").read_bytes() == tuned_bytes


@pytest.mark.parametrize("model_type", MODELS)
def test_size_of_every_model_type_is_searched(run, model_type):
    size_option = {"lr": None, "poly2": None, "plm": "--regions"}.get(model_type, "-k")
    arguments = run("tune", *DATA, "--model", model_type, "--trials", 2).out.split()
    assert {"-k", "--regions"} & set(arguments) == {size_option} - {None}


@pytest.mark.parametrize("valid", [(), ("-p", "test.csv")])
def test_model_types_and_trees_are_searched_reproducibly(run, valid):
    for name, step in {"valid.csv": 2, "test.csv": 6}.items():
        Path(name).write_text(
            "".join((SAMPLE_DIRECTORY / name).read_text().splitlines(True)[::step])
        )
    result = run("tune", "valid.csv", "m", "--label", "late", *valid, "--trials", 16)
    assert all(f"--model {model_type} " in result.err for model_type in MODELS[1:])
    assert "--trees 30" in result.err
    tuned_bytes = Path("m").read_bytes()
    run(*shlex.split(result.out)[1:])
    assert Path("m").read_bytes() == tuned_bytes


def test_best_trials_are_blended_reproducibly(run):
    result = run("tune", *DATA, "--model", "ffm", "--trials", 20)
    tuned_bytes, losses = Path("m").read_bytes(), re.findall(r"logloss ([\d.]+) at", result.err)
    assert result.out.count("--blend") > 1
    assert read_valid_loss("m") == pytest.approx(float(losses[-1]), abs=2e-5)
    assert read_valid_loss("m") < min(map(float, losses[:-1]))
    run(*shlex.split(result.out)[1:])
    assert Path("m").read_bytes() == tuned_bytes


def test_slow_starting_trials_are_not_pruned(run):
    assert len(re.findall(" at epoch ", run("tune", *DATA, "-k", 4, "--trials", 15).err)) == 15


@pytest.fixture(params=["OSError", "ImportError"])
def lightgbm_error(request, tmp_path, monkeypatch):
    """Shadow LightGBM with a module that fails on import, and return the error's text."""
    (directory := tmp_path / "site").mkdir()
    (directory / "lightgbm.py").write_text(f"raise {request.param}('libgomp.so.1: not found')")
    monkeypatch.syspath_prepend(directory)
    monkeypatch.delitem(sys.modules, "lightgbm", raising=False)
    return f"{request.param}: libgomp.so.1: not found"


def test_broken_lightgbm_skips_only_trials_with_trees(run, lightgbm_error):
    Path("t.csv").write_text(
        "".join((SAMPLE_DIRECTORY / "valid.csv").read_text().splitlines(True)[::4])
    )
    options = "--label", "late", "--model", "lr", "--no-crosses"
    result = run("tune", "t.csv", "m", *options, "--trials", 12)
    assert result.err.count(lightgbm_error) == 1
    assert len(re.findall(" at epoch ", result.err)) == 12
    assert ffmcli.load("m").trained.schema.forest is None
    (line,) = run("train", "t.csv", "m", *options, "--trees", 5, code=1).err.splitlines()
    assert lightgbm_error in line
