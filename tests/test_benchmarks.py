import csv
import math
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from logs import make_noisy_table

from benchmarks import logs, measure, public_data, rivals, run, serving, wide, workloads
from benchmarks.compare import Case
from benchmarks.measure import FFMCLI, LIBFFM, Job, JobError, Runner

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="jobs are POSIX shell"),
]
SAMPLE = Path(__file__).parents[1] / "sample_data"


def generate_workload(directory, name, **changes):
    workload = replace(workloads.WORKLOADS[f"{name}-small"], **changes)
    id_count = workloads.write_workload(workload, directory / name)
    files = [path.read_text().splitlines() for path in workloads.get_paths(directory / name)]
    return id_count, *([line.split(" ") for line in lines] for lines in files)


def write_commands(directory, tool, content):
    directory.mkdir()
    for name in measure.COMMANDS[tool]:
        (directory / name).write_bytes(content)
    return directory


@pytest.fixture
def runner(tmp_path):
    return Runner({FFMCLI: tmp_path}, tmp_path)


def test_workload_is_determined_by_seed(tmp_path):
    assert generate_workload(tmp_path, "ragged") == generate_workload(tmp_path, "ragged")
    assert generate_workload(tmp_path, "ragged") != generate_workload(tmp_path, "ragged", seed=1)


def test_rare_and_new_values_share_an_id_in_each_field(tmp_path):
    id_count, train, valid = generate_workload(tmp_path, "plain")
    counts = Counter(entry for row in train for entry in row[1:])
    unseen = {entry for row in valid for entry in row[1:]} - set(counts)
    rare = [entry for entry, count in counts.items() if count == 1] + list(unseen)
    assert (len(train), len(valid)) == (2000, 400)
    assert len(rare) == len({entry.split(":")[0] for entry in rare})
    assert len(counts) <= id_count <= len(counts) + 16
    assert np.mean([int(row[0]) for row in train]) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    ("name", "expected_entry_count"),
    [("fields100", 100), ("entries300", 300), ("sparse300", 20), ("ragged", 13.6)],
)
def test_mean_entry_count_matches_workload(tmp_path, name, expected_entry_count):
    _, train, _ = generate_workload(tmp_path, name, row_count=500)
    assert np.mean([len(row) - 1 for row in train]) == pytest.approx(expected_entry_count, rel=0.03)


def test_ranks_follow_the_zipf_law():
    ranks = workloads.sample_zipf_ranks(np.linspace(0, 1, 100_000), np.array(50), 1.25)
    weights = np.arange(1, 51) ** -1.25
    assert np.bincount(ranks) / len(ranks) == pytest.approx(weights / weights.sum(), rel=0.04)


def test_peak_memory_excludes_parent_process(runner):
    parent_allocation = np.ones(200_000_000, np.uint8)
    assert runner.run(Job("true"), {}).megabytes < parent_allocation.nbytes / 4e6
    assert 100 < runner.run(Job("\"$PYTHON\" -c 'bytes([1]) * 10**8'"), {}).megabytes < 180


def test_run_has_setup_outputs_but_no_files_of_earlier_runs(runner, tmp_path):
    (tmp_path / "rows").write_text("1 0:0:1\n0 0:1:1\n")
    setup = "echo 0.8 0.4 > scores; touch data.bin"
    job = Job("test ! -e data.bin && touch data.bin", "cp scores out", "data", setup)
    for _ in range(2):
        result = runner.run(job, {"data": tmp_path / "rows"})
        assert result.loss == pytest.approx(-(math.log(0.8) + math.log(0.6)) / 2)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("echo broken >&2; exit 3", "exit 3: broken"),
        ("true", "no readable predictions"),
        ("echo 0.5 nan > out", "1 predictions for 2 rows"),
    ],
)
def test_failed_job_raises_job_error(runner, tmp_path, command, message):
    (tmp_path / "rows").write_text("1 0:0:1\n0 0:1:1\n")
    with pytest.raises(JobError, match=message):
        runner.run(Job(command, labels="data"), {"data": tmp_path / "rows"})


def test_find_tools_distinguishes_drop_in_scripts_from_libffm(tmp_path, monkeypatch):
    ffmcli_directory = write_commands(tmp_path / "ffmcli", FFMCLI, b"#!/usr/bin/python\n")
    libffm = write_commands(tmp_path / "libffm", LIBFFM, b"\x7fELF")
    monkeypatch.setenv("PATH", f"{ffmcli_directory}:{libffm}")
    assert measure.find_tools(ffmcli_directory, None, None) == {
        FFMCLI: ffmcli_directory,
        LIBFFM: libffm,
    }


@pytest.mark.parametrize("script", [run, wide])
def test_failed_case_is_reported_and_later_cases_run(tmp_path, monkeypatch, script):
    cases = [
        Case("bad/small", "real-small", Job("exit 4")),
        Case("good/small", "real-small", Job("true"), [Job("true", title="baseline")]),
    ]
    monkeypatch.setattr(script, "CASES", cases)
    ffmcli_directory = write_commands(tmp_path / "ffmcli", FFMCLI, b"")
    result = CliRunner().invoke(
        script.main, ["--ffmcli", str(ffmcli_directory), "--work-directory", str(tmp_path)]
    )
    rows = [line for line in result.stdout.splitlines() if "/small" in line]
    assert result.exit_code == 1
    assert "failed (exit 4)" in rows[0]
    assert "baseline" in rows[1]


def test_constants_patched_by_logs_benchmark_exist():
    assert list(logs.iter_variants(logs.TRAINING_VARIANTS | logs.UPDATE_VARIANTS))


def test_sample_is_small_and_has_one_header():
    assert sum(path.stat().st_size for path in SAMPLE.iterdir()) < 2_000_000
    tables = [
        (SAMPLE / f"{name}.csv").read_text().splitlines() for name in ("train", "valid", "test")
    ]
    (header,) = {tuple(next(csv.reader(lines))) for lines in tables}
    assert header[0] == "late"


def test_rivals_benchmark_reports_test_logloss(tmp_path):
    table = make_noisy_table(3000).rename(columns={"click": "label"})
    for split_name, rows in public_data.split_table(table, is_log=False).items():
        rows.to_csv(tmp_path / f"bank.{split_name}.csv", index=False)
    options = [
        "bank",
        "--data",
        str(tmp_path),
        "--work-directory",
        str(tmp_path),
        "--only",
        "LightGBM",
    ]
    cell = CliRunner().invoke(rivals.main, options).stdout.splitlines()[-1].split("|")[2]
    assert 0.5 < float(cell.split()[0]) < 0.62


def test_serving_benchmark_checks_onnx_on_missing_and_unseen_values(tmp_path):
    table = make_noisy_table(1500).rename(columns={"click": "label"})
    for split_name, rows in public_data.split_table(table, is_log=False).items():
        rows.to_csv(tmp_path / f"bank.{split_name}.csv", index=False)
    line = (
        CliRunner().invoke(serving.main, ["bank", "--data", str(tmp_path)]).stdout.splitlines()[-1]
    )
    assert max(map(float, line.split("|")[2:4])) < 1e-5
