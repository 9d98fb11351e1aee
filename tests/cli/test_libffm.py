import re
from pathlib import Path

import numpy as np
import pytest
from conftest import GOLDEN_DIRECTORY, INPUTS_DIRECTORY

import ffmcli
from ffmcli.cli.libffm import predict, train

TRAIN, TEST = GOLDEN_DIRECTORY / "train.ffm", GOLDEN_DIRECTORY / "test.ffm"


def extract_table_lines(text):
    return [line for line in text.splitlines() if not line.startswith(("First", "Binary"))]


def test_epoch_table_and_losses_match_libffm(run):
    actual = run(TRAIN, command=train).out.splitlines()
    expected = extract_table_lines((GOLDEN_DIRECTORY / "libffm_k4.stdout").read_text())
    assert [re.sub(r"\d", "0", line) for line in actual] == [
        re.sub(r"\d", "0", line) for line in expected
    ]
    assert np.loadtxt(actual[1:])[:, 1] == pytest.approx(np.loadtxt(expected[1:])[:, 1], abs=0.03)
    assert (
        Path("train.ffm.model").stat().st_size
        == (GOLDEN_DIRECTORY / "libffm_k4.model").stat().st_size
    )


def test_auto_stop_restores_previous_epoch(run):
    lines = run(
        "-p", TEST, "--auto-stop", "-t", 50, "--no-norm", TRAIN, "m", command=train
    ).out.splitlines()
    best, worse = lines[-3].split(), lines[-2].split()
    assert lines[-1] == f"Auto-stop. Use model at {best[0]}th iteration."
    assert (len(best), len(worse)) == (4, 3)
    assert run(TEST, "m", "out", command=predict).out == f"logloss = {best[2]}\n"


def test_predict_output_matches_libffm(run):
    assert (
        run(TEST, GOLDEN_DIRECTORY / "libffm_k6.model", "out", command=predict).out
        == "logloss = 0.54600\n"
    )
    assert np.loadtxt("out") == pytest.approx(
        np.loadtxt(GOLDEN_DIRECTORY / "libffm_k6.out"), abs=2e-6
    )


def test_options_are_accepted_after_positional_arguments(run):
    assert run(TRAIN, "--quiet", "-k", 6, command=train)[1:] == ("", "")
    assert ffmcli.load("train.ffm.model").weights()["latent"].shape == (24, 4, 6)


def test_ids_too_large_for_dense_format_are_rejected_before_training(run):
    for name in "id_hash64.ffm", "id_int32_max.ffm":
        result = run(INPUTS_DIRECTORY / name, command=train, code=1)
        assert (result.out, "ffmcli train" in result.err) == ("", True)


def test_unscaled_field_triggers_warning(run):
    assert "field 3" in run(INPUTS_DIRECTORY / "huge_values.ffm", command=train).err


def test_any_label_above_zero_is_positive(run):
    run(INPUTS_DIRECTORY / "label_half.ffm", "half", command=train)
    run(INPUTS_DIRECTORY / "base.train.ffm", "whole", command=train)
    assert Path("half").read_bytes() == Path("whole").read_bytes()
    assert "one class" in run(INPUTS_DIRECTORY / "label_one_two.ffm", command=train, code=1).err
