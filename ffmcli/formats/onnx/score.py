"""A model's scoring as a graph: from entries to the prediction, mirroring `data.packing`."""

import math
import operator
from functools import reduce
from typing import NamedTuple

import numpy as np

from ffmcli.models.base.definition import HashedPairs, VectorPairs
from ffmcli.models.trained import TrainedModel
from ffmcli.tables.fields.onnx.graph import GraphBuilder, Tensor, concatenate, find_tuples, where

_MAX_FLOATS_PER_STEP = 2048  # per row


class GraphEntries(NamedTuple):
    """The entries of a batch. Each tensor has shape [rows, entries]."""

    features: Tensor  # int64: -1 is unseen
    fields: Tensor  # int64: the index among the model's fields, or -1
    values: Tensor  # float32: 0 is no entry
    has_one_per_field: bool = False  # whether entry f belongs to field f


def build_sparse_entries(graph: GraphBuilder, model: TrainedModel) -> GraphEntries:
    model_features, shape = model.features, ("N", "entries")
    ids = graph.add_input("ids", np.int64, "Each entry's id.", shape)
    values = graph.add_input("values", np.float32, "Its value. Fill up short rows with 0.", shape)
    fields = ids * 0
    if model_features.has_fields:
        field_input = graph.add_input("fields", np.int64, "Its field.", shape)
        fields = field_input.map_keys(
            model_features.fields.view(np.int64), np.arange(len(model_features.fields))
        )
    regular = np.flatnonzero(~model_features.is_fallback)
    unique_ids, codes = np.unique(model_features.ids[regular].view(np.int64), return_inverse=True)
    if model_features.ids_by_field:
        columns = ids.map_keys(unique_ids, np.arange(len(unique_ids))), np.maximum(fields, 0)
        indices = find_tuples(columns, np.stack([codes, model_features.first_fields[regular]]))
        features = indices.index_into(np.append(regular, -1))
    else:
        features = ids.map_keys(unique_ids[codes], regular)
    features = where(
        features < 0, fields.index_into(np.append(model_features.fallbacks, -1), np.int64), features
    )
    if (unknown_field := model.layout.unknown_field) < 0:
        features = where(fields < 0, -1, features)
    elif unknown_field < len(model_features.fields):
        fields = where(fields < 0, unknown_field, fields)
    return GraphEntries(features, fields, where(np.isnan(values), 0, values))


def build_prediction(model: TrainedModel, entries: GraphEntries) -> Tensor:
    spec, interaction = model.spec, model.layout.pair_term
    entries = _scale_values(model, _append_constants(model, entries))
    features, fields, values, _ = entries
    squares, norm = values * values, None
    if not spec.preset.includes_unseen_in_norm:
        unseen = np.minimum(squares, 1) * (fields >= 0).astype(np.float32)
        squares = where(features < 0, unseen, squares)
    values = where(features < 0, 0, values)
    if spec.normalize:
        squared_norm = squares.sum(1)
        norm = 1 / where(squared_norm > 0, squared_norm, 1)
        values = values * np.sqrt(norm).expand_dims()
    entries, terms = entries._replace(values=values), []
    if "linear" in model.layout.tensors:
        terms.append((features.index_into(_pad_table(model.read_tensor("linear"))) * values).sum(1))
    if isinstance(interaction, HashedPairs):
        terms.append(_score_hashed_pairs(model, interaction, entries))
    elif interaction and interaction.score:
        tensors = map(model.read_tensor, interaction.tensors)
        terms.append(
            interaction.score(*(_gather_terms(tensor, entries).sum(1) for tensor in tensors))
        )
    elif interaction:
        pairs = _score_vector_pairs(model, interaction, entries)
        terms.append(pairs * norm if norm and interaction.norm_power == 2 else pairs)
    score = sum((term.astype(np.float64) for term in terms), model.bias)
    return spec.loss.predict(score * spec.label_scale + spec.label_mean)


def _pad_table(table: np.ndarray, fill_value: float = 0) -> np.ndarray:
    """Return `table` with one more row of `fill_value`, which the index -1 selects."""
    return np.concatenate([table, np.full((1, *table.shape[1:]), fill_value, table.dtype)])


def _append_constants(model: TrainedModel, entries: GraphEntries) -> GraphEntries:
    (features, fields, values, _), constants = entries, model.index.constants
    if not len(constants.features):
        return entries
    is_constant = fields.index_into(_pad_table(constants.index_by_field >= 0))
    is_constant |= features.index_into(_pad_table(constants.index_by_feature >= 0))
    inputs = features, fields, where(is_constant, 0, values)
    rows = values.sum(1, keepdims=True)
    appended = (
        tensor.to_tensor(constant[None]).broadcast_like(rows)
        for tensor, constant in zip(inputs, constants, strict=False)
    )
    return GraphEntries._make([*map(concatenate, zip(inputs, appended, strict=True)), False])


