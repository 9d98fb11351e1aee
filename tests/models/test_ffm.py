"""Tests of the two FFM kernels and of the choice between them."""

import numpy as np
import pytest
from synthetic import make_one_hot_rows, make_sparse_rows, train_with_settings, write_rows

import ffmcli
from ffmcli.models import ffm


def get_kernel_type(model):
    return type(model.trained.layout.create_scorer(model.trained.weights).unit_kernel)


def test_kernel_choice_depends_on_row_sparsity(tmp_path):
    for rows, expected_kernel in (
        (make_sparse_rows(99), ffm.PairKernel),
        (make_one_hot_rows(99, field_count=37), ffm.TileKernel),
    ):
        assert (
            get_kernel_type(ffmcli.train(write_rows(tmp_path / "a.ffm", rows), epochs=1))
            is expected_kernel
        )


@pytest.mark.slow
@pytest.mark.parametrize("has_shared_ids", [False, True])
@pytest.mark.parametrize("optimizer", ["adagrad", "ftrl"])
def test_both_kernels_train_the_same_model(tmp_path, monkeypatch, has_shared_ids, optimizer):
    data = write_rows(tmp_path / "a.ffm", make_sparse_rows(600, shared_ids=has_shared_ids) * 10)
    options = {"optimizer": optimizer, "epochs": 2, "threads": 3, "factors": 6}
    pair_predictions = ffmcli.train(data, **options).predict(data)
    assert np.array_equal(pair_predictions, ffmcli.train(data, **options).predict(data))
    monkeypatch.setattr(ffm, "_MIN_QUAD_OCCUPANCY", 0)
    tile_model = ffmcli.train(data, **options)
    assert get_kernel_type(tile_model) is ffm.TileKernel
    assert tile_model.predict(data) == pytest.approx(
        pair_predictions, abs=0.03 if has_shared_ids else 0.002
    )


@pytest.mark.parametrize("preset_name", ["libffm", "xlearn"])
def test_compat_file_preserves_scores_of_sparse_rows(tmp_path, preset_name):
    data = write_rows(tmp_path / "a.ffm", make_sparse_rows(300))
    model = train_with_settings(data, dialect=preset_name, epochs=2)
    model.save(tmp_path / "m", preset_name)
    assert ffmcli.load(tmp_path / "m").predict(data) == pytest.approx(model.predict(data), abs=1e-6)


def test_sparse_model_resumes_on_dense_rows(tmp_path):
    sparse = write_rows(tmp_path / "a.ffm", make_sparse_rows(50))
    initial_model = train_with_settings(sparse, epochs=2, averaging=1)
    dense = write_rows(tmp_path / "b.ffm", make_one_hot_rows(500, field_count=37))
    resumed_model = ffmcli.train(dense, init_model=initial_model, lr=1e-9)
    assert get_kernel_type(resumed_model) is ffm.TileKernel
    assert resumed_model.predict(sparse) == pytest.approx(initial_model.predict(sparse), abs=1e-5)


def test_training_on_many_fields_logs_cost_estimate(caplog):
    rng = np.random.default_rng(0)
    rows, labels = rng.random((2000, 600)), rng.integers(2, size=2000)

    def interrupt_on_cost_note(record):
        if "for each epoch" in record.getMessage():
            raise InterruptedError(record.getMessage())

    caplog.set_level("INFO", "ffmcli")
    caplog.handler.addFilter(interrupt_on_cost_note)
    with pytest.raises(InterruptedError, match="about 600 fields"):
        ffmcli.train(rows, labels=labels, epochs=1, threads=1)
    caplog.handler.removeFilter(interrupt_on_cost_note)


def test_score_does_not_depend_on_other_rows(tmp_path):
    rows = make_one_hot_rows(200, field_count=9)
    model = ffmcli.train(write_rows(tmp_path / "a.ffm", rows), epochs=2)
    mixed = [row if index % 7 else row[1:] for index, row in enumerate(rows)]
    scores = model.predict(write_rows(tmp_path / "b.ffm", mixed), raw=True)
    assert scores.tolist() == [
        model.predict_row(*zip(*row, strict=True), raw=True) for row in mixed
    ]
