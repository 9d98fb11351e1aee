"""Tests that a row has the same score through every input format and encoder."""

import datetime
import decimal
import locale
import shutil
import subprocess
import uuid
import warnings

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import DATASETS_DIRECTORY

import ffmcli
from ffmcli.errors import DataError

ROW_COUNT = 240
START = datetime.datetime(2024, 3, 1)


def make_time(level, hours=None):
    zone = None if hours is None else datetime.timezone(datetime.timedelta(hours=hours))
    return (START + datetime.timedelta(hours=7 * level, minutes=level)).replace(tzinfo=zone)


# By column: the cell for a level from 0 to 11, and the dtype in pandas.
COLUMN_TYPES = {
    "text": (lambda level: f"word {level}", "str"),
    "unicode": (lambda level: "ＰＣ（大）ｱｲｽ½"[level % 9 :] + "e\u0301\n."[: level // 3], object),  # noqa: RUF001
    "category": (lambda level: f"c{level}", "category"),
    "integer": (lambda level: 3 * level, "Int64"),
    "large_integer": (lambda level: 2**62 + level, "Int64"),
    "boolean": (lambda level: level > 5, "boolean"),
    "double": (lambda level: level * 0.37 - 1, float),
    "single": (lambda level: level + 0.99, np.float32),
    "half": (lambda level: 1 + level / 1024, np.float16),
    "decimal": (lambda level: decimal.Decimal(f"{level}.10"), object),
    "number_or_word": (lambda level: f"{level * 1.5e-3:.2e}" if level else "unknown", "str"),
    "uuid": (lambda level: uuid.UUID(int=level), object),
    "date": (lambda level: make_time(4 * level).date(), object),
    "time_of_day": (lambda level: make_time(level).time(), object),
    "naive_time": (make_time, "datetime64[us]"),
    "zoned_time": (lambda level: make_time(level, -8), None),
    "mixed_offsets": (lambda level: make_time(level, (-8, 1, 9)[level % 3]), object),
    "date_or_time": (lambda level: make_time(level) if level % 4 else START.date(), object),
    "period": (lambda level: pd.Period("2024-01") + level, "period[M]"),
    "tags": (lambda level: ["a", "it's", "b, c", "d e"][level % 4 : level // 2], object),
    "single_tag": (lambda level: [f"t{level}"], object),
    "history": (lambda level: [level, level % 5 + 20, 40][: level % 3 + 1], object),
    "embedding": (lambda level: [level / 16, 2.5 - level, 0.125], object),
    "record": (lambda level: {"os": f"o{level % 3}", "geo": {"zone": f"z{level // 3}"}}, object),
    "pairs": (lambda level: [{"key": f"k{level % 2}", "value": f"v{level}"}], object),
    "events": (lambda level: [{"page": f"p{level}"}, {"page": f"p{level % 3}"}], object),
}
NESTED = {"record", "pairs", "events"}
NOT_IN_ARROW = {"mixed_offsets", "date_or_time"}  # an Arrow column has one zone and one type
ONLY_IN_PANDAS = {"period", "half"}


def generate_frame(seed):
    """Return a frame with a third of the column types, each with an effect and missing cells."""
    random = np.random.default_rng(seed)
    names = np.random.default_rng(seed // 3).permutation([*COLUMN_TYPES])[seed % 3 :: 3].tolist()
    columns, logits = {}, np.zeros(ROW_COUNT)
    for name in names:
        make_cell, dtype = COLUMN_TYPES[name]
        levels = random.integers(-1, 12, ROW_COUNT)
        cells = [None if level < 0 else make_cell(level) for level in levels.tolist()]
        columns[name] = pd.Series(cells, dtype=dtype)
        logits += random.normal(size=13)[levels]
    return pd.DataFrame(columns).assign(click=random.logistic(size=ROW_COUNT) < logits)


def list_routes(frame, directory):
    """Return the same rows in every form that can hold them."""
    object_frame = frame.astype(object).where(frame.notna(), None)
    records, columns = object_frame.to_dict("records"), object_frame.to_dict("list")
    routes = {"pandas": frame, "dicts": records, "columns": columns}
    if not NESTED & {*frame}:
        frame.to_csv(directory / "rows.csv", index=False)
        routes["csv"] = directory / "rows.csv"
    objects = {name: pl.Series(cells, dtype=pl.Object) for name, cells in columns.items()}
    typed = frame.drop(columns=[*(NOT_IN_ARROW | ONLY_IN_PANDAS | {"uuid"}) & {*frame}])
    routes["polars"] = pl.DataFrame(objects | pl.from_pandas(typed).to_dict())
    as_text = {
        name: object_frame[name].map(str, "ignore") for name in (NOT_IN_ARROW | {"uuid"}) & {*frame}
    }
    routes["arrow"] = pa.Table.from_pandas(frame.assign(**as_text), preserve_index=False)
    frame.assign(**as_text).to_parquet(directory / "rows.parquet")
    return routes | {"parquet": directory / "rows.parquet"}


def get_cell(record, name):
    """Return the value of a flattened column."""
    key, _, rest = name.partition(".")
    if (value := record.get(key)) is None or not rest:
        return value
    if isinstance(value, dict):
        return get_cell(value, rest)
    if "key" in value[0]:
        return {pair["key"]: pair["value"] for pair in value}.get(rest)
    return [get_cell(item, rest) for item in value]


def to_onnx_cell(value, input_type, separator):
    if input_type == "tensor(double)":
        return np.nan if value is None else float(value)
    if input_type == "tensor(string)":
        items = value if isinstance(value, list) else [] if value is None else [value]
        return separator.join(map(str, items))
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(START, value)
    return -(2**63) if value is None else pd.Timestamp(value).tz_localize(None).value // 10**9


def run_onnx(model, records, directory):
    model.save(directory / "m.onnx", "onnx")
    session = onnxruntime.InferenceSession(directory / "m.onnx")
    specs = {field.column_spec.column: field.column_spec for field in model.trained.schema.fields}
    inputs = {
        graph_input.name: np.array(
            [
                to_onnx_cell(
                    get_cell(record, graph_input.name),
                    graph_input.type,
                    specs[graph_input.name].separator,
                )
                for record in records
            ],
            object if graph_input.type == "tensor(string)" else None,
        )
        for graph_input in session.get_inputs()
    }
    return session.run(None, inputs)[0]


@pytest.mark.parametrize("seed", range(12))
def test_every_route_gives_the_same_scores(tmp_path, seed):
    frame = generate_frame(seed)
    if seed >= 6:  # so that CSV is a route for every type that it can hold
        frame = frame.drop(columns=[*NESTED & {*frame}])
    routes = list_routes(frame, tmp_path)
    training_route = ["pandas", "arrow", "parquet"][seed % 3 if "half" in frame else seed // 4]
    model = ffmcli.train(routes[training_route], label="click", epochs=3, time_column="none")
    assert {name.partition(".")[0] for name in model.field_names} == {*frame} - {"click"}
    expected = model.predict(routes[training_route])
    assert expected.std() > 0.05
    with warnings.catch_warnings(action="error", category=ffmcli.FfmWarning):
        scores = {name: model.predict(data) for name, data in routes.items()}
        scores["long list of dicts"] = model.predict(routes["dicts"] * 5)[:ROW_COUNT]
        scores["reversed"] = model.predict(frame[::-1])[::-1]
        scores["onnx"] = run_onnx(model, routes["dicts"], tmp_path)
        first_rows = [model.predict(frame[row : row + 1])[0] for row in range(20)]
    assert first_rows == pytest.approx(expected[:20], abs=1e-5)
    assert [name for name, x in scores.items() if not np.allclose(x, expected, atol=1e-5)] == []


def train_on_cells(cells, labels, **options):
    return ffmcli.train({"x": cells, "click": labels}, label="click", epochs=8, **options)


def test_pandas_column_of_dicts_is_flattened():
    users = [{"os": "ios"}, {"os": "android"}, None] * 200
    model = ffmcli.train(pd.DataFrame({"user": users, "y": [1, 0, 0] * 200}), label="y")
    ios, android = model.predict([{"user": users[0]}, {"user": users[1]}])
    assert android < 0.1 and ios > 0.9


def test_polars_objects_are_read_by_value():
    users = [uuid.UUID(int=index % 2) for index in range(400)]
    frame = pl.DataFrame({"user": pl.Series(users, dtype=pl.Object), "y": [0, 1] * 200})
    assert ((ffmcli.train(frame, label="y").predict(frame) > 0.5) == frame["y"].to_numpy()).all()


@pytest.mark.parametrize(
    "text",
    ["['a', 'b c']", "['a' 'b c']", '["a","b c"]', "[a, b c]", "{a,\"b c\"}", "('a', 'b c')",
     "[np.str_('a'), np.str_('b c')]", "a|b c"],
)  # fmt: skip
def test_model_of_typed_lists_reads_their_printed_forms(text):
    model = train_on_cells([["a", "b c"], ["d"], ["a"]] * 50, [1, 0, 0] * 50)
    expected = model.predict([{"x": ["a", "b c"]}])
    assert model.predict({"x": text}) == model.predict(pd.DataFrame({"x": [text]})) == expected


def test_bracketed_word_among_delimited_tags_stays_an_item():
    model = train_on_cells(["a|b", "[deleted]", "(none)|a", "b"] * 50, [1, 0] * 100)
    assert {"x=[deleted]", "x=(none)"} < set(model.feature_names)


def test_dict_matches_the_map_or_the_text_that_training_had():
    topics, labels = [{"sport": 0.75}, {"news": 0.5, "sport": 0.25}] * 50, [1, 0] * 50
    maps = pa.array([[*x.items()] for x in topics], pa.map_(pa.string(), pa.float64()))
    for cells in maps, [*map(str, topics)]:
        model = train_on_cells(cells, labels)
        expected = model.predict(pa.table({"x": cells}))
        for data in (
            [{"x": x} for x in topics],
            pd.DataFrame({"x": topics}),
            pl.DataFrame({"x": maps}),
        ):
            assert model.predict(data) == pytest.approx(expected)


def test_dict_is_refused_where_training_had_one_value():
    model = train_on_cells(["{'os': 'ios'}", "{'os': 'web'}"] * 50, [1, 0] * 50)
    for data in {"x": {"os": "ios"}}, pd.DataFrame({"x": [{"os": "ios"}]}):
        with pytest.raises(DataError, match="column 'x' holds a dict"):
            model.predict(data)


def test_one_instant_has_one_score_under_any_utc_offset(tmp_path):
    ffmcli.train(DATASETS_DIRECTORY / "offset_local.csv", label="click").save(tmp_path / "m")
    model, utc = ffmcli.load(tmp_path / "m"), pd.read_csv(DATASETS_DIRECTORY / "offset_utc.csv")
    expected = model.predict(DATASETS_DIRECTORY / "offset_local.csv")
    india = utc.assign(time=pd.to_datetime(utc["time"]).dt.tz_convert("Asia/Kolkata"))
    printed = india.assign(time=india["time"].dt.strftime("%a %b %d %I:%M:%S %p %z %Y"))
    assert model.predict(DATASETS_DIRECTORY / "offset_utc.csv").tolist() == expected.tolist()
    for frame in utc, india, printed:
        assert model.predict(frame).tolist() == expected.tolist()
        assert model.predict(frame.to_dict("records")) == pytest.approx(expected, abs=1e-6)


def test_unseen_utc_offset_is_a_warning_where_training_had_local_times():
    times = [make_time(level, (-8, 1, 9)[level % 3]) for level in range(90)]
    model = train_on_cells(times, [0, 1] * 45)
    for data in {"x": make_time(3, 0)}, pd.DataFrame({"x": [make_time(3, 0)]}):
        with pytest.warns(ffmcli.FfmWarning, match=r"'x' has the UTC offset \+00:00, but training"):
            model.predict(data)


@pytest.mark.parametrize("zone", ["+01:00", "-03:30"])
def test_fixed_offset_zone_is_read(zone):
    times = pa.array(range(0, 10**6, 10**4), pa.timestamp("s", zone))
    model = train_on_cells(times, [0, 1] * 50)
    as_text = {"x": [*map(str, times.to_pylist())]}
    assert model.predict(as_text).tolist() == model.predict({"x": times}).tolist()


def test_unknown_time_zone_is_named():
    with pytest.raises(DataError, match="column 'x' has the time zone 'US/Missing'"):
        train_on_cells(pa.array(range(100), pa.timestamp("s", "US/Missing")), [0, 1] * 50)


def test_concatenated_int8_dictionaries_are_read():
    tables = [
        pa.table(
            {
                "x": pd.Categorical([f"{prefix}{index}" for index in range(100)] * 2),
                "y": [0, 1] * 100,
            }
        )
        for prefix in "ab"
    ]
    assert len(ffmcli.train(pa.concat_tables(tables), label="y").ids) == 200


def test_slice_beyond_two_gigabytes_of_text_is_read():
    text = np.zeros(2**31 + 2, np.uint8)  # its pages are never touched
    text[-2:] = list(b"ab")
    buffers = [None, pa.py_buffer(np.array([0, 2**31, 2**31 + 1, 2**31 + 2])), pa.py_buffer(text)]
    cells = pa.Array.from_buffers(pa.large_string(), 3, buffers)[1:]
    model = train_on_cells(["a", "b"] * 50, [0, 1] * 50)
    assert model.predict(pa.table({"x": cells})).tolist() == model.predict({"x": [*"ab"]}).tolist()


def test_onnx_matches_the_spellings_of_training(tmp_path):
    model = ffmcli.train(DATASETS_DIRECTORY / "full_width.csv", label="click")
    model.save(tmp_path / "m")
    records = pd.read_csv(DATASETS_DIRECTORY / "full_width.csv").to_dict("records")
    scores = run_onnx(ffmcli.load(tmp_path / "m"), records, tmp_path)
    assert scores == pytest.approx(model.predict(records), abs=1e-5)


def test_onnx_export_warns_of_numbers_that_it_cannot_parse(tmp_path):
    prices = [f"{price:,.2f}" for price in np.linspace(1000.5, 9000, 199)]
    model = train_on_cells([*prices, "ask"], [0, 1] * 100)
    with pytest.warns(ffmcli.FfmWarning, match="Column 'x' has numbers such as '1,000.50'"):
        model.save(tmp_path / "m.onnx")


@pytest.mark.parametrize("padding", [" ", "\t", "\r", "\r\n", " \x1f\t "])
def test_onnx_trims_what_predict_trims(tmp_path, padding):
    rows = [{"x": "New York", "tags": "a|b", "y": 1}, {"x": "Oslo", "tags": "b|c", "y": 0}]
    model = ffmcli.train(rows * 50, label="y")
    padded = [
        {"x": padding + x["x"] + padding, "tags": x["tags"].replace("|", f"|{padding}")}
        for x in rows
    ]
    padded.append({"x": padding, "tags": padding})
    assert run_onnx(model, padded, tmp_path) == pytest.approx(model.predict(padded), abs=1e-5)


def make_numbers_as_text():
    rates = np.random.default_rng(0).random(300).round(4).tolist()
    cells = [[x, 1 - x, x * 1e-7, -x * 1e3] for x in rates]
    return [
        {"rate": str(x) if index % 50 else "unknown", "vector": cells[index], "y": int(x > 0.5)}
        for index, x in enumerate(rates)
    ]


@pytest.mark.skipif(not shutil.which("localedef"), reason="a locale must be compiled")
def test_onnx_ignores_the_locale(tmp_path, monkeypatch):
    (tmp_path / "source").write_text(
        'LC_NUMERIC\ndecimal_point ","\nthousands_sep "."\ngrouping 3\nEND LC_NUMERIC\n'
    )
    subprocess.run(
        ["localedef", "-c", "-i", "source", "./comma"], cwd=tmp_path, capture_output=True
    )
    monkeypatch.setenv("LOCPATH", str(tmp_path))
    rows, previous = make_numbers_as_text(), locale.setlocale(locale.LC_NUMERIC)
    model = ffmcli.train(rows, label="y")
    try:
        locale.setlocale(locale.LC_NUMERIC, "comma")
    except locale.Error:
        pytest.skip("localedef could not compile a locale")
    try:
        scores = run_onnx(model, rows, tmp_path)
    finally:
        locale.setlocale(locale.LC_NUMERIC, previous)
    assert scores == pytest.approx(model.predict(rows), abs=1e-5)