def _scale_values(model: TrainedModel, entries: GraphEntries) -> GraphEntries:
    features, fields, values, _ = entries
    if not model.features.is_scaled:
        return entries
    scale_indices = fields if model.features.has_fields else features
    scales = scale_indices.index_into(_pad_table(model.features.scales))
    numbers, rules = values, model.index.value_rules
    if len(rules.rules):
        rule = features.index_into(_pad_table(rules.rule_indices, -1), np.int64)
        low, high, center, unit = (rule.index_into(column) for column in rules.rules.T)
        standardized = (np.minimum(np.maximum(values, low), high) - center) / unit
        numbers, scales = where(rule < 0, values, standardized), where(rule < 0, scales, 1)
    compressed = np.sign(numbers) * np.log1p(np.abs(numbers)) * scales
    return entries._replace(values=where(scales.equals(0) | values.equals(0), values, compressed))


def _gather_terms(vectors: np.ndarray, entries: GraphEntries) -> Tensor:
    """Return xᵢvᵢ, with shape [rows, entries, factors of a feature]."""
    table = _pad_table(vectors.reshape(len(vectors), -1))
    return entries.features.index_into(table) * entries.values.expand_dims()


def _score_vector_pairs(
    model: TrainedModel, interaction: VectorPairs, entries: GraphEntries
) -> Tensor:
    """Return half of all products of two field sums, minus each entry's product with itself."""
    (features, fields, values, has_one_per_field), field_count = entries, len(model.features.fields)
    vectors = model.read_tensor(interaction.tensors[0])
    if vectors.ndim == 3 and has_one_per_field and field_count > 1:
        return _score_field_pairs(vectors, entries)
    terms, squares = _gather_terms(vectors, entries), _pad_table(np.square(vectors).sum(axis=-1))
    if vectors.ndim == 2 and not interaction.field_weights:
        sums = terms.sum(1)
        return ((sums * sums).sum(1) - (features.index_into(squares) * values * values).sum(1)) / 2
    is_in_field = (
        None if has_one_per_field else fields.expand_dims(1).equals(np.arange(field_count)[:, None])
    )
    sums = is_in_field.astype(np.float32) @ terms if is_in_field else terms
    if interaction.field_weights:
        upper = np.triu(model.read_tensor(interaction.field_weights))
        # Without flattening, onnxruntime 1.20 fails on an empty batch.
        flat = sums.apply("Transpose", perm=[0, 2, 1]).reshape(-1, field_count)
        weighted = flat @ (upper + np.triu(upper, 1).T) * flat
        products = weighted.reshape(-1, field_count * vectors.shape[1]).sum(1)
        self_products = features.index_into(squares) * fields.index_into(
            _pad_table(upper.diagonal())
        )
    else:
        sums = sums.reshape(0, field_count, field_count, vectors.shape[2])
        products = (sums * sums.apply("Transpose", perm=[0, 2, 1, 3])).sum([1, 2, 3])
        self_products = where(fields < 0, -1, features * field_count + fields).index_into(
            squares.ravel()
        )
    return (products - (self_products * values * values).sum(1)) / 2


def _score_field_pairs(vectors: np.ndarray, entries: GraphEntries) -> Tensor:
    """Sum the field pairs in steps, since all field sums of a large batch would take gigabytes."""
    (features, _, values, _), (_, field_count, factor_count) = entries, vectors.shape
    table = values.to_tensor(_pad_table(vectors).reshape(-1, factor_count))
    offsets = features * field_count
    pairs, partial_sums = np.array(np.triu_indices(field_count, 1)), []
    for first, second in np.array_split(
        pairs, math.ceil(pairs.shape[1] * factor_count / _MAX_FLOATS_PER_STEP), axis=1
    ):
        left, right = (
            table.apply("Gather", offsets.take_column(source) + target)
            for source, target in ((first, second), (second, first))
        )
        partial_sums.append(
            ((left * right).sum(2) * values.take_column(first) * values.take_column(second)).sum(1)
        )
    return reduce(operator.add, partial_sums)


def _score_hashed_pairs(
    model: TrainedModel, interaction: HashedPairs, entries: GraphEntries
) -> Tensor:
    """Sum the hashed pairs. Two keys are multiplied in 16-bit halves, so that int64 suffices."""
    table = entries.values.to_tensor(model.read_tensor("pairs"))
    keys = entries.features.index_into(interaction.keys, np.int64)

    def gather_weights(left: Tensor, right: Tensor) -> Tensor:
        product = left * (right // 2**16) % 2**16 * 2**16 + left * (right % 2**16)
        return table.apply("Gather", product % 2**32 // 2 ** (32 - interaction.bits))

    values = entries.values
    partner_sums = (
        gather_weights(keys.expand_dims(2), keys.expand_dims(1)) * values.expand_dims(1)
    ).sum(2)
    return ((partner_sums - gather_weights(keys, keys) * values) * values).sum(1) / 2
