"""An interrupted or failed training keeps its best model, and can resume from a checkpoint."""

import errno
import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from conftest import INPUTS_DIRECTORY, ROOT, SAMPLE_DIRECTORY

import ffmcli
from ffmcli.errors import ModelFileError, UsageError
from ffmcli.training import checkpoint
from ffmcli.training.progress import Observer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals"),
]

BASE, TEST, ENDLESS_EPOCHS = (
    INPUTS_DIRECTORY / "base.train.ffm",
    INPUTS_DIRECTORY / "base.test.ffm",
    10**8,
)
PRINTING_OBSERVER = "type('Printing', (Observer,), {'point': lambda *_: print(1, flush=True)})()"
FRONTENDS = {
    "-t": ["-m", "ffmcli", "train", BASE, "m", "-t", ENDLESS_EPOCHS, "--json"],
    "no early stop": [
        "-m",
        "ffmcli",
        "train",
        BASE,
        "m",
        "-t",
        ENDLESS_EPOCHS,
        "--json",
        "-p",
        TEST,
        "--no-early-stop",
    ],
    "ffm-train": [
        "-c",
        "from ffmcli.cli.libffm import *; train_main()",
        "-t",
        ENDLESS_EPOCHS,
        BASE,
        "m",
    ],
    "xlearn_train": [
        "-c",
        "from ffmcli.cli.xlearn import *; train_main()",
        BASE,
        "-e",
        ENDLESS_EPOCHS,
        "-m",
        "m",
    ],
    "xlearn": [
        "-uc",
        f"import ffmcli.xlearn as xl; m = xl.create_fm(); m.setTrain('{BASE}'); "
        f"m.fit(dict(epoch={ENDLESS_EPOCHS}), 'm')",
    ],
    "python": [
        "-c",
        "import ffmcli; from ffmcli.training.progress import Observer; "
        f"ffmcli.train('{BASE}', epochs={ENDLESS_EPOCHS}, observer={PRINTING_OBSERVER})",
    ],
}


@pytest.fixture
def start_python(run):
    def start_process(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **pipes)

    return start_process


def compute_loss(path):
    predicted, labels = ffmcli.load(path).predict(BASE), np.loadtxt(BASE, usecols=0)
    return -np.log(np.where(labels > 0, predicted, 1 - predicted)).mean()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("frontend", FRONTENDS)
def test_signal_saves_best_model_with_output_permissions(start_python, frontend, signal_number):
    Path("m").touch(0o600)
    with start_python(*FRONTENDS[frontend]) as process:
        for _ in range(20):
            process.stdout.readline()
        process.send_signal(signal_number)
        message = process.communicate()[1]
    recovered_path = Path("model.interrupted" if frontend == "python" else "m.interrupted")
    assert f"so far is in {recovered_path}" in message
    assert process.returncode == (
        -signal_number if frontend in ("python", "xlearn") else 128 + signal_number
    )
    assert compute_loss(recovered_path) < 0.65
    assert (stat.S_IMODE(recovered_path.stat().st_mode), Path("m").read_bytes()) == (0o600, b"")


def test_training_finishes_after_stdout_is_closed(start_python):
    with start_python("-m", "ffmcli", "train", BASE, "m", "-t", 2000, "--json") as process:
        process.stdout.close()
    assert (process.returncode, ffmcli.load("m").history[-1]["epoch"]) == (0, 2000)


@pytest.mark.parametrize("busy_paths", [("m",), ("m", "m.rescued")])
def test_model_is_saved_elsewhere_if_output_cannot_be_replaced(
    run, tmp_path, monkeypatch, busy_paths
):
    def replace(source, target, replace=os.replace):
        if target in map(os.path.realpath, busy_paths):
            raise OSError(errno.EBUSY, "Device or resource busy")
        replace(source, target)

    run("train", BASE, "expected")
    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    warning, error = run("train", BASE, "m", "--quiet", code=1).err.splitlines()
    assert "cannot write m: Device or resource busy" in error
    assert Path(warning.split()[-1]).read_bytes() == Path("expected").read_bytes()


