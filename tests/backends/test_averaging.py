"""The running average, and the points at which large data is validated."""

import numpy as np
import pytest
from synthetic import make_interaction_labels, make_one_hot_rows, write_rows

import ffmcli
from ffmcli.training import loop


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory, rows = (
        tmp_path_factory.mktemp("data"),
        make_one_hot_rows(9000, field_count=8, cardinality=30),
    )
    labels = make_interaction_labels(rows)
    train = write_rows(directory / "train.ffm", rows[:7000], labels[:7000])
    return train, write_rows(directory / "valid.ffm", rows[7000:], labels[7000:]), labels[7000:]


def compute_loss(model, path, labels):
    predicted = model.predict(path)
    return -np.log(np.where(labels, predicted, 1 - predicted)).mean()


@pytest.mark.parametrize("keep_negatives", [1, 0.5])
@pytest.mark.parametrize("large_data_rows", [0, 10**9])
def test_undoing_update_restores_best_model(data, monkeypatch, keep_negatives, large_data_rows):
    monkeypatch.setattr(loop, "LARGE_DATA_ROWS", large_data_rows)
    model = ffmcli.train(data[0], valid=data[1], patience=0.25, keep_negatives=keep_negatives)
    record = model.trained.record
    assert record.best_point == record.history[-2]
    assert compute_loss(model, *data[1:]) == pytest.approx(
        record.best_point.valid["logloss"], abs=1e-6
    )


def test_large_data_is_validated_less_often(data, monkeypatch):
    monkeypatch.setattr(loop, "LARGE_DATA_ROWS", 0)

    def list_validated_epochs(**options):
        model = ffmcli.train(data[0], valid=data[1], **options)
        return [point.epoch for point in model.trained.record.history]

    assert list_validated_epochs(epochs=3, early_stop=False) == [1, 2, 3]
    assert list_validated_epochs()[:2] == [0.5, 1]
    assert np.diff(list_validated_epochs())[-1] == 0.25
