"""AdaGrad with one accumulator for each feature."""

import numpy as np
import oracle
import pytest
from synthetic import (
    make_interaction_labels,
    make_one_hot_rows,
    make_ragged_rows,
    train_with_settings,
    write_rows,
)

import ffmcli
from ffmcli.errors import UsageError


def read_accumulators(model):
    return model.trained.layout.tensors["linear"].read_rows(model.trained.state["rowwise"])


@pytest.fixture
def data(tmp_path):
    rows = make_one_hot_rows(3000, field_count=9)
    return write_rows(tmp_path / "train.ffm", rows, make_interaction_labels(rows))


@pytest.mark.parametrize("make_rows", [make_one_hot_rows, make_ragged_rows])
def test_step_matches_formula(tmp_path, make_rows):
    rows, lr, l2 = make_rows(40, field_count=5), 0.3, 0.01
    options = {"lr": lr, "l2": l2, "averaging": 1, "init_scale": 1.0, "factors": 6, "epochs": 1}
    before = train_with_settings(write_rows(tmp_path / "a.ffm", rows), **options)
    row = max(rows, key=len)
    after = train_with_settings(
        write_rows(tmp_path / "b.ffm", [row], [0.3]), init_model=before, **options
    )

    weights, features = oracle.get_weights(before), after.trained.features
    latent, row_norm = weights["latent"], np.linalg.norm([value for _, _, value in row])
    sums, squared_values = np.zeros((5, 5, 6)), np.zeros(len(latent))
    for field, feature_id, value in row:
        feature = features.ids.tolist().index(feature_id)
        sums[features.fields.tolist().index(field)] += latent[feature] * value / row_norm
        squared_values[feature] = (value / row_norm) ** 2
    score_gradient = oracle.sigmoid(oracle.compute_score(before, weights, row)) - 0.3
    mean_square = (sums**2).sum() / (features.field_densities.sum() * 5 * 6)
    expected_accumulators = (
        read_accumulators(before) + score_gradient**2 * squared_values * mean_square
    )
    assert read_accumulators(after) == pytest.approx(expected_accumulators, rel=1e-5)

    gradient = oracle.compute_numeric_gradient(
        before, weights, row, 0.3, "latent", np.ndindex(latent.shape)
    )
    gradient = np.where(abs(gradient) > 1e-9, gradient + l2 * latent, 0)
    step = lr * gradient / (np.sqrt(expected_accumulators) + lr * l2)[:, None, None]
    assert latent - after.weights()["latent"] == pytest.approx(step, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("task", ["binary", "regression"])
@pytest.mark.parametrize("lr", [0.005, 2, 5])
@pytest.mark.parametrize("l2", [0, 1])
def test_training_converges_across_tuning_range(data, task, lr, l2):
    model = ffmcli.train(data, task=task, lr=lr, l2=l2, epochs=3, valid=data, early_stop=False)
    assert np.isfinite(model.predict(data)).all()


def test_rowwise_file_is_about_half_the_size(tmp_path):
    data = write_rows(tmp_path / "a.ffm", make_one_hot_rows(2000, field_count=20, cardinality=50))
    for name in "rowwise", "adagrad":
        train_with_settings(data, optimizer=name, epochs=1, averaging=1).save(tmp_path / name)
    assert (tmp_path / "rowwise").stat().st_size < 0.53 * (tmp_path / "adagrad").stat().st_size


def test_warm_start_keeps_optimizer(data):
    for name, state in ("rowwise", {"adagrad", "rowwise"}), ("adagrad", {"adagrad"}):
        first = ffmcli.train(data, optimizer=name, epochs=1)
        assert ffmcli.train(data, init_model=first).trained.state.keys() == state


def test_adagrad_initializes_each_weight_from_feature_accumulator(data):
    first = ffmcli.train(data, epochs=1)
    second = ffmcli.train(data, init_model=first, optimizer="adagrad", epochs=1).trained
    squares = second.layout.tensors["latent"].read_rows(second.state["adagrad"])
    assert (squares >= 0.99 * read_accumulators(first)[:, None, None]).all()


def test_unsupported_model_type_is_rejected(data):
    with pytest.raises(UsageError, match="has no"):
        ffmcli.train(data, model="lr", optimizer="rowwise")
