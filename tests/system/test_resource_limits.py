"""Limits on virtual memory, and high descriptor numbers."""

import os
import sys

import numpy as np
import pytest
from processes import run_python

import ffmcli
from ffmcli.system.inputs import open_input

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")

LIMIT_SETUP_CODE = """
import os, resource, sys
resource.setrlimit(resource.{limit_name}, ({limit_bytes}, {limit_bytes}))
os.sched_getaffinity = lambda _: range({core_count})
from ffmcli.system import resources
resources._read_cpu_quotas = list
"""


def run_with_limit(
    code, *arguments, limit_name="RLIMIT_AS", limit_bytes=6_000_000 << 10, core_count=2
):
    prefix = LIMIT_SETUP_CODE.format(
        limit_name=limit_name, limit_bytes=limit_bytes, core_count=core_count
    )
    return run_python("-c", prefix + code, *arguments).stdout


@pytest.mark.parametrize(
    ("limit_name", "core_count"), [("RLIMIT_AS", 2), ("RLIMIT_AS", 16), ("RLIMIT_DATA", 16)]
)
def test_default_training_fits_in_6_gb_of_virtual_memory(tmp_path, limit_name, core_count):
    table, model = tmp_path / "rows.csv", tmp_path / "model"
    cells = np.random.default_rng(0).integers(0, [5, 5, 5, 5, 5, 2], (2000, 6))
    np.savetxt(table, cells, "%d", ",", header="a,b,c,d,e,y", comments="")
    code = "from ffmcli.cli.main import main; main()"
    arguments = "train", table, model, "--label", "y"
    run_with_limit(code, *arguments, limit_name=limit_name, core_count=core_count)
    expected = ffmcli.train(table, label="y", threads=core_count).predict(table)
    assert ffmcli.load(model).predict(table) == pytest.approx(expected, abs=1e-6)


def test_word_store_maps_only_used_memory_and_spills_beyond_budget():
    code = """
import numpy as np
from ffmcli.system.spill import WordStore
empty_stores = [WordStore(1 << 30) for _ in range(20)]
words = np.arange(5_000_000, dtype=np.uint32)
for memory in 1 << 30, 7_000_001, 0:
    store, copy = WordStore(memory), np.empty_like(words)
    starts = {store.reserve_words(len(chunk)): chunk for chunk in np.array_split(words, 37)}
    for start in reversed(starts):
        store.write_words(starts[start], start)
    store.read_into(copy, 0)
    print(np.array_equal(copy, words), store.has_spilled, store.in_memory_words.nbytes >> 20)
"""
    assert run_with_limit(code).splitlines() == ["True False 22", "True True 6", "True True 0"]


def test_usable_memory_excludes_reserved_address_space():
    code = """
import mmap
before = resources.get_memory_limit()
reservation = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)
print(round((before - resources.get_memory_limit()) / 2**30, 1))
"""
    assert run_with_limit(code, limit_bytes=3 << 29) == "1.0\n"


def test_64_threads_leave_most_of_the_address_space_free(monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_TEST", "512")  # glibc's limit on arenas with 64 cores
    code = """
import mmap, threading
from ffmcli.system.threads import run_concurrently
barrier = threading.Barrier(64, timeout=60)
run_concurrently(lambda _: (bytearray(10_000), barrier.wait()), range(64))
print(len(mmap.mmap(-1, 4 << 30, mmap.MAP_PRIVATE)) >> 30)
"""
    assert run_with_limit(code, core_count=64) == "4\n"


@pytest.fixture
def occupied_descriptors():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 2048:
        pytest.skip("the hard limit on descriptors is below 2,048")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    descriptors = [os.open(os.devnull, os.O_RDONLY) for _ in range(1024)]
    yield
    for descriptor in descriptors:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_pipe_with_a_descriptor_from_1024_up_is_polled(occupied_descriptors):
    read_descriptor, write_descriptor = os.pipe()
    assert read_descriptor >= 1024
    with open(read_descriptor, "rb"), open(write_descriptor, "wb", buffering=0) as writer:
        writer.write(b"1 0:1:1\n")
        with open_input(f"/dev/fd/{read_descriptor}") as stream:
            assert stream.read(6) + stream.read(100) == b"1 0:1:1\n"
            assert stream.is_writer_idle()
            writer.write(b"0")
            assert not stream.is_writer_idle()
            assert stream.read(100) == b"0"
            writer.close()
            assert not stream.is_writer_awaiting_reply()
