"""File type detection, and the checks that prevent overwriting the wrong file."""

import errno
import gzip
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from conftest import GOLDEN_DIRECTORY, INPUTS_DIRECTORY, ROOT, SAMPLE_DIRECTORY

import ffmcli
from ffmcli.cli import libffm, xlearn
from ffmcli.scoring import predictions
from ffmcli.system import file_types, outputs, resources
from ffmcli.system.file_types import MODEL, PREDICTIONS, SPARSE_ROWS, TABLE

SPARSE_PATH, CSV_PATH = INPUTS_DIRECTORY / "base.train.ffm", SAMPLE_DIRECTORY / "valid.csv"
CSV_TEXT = "y,when,price\n1,12:30,2.5\n0,13:00,3\n1,14:10,4\n"


@pytest.mark.parametrize(
    ("content", "expected_type"),
    [
        *(
            (CSV_TEXT.replace(",", delimiter), TABLE)
            for delimiter in (",", ", ", ";", "\t", "|", "::")
        ),
        ("Report\n\n" + CSV_TEXT, TABLE),
        (CSV_TEXT.encode("utf-16"), TABLE),
        (CSV_TEXT.partition("\n")[2], TABLE),
        ("user,y\na,1\nb,0\n", TABLE),
        ("1 0.5 3\n0 2 -1\n", TABLE),
        ('{"y": 1}\n', TABLE),
        (pd.DataFrame({"y": [1]}).to_parquet(), TABLE),
        *(
            ((INPUTS_DIRECTORY / f"{name}.ffm").read_bytes(), SPARSE_ROWS)
            for name in ("bom", "commas", "libsvm", "nolabel.test", "id_text")
        ),
        ("1 0:1:1", SPARSE_ROWS),
        ("0.25\n1e-05\nnan\n", PREDICTIONS),
        ('"a,b",0.25\n12:30,0.5\n', PREDICTIONS),
        *(
            ((GOLDEN_DIRECTORY / name).read_bytes(), MODEL)
            for name in ("libffm_k4.model", "libffm114_k4.model", "xl_fm.model", "xl_fm.txt")
        ),
        *(
            (text, None)
            for text in (
                "",
                "old",
                "An old note, with a comma.\nAnd more of it.\n",
                bytes(range(256)),
            )
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_file_type_is_detected_from_prefix(content, expected_type):
    assert (
        file_types.detect_file_type(content if isinstance(content, bytes) else content.encode())
        == expected_type
    )


@pytest.mark.parametrize(
    ("command", "arguments", "existing_file", "expected_hint"),
    [
        (None, ["train", CSV_PATH, "x", "--label", "late"], CSV_PATH, "-p x"),
        (None, ["train", SPARSE_PATH, "x"], "packed", "-p x"),
        (None, ["train", SPARSE_PATH, "--checkpoint", "x"], "model", "order of the arguments"),
        (None, ["tune", SPARSE_PATH, "x", "-p", SPARSE_PATH], SPARSE_PATH, "glob in quotes"),
        (None, ["export", "model", "x", "--format", "text"], CSV_PATH, "holds a table"),
        (None, ["export", "model", "x", "--format", "vectors"], "model", "holds a model"),
        (None, ["convert", CSV_PATH, "x", "--label", "late"], CSV_PATH, "glob in quotes"),
        (
            None,
            ["convert", CSV_PATH, "--label", "late", "--refit", "--schema", "x"],
            "model",
            "a model",
        ),
        (None, ["predict", SPARSE_PATH, "model", "x"], SPARSE_PATH, "holds sparse rows"),
        (None, ["predict", SPARSE_PATH, "model", "x"], "model", "order of the arguments"),
        (libffm.train, [SPARSE_PATH, "x"], SPARSE_PATH, "-p x"),
        (libffm.predict, [SPARSE_PATH, "model", "x"], CSV_PATH, "holds a table"),
        (xlearn.train, [SPARSE_PATH, "-t", "x"], SPARSE_PATH, "(-v)"),
        (xlearn.predict, [SPARSE_PATH, "model", "-o", "x"], "model", "holds a model"),
    ],
)
def test_no_command_overwrites_file_of_another_type(
    run, command, arguments, existing_file, expected_hint
):
    run("train", SPARSE_PATH, "model")
    Path("packed").write_bytes(gzip.compress(SPARSE_PATH.read_bytes()))
    shutil.copy(existing_file, "x")
    assert expected_hint in run(*arguments, code=2, **({"command": command} if command else {})).err
    assert Path("x").read_bytes() == Path(existing_file).read_bytes()


def test_every_command_overwrites_its_previous_output(run):
    commands = [
        ["train", CSV_PATH, "m", "--label", "late", "-t", 1],
        ["predict", CSV_PATH, "m", "keyed", "--id", "date"],
        ["predict", CSV_PATH, "m", "plain", "--raw"],
        ["convert", CSV_PATH, "rows", "--label", "late", "--refit"],
        ["export", "m", "text", "--format", "text"],
        ["export", "m", "vectors", "--format", "vectors"],
        ["inspect", "m", "--plot", "m.svg"],
    ]
    for command in commands * 2:
        run(*command)
    assert len(os.listdir()) == 8


def test_duplicate_output_error_names_the_duplicate_path(tmp_path):
    paths = [str(tmp_path / name) for name in ("duplicate", "duplicate", "other")]
    with pytest.raises(ffmcli.FfmError, match=r"two are named .*duplicate$"):
        outputs.check_files([], [(path, MODEL) for path in paths])


def test_model_is_updated_in_place(run):
    run("train", SPARSE_PATH, "m", "-t", 1)
    os.chmod("m", 0o640)
    run("train", SPARSE_PATH, "n", "--init-model", "m")
    run("train", SPARSE_PATH, "m", "--init-model", "m")
    assert Path("m").read_bytes() == Path("n").read_bytes()
    assert os.stat("m").st_mode & 0o777 == 0o640


def test_model_save_does_not_overwrite_table(tmp_path):
    shutil.copy(CSV_PATH, tmp_path / "x")
    with pytest.raises(ffmcli.FfmError, match="holds a table"):
        ffmcli.train(SPARSE_PATH).save(tmp_path / "x")


def test_closed_pipe_exits_silently_on_mock_windows(run, monkeypatch):
    run("train", SPARSE_PATH, "m")
    monkeypatch.setattr("ffmcli.system.outputs.sys", mock.Mock(platform="win32"))
    monkeypatch.setattr(
        predictions, "iter_with_reports", mock.Mock(side_effect=OSError(errno.EINVAL, ""))
    )
    assert run("predict", SPARSE_PATH, "m").err == ""


def test_names_outside_output_encoding_are_escaped(run):
    Path("t.csv").write_text("y,c\n" + "1,東京\n0,x\n" * 9, "utf-8")
    run("train", "t.csv", "m", "--label", "y")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": str(ROOT)}
    report = subprocess.check_output(
        [sys.executable, "-m", "ffmcli", "inspect", "m"], env=environment
    )
    assert rb"c=\u6771\u4eac" in report


def test_limits_are_read_from_mock_cgroups_v1(tmp_path, monkeypatch):
    for name, text in {
        "cgroup": "7:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job\n0::/\n",
        "memory/slurm/job/memory.limit_in_bytes": "1000000",
        "memory/slurm/job/step/memory.limit_in_bytes": str(2**63 - 4096),
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/slurm/job/cpu.cfs_quota_us": "50000",
        "cpu/slurm/job/cpu.cfs_period_us": "100000",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    for name in "_read_cpu_quotas", "_read_memory_quotas":
        monkeypatch.setattr(resources, name, getattr(resources, name).__wrapped__)
    assert (resources.get_memory_limit(), resources.get_core_count()) == (1_000_000, 1)


@pytest.mark.parametrize("members", [["[Content_Types].xml", "xl/a.xml"], ["a.csv", "b.csv"]])
def test_model_does_not_overwrite_spreadsheet_or_archive(run, members):
    Path("rows").write_text("1 0:0:1\n0 0:1:1\n")
    with zipfile.ZipFile("other", "w") as archive:
        for member in members:
            archive.writestr(member, "y,x\n1,2\n")
    assert "holds a table" in run("train", "rows", "other", code=2).err
    assert zipfile.ZipFile("other").namelist() == members
