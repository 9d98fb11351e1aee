"""A training from its request to its saved model, on this machine or on a cluster."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ffmcli.config.settings import Options
from ffmcli.errors import import_extra
from ffmcli.models.trained import TrainedModel
from ffmcli.search.crosses import search_options
from ffmcli.search.planner import cross_validate, fit_models, plan_runs
from ffmcli.training.checkpoint import Checkpoint
from ffmcli.training.data import TrainingData
from ffmcli.training.loop import RunContext
from ffmcli.training.progress import Observer
from ffmcli.training.recovery import ModelRecovery
from ffmcli.training.request import TrainRequest


def execute_training(
    request: TrainRequest, observer: Observer
) -> tuple[TrainedModel | None, list[dict[str, float]], Options | None]:
    """Tune if requested, plan the final runs, fit them, and save the model.

    Return the model, each fold's metrics and the tuned options. The model is None after
    cross-validation without outputs.
    """
    recovery = ModelRecovery(request.outputs, bool(request.outputs or not request.folds))
    checkpoint = Checkpoint(request.checkpoint, recovery.permission_template)
    context = RunContext(observer, recovery, checkpoint, offers_models=True, reports_cost=True)
    model, fold_metrics, tuned_options = None, list[dict[str, float]](), None
    with recovery.guard_training():
        if request.budget:
            tuned_options, model = _tune_options(request, context)
            request = replace(request.override_options(tuned_options), budget=None)
            context = replace(context, observer=Observer(), checkpoint=Checkpoint())
        if not model:
            with _open_data(request, context.observer) as data:
                if request.folds:
                    runs, fold_metrics = cross_validate(data, context)
                else:
                    data = search_options(data)
                    data.release_tables()
                    runs = plan_runs(data, context)
                model = fit_models(runs, context) if runs else None
            del data, runs  # frees the rows before saving
        if model:
            recovery.save_model(model)
    checkpoint.remove_file()
    return model, fold_metrics, tuned_options


def _tune_options(
    request: TrainRequest, context: RunContext
) -> tuple[Options, TrainedModel | None]:
    """Return the best options, and their model unless it has to be retrained on all rows."""
    from ffmcli.search.tuning import Tuner

    start_time = time.monotonic()
    import_extra("optuna", "tune")
    with _open_data(request, context.observer) as data:
        tuner = Tuner(data, context)
        options = tuner.find_best_options(start_time)
        return options, None if request.retrain else tuner.fit_best_model()


@contextmanager
def _open_data(request: TrainRequest, observer: Observer) -> Iterator[TrainingData]:
    if address := request.cluster:
        from ffmcli.backends.dask.connection import connect_cluster
        from ffmcli.training.cluster import ClusterData, prepare_cluster_request

        request = prepare_cluster_request(request)
        with connect_cluster(address, request.train, request.valid) as cluster:
            yield ClusterData(request, observer, cluster=cluster)
    elif request.is_ranking:
        from ffmcli.ranking.data import ImplicitFeedbackData

        yield ImplicitFeedbackData(request, observer)
    else:
        yield TrainingData(request, observer)