class SimulatedCrash(Exception):
    pass


class CrashingObserver(Observer):
    def __init__(self, point_count):
        self.remaining_points = point_count

    def point(self, point):
        self.remaining_points -= 1
        if not self.remaining_points:
            raise SimulatedCrash


@pytest.fixture
def checkpoint_every_point(monkeypatch):
    monkeypatch.setattr(checkpoint, "_MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "_INTERVAL_PER_WRITE_SECOND", 0)


@pytest.mark.usefixtures("run", "checkpoint_every_point")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"valid": SAMPLE_DIRECTORY / "test.ffm"},
        {"epochs": 3, "model": "poly2", "l1": 0.2},
        {"valid": SAMPLE_DIRECTORY / "test.ffm", "l1": 0.1, "keep_negatives": 0.5},
        {"epochs": 3, "init_model": "initial"},
    ],
    ids=str,
)
def test_repeatedly_resumed_training_produces_identical_model(options):
    data = SAMPLE_DIRECTORY / "train.ffm"
    ffmcli.train(SAMPLE_DIRECTORY / "test.ffm", epochs=1).save("initial")
    ffmcli.train(data, **options).save("expected")
    crash_count = 0
    while crash_count < 100:
        try:
            ffmcli.train(data, checkpoint="c", observer=CrashingObserver(5), **options).save("m")
            break
        except SimulatedCrash:
            crash_count += 1
    assert 2 <= crash_count < 99
    assert Path("m").read_bytes() == Path("expected").read_bytes()
    assert not Path("c").exists()


@pytest.mark.parametrize(
    "command",
    [
        ["train", "-t", 300],
        ["train", "--cv", 9, "-t", 30],
        ["tune", "-p", SAMPLE_DIRECTORY / "test.ffm", "--trials", 15],
    ],
)
def test_checkpoint_survives_sigkill(run, start_python, command):
    arguments = [command[0], SAMPLE_DIRECTORY / "train.ffm", "m", *command[1:]]
    expected, model = run(*arguments).out, Path("m").read_bytes()
    with start_python("-m", "ffmcli", *arguments, "--checkpoint", "c", "--quiet") as process:
        while process.poll() is None and not Path("c").exists():
            time.sleep(0.002)
        process.kill()
    Path("m").unlink()
    result = run(*arguments, "--checkpoint", "c")
    assert "Resuming from the checkpoint c" in result.err
    assert (result.out, Path("m").read_bytes(), os.listdir()) == (expected, model, ["m"])


@pytest.mark.usefixtures("run")
def test_mismatched_or_damaged_checkpoint_is_rejected():
    with pytest.raises(SimulatedCrash):
        ffmcli.train(BASE, checkpoint="c", observer=CrashingObserver(1))
    other_data = INPUTS_DIRECTORY / "label_half.ffm"
    for data, options in (other_data, {}), (BASE, {"seed": 1}), (BASE, {"crosses": False}):
        with pytest.raises(UsageError, match="other data, other settings"):
            ffmcli.train(data, checkpoint="c", **options)
    content = Path("c").read_bytes()
    for replacement in bytes([content[2000] ^ 1]), b"":
        Path("c").write_bytes(content[:2000] + replacement + content[2001:])
        with pytest.raises(ModelFileError, match="damaged"):
            ffmcli.train(BASE, checkpoint="c")


def test_output_is_synced_before_it_replaces_old_file(run):
    run("train", BASE, "m")
    with mock.patch("os.fsync") as fsync, mock.patch("os.replace") as replace:
        calls = mock.Mock()
        calls.attach_mock(fsync, "fsync")
        calls.attach_mock(replace, "replace")
        run("train", BASE, "m")
    assert [call[0] for call in calls.mock_calls] == ["fsync", "replace"]
