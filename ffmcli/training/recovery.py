"""Saves a trained model, or the best one so far if training or saving fails."""

import os
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from ffmcli.config.messages import warn
from ffmcli.errors import ClusterError, FfmError, OutputError
from ffmcli.formats.files import write_model
from ffmcli.models.trained import TrainedModel
from ffmcli.system.file_types import MODEL
from ffmcli.system.outputs import PRIVATE, check_files, is_stream
from ffmcli.system.signals import ignore_interrupts, interrupt_on_termination

_RECOVERABLE_ERRORS = KeyboardInterrupt, ClusterError, MemoryError, OutputError, BrokenPipeError


class ModelRecovery:
    """Tracks the best model if `is_enabled`. `outputs` maps each file format to a path."""

    def __init__(self, outputs: Mapping[str, str] | None = None, is_enabled: bool = False) -> None:
        self._outputs, self._is_enabled = outputs or {}, is_enabled
        self._get_best_model: Callable[[], TrainedModel | None] = lambda: None
        self._has_finished_model = False
        self._file_format, path = next(iter(self._outputs.items()), ("binary", "-"))
        self.permission_template = PRIVATE if path == "-" or is_stream(path) else path

    def offer_model(self, model: TrainedModel) -> None:
        if self._is_enabled:
            self._get_best_model, self._has_finished_model = lambda: model, True

    def track_run(self, get_best_model: Callable[[], TrainedModel | None]) -> None:
        """Recover from a run in progress, unless an earlier run has offered a finished model."""
        if self._is_enabled and not self._has_finished_model:
            self._get_best_model = get_best_model

    def save_model(self, model: TrainedModel) -> None:
        self.offer_model(model)
        for file_format, path in self._outputs.items():
            write_model(model, path, file_format)

    @contextmanager
    def guard_training(self) -> Iterator[None]:
        """On a recoverable error, write the best model next to the output, which is unchanged."""
        signals: list[int] = []
        try:
            with interrupt_on_termination() as signals:
                try:
                    yield
                except _RECOVERABLE_ERRORS as error:
                    with ignore_interrupts():
                        self._write_best_model(isinstance(error, KeyboardInterrupt))
                    raise
        finally:
            if signals:  # terminate as the program would have without our handlers
                signal.raise_signal(signals[0])

    def _write_best_model(self, is_interrupted: bool) -> None:
        if not (model := self._get_best_model()):
            return
        suffix = "interrupted" if is_interrupted else "rescued"
        path = f"{self.permission_template or 'model'}.{suffix}"
        try:
            check_files([], [(path, MODEL)])
            write_model(model, path, self._file_format, self.permission_template)
        except FfmError:
            try:
                path = os.path.join(tempfile.mkdtemp(prefix="ffmcli-"), os.path.basename(path))
                write_model(model, path, self._file_format, PRIVATE)
            except (OutputError, OSError) as error:
                warn(f"The model could not be saved anywhere: {error}")
                return
        warn(f"{'Interrupted. ' if is_interrupted else ''}The best model so far is in {path}")
