"""The Dask back end, with real worker processes on the loopback interface."""

import gzip
import os
import shlex
import socket
import time
from pathlib import Path
from unittest import mock

import dask
import distributed
import numpy as np
import pytest
from conftest import SAMPLE_DIRECTORY, start_local_cluster
from logs import compute_base_rate_logloss, compute_model_logloss, make_click_log, make_noisy_table
from processes import run_python
from synthetic import make_interaction_labels, make_one_hot_rows, write_rows

import ffmcli
from ffmcli.backends.dask import connection
from ffmcli.backends.dask.input_splits import SplitSource, assign_splits
from ffmcli.backends.dask.merging import MergeParameters, Stripe, StripeDelta, merge_deltas
from ffmcli.config.messages import FfmWarning
from ffmcli.config.settings import MODELS
from ffmcli.data.inputs import Data
from ffmcli.training.progress import Observer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    directory, rows = tmp_path_factory.mktemp("cluster"), make_one_hot_rows(12_000)
    labels = make_interaction_labels(rows)
    return (
        write_rows(directory / "train", rows[:10_000], labels[:10_000]),
        write_rows(directory / "valid", rows[10_000:], labels[10_000:]),
    )


def get_best_loss(model):
    return next(iter(model.trained.record.best_point.valid.values()))


@pytest.mark.parametrize(
    "options",
    [
        *({"model": model_type} for model_type in MODELS),
        {"task": "regression"},
        {"optimizer": "ftrl"},
    ],
    ids=str,
)
def test_cluster_loss_matches_local_loss(address, clicks, options):
    local_model = ffmcli.train(clicks[0], valid=clicks[1], epochs=8, **options)
    cluster_model = ffmcli.train(clicks[0], valid=clicks[1], epochs=8, cluster=address, **options)
    assert get_best_loss(cluster_model) < get_best_loss(local_model) + 0.005


def test_local_workers_train_from_a_table_with_a_hold_out(run):
    options = ["--label", "late", "--cluster", "local:2", "--model", "lr"]
    assert (
        "22,040 rows are shared among 2"
        in run("train", SAMPLE_DIRECTORY / "train.csv", "m", *options).err
    )
    assert float(run("predict", SAMPLE_DIRECTORY / "test.csv", "m").err.split()[-1]) < 0.51
    assert os.listdir() == ["m"]


def test_killed_worker_does_not_change_weights(address, clicks):
    class WorkerKiller(Observer):
        def point(self, point):
            if point.epoch == 0.5:
                with distributed.Client(address, set_as_default=False) as client:
                    os.kill(min(client.run(os.getpid).values()), 9)

    models = [
        ffmcli.train(clicks[0], epochs=2, cluster=address, observer=observer)
        for observer in (Observer(), WorkerKiller())
    ]
    assert np.array_equal(models[0].trained.weights, models[1].trained.weights)


def test_cluster_predictions_keep_row_order(run, address, clicks):
    run("train", clicks[0], "m", "-t", 1)
    assert run("predict", clicks[0], "m", "--cluster", address) == run("predict", clicks[0], "m")
    run("train", SAMPLE_DIRECTORY / "valid.csv", "t", "--label", "late", "-t", 1)
    command = "predict", SAMPLE_DIRECTORY / "*.csv", "t", "--id", "dest"
    assert run(*command, "--cluster", address).out == run(*command).out


def test_tuning_trials_run_on_workers(run, address, clicks):
    command = run("tune", clicks[0], "m", "-p", clicks[1], "--trials", 5, "--cluster", address).out
    tuned_loss = get_best_loss(ffmcli.load("m"))
    run(*shlex.split(command)[1:])
    assert get_best_loss(ffmcli.load("m")) == pytest.approx(tuned_loss, abs=1e-4)


def test_parse_error_reports_line_number(run, address, clicks):
    Path("bad").write_text(clicks[0].read_text() + "1 0:1:x\n")
    assert "bad, line 10001: " in run("train", "bad", "--cluster", address, code=1).err


def test_unsupported_cluster_requests_are_rejected(run, address, clicks):
    for options, message in (["--optimizer", "sgd"], "sgd"), (["--l1", 1], "--l1"):
        assert message in run("train", clicks[0], "--cluster", address, *options, code=2).err
    assert "not pipes" in run("train", "-", "--cluster", address, code=2).err
    with mock.patch.object(connection, "__version__", "99"):
        assert "same version" in run("train", clicks[0], "--cluster", address, code=1).err


def test_unreachable_scheduler_is_reported(run, clicks):
    with (
        socket.socket() as closed_port,
        mock.patch.object(connection, "CONNECT_TIMEOUT_SECONDS", 0.3),
    ):
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"
        assert "no Dask scheduler" in run("train", clicks[0], "--cluster", address, code=1).err


@pytest.mark.parametrize("worker_count", [1, 3, 8])
@pytest.mark.parametrize("encode", [bytes, gzip.compress, lambda text: text.replace(b"\n", b"\r")])
def test_every_row_is_in_exactly_one_partition(tmp_path, worker_count, encode):
    (tmp_path / "a").write_bytes(encode(b"".join(b"1 0:%d:1\r\n" % index for index in range(500))))
    data = Data(tmp_path / "a")
    with mock.patch("ffmcli.data.readers.text_blocks.BLOCK_BYTES", 100):
        sources = [
            SplitSource("a", data, splits) for splits in assign_splits(data, False, worker_count)
        ]
        ids = [job().entries.ids for source in sources for job in source.iter_jobs()]
    assert sorted(np.concatenate(ids)) == list(range(500))


