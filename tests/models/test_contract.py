"""The contract tests that every model type must pass."""

import numpy as np
import oracle
import pytest
from synthetic import (
    make_interaction_labels,
    make_one_hot_rows,
    make_ragged_rows,
    make_sparse_rows,
    train_with_settings,
    write_rows,
)

import ffmcli
from ffmcli.config.settings import MODELS, OPTIMIZERS, TASKS
from ffmcli.models.registry import get_model_definition

SIZES = {
    "ffm": [{"factors": factors} for factors in (1, 4, 6)],
    "fm": [{"factors": factors} for factors in (3, 8, 20)],
    "fwfm": [{"factors": factors} for factors in (3, 20)],
    "plm": [{"regions": regions} for regions in (3, 20)],
}
DESIGNS = [
    {"model": model_type, **size} for model_type in MODELS for size in SIZES.get(model_type, [{}])
]
parametrize_designs = pytest.mark.parametrize(
    "design", DESIGNS, ids=lambda design: "-".join(map(str, design.values()))
)
parametrize_models = pytest.mark.parametrize("model_type", MODELS)
parametrize_models_and_optimizers = pytest.mark.parametrize(
    ("model_type", "optimizer"),
    [
        (model_type, optimizer)
        for model_type in MODELS
        for optimizer in OPTIMIZERS
        if optimizer != "rowwise" or get_model_definition(model_type).supports_rowwise
    ],
)


def train_on_rows(directory, rows, **options):
    """Train a model with large initial weights, so that every term affects the score."""
    labels = np.random.default_rng(0).integers(2, size=len(rows))
    data = write_rows(directory / "train.ffm", rows, labels)
    return train_with_settings(data, **{"epochs": 2, "init_scale": 1.0, **options})


@parametrize_designs
@pytest.mark.parametrize("make_rows", [make_ragged_rows, make_one_hot_rows])
@pytest.mark.parametrize(
    ("task", "normalize"),
    [("binary", True), pytest.param("regression", False, marks=pytest.mark.slow)],
)
def test_scores_match_reference_formula(tmp_path, design, make_rows, task, normalize):
    rows = make_rows(70)
    model = train_on_rows(tmp_path, rows, task=task, normalize=normalize, lr=0.05, **design)
    weights = oracle.get_weights(model)
    expected = model.trained.spec.unscale_scores(
        np.array([oracle.compute_score(model, weights, row) for row in rows])
    )
    assert model.predict(tmp_path / "train.ffm", raw=True) == pytest.approx(expected, abs=1e-4)
    assert model.predict_row(*zip(*rows[0], strict=True), raw=True) == pytest.approx(
        expected[0], abs=1e-4
    )


