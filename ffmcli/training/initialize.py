"""The initial weights and optimizer state of a run."""

import math
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from ffmcli.backends.cpu.averaging import can_undo_average
from ffmcli.backends.cpu.optimizer_state import align_state, get_initial_state_values
from ffmcli.config.settings import Settings
from ffmcli.data.feature_selection import choose_features
from ffmcli.data.features import Features
from ffmcli.data.stats import DataStats
from ffmcli.losses.registry import get_loss
from ffmcli.models.base.spec import ModelSpec
from ffmcli.models.base.tensors import copy_rows, fill_uniform
from ffmcli.models.record import TrainingRecord
from ffmcli.models.registry import get_model_definition
from ffmcli.models.trained import TrainedModel
from ffmcli.system.resources import resolve_thread_count
from ffmcli.system.threads import run_partitioned
from ffmcli.temporal.decay import HourCounts
from ffmcli.temporal.expiration import decay_accumulators, get_elapsed_days
from ffmcli.temporal.repeats import append_batch
from ffmcli.temporal.unseen_days import initialize_new_days
from ffmcli.temporal.update_size import get_update_fraction
from ffmcli.training.calibration import fade_temperature_scaling
from ffmcli.training.data import TrainingData


def initialize_model(data: TrainingData, settings: Settings) -> TrainedModel:
    """Return a new model for `data`, or a copy of the initial model extended by new features."""
    stats, previous = data.stats, data.request.initial_model
    previous_record = previous.record if previous else TrainingRecord()
    hours = HourCounts.merge_counts([HourCounts.from_lists(previous_record.hours), stats.hours])
    record = TrainingRecord(
        previous_record.row_count + stats.row_count,
        previous_record.rows_seen,
        previous_record.epochs,
        data.load_rows().columns,
        settings,
        hours=hours.to_lists(),
        batches=append_batch(previous_record.batches, stats.hours),
        initial_rows=previous_record.get_initial_rows() if previous else stats.row_count,
    )
    features = choose_features(
        stats,
        settings,
        previous.features if previous else None,
        data.schema.fallback_fields if data.schema else (),
        get_elapsed_days(previous_record, record),
    )
    update_fraction = get_update_fraction(stats.row_count, record)
    spec = previous.spec if previous else _create_spec(stats, settings, features)
    spec = fade_temperature_scaling(spec, update_fraction)
    initial_state = get_initial_state_values(settings)
    copies_best = settings.early_stop and not can_undo_average(settings)
    buffer_count = copies_best + (settings.averaging < 1)
    model = TrainedModel.create_zeroed(spec, features, initial_state, spare_copies=buffer_count)
    model.record, model.schema = record, data.schema
    model.schema_json = data.compute_once(_serialize_schema)
    for name, value in initial_state.items():
        if value:
            _fill_array(model.state[name], value, resolve_thread_count(settings.threads))
    # L1 never pulls a random initial weight back to zero. So features that are too rare for their
    # gradients to outweigh it start at zero; the others break the symmetry.
    squared_value = stats.row_count / stats.entry_count if spec.normalize else 1
    random_rows = np.flatnonzero(features.counts * squared_value / 4 >= settings.l1**2)
    for name, tensor in model.layout.tensors.items():
        if tensor.has_random_init:
            _randomize_tensor(model, name, random_rows, settings)
        elif tensor.initializer:
            tensor.write_rows(model.weights, tensor.initializer())

    if previous:
        _copy_weights_and_state(previous, model, settings)
        if model.unaveraged_weights is not None and update_fraction < 1:
            # The average moves to the live weights, so a small update starts near the average.
            model.unaveraged_weights -= model.weights
            model.unaveraged_weights *= update_fraction
            model.unaveraged_weights += model.weights
        if spec.preset.decays_on_update:
            decay_accumulators(model, settings, stats)
        initialize_new_days(model, len(previous.features))
    elif spec.preset.centers_labels and (bias := spec.loss.get_initial_bias(stats.labels.mean)):
        model.layout.tensors["bias"].write_rows(model.weights, np.array([bias]))
    data.load_rows().prepare_model(model, previous)
    align_state(model, settings)
    return model


def _serialize_schema(data: TrainingData) -> dict[str, Any] | None:
    if not data.schema:
        return None
    from ffmcli.tables.encode.schema_json import serialize_schema

    return serialize_schema(data.schema)


def _create_spec(stats: DataStats, settings: Settings, features: Features) -> ModelSpec:
    arguments: dict[str, Any] = {"normalize": settings.normalize, "dialect": settings.dialect}
    if size := get_model_definition(settings.model).size:
        arguments[size.name] = (
            size.from_data(stats, features) if size.from_data else getattr(settings, size.name)
        )
    if settings.preset.centers_labels:
        loss, labels = get_loss(settings.task), stats.labels
        transform = loss.fit_score_transform(labels.mean, labels.standard_deviation)
        arguments["label_mean"], arguments["label_scale"] = transform
    return ModelSpec(settings.model, settings.task, **arguments)


def _fill_array(array: np.ndarray, value: float, threads: int) -> None:
    run_partitioned(lambda span: array[span].fill(value), len(array), threads)


def _randomize_tensor(model: TrainedModel, name: str, rows: np.ndarray, settings: Settings) -> None:
    tensor = model.layout.tensors[name]
    high = settings.init_scale / math.sqrt(tensor.shape[-1])
    # FTRL regularizes toward its initial weights, so it is slow to undo a positive mean.
    is_centered = settings.preset.centers_initial_weights or settings.optimizer == "ftrl"
    low = -high if is_centered else 0.0
    salt = np.random.default_rng([settings.seed, zlib.crc32(name.encode())]).integers(2**63)
    keys = model.features.seeds[rows] ^ np.uint64(salt)
    run_partitioned(
        lambda span: fill_uniform(
            tensor.get_view(model.weights, rows[span]), keys[span], low, high
        ),
        len(rows),
        resolve_thread_count(settings.threads),
    )


def _copy_weights_and_state(
    previous: TrainedModel, model: TrainedModel, settings: Settings
) -> None:
    """Copy each tensor of `previous` to a leading slice, as new features and fields come last."""
    if previous.unaveraged_weights is not None and settings.averaging < 1:
        model.unaveraged_weights = model.layout.allocate_weights()
        model.unaveraged_weights[:] = model.weights
    if "rowwise" not in model.state:
        previous = replace(previous, state=previous.expand_state())
    for name, old_tensor in previous.layout.tensors.items():
        rows, new_tensor = np.arange(old_tensor.row_count), model.layout.tensors[name]
        offsets = new_tensor.offsets[tuple(map(slice, old_tensor.offsets.shape))].ravel()
        sources, targets = previous.get_tensor_arrays(name), model.get_tensor_arrays(name)
        for key in sources.keys() & targets.keys():
            target = new_tensor.get_view(targets[key], rows)._replace(offsets=offsets)
            copy_rows(old_tensor.get_view(sources[key], rows), target)
    for key in model.state.keys() & {"adagrad", "rowwise"}:
        # A file stores no state for weights that were never updated.
        np.copyto(model.state[key], settings.accumulator, where=model.state[key] <= 0)
