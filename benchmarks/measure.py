"""Measurement of the wall time, peak memory and loss of a command in a subprocess.

A job is a POSIX shell command. It runs in a temporary directory with symlinks to its inputs, so no
run can reuse the cache files or models of an earlier one.
"""

import os
import platform
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple

import click
import numpy as np

from ffmcli.system.resources import get_core_count

FFMCLI, LIBFFM, XLEARN = "ffmcli", "libffm", "xLearn"
COMMANDS = {LIBFFM: ["ffm-train", "ffm-predict"], XLEARN: ["xlearn_train", "xlearn_predict"]}
COMMANDS[FFMCLI] = ["ffmcli", *COMMANDS[LIBFFM], *COMMANDS[XLEARN]]
TIMEOUT_SECONDS = 900
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024

# A child's ru_maxrss starts at its parent's size, so the parent must be a bare interpreter.
LAUNCHER = """
import os, sys, time
start = time.perf_counter()
child = os.posix_spawn("/bin/sh", ["sh", "-c", sys.argv[1]], os.environ)
_, status, usage = os.wait4(child, 0)
with open(".usage", "w") as file:
    print(time.perf_counter() - start, usage.ru_maxrss, status, file=file)
"""


@dataclass(frozen=True)
class Job:
    command: str  # The timed command. It may use $THREADS, $PYTHON and $BENCHMARKS.
    score_command: str = ""  # Runs after `command` and writes predictions to the file `out`.
    labels: str = ""  # The input file with the labels for `out`. If empty, no loss is computed.
    setup: str = ""  # Runs once before `command`. Its output files become inputs.
    tool: str = FFMCLI  # The tool that provides the commands.
    title: str = ""  # The name in result tables; the default is `tool`.


class Result(NamedTuple):
    seconds: float
    megabytes: float
    loss: float | None


class JobError(Exception):
    """A job failed, timed out or wrote invalid predictions."""


