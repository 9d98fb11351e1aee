"""The back end that trains on this machine's CPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ffmcli.backends.cpu.host_trainer import HostTrainer
from ffmcli.backends.cpu.updater import MeanRow, WeightUpdater
from ffmcli.backends.trainer import Backend, Result, RowScorer, Trainer
from ffmcli.config.settings import Settings
from ffmcli.data.chunk import Source
from ffmcli.data.dataset import Dataset, get_memory_budget
from ffmcli.data.inputs import ArrayColumns
from ffmcli.data.selection import Selection
from ffmcli.data.windows import Window, Windows
from ffmcli.losses.metrics import RunningLoss, ScoredRows
from ffmcli.losses.registry import get_training_loss
from ffmcli.models.layout import score_rows
from ffmcli.models.trained import TrainedModel
from ffmcli.system.resources import release_freed_memory, resolve_thread_count
from ffmcli.temporal.decay import RecencyWeights

if TYPE_CHECKING:
    from ffmcli.tables.encode.schema import Schema


class Sources(NamedTuple):
    train: Source
    valid: Source | None
    schema: "Schema | None"
    columns: ArrayColumns | None = None
    initial_valid: Source | None = None  # `valid` encoded by the initial model's schema


class LocalBackend(Backend):
    def __init__(
        self, sources: Sources, settings: Settings, on_rows: Callable[[str, int], None]
    ) -> None:
        def read_dataset(source: Source, used_bytes: int) -> Dataset:
            memory = max(0, get_memory_budget(settings.memory) - used_bytes)
            loss, on_progress = get_training_loss(settings), partial(on_rows, source.name)
            return Dataset.from_source(source, loss, memory, settings.threads, on_progress)

        self._train, self._valid = read_dataset(sources.train, 0), None
        self.schema, self._initial_valid = sources.schema, sources.initial_valid
        self.columns = sources.columns or getattr(sources.train, "columns", None)
        self.stats = self._train.get_stats()  # frees the id table before the next read
        if sources.valid and self.stats.row_count:
            self._valid = read_dataset(sources.valid, 4 * self._train.words.length)
        self.valid_stats = self._valid.get_stats() if self._valid else None

    def map_datasets(
        self, function: Callable[..., Result], *arguments: Any, valid: bool = False
    ) -> list[Result]:
        return [function(self._valid if valid else self._train, *arguments)]

    def create_trainer(
        self, model: TrainedModel, settings: Settings, selection: Selection, recency: RecencyWeights
    ) -> Trainer:
        windows = create_windows(model, settings, self._train, selection, recency)
        release_freed_memory()  # left over from reading; the average is allocated next
        optimization = LocalOptimization(model, settings, windows, MeanRow.from_stats(self.stats))
        return HostTrainer(model, settings, optimization)

    def create_scorer(
        self, model: TrainedModel, settings: Settings, selection: Selection | None
    ) -> RowScorer:
        dataset = self._train if selection else self._valid
        assert dataset
        windows = create_windows(model, settings, dataset, selection or Selection())
        return partial(score_windows, model, windows)

    def score_initial_model(self, model: TrainedModel, settings: Settings) -> ScoredRows:
        if not self._initial_valid:
            return self.create_scorer(model, settings, None)(model.weights)
        loss, memory = get_training_loss(settings), get_memory_budget(settings.memory) // 4
        dataset = Dataset.from_source(self._initial_valid, loss, memory, settings.threads)
        return score_windows(
            model, create_windows(model, settings, dataset, Selection()), model.weights
        )


class LocalOptimization(WeightUpdater):
    """The `Optimization` that feeds shuffled windows of rows to the training kernel."""

    def __init__(
        self, model: TrainedModel, settings: Settings, windows: Windows, mean_row: MeanRow
    ) -> None:
        super().__init__(model, settings, mean_row, windows.label_origin)
        self._windows, self._settings = windows, settings

    def train_intervals(self, epoch: int, intervals: range, loss: RunningLoss) -> Iterator[float]:
        seed, interval_count = self._settings.seed, self._settings.checks
        for rows in self._windows.iter_shuffled(seed, epoch, interval_count, intervals):
            self.update_weights(rows, loss)
            yield rows.completed_intervals


def create_windows(
    model: TrainedModel,
    settings: Settings,
    dataset: Dataset,
    selection: Selection,
    recency: RecencyWeights | None = None,
) -> Windows:
    """Return the selected rows of `dataset`, packed for `model`."""
    feature_mapping = model.build_feature_mapping(dataset.id_counts, dataset.name)
    packing, threads = model.layout.packing, resolve_thread_count(settings.threads)
    return Windows(
        dataset, selection, feature_mapping, packing, threads, recency or RecencyWeights()
    )


def score_windows(model: TrainedModel, windows: Windows, weights: np.ndarray) -> ScoredRows:
    """Score all rows of `windows` with `weights`, which have the layout of `model`."""
    scorer, spec = model.layout.create_scorer(weights), model.spec

    def score_window(window: Window) -> ScoredRows:
        rows, row_count = window
        scores = np.empty(row_count, np.float32)
        score_rows(scorer, rows, model.layout.allocate_scratch(), scores)
        labels = rows.labels[:row_count] + np.float64(windows.label_origin)
        return ScoredRows(
            spec.task, spec.unscale_scores(scores), labels, rows.weights[:row_count].copy()
        )

    return ScoredRows.concatenate(windows.map_windows(score_window))
