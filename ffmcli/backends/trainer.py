"""The interface between the training loop and a back end, which holds the rows and the weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from ffmcli.config.settings import Settings
from ffmcli.data.inputs import ArrayColumns
from ffmcli.data.selection import Selection
from ffmcli.data.stats import DataStats
from ffmcli.losses.metrics import RunningLoss, ScoredRows
from ffmcli.models.trained import TrainedModel
from ffmcli.temporal.decay import RecencyWeights

if TYPE_CHECKING:
    from ffmcli.tables.encode.schema import Schema

Result = TypeVar("Result")
RowScorer = Callable[[np.ndarray], ScoredRows]  # scores fixed rows with a model's flat weights


class Optimization(Protocol):
    """Gradient steps on a model's live weights and its optimizer state."""

    rows_seen: int

    def train_intervals(
        self, epoch: int, intervals: range, loss: RunningLoss, /
    ) -> Iterator[float]:
        """Train on `intervals` of `epoch`, add to `loss`, and yield how many intervals are done.

        An epoch has `settings.checks` validation intervals. A yielded count may be fractional.
        """


class Trainer(Optimization, Protocol):
    """The owner of the live weights, their running average and its best snapshot during a run."""

    def update_average(self, interval_count: int) -> None:
        """Add the live weights to the average, `interval_count` intervals after the last update."""

    def score_rows(self, scorer: RowScorer) -> ScoredRows:
        """Score the rows of `scorer`, which is from the same back end, with the average."""

    def shift_bias(self, shift: float) -> None:
        """Add `shift` to the bias of the average."""

    def edit_average(self, edit: Callable[[np.ndarray], None]) -> None:
        """Let `edit` modify the average in place, as a host array."""

    def keep_best(self, is_last: bool) -> None:
        """Make the average the best snapshot. With `is_last`, no training follows."""

    def export_model(self, skips_average: bool = False) -> TrainedModel:
        """End the run and return the best snapshot, or else the average or the live weights."""

    def export_state(self) -> dict[str, np.ndarray]:
        """Return the arrays that a checkpoint stores."""

    def import_state(self, arrays: Mapping[str, np.ndarray], has_best: bool) -> None:
        """Restore the result of `export_state`."""


class Backend(ABC):
    """Parsed training and validation rows, on which any number of models can train."""

    stats: DataStats
    valid_stats: DataStats | None
    schema: "Schema | None"
    columns: ArrayColumns | None = None

    @abstractmethod
    def map_datasets(
        self, function: Callable[..., Result], *arguments: Any, valid: bool = False
    ) -> list[Result]:
        """Call `function` with each `Dataset` of training rows, or of validation rows."""

    @abstractmethod
    def create_trainer(
        self, model: TrainedModel, settings: Settings, selection: Selection, recency: RecencyWeights
    ) -> Trainer:
        """Return a trainer that takes over `model` and trains it on the selected rows."""

    @abstractmethod
    def create_scorer(
        self, model: TrainedModel, settings: Settings, selection: Selection | None
    ) -> RowScorer:
        """Return a scorer of the selected training rows, or for None of the validation rows."""

    @abstractmethod
    def score_initial_model(self, model: TrainedModel, settings: Settings) -> ScoredRows:
        """Score the validation rows with `model`, encoded by that model's own schema."""

    def suggest_hold_out(self, fraction: float, seed: int) -> tuple[Selection, str] | None:
        """Return a hold-out that suits these rows better than the default, and its description."""
        return None

    def prepare_model(  # noqa: B027
        self, model: TrainedModel, initial_model: TrainedModel | None
    ) -> None:
        """Complete the initialization of `model` with what depends on these rows."""
