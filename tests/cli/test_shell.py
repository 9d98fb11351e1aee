"""The commands as processes: pipes, signals, exit codes and output files."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from conftest import INPUTS_DIRECTORY, ROOT, SAMPLE_DIRECTORY

import ffmcli
from ffmcli.cli import libffm, xlearn
from ffmcli.cli.main import ffmcli as ffmcli_command
from ffmcli.formats import files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's devices and shell")

BASE, TEST = INPUTS_DIRECTORY / "base.train.ffm", INPUTS_DIRECTORY / "base.test.ffm"
FFMCLI = [sys.executable, "-m", "ffmcli"]
PIPES = {
    "stdin": subprocess.PIPE,
    "stdout": subprocess.PIPE,
    "stderr": subprocess.PIPE,
    "text": True,
}


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    ffmcli.train(BASE).save("m")

    def run_script(script, code=0):
        script = f'set -o pipefail; ffmcli() {{ "{sys.executable}" -m ffmcli "$@"; }}; {script}'
        result = subprocess.run(["bash", "-c", script], capture_output=True, text=True, timeout=200)
        assert (result.returncode, "Traceback" in result.stderr) == (code, False), result.stderr
        return result

    return run_script


@pytest.mark.slow
def test_training_from_pipes_matches_training_from_files(shell):
    shell(
        f"ffmcli convert {SAMPLE_DIRECTORY}/train.csv --label late | tee rows | ffmcli train - "
        "piped -t 1"
    )
    shell("ffmcli train rows -t 1 && ffmcli train <(gzip < rows) - -t 1 > fifo")
    assert (
        Path("piped").read_bytes() == Path("rows.model").read_bytes() == Path("fifo").read_bytes()
    )


@pytest.mark.slow
def test_closed_output_pipe_exits_without_error(shell):
    result = shell("(yes '0:1:1 1:5:1' || true) | ffmcli predict - m | head -2")
    assert (len(result.stdout.split()), result.stderr) == (2, "")


def test_predict_reads_model_from_pipe(shell):
    assert (
        shell(f"gzip < m | ffmcli predict {TEST} -").stdout
        == shell(f"ffmcli predict {TEST} m").stdout
    )


def test_predict_flushes_output_after_each_input_line(shell):
    expected = ffmcli.load("m").predict(TEST)
    with subprocess.Popen([*FFMCLI, "predict", "-", "m"], **PIPES) as process:
        for line, prediction in zip(TEST.read_text().splitlines(), expected, strict=True):
            print(line, file=process.stdin, flush=True)
            assert float(process.stdout.readline()) == pytest.approx(prediction, rel=1e-6)
    assert process.returncode == 0


@pytest.mark.parametrize(("signal_number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_signal_saves_best_model_without_overwriting_existing_file(shell, signal_number, code):
    original_bytes = Path("m").read_bytes()
    unbounded_options = ["-t", "100000000", "--patience", "100000000", "--json"]
    with subprocess.Popen(
        [*FFMCLI, "train", BASE, "m", "-p", TEST, *unbounded_options], **PIPES
    ) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
        assert "m.interrupted" in process.communicate()[1]
    assert (process.returncode, sorted(os.listdir())) == (code, ["m", "m.interrupted"])
    assert Path("m").read_bytes() == original_bytes
    assert len(ffmcli.load("m.interrupted").predict(TEST)) == 20


def test_failed_write_preserves_existing_file(shell):
    original_bytes = Path("m").read_bytes()
    assert "cannot write m" in shell(f"ulimit -f 1; ffmcli train {BASE} m --seed 1", 1).stderr
    assert (os.listdir(), Path("m").read_bytes()) == (["m"], original_bytes)
    assert "No space left" in shell(f"ffmcli predict {TEST} m > /dev/full", 1).stderr


def test_output_to_symlink_fifo_or_device_does_not_replace_it(shell):
    shell(f"ln -s real link; ffmcli predict {TEST} m link; ffmcli predict {TEST} m /dev/null")
    shell(f"mkfifo fifo; cat fifo > copy & ffmcli predict {TEST} m fifo; wait")
    assert Path("link").is_symlink()
    assert Path("fifo").is_fifo()
    assert Path("real").read_text() == Path("copy").read_text() != ""


@pytest.mark.parametrize(
    ("arguments", "code", "expected_message"),
    [
        ("train missing", 1, "missing: no such file"),
        ("predict data missing", 1, "missing: no such file"),
        ("predict m data", 1, "order of the arguments"),
        ("train m new", 1, "is not text"),
        ("train data no/directory/m", 1, "cannot write no/directory/m"),
        ("train data .", 1, "not of a directory"),
        ("train data data", 2, "also an input"),
        ("predict data m ./m", 2, "also an input"),
        ("train data -k 0", 2, "--factors must be"),
        ("train data --metric mape", 2, "does not suit"),
        ("train data --l1 1 --optimizer sgd", 2, "--l1 needs"),
        ("train data --memory lots", 2, "not a size"),
        ("train data --ignore a", 2, "--label"),
        ("train data --cv 3 -p data", 2, "contradict"),
        ("train - -p -", 2, "only one input"),
        ("predict data m --raw --sign", 2, "contradict"),
        ("predict data m --id user", 2, "not trained from a table"),
        ("tune data", 2, "-p"),
    ],
)
def test_failed_command_reports_error_and_leaves_files_unchanged(
    run, arguments, code, expected_message
):
    shutil.copy(BASE, "data")
    run("train", "data", "m")
    original_files = {name: Path(name).read_bytes() for name in os.listdir()}
    assert expected_message in run(*arguments.split(), code=code).err
    assert {name: Path(name).read_bytes() for name in os.listdir()} == original_files


def test_raw_sign_and_id_outputs_are_consistent(run):
    run("train", SAMPLE_DIRECTORY / "train.csv", "m", "--label", "late", "-t", 1)
    outputs = (
        run("predict", SAMPLE_DIRECTORY / "test.csv", "m", *flags).out.split()
        for flags in (["--raw"], ["--sign"], ["--id", "dest"])
    )
    rows = (SAMPLE_DIRECTORY / "test.csv").read_text().split()[1:]
    for row, score, sign, keyed_line in zip(rows, *outputs, strict=True):
        key, probability = keyed_line.split(",")
        assert key == row.split(",")[-2]
        assert int(sign) == (float(score) > 0) == (float(probability) > 0.5)


def test_id_column_escapes_spreadsheet_formulas(run):
    Path("a.csv").write_text('key,a,y\n=1+1,x,1\n-xK3,z,0\n"b,c",x,1\n')
    run("train", "a.csv", "m", "--label", "y", "--ignore", "key")
    lines = run("predict", "a.csv", "m", "--id", "key").out.splitlines()
    assert [line.rpartition(",")[0] for line in lines] == ["'=1+1", "-xK3", '"b,c"']


def test_help_and_usage_errors_import_no_numba(shell):
    for arguments, code in ("--help", 0), ("train --help", 0), (f"train {BASE} -k 0", 2):
        import_log = shell(f"{sys.executable} -X importtime -m ffmcli {arguments}", code).stderr
        assert "click" in import_log
        assert "numba" not in import_log
        assert "numpy" not in import_log


def test_sparse_text_imports_no_pyarrow_and_second_run_uses_kernel_cache(shell):
    script = (
        "import logging, sys, ffmcli; logging.basicConfig(level='INFO'); "
        f"ffmcli.train('{BASE}').predict('{TEST}'); assert 'pyarrow' not in sys.modules"
    )
    shell(f'{sys.executable} -c "{script}"')
    assert "Compiling" not in shell(f'{sys.executable} -c "{script}"').stderr


@pytest.mark.slow
def test_concurrent_processes_share_empty_cache_without_home_or_user(shell):
    setup = "unset HOME USER LOGNAME NUMBA_CACHE_DIR; export XDG_CACHE_HOME=/proc/none TMPDIR=$PWD"
    export = "ffmcli export --format text m"
    shell(f"{setup}; {export} a & {export} b && wait $! && cmp a b")
    (cache,) = Path().glob("ffmcli-*")
    assert cache.stat().st_mode & 0o777 == 0o700
    assert any(cache.glob("*/*"))


@pytest.mark.parametrize(
    ("command", "arguments", "file_format"),
    [
        (ffmcli_command, ["train", BASE, "m"], "binary"),
        (ffmcli_command, ["tune", BASE, "m", "-p", TEST, "--trials", 1], "binary"),
        (libffm.train, [BASE, "m"], "libffm"),
        (xlearn.train, [BASE, "-m", "m"], "xlearn"),
    ],
)
def test_interrupt_during_save_writes_recovery_model(run, command, arguments, file_format):
    def write_with_interrupt(model, file):
        if not interrupted:
            interrupted.append(file.write(b"half"))
            raise KeyboardInterrupt
        write(model, file)

    interrupted, (check, write) = [], files._WRITERS[file_format]
    with mock.patch.dict(files._WRITERS, {file_format: (check, write_with_interrupt)}):
        assert "m.interrupted" in run(*arguments, command=command, code=130).err
    assert os.listdir() == ["m.interrupted"]
    assert len(ffmcli.load("m.interrupted").predict(TEST)) == 20


def test_bash_completion_lists_options(shell):
    variables = "COMP_WORDS='ffmcli train --fac' COMP_CWORD=2"
    assert shell(f"_FFMCLI_COMPLETE=bash_complete {variables} ffmcli").stdout == "plain,--factors\n"


@pytest.mark.slow
def test_corrupt_or_stale_kernel_cache_is_rebuilt(shell):
    shutil.copytree(ROOT / "ffmcli", "ffmcli", ignore=shutil.ignore_patterns("__pycache__"))
    command = f"NUMBA_CACHE_DIR=cache ffmcli predict {TEST} m"
    expected = shell(command).stdout
    files = sorted(Path("cache").glob("*/*/*"))
    contents = [path.read_bytes() for path in files]
    for index, (path, content) in enumerate(zip(files, contents, strict=True)):
        flipped = content[:999] + bytes(byte ^ 1 for byte in content[999:1999]) + content[1999:]
        path.write_bytes([flipped, content[:500], contents[0]][index % 3])
    assert shell(command).stdout == expected
    with open("ffmcli/config/limits.py", "a") as file:
        file.write("MAX_ROW_ENTRIES = 2\n")
    assert "more than 2 entries" in shell(command, 1).stderr


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("train a.csv -o m", "positional arguments: ffmcli train DATA [MODEL]"),
        ("predict a.csv --model m", "positional arguments: ffmcli predict DATA MODEL [OUT]"),
        ("train a.csv m --target y", "Use --label."),
        ("train a.csv m --learning_rate 1", "Use -r/--lr."),
        ("train a.csv --model clicks.model", "--model is the model type"),
        ("train a.csv --model=xgboost", "is not one of 'ffm'"),
        ("train a.csv b.csv m --label y", "To validate on b.csv, put -p before it"),
        ("train a.csv b.csv --label y", "To validate on it, give -p b.csv"),
        ("train a.csv m --lable y", "--label"),
    ],
)
def test_common_usage_error_prints_hint(run, tmp_path, line, hint):
    for name in "a.csv", "b.csv":
        (tmp_path / name).write_text("y,x\n1,a\n0,b\n")
    assert hint in run(*line.split(), code=2).err


def test_help_lists_basic_options_first(run):
    sections = run("train", "--help").out.partition("To start with:\n")[2].split("\n\n")
    assert sections[0].split()[0] == "--label" and "--valid" in sections[0]
    assert max(section.count("\n  -") for section in sections) < 12
