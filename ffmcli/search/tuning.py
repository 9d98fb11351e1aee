"""The stages of `tune`, in order: model types, trees, settings by Optuna, and a blend."""

import heapq
import json
import math
import time
from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any

from ffmcli.config.messages import format_list, format_setting, log_info, warn
from ffmcli.config.settings import BLEND_SETTINGS, MODELS, TUNABLE_SETTINGS
from ffmcli.errors import BrokenExtraError, MissingExtraError, UsageError, import_extra
from ffmcli.losses.metrics import ScoredRows
from ffmcli.models.record import ValidationPoint
from ffmcli.models.registry import get_model_definition
from ffmcli.models.trained import TrainedModel
from ffmcli.search.blend import MAX_BLEND_MEMBERS, choose_blend_weights, get_blend_model_type
from ffmcli.search.significance import is_significant_gain
from ffmcli.search.workers import (
    SIZE_OPTIONS,
    TIMED_OUT,
    TrialConfig,
    TrialOptions,
    TrialResult,
    TrialWorker,
    WorkerPool,
)
from ffmcli.training.data import TrainingData
from ffmcli.training.defaults import round_to_two_digits
from ffmcli.training.loop import RunContext
from ffmcli.training.progress import Trial
from ffmcli.training.stopping import get_objective_value

_MULTIPLIER_RANGES = {"lr": (1 / 5, 5), "l2": (1 / 20, 20), "accumulator": (1 / 50, 20)}
_RANDOM_TRIAL_COUNT = 5
_HIGH_EFFORT, _MIN_SECONDS_FOR_HIGH_EFFORT = 4, 30  # of the search for crosses
_TREE_COUNTS, _MODEL_TYPES_WITH_TREES = (30, 100), 3
_MIN_TRIALS_FOR_MODEL_TYPES = 12  # with fewer, all trials go to the settings
_MIN_DEFAULT_TRIALS = 10  # the default budget is extended to fit this many
_BLEND_CANDIDATE_COUNT, _BLEND_WEIGHT_BUDGET = 8, 50_000_000
# Fractions of the objective value. A model type within the tolerance of the best is tuned too.
_TOLERANCE, _TOLERANCE_WITH_TREES, _TOLERANCE_IF_FAST = 0.005, 0.015, 0.05
_UNBLENDABLE_PENALTY, _MIN_BLEND_GAIN = 0.01, 0.0002


