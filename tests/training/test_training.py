"""Training: early stopping, threads, calibration, warm starts, errors and metrics."""

import json
from unittest import mock

import numpy as np
import pytest
from conftest import GOLDEN_DIRECTORY, SAMPLE_DIRECTORY
from sklearn import metrics
from synthetic import make_interaction_labels, make_one_hot_rows, write_rows

import ffmcli
from ffmcli.config.settings import MODELS
from ffmcli.errors import DataError, DivergedError, UsageError
from ffmcli.losses.binary import compute_probabilities
from ffmcli.losses.metrics import ScoredRows


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    """Return the paths of training rows, validation rows, and training rows sorted by label."""
    directory, rows = (
        tmp_path_factory.mktemp("clicks"),
        make_one_hot_rows(50_000, field_count=10, cardinality=20),
    )
    labels = np.array(make_interaction_labels(rows)) * (np.arange(len(rows)) % 3 == 0)
    order = np.argsort(labels[:40_000], kind="stable")
    return (
        write_rows(directory / "train", rows[:40_000], labels[:40_000]),
        write_rows(directory / "valid", rows[40_000:], labels[40_000:]),
        write_rows(directory / "sorted", [rows[index] for index in order], labels[order]),
    )


def compute_loss(model, path):
    return metrics.log_loss(np.loadtxt(path, usecols=0), model.predict(path))


def test_early_stopping_keeps_best_point(run, clicks):
    result = run("train", clicks[0], "m", "-p", clicks[1], "--json")
    *points, last = map(json.loads, result.out.splitlines())
    best = min(points, key=lambda point: point["valid_logloss"])
    assert last["best_epoch"] == best["epoch"] < points[-1]["epoch"]
    assert compute_loss(ffmcli.load("m"), clicks[1]) == pytest.approx(
        best["valid_logloss"], abs=1e-6
    )
    assert len([line for line in result.err.splitlines() if line[0] == " "]) == np.ceil(
        points[-1]["epoch"]
    )


def test_early_stopping_uses_first_metric(clicks):
    model = ffmcli.train(clicks[0], valid=clicks[1], metrics=["auc", "f1"])
    assert model.trained.record.best_point.valid["auc"] == max(
        point["valid_auc"] for point in model.history
    )


def test_epochs_are_exact_without_early_stopping(clicks):
    assert ffmcli.train(clicks[0], epochs=7).trained.record.rows_seen == 7 * 40_000
    model = ffmcli.train(clicks[0], valid=clicks[1], epochs=7, early_stop=False)
    assert compute_loss(model, clicks[1]) == pytest.approx(
        model.history[-1]["valid_logloss"], abs=1e-6
    )


def test_hold_out_chooses_epochs_for_training_on_all_rows(run, clicks):
    assert "the last 10% of the rows" in run("train", clicks[0], "m").err
    record = ffmcli.load("m").trained.record
    assert record.rows_seen == 40_000 * record.best_point.epoch
    assert "No validation" not in run("train", GOLDEN_DIRECTORY / "train.ffm").err


def test_sorted_file_larger_than_memory_trains_as_well_as_shuffled(clicks):
    with mock.patch("ffmcli.data.windows._SEGMENTS_PER_WINDOW", 16):
        losses = [
            compute_loss(ffmcli.train(clicks[index], epochs=3, memory="100K"), clicks[1])
            for index in (0, 2)
        ]
    assert losses[1] < losses[0] + 0.003


def test_down_sampling_keeps_predictions_calibrated(clicks):
    model = ffmcli.train(clicks[0], valid=clicks[1], keep_negatives=0.3)
    rate = np.loadtxt(clicks[0], usecols=0).mean()
    assert model.predict(clicks[0]).mean() == pytest.approx(rate, rel=0.01)
    assert model.trained.record.rows_seen < 0.5 * 40_000 * model.history[-1]["epoch"]


