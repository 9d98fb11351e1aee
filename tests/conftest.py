import gc
import logging
import os
import signal
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from ffmcli.cli import shell
from ffmcli.cli.main import ffmcli as ffmcli_command

ROOT = Path(__file__).parents[1]
SAMPLE_DIRECTORY = ROOT / "sample_data"
GOLDEN_DIRECTORY = ROOT / "tests" / "golden"
INPUTS_DIRECTORY = ROOT / "tests" / "inputs"
DATASETS_DIRECTORY = ROOT / "tests" / "datasets"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

gc.set_threshold(50_000)  # Compilation allocates many objects, so frequent GC is slow.
# Idle LightGBM and BLAS threads would busy-wait on a core that another test needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("NUMBA_NUM_THREADS", "1")  # no compile workers, as other tests use the cores

# A background job inherits ignored signals, which tests send to stop unbounded training runs.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    """Return a function that runs a command in-process and asserts its exit status `code`.

    The working directory is an empty temporary directory.
    """
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, code=0, command=ffmcli_command):
        capfd.readouterr()
        result = CommandResult(
            shell.execute_command(command, "ffmcli", list(map(str, arguments))), *capfd.readouterr()
        )
        assert result.code == code, result.err
        return result

    yield run_command
    logger = logging.getLogger("ffmcli")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


def start_local_cluster(worker_count):
    import distributed

    return distributed.LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    )


@pytest.fixture(scope="session")
def cluster():
    with start_local_cluster(2) as running_cluster:
        yield running_cluster


@pytest.fixture
def address(cluster):
    cluster.wait_for_workers(2)
    return cluster.scheduler_address
