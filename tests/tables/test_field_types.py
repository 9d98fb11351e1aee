"""Tests of the contract that every field type fulfills."""

import json
from functools import cache

import pandas as pd
import pytest

import ffmcli
from ffmcli.errors import DataError
from ffmcli.tables.encode.schema_json import deserialize_schema, serialize_schema
from ffmcli.tables.fields.column_spec import ColumnSpec
from ffmcli.tables.fields.registry import DERIVED_FIELD_TYPES, FIELD_TYPES

FIELD_KEYS = {
    *("column", "separator", "date_form", "date_part", "style", "bracket", "pairing", "is_typed"),
    *("utc_offsets", "kind", "min_count", "hashed", "edges", "scale", "values", "missing_share"),
    *("is_digested", "is_ordered", "any_case", "entry_scales", "rare", "spellings", "is_transient"),
}


@cache
def fit_schema_with_every_type():
    rows = [
        {
            "day": str(day.date()),
            "city": f"c{index % 5}",
            "price": index * 0.37,
            "age": index % 60,
            "tags": [f"t{index % 3}", f"t{index % 7}"],
            "taste": [index / 7, 0.5 - index],
            "y": int(index % 5 > 2),
        }
        for index, day in enumerate(pd.date_range("2024-01-01", periods=300))
    ]
    options = {"numeric": "age", "cross": "city,price", "trees": 2, "time_column": "none"}
    return ffmcli.train(rows, label="y", epochs=1, **options).trained.schema


def test_every_type_survives_serialization():
    content = serialize_schema(fit_schema_with_every_type())
    schema = deserialize_schema(json.loads(json.dumps(content)))
    assert set(map(type, schema.fields)) == set(FIELD_TYPES)
    assert set(map(type, schema.derived_fields)) == set(DERIVED_FIELD_TYPES)
    assert serialize_schema(schema) == content


def test_written_keys_are_the_released_ones():
    content = serialize_schema(fit_schema_with_every_type())
    assert all(set(field) == FIELD_KEYS for field in content["fields"])
    node_keys = {"roots", "columns", "thresholds", "children", "set_starts", "sets"}
    assert set(content["forest"]) == {*node_keys, "inputs"}
    assert set(content["crosses"][0]) == {"parts", "values", "rare"}


def test_column_spec_attributes_map_to_their_keys():
    spec = ColumnSpec("x", "|", "day first", "hour", "codes", "[", ":", True, (60,))
    assert spec.to_dict() == {
        "column": "x",
        "separator": "|",
        "date_form": "day first",
        "date_part": "hour",
        "style": "codes",
        "bracket": "[",
        "pairing": ":",
        "is_typed": True,
        "utc_offsets": [60],
    }
    assert ColumnSpec.from_dict(spec.to_dict()) == spec


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("city", "kind", "unknown"),
        ("city", "separator", "|"),
        ("city", "spellings", {"a": 1}),
        ("day.weekday", "date_part", "decade"),
        ("day.weekday", "date_form", ""),
        ("price", "edges", [2, 1]),
        ("age", "scale", [0, 0, 1]),
        ("tags", "pairing", ":"),
        ("taste", "entry_scales", [[1, 0, 0, 1]]),
    ],
)
def test_invalid_field_is_rejected(name, key, value):
    schema = fit_schema_with_every_type()
    content = serialize_schema(schema)
    content["fields"][schema.field_names.index(name)][key] = value
    with pytest.raises(DataError, match="damaged schema"):
        deserialize_schema(content)
