"""Tests of the numba target, the cache key and compilation in several processes."""

import io
import json
import logging
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import pytest
from conftest import ROOT
from processes import run_python

from ffmcli.cli import shell
from ffmcli.kernels import parallel, signatures
from ffmcli.kernels.cache import get_cache_directory
from ffmcli.kernels.codegen import select_instruction_set
from ffmcli.kernels.jit import bind_first_signature
from ffmcli.kernels.target import KernelDispatcher
from ffmcli.models.base.tensors import is_all_finite

SSE4 = "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3"
AVX2 = f"{SSE4},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"
AVX512 = f"{AVX2},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"
JOB = signatures.Job("sparse file", "libffm ffm binary adagrad")
# A module with small kernels, which logs the process that compiles each.
KERNELS_MODULE = """
import os, sys
from numba import types
from ffmcli.kernels import cache, parallel, signatures
from ffmcli.kernels.jit import kernel

@kernel
def add_one(value):
    return value + 1

def save_overload(*arguments, save=cache.KernelCache.save_overload):
    with open("compiled.log", "a") as log:
        print(os.getpid(), arguments[1][0], file=log)
    save(*arguments)

cache.KernelCache.save_overload = save_overload
TYPES = "int8", "int16", "int32", "int64", "float32", "float64"
parallel.list_records = lambda job: [
    ["small:deleted_kernel"], ["small:add_one", "none"], *(["small:add_one", t] for t in TYPES)
]
parallel.get_core_count = lambda: 2
parallel._WORKER_SCRIPT = f"import small; {parallel._WORKER_SCRIPT}"
JOB = signatures.Job("input", "model")
"""


@pytest.fixture
def start_script(tmp_path, monkeypatch):
    """Return a function that starts a script with the module `small` and an empty cache."""
    monkeypatch.chdir(tmp_path)
    Path("small.py").write_text(KERNELS_MODULE)
    environment = {"NUMBA_CACHE_DIR": "cache", "NUMBA_NUM_THREADS": "2", "PYTHONPATH": str(ROOT)}
    processes = []

    def start_process(script):
        command = sys.executable, "-c", f"from small import *\n{script}"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, env=os.environ | environment, **pipes))
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


def read_compile_log():
    """Return the process id and the argument type of each compilation."""
    path = Path("compiled.log")
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("host_features", "cpu_name", "cpu_features", "expected"),
    [
        (f"{AVX512},+avx512bf16,+sse4a", None, None, ("x86-64-v4", AVX512)),
        (f"{AVX2},+avx512f,-avx512vl", None, None, ("x86-64-v3", AVX2)),
        (f"{AVX2},+sha,+sse4a", None, None, ("x86-64-v3", AVX2)),
        (AVX512.replace("+fma", "-fma"), None, None, ("x86-64-v2", SSE4)),
        ("+neon,+sve", None, None, ("generic", "")),
        (AVX512, "x86-64-v3", None, ("x86-64-v3", AVX2)),
        (AVX512, "generic", "", ("generic", "")),
        (AVX512, "haswell", "+avx2", ("haswell", "+avx2")),
    ],
)
def test_instruction_set_selection(host_features, cpu_name, cpu_features, expected):
    with mock.patch.multiple(numba.config, CPU_NAME=cpu_name, CPU_FEATURES=cpu_features):
        assert select_instruction_set(host_features) == expected


@pytest.mark.slow
def test_cache_directory_depends_on_instruction_set_but_not_on_processor_model(monkeypatch):
    def get_directory(model, features):
        return run_python(
            "-c",
            "from llvmlite import binding; from numba.core import codegen; "
            f"binding.get_host_cpu_name = lambda: {model!r}; "
            f"codegen.get_host_cpu_features = lambda: {features!r}; "
            "from ffmcli.kernels import cache; print(cache.get_cache_directory())",
        ).stdout

    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    directory = get_directory("znver2", f"{AVX2},+sse4a")
    assert get_directory("haswell", AVX2) == directory != get_directory("znver4", AVX512)


@pytest.mark.slow
def test_user_functions_compile_for_host_between_kernels():
    def compute_minimum(values):
        return min(values[0], values[-1]) + np.float32(values[1]).view(np.int32)

    values = np.arange(3.0)
    for compile_function in (KernelDispatcher, numba.njit) * 2:
        assert compile_function(compute_minimum)(values) == compute_minimum(values)
    user_function = numba.njit(lambda values: np.sort(-values).sum() + len("text"))
    assert user_function(values) == 1
    assert not user_function.targetctx.codegen().magic_tuple()[1].startswith("x86-64-v")


def test_kernel_indexes_like_python_and_rejects_other_types_when_bound():
    @KernelDispatcher
    def swap_elements(arrays, index):
        first, second = arrays
        first[index], second[0] = second[0], first[index]
        return first[index], index < 0

    first, second, swap = (
        np.arange(3.0),
        np.array([7], np.int32),
        bind_first_signature(swap_elements),
    )
    assert swap((first, second), -2) == (7.0, True)
    assert (first.tolist(), second.tolist()) == ([0, 7, 2], [1])
    for arrays in (first,), (first, first), (first, None):
        with pytest.raises(TypeError, match="swap_elements takes other types"):
            swap(arrays, 0)


