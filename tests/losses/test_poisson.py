"""The Poisson task through every interface, on counts with known rates."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import mean_poisson_deviance

import ffmcli
from ffmcli.errors import DataError, ModelFileError, UsageError
from ffmcli.sklearn import FFMRegressor

pytestmark = pytest.mark.slow
COLUMNS = ["store", "product"]
OPTIONS = {"label": "units", "task": "poisson", "crosses": False}


def make_sales(row_count, seed=0, scale=1.0):
    """Return a table of counts, and the expected count of each row."""
    store_effects, product_effects = np.random.default_rng(0).normal(0, 0.7, (2, 8))
    generator = np.random.default_rng(seed)
    stores, products = generator.integers(8, size=(2, row_count))
    rates = scale * np.exp(store_effects[stores] + product_effects[products] + (stores == products))
    columns = {"store": [f"s{i}" for i in stores], "product": [f"p{i}" for i in products]}
    return pd.DataFrame(columns | {"units": generator.poisson(rates)}), rates


def compute_excess_deviance(predictions, rates):
    """Return the deviance from `rates`, as a fraction of that of their mean."""
    baseline = mean_poisson_deviance(rates, np.full(len(rates), rates.mean()))
    return mean_poisson_deviance(rates, predictions) / baseline


@pytest.fixture(scope="module")
def model():
    return ffmcli.train(make_sales(20_000)[0], **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.3, 1, 30, 1e5])
def test_defaults_recover_rates_of_any_scale(scale):
    model = ffmcli.train(make_sales(20_000, scale=scale)[0], **OPTIONS)
    table, rates = make_sales(1000, seed=1, scale=scale)
    assert compute_excess_deviance(model.predict(table), rates) < 0.1


def test_evaluation_reports_sklearn_deviance(model):
    table, _ = make_sales(1000, seed=1)
    report = ffmcli.evaluate(table, model)
    deviance = mean_poisson_deviance(table["units"], model.predict(table))
    constant = np.full(len(table), table["units"].mean())
    assert report["models"][0]["deviance"] == pytest.approx(deviance, rel=1e-5)
    assert report["base_loss"] == pytest.approx(mean_poisson_deviance(table["units"], constant))
    assert report["models"][0]["calibration_slope"] == pytest.approx(1, abs=0.05)


def test_dicts_explanations_and_onnx_match_predictions(model, tmp_path):
    table = make_sales(50, seed=1)[0][COLUMNS]
    expected = pytest.approx(model.predict(table), rel=1e-5)
    assert np.ravel([model.predict(row) for row in table.to_dict("records")]) == expected
    assert np.exp(sum(model.explain(table).values())) == expected
    model.save(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs = {name: table[name].to_numpy(object) for name in COLUMNS}
    assert session.run(["prediction"], inputs)[0] == expected


def test_update_follows_higher_rates(model):
    updated = ffmcli.train(make_sales(20_000, seed=2, scale=2)[0], init_model=model, epochs=4)
    table, rates = make_sales(1000, seed=1, scale=2)
    assert updated.predict(table).mean() == pytest.approx(rates.mean(), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"trees": 5}, {"blend": [{"share": 1}, {"share": 1, "factors": 4}]}, {"crosses": True}],
    ids=lambda options: next(iter(options)),
)
def test_trees_blends_and_crosses_recover_rates(options):
    model = ffmcli.train(make_sales(10_000)[0], **OPTIONS | options)
    table, rates = make_sales(1000, seed=1)
    assert compute_excess_deviance(model.predict(table), rates) < 0.1


def test_tuning_recovers_rates():
    model = ffmcli.tune(make_sales(5000)[0], trials=3, **OPTIONS)
    table, rates = make_sales(1000, seed=1)
    assert compute_excess_deviance(model.predict(table), rates) < 0.1


def test_commands_write_expected_counts(run):
    make_sales(5000)[0].to_csv("train.csv", index=False)
    table, rates = make_sales(500, seed=1)
    table.to_csv("test.csv", index=False)
    run("train", "train.csv", "model", "--label", "units", "--task", "poisson")
    run("predict", "test.csv", "model", "predictions")
    assert compute_excess_deviance(np.loadtxt("predictions"), rates) < 0.1
    assert json.loads(run("evaluate", "test.csv", "model", "--json").out)["task"] == "poisson"
    assert "deviance" in run("evaluate", "test.csv", "model", "--plot", "plot.png").out


def test_estimator_predicts_expected_counts():
    training, (table, rates) = make_sales(5000)[0], make_sales(500, seed=1)
    estimator = FFMRegressor(task="poisson").fit(training[COLUMNS], training["units"])
    assert compute_excess_deviance(estimator.predict(table[COLUMNS]), rates) < 0.1
    with pytest.raises(UsageError, match="FFMClassifier"):
        FFMRegressor(task="binary").fit(training[COLUMNS], training["units"] > 0)


def test_negative_label_is_an_error():
    table, _ = make_sales(100)
    table.loc[7, "units"] = -1
    with pytest.raises(DataError, match="not a count"):
        ffmcli.train(table, **OPTIONS)


@pytest.mark.parametrize("file_format", ["libffm", "xlearn", "xlearn-text"])
def test_formats_without_poisson_loss_are_refused(tmp_path, file_format):
    model = ffmcli.train(np.eye(4), np.arange(4), task="poisson", epochs=1)
    with pytest.raises(ModelFileError):
        model.save(tmp_path / "model", file_format)
