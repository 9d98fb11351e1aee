"""The `Trainer` of every back end whose weights are in this machine's memory between intervals."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ffmcli.backends.cpu.averaging import blend_weights, can_undo_average
from ffmcli.backends.trainer import Optimization, RowScorer
from ffmcli.config.settings import Settings
from ffmcli.kernels.vector import LANES
from ffmcli.losses.metrics import RunningLoss, ScoredRows
from ffmcli.models.base.tensors import allocate_aligned_zeros
from ffmcli.models.trained import TrainedModel
from ffmcli.system.resources import resolve_thread_count


class HostTrainer:
    """Keeps the running average of the weights that `optimization` updates.

    Two buffers alternate, so `keep_best` copies nothing and is atomic. A run that stops at its
    first worse point needs only one: it recovers the best average by undoing the last update.
    """

    def __init__(self, model: TrainedModel, settings: Settings, optimization: Optimization) -> None:
        self._model, self._settings, self._optimization = model, settings, optimization
        self._live, self._average = model.training_weights, model.weights
        self._best: np.ndarray | None = None
        self._buffers: list[np.ndarray] = []
        self._undo: tuple[float, np.ndarray] | None = None  # the inverse rate and the old bias

    @property
    def rows_seen(self) -> int:
        return self._optimization.rows_seen

    @rows_seen.setter
    def rows_seen(self, row_count: int) -> None:
        self._optimization.rows_seen = row_count

    def train_intervals(self, epoch: int, intervals: range, loss: RunningLoss) -> Iterator[float]:
        return self._optimization.train_intervals(epoch, intervals, loss)

    def update_average(self, interval_count: int) -> None:
        if self._settings.averaging < 1:  # otherwise the live weights are the average
            rate = 1 - (1 - self._settings.averaging) ** interval_count
            bias = self._average[:LANES].copy()  # which `shift_bias` may change
            self._average = self._blend_with_live(self._average, rate)
            if self._average is self._best:
                self._undo = rate / (rate - 1), bias

    def score_rows(self, scorer: RowScorer) -> ScoredRows:
        return scorer(self._average)

    def shift_bias(self, shift: float) -> None:
        self._average[self._model.layout.sections[0].start] += shift

    def edit_average(self, edit: Callable[[np.ndarray], None]) -> None:
        edit(self._average)

    def keep_best(self, is_last: bool) -> None:
        # During the copy the live weights are the best snapshot, so one buffer is enough.
        self._best, self._undo = self._average, None
        if self._average is self._live and not is_last:
            self._best = self._blend_with_live(self._live, 1)

    def export_model(self, skips_average: bool = False) -> TrainedModel:
        latest = self._live if skips_average else self._average
        weights = latest if self._best is None else self._best
        keeps_live = weights is latest and weights is not self._live and not self._undo
        if self._undo:
            (rate, bias), self._undo = self._undo, None
            self._blend_with_live(self._average, rate)[:LANES] = bias
        return self._model.replace_weights(
            weights, unaveraged_weights=self._live if keeps_live else None
        )

    def export_state(self) -> dict[str, np.ndarray]:
        arrays = {"live": self._live, **self._model.state}
        if self._average is not self._live:
            arrays["average"] = self._average
        if self._best is not None and self._best is not self._average:
            arrays["best"] = self._best
        return arrays

    def import_state(self, arrays: Mapping[str, np.ndarray], has_best: bool) -> None:
        buffers = {
            name: allocate_aligned_zeros(len(self._live))
            for name in ("average", "best")
            if name in arrays
        }
        for name, array in {"live": self._live, **self._model.state, **buffers}.items():
            array[:] = arrays[name]
        self._buffers = list(buffers.values())
        self._average = buffers.get("average", self._live)
        self._best = buffers.get("best", self._average) if has_best else None

    def _blend_with_live(self, weights: np.ndarray, rate: float) -> np.ndarray:
        """Return a buffer that holds `weights` moved toward the live weights by `rate`."""
        is_in_place = can_undo_average(self._settings)
        free = [buffer for buffer in self._buffers if is_in_place or buffer is not self._best]
        if not free:
            self._buffers.append(allocate_aligned_zeros(len(weights)))
        output = (free or self._buffers)[-1]
        blend_weights(
            weights, self._live, rate, output, resolve_thread_count(self._settings.threads)
        )
        return output
