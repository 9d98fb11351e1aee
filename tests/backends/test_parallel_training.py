"""Batches, tasks and threads of the CPU back end."""

from itertools import cycle
from unittest import mock

import numpy as np
import pytest
from synthetic import (
    make_interaction_labels,
    make_one_hot_rows,
    make_ragged_rows,
    make_sparse_rows,
    write_rows,
)

import ffmcli
from ffmcli.backends.cpu.batch_sizes import BatchSizes
from ffmcli.backends.cpu.thread_tuner import ThreadTuner
from ffmcli.config.settings import MODELS


def train_on_threads(data, thread_counts, **options):
    """Train as on a large machine, with the next of `thread_counts` in each call of the kernel."""
    calls = cycle((count, 700) for count in thread_counts)
    with (
        mock.patch.object(ThreadTuner, "plan_next_call", side_effect=calls),
        mock.patch("ffmcli.system.resources.get_core_count", return_value=max(thread_counts)),
        mock.patch("ffmcli.backends.cpu.updater._MIN_THREAD_COST", 1e-9),
        mock.patch("ffmcli.backends.cpu.batch_sizes._MIN_BATCH_COUNT", 4),
        mock.patch("ffmcli.data.windows._SEGMENTS_PER_WINDOW", 2),
    ):
        return ffmcli.train(data, epochs=2, **options)


def assert_independent_of_threads(directory, rows, **options):
    labels = np.random.default_rng(0).integers(2, size=len(rows))
    data = write_rows(directory / "train.ffm", rows, labels)
    expected = train_on_threads(data, [1], **options)
    for thread_counts in [2], [16], [3, 1, 5]:
        model = train_on_threads(data, thread_counts, **options)
        assert np.array_equal(model.predict(data), expected.predict(data))
        assert model.history[-1]["train_loss"] == expected.history[-1]["train_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("has_shared_ids", [False, True])
def test_model_does_not_depend_on_thread_count(tmp_path, model_type, has_shared_ids):
    rows = make_ragged_rows(500, field_count=13, shared_ids=has_shared_ids) * 3
    assert_independent_of_threads(tmp_path, rows, model=model_type)


def test_one_hot_ffm_does_not_depend_on_thread_count(tmp_path):
    assert_independent_of_threads(tmp_path, make_one_hot_rows(1500, field_count=22))


@pytest.mark.slow
@pytest.mark.parametrize("has_shared_ids", [False, True])
def test_sparse_ffm_does_not_depend_on_thread_count(tmp_path, has_shared_ids):
    assert_independent_of_threads(tmp_path, make_sparse_rows(1500, shared_ids=has_shared_ids))


def test_batches_cover_rows_and_grow_with_square_root():
    batches = np.array(BatchSizes(300, step_gain=2.0).list_batches(7, 1_000_007, 0))
    sizes, rows_seen = np.diff(batches).ravel(), batches[:, 0] - 7
    assert batches[0].tolist() == [7, 8] and batches[-1, 1] == 1_000_007
    assert np.array_equal(batches[1:, 0], batches[:-1, 1])
    assert (sizes <= np.maximum(np.sqrt(rows_seen) / 2, 1)).all() and sizes.max() == 300


def test_thread_tuner_converges_to_fastest_thread_count():
    with mock.patch("time.perf_counter", return_value=0.0) as clock:
        tuner, seconds_by_thread_count = ThreadTuner(4), {4: 0, 2: 0, 1: 0}
        while clock.return_value < 10:
            thread_count, rows = tuner.plan_next_call()
            seconds = rows * {4: 3e-6, 2: 1e-6, 1: 2e-6}[thread_count]
            clock.return_value += seconds
            seconds_by_thread_count[thread_count] += seconds
            tuner.record_duration(rows, seconds)
    assert seconds_by_thread_count[2] > 9.5


@pytest.mark.parametrize("options", [{}, {"lr": 2.0}, {"normalize": False}])
@pytest.mark.slow
def test_batches_of_frequent_features_do_not_raise_the_loss(tmp_path, options):
    rows = make_one_hot_rows(35_000, field_count=12, cardinality=2)
    labels = make_interaction_labels(rows)
    data = write_rows(tmp_path / "train.ffm", rows[5000:], labels[5000:])
    valid = write_rows(tmp_path / "valid.ffm", rows[:5000], labels[:5000])

    def compute_loss():
        return ffmcli.train(data, valid=valid, epochs=2, **options).history[-1]["valid_logloss"]

    batch_loss = compute_loss()
    with mock.patch.object(BatchSizes, "from_model", return_value=BatchSizes(1, 1.0)):
        assert batch_loss == pytest.approx(compute_loss(), abs=0.001)
