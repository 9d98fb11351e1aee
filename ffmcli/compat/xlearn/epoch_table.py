"""xLearn's epoch table and status lines, without the colours."""

from statistics import fmean
from typing import TYPE_CHECKING

from ffmcli.compat.xlearn.params import Params
from ffmcli.config.settings import Settings
from ffmcli.training.progress import ValidationPoint
from ffmcli.training.progress_printer import LineWriter, ProgressPrinter

if TYPE_CHECKING:
    from ffmcli.models.trained import TrainedModel

INFO_PREFIX, _ACTION_PREFIX = "[------------]", "[ ACTION     ]"


def convert_loss(loss: float, task: str) -> float:
    """Convert a regression `loss` from the RMSE to xLearn's half mean squared error."""
    return loss if task == "binary" else loss**2 / 2


class EpochTable(ProgressPrinter):
    """xLearn's training output. `quiet` suppresses only the table and the progress bar."""

    column_widths = 0, 6, 20, 20, 20, 20

    def __init__(
        self, params: Params, write_line: LineWriter, quiet: bool, show_bar: bool = False
    ) -> None:
        super().__init__(write_line, quiet, show_bar)
        self._params = params
        self._titles = ["log_loss" if params.task == "binary" else "mse_loss"]
        self._titles += filter(None, [params.metric_title])
        self._previous_seconds = 0.0

    def begin(self, model: "TrainedModel", settings: Settings, validates: bool) -> None:
        self._previous_seconds = 0.0
        test_titles = [f"Test {title}" for title in self._titles if validates]
        self.print_row(
            INFO_PREFIX, "Epoch", f"Train {self._titles[0]}", *test_titles, "Time cost (sec)"
        )

    def point(self, point: ValidationPoint) -> None:
        train_loss = convert_loss(point.train_loss, self._params.task)
        self.print_row(
            f"[ {int(100 * point.epoch) // self._params.epoch:4}%      ]",
            f"{point.epoch:.0f}",
            *(f"{value:.6f}" for value in (train_loss, *self._select_metrics(point.valid))),
            f"{point.seconds - self._previous_seconds:.2f}",
        )
        self._previous_seconds = point.seconds

    def end(self, best_point: ValidationPoint) -> None:
        if best_point.epoch < self._params.epoch:
            title, best = (
                self._params.metric_title or "loss",
                self._select_metrics(best_point.valid)[-1],
            )
            self.print_line(
                f"{_ACTION_PREFIX} Early-stopping at epoch {best_point.epoch:.0f}, "
                f"best {title}: {best:.6f}"
            )

    def folds(self, fold_metrics: list[dict[str, float]]) -> None:
        for title, *values in zip(
            self._titles, *map(self._select_metrics, fold_metrics), strict=True
        ):
            self.print_line(f"{INFO_PREFIX} Average {title}: {fmean(values):.6f}")

    def _select_metrics(self, metrics: dict[str, float]) -> list[float]:
        """Return the loss, which is first in `metrics`, and any requested metric, which is last."""
        if not (values := list(metrics.values())):
            return []
        return [convert_loss(values[0], self._params.task), values[-1]][: len(self._titles)]
