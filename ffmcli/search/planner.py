"""Turns a request into its list of final runs, by the search that `train` and `tune` share."""

import statistics
from dataclasses import replace
from functools import cache

from ffmcli.config.messages import log_info
from ffmcli.models.trained import TrainedModel
from ffmcli.scoring.drift import count_dataset_entries, report_model_drift
from ffmcli.search.blend import blend_models, check_blend
from ffmcli.search.crosses import search_options
from ffmcli.search.half_life import choose_half_lives, list_half_life_candidates
from ffmcli.training.calibration import apply_temperature_scaling
from ffmcli.training.data import TrainingData
from ffmcli.training.defaults import report_features
from ffmcli.training.loop import EpochLoop, RunContext, run_trial
from ffmcli.training.plan import Run, create_retraining_run, create_run
from ffmcli.training.request import get_member_settings
from ffmcli.training.splits import (
    Split,
    exclude_duplicates,
    get_hold_out,
    iter_extra_hold_outs,
    list_folds,
    report_hold_out,
)


def plan_run(data: TrainingData, context: RunContext, fold: Split | None = None) -> Run:
    """Choose the half-life and the epochs. With `fold`, use only that fold's training rows."""
    context.checkpoint.open_file(data.compute_fingerprint)
    run = create_run(data, split := get_hold_out(data, fold))
    report_hold_out(split)
    candidates = list_half_life_candidates(run)
    if not (split or candidates or data.request.retrain):
        return run
    run, _ = choose_half_lives(run_trial(run, context), candidates, context)
    if split:
        return replace(run, split=None, epochs=_compute_median_best_epoch(run, split))
    return run if data.request.retrain else replace(run, trial_record=None)


def _compute_median_best_epoch(run: Run, split: Split) -> float:
    """Return the median best epoch over up to five validation splits, to reduce variance.

    On samples of 1,500 and 5,000 rows of three tables, one split gave 1.2% more logloss on average.
    """
    records = [run.trial_record]
    for extra_split in iter_extra_hold_outs(run.data, split):
        records.append(EpochLoop(replace(run, split=extra_split), RunContext()).run_epochs().record)
    return statistics.median(
        record.best_point.epoch for record in records if record and record.best_point
    )


def plan_runs(data: TrainingData, context: RunContext) -> list[Run]:
    """Return the final run, or one for each member of a blend."""
    members, runs = list(map(get_member_settings, data.request.blend)), []
    if members:
        check_blend([data.resolve_settings(**member) for member in members])
    for member in members or [{}]:
        runs.append(run := plan_run(data.override_options(member), context))
        # All members must have the same features.
        data = data.override_options(
            {"half_life": run.settings.half_life or 0, "days": run.settings.days}
        )
    return list(map(create_retraining_run, runs)) if data.request.retrain else runs


def cross_validate(
    data: TrainingData, context: RunContext
) -> tuple[list[Run], list[dict[str, float]]]:
    """Return the final run, if the request has outputs, and each fold's metrics.

    The epochs, half-life, settings and crosses are chosen on a hold-out. A fold that may overlap
    it chooses them again, on a hold-out from its own training rows. No fold stops early, which
    would bias its metrics.
    """
    folds, hold_out, fold_metrics = list_folds(data), get_hold_out(data), []
    hold_outs = [hold_out, *iter_extra_hold_outs(data, hold_out)] if hold_out else []

    def plan_fold(fold: Split | None) -> Run:
        return plan_run(search_options(data, fold=fold), context, fold)

    plan_shared_run = cache(lambda: plan_fold(None))
    for fold_number, fold in enumerate(folds, 1):
        title = f"Fold {fold_number} of {len(folds)}"
        if overlaps := any(map(fold.may_overlap, hold_outs)):
            log_info(f"{title} overlaps the hold-out, so it chooses its own epochs and settings.")
        run = plan_fold(fold) if overlaps else plan_shared_run()
        log_info(f"{title}: {fold.description}")
        settings = replace(run.settings, early_stop=False)
        run = Run(run.data, settings, run.epochs, exclude_duplicates(run.data, fold))
        record = run_trial(run, context).trial_record
        assert record
        fold_metrics.append(record.history[-1].valid)
    context.observer.folds(fold_metrics)
    if not data.request.outputs:
        return [], fold_metrics
    plan_shared_run().data.release_tables()
    return [plan_shared_run()], fold_metrics


def fit_models(runs: list[Run], context: RunContext) -> TrainedModel:
    """Return the model of the only run, or the blend of the models of several."""
    request, models = runs[0].data.request, []
    for run in runs:
        if run.trial_record:
            rows = "the training and validation rows" if request.extra_train else "all rows"
            log_info(f"Training on {rows} for {run.epochs:g} epochs.")
        models.append(model := run.model or EpochLoop(run, context).run_epochs())
        if trial := run.trial_record:  # show the losses that chose the epochs
            model.spec = apply_temperature_scaling(model.spec, trial.temperature_scaling)
            model.record = replace(
                model.record, history=trial.history, best_point=trial.best_point, used_holdout=True
            )
        if run.epochs:
            if valid := run.data.valid_stats:
                report_model_drift(
                    valid.name,
                    valid.row_count,
                    count_dataset_entries(model, valid.id_counts),
                    model,
                )
            report_features(model.features, run.data.stats, run.settings)
    if len(models) == 1:
        return model
    model = blend_models(models, [member["share"] for member in request.blend])
    if request.valid and (point := model.record.best_point):
        metrics = run.create_validation_scorer(model)(model.weights).compute_metrics(point.valid)
        model.record = replace(model.record, best_point=replace(point, valid=metrics))
    return model
