"""The tasks that run on workers. Every task is pure, so that Dask can rerun a lost one.

Parsed rows are never transferred: an object that caches them is pickled as its constructor
arguments.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ffmcli.backends.cpu.local import LocalOptimization, create_windows, score_windows
from ffmcli.backends.cpu.optimizer_state import align_state, get_initial_state_values
from ffmcli.backends.cpu.updater import MeanRow
from ffmcli.backends.dask.merging import Stripe, StripeDelta
from ffmcli.config.settings import Settings
from ffmcli.data.chunk import Source
from ffmcli.data.dataset import Dataset, get_memory_budget
from ffmcli.data.selection import Selection
from ffmcli.data.stats import DataStats
from ffmcli.data.windows import Windows
from ffmcli.kernels.vector import LANES
from ffmcli.losses.metrics import RunningLoss, ScoredRows
from ffmcli.losses.registry import get_training_loss
from ffmcli.models.record import TrainingRecord
from ffmcli.models.trained import TrainedModel
from ffmcli.temporal.decay import RecencyWeights


@dataclass(eq=False)
class CachedWorkerTask:
    """A dataclass that is pickled as its fields, without its cached properties."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


@dataclass(eq=False)
class Shard(CachedWorkerTask):
    """One worker's rows."""

    source: Source
    settings: Settings

    @cached_property
    def dataset(self) -> Dataset:
        settings = self.settings
        loss, budget_bytes = get_training_loss(settings), get_memory_budget(settings.memory)
        return Dataset.from_source(self.source, loss, budget_bytes, settings.threads)

    def compute_stats(self) -> DataStats:
        return self.dataset.get_stats()

    def apply_function(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Return `function(dataset, *arguments)`, or None if the shard has no rows."""
        return function(self.dataset, *arguments) if self.dataset.row_count else None


class Round(NamedTuple):
    epoch: int
    intervals: range  # of length 1
    rows_seen: int  # per worker
    mean_row: MeanRow


class RoundReport(NamedTuple):
    loss: RunningLoss
    row_count: int
    sent_bytes: int


@dataclass(eq=False)
class WorkerRows(CachedWorkerTask):
    """A selection of a shard's rows, encoded for one model."""

    shard: Shard
    selection: Selection
    model_template: TrainedModel  # without weights
    settings: Settings  # with a seed for this worker
    recency: RecencyWeights

    @cached_property
    def windows(self) -> Windows:
        dataset = self.shard.dataset
        return create_windows(
            self.model_template, self.settings, dataset, self.selection, self.recency
        )

    def train_round(self, training_round: Round, *stripes: Stripe) -> tuple[Any, ...]:
        """Train for one round. Return a `StripeDelta` per stripe, followed by a `RoundReport`."""
        settings, template = self.settings, self.model_template
        model = TrainedModel.create_zeroed(
            template.spec, template.features, get_initial_state_values(settings)
        )
        model.record = TrainingRecord(rows_seen=training_round.rows_seen)
        set_stripes(model, stripes, settings)
        trainer = LocalOptimization(model, settings, self.windows, training_round.mean_row)
        loss = RunningLoss(settings.task)
        list(trainer.train_intervals(training_round.epoch, training_round.intervals, loss))
        deltas = list(map(StripeDelta.from_stripes, stripes, get_stripes(model, len(stripes))))
        sent_bytes = sum(array.nbytes for delta in deltas for array in delta)
        return *deltas, RoundReport(loss, trainer.rows_seen - training_round.rows_seen, sent_bytes)

    def score_rows(self, *weight_chunks: np.ndarray) -> ScoredRows | None:
        if not self.windows.window_count:
            return None
        weights = np.concatenate(weight_chunks, out=self.model_template.layout.allocate_weights())
        return score_windows(self.model_template, self.windows, weights)


def get_stripes(model: TrainedModel, stripe_count: int) -> list[Stripe]:
    """Split the live weights and the first state array (AdaGrad's G or FTRL's n) into stripes."""
    arrays = model.training_weights, next(iter(model.expand_state().values()))
    return list(
        map(Stripe, *(np.array_split(array.reshape(-1, LANES), stripe_count) for array in arrays))
    )


def set_stripes(model: TrainedModel, stripes: Sequence[Stripe], settings: Settings) -> None:
    weights, squares = zip(*stripes, strict=True)
    np.concatenate(weights, out=model.training_weights.reshape(-1, LANES))
    model.set_accumulators(np.concatenate(squares).ravel())
    align_state(model, settings)
