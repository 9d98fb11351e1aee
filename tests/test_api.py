import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import polars
import pyarrow.csv
import pytest
import scipy.sparse
from conftest import SAMPLE_DIRECTORY
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, StratifiedKFold
from synthetic import make_ragged_rows, write_rows

import ffmcli
from ffmcli.errors import DataError

FIELDS = np.repeat(np.arange(6), 5)
LABELS = np.arange(300) % 2


@pytest.fixture(scope="module")
def rows():
    return [sorted(row) for row in make_ragged_rows(300)]


@pytest.fixture(scope="module")
def dense(rows):
    matrix = np.zeros((300, 30))
    for row_index, row in enumerate(rows):
        for _, column, value in row:
            matrix[row_index, column] = value
    return matrix


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        scipy.sparse.csr_array,
        scipy.sparse.coo_matrix,
        lambda matrix: np.where(matrix, matrix, np.nan),
    ],
)
def test_array_and_libffm_text_give_equal_predictions(tmp_path, rows, dense, convert):
    text_path = write_rows(tmp_path / "a", rows)
    expected = ffmcli.train(text_path, valid=text_path, epochs=3).predict(text_path)
    model = ffmcli.train(
        convert(dense), LABELS, fields=FIELDS, valid=(convert(dense), LABELS), epochs=3
    )
    model.save(tmp_path / "m")
    assert np.array_equal(ffmcli.load(tmp_path / "m").predict(convert(dense)), expected)


@pytest.mark.parametrize("fields", [FIELDS, None])
def test_single_row_predictions_match_batch_across_threads(dense, fields):
    matrix = scipy.sparse.csr_matrix(dense)
    model = pickle.loads(pickle.dumps(ffmcli.train(matrix, LABELS, fields=fields)))
    with ThreadPoolExecutor(4) as pool:
        row_predictions = np.concatenate(list(pool.map(model.predict, matrix)))
    assert row_predictions == pytest.approx(model.predict(matrix), abs=1e-6)


def test_zeros_and_nan_in_one_row_are_missing_entries(dense):
    model = ffmcli.train(dense, LABELS, fields=FIELDS)
    assert model.predict_row([0, 1, 2], [1, 6, 11], [1, 0, np.nan]) == model.predict_row([0], [1])


@pytest.mark.parametrize("read", [pandas.read_csv, polars.read_csv, pyarrow.csv.read_csv])
def test_data_frame_and_csv_give_equal_predictions(read):
    expected = ffmcli.train(SAMPLE_DIRECTORY / "valid.csv", label="late", epochs=1).predict(
        SAMPLE_DIRECTORY / "test.csv"
    )
    model = ffmcli.train(read(SAMPLE_DIRECTORY / "valid.csv"), label="late", epochs=1)
    assert np.array_equal(model.predict(read(SAMPLE_DIRECTORY / "test.csv")), expected)


def test_weights_are_indexed_by_id_or_name():
    model = ffmcli.train(SAMPLE_DIRECTORY / "valid.csv", label="late", epochs=1, factors=3)
    row = model.feature_names.index("carrier=UA")
    for key in "carrier=UA", int(model.ids[row]):
        assert np.array_equal(model.weights(key)["latent"], model.weights()["latent"][row])
    assert model.weights("carrier=UA")["latent"].shape == (len(model.field_names), 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"labels": LABELS[1:]}, "299 labels for 300 rows"),
        ({"labels": LABELS * np.nan}, "finite"),
        ({"labels": None}, "no labels"),
        ({"weights": -LABELS}, "negative"),
        ({"fields": FIELDS[1:]}, "one for each column"),
        ({"data": np.full((300, 30), np.inf)}, "row 0: a value is infinite"),
        ({"data": np.full((300, 30), "a")}, "pass a data frame"),
        ({"valid": (np.ones((2, 3)), [0, 1])}, "3 columns"),
    ],
)
def test_invalid_array_raises_data_error(dense, overrides, message):
    with pytest.raises(DataError, match=message):
        ffmcli.train(**{"data": dense, "labels": LABELS, "fields": FIELDS, **overrides})


def test_unknown_feature_error_names_feature(dense):
    with pytest.raises(ffmcli.FfmError, match=r"^the model has no feature 'nope'"):
        ffmcli.train(dense, LABELS, epochs=1).weights("nope")


def test_predict_logs_unseen_values_and_errors_use_python_option_names(caplog):
    frame = pandas.read_csv(SAMPLE_DIRECTORY / "valid.csv")
    model = ffmcli.train(frame, label="late", epochs=1)
    with caplog.at_level("INFO", "ffmcli"):
        model.predict(pandas.read_csv(SAMPLE_DIRECTORY / "test.csv"))
    assert "new to the model: tailnum" in caplog.text
    with pytest.raises(DataError, match=r"lacks 'dest'.*a new model and `ignore='dest'`$"):
        model.predict(frame.drop(columns="dest"))


def test_evaluate_matches_command_output(run):
    data = SAMPLE_DIRECTORY / "test.csv"
    models = [
        ffmcli.train(SAMPLE_DIRECTORY / "valid.csv", label="late", epochs=1, model=model_type)
        for model_type in ("lr", "fm")
    ]
    models[0].save("a"), models[1].save("b")
    expected = json.loads(run("evaluate", data, "a", "b", "--group", "dest", "--json").out)
    assert ffmcli.evaluate(data, ["a", "b"], group="dest") == expected
    models_by_name = dict(zip("ab", models, strict=True))
    assert (
        ffmcli.evaluate(pandas.read_csv(data), models_by_name, group="dest")["best"]
        == expected["best"]
    )
    with pytest.raises(ffmcli.FfmError, match="the data, and then a model"):
        ffmcli.evaluate(models[0], data)


def test_evaluate_accepts_array_and_labels(dense):
    model = ffmcli.train(dense, LABELS, fields=FIELDS, epochs=2)
    (metrics,) = ffmcli.evaluate(dense, model, LABELS)["models"]
    assert metrics["logloss"] == pytest.approx(log_loss(LABELS, model.predict(dense)))


def test_tuned_options_reproduce_tuned_model():
    data = {"data": SAMPLE_DIRECTORY / "train.ffm", "valid": SAMPLE_DIRECTORY / "test.ffm"}
    model = ffmcli.tune(**data, trials=3)
    retrained = ffmcli.train(**data, **model.tuned_options)
    assert model.tuned_options
    assert pickle.loads(pickle.dumps(model)).tuned_options == model.tuned_options
    assert np.array_equal(retrained.predict(data["valid"]), model.predict(data["valid"]))
    with pytest.raises(ffmcli.FfmError, match="at least 1 trial"):
        ffmcli.tune(**data, trials=0)


def test_cross_validation_uses_sklearn_splitter():
    users = np.arange(600) % 30
    table = pandas.DataFrame({"user": [f"u{user}" for user in users], "y": users % 2})

    def compute_mean_logloss(**options):
        folds = ffmcli.cross_validate(table, label="y", epochs=5, **options)
        assert len(folds) == 3
        return np.mean([fold["logloss"] for fold in folds])

    assert compute_mean_logloss(folds=StratifiedKFold(3)) < 0.3  # The user determines the label.
    assert compute_mean_logloss(folds=GroupKFold(3), groups=users) > 0.68
    assert compute_mean_logloss(folds=[*GroupKFold(3).split(users, groups=users)]) > 0.68
    with pytest.raises(ffmcli.FfmError, match="cannot split the 600 rows"):
        compute_mean_logloss(folds=GroupKFold(3))
