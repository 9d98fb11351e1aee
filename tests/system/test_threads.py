"""Concurrency, failures and timeouts of the thread helpers."""

import os
import threading
import time
import weakref
from unittest import mock

import numpy as np
import pytest
from conftest import INPUTS_DIRECTORY
from processes import run_python

import ffmcli
from ffmcli.backends.cpu import updater
from ffmcli.kernels import barrier
from ffmcli.system import threads
from ffmcli.system.threads import map_ordered, run_concurrently

TIMEOUT_SECONDS = 10


def test_all_items_run_concurrently_after_many_short_calls():
    code = """
import sys, threading
from ffmcli.system.threads import run_concurrently
sys.setswitchinterval(1e-6)
for item_count in range(3, 40):
    for _ in range(100):
        run_concurrently(abs, range(2))
    barrier = threading.Barrier(item_count, timeout=20)
    indices = run_concurrently(lambda _: barrier.wait(), range(item_count))
    assert sorted(indices) == [*range(item_count)]
print(threading.active_count())
"""
    assert run_python("-c", code).stdout == "39\n"


def test_nested_calls_run_concurrently():
    thread_barrier = threading.Barrier(9, timeout=TIMEOUT_SECONDS)
    indices = run_concurrently(
        lambda _: run_concurrently(lambda _: thread_barrier.wait(), range(3)), range(3)
    )
    assert sorted(np.ravel(indices)) == list(range(9))


def test_a_thread_trains_and_loads_after_the_main_thread_has_returned(tmp_path):
    code = """
import sys, threading
import ffmcli
def train():
    threading.main_thread().join()
    ffmcli.train(sys.argv[1], threads=2).save(sys.argv[2])
    print(len(ffmcli.load(sys.argv[2]).predict(sys.argv[1])))
threading.Thread(target=train).start()
"""
    result = run_python("-c", code, INPUTS_DIRECTORY / "base.train.ffm", tmp_path / "model")
    assert result.stdout == "200\n", result.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_starts_new_workers():
    code = """
import os, signal
from ffmcli.system.threads import run_concurrently
run_concurrently(abs, range(4))
if not os.fork():
    signal.alarm(20)
    print(run_concurrently(abs, [-1, -2, -3]), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python("-c", code).stdout == "[1, 2, 3]\n"


@pytest.mark.parametrize("failing_index", [0, 1, 2])
def test_first_failure_releases_other_items_and_is_raised(failing_index):
    thread_barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)
    on_failure = mock.Mock(side_effect=thread_barrier.abort)
    with pytest.raises(ZeroDivisionError):
        run_concurrently(
            lambda i: 1 / 0 if i == failing_index else thread_barrier.wait(), range(3), on_failure
        )
    assert on_failure.call_count == 1


def test_without_on_failure_the_first_failed_item_is_raised():
    def raise_for_workers(index):
        time.sleep(0.1 * (index == 1))
        return index and {}[index]

    with pytest.raises(KeyError, match="1"):
        run_concurrently(raise_for_workers, range(3))


def test_blocked_item_does_not_delay_failure_past_timeout(monkeypatch):
    monkeypatch.setattr(threads, "_DRAIN_TIMEOUT_SECONDS", 0.1)
    release, finished = threading.Event(), []
    jobs = [int, lambda: finished.append(release.wait(TIMEOUT_SECONDS)), lambda: 1 / 0]
    with pytest.raises(ZeroDivisionError):
        run_concurrently(lambda job: job(), jobs)
    assert finished == []
    release.set()


def test_idle_workers_keep_no_item_alive():
    items = [np.zeros(1), np.zeros(1)]
    reference = weakref.ref(items[1])
    run_concurrently(len, items)
    del items
    assert reference() is None


def limit_thread_starts(monkeypatch, start_count):
    original_start, permits = threading.Thread.start, iter(range(start_count))

    def start_thread(thread):
        if next(permits, None) is None:
            raise RuntimeError("can't start new thread")
        original_start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_thread)


def test_no_item_runs_if_a_thread_cannot_start(monkeypatch):
    limit_thread_starts(monkeypatch, 1)
    started = []
    with pytest.raises(ffmcli.FfmError, match=r"cannot start a thread.*`threads`"):
        run_concurrently(started.append, range(2000))
    assert started == []


def test_map_ordered_uses_threads_that_could_start(monkeypatch):
    limit_thread_starts(monkeypatch, 1)
    assert list(map_ordered(abs, range(0, -50, -1), 4)) == list(range(50))
    with pytest.raises(ffmcli.FfmError, match="cannot start a thread"):
        list(map_ordered(abs, range(50), 4))


def test_map_ordered_raises_source_error_after_preceding_results():
    results = map_ordered(abs, (1 // (3 - index) for index in range(9)), 4)
    assert [next(results) for _ in range(3)] == [0, 0, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_ordered_raises_memory_error_of_worker():
    code = """
from unittest import mock
from ffmcli.system import threads
threads.Future = mock.Mock(side_effect=MemoryError)
try:
    list(threads.map_ordered(abs, range(9), 2))
except MemoryError:
    print("raised")
"""
    assert run_python("-c", code, timeout=20).stdout == "raised\n"


def test_training_times_out_if_a_thread_never_reaches_the_barrier(monkeypatch):
    monkeypatch.setattr(barrier, "TIMEOUT_SECONDS", 1)
    create_barrier = barrier.Barrier.from_thread_count
    monkeypatch.setattr(
        updater, "Barrier", mock.Mock(from_thread_count=lambda count: create_barrier(count + 1))
    )
    with pytest.raises(ffmcli.FfmError, match="a training thread waited 1 s"):
        ffmcli.train(INPUTS_DIRECTORY / "base.train.ffm", epochs=1, threads=1)
