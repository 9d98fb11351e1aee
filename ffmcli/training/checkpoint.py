"""A file with a training's progress, from which the same request resumes to the same model.

A training is a series of stages: a hold-out, folds or trials, and the final run. The file has the
results of the finished stages, and the arrays of the run in progress.
"""

import json
import os
import time
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ffmcli.config.messages import escape_unprintable, log_info, warn
from ffmcli.errors import ModelFileError, OutputError, UsageError
from ffmcli.system.outputs import open_output

_MIN_INTERVAL_SECONDS, _RETRY_INTERVAL_SECONDS = 1.0, 600
_INTERVAL_PER_WRITE_SECOND = 20  # so that writing takes at most a twentieth of the time
_READ_ERRORS = (
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
)

RunState = tuple[Any, Mapping[str, np.ndarray]]  # JSON progress and arrays


class Checkpoint:
    """A checkpoint file. Without `path`, nothing is read or written."""

    def __init__(self, path: str | None = None, permission_template: str | None = None) -> None:
        self._path, self._permission_template = path, permission_template
        self._fingerprint, self._next_write_time = "", 0.0
        self._stage_results: list[Any] = []
        self._next_stage_index = 0
        self._run_state: RunState | None = None

    def open_file(self, compute_fingerprint: Callable[[], str]) -> None:
        """Read the file if it exists, and check its fingerprint. Only the first call does that."""
        if self._path is None or self._fingerprint:
            return
        self._fingerprint = compute_fingerprint()
        if not (os.path.exists(self._path) and os.path.getsize(self._path)):
            return
        try:
            with open(self._path, "rb") as file:
                arrays = dict(np.load(file, allow_pickle=False))
            header = json.loads(arrays.pop("checkpoint").tobytes())
            fingerprint, progress = header["of"], header["run"]
            self._stage_results = header["finished"]
        except _READ_ERRORS as error:
            raise ModelFileError(
                f"{self._path} is not a checkpoint, or is damaged "
                f"({escape_unprintable(str(error))[:100]}). Remove it to start from scratch."
            ) from error
        if fingerprint != self._fingerprint:
            raise UsageError(
                f"{self._path} is the checkpoint of other data, other settings or another version "
                "of ffmcli. Repeat that training to finish it, or remove the file."
            )
        self._run_state = progress and (progress, arrays)
        log_info(f"Resuming from the checkpoint {self._path}.")

    def replay_stage(self) -> Any:
        """Return the stored result of the next stage, or None if that stage is unfinished."""
        if self._next_stage_index == len(self._stage_results):
            return None
        self._next_stage_index += 1
        return self._stage_results[self._next_stage_index - 1]

    def finish_stage(self, result: Any) -> None:
        self._stage_results.append(result)
        self._next_stage_index += 1
        self._write_file(None, {})

    def take_run_state(self) -> RunState | None:
        """Return and release the state of the run that was interrupted."""
        state, self._run_state = self._run_state, None
        return state

    def save_run_state(self, export_state: Callable[[], RunState]) -> None:
        if self._path is not None and time.monotonic() >= self._next_write_time:
            self._write_file(*export_state())

    def remove_file(self) -> None:
        if self._path is not None:
            with suppress(OSError):
                os.unlink(self._path)

    def _write_file(self, progress: Any, arrays: Mapping[str, Any]) -> None:
        if self._path is None:
            return
        start_time = time.monotonic()
        header = {"of": self._fingerprint, "finished": self._stage_results, "run": progress}
        try:
            with open_output(self._path, self._permission_template) as file:
                np.savez(
                    file, checkpoint=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays
                )
            write_seconds = time.monotonic() - start_time
            interval = max(_MIN_INTERVAL_SECONDS, _INTERVAL_PER_WRITE_SECOND * write_seconds)
        except OutputError as error:
            warn(f"Training continues without a new checkpoint: {error.message}")
            interval = _RETRY_INTERVAL_SECONDS
        self._next_write_time = time.monotonic() + interval