def test_merge_sums_steps_of_rare_features_and_averages_frequent_ones():
    before = Stripe(np.zeros((3, 16), np.float32), np.ones((3, 16), np.float32))
    after = Stripe(
        np.float32([[1], [1], [0]]) + before.weights,
        np.float32([[1e-6], [1e6], [0]]) + before.squares,
    )
    delta = StripeDelta.from_stripes(before, after)
    assert delta.lines.tolist() == [0, 1]
    parameters = MergeParameters(np.full(3, 0.2), np.ones(3, bool))
    assert merge_deltas(before, parameters, 10, delta, delta).weights[:, 0] == pytest.approx(
        [2, 1, 0], abs=0.01
    )


def test_down_sampling_keeps_predictions_calibrated(address):
    data = SAMPLE_DIRECTORY / "train.csv"
    model = ffmcli.train(data, label="late", epochs=2, keep_negatives=0.02, cluster=address)
    rate = np.loadtxt(data, delimiter=",", skiprows=1, usecols=0).mean()
    assert model.predict(data).mean() == pytest.approx(rate, rel=0.01)


def test_lost_worker_repeats_at_most_one_round(address, clicks):
    class WorkerKiller(Observer):
        def point(self, point):
            if point.epoch == 3:
                os.kill(min(client.run(os.getpid).values()), 9)

    with (
        distributed.Client(address, set_as_default=False) as client,
        distributed.get_task_stream(client) as stream,
    ):
        ffmcli.train(clicks[0], epochs=4, cluster=address, observer=WorkerKiller())
    rounds = [task for task in stream.data if str(task["key"]).startswith("train")]
    assert 2 * 16 <= len(rounds) <= 2 * 17


def test_losing_all_workers_raises_and_saves_best_model(run, clicks, monkeypatch):
    class WorkerKiller(Observer):
        def point(self, point):
            if point.epoch == 1:
                local.scale(0)
                while local.scheduler.workers:
                    time.sleep(0.05)

    monkeypatch.setattr(connection, "WORKER_TIMEOUT_SECONDS", 1)
    with (
        start_local_cluster(1) as local,
        pytest.raises(ffmcli.FfmError, match="all workers were lost"),
        pytest.warns(ffmcli.FfmWarning, match="model.rescued"),
    ):
        ffmcli.train(clicks[0], epochs=9, cluster=local.scheduler_address, observer=WorkerKiller())
    assert ffmcli.load("model.rescued").history[-1]["epoch"] == 1


def test_local_workers_need_no_certificates(run, clicks, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION", "true")
    with dask.config.set({"distributed.comm.require-encryption": True}):
        assert "Saved" in run("train", clicks[0], "-t", 1, "--cluster", "local:1").err


def test_cluster_holds_out_latest_rows_and_updates_model(address, tmp_path, caplog):
    caplog.set_level("INFO", "ffmcli")
    rows = make_click_log(40, flip_day=25)
    for name, subset in {"a": rows[:9000], "b": rows[8100:10_500], "c": rows[10_500:]}.items():
        subset.to_csv(tmp_path / name, index=False)
    model = ffmcli.train(tmp_path / "a", label="click", cluster=address, patience=1)
    assert "'time' is 2024-01-28 or later" in caplog.text
    with pytest.warns(FfmWarning, match="leaving out 900"):
        model = ffmcli.train(
            tmp_path / "b", init_model=model, valid=tmp_path / "c", retrain=True, cluster=address
        )
    assert model.trained.record.row_count == 12_000


def test_cluster_finds_duplicates_across_workers(address, tmp_path):
    (tmp_path / "parts").mkdir()
    for name in "ab":
        make_noisy_table(6000).sample(frac=1, random_state=ord(name)).to_csv(
            tmp_path / "parts" / name, index=False
        )
    model, future = (
        ffmcli.train(tmp_path / "parts", label="click", cluster=address),
        make_noisy_table(3000, 1),
    )
    assert compute_model_logloss(model, future) < compute_base_rate_logloss(future) - 0.02


def test_script_without_main_guard_runs_once(tmp_path, clicks):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, ffmcli\n"
        "print('started', flush=True)\n"
        "model = ffmcli.train(sys.argv[1], model='lr', epochs=1, cluster='local:2')\n"
        "print(len(model.predict(sys.argv[1])), __spec__)\n"
    )
    result = run_python(script, clicks[0])
    assert (result.stdout, result.stderr) == ("started\n10000 None\n", "")


def test_workers_encode_parquet(run, address, clicks):
    run("train", clicks[0], "m", "-t", 1)
    run("predict", clicks[1], "m", "alone.parquet")
    run("predict", clicks[1], "m", "cluster.parquet", "--cluster", address)
    assert Path("alone.parquet").read_bytes().startswith(b"PAR1")
    assert Path("alone.parquet").read_bytes() == Path("cluster.parquet").read_bytes()
