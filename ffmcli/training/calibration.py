"""Calibration of a run's scores: for unseen days, after down-sampling, and for later rows."""

from dataclasses import replace
from functools import partial

from ffmcli.backends.trainer import Trainer
from ffmcli.config.messages import log_info
from ffmcli.data.selection import BY_RANDOM, Selection
from ffmcli.losses.calibration import fit_score_shift
from ffmcli.models.base.spec import ModelSpec
from ffmcli.models.trained import TrainedModel
from ffmcli.temporal.unseen_days import UnseenDayImputer
from ffmcli.temporal.update_size import get_update_fraction
from ffmcli.training.plan import Run

_SAMPLE_ROWS = 50_000


class Calibrator:
    """Calibrates the averaged weights at each validation point, and the resulting model."""

    def __init__(self, run: Run, model: TrainedModel) -> None:
        self._run, self._model, stats = run, model, run.data.stats
        self._imputer = UnseenDayImputer(model, run.end_time)
        # On a small table, calibrating unseen days takes longer than a validation interval.
        validated = stats if run.split else run.data.valid_stats
        self._validates_unseen_days = bool(
            validated and self._imputer.has_unseen_days(validated.id_counts)
        )
        self._sample_scorer = None
        if run.settings.keep_negatives < 1 and "bias" in model.layout.tensors:
            sample = Selection(BY_RANDOM, high=_SAMPLE_ROWS / stats.row_count, seed=1)
            self._sample_scorer = run.data.load_rows().create_scorer(model, run.settings, sample)

    def calibrate_average(self, trainer: Trainer) -> None:
        """Impute unseen days, and after down-sampling match the mean prediction to the labels.

        Only subtracting ln q from the logit left it 5% too low with a tenth of the negatives.
        """
        if self._run.has_validation:
            impute = partial(self._imputer.impute_weights, calibrates=self._validates_unseen_days)
            trainer.edit_average(impute)
        rows = self._sample_scorer and trainer.score_rows(self._sample_scorer)
        if not (rows and len(rows.scores)):
            return
        # The click rate of a small update is noisy, so it counts only in part.
        stats = self._run.data.stats
        fraction = get_update_fraction(stats.row_count, self._model.record)
        predicted_rate = (
            rows.compute_mean(rows.compute_predictions())
            if rows.weights.any()
            else stats.labels.mean
        )
        rate = fraction * stats.labels.mean + (1 - fraction) * predicted_rate
        shift = fit_score_shift(rows.loss, rows.scores, rate, rows.weights)
        trainer.shift_bias(shift / self._model.spec.label_scale)

    def calibrate_model(self, model: TrainedModel) -> None:
        """Impute unseen days in a model that a trainer has exported."""
        self._imputer.impute_weights(model.weights)


def apply_temperature_scaling(spec: ModelSpec, scaling: tuple[float, float] | None) -> ModelSpec:
    """Return `spec` with the shift and scale that were fitted on a hold-out of later rows."""
    if not scaling:
        return spec
    log_info(f"It was overconfident on later rows, so its scores are scaled by {scaling[1]:.2f}.")
    return replace(spec, label_mean=scaling[0], label_scale=scaling[1])


def fade_temperature_scaling(spec: ModelSpec, update_fraction: float) -> ModelSpec:
    """Return `spec` with less temperature scaling, because an update follows the latest rows."""
    if not spec.loss.is_classification:
        return spec
    retained = 1 - update_fraction
    scale = 1 + retained * (spec.label_scale - 1)
    return replace(spec, label_mean=retained * spec.label_mean, label_scale=scale)