def test_row_weights_are_equivalent_to_repeated_rows(tmp_path):
    (tmp_path / "a").write_text("1:30 0:1:1\n0:10 0:1:1\n1:0 0:2:1\n0:10 0:2:1\n1:10 0:2:1\n" * 200)
    model = ffmcli.train(tmp_path / "a", model="lr", epochs=20)
    assert model.predict(tmp_path / "a")[[0, 2]] == pytest.approx([0.75, 0.5], abs=0.02)


def test_rare_and_unseen_ids_share_field_fallback(tmp_path):
    rows = [
        [(0, index % 2, 1), (1, 100 + index if index % 4 == 0 else 7, 1)] for index in range(400)
    ]
    data = write_rows(tmp_path / "a", rows, [int(index % 4 == 0) for index in range(400)])
    ffmcli.train(data, min_count=2).save(tmp_path / "m")
    model = ffmcli.load(tmp_path / "m")
    assert sorted(model.feature_names) == ["0:0", "0:1", "1:7", "field 1 (rare)"]
    assert model.predict_row([0, 1], [0, 9999]) == model.predict_row([0, 1], [0, 104]) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["lr", "ffm", "poly2"])
def test_l1_produces_exact_zeros_and_smaller_file(tmp_path, model_type):
    for name, l1 in ("dense", 0), ("sparse", 1):
        model = ffmcli.train(
            SAMPLE_DIRECTORY / "train.ffm", model=model_type, optimizer="ftrl", l1=l1, epochs=2
        )
        model.save(tmp_path / name)
    assert (model.weights()["linear"] == 0).mean() > 0.5
    assert (tmp_path / "sparse").stat().st_size < (tmp_path / "dense").stat().st_size / 2
    test = SAMPLE_DIRECTORY / "test.ffm"
    assert ffmcli.load(tmp_path / "sparse").predict(test) == pytest.approx(
        model.predict(test), abs=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize(("offset", "unit"), [(3e5, 1e5), (0, 1e-4)])
def test_regression_works_in_any_unit(tmp_path, model_type, offset, unit):
    rows = make_one_hot_rows(2000)
    labels = np.array([offset + unit * (row[0][1] - row[1][1] % 2) for row in rows])
    data = write_rows(tmp_path / "a", rows, labels)
    predicted = ffmcli.train(data, model=model_type, task="regression").predict(data)
    assert metrics.r2_score(labels, predicted) > 0.98


@pytest.mark.parametrize("optimizer", ["adagrad", "ftrl"])
def test_warm_start_matches_uninterrupted_training(clicks, optimizer):
    uninterrupted = ffmcli.train(clicks[0], epochs=4, optimizer=optimizer)
    half = ffmcli.train(clicks[0], epochs=2, optimizer=optimizer)
    resumed = ffmcli.train(clicks[0], epochs=2, init_model=half)
    assert compute_loss(resumed, clicks[1]) == pytest.approx(
        compute_loss(uninterrupted, clicks[1]), abs=0.001
    )


@pytest.mark.parametrize("model_type", MODELS)
def test_warm_start_adds_ids_and_fields_and_keeps_old_weights(tmp_path, model_type):
    old = write_rows(
        tmp_path / "old", [[*row, (4, 90, 50)] for row in make_one_hot_rows(200, field_count=4)]
    )
    rows = [
        [(0, 500 + index % 2, 1), (9, 600 + index % 2, 1), (4, 91, 7000)] for index in range(200)
    ]
    new = write_rows(tmp_path / "new", rows)
    before = ffmcli.train(old, model=model_type)
    before.trained.unaveraged_weights = None  # so that untouched weights stay exactly as they are
    after = ffmcli.train(new, init_model=before, epochs=10)
    assert metrics.roc_auc_score(np.arange(200) % 2, after.predict(new)) == 1
    assert after.trained.features.scales[4] == before.trained.features.scales[4] > 0
    for name, weights in before.weights(3).items():
        old_slice = tuple(map(slice, weights.shape))
        assert after.weights(3)[name][old_slice] == pytest.approx(weights, abs=1e-7)


@pytest.mark.parametrize(
    "option",
    ["-k 3", "--model fm", "--task regression", "--no-norm", "--no-scale", "--optimizer ftrl"],
)
def test_warm_start_rejects_conflicting_option(run, option):
    run("train", GOLDEN_DIRECTORY / "train.ffm", "m")
    result = run(
        "train", GOLDEN_DIRECTORY / "train.ffm", "n", "--init-model", "m", *option.split(), code=2
    )
    assert "contradicts" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["libffm_k6.model", "libffm114_k4.model", "xl_fm_ftrl.model", "xl_ffm.txt"]
)
def test_libffm_and_xlearn_models_can_be_warm_started(name):
    before, data = ffmcli.load(GOLDEN_DIRECTORY / name), GOLDEN_DIRECTORY / "train.ffm"
    gain = compute_loss(before, data) - compute_loss(ffmcli.train(data, init_model=before), data)
    assert 0 < gain < 0.1


