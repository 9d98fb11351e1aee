import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

import ffmcli
from ffmcli.sklearn import FFMClassifier, FFMRegressor

SAMPLE_WEIGHT_REASON = "a row of weight 2 takes one gradient step, but a duplicated row takes two"
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": SAMPLE_WEIGHT_REASON,
    "check_sample_weight_equivalence_on_sparse_data": SAMPLE_WEIGHT_REASON,
}


@pytest.mark.slow
@parametrize_with_checks(
    [FFMClassifier(), FFMRegressor()], expected_failed_checks=lambda _: EXPECTED_FAILURES
)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def clicks():
    """Return a table and labels that depend only on the interaction of its two columns."""
    users, items = np.random.default_rng(0).integers(6, size=(2, 3000))
    table = pd.DataFrame(
        {"user": [f"u{index}" for index in users], "item": [f"i{index}" for index in items]}
    )
    return table, np.where((users + items) % 2, "click", "skip")


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_classifier_accepts_string_frames_and_any_two_classes(clicks, convert):
    X, y = convert(clicks[0]), clicks[1]
    model = pickle.loads(pickle.dumps(FFMClassifier(epochs=5).fit(X, y)))
    assert list(model.classes_) == ["click", "skip"]
    assert np.array_equal(model.predict(X), y)
    assert np.array_equal(model.predict_proba(X)[:, 0] > 0.5, y == "click")


def test_grid_search_over_model_types_in_pipeline(clicks):
    pipeline = make_pipeline(OneHotEncoder(), FFMClassifier(epochs=5))
    search = GridSearchCV(pipeline, {"ffmclassifier__model": ["lr", "ffm", "poly2"]}, cv=2)
    linear_score, *other_scores = search.fit(*clicks).cv_results_["mean_test_score"]
    assert linear_score < 0.6 and min(other_scores) > 0.99


def test_fields_give_equal_scores_for_sparse_and_dense_input(clicks):
    X, y = OneHotEncoder().fit_transform(clicks[0]), clicks[1]
    model = FFMClassifier(fields=np.arange(12) // 6, epochs=2)
    expected = model.fit(X.toarray(), y).decision_function(X.toarray())
    assert np.array_equal(model.fit(X, y).decision_function(sparse.coo_array(X)), expected)
    assert len(model.model_.field_names) == 2


def test_categorical_option_accepts_integer_columns(clicks):
    X = clicks[0].map(lambda name: int(name[1]))
    model = FFMClassifier(categorical=["user", "item"], epochs=5).fit(X, clicks[1])
    assert model.score(X, clicks[1]) == 1


def test_numeric_frame_gives_same_scores_as_train(clicks):
    X, y = clicks[0].map(lambda name: int(name[1])), clicks[1] == "click"
    model = FFMClassifier(epochs=5).fit(X, y)
    assert np.array_equal(
        model.decision_function(X), ffmcli.train(X, y, epochs=5).predict(X, raw=True)
    )
    assert model.score(X, y) == 1
    with pytest.warns(UserWarning, match="feature names"):
        assert model.score(X.to_numpy(), y) == 1


def test_unscaled_numeric_frame_gives_high_auc():
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    assert cross_val_score(FFMClassifier(), X, y, scoring="roc_auc").mean() >= 0.99


def test_sample_weight_shifts_predictions():
    X, y = pd.DataFrame({"ad": ["a", "a", "b", "b"] * 500}), np.tile([0, 10], 1000)
    model = FFMRegressor(epochs=5).fit(X, y, sample_weight=np.tile([3, 1, 1, 3], 500))
    assert model.predict(X[1:3]) == pytest.approx([2.5, 7.5], abs=0.4)


def test_eval_set_is_used_for_validation(clicks):
    X, y = clicks
    model = FFMClassifier(epochs=2).fit(X[:2000], y[:2000], eval_set=(X[2000:], y[2000:]))
    true_class_probabilities = model.predict_proba(X[2000:])[
        np.arange(1000), (y[2000:] == "skip").astype(int)
    ]
    best_logloss = min(point["valid_logloss"] for point in model.model_.history)
    assert best_logloss == pytest.approx(-np.log(true_class_probabilities).mean(), abs=1e-5)
    with pytest.raises(ValueError, match="class 'other'"):
        model.fit(X, y, eval_set=(X[:1], ["other"]))


def test_fields_option_is_rejected_for_string_frame(clicks):
    with pytest.raises(ValueError, match="fields is for a matrix"):
        FFMClassifier(fields=[0, 1]).fit(*clicks)


@pytest.mark.slow
@pytest.mark.parametrize("input_type", ["frame", "array", "sparse"])
def test_feature_importances_match_input_columns(clicks, input_type):
    X, y = clicks[0].assign(noise=np.arange(3000) % 7, row=np.arange(3000)), clicks[1]
    informative_count = 2
    if input_type != "frame":
        X, informative_count = OneHotEncoder().fit_transform(X.iloc[:, :3]), 12
    X = X.toarray() if input_type == "array" else X
    importances = FFMClassifier(epochs=5).fit(X, y).feature_importances_
    assert importances.shape == X.shape[1:] and importances.sum() == pytest.approx(1)
    assert importances[:informative_count].min() > 3 * importances[informative_count:].max()
    assert not hasattr(FFMClassifier(), "feature_importances_")


def test_soft_labels_and_class_weights_shift_probabilities():
    X = pd.DataFrame({"ad": ["a", "b"] * 2000})
    soft_labels = np.tile([0.1, 0.3], 2000)
    hard_labels = np.where(np.random.default_rng(0).random(4000) < soft_labels, "yes", "no")

    def predict_click_rates(y, **options):
        return FFMClassifier(epochs=10, **options).fit(X, y).predict_proba(X[:2])[:, 1]

    assert predict_click_rates(soft_labels) == pytest.approx([0.1, 0.3], abs=0.01)
    assert predict_click_rates(soft_labels, class_weight="balanced") == pytest.approx(
        [4 / 13, 12 / 19], abs=0.01
    )
    assert predict_click_rates(hard_labels, class_weight={"yes": 4}) == pytest.approx(
        [4 / 13, 12 / 19], abs=0.04
    )
    with pytest.raises(ValueError, match="a dict by"):
        predict_click_rates(hard_labels, class_weight={"maybe": 2})
