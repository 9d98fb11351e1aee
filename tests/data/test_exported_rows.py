"""Tests of the sparse files in tests/exports, and of skipping malformed rows."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import INPUTS_DIRECTORY, ROOT

import ffmcli
from ffmcli.cli import libffm, xlearn

EXPORTS, BASE = ROOT / "tests" / "exports", INPUTS_DIRECTORY / "base.train.ffm"


@pytest.mark.parametrize("model_type", ["lr", "ffm", "poly2"])
def test_per_field_ids_give_same_loss_as_distinct_ids(run, model_type):
    rows = [line.split() for line in (EXPORTS / "per_field_ids.ffm").read_text().splitlines()]
    distinct = (
        [label, *(f"{entry[0]}:{entry[0]}00{entry[2:]}" for entry in entries)]
        for label, *entries in rows
    )
    Path("distinct").write_text(
        "".join(" ".join(row).replace(":000", ":") + "\n" for row in distinct)
    )
    losses = []
    for data in "distinct", EXPORTS / "per_field_ids.ffm":
        run("train", data, "m", "--model", model_type, "-t", 2)
        run("train", data, "m", "--init-model", "m", "-t", 1)
        losses.append(float(run("predict", data, "m").err.split()[-1]))
    assert losses[1] == pytest.approx(losses[0], abs=0.003) and losses[1] < 0.58
    assert len(set(ffmcli.load("m").feature_names)) == 60
    assert (
        model_type == "poly2"
        or "start again" in run("export", "m", "x", "--format", "xlearn", code=1).err
    )


@pytest.mark.parametrize("command", [libffm.train, xlearn.train])
def test_compat_commands_warn_of_per_field_ids(run, command):
    Path("rows").write_bytes((EXPORTS / "per_field_ids.ffm").read_bytes())
    assert "start again in each field" in run("rows", "--quiet", command=command).err
    assert len(ffmcli.load("rows.model").ids) == 20


def test_qid_is_parsed_as_group_not_feature(run):
    lines = (EXPORTS / "qid.svm").read_text().splitlines()
    Path("plain").write_text("".join(f"{line[0]} {line.split(None, 2)[2]}\n" for line in lines))
    run("train", EXPORTS / "qid.svm", "m")
    run("train", "plain")
    assert Path("m").read_bytes() == Path("plain.model").read_bytes()
    report = json.loads(run("evaluate", EXPORTS / "qid.svm", "m", "--group", "qid", "--json").out)
    assert report["groups"] == len({line.split()[1] for line in lines})


@pytest.mark.parametrize(
    ("name", "message"), [("named_fields.ffm", "has a name"), ("namespaces.vw", "Vowpal Wabbit")]
)
def test_error_identifies_unsupported_format(run, name, message):
    error = run("train", EXPORTS / name, code=1).err
    assert message in error and "a column for each field" in error


def test_single_class_validation_data_fails_train_but_only_warns_in_xlearn(run):
    good, dummy = EXPORTS / "good.ffm", EXPORTS / "dummy_zero.ffm"
    assert "only one class" in run("train", good, "m", "-p", dummy, code=1).err
    run(good, "-s", 2, "-m", "plain", command=xlearn.train)
    for metric in "none", "auc":
        result = run(good, "-s", 2, "-m", "m", "-v", dummy, "-x", metric, command=xlearn.train)
        assert "only one class" in result.err
        assert Path("m").read_bytes() == Path("plain").read_bytes()


def test_third_class_is_merged_with_warning(run):
    Path("two").write_text((EXPORTS / "labels_012.ffm").read_text().replace("\n2 ", "\n1 "))
    assert run("two", "--quiet", command=libffm.train).err == ""
    assert (
        "from 1 to 2" in run(EXPORTS / "labels_012.ffm", "m", "--quiet", command=libffm.train).err
    )
    assert Path("m").read_bytes() == Path("two.model").read_bytes()


@pytest.mark.parametrize("word", ["nan", "NaN", "NA", "?"])
def test_rows_with_missing_labels_are_scored(run, word):
    text = (EXPORTS / "nan_label.ffm").read_text()
    Path("missing").write_text(text.replace("nan", word))
    Path("zeros").write_text(text.replace("nan", "0"))
    run(EXPORTS / "good.ffm", "m", command=libffm.train)
    scores = [run(name, "m", "-", command=libffm.predict) for name in ("missing", "zeros")]
    assert scores[0].out == scores[1].out and "logloss" not in scores[0].err
    assert "not a label" in run("train", "missing", code=1).err


def test_ftrl_learns_with_hyperparameters_from_xlearn_manual(run):
    flags = [
        "-s",
        2,
        "-p",
        "ftrl",
        "-alpha",
        0.002,
        "-beta",
        0.8,
        "-lambda_1",
        0.001,
        "-lambda_2",
        1,
    ]
    run(
        EXPORTS / "ftrl_train.ffm",
        *flags,
        "-v",
        EXPORTS / "ftrl_valid.ffm",
        "-m",
        "m",
        command=xlearn.train,
    )
    assert float(run("predict", EXPORTS / "ftrl_valid.ffm", "m").err.split()[-1]) < 0.67


MALFORMED_LINES = {
    0: "click a b",
    7: "1 0:1",
    8: "0:1:1 1:5:1",
    150: "1:-2 0:1:1",
    204: "1 0:1:1 1:5",
}


def test_malformed_rows_are_skipped_and_predicted_as_nan(run):
    lines = BASE.read_text().splitlines()
    for index, line in MALFORMED_LINES.items():
        lines.insert(index, line)
    Path("rows").write_text("\n".join(lines))
    run("train", BASE, "expected")
    with pytest.warns(
        ffmcli.FfmWarning, match="5 malformed rows were skipped, of 205. rows, line 1: "
    ):
        model = ffmcli.train("rows", skip_bad_rows=True)
    model.save("m")
    assert Path("m").read_bytes() == Path("expected").read_bytes()
    with pytest.warns(ffmcli.FfmWarning, match="5 malformed"):
        predictions = model.predict("rows", skip_bad_rows=True)
    assert np.flatnonzero(np.isnan(predictions)).tolist() == list(MALFORMED_LINES)
    assert np.array_equal(np.delete(predictions, list(MALFORMED_LINES)), model.predict(BASE))
    written = np.loadtxt(run("predict", "rows", "m", "--skip-bad-rows").out.split())
    assert written == pytest.approx(predictions, abs=1e-6, nan_ok=True)


def test_too_many_malformed_rows_raise_error(run):
    Path("rows").write_text(BASE.read_text() + "1 0:1\n" * 11)
    assert "11 of 211 rows are malformed" in run("train", "rows", "--skip-bad-rows", code=1).err


def test_fields_starting_at_ids_0_and_1_are_not_detected_as_per_field_ids(run):
    rows = (f"{row % 2} 0:{row % 5 * 2}:1 1:{row % 7 * 2 + 1}:1\n" for row in range(70))
    Path("rows").write_text("".join(rows))
    assert "start again" not in run("train", "rows", "m", "-t", 1).err
    run("export", "m", "x", "--format", "xlearn")