def test_cross_validation_reports_mean_and_standard_deviation(run, tmp_path, clicks):
    result = run("train", clicks[0], "--cv", 3, "-t", 3, "--metric", "auc", "--json")
    *points, summary = map(json.loads, result.out.splitlines())
    folds = [point["valid_auc"] for point in points if point["epoch"] == 3]
    assert len(set(folds)) == 3
    assert (summary["mean_auc"], summary["std_auc"]) == pytest.approx(
        (np.mean(folds), np.std(folds, ddof=1))
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"lr": 1e30}, {"lr": 50, "optimizer": "sgd", "task": "regression"}]
)
def test_divergence_error_suggests_remedy(options):
    with pytest.raises(DivergedError, match="lower the learning rate"):
        ffmcli.train(GOLDEN_DIRECTORY / "train.ffm", **options)


def test_overflowing_row_raises_instead_of_returning_nan():
    model = ffmcli.train(GOLDEN_DIRECTORY / "train.ffm", normalize=False, scale=False)
    with pytest.raises(DataError, match="too large"):
        model.predict_row([0, 1, 2], [1, 8, 18], 1e30)


def test_model_larger_than_memory_is_rejected_before_allocation(tmp_path):
    data = write_rows(tmp_path / "a", make_one_hot_rows(300, field_count=1000, cardinality=1000))
    with pytest.raises(DataError, match=r"needs [\d.]+ TB.* may take 85%.*smaller `factors`"):
        ffmcli.train(data, factors=1024)


@pytest.mark.parametrize(
    "options", [{"factors": 0}, {"lr": float("nan")}, {"epochs": 0}, {"k": 4}, {"averaging": 1}]
)
def test_invalid_setting_is_rejected(options):
    with pytest.raises(UsageError):
        ffmcli.train(GOLDEN_DIRECTORY / "train.ffm", **options)


@pytest.mark.parametrize("weighted", [False, True])
def test_metrics_agree_with_scikit_learn(weighted):
    random = np.random.default_rng(0)
    scores = random.normal(size=5000).round(1)  # with ties
    labels = (random.random(5000) < compute_probabilities(scores)).astype(float)
    weights = random.exponential(size=5000) if weighted else np.ones(5000)
    binary = ScoredRows("binary", scores, labels, weights)
    regression = ScoredRows("regression", scores, scores + random.normal(size=5000), weights)
    for rows, name, reference, predicted in [
        (binary, "logloss", metrics.log_loss, compute_probabilities(scores)),
        (binary, "auc", metrics.roc_auc_score, scores),
        (binary, "acc", metrics.accuracy_score, scores > 0),
        (binary, "prec", metrics.precision_score, scores > 0),
        (binary, "recall", metrics.recall_score, scores > 0),
        (binary, "f1", metrics.f1_score, scores > 0),
        (regression, "rmse", metrics.root_mean_squared_error, scores),
        (regression, "mae", metrics.mean_absolute_error, scores),
        (regression, "mape", metrics.mean_absolute_percentage_error, scores),
    ]:
        expected = reference(rows.labels, predicted, sample_weight=weights)
        assert rows.compute_metrics([name]) == {name: pytest.approx(expected, abs=1e-9)}
