"""The workers that run the trials of `tune`: this process, or each worker of a cluster."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from ffmcli.backends.trainer import Result
from ffmcli.config.messages import format_setting, suppress_messages
from ffmcli.config.settings import MODELS, TUNABLE_SETTINGS
from ffmcli.data.selection import MIN_ROWS_FOR_HOLDOUT
from ffmcli.errors import DataError, DivergedError, MissingExtraError, UsageError
from ffmcli.losses.metrics import ScoredRows
from ffmcli.models.registry import get_model_definition
from ffmcli.models.trained import TrainedModel
from ffmcli.search.blend import can_blend, get_blend_model_type
from ffmcli.search.crosses import search_options
from ffmcli.search.half_life import choose_half_lives, list_half_life_candidates
from ffmcli.search.planner import fit_models, plan_runs
from ffmcli.training.cluster import ClusterData
from ffmcli.training.data import TrainingData
from ffmcli.training.loop import EpochLoop, RunContext, run_trial
from ffmcli.training.plan import create_run
from ffmcli.training.progress import Observer, Trial
from ffmcli.training.recovery import ModelRecovery
from ffmcli.training.splits import Split, get_hold_out, report_hold_out
from ffmcli.training.stopping import get_objective_value

TIMED_OUT = "out of time"
SIZE_OPTIONS = {size.name for name in MODELS if (size := get_model_definition(name).size)} & {
    *TUNABLE_SETTINGS
}

TrialOptions = dict[str, Any]  # options of `train`, in addition to the user's


class TrialConfig(NamedTuple):
    options: TrialOptions
    best_value: float = math.inf  # the objective value of the best trial so far
    timeout_seconds: float = math.inf


class TrialResult(NamedTuple):
    trial: Trial
    model: TrainedModel | None = None  # only if it is a new best
    scored_rows: ScoredRows | None = None  # only if it can be blended


class _TrialTimeoutError(Exception):
    """A trial exceeded its `timeout_seconds`."""


class _Deadline(Observer):
    """Ends a trial on timeout. Trials are not pruned by loss, as slow convergence often wins."""

    def __init__(self, timeout_seconds: float) -> None:
        self._end_time = time.monotonic() + timeout_seconds

    def progress(self, epoch: int, fraction: float) -> None:
        if time.monotonic() > self._end_time:
            raise _TrialTimeoutError


class TrialWorker:
    """Runs trials on all rows of `data`, which it parses once."""

    def __init__(self, data: TrainingData, recovery: ModelRecovery | None = None) -> None:
        self._data, self._request = data, data.request
        self._recovery = recovery or ModelRecovery()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the request, so that Dask never transfers parsed rows."""
        return TrialWorker, (TrainingData(self._request),)

    def compute_fingerprint(self) -> str:
        return self._data.compute_fingerprint()

    def find_initial_options(self, effort: float) -> TrialOptions:
        """Return the crosses, the settings and the half-life that `train` would find."""
        report_hold_out(_require_hold_out(self._data))
        data = search_options(self._data, effort)
        options = {
            name: value
            for name, value in data.request.user_options.items()
            if name not in self._request.user_options
        }
        if self._request.allows_search:
            options |= {
                "cross": list(map(list, data.request.train.table_options.cross)),
                "crosses": False,
            }
        run = create_run(data, _require_hold_out(data))
        if candidates := list_half_life_candidates(run):
            context = RunContext(recovery=self._recovery)
            with suppress_messages():
                _, half_lives = choose_half_lives(run_trial(run, context), candidates, context)
            options |= dict.fromkeys(candidates, 0) | half_lives
        return options

    def fit_model(self, options: TrialOptions) -> TrainedModel:
        """Return the model that `train` produces with `options`."""
        request = replace(self._request.override_options(options), budget=None)
        context = RunContext(recovery=self._recovery, offers_models=True)
        with suppress_messages():
            return fit_models(plan_runs(replace(self._data, request=request), context), context)

    def evaluate_config(self, config: TrialConfig) -> TrialResult:
        context = RunContext(_Deadline(config.timeout_seconds), self._recovery)
        is_first = config.best_value == math.inf
        try:
            data = self._data.override_options(config.options)
            data.load_rows()  # which does not count toward the trial's time
            start_time = time.monotonic()
            with nullcontext() if is_first else suppress_messages():
                run = create_run(data, _require_hold_out(data))
            model = EpochLoop(run, context).run_epochs()
        except (
            _TrialTimeoutError,
            DataError,
            DivergedError,
            MissingExtraError,
            UsageError,
        ) as error:
            if is_first:
                raise  # the defaults must work; other settings may exhaust memory or diverge
            status = TIMED_OUT if isinstance(error, _TrialTimeoutError) else "failed"
            return TrialResult(Trial(config.options, status=status))
        point, settings = model.record.best_point, run.settings
        assert point
        size = get_model_definition(settings.model).size
        excluded = SIZE_OPTIONS - {size and size.name} | self._request.options.keys()
        # If the user chose the model type, a blend must have that type.
        is_blendable = (
            can_blend(model)
            and not model.items
            and (
                "model" not in self._request.user_options
                or get_blend_model_type([settings.model]) == settings.model
            )
        )
        field_aware_count = len(model.features) * len(model.features.fields) * model.spec.factors
        trial = Trial(
            config.options
            | {name: getattr(settings, name) for name in TUNABLE_SETTINGS if name not in excluded},
            get_objective_value(point, settings),
            point,
            f"epoch {point.epoch:g}",
            settings.model,
            len(model.weights),
            field_aware_count if is_blendable else None,
            time.monotonic() - start_time,
        )
        return TrialResult(
            trial,
            model if trial.objective_value < config.best_value else None,
            run.create_validation_scorer(model)(model.weights) if is_blendable else None,
        )


class WorkerPool:
    """A `TrialWorker` in this process, or one on each worker if `data` is on a cluster."""

    def __init__(self, data: TrainingData, recovery: ModelRecovery) -> None:
        self._cluster = data.cluster if isinstance(data, ClusterData) else None
        self.workers: list[Any] = [TrialWorker(data, recovery)]
        if cluster := self._cluster:
            options = {
                "threads": cluster.threads_per_worker,
                "memory": cluster.memory_per_worker // 4,
            }
            request = replace(data.request, user_options=options | dict(data.request.user_options))
            workers = (TrialWorker(TrainingData(request)) for _ in cluster.workers)
            self.workers = cluster.store_per_worker(workers)

    def call_first_worker(self, method: Callable[..., Result], *arguments: Any) -> Result:
        if cluster := self._cluster:
            return cluster.gather_results(
                [cluster.submit_task(0, method, self.workers[0], *arguments)]
            )[0]
        return method(self.workers[0], *arguments)

    def run_trials(self, configs: list[TrialConfig]) -> list[TrialResult]:
        """Run `configs` concurrently, at most one on each worker."""
        if not (cluster := self._cluster):
            return list(map(self.workers[0].evaluate_config, configs))
        futures = [
            cluster.submit_task(index, TrialWorker.evaluate_config, self.workers[index], config)
            for index, config in enumerate(configs)
        ]
        return cluster.gather_results(futures)


def _require_hold_out(data: TrainingData) -> Split | None:
    """Return the hold-out, or None if the request has validation data."""
    if not ((split := get_hold_out(data)) or data.request.valid):
        raise UsageError(
            f"tuning needs {MIN_ROWS_FOR_HOLDOUT:,} rows to hold some out, or "
            f"{format_setting('valid')}"
        )
    return split