class Tuner:
    """Searches the options that the request of `data` leaves open, within its budget."""

    def __init__(self, data: TrainingData, context: RunContext) -> None:
        self._request, self._context = data.request, context
        self._pool = WorkerPool(data, context.recovery)
        self._trials: list[Trial] = []
        self._trial_cache: dict[str, Trial] = {}  # by the requested options
        self._scored_rows: dict[str, ScoredRows] = {}  # of the blend candidates, by their options
        self._best_model: TrainedModel | None = None
        self._max_trials, self._deadline = math.inf, math.inf

    @property
    def _best_trial(self) -> Trial:
        return min(self._trials, key=_get_penalized_value, default=Trial({}))

    def find_best_options(self, start_time: float) -> TrialOptions:
        """Run the trials. The first has the options of `train`, and always finishes."""
        request, checkpoint, budget = self._request, self._context.checkpoint, self._request.budget
        assert budget
        self._check_has_free_settings()
        checkpoint.open_file(lambda: self._pool.call_first_worker(TrialWorker.compute_fingerprint))
        if not (initial_options := checkpoint.replay_stage()):
            effort = _HIGH_EFFORT if budget.seconds >= _MIN_SECONDS_FOR_HIGH_EFFORT else 1
            initial_options = [
                self._pool.call_first_worker(TrialWorker.find_initial_options, effort)
            ]
            checkpoint.finish_stage(initial_options)
        for key, content in iter(checkpoint.replay_stage, None):
            self._trial_cache[key] = Trial.from_json(content)
        (first,) = baselines = self._run_trials(initial_options)
        min_seconds = _MIN_DEFAULT_TRIALS * first.seconds if budget.is_extensible else 0
        self._max_trials = budget.trials
        self._deadline = start_time + max(budget.seconds, min_seconds)

        has_fixed_layout = request.initial_model or request.is_ranking
        if budget.trials >= _MIN_TRIALS_FOR_MODEL_TYPES and not has_fixed_layout:
            if not request.user_options.keys() & {"model", "optimizer", "l1", *TUNABLE_SETTINGS}:
                baselines += self._run_trials(
                    _get_shared_options(first) | {"model": name}
                    for name in MODELS
                    if name != first.model_type
                )
            baselines = self._search_trees(baselines, initial_options[0])
        self._search_settings(baselines)
        self._search_blend()
        return self._best_trial.options

    def fit_best_model(self) -> TrainedModel:
        """Return the model that `train` produces with the best options."""
        if self._best_model and self._request.valid:
            return self._best_model
        log_info("Training the best.")
        return self._pool.call_first_worker(TrialWorker.fit_model, self._best_trial.options)

    def _check_has_free_settings(self) -> None:
        size, names = get_model_definition(self._request.settings.model).size, ["lr", "l2"]
        if size and size.tuning_range and not self._request.initial_model:
            names.append(size.name)
        if not set(names) - self._request.user_options.keys():
            raise UsageError(
                f"there is nothing to tune: leave out one of {format_list(names, format_setting)}"
            )

    def _get_remaining_seconds(self) -> float:
        """Return the time for trials, less that for training a blend of the best, on all rows."""
        best_trials = heapq.nsmallest(MAX_BLEND_MEMBERS, self._trials, _get_penalized_value)
        reserved = sum(trial.seconds for trial in best_trials) * (1 if self._request.valid else 2)
        return self._deadline - time.monotonic() - reserved

    def _is_near_best(self, trial: Trial, tolerance: float) -> bool:
        margin = tolerance * abs(self._best_trial.objective_value)
        best_value, value = map(_get_penalized_value, (self._best_trial, trial))
        return not is_significant_gain(best_value, value, 0, margin)

    def _has_budget(self) -> bool:
        return len(self._trials) < self._max_trials and self._get_remaining_seconds() > 0

    def _run_trials(self, candidates: Iterable[TrialOptions]) -> list[Trial]:
        """Run as many of `candidates` as the budget allows, and return their trials."""
        pending, first_index = iter(candidates), len(self._trials)
        while self._has_budget():
            batch_size = int(min(len(self._pool.workers), self._max_trials - len(self._trials)))
            if not (batch := list(islice(pending, batch_size))):
                break
            limits = self._best_trial.objective_value, self._get_remaining_seconds()
            configs = {
                key: TrialConfig(options, *limits)
                for options in batch
                if (key := _get_cache_key(options)) not in self._trial_cache
            }
            results = dict(zip(configs, self._pool.run_trials([*configs.values()]), strict=True))
            for key in map(_get_cache_key, batch):
                result = results.get(key) or TrialResult(self._trial_cache[key])
                if key not in self._trial_cache and result.trial.status != TIMED_OUT:
                    self._context.checkpoint.finish_stage([key, result.trial.to_json()])
                self._trial_cache[key] = result.trial
                self._record_result(result)
        return self._trials[first_index:]

    def _record_result(self, result: TrialResult) -> None:
        trial, model, scored_rows = result
        self._trials.append(trial)
        if is_best := trial is self._best_trial and self._trials.count(trial) == 1:
            self._best_model = model
            if model:
                self._context.recovery.offer_model(model)
        if scored_rows:
            self._scored_rows[_get_cache_key(trial.options)] = scored_rows
            for key in self._scored_rows.keys() - self._get_blend_candidates().keys():
                del self._scored_rows[key]
        self._context.observer.trial(trial, is_best)

    def _search_trees(self, baselines: list[Trial], initial_options: TrialOptions) -> list[Trial]:
        """Return the baseline trial of each model type, with as many trees as helped."""
        allows_trees = self._request.is_table and self._request.train.table_options.trees is None
        if not (allows_trees and self._get_remaining_seconds() > 0 and _can_import_lightgbm()):
            return baselines
        for tree_count in _TREE_COUNTS:
            if self._get_remaining_seconds() < tree_count * baselines[0].seconds / 2:
                break  # each tree adds a field
            # The smallest model, which extra fields slow down least, shows whether trees help.
            ranked = sorted(
                (trial for trial in baselines if trial.best_point), key=_get_penalized_value
            )
            smallest = min(ranked, key=lambda trial: trial.weight_count)
            options_by_type = {
                trial.model_type: _get_shared_options(trial) | {"model": trial.model_type}
                if "model" in trial.options
                else initial_options
                for trial in (smallest, *ranked[: _MODEL_TYPES_WITH_TREES - 1])
            }
            cheap, *expensive = (
                options | {"trees": tree_count} for options in options_by_type.values()
            )
            trials, trees_have_helped = self._run_trials([cheap]), tree_count > _TREE_COUNTS[0]
            if trials and (
                trees_have_helped or self._is_near_best(trials[0], _TOLERANCE_WITH_TREES)
            ):
                trials += self._run_trials(expensive)
            if self._best_trial not in trials:
                break
            baselines = trials
        return baselines

    def _search_settings(self, baselines: list[Trial]) -> None:
        """Sample settings around the baselines of the best model types."""
        optuna = import_extra("optuna", "tune")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        max_seconds = self._get_remaining_seconds() / _RANDOM_TRIAL_COUNT  # for each trial
        selected = self._select_baselines(baselines, max_seconds)
        seed = self._request.settings.seed % 2**32
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIAL_COUNT)
        study = optuna.create_study(sampler=sampler)
        for model_type, trial in selected.items():
            sizes = {
                f"{model_type} size": trial.options[name]
                for name in SIZE_OPTIONS & {*trial.options}
            }
            multipliers = dict.fromkeys(_MULTIPLIER_RANGES, 1.0)
            study.enqueue_trial({"model": model_type, **multipliers, **sizes})
            self._suggest_options(sample := study.ask(), selected, max_seconds)
            study.tell(sample, trial.objective_value)
        while self._has_budget():
            samples = [study.ask() for _ in range(len(self._pool.workers))]
            batch = [self._suggest_options(sample, selected, max_seconds) for sample in samples]
            for sample, trial in zip(samples, self._run_trials(batch), strict=False):
                study.tell(sample, trial.objective_value)

    def _select_baselines(self, baselines: list[Trial], max_seconds: float) -> dict[str, Trial]:
        """Return the model types near the best, or fast ones if those allow too few trials."""
        selected = [trial for trial in baselines if self._is_near_best(trial, _TOLERANCE)]
        if all(trial.seconds > max_seconds / 2 for trial in selected):
            selected = [
                trial
                for trial in baselines
                if trial.seconds < max_seconds / 10
                and self._is_near_best(trial, _TOLERANCE_IF_FAST)
            ] or selected
        return {trial.model_type: trial for trial in selected}

    def _suggest_options(
        self, sample: Any, baselines: dict[str, Trial], max_seconds: float
    ) -> TrialOptions:
        """Return the options of the Optuna trial `sample`, with sizes that fill SIMD vectors."""
        baseline = baselines[sample.suggest_categorical("model", list(baselines))]
        options, size = dict(baseline.options), get_model_definition(baseline.model_type).size
        for name, bounds in _MULTIPLIER_RANGES.items():
            if name in options and name not in self._request.user_options:
                multiplier = sample.suggest_float(name, *bounds, log=True)
                options[name] = round_to_two_digits((options[name] or 1e-5) * multiplier)
        if size and size.tuning_range and size.name in options:
            (low, high), current = size.tuning_range, options[size.name]
            high = int(min(max(high, current), current * max(max_seconds / baseline.seconds, 1)))
            value = sample.suggest_int(f"{baseline.model_type} size", low, high, log=True)
            options[size.name] = value if value < 4 else 4 * round(value / 4)
        return options

    def _get_blend_candidates(self) -> dict[str, Trial]:
        """Return the best blendable trials that have the same fields, and the best of each type."""
        blendable = [trial for trial in self._trials if trial.field_aware_weight_count is not None]
        blendable.sort(key=_get_penalized_value)
        compatible = [
            trial
            for trial in blendable
            if _get_shared_options(trial) == _get_shared_options(blendable[0])
        ]
        best_by_type = {trial.model_type: trial for trial in reversed(compatible)}
        candidates = *compatible[:_BLEND_CANDIDATE_COUNT], *best_by_type.values()
        return {_get_cache_key(trial.options): trial for trial in candidates}

    def _search_blend(self) -> None:
        candidates, request, best = self._get_blend_candidates(), self._request, self._best_trial
        is_excluded = request.initial_model or request.user_options.keys() & {"factors", "l1"}
        if len(candidates) < 3 or is_excluded:
            return
        for key in candidates.keys() - self._scored_rows.keys():  # a checkpoint stores no scores
            (result,) = self._pool.run_trials([TrialConfig(candidates[key].options, -math.inf)])
            assert result.scored_rows
            self._scored_rows[key] = result.scored_rows
        members = list(candidates.values())

        def measure_point(rows: ScoredRows) -> ValidationPoint:
            point = members[0].best_point
            assert point
            return ValidationPoint(point.epoch, point.train_loss, rows.compute_metrics(point.valid))

        def compute_objective(rows: ScoredRows) -> float:
            return get_objective_value(measure_point(rows), request.settings)

        def fits_budget(indices: Collection[int]) -> bool:
            trials = [members[index] for index in indices]
            model_type = get_blend_model_type([trial.model_type for trial in trials])
            is_field_aware = get_model_definition(model_type).needs_fields
            weight_count = sum(
                (trial.field_aware_weight_count or 0) if is_field_aware else trial.weight_count
                for trial in trials
            )
            return weight_count <= max(2 * best.weight_count, _BLEND_WEIGHT_BUDGET)

        member_rows = [self._scored_rows[key] for key in candidates]
        weights, blended_rows = choose_blend_weights(member_rows, fits_budget, compute_objective)
        value = compute_objective(blended_rows)
        if len(weights) > 1 and is_significant_gain(value, best.objective_value, _MIN_BLEND_GAIN):
            blend = [
                {"share": weight}
                | {
                    name: members[index].options[name]
                    for name in BLEND_SETTINGS
                    if name in members[index].options
                }
                for index, weight in weights.items()
            ]
            options = _get_shared_options(members[0]) | {"blend": blend}
            trial = Trial(options, value, measure_point(blended_rows), f"a blend of {len(blend)}")
            self._record_result(TrialResult(trial))


def _can_import_lightgbm() -> bool:
    try:
        import_extra("lightgbm", "trees")
    except MissingExtraError as error:
        if isinstance(error, BrokenExtraError):
            warn(f"No trees are tried: {error.message}")
        return False
    return True


def _get_penalized_value(trial: Trial) -> float:
    """Return the sort key. It penalizes unblendable types, as a blend's gain is more reliable."""
    is_unblendable = (
        trial.model_type and not get_model_definition(trial.model_type).supports_blending
    )
    value = trial.objective_value
    return value + _UNBLENDABLE_PENALTY * abs(value) if is_unblendable else value


def _get_shared_options(trial: Trial) -> TrialOptions:
    """Return the options that all members of a blend must have in common."""
    return {name: value for name, value in trial.options.items() if name not in BLEND_SETTINGS}


def _get_cache_key(options: TrialOptions) -> str:
    return json.dumps(options, sort_keys=True)
