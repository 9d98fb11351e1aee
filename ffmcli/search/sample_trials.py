"""Reduced-cost trials on a sample of the rows, and their paired comparison."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ffmcli.backends.cpu.local import Sources
from ffmcli.config.messages import suppress_messages
from ffmcli.config.settings import Settings
from ffmcli.data.inputs import Data
from ffmcli.data.rows import QUAD
from ffmcli.data.sample import Sample, sample_rows
from ffmcli.data.selection import Selection
from ffmcli.errors import DataError, DivergedError
from ffmcli.losses.metrics import ScoredRows
from ffmcli.losses.registry import get_loss
from ffmcli.search.significance import is_significant_gain
from ffmcli.system.resources import resolve_thread_count
from ffmcli.system.threads import map_ordered
from ffmcli.training.cost import (
    SMALL_DATA_ROWS,
    estimate_tiles_per_row,
    estimate_trial_seconds,
    get_cost_ratio,
)
from ffmcli.training.data import TrainingData
from ffmcli.training.defaults import round_to_two_digits
from ffmcli.training.loop import EpochLoop, RunContext
from ffmcli.training.plan import Run
from ffmcli.training.splits import Split

CONCURRENT_TRIALS = 2

_MAX_TRAIN_ROWS, _MAX_VALID_ROWS = 250_000, 50_000
_MAX_TILES_PER_EPOCH = 4_000_000  # with 4 factors
_MAX_EPOCHS, _MIN_AVERAGING = 30, 0.4
_MIN_RELATIVE_GAIN = 0.001
_IDS_PER_CROSS = 1 << 32

FieldIndices = tuple[int, ...]  # the source fields of a cross


class SampleConfig(NamedTuple):
    """What a trial changes."""

    crosses: tuple[FieldIndices, ...] = ()
    factors: int | None = None
    multipliers: Mapping[str, float] = {}  # of the defaults of some settings

    def compute_options(self, data: TrainingData) -> dict[str, Any]:
        defaults = data.resolve_settings()
        return {
            name: round_to_two_digits(getattr(defaults, name) * multiplier)
            for name, multiplier in self.multipliers.items()
        } | ({"factors": self.factors} if self.factors else {})


class SampleResult(NamedTuple):
    config: SampleConfig
    scored_rows: ScoredRows | None = None  # the validation rows; None if the trial failed
    epochs: float = 0
    cost: float = 0  # in estimated seconds

    @property
    def loss(self) -> float:
        rows = self.scored_rows
        return rows.compute_mean(rows.compute_row_losses()) if rows else math.inf

    def is_better_than(
        self, other: "SampleResult", min_z_score: float, min_gain: float = _MIN_RELATIVE_GAIN
    ) -> bool:
        """Test the paired row losses. `min_gain` is a fraction of the loss of `other`."""
        rows, other_rows = self.scored_rows, other.scored_rows
        if not (rows and other_rows):
            return False
        gain = other.loss - self.loss
        errors = rows.weights * (other_rows.compute_row_losses() - rows.compute_row_losses() - gain)
        noise = min_z_score * math.sqrt(np.sum(errors**2)) / float(rows.weights.sum())
        return is_significant_gain(self.loss, other.loss, min_gain, noise)


class SampleTrials:
    """Runs trials concurrently, and divides the threads among them."""

    def __init__(self, data: TrainingData, split: Split | None) -> None:
        assert data.schema
        self.data, self.schema = data, data.schema
        self.total_cost = 0.0  # in estimated seconds on `CONCURRENT_TRIALS` threads

        def draw_sample(selection: Selection, fraction: float, valid: bool = False) -> Sample:
            backend = data.load_rows()
            return Sample.concatenate(
                backend.map_datasets(sample_rows, selection, fraction, valid=valid)
            )

        stats = data.stats
        row_count = min(_MAX_TRAIN_ROWS, _MAX_TILES_PER_EPOCH / estimate_tiles_per_row(stats, QUAD))
        self.train = draw_sample(split.train if split else Selection(), row_count / stats.row_count)
        valid_count = min(_MAX_VALID_ROWS, row_count / 2)
        if split:
            self.valid = draw_sample(
                split.valid, valid_count / (split.valid_fraction * stats.row_count)
            )
        else:
            assert data.valid_stats
            self.valid = draw_sample(
                Selection(), valid_count / data.valid_stats.row_count, valid=True
            )
        self.fields = [
            index for index, field in enumerate(self.schema.fields) if field.can_be_crossed
        ]
        self.columns = (
            self.train.get_id_columns(self.fields),
            self.valid.get_id_columns(self.fields),
        )
        self._cross_slots: dict[FieldIndices, list[np.ndarray]] = {}

    def run_trials(self, configs: Sequence[SampleConfig]) -> list[SampleResult]:
        threads = resolve_thread_count(self.data.request.settings.threads)
        with suppress_messages():
            run_trial = partial(self._run_trial, max(threads // len(configs), 1))
            results = list(map_ordered(run_trial, configs, min(threads, len(configs))))
        costs = [result.cost for result in results]
        self.total_cost += max(*costs, sum(costs) / CONCURRENT_TRIALS)
        return results

    def evaluate_constant(self) -> SampleResult:
        """Return the result of predicting the mean label for every validation row."""
        task, valid = self.data.request.settings.task, self.valid
        scores = np.full(len(valid.labels), get_loss(task).apply_link(self.data.stats.labels.mean))
        return SampleResult(SampleConfig(), ScoredRows(task, scores, valid.labels, valid.weights))

    def compute_coverage(self, cross: FieldIndices) -> float:
        """Return the fraction of validation rows whose value in `cross` has its own feature."""
        return float(np.mean(self._get_cross_slots(cross)[1] > 0))

    def _get_cross_slots(self, cross: FieldIndices) -> list[np.ndarray]:
        """Return the slots in `cross` of the training rows and of the validation rows."""
        from ffmcli.tables.fields.cross import Cross, CrossCounter  # imports pyarrow

        if cross not in self._cross_slots:
            source_ids = [ids[[*map(self.fields.index, cross)]] for ids in self.columns]
            counter = CrossCounter(Cross.from_source_fields(cross))
            counter.add_ids(source_ids[0])
            fitted = counter.build_extended_cross(self.schema.options.min_count)
            self._cross_slots[cross] = [
                fitted.find_slots(ids).view(np.uint64) for ids in source_ids
            ]
        return self._cross_slots[cross]

    def _run_trial(self, threads: int, config: SampleConfig) -> SampleResult:
        try:
            data = self._create_data(config.crosses, threads)
            settings = self._reduce_cost(data.resolve_settings(**config.compute_options(data)))
            run = Run(data, settings, min(settings.epochs, _MAX_EPOCHS))
            model = EpochLoop(run, RunContext()).run_epochs()
        except (DataError, DivergedError):  # the settings may exhaust memory or diverge
            return SampleResult(config)
        assert model.record.best_point
        cost = estimate_trial_seconds(
            data.stats, len(self.valid.labels), model.record.history, settings.factors
        )
        scored_rows = run.create_validation_scorer(model)(model.weights)
        return SampleResult(config, scored_rows, model.record.best_point.epoch, cost)

    def _reduce_cost(self, settings: Settings) -> Settings:
        """Return settings with fewer validation points and more averaging, which reduces noise."""
        checks, patience = (1, 4.0) if len(self.train.labels) < SMALL_DATA_ROWS else (2, 0.5)
        patience = min(patience, max(4 / get_cost_ratio(self.data.stats, settings), 1))
        averaging = max(settings.averaging, _MIN_AVERAGING)
        return replace(settings, checks=checks, patience=patience, averaging=averaging, metrics=())

    def _create_data(self, crosses: tuple[FieldIndices, ...], threads: int) -> TrainingData:
        samples = []
        for sample_index, sample in enumerate((self.train, self.valid)):
            # These ids are above all ids of an unhashed table, and as good as any of a hashed one.
            ids = (
                self._get_cross_slots(cross)[sample_index] + np.uint64(position * _IDS_PER_CROSS)
                for position, cross in enumerate(crosses, 1)
            )
            samples.append(
                sample._replace(extra_fields=tuple(enumerate(ids, len(self.schema.slot_counts))))
            )
        request = self.data.request.override_options({"threads": threads, "memory": None})
        request = replace(request, valid=Data(samples[1]), outputs={})
        return TrainingData(request, sources=Sources(samples[0], samples[1], self.schema))
