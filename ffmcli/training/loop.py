"""The epoch loop, which executes every `Run`: final models, hold-outs, folds and search trials.

It decides when to average, validate and stop. A `Trainer` holds the weights.
"""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from ffmcli.config.messages import format_setting, warn
from ffmcli.data.selection import Selection
from ffmcli.errors import DivergedError
from ffmcli.formats.files import check_format
from ffmcli.losses.calibration import fit_temperature_scaling
from ffmcli.losses.metrics import RunningLoss
from ffmcli.losses.registry import list_validation_metrics
from ffmcli.models.base.tensors import is_all_finite
from ffmcli.models.record import TrainingRecord, ValidationPoint
from ffmcli.models.trained import TrainedModel
from ffmcli.temporal.decay import RecencyWeights
from ffmcli.temporal.expiration import drop_expired_ids
from ffmcli.training.calibration import Calibrator
from ffmcli.training.checkpoint import Checkpoint, RunState
from ffmcli.training.cost import LARGE_DATA_ROWS, report_cost
from ffmcli.training.initialize import initialize_model
from ffmcli.training.plan import Run
from ffmcli.training.progress import Observer
from ffmcli.training.recovery import ModelRecovery
from ffmcli.training.stopping import get_objective_value, is_improving_fast, should_stop


@dataclass
class RunContext:
    """Where runs report and save their progress. The default reports and saves nothing."""

    observer: Observer = field(default_factory=Observer)
    recovery: ModelRecovery = field(default_factory=ModelRecovery)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    offers_models: bool = False  # whether each finished model becomes the one to recover
    reports_cost: bool = False  # cleared by the first run


def run_trial(run: Run, context: RunContext) -> Run:
    """Return `run` with its `trial_record`, which is from the checkpoint if that has it."""
    if stored_record := context.checkpoint.replay_stage():
        return replace(run, trial_record=TrainingRecord.from_json(stored_record))
    model = EpochLoop(run, context).run_epochs()
    context.checkpoint.finish_stage(model.record.to_json())
    is_final = not (run.split or run.data.request.retrain)
    return replace(run, trial_record=model.record, model=model if is_final else None)