@pytest.mark.slow
@parametrize_designs
@pytest.mark.parametrize("make_rows", [make_ragged_rows, make_one_hot_rows, make_sparse_rows])
@pytest.mark.parametrize("task", TASKS)
def test_sgd_step_matches_finite_differences(tmp_path, design, make_rows, task):
    rows = make_rows(40, field_count=37 if make_rows is make_sparse_rows else 5)
    options = {"task": task, "optimizer": "sgd", "lr": 0.1, "l2": 0, "averaging": 1, **design}
    options |= {"bias_lr": 0.1, "linear_lr": 1}
    before = train_on_rows(tmp_path, rows, **options)
    row = max(rows, key=len)
    single_row_file = write_rows(tmp_path / "one.ffm", [row], [0.3])
    after = oracle.get_weights(
        train_with_settings(single_row_file, init_model=before, epochs=1, **options)
    )
    weights = oracle.get_weights(before)
    for name, array in weights.items():
        changed_indices = list(zip(*np.nonzero(after[name] != array), strict=True))
        sampled_indices = list(np.ndindex(array.shape))[:: array.size // 40 + 1]
        indices = changed_indices[:: len(changed_indices) // 60 + 1] + sampled_indices
        gradient = oracle.compute_numeric_gradient(before, weights, row, 0.3, name, indices)
        selection = tuple(np.transpose(indices))
        assert changed_indices
        assert (array - after[name])[selection] == pytest.approx(
            0.1 * gradient[selection], abs=2e-6
        )


@pytest.mark.slow
@parametrize_models_and_optimizers
@pytest.mark.parametrize("file_format", ["binary", "text"])
def test_saved_model_predicts_and_resumes_like_original(
    tmp_path, model_type, file_format, optimizer
):
    model = train_on_rows(tmp_path, make_ragged_rows(50), model=model_type, optimizer=optimizer)
    model.save(tmp_path / "m", file_format)
    loaded, data = ffmcli.load(tmp_path / "m"), tmp_path / "train.ffm"
    assert np.array_equal(loaded.predict(data), model.predict(data))
    resumed = [
        ffmcli.train(data, init_model=initial_model, epochs=1).predict(data)
        for initial_model in (model, loaded)
    ]
    assert resumed[0] == pytest.approx(resumed[1], abs=1e-6)


@parametrize_models
def test_empty_or_unseen_row_scores_bias(tmp_path, model_type):
    model = train_on_rows(tmp_path, make_ragged_rows(50), model=model_type)
    rows = [[], [(0, 1, 0)], [(0, 999, 1), (1, 998, 1)], [(77, 1, 1)]]
    scores = model.predict(write_rows(tmp_path / "odd.ffm", rows), raw=True)
    assert scores == pytest.approx([model.weights()["bias"][0]] * 4, abs=1e-6)


@parametrize_models
def test_unseen_field_does_not_change_predictions(tmp_path, model_type):
    rows = make_one_hot_rows(50)
    model = train_on_rows(tmp_path, rows, model=model_type)
    wider_file = write_rows(tmp_path / "wider.ffm", [[*row, (9, 3, 1e9)] for row in rows])
    assert model.predict(wider_file) == pytest.approx(
        model.predict(tmp_path / "train.ffm"), abs=1e-6
    )


@pytest.fixture(scope="module")
def planted_pair_files(tmp_path_factory):
    directory, rows = (
        tmp_path_factory.mktemp("planted"),
        make_one_hot_rows(24_000, field_count=9, cardinality=6),
    )
    labels = make_interaction_labels(rows)
    return (
        write_rows(directory / "train.ffm", rows[:20_000], labels[:20_000]),
        write_rows(directory / "valid.ffm", rows[20_000:], labels[20_000:]),
    )


@pytest.mark.slow
@parametrize_models_and_optimizers
def test_all_models_except_lr_learn_planted_pair(planted_pair_files, model_type, optimizer):
    model = ffmcli.train(
        planted_pair_files[0],
        valid=planted_pair_files[1],
        model=model_type,
        optimizer=optimizer,
        patience=5,
    )
    loss = model.trained.record.best_point.valid["logloss"]
    assert loss > 0.68 if model_type == "lr" else loss < 0.5


@parametrize_models
def test_training_is_byte_reproducible(tmp_path, planted_pair_files, model_type):
    def train_and_serialize(**options):
        ffmcli.train(planted_pair_files[0], model=model_type, epochs=2, threads=3, **options).save(
            tmp_path / "m"
        )
        return (tmp_path / "m").read_bytes()

    assert (
        train_and_serialize()
        == train_and_serialize()
        == train_and_serialize(memory=50_000)
        != train_and_serialize(seed=1)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    [model_type for model_type in MODELS if get_model_definition(model_type).needs_fields],
)
def test_sparse_row_scores_match_reference_formula(tmp_path, model_type):
    rows = make_sparse_rows(200, shared_ids=True)
    model = train_on_rows(tmp_path, rows, model=model_type)
    expected = [oracle.compute_score(model, oracle.get_weights(model), row) for row in rows]
    assert model.predict(tmp_path / "train.ffm", raw=True) == pytest.approx(expected, abs=1e-4)
