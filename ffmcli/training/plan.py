"""The unit of a training plan. A hold-out, a fold, a trial and a blend member are each a `Run`."""

import math
from dataclasses import dataclass, replace

from ffmcli.backends.trainer import RowScorer
from ffmcli.config.settings import Settings
from ffmcli.models.record import TrainingRecord
from ffmcli.models.trained import TrainedModel
from ffmcli.training.data import TrainingData
from ffmcli.training.splits import Split

UNVALIDATED_EPOCHS, UPDATE_EPOCHS = 10, 1


@dataclass(frozen=True)
class Run:
    """One model to train from its initial weights, for at most `epochs` epochs."""

    data: TrainingData
    settings: Settings
    epochs: float
    split: Split | None = None  # None trains on all training rows
    trial_record: TrainingRecord | None = None  # of the trial that chose `settings` and `epochs`
    model: TrainedModel | None = None  # the result, if a trial has already produced it

    @property
    def has_validation(self) -> bool:
        return bool(self.split or self.data.request.valid)

    @property
    def end_time(self) -> float:
        """The time before which all training rows lie."""
        return self.split.end_time if self.split else math.inf

    def create_validation_scorer(self, model: TrainedModel) -> RowScorer:
        selection = self.split.valid if self.split else None
        return self.data.load_rows().create_scorer(model, self.settings, selection)


def create_run(data: TrainingData, split: Split | None = None) -> Run:
    """Return the run that the options of `data` specify, validated on `split` if given."""
    request, settings = data.request, data.resolve_settings()
    has_fixed_epochs = "epochs" in request.options
    if split and has_fixed_epochs:
        settings = replace(settings, early_stop=False)
    can_stop_early = request.valid or (split and not request.initial_model)
    if has_fixed_epochs or (can_stop_early and settings.early_stop):
        return Run(data, settings, settings.epochs, split)
    epochs = UPDATE_EPOCHS if request.initial_model else UNVALIDATED_EPOCHS
    return Run(data, settings, epochs, split)


def create_retraining_run(run: Run) -> Run:
    """Return a run that repeats the trial of `run` on the training and validation rows together."""
    request, record = run.data.request, run.trial_record
    assert record and record.best_point
    if not (record.best_point.epoch and record.settings):  # the update did not improve the model
        assert request.initial_model
        return Run(run.data, run.settings, 0, model=replace(request.initial_model, record=record))
    options = {
        "half_life": record.settings.half_life,
        "user_half_life": record.settings.user_half_life,
        "days": record.settings.days,
        "epochs": record.best_point.epoch,
    }
    request = replace(
        request.override_options(options), valid=None, extra_train=request.valid, retrain=False
    )
    return replace(create_run(replace(run.data, request=request)), trial_record=record)
