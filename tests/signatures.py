"""Record the kernel signatures that typical jobs call. `make signatures` runs this."""

import json
import os
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import pandas as pd

from ffmcli.api import train as training
from ffmcli.cli import libffm, xlearn
from ffmcli.cli.main import ffmcli
from ffmcli.cli.shell import execute_command
from ffmcli.kernels.parallel import CachedKernel
from ffmcli.kernels.signatures import SIGNATURES_PATH, encode_record
from ffmcli.sklearn import FFMClassifier, FFMRegressor

SAMPLES = Path(__file__).resolve().parents[1] / "sample_data"


def run_command(command, *arguments):
    with redirect_stdout(sys.stderr):
        assert execute_command(command, "ffmcli", [*map(str, arguments)]) == 0


def list_jobs():
    """Return a function for each job. Each input type needs jobs with different models."""
    table = SAMPLES / "train.csv", "model", "--label", "late", "-p", SAMPLES / "valid.csv"
    text, valid_text = SAMPLES / "train.ffm", SAMPLES / "test.ffm"
    commands = [(libffm.train, "-p", valid_text, text, "model")]
    for index, model in enumerate(("lr", "fm", "ffm")):
        commands += [
            (ffmcli, "train", *table, "--model", model),
            (ffmcli, "train", text, "model", "-p", valid_text, "--model", model),
            (xlearn.train, text, "-s", index, "-v", valid_text, "-m", "model"),
        ]
    frame = pd.read_csv(SAMPLES / "train.csv")
    labels = frame.pop("late")
    matrix = np.random.default_rng(0).random((len(labels), 8))
    estimators = FFMClassifier(), FFMClassifier(model="fm"), FFMRegressor()
    return [partial(run_command, *command) for command in commands] + [
        partial(estimator.fit, rows, labels) for estimator in estimators for rows in (frame, matrix)
    ]


def trace_job(run_job):
    """Return the `Job` that `run_job` trains, and its records in the order of their first calls."""
    calls = {}

    def compile_signature(kernel, signature):
        calls[kernel, signature] = None
        return original_compile(kernel, signature)

    def call_kernel(kernel, *arguments):
        return kernel.compile(tuple(map(numba.typeof, arguments)))(*arguments)

    original_compile = CachedKernel.compile
    with (
        mock.patch.multiple(CachedKernel, compile=compile_signature, __call__=call_kernel),
        mock.patch.object(training, "compile_in_parallel") as compile_in_parallel,
    ):
        compile_in_parallel.return_value.__exit__.return_value = False
        run_job()
    return compile_in_parallel.call_args.args[0], [encode_record(*call) for call in calls]


def format_signatures():
    """Return the text of `signatures.json`, with a line for each input type and each record."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        traces = [*map(trace_job, list_jobs())]
    lines = sorted({json.dumps(record) for _, records in traces for record in records})
    jobs = {}
    for job, records in traces:
        indices = [lines.index(json.dumps(record)) for record in records]
        jobs.setdefault(job.input_type, {})[job.model_settings] = indices
    job_text = ",\n".join(f'"{name}": {json.dumps(models)}' for name, models in jobs.items())
    record_text = ",\n".join(lines)
    return f'{{"jobs": {{\n{job_text}\n}}, "records": [\n{record_text}\n]}}\n'


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):  # the thread count may select kernels
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    Path(sys.argv[1] if sys.argv[1:] else SIGNATURES_PATH).write_text(format_signatures())
