"""Builds one ordinary model whose score is a weighted mean of others, and selects its members.

A pair's term is a sum over the factors, so it suffices to concatenate the members' vectors, each
multiplied by the square root of its weight. LR has none, and FM and FwFM are special cases of FFM.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from ffmcli.config import limits
from ffmcli.config.messages import format_setting
from ffmcli.config.settings import DEFAULT_MODEL, MODELS, Settings
from ffmcli.errors import UsageError
from ffmcli.losses.metrics import ScoredRows
from ffmcli.models.base.definition import VectorPairs
from ffmcli.models.base.tensors import copy_rows
from ffmcli.models.registry import get_model_definition
from ffmcli.models.trained import TrainedModel

MAX_BLEND_MEMBERS = 4  # that `choose_blend_weights` selects
_SELECTION_STEPS = 10


def get_blend_model_type(model_types: Sequence[str]) -> str:
    """Return the model type that can represent a blend of `model_types`."""
    if any(get_model_definition(name).needs_fields for name in model_types):
        return DEFAULT_MODEL
    return next((name for name in model_types if get_model_definition(name).size), model_types[0])


def check_blend(members: Sequence[Settings]) -> None:
    if not all(get_model_definition(member.model).supports_blending for member in members):
        supported = [name for name in MODELS if get_model_definition(name).supports_blending]
        raise UsageError(f"{format_setting('blend')} takes only the models {', '.join(supported)}")
    if sum(member.factors for member in members) > limits.MAX_FACTORS:
        raise UsageError(
            f"the models of {format_setting('blend')} have over {limits.MAX_FACTORS:,} factors"
        )


def can_blend(model: TrainedModel) -> bool:
    """Return whether `model` can be blended. Vectors cannot express negative in-field weights."""
    features = model.features
    is_single_valued = (features.entries_per_row == 1).all() and (features.field_of >= 0).all()
    return get_model_definition(model.spec.model_type).supports_blending and bool(
        is_single_valued or not _get_field_weights_name(model)
    )


def blend_models(models: Sequence[TrainedModel], blend_weights: Sequence[float]) -> TrainedModel:
    """Blend `models`, which have the same features.

    The first member of the blend's own model type provides the settings and the linear state.
    """
    if not all(map(can_blend, models)):
        raise UsageError(
            f"{format_setting('blend')} takes weights for the fields only if each row has each "
            "field once"
        )
    first, specs = models[0], [model.spec for model in models]
    scales = np.multiply(blend_weights, [spec.label_scale for spec in specs])
    spec = replace(
        first.spec,
        model_type=get_blend_model_type([spec.model_type for spec in specs]),
        factors=sum(spec.factors for spec in specs),
        label_mean=float(np.average([spec.label_mean for spec in specs], weights=blend_weights)),
        label_scale=float(scales.sum() / sum(blend_weights)),
    )
    fractions = (scales / scales.sum()).astype(np.float32)
    template = next((model for model in models if model.spec.model_type == spec.model_type), None)
    state, settings = (template.state, template.record.settings) if template else ({}, None)
    blend = TrainedModel.create_zeroed(spec, first.features, state)
    if settings and spec.factors:
        settings = replace(settings, factors=spec.factors)
    blend.record, blend.schema_json = replace(first.record, settings=settings), first.schema_json
    for key, array in state.items():
        blend.state[key][: blend.layout.linear_end] = array[: blend.layout.linear_end]
    for name, tensor in blend.layout.tensors.items():
        for rows in tensor.split_rows():
            if tensor.has_random_init:
                shape = len(rows), *tensor.shape[1:-1]
                member_vectors = [
                    _expand_vectors(model, name, rows, shape) * np.sqrt(fraction)
                    for model, fraction in zip(models, fractions, strict=True)
                    if model.spec.factors
                ]
                values = np.concatenate(member_vectors, axis=-1)
            else:
                values = np.tensordot(
                    fractions, [model.read_tensor(name, rows) for model in models], 1
                )
            tensor.write_rows(blend.weights, values, rows)
        if tensor.has_random_init:
            _concatenate_states(models, blend, name)
    return blend


def _get_field_weights_name(model: TrainedModel) -> str | None:
    pairs = model.layout.pair_term
    return pairs.field_weights if isinstance(pairs, VectorPairs) else None


def _expand_vectors(
    model: TrainedModel, name: str, rows: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the vectors of tensor `name`, repeated for each field if `shape` is field-aware.

    The weight r of two fields scales the vectors between them: both by √|r|, and one by its sign.
    """
    vectors = model.read_tensor(name, rows)
    if vectors.shape[:-1] == shape:
        return vectors
    scales = np.ones(shape, np.float32)
    if field_weights_name := _get_field_weights_name(model):
        upper = np.triu(model.read_tensor(field_weights_name), 1)
        roots = np.sqrt(np.abs(upper))
        scales = (np.copysign(roots, upper) + roots.T)[model.features.first_fields[rows]]
    return vectors[:, None] * scales[:, :, None]


def _concatenate_states(models: Sequence[TrainedModel], blend: TrainedModel, name: str) -> None:
    """Copy the per-weight optimizer state of tensor `name` from members of the blend's type."""
    tensor, start = blend.layout.tensors[name], 0
    rows = np.arange(tensor.row_count)
    for model in models:
        end = start + model.spec.factors
        if model.spec.model_type == blend.spec.model_type:
            source = model.layout.tensors[name]
            target = replace(tensor, offsets=tensor.offsets[..., start:end].copy())
            for key in blend.get_tensor_arrays(name).keys() - {""}:
                copy_rows(
                    source.get_view(model.state[key], rows), target.get_view(blend.state[key], rows)
                )
        start = end


def choose_blend_weights(
    member_rows: Sequence[ScoredRows],
    fits_budget: Callable[[Collection[int]], bool],
    compute_objective: Callable[[ScoredRows], float],
) -> tuple[dict[int, int], ScoredRows]:
    """Select members greedily, with replacement, starting from the first (Caruana et al. 2004).

    Return how often each member index was selected, and the rows as that blend scores them.
    """

    def blend_scores(counts: Counter[int]) -> ScoredRows:
        total = sum(count * member_rows[index].scores for index, count in counts.items())
        return member_rows[0]._replace(scores=np.asarray(total / counts.total()))

    def evaluate_blend(counts: Counter[int]) -> float:
        return compute_objective(blend_scores(counts))

    steps = [Counter([0])]
    for _ in range(_SELECTION_STEPS - 1):
        extended = (steps[-1] + Counter([index]) for index in range(len(member_rows)))
        allowed = (
            counts
            for counts in extended
            if len(counts) == 1 or (len(counts) <= MAX_BLEND_MEMBERS and fits_budget(counts))
        )
        steps.append(min(allowed, key=evaluate_blend))
    best = min(steps, key=evaluate_blend)
    return dict(best.most_common()), blend_scores(best)
