"""Tests that dicts of raw values have the same scores as those rows in a file."""

import datetime
import json
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from serving_helpers import (
    MODEL_CASES,
    get_serving_model,
    make_edge_case_rows,
    make_serving_rows,
    predict_from_csv,
)

import ffmcli
from ffmcli.errors import DataError
from ffmcli.tables.encode.row import RowEncoder


@pytest.mark.parametrize("case", MODEL_CASES)
def test_dict_uses_row_encoder_and_scores_like_file(tmp_path, case):
    model, rows = get_serving_model(case), make_edge_case_rows()
    encoder = RowEncoder.from_schema(model.trained.schema)
    assert min(map(encoder.encode_record, rows)) > 0
    single_scores = np.concatenate([model.predict(row, raw=True) for row in rows])
    assert single_scores == pytest.approx(
        predict_from_csv(model, rows, tmp_path, raw=True), abs=2e-6
    )
    assert model.predict(rows) == pytest.approx(predict_from_csv(model, rows, tmp_path), abs=1e-6)


def test_fixture_table_covers_every_field_type():
    fields = get_serving_model("odd k").trained.schema.fields
    assert {field.kind for field in fields} == {
        "categorical",
        "binned",
        "numeric",
        "multi",
        "vector",
    }
    assert {field.column_spec.pairing for field in fields} == {"", "place", ":"}
    assert len(get_serving_model("ffm").trained.features.constants)


_TEXT = st.text("01259.,-+e:/ |aAbmM[]'xöÖ\0\1\n\N{NO-BREAK SPACE}", max_size=12)
_VALUES = st.none() | st.booleans() | st.integers() | st.floats() | _TEXT
_DATES = st.builds(
    datetime.datetime.strftime,
    st.datetimes(datetime.datetime(2024, 2, 1), datetime.datetime(2024, 4, 1)),
    st.sampled_from(["%Y-%m-%dT%H:%M:%SZ", "%b %d, %Y %I:%M %p", "%d.%m.%Y", "%H:%M", "%d/%m/%y"]),
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ffmcli.FfmWarning")
@pytest.mark.parametrize("case", ["odd k", "trees", "hashed"])
@given(
    st.dictionaries(
        st.sampled_from([*make_serving_rows(1)[0]][:-1]), _VALUES | _DATES | st.lists(_VALUES)
    )
)
def test_arbitrary_json_values_score_like_json_lines(tmp_path_factory, case, changes):
    model, row = get_serving_model(case), make_serving_rows(1)[0] | changes
    (path := tmp_path_factory.getbasetemp() / "row.json").write_text(json.dumps(row))
    try:
        expected = model.predict(path, raw=True)
    except DataError:
        with pytest.raises(DataError):
            model.predict(row)
    else:
        assert model.predict(row, raw=True) == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize(
    "format_time",
    [
        lambda time: int(time.timestamp()),
        lambda time: time.timestamp() * 1000,
        lambda time: int(time.strftime("%y%m%d%H")),
        lambda time: time.strftime("%d/%m/%Y %H:%M"),
        lambda time: time,
    ],
)
def test_row_encoder_parses_every_time_format(format_time):
    times = pd.date_range("2023-01-01", periods=3000, freq="217min", tz="UTC")
    rows = [{"time": format_time(time), "y": time.hour % 2} for time in times]
    model = ffmcli.train(pd.DataFrame(rows), label="y", epochs=2)
    assert {"time.month", "time.hour"} <= set(model.field_names)
    assert RowEncoder.from_schema(model.trained.schema).encode_record(rows[0]) > 0
    assert model.predict(rows) == pytest.approx(model.predict(pd.DataFrame(rows)), abs=1e-6)


def test_nested_and_case_variant_keys_match_without_mutating_row():
    rows = [{"user": {"os": "ab"[n % 2]}, "Ad": n % 3, "y": n % 2} for n in range(200)]
    model = ffmcli.train(rows, label="y", epochs=3)
    variant_row = defaultdict(str, {"USER.OS": "b", "ad": np.int64(1)})
    assert model.predict(rows[1]) == model.predict(variant_row) > 0.8
    assert len(variant_row) == 2


def test_large_batches_and_long_rows_fall_back_to_table_encoder():
    model, rows = get_serving_model("ffm"), make_serving_rows(100)
    assert model.predict(rows * 60)[-100:] == pytest.approx(model.predict(rows), abs=1e-6)
    long_row = rows[0] | {"tags": ["a"] * 20_000}
    assert model.predict(long_row) == model.predict(pd.DataFrame([long_row]))
    assert model.predict([]).shape == (0,)


def test_concurrent_predictions_equal_sequential_ones():
    model, rows = get_serving_model("trees"), make_serving_rows(500)
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(np.concatenate([*pool.map(model.predict, rows)]), model.predict(rows))


def test_invalid_rows_are_named_in_warnings_and_errors():
    model, row = ffmcli.Model(get_serving_model("no lists").trained), make_serving_rows(1)[0]
    with pytest.warns(ffmcli.FfmWarning, match="lacks 'brand'.*not know its 'brnad'"):
        model.predict({key.replace("brand", "brnad"): value for key, value in row.items()})
    with pytest.warns(ffmcli.FfmWarning, match="'price' is not a number"):
        model.predict(row | {"price": "12 euros"})
    with pytest.warns(ffmcli.FfmWarning, match="'when' is not a date"):
        model.predict(row | {"when": 1_709_000_000})
    with pytest.raises(DataError, match="'old' in column 'age' is not a number"):
        model.predict(row | {"age": "old"})
    with pytest.raises(DataError, match="lacks 'when'"):
        model.predict({"other": 1})
    with pytest.raises(DataError, match="row is a list"):
        model.predict([row, []])
    with pytest.raises(TypeError, match="raw_score"):
        model.predict(row, raw_score=True)
    with warnings.catch_warnings(action="error"):
        model.predict({key: value for key, value in row.items() if key != "city"})
