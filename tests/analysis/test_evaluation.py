import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import GOLDEN_DIRECTORY, ROOT, SAMPLE_DIRECTORY
from sklearn.metrics import log_loss, roc_auc_score

import ffmcli
from ffmcli.analysis.comparison import compare_models, compute_group_auc
from ffmcli.analysis.evaluation import EvaluationResult
from ffmcli.losses.metrics import ScoredRows

TEST = SAMPLE_DIRECTORY / "test.csv"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Return the paths of three models, of which the first two share a schema."""
    directory = tmp_path_factory.mktemp("models")
    options = {"ffm": {}, "lr": {"model": "lr"}, "blind": {"ignore": ["hour", "date"]}}
    for name, model_options in options.items():
        ffmcli.train(SAMPLE_DIRECTORY / "train.csv", label="late", epochs=2, **model_options).save(
            directory / name
        )
    return [directory / name for name in options]


def run_evaluate(run, *arguments):
    return json.loads(run("evaluate", *arguments, "--json").out)


def test_metrics_match_scikit_learn(run, models):
    report, table = run_evaluate(run, TEST, *models, "--group", "dest"), pd.read_csv(TEST)
    base = log_loss(table.late, np.full(len(table), table.late.mean()))
    for path, metrics in zip(models, report["models"], strict=True):
        table["p"] = ffmcli.load(path).predict(TEST)
        two_class_groups = [rows for _, rows in table.groupby("dest") if rows.late.nunique() == 2]
        expected = {
            "logloss": log_loss(table.late, table.p),
            "auc": roc_auc_score(table.late, table.p),
            "acc": ((table.p > 0.5) == table.late).mean(),
            "group_auc": np.mean([roc_auc_score(rows.late, rows.p) for rows in two_class_groups]),
            "relative_loss": log_loss(table.late, table.p) / base,
            "mean_prediction": table.p.mean(),
        }
        assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert (report["groups"], report["groups_with_auc"]) == (
        table.dest.nunique(),
        len(two_class_groups),
    )
    assert report["best"] == str(models[0]) and report["models"][2]["differs"]
    lines = run("evaluate", TEST, *models).out.splitlines()
    assert lines[2].endswith("best") and lines[4].endswith("worse")
    assert f"{report['models'][0]['logloss']:.5f}" in lines[2]


def test_multi_block_pipe_is_shared_by_models_with_different_schemas(run, models):
    header, body = TEST.read_bytes().split(b"\n", 1)
    command = [sys.executable, "-m", "ffmcli", "evaluate", "-", *models, "--json"]
    piped = subprocess.check_output(command, input=header + b"\n" + 30 * body, cwd=ROOT)
    losses = [metrics["logloss"] for metrics in run_evaluate(run, TEST, *models)["models"]]
    assert [metrics["logloss"] for metrics in json.loads(piped)["models"]] == pytest.approx(losses)


def test_model_metrics_do_not_depend_on_other_models(run, models):
    together = run_evaluate(run, TEST, *models)["models"]
    for path, metrics in zip(models, together, strict=True):
        (alone,) = run_evaluate(run, TEST, path)["models"]
        assert alone.items() <= metrics.items()


def test_predict_and_evaluate_agree_on_soft_labels(run, tmp_path):
    lines = (GOLDEN_DIRECTORY / "test.ffm").read_text().splitlines()
    (tmp_path / "soft").write_text("".join(f"0.3 {line.split(None, 1)[1]}\n" for line in lines))
    (metrics,) = run_evaluate(run, "soft", GOLDEN_DIRECTORY / "libffm_k4.model")["models"]
    assert (
        f"{metrics['logloss']:.5f}"
        in run("predict", "soft", GOLDEN_DIRECTORY / "libffm_k4.model").err
    )


def test_weights_and_soft_labels_are_equivalent_to_repeated_rows(run, tmp_path):
    rows = [
        line.split(None, 1)[1] for line in (GOLDEN_DIRECTORY / "test.ffm").read_text().splitlines()
    ]
    rows = [f"{row} 9:{100 + index % 5}:1" for index, row in enumerate(rows)]
    soft = "".join(f"{index % 3 / 2}:{2 + index % 2 * 2} {row}\n" for index, row in enumerate(rows))
    hard = "".join(
        f"{int(index % 3 > half)} {row}\n" * (1 + index % 2)
        for index, row in enumerate(rows)
        for half in (0, 1)
    )
    (tmp_path / "soft").write_text(soft)
    (tmp_path / "hard").write_text(hard)
    actual, expected = (
        run_evaluate(run, data, GOLDEN_DIRECTORY / "libffm_k4.model", "--group", 9, "--metric=f1")[
            "models"
        ][0]
        for data in ("soft", "hard")
    )
    assert actual == pytest.approx(expected) and actual["group_auc"] is not None


def test_regression_metrics_of_xlearn_text_model(run):
    path, data = GOLDEN_DIRECTORY / "xl_ffm.txt", GOLDEN_DIRECTORY / "test_reg.ffm"
    (metrics,) = run_evaluate(run, data, path, "--task", "regression")["models"]
    labels = np.loadtxt(data, usecols=0)
    errors = ffmcli.load(path, task="regression").predict(data) - labels
    rmse = np.sqrt(np.mean(errors**2))
    expected = [rmse, np.abs(errors).mean(), rmse / labels.std()]
    assert [metrics[key] for key in ("rmse", "mae", "relative_loss")] == pytest.approx(expected)


def test_no_norm_applies_to_the_models_that_do_not_record_it(run):
    paths = [GOLDEN_DIRECTORY / "libffm_k4.model", GOLDEN_DIRECTORY / "xl_ffm_nonorm.model"]
    report = run_evaluate(run, GOLDEN_DIRECTORY / "test.ffm", *paths, "--no-norm")
    for path, metrics, flags in zip(paths, report["models"], ([], ["--no-norm"]), strict=True):
        alone = run_evaluate(run, GOLDEN_DIRECTORY / "test.ffm", path, *flags)
        assert metrics["logloss"] == alone["models"][0]["logloss"]


def test_group_auc_with_ties_weights_and_rows_in_no_group():
    random = np.random.default_rng(0)
    scores, labels, weights, groups = (random.integers(0, limit, 300) for limit in (4, 2, 3, 9))
    rows = ScoredRows("binary", 1.0 * scores, 1.0 * labels, 1.0 * weights)
    aucs = [
        roc_auc_score(labels[mask], scores[mask], sample_weight=weights[mask])
        for mask in (groups == group for group in range(1, 9))
    ]
    assert compute_group_auc(rows, groups - 1) == (pytest.approx(np.mean(aucs)), 8)


def test_false_positive_rate_is_nominal_only_with_groups():
    random, groups = np.random.default_rng(0), np.repeat(np.arange(8), 20)

    def measure_false_positive_rate(test_groups):
        count = 0
        for _ in range(400):
            scores = random.normal(size=(2, 8))[:, groups]
            rows = [
                ScoredRows("binary", model_scores, np.ones(160), np.ones(160))
                for model_scores in scores
            ]
            report = compare_models(
                EvaluationResult(dict(zip("ab", rows, strict=True)), test_groups)
            )
            count += any(metrics.get("differs") for metrics in report["models"])
        return count / 400

    assert (
        0.02 < measure_false_positive_rate(groups) < 0.08 < 0.5 < measure_false_positive_rate(None)
    )


def test_identical_model_is_within_noise_and_single_class_has_no_auc(run, tmp_path):
    (tmp_path / "copy").write_bytes((GOLDEN_DIRECTORY / "xl_ffm.model").read_bytes())
    (tmp_path / "rows").write_text("0 0:1:1 1:7:1\n" * 9)
    out = run("evaluate", "rows", GOLDEN_DIRECTORY / "xl_ffm.model", "copy").out
    assert "within noise" in out and "n/a" in out
    out = run("evaluate", "rows", GOLDEN_DIRECTORY / "xl_ffm.model", "copy", "--group", 0).out
    assert "too little data" in out


@pytest.mark.parametrize(
    ("rows", "extra_arguments", "code", "message"),
    [
        ("1 0:1:1", [GOLDEN_DIRECTORY / "xl_ffm_reg.model"], 2, "is a regression model"),
        ("0:1:1", [], 1, "no labels"),
        ("", [], 1, "no rows"),
        ("1:0 0:1:1", [], 1, "weight 0"),
        ("1 0:1:1", ["--group", "user"], 2, "field's number"),
        ("1 0:1:1", ["--group", "9" * 30], 1, "no row has a value"),
        ("1 0:1:1\n0 0:1:1 0:2:1", ["--group", 0], 1, "line 2: field 0 has several"),
    ],
)
def test_invalid_input_is_rejected(run, tmp_path, rows, extra_arguments, code, message):
    (tmp_path / "rows").write_text(rows)
    assert (
        message
        in run(
            "evaluate", "rows", GOLDEN_DIRECTORY / "xl_ffm.model", *extra_arguments, code=code
        ).err
    )


def test_models_must_share_input_format_and_labels(run, models):
    assert (
        "sparse rows"
        in run("evaluate", TEST, models[0], GOLDEN_DIRECTORY / "xl_ffm.model", code=2).err
    )
    assert "'dest'?" in run("evaluate", TEST, *models, "--group", "dets", code=1).err
    run("train", TEST, "other", "--label", "origin", "--positive", "JFK", "-t", 1)
    assert "different labels" in run("evaluate", TEST, models[0], "other", code=1).err