@dataclass
class Runner:
    tools: dict[str, Path]  # The directory of each tool's executables.
    scratch_directory: Path

    def __post_init__(self) -> None:
        self.setup_outputs: dict[tuple, dict[str, Path]] = {}

    def run(self, job: Job, inputs: dict[str, Path], threads: int = 1) -> Result:
        """Run `job`. `inputs` maps the file names that it uses to their paths."""
        inputs = inputs | self.run_setup(job, inputs)
        with TemporaryDirectory(dir=self.scratch_directory) as name:
            directory = link_inputs(Path(name), inputs)
            result = self.run_shell(job.command, job.tool, directory, threads)
            if job.score_command:
                self.run_shell(job.score_command, job.tool, directory, threads)
            if job.labels:
                return result._replace(loss=compute_loss(directory / "out", inputs[job.labels]))
            return result

    def run_setup(self, job: Job, inputs: dict[str, Path]) -> dict[str, Path]:
        key = (job.setup, job.tool, *inputs.values())
        if job.setup and key not in self.setup_outputs:
            directory = link_inputs(Path(mkdtemp(dir=self.scratch_directory)), inputs)
            self.run_shell(job.setup, job.tool, directory, threads=1)
            outputs = [path for path in directory.glob("[!.]*") if path.suffix != ".bin"]
            self.setup_outputs[key] = {
                path.name: path for path in outputs if path.name not in inputs
            }
        return self.setup_outputs.get(key, {})

    def run_shell(self, command: str, tool: str, directory: Path, threads: int) -> Result:
        python = self.tools[FFMCLI] / "python"
        environment = {
            "PATH": f"{self.tools[tool]}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "THREADS": str(threads),
            "PYTHON": str(python) if python.exists() else sys.executable,
            "BENCHMARKS": str(Path(__file__).resolve().parent),
            "USER": "benchmark",  # xLearn aborts without one
        }
        with (directory / ".log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", LAUNCHER, command],
                cwd=directory,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            process.wait(TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise JobError(f"timed out after {TIMEOUT_SECONDS} s") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        seconds, peak_rss, status = (directory / ".usage").read_text().split()
        if exit_code := os.waitstatus_to_exitcode(int(status)):
            lines = (directory / ".log").read_text(errors="replace").strip().splitlines()
            raise JobError(": ".join([f"exit {exit_code}", *lines[-1:]]))
        return Result(float(seconds), int(peak_rss) * MAXRSS_UNIT / 1e6, None)


def link_inputs(directory: Path, inputs: dict[str, Path]) -> Path:
    for name, path in inputs.items():
        (directory / name).symlink_to(path.resolve())
    return directory


@cache
def read_labels(path: Path) -> np.ndarray:
    """Return the first column of a sparse text file, or of a CSV file with a header."""
    with path.open("rb") as file:
        if path.suffix == ".csv":
            return np.array([float(line.partition(b",")[0]) for line in islice(file, 1, None)])
        return np.array([float(line.split(None, 1)[0]) for line in file])


def compute_loss(predictions_path: Path, labels_path: Path) -> float:
    """Return the logloss if the labels are 0 and 1, else the RMSE."""
    labels = read_labels(labels_path)
    try:
        predictions = np.array(predictions_path.read_bytes().split(), float)
    except (OSError, ValueError):
        raise JobError("no readable predictions") from None
    if len(predictions) != len(labels) or not np.isfinite(predictions).all():
        raise JobError(f"{np.isfinite(predictions).sum()} predictions for {len(labels)} rows")
    if not np.isin(labels, (0, 1)).all():
        return float(np.sqrt(np.mean((predictions - labels) ** 2)))
    probabilities = np.where(labels == 1, predictions, 1 - predictions)
    return float(-np.log(probabilities.clip(1e-15)).mean())


def has_tool_commands(directory: Path, tool: str) -> bool:
    """Return whether `directory` contains the executables of `tool`.

    ffmcli's drop-in commands have the same names as libffm's and xLearn's, but are scripts.
    """
    with suppress(OSError):
        for name in COMMANDS[tool]:
            with (directory / name).open("rb") as file:
                if file.read(2) == b"#!" and tool != FFMCLI:
                    return False
        return True
    return False


def find_tools(ffmcli: Path, libffm: Path | None, xlearn: Path | None) -> dict[str, Path]:
    """Return each tool's directory: the argument, or else the first match on PATH.

    libffm and xLearn are omitted if they are not found.
    """
    tools = {}
    for tool, explicit_directory in {FFMCLI: ffmcli, LIBFFM: libffm, XLEARN: xlearn}.items():
        directories = [explicit_directory] if explicit_directory else map(Path, os.get_exec_path())
        if match := next(
            (directory for directory in directories if has_tool_commands(directory, tool)), None
        ):
            tools[tool] = match.absolute()
        elif explicit_directory:
            raise click.UsageError(
                f"{explicit_directory} does not contain {tool}'s {', '.join(COMMANDS[tool])}"
            )
        else:
            click.echo(f"{tool} is not on PATH; --{tool.lower()} DIR compares with it", err=True)
    return tools


@contextmanager
def open_runner(tools: dict[str, Path], directory: Path) -> Iterator[Runner]:
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="runs-", dir=directory.absolute()) as scratch_directory:
        yield Runner(tools, Path(scratch_directory))


def add_tool_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option(
            "--work-directory",
            "directory",
            type=Path,
            default=".bench",
            help="Directory for workloads and temporary files.",
        ),
        click.option("--xlearn", type=Path, help="Directory of the original xlearn_train."),
        click.option("--libffm", type=Path, help="Directory of the original ffm-train."),
        click.option(
            "--ffmcli",
            type=Path,
            default=Path(sys.executable).parent,
            help="Directory of ffmcli's commands; by default that of this Python interpreter.",
        ),
    ):
        command = option(command)
    return command


def describe_hardware() -> str:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError):
        cpu_info = Path("/proc/cpuinfo").read_text()
        if model := re.search(r"model name\s*: (.*)", cpu_info):
            cpu = model[1] + (" with AVX-512" if "avx512f" in cpu_info else "")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{cpu}, {get_core_count()} cores, {memory:.0f} GB, {platform.system()}"


def print_row(*cells: object) -> None:
    click.echo("| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |")


def print_header(*titles: str) -> None:
    click.echo()
    print_row(*titles)
    click.echo("|---" * len(titles) + "|")