class EpochLoop:
    """The state of one `Run`. The constructor allocates the model, and `run_epochs` trains it."""

    def __init__(self, run: Run, context: RunContext) -> None:
        self._run, self._context, self._observer = run, context, context.observer
        settings = self._settings = run.settings
        model = self._model = initialize_model(run.data, settings)
        for file_format in run.data.request.outputs:
            check_format(model, file_format)
        selection, hours = run.split.train if run.split else Selection(), run.data.stats.hours
        selection = selection._replace(keep_negatives=settings.keep_negatives)
        recency = RecencyWeights.from_counts(
            hours.select_hours(hours.times < run.end_time), settings.half_life
        )
        self._trainer = run.data.create_trainer(model, settings, selection, recency)
        self._scorer = run.create_validation_scorer(model) if run.has_validation else None
        self._calibrator = Calibrator(run, model)
        self._history: list[ValidationPoint] = []
        self._best_point: ValidationPoint | None = None
        self._loss = RunningLoss(settings.task)  # of the current epoch
        if context.reports_cost:
            report_cost(model, run.data.stats.row_count, settings)
            context.reports_cost = False

    def run_epochs(self) -> TrainedModel:
        settings, trainer, interval_count = self._settings, self._trainer, self._settings.checks
        self._context.recovery.track_run(self._export_best_model)
        self._restore_state(self._context.checkpoint.take_run_state())
        self._observer.begin(self._model, settings, self._run.has_validation)
        start_time, unaveraged_count = time.perf_counter(), 0
        previous_epochs = math.ceil(self._model.record.epochs)
        epoch, first_interval = divmod(self._count_validated_intervals(), interval_count)
        while True:
            intervals = range(first_interval, interval_count)
            for intervals_done in trainer.train_intervals(
                previous_epochs + epoch, intervals, self._loss
            ):
                self._observer.progress(epoch + 1, intervals_done / interval_count)
                if not intervals_done.is_integer():
                    continue
                epochs_done = epoch + intervals_done / interval_count
                validates = intervals_done >= interval_count or self._should_validate(epochs_done)
                unaveraged_count += 1
                # Only one update can be undone to recover the best average.
                if validates or not self._best_point:
                    trainer.update_average(unaveraged_count)
                    unaveraged_count = 0
                if validates and self._record_point(
                    self._validate_average(epochs_done, start_time)
                ):
                    return self._finish_run()
            epoch, first_interval, self._loss = epoch + 1, 0, RunningLoss(settings.task)

    def _should_validate(self, epochs_done: float) -> bool:
        """Return whether to validate after an interval that does not end an epoch."""
        run, settings = self._run, self._settings
        if epochs_done >= run.epochs:
            return True
        if run.split and run.split.is_by_time and epochs_done < 1:
            return False  # atypical held-out days would favor a model that has learned nothing
        if not self._scorer or run.data.stats.row_count < LARGE_DATA_ROWS:
            return True
        is_odd = round(epochs_done * settings.checks) % 2 == 1
        return settings.early_stop and not (is_odd and is_improving_fast(self._history, settings))

    def _validate_average(self, epochs_done: float, start_time: float) -> ValidationPoint:
        self._check_convergence(math.isfinite(self._loss.value), epochs_done)
        self._calibrator.calibrate_average(self._trainer)
        metrics = {}
        if self._scorer:
            scored_rows = self._trainer.score_rows(self._scorer)
            self._check_convergence(bool(np.isfinite(scored_rows.scores).all()), epochs_done)
            metrics = scored_rows.compute_metrics(list_validation_metrics(self._settings))
        seconds = time.perf_counter() - start_time
        return ValidationPoint(epochs_done, self._loss.value, metrics, seconds)

    def _record_point(self, point: ValidationPoint) -> bool:
        """Add `point` to the history, and return whether the run ends there."""
        settings, is_last = self._settings, point.epoch >= self._run.epochs
        self._history.append(point)
        if self._scorer and settings.early_stop:
            best_value = get_objective_value(self._best_point or point, settings)
            if get_objective_value(point, settings) <= best_value:
                self._trainer.keep_best(is_last)
                self._best_point = point
            if should_stop(self._history, self._best_point or point, settings):
                point = replace(point, stops_early=True)
        if not (point.stops_early or is_last):
            self._context.checkpoint.save_run_state(self._export_state)
        self._observer.point(point)
        return point.stops_early or is_last

    def _finish_run(self) -> TrainedModel:
        run, point = self._run, self._best_point or self._history[-1]
        model, previous = self._export_model(point), run.data.request.initial_model
        if previous and run.settings.preset.decays_on_update and not run.split:
            model = self._reject_update(previous, point) or drop_expired_ids(model, previous)
        if run.split and run.split.is_by_time and self._scorer:
            model.record = replace(
                model.record,
                temperature_scaling=fit_temperature_scaling(self._scorer(model.weights)),
            )
        self._observer.end(model.record.best_point or point)
        if self._context.offers_models:
            self._context.recovery.offer_model(
                replace(model, state={}, unaveraged_weights=None) if run.split else model
            )
        return model

    def _reject_update(self, previous: TrainedModel, point: ValidationPoint) -> TrainedModel | None:
        """Return `previous` if it validates better than the update did at `point`."""
        if not self._best_point:
            return None
        settings = self._settings
        scored_rows = self._run.data.load_rows().score_initial_model(previous, settings)
        start = ValidationPoint(
            0, math.nan, scored_rows.compute_metrics(list_validation_metrics(settings))
        )
        if get_objective_value(start, settings) >= get_objective_value(point, settings):
            return None
        warn("The update is no better on the validation rows, so the model stays as it was.")
        record = replace(previous.record, history=tuple(self._history), best_point=start)
        return replace(previous, record=record)

    def _export_best_model(self) -> TrainedModel | None:
        """Return the best or latest model of an aborted run, unless untrained or diverged."""
        if self._trainer.rows_seen == self._model.record.rows_seen:
            return None
        # In the first epoch the average lags too far behind the live weights.
        skips_average = self._count_validated_intervals() < self._settings.checks
        latest_point = (self._history or [ValidationPoint(0, self._loss.value, {})])[-1]
        with suppress(DivergedError):
            model = self._export_model(self._best_point or latest_point, skips_average)
            return replace(model, unaveraged_weights=None)  # which is faster to write
        return None

    def _export_model(self, point: ValidationPoint, skips_average: bool = False) -> TrainedModel:
        model, labels = self._trainer.export_model(skips_average), self._run.data.stats.labels
        model.record = replace(
            model.record,
            rows_seen=self._trainer.rows_seen,
            epochs=model.record.epochs + point.epoch,
            history=tuple(self._history),
            best_point=point,
        )
        # With a loss far above that of any constant prediction, even finite weights are useless.
        max_loss = model.spec.loss.get_divergence_threshold(max(-labels.minimum, labels.maximum))
        is_finite = all(map(is_all_finite, (model.weights, *model.training_arrays.values())))
        self._check_convergence(point.train_loss < max_loss and is_finite, point.epoch)
        self._calibrator.calibrate_model(model)
        return model

    def _count_validated_intervals(self) -> int:
        return round(self._history[-1].epoch * self._settings.checks) if self._history else 0

    def _export_state(self) -> RunState:
        progress = {
            "history": [point.to_json() for point in self._history],
            "best": self._best_point and self._history.index(self._best_point),
            "rows_seen": self._trainer.rows_seen,
            "loss": [self._loss.total, self._loss.weight],
        }
        return progress, self._trainer.export_state()

    def _restore_state(self, state: RunState | None) -> None:
        if state:
            progress, arrays = state
            self._history = list(map(ValidationPoint.from_json, progress["history"]))
            self._best_point = None if progress["best"] is None else self._history[progress["best"]]
            self._trainer.rows_seen = progress["rows_seen"]
            if self._count_validated_intervals() % self._settings.checks:  # within an epoch
                self._loss.total, self._loss.weight = progress["loss"]
            self._trainer.import_state(arrays, self._best_point is not None)

    def _check_convergence(self, is_converging: bool, epoch: float) -> None:
        if is_converging:
            return
        settings = self._settings
        remedies = {
            f"lower the learning rate ({format_setting('lr')}, now {settings.lr:g})": True,
            f"leave out {format_setting('normalize', False)}": not settings.normalize,
            "scale large values to about 1": not settings.scale,
            f"use {format_setting('optimizer', 'adagrad')}": settings.optimizer == "sgd",
        }
        raise DivergedError(
            f"training diverged in epoch {math.ceil(epoch)}, so no model was saved. To fix that, "
            f"{', or '.join(remedy for remedy, applies in remedies.items() if applies)}."
        )
