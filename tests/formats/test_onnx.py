"""Tests that onnxruntime's predictions equal those of `predict`."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import shop
from conftest import GOLDEN_DIRECTORY
from serving_helpers import (
    MODEL_CASES,
    get_serving_model,
    make_edge_case_rows,
    make_serving_rows,
    predict_from_csv,
)
from synthetic import make_ragged_rows, write_rows

import ffmcli
from ffmcli.config.settings import MODELS
from ffmcli.errors import ModelFileError


def export_session(model, directory):
    model.save(directory / "m.onnx", "onnx")
    onnx.checker.check_model(directory / "m.onnx", full_check=True)
    assert {node.domain for node in onnx.load(directory / "m.onnx").graph.node} <= {
        "",
        "ai.onnx.ml",
    }
    return onnxruntime.InferenceSession(directory / "m.onnx")


def predict_table(session, rows):
    frame, feeds = pd.DataFrame(rows), {}
    for graph_input in session.get_inputs():
        column = feeds[graph_input.name] = frame[graph_input.name].to_numpy(object)
        if graph_input.type == "tensor(double)":
            feeds[graph_input.name] = pd.to_numeric(column).astype(float)
        elif graph_input.type == "tensor(int64)":
            times = pd.to_datetime(column, format="ISO8601").to_numpy()
            feeds[graph_input.name] = times.astype("M8[s]").view(np.int64)
    assert session.run(None, {name: column[:0] for name, column in feeds.items()})[0].shape == (0,)
    return session.run(["prediction"], feeds)[0]


def predict_sparse(session, rows):
    cells = np.zeros((3, len(rows), max(map(len, rows))))
    for index, row in enumerate(rows):
        cells[:, index, : len(row)] = np.array(row).T
    fields, ids = cells[:2].astype(np.int64)
    feeds = {"fields": fields, "ids": ids, "values": cells[2].astype(np.float32)}
    return session.run(
        None, {graph_input.name: feeds[graph_input.name] for graph_input in session.get_inputs()}
    )[0]


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in MODEL_CASES if case != "hashed"])
def test_table_model_matches_predict(tmp_path, case):
    model, rows = get_serving_model(case), make_edge_case_rows()
    session, expected = export_session(model, tmp_path), predict_from_csv(model, rows, tmp_path)
    assert predict_table(session, rows) == pytest.approx(expected, abs=1e-5)
    single_scores = [predict_table(session, [row])[0] for row in rows[:55]]
    assert single_scores == pytest.approx(expected[:55], abs=1e-5)


def test_graph_has_one_typed_input_per_column(tmp_path):
    inputs = export_session(get_serving_model("ffm"), tmp_path).get_inputs()
    input_types = {
        graph_input.name: graph_input.type[7:-1]
        for graph_input in inputs
        if graph_input.shape == ["N"]
    }
    assert input_types == dict.fromkeys([*make_serving_rows(1)[0]][:-1], "string") | {
        "when": "int64",
        "age": "double",
    }


@pytest.mark.parametrize("trees", [0, 3])
def test_updated_model_with_month_cross_matches_predict(tmp_path, trees):
    times = pd.date_range("2022-12-01", periods=4000, freq="217min")
    rows = [{"time": str(t), "ad": f"a{t.day // 4 + t.year}", "y": t.month % 2} for t in times]
    model = ffmcli.train(rows[:3000], label="y", epochs=2, trees=trees, cross=["time.month,ad"])
    model = ffmcli.train(rows[3000:3500], init_model=model)
    actual = predict_table(export_session(model, tmp_path), rows)
    assert actual == pytest.approx(model.predict(rows), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("id_scheme", ["own", "shared", "by field"])
def test_sparse_model_matches_predict(tmp_path, model_type, id_scheme):
    def generate_rows(row_count, field_count, seed):
        """Return rows with large values, a constant, a number far from 0, and rare ids."""
        base_rows = make_ragged_rows(row_count, field_count, seed, shared_ids=id_scheme == "shared")
        return [
            [
                (
                    field,
                    feature_id % 5 if id_scheme == "by field" else feature_id,
                    value * (40 if field == 1 else 1),
                )
                for field, feature_id, value in row
            ]
            + [(20, 900, 0.5), (21, 901, 2000 + index % 7), (22, 1000 + index**2 % 97 + seed, 1)]
            for index, row in enumerate(base_rows)
        ]

    train_path, test_rows = (
        write_rows(tmp_path / "a", generate_rows(400, 6, 0)),
        generate_rows(80, 7, 1),
    )
    test_rows[0] = [*test_rows[0][:-3], (20, 77777, 3)]
    model = ffmcli.train(train_path, model=model_type, epochs=3, min_count=9)
    expected = model.predict(write_rows(tmp_path / "b", test_rows))
    assert predict_sparse(export_session(model, tmp_path), test_rows) == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("name", ["libffm_k6", "libffm_nonorm", "xl_ffm", "xl_fm_reg", "xl_linear"])
def test_libffm_and_xlearn_models_match_predict(tmp_path, name):
    model = ffmcli.load(GOLDEN_DIRECTORY / f"{name}.model")
    rows = make_ragged_rows(50, 9)
    expected = model.predict(write_rows(tmp_path / "a", rows))
    assert predict_sparse(export_session(model, tmp_path), rows) == pytest.approx(
        expected, abs=1e-5
    )


def test_unsupported_operation_is_named_in_error(run, tmp_path):
    get_serving_model("hashed").save("model")
    message = run("export", "model", "m.onnx", code=1).err
    assert "hash text, as ffmcli train --hash does" in message and "--min-count instead" in message
    rows = [{"v": f"(9,[{n % 9}],[0.5])", "y": n % 2} for n in range(90)]
    with pytest.raises(ModelFileError, match="Spark's printed vectors in 'v'"):
        ffmcli.train(rows, label="y").save("m.onnx", "onnx")
    assert not (tmp_path / "m.onnx").exists()


def test_onnx_file_can_be_overwritten_and_is_detected_by_inspect(run):
    get_serving_model("lr").save("model")
    for _ in range(2):
        run("export", "model", "m.onnx", "--format", "onnx")
    assert "It is an ONNX file" in run("inspect", "m.onnx", code=1).err


@pytest.mark.parametrize("model_type", ["fm", "ffm"])
def test_implicit_feedback_model_matches_predict(tmp_path, model_type):
    model, rows = (
        shop.get_ranking_model(model_type),
        shop.make_purchase_log(3, item_count=200)[:200].astype(str),
    )
    rows.loc[0, "user"] = "new"
    actual = predict_table(export_session(model, tmp_path), rows)
    assert actual == pytest.approx(model.predict(rows), abs=1e-5)
