"""A report of a model's configuration, training history and strongest effects."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ffmcli.analysis.effects import (
    MAX_HASHED_FEATURES,
    compute_effects,
    find_top_indices,
    lacks_fields,
)
from ffmcli.analysis.population import NUMBER_STD, Population, estimate_population
from ffmcli.config.messages import format_setting, resolve_placeholders
from ffmcli.data.dataset import Dataset, get_memory_budget
from ffmcli.data.inputs import Data
from ffmcli.errors import DataError, UsageError
from ffmcli.models.base.definition import HashedPairs, VectorPairs
from ffmcli.models.names import DisplayNames
from ffmcli.models.trained import TrainedModel
from ffmcli.tables.sources import open_source


class Inspection(NamedTuple):
    report: dict[str, Any]  # JSON values
    fields: list[str]
    pairs: np.ndarray | None  # the strength of every pair of fields


def inspect_model(
    model: TrainedModel, top: int, schema_path: str | None = None, rows: Data | None = None
) -> Inspection:
    """Return the report, with the `top` strongest features and pairs.

    The schema at `schema_path` names the features. Frequencies come from `rows` if given, and
    otherwise from training.
    """
    spec, record, dataset = model.spec, model.record.to_json(), None
    schema = model.schema if schema_path is None else _load_schema(model, schema_path)
    if rows:
        dataset = Dataset.from_source(
            open_source(rows, model.schema), spec.loss, get_memory_budget(None), None
        )
    names = DisplayNames(model, schema)  # validates the schema's field count
    population = estimate_population(model, schema, dataset)
    counts, feature_fields = population.counts, population.feature_fields
    if feature_fields is not None:
        features = replace(model.features, field_of=feature_fields)
        names = DisplayNames(replace(model, features=features), schema)
    main, pairs, feature_pairs = compute_effects(model, population, top)
    strengths = np.sqrt(population.frequencies) * np.abs(main)
    strongest = find_top_indices(strengths, top).tolist()
    reported = strongest + [row for pair in feature_pairs for row in pair[2:]]
    feature_names = dict(zip(reported, names.format_features(np.array(reported, int)), strict=True))
    upper = np.zeros((0, 0)) if pairs is None else np.triu(pairs)
    strongest_pairs = [
        divmod(flat_index, len(upper)) for flat_index in find_top_indices(upper.ravel(), top)
    ]
    tensors = model.layout.tensors.values()
    report = {
        "kind": spec.model_type,
        "task": spec.task,
        "dialect": spec.dialect,
        "factors": spec.factors or None,
        "regions": spec.regions or None,
        "normalize": spec.normalize,
        "features": len(model.features),
        "fields": len(model.features.fields) if model.features.has_fields else None,
        "weights": sum(tensor.row_count * tensor.offsets.size for tensor in tensors),
        "settings": model.record.saved_settings,
        "history": record.get("history", []),
        "kept": record.get("kept"),
        "held_out": record.get("held_out", False),
        "top_features": [
            {
                "feature": feature_names[row],
                "strength": float(strengths[row]),
                "effect": float(main[row]),
                "count": None if counts is None else int(counts[row]),
            }
            for row in strongest
        ],
        "top_field_pairs": [
            {
                "fields": [names.fields[field], names.fields[other_field]],
                "strength": float(upper[field, other_field]),
            }
            for field, other_field in strongest_pairs
        ],
        "top_crosses": [
            {
                "features": [feature_names[first], feature_names[second]],
                "strength": strength,
                "effect": effect,
            }
            for strength, effect, first, second in feature_pairs
        ],
        "assumptions": _list_assumptions(model, population),
    }
    return Inspection(report, names.fields, pairs)


def _load_schema(model: TrainedModel, path: str) -> Any:
    """Load a schema and check its ids, because another table's would give plausible wrong names."""
    from ffmcli.tables.encode.schema_json import load_schema

    if model.schema_json:
        raise UsageError(
            f"the model came from a table and has its names; leave out {format_setting('schema')}"
        )
    features, schema = model.features, load_schema(path)
    if schema.options.hash_bits or not (features.has_fields and features.counts.any()):
        return schema
    is_single_field = (features.field_of >= 0) & ~features.is_fallback
    for field_index, raw_field in enumerate(features.fields.tolist()):
        ids = features.ids[is_single_field & (features.field_of == field_index)]
        if raw_field >= len(schema.ids) or not np.isin(ids, schema.ids[raw_field]).all():
            raise DataError(
                f"the schema does not have the model's ids in field {raw_field}. "
                "Give the one that converted the training data."
            )
    return schema


def _list_assumptions(model: TrainedModel, population: Population) -> list[str]:
    pair_term, is_unpaired = model.layout.pair_term, lacks_fields(model, population)
    has_pairs = pair_term and not is_unpaired
    numeric_count, data_option = np.count_nonzero(population.is_number), format_setting("data")
    notes = {
        f"The file holds no counts, so the strengths are unweighted; "
        f"{data_option} supplies them.": (population.counts is None),
        "The file does not say which field an id is in, so the pairs are left out; "
        f"{data_option} or {format_setting('schema')} tells.": is_unpaired,
        "The model does not record which values came together, so they count as independent: "
        "a pair may be one that no row has.": has_pairs,
        f"{numeric_count:,} features are numbers, whose spread the model does not record. "
        f"Their effect is that of a step of {NUMBER_STD} in the scaled value.": numeric_count,
        f"Pairs are those of the {MAX_HASHED_FEATURES:,} most frequent features.": (
            isinstance(pair_term, HashedPairs)
            and np.count_nonzero(population.frequencies) > MAX_HASHED_FEATURES
        ),
        "The model has no pair terms: the strengths are those of a quadratic fit to it.": (
            isinstance(pair_term, VectorPairs) and pair_term.gradient
        ),
    }
    return [resolve_placeholders(text) for text, applies in notes.items() if applies]
