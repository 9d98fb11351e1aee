"""Field type inference and encoding for each column type."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from table_helpers import (
    describe_table_rows,
    encode_table_chunks,
    encode_table_rows,
    fit_table_schema,
    make_shop_columns,
    round_trip_schema,
    save_table_file,
)

from ffmcli.errors import DataError, UsageError
from ffmcli.tables.encode.schema_json import deserialize_schema, serialize_schema
from ffmcli.tables.fit.extending import extend_schema
from ffmcli.tables.read import chunking, delimited
from ffmcli.tables.read.table import open_table

ROW_COUNT = 4000


def make_table(click=None, **columns):
    row_count = len(next(iter(columns.values())))
    click = np.random.default_rng(9).random(row_count) < (0.5 if click is None else click)
    click[:2] = False, True
    return pa.table({"other": ["x"] * row_count, **columns, "click": click})


def get_feature_names(schema, **columns):
    data = pa.table({"other": ["x"] * len(next(iter(columns.values()))), **columns})
    return [row[1:] for row in describe_table_rows(data, schema)]


@pytest.mark.parametrize(
    ("name", "make_column", "field_types"),
    [
        ("userId", lambda random: random.zipf(1.3, ROW_COUNT) % 9999, ["categorical"]),
        (
            "zip",
            lambda random: random.choice(random.integers(10**4, 10**5, 500), ROW_COUNT),
            ["categorical"],
        ),
        (
            "a",
            lambda random: [f"{number:05}" for number in random.integers(0, 3000, ROW_COUNT)],
            ["categorical"],
        ),
        (
            "a",
            lambda random: [
                str(7**22 + int(number)) for number in random.integers(0, 900, ROW_COUNT)
            ],
            ["categorical"],
        ),
        ("a", lambda random: random.integers(1, 500, ROW_COUNT), ["categorical"]),
        (
            "a",
            lambda random: random.permutation(10**5)[random.zipf(1.3, ROW_COUNT) % 150],
            ["categorical"],
        ),
        ("a", lambda random: random.integers(0, 7, ROW_COUNT), ["categorical"]),
        ("a", lambda random: random.integers(18, 90, ROW_COUNT), ["binned"]),
        ("a", lambda random: random.lognormal(3, 2, ROW_COUNT).astype(int), ["binned"]),
        ("a", lambda random: random.normal(size=ROW_COUNT), ["binned"]),
        ("a", lambda random: random.choice(10**8, ROW_COUNT, replace=False), ["binned"]),
        ("price", lambda random: random.integers(1, 500, ROW_COUNT), ["binned"]),
        ("a", lambda random: random.choice(["a|b", "b", "c|a"], ROW_COUNT), ["multi"]),
        ("a", lambda random: random.permutation(ROW_COUNT), []),
        ("id", lambda random: [str(7**22 + number) for number in range(ROW_COUNT)], []),
        (
            "a",
            lambda random: [f"free text | {number} | {-number}x" for number in range(ROW_COUNT)],
            [],
        ),
    ],
)
def test_field_type_is_inferred(name, make_column, field_types):
    schema = fit_table_schema(make_table(**{name: make_column(np.random.default_rng(0))}))
    assert [field.kind for field in schema.fields[1:]] == field_types
    assert ("left out (it differs in every row)" in schema.format_summary()[1]) == (not field_types)


def test_labels_distinguish_categorical_from_numeric_integers():
    random = np.random.default_rng(0)
    sparse_values, dense_values = (
        random.integers(0, 150, ROW_COUNT),
        random.integers(0, 500, ROW_COUNT),
    )
    assert (
        fit_table_schema(make_table(random.random(150)[sparse_values], a=sparse_values * 7))
        .fields[1]
        .kind
        == "categorical"
    )
    assert (
        fit_table_schema(make_table(sparse_values / 150, a=sparse_values * 7)).fields[1].kind
        == "binned"
    )
    assert (
        fit_table_schema(make_table(dense_values / 500, a=dense_values)).fields[1].kind == "binned"
    )


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("price_idx", lambda values: values * 3),
        ("ctr_by_ad_id", lambda values: values.round(2) / 10),
        ("order", lambda values: values * 100),
        ("order", lambda values: values.argsort().argsort()),
        ("rank_no", lambda values: (values * 1e7).astype(int)),
        ("population", lambda values: (1e8 * 90**values).astype(int)),
        ("bytes", lambda values: (1e9 * 900**values).astype(int)),
        ("a", lambda values: (1e9 * 900**values).astype(int)),
        ("a", lambda values: (0.9e9 + 1.1e9 * values).astype(int)),
    ],
)
def test_numeric_column_is_binned_regardless_of_name(name, transform):
    sizes = np.random.default_rng(0).random(ROW_COUNT)
    assert [
        field.kind
        for field in fit_table_schema(make_table(sizes, **{name: transform(sizes)})).fields[1:]
    ] == ["binned"]


def test_row_index_column_is_dropped_despite_label_drift():
    assert (
        len(
            fit_table_schema(
                make_table(np.linspace(0, 1, ROW_COUNT), a=np.arange(ROW_COUNT))
            ).fields
        )
        == 1
    )


def test_unix_timestamps_are_detected_without_name_hint():
    random = np.random.default_rng(0)
    decades = np.sort(random.integers(9 * 10**8, 17 * 10**8, ROW_COUNT))
    for times in decades, random.integers(13 * 10**8, 14 * 10**8, ROW_COUNT):
        assert "a.weekday" in fit_table_schema(make_table(a=times)).field_names


@pytest.mark.parametrize("options", [{}, {"hash_bits": 20}, {"min_count": 2}])
def test_unseen_ordinal_value_maps_to_nearest_known_value(options):
    schema = round_trip_schema(
        fit_table_schema(make_table(a=np.arange(ROW_COUNT) % 21 * 10), **options)
    )
    unseen, nearest = (
        [row[1][1] for _, row in encode_table_rows(make_table(a=values), schema)]
        for values in ([210, -5, 9e9, 32], [200, 0, 200, 30])
    )
    assert unseen == nearest and len(set(nearest)) == 3


def test_unseen_id_maps_to_fallback_feature():
    for schema in (
        fit_table_schema(make_table(ad_id=[1, 2] * 9)),
        fit_table_schema(make_table(ad_id=[1, 2] * 9), categorical="ad_id"),
    ):
        assert get_feature_names(schema, ad_id=[3]) == [["ad_id=(other)"]]


def test_numerically_equal_categories_stay_distinct():
    codes = ["1.10", "1.1", "+44", "44", "44.0"]
    schema = round_trip_schema(fit_table_schema(make_table(a=codes), categorical="a"))
    assert get_feature_names(schema, a=codes) == [
        ["a=1.10"],
        ["a=1.1"],
        ["a=+44"],
        ["a=44"],
        ["a=44"],
    ]


def test_trailing_minus_makes_a_number_negative():
    schema = round_trip_schema(
        fit_table_schema(make_table(a=[f"{number}.5{'-' * (number % 2)}" for number in range(200)]))
    )
    assert get_feature_names(schema, a=["12-", "1,500.5-"]) == get_feature_names(
        schema, a=["-12", "-1500.5"]
    )
    assert get_feature_names(schema, a=["12-"]) != get_feature_names(schema, a=["12"])


def test_unseen_value_uses_unique_case_insensitive_match():
    schema = round_trip_schema(fit_table_schema(make_table(a=["UA", "Öl", "aB", "Ab"])))
    names = get_feature_names(schema, a=["ua", "ÖL", "AB", "Ab"])
    assert names == [["a=UA"], ["a=Öl"], ["a=(other)"], ["a=Ab"]]


def test_spreadsheet_serial_dates_match_iso_dates():
    serials, iso_dates = [41933.645833, 41934], ["2014-10-21 15:30", "2014-10-22"]
    for cells in serials, iso_dates:
        schema = round_trip_schema(fit_table_schema(make_table(date=cells)))
        assert get_feature_names(schema, date=serials) == get_feature_names(schema, date=iso_dates)


def test_label_leak_is_detected():
    random = np.random.default_rng(0)
    signal, noise = random.normal(size=(2, ROW_COUNT))
    columns = {
        "x": signal,
        "near": signal + noise / 3,
        "ids": [f"u{number}" for number in random.integers(0, 10**5, ROW_COUNT)],
    }
    assert fit_table_schema(pa.table(columns | {"click": signal > 1})).leaking_columns == ["x"]
    assert fit_table_schema(pa.table(columns | {"click": np.exp(signal)})).leaking_columns == ["x"]


def test_bins_keep_the_resolution_of_a_column_that_is_mostly_zero():
    random = np.random.default_rng(0)
    gains = np.where(random.random(ROW_COUNT) < 0.92, 0, random.lognormal(8, 1, ROW_COUNT).round())
    schema = fit_table_schema(make_table(gain=gains))
    names = [row[0] for row in get_feature_names(schema, gain=gains)]
    assert len(set(names)) >= 10  # Plain deciles would give a single bin.
    assert names.count(names[gains.argmin()]) == np.sum(gains == 0)
    assert get_feature_names(schema, gain=[1e30, None]) == [
        [names[gains.argmax()]],
        ["gain=(missing)"],
    ]


def test_late_change_of_value_type_loses_no_values(tmp_path, monkeypatch):
    monkeypatch.setattr(chunking, "_HEAD_BYTES", 1000)
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(delimited, "_CHUNK_BYTES_PER_COLUMN", 0)
    codes = [f"{row % 700}.5" for row in range(1000)] + [f"A{row % 500}" for row in range(1000)]
    sizes = [f"{row}.5" for row in range(1999)] + ["huge"]
    path = save_table_file(tmp_path, {"a": codes, "b": sizes, "click": [0, 1] * 1000})
    rows = describe_table_rows(path, fit_table_schema(path))
    assert [row[0] for row in rows] == [f"a={code}" for code in codes]
    assert rows[-1][1] == "b=huge"
    assert rows[0][1].startswith("b=[-inf, ")


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("t", ["2014-10-21 15:30:00.5+02:00", "2014-10-22T00:00:00Z"]),
        ("t", ["21/10/2014 15:30", "22/10/2014"]),
        ("t", ["10/21/14 3:30 PM", "10/22/14 12:10 AM"]),
        ("t", ["Tue, 21 Oct 2014 15:30:00 GMT", "October 22nd, 2014 0:05"]),
        ("hour", [14102115, 14102200]),
        ("order_date", [41933.645833, 41934]),
        ("timestamp", [1413905400, 1413936000]),
        ("createdAt", [1413905400000, 1413936000000]),
    ],
)
def test_dates_become_a_day_a_weekday_and_an_hour(name, cells):
    assert get_feature_names(fit_table_schema(make_table(**{name: cells})), **{name: cells}) == [
        [f"{name}.day=2014-10-21", f"{name}.weekday=Tue", f"{name}.hour=15"],
        [f"{name}.day=2014-10-22", f"{name}.weekday=Wed", f"{name}.hour=0"],
    ]


def test_ambiguous_day_month_order_is_not_inferred():
    ambiguous_dates = ["01/02/2024", "01/03/2024"]
    schema = fit_table_schema(make_table(t=ambiguous_dates))
    assert schema.field_names == ["other", "t"]
    assert "day or the month" in schema.format_summary()[1]
    day_first = fit_table_schema(make_table(t=["01/02/2024", "13/02/2024"]))
    assert get_feature_names(day_first, t=ambiguous_dates[:1]) == [
        ["t.day=2024-02-01", "t.weekday=Thu"]
    ]
    with pytest.raises(DataError, match="'02/13/2024'"):
        get_feature_names(day_first, t=["02/13/2024"])
    with pytest.raises(DataError, match="are ambiguous"):
        get_feature_names(
            fit_table_schema(make_table(t=["2024-02-01", "2024-02-13"])), t=ambiguous_dates
        )


def test_text_in_numeric_column_raises_data_error():
    with pytest.raises(DataError, match=r"'5 kg'.*numbers"):
        get_feature_names(fit_table_schema(make_table(a=np.linspace(0, 9, 50))), a=["5 kg"] * 5)


def test_multi_valued_cell_splits_weight_equally():
    data = make_table(a=["x; y", "y", "", "x;;z;y"])
    schema = fit_table_schema(data, multi="a", multi_sep=";")
    assert [row[1:] for row in describe_table_rows(data, schema)] == [
        ["a=x", "a=y"],
        ["a=y"],
        ["a=(missing)"],
        ["a=x", "a=z", "a=y"],
    ]
    for _, (_, *entries) in encode_table_rows(data, schema):
        assert [value for *_, value in entries] == pytest.approx([1 / len(entries)] * len(entries))


@pytest.mark.parametrize("numbers", [[-3e9, 0, 5e8, 1e9], [1e-9, 2e-9, 5e-9], [1990, 2001, 2020]])
def test_numeric_column_is_one_entry_scaled_to_unit_range(numbers):
    schema = fit_table_schema(make_table(a=numbers), numeric="a")
    rows = encode_table_rows(make_table(a=[*numbers, 1e30, None]), schema)
    *values, out_of_range, missing = (sum(entry[2] for entry in row[1:]) for _, row in rows)
    assert (np.diff(values) > 0.1).all()
    assert max(np.abs(values)) == out_of_range == missing == 1
    assert all(entry[2] for _, row in rows for entry in row)
    with pytest.raises(DataError, match="row 2: 'x' in column 'a' is not a number"):
        encode_table_rows(make_table(a=["1", "x"]), schema)


def test_rare_and_unseen_values_share_the_reserved_id():
    schema = fit_table_schema(make_table(a=["x", "x", "y", None]), min_count=2)
    names = get_feature_names(schema, a=["x", "y", "z", None])
    assert names == [["a=x"], ["a=(other)"], ["a=(other)"], ["a=(missing)"]]


def test_hashing_bounds_the_ids_and_stores_no_values():
    data = make_table(a=[f"v{row % 900}" for row in range(ROW_COUNT)])
    schema = fit_table_schema(data, hash_bits=12)
    ids = {row[1][1] for _, row in encode_table_rows(data, schema)}
    assert len(ids) > 750
    assert max(ids) < 2**12
    assert "v1" not in json.dumps(serialize_schema(schema))


@pytest.mark.parametrize(
    "options",
    [{}, {"min_count": 2}, {"min_count": 2, "trees": 2}, {"binned": "mail"}, {"multi": "mail"}],
)
def test_hashed_schema_stores_no_raw_values_with_any_option(options):
    def make_private_table(user_name):
        rows = np.arange(600)
        columns = {
            "mail": [f"{user_name}{row % 40}@secret" for row in rows],
            "age": [f"{row / 7}" if row % 100 else f"{user_name}-secret" for row in rows],
            "tags": [f"secret{row % 3}|{user_name}secret{row % 5}" for row in rows],
            "click": np.where(rows % 40 < 9, "won", "secretly lost"),
        }
        return pa.table(columns)

    schema = round_trip_schema(
        fit_table_schema(make_private_table("ann"), hash_bits=20, positive="won", **options)
    )
    extended = round_trip_schema(extend_schema(schema, open_table(make_private_table("bob"))))
    assert "secret" not in json.dumps([serialize_schema(schema), serialize_schema(extended)])
    rows = encode_table_rows(make_private_table("ann"), extended)
    assert (
        rows == encode_table_rows(make_private_table("ann"), schema)
        and len({row[0] for _, row in rows}) == 40
    )


def test_empty_numeric_input_of_trees_does_not_become_a_vector():
    columns = {"city": ["a", "b"] * 50, "taste": [""] * 100, "click": [0, 1] * 50}
    schema = fit_table_schema(pa.table(columns), numeric="taste", trees=2)
    columns["taste"] = [f"[{row / 7}, 0.5]" for row in range(100)]
    extended = extend_schema(schema, open_table(pa.table(columns)))
    assert round_trip_schema(extended).fields[1].kind == "numeric"


def test_extending_legacy_hashed_schema_drops_values_and_keeps_ids():
    data = make_table(a=["secret", "secret", "rare", "kept", "kept"])
    legacy_schema = serialize_schema(fit_table_schema(data, min_count=2))
    for field in legacy_schema["fields"]:
        field.pop("rare", None)
    legacy_schema = deserialize_schema(
        legacy_schema | {"options": legacy_schema["options"] | {"hash_bits": 20}}
    )
    extended = extend_schema(legacy_schema, open_table(data))
    assert "secret" not in json.dumps(serialize_schema(extended))
    assert encode_table_rows(data, extended) == encode_table_rows(data, legacy_schema)


def test_binned_vocabulary_holds_only_non_numeric_values():
    field = fit_table_schema(make_table(a=[*map(str, np.arange(199) / 8), "ask"])).fields[1]
    assert (field.kind, field.vocabulary.text) == ("binned", "ask\n")


def test_labels_and_weights_are_parsed_and_validated():
    data = pa.table({"a": list("xyx"), "click": ["Won", "lost", "drew"], "w": [2, 0.5, 0]})
    schema = fit_table_schema(data, positive="won", weight="w")
    (chunk,) = encode_table_chunks(data, schema)
    assert (chunk.labels.tolist(), chunk.weights.tolist()) == ([1, 0, 0], [2, 0.5, 0])
    assert encode_table_chunks(pa.table({"a": ["x"], "click": [None]}), schema)[0].labels is None
    with pytest.raises(DataError, match=r"'won\.'; the training table had only"):
        encode_table_chunks(pa.table({"a": ["x"], "click": ["won."]}), schema)
    with pytest.raises(DataError, match="the weight 'w' is '-1'"):
        encode_table_chunks(pa.table({"a": ["x"], "w": [-1]}), schema)
    with pytest.raises(DataError, match="never 'win'"):
        fit_table_schema(data, positive="win")
    with pytest.raises(UsageError, match="both `weight` and `ignore`"):
        fit_table_schema(data, weight="w", ignore="W")


@pytest.mark.parametrize("labels", [[-1, 0, 1, 2], [215000, 3.5, -2], [0, 0.25, 1]])
def test_numbers_pass_through_as_labels(labels):
    data = pa.table({"a": list("xyxy")[: len(labels)], "click": labels})
    assert [label for label, _ in encode_table_rows(data, fit_table_schema(data))] == labels


def test_schema_round_trips_through_json_and_pickle(tmp_path):
    path = save_table_file(tmp_path, make_shop_columns())
    schema = fit_table_schema(path, numeric="stars")
    rows = encode_table_rows(path, schema)
    assert (
        encode_table_rows(
            path, deserialize_schema(json.loads(json.dumps(serialize_schema(schema))))
        )
        == rows
    )
    assert encode_table_rows(path, pickle.loads(pickle.dumps(schema))) == rows


@pytest.mark.parametrize(
    "corruption",
    [{"version": 4}, {"fields": []}, {"fields": [{}]}, {"runs": [[0, 1]]}, {"columns": 3}],
)
def test_corrupt_schema_is_rejected(corruption):
    with pytest.raises(DataError, match="schema"):
        deserialize_schema(
            serialize_schema(fit_table_schema(make_table(a=["x", "y"]))) | corruption
        )


def test_rare_values_with_distinct_label_rates_get_separate_bins():
    random = np.random.default_rng(0)
    amounts = np.where(random.random(200_000) < 0.02, 100 * random.integers(1, 121, 200_000), 0)
    data = pa.table(
        {
            "amount": amounts,
            "y": np.where(amounts, amounts // 100 % 2, random.random(200_000) < 0.3),
        }
    )
    assert len(fit_table_schema(data, label="y").fields[0].edges) > 110
