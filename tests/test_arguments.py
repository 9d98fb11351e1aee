"""Common Python argument types either work or raise an error that names the type."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
from conftest import DATASETS_DIRECTORY
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ffmcli
from ffmcli.errors import UsageError
from ffmcli.sklearn import FFMClassifier

FRAME = pd.DataFrame({"user": [*"abcd"] * 100, "ad": [*"xy"] * 200})
LABELS = [0, 1, 1, 0] * 100


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("factors", np.int64(4)),
        ("l2", np.float32(0.5)),
        ("normalize", np.True_),
        ("scale", np.False_),
        ("days", np.False_),
        ("min_count", np.int64(2)),
        ("hash_bits", np.int64(8)),
        ("epochs", np.int64(2)),
        ("random_state", np.int64(1)),
        ("trees", np.int64(2)),
        ("model", np.str_("lr")),
        ("metrics", np.array(["auc"])),
        ("cross", np.array([["user", "ad"]])),
    ],
)
def test_numpy_parameter_gives_the_model_of_its_python_value(tmp_path, name, value):
    for file_name, parameter in ("numpy", value), ("python", value.tolist()):
        estimator = FFMClassifier(**{"epochs": 1, name: parameter}).fit(FRAME, LABELS)
        estimator.model_.save(tmp_path / file_name)
    assert (tmp_path / "numpy").read_bytes() == (tmp_path / "python").read_bytes()


@pytest.mark.parametrize("orient", ["records", "list"])
def test_estimator_fits_dicts(orient):
    frame = pd.read_csv(DATASETS_DIRECTORY / "full_width.csv")
    labels = frame.pop("click")
    expected = FFMClassifier().fit(frame, labels).predict_proba(frame)
    estimator = FFMClassifier().fit(frame.to_dict(orient), labels)
    assert estimator.predict_proba(frame.to_dict(orient)) == pytest.approx(expected, abs=1e-6)


class MockRelation:
    """A mock of a DuckDB relation, which has columns and an Arrow stream but no length."""

    columns = ("user", "ad", "y")

    def __arrow_c_stream__(self, requested_schema=None):
        return pa.table(FRAME.assign(y=LABELS)).__arrow_c_stream__(requested_schema)


def test_arrow_stream_is_accepted_as_table():
    expected = ffmcli.train(FRAME, LABELS).predict(FRAME)
    assert (
        ffmcli.train(MockRelation(), label="y").predict(MockRelation()).tolist()
        == expected.tolist()
    )


def test_wrong_argument_type_raises_usage_error():
    with pytest.raises(UsageError, match=r"`observer` takes .*Observer"):
        ffmcli.train(FRAME, LABELS, observer=print)
    with pytest.raises(UsageError, match="by its path, not as a BytesIO"):
        ffmcli.load(io.BytesIO())
    with pytest.raises(UsageError, match="by its path, not as a BytesIO"):
        ffmcli.train(FRAME, LABELS).save(io.BytesIO())
    with pytest.raises(UsageError, match="takes a Model or a path, not a BytesIO"):
        ffmcli.train(FRAME, LABELS, init_model=io.BytesIO())


def test_pipeline_transforms_the_validation_rows():
    X = np.random.default_rng(0).normal(50, 9, (400, 3))
    y, scaler = X[:, 0] > 50, StandardScaler().fit(X[:300])
    expected = FFMClassifier().fit(
        scaler.transform(X[:300]), y[:300], eval_set=(scaler.transform(X[300:]), y[300:])
    )
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = FFMClassifier().set_fit_request(X_val=True, y_val=True)
        pipeline = make_pipeline(StandardScaler(), estimator, transform_input=["X_val"])
        pipeline.fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    assert estimator.model_.history == expected.model_.history


def test_eval_set_without_labels_is_an_error_that_names_the_alternative():
    with pytest.raises(UsageError, match="`X_val` and `y_val`"):
        FFMClassifier().fit(FRAME, LABELS, eval_set=FRAME.to_numpy())