def test_kernel_is_pickled_by_reference():
    assert pickle.loads(pickle.dumps(is_all_finite)) is is_all_finite


def test_unrecorded_job_gets_records_common_to_its_input_type():
    common = signatures.list_records(JOB._replace(model_settings="other"))
    assert 0 < len(common) < len(signatures.list_records(JOB))
    assert all(record in signatures.list_records(JOB) for record in common)
    assert signatures.list_records(signatures.Job("", "")) == []


@pytest.mark.slow
def test_recorded_signatures_are_current_and_name_cached_kernels(tmp_path):
    run_python(ROOT / "tests" / "signatures.py", tmp_path / "current.json", timeout=900)
    records = json.loads(signatures.SIGNATURES_PATH.read_bytes())["records"]
    current_records = json.loads((tmp_path / "current.json").read_bytes())["records"]
    assert records == current_records, "run `make signatures`"
    for kernel, signature in map(signatures.decode_record, records):
        assert kernel._cache.get_path(signature) in get_cache_directory().iterdir()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exception", "kill"])
def test_worker_compiles_job_and_ends_with_it(start_script, ending):
    # The worker stays alive after its last kernel, so that only the parent can end it.
    process = start_script(
        "parallel._WORKER_SCRIPT = parallel._WORKER_SCRIPT.replace('small;', 'small, time; '\n"
        "    'p = small.parallel; step = p._compile_next_task; '\n"
        "    'p._compile_next_task = lambda tasks: step(tasks) or time.sleep(999);')\n"
        "try:\n"
        "    with parallel.compile_in_parallel(JOB):\n"
        "        assert add_one(1) == 2\n"
        "        input()\n"
        "        assert add_one(0.5) == 1.5\n"
        "        raise KeyboardInterrupt\n"
        "except KeyboardInterrupt:\n"
        "    print('interrupted', flush=True)\n"
        "    input()"
    )
    wait_until(lambda: len(read_compile_log()) == 6)
    (worker_id,) = {process_id for process_id, _ in read_compile_log()} - {str(process.pid)}
    assert is_running(worker_id)
    if ending == "kill":
        process.kill()
    else:
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "interrupted\n"
    wait_until(lambda: not is_running(worker_id))
    assert len({name for _, name in read_compile_log()}) == len(read_compile_log()) == 6


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["compile", "kill", "timeout"])
def test_process_compiles_other_kernels_while_its_kernel_is_locked(start_script, ending):
    owner = start_script(
        "with cache.try_lock(add_one._cache.get_path((types.int64,))):\n"
        "    print('locked', flush=True); input(); add_one(1)"
    )
    assert owner.stdout.readline() == "locked\n"
    waiter = start_script(
        f"parallel._LOCK_TIMEOUT_SECONDS = {0 if ending == 'timeout' else 999}\n"
        "parallel.get_core_count = lambda: 1\n"
        "with parallel.compile_in_parallel(JOB): print(add_one(1))"
    )
    if ending != "timeout":
        wait_until(lambda: len(read_compile_log()) == 5)
        owner.kill() if ending == "kill" else owner.communicate("\n")
    assert waiter.communicate()[0] == "2\n"
    expected_id = (owner if ending == "compile" else waiter).pid
    assert [int(owner_id) for owner_id, name in read_compile_log() if name == "int64"] == [
        expected_id
    ]


@pytest.mark.slow
@pytest.mark.parametrize("cache_state", ["warm", "unwritable"])
def test_no_worker_starts_unless_it_can_help(start_script, cache_state):
    if cache_state == "warm":
        assert start_script("add_one(1)").wait() == 0
    else:
        Path("cache").touch()
    process = start_script(
        "parallel.subprocess = None; cache.tempfile.tempdir = 'cache'\n"
        "with parallel.compile_in_parallel(JOB): print(add_one(1))"
    )
    assert process.communicate()[0] == "2\n"


@pytest.mark.parametrize(
    ("is_terminal", "level", "is_shown"),
    [(True, logging.INFO, True), (False, logging.INFO, False), (True, logging.WARNING, False)],
)
def test_progress_is_shown_on_terminal_unless_quiet(run, is_terminal, level, is_shown):
    run("--help")  # installs the handler
    shell.log.setLevel(level)
    stream, plan = io.StringIO(), parallel._Plan(None)
    stream.isatty = lambda: is_terminal
    plan.tasks = [mock.Mock(**{"is_done.return_value": index == 0}) for index in range(4)]
    with mock.patch("sys.stderr", stream):
        plan.complete_task(plan.tasks[1])
    assert ("compiling:  25%" in stream.getvalue()) == is_shown
    assert stream.getvalue().split("\r")[-1] == ""
