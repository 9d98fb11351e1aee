"""Leaf indices of boosted trees as fields."""

import json
import multiprocessing
import sys

import numpy as np
import pyarrow as pa
import pytest
from conftest import SAMPLE_DIRECTORY
from sklearn.metrics import log_loss
from table_helpers import encode_table_rows, fit_table_schema

import ffmcli
from ffmcli.config.table_options import TableOptions
from ffmcli.errors import DataError, MissingExtraError
from ffmcli.tables.encode.schema_json import deserialize_schema, serialize_schema
from ffmcli.tables.fit.fitting import fit_schema
from ffmcli.tables.read.table import open_table

lightgbm = pytest.importorskip("lightgbm")


def make_mixed_table(row_count=3000, seed=0, missing_fraction=0.0):
    random = np.random.default_rng(seed)
    x, y = random.normal(size=(2, row_count))
    shop = random.integers(0, 20 + 5 * seed, row_count)
    tags = random.choice(["a|b", "b", "c|a"], row_count)
    score = 2 * np.sign(x * (y - 0.3)) + shop % 3 - (tags == "b") + x
    return pa.table(
        {
            "x": pa.array(x, mask=random.random(row_count) < 0.1),
            "y": pa.array(y, mask=random.random(row_count) < missing_fraction),
            "shop": [f"s{index}" for index in shop],
            "tags": tags,
            "click": score > random.logistic(size=row_count),
        }
    )


@pytest.fixture(scope="module")
def schema():
    return fit_table_schema(make_mixed_table(), trees=6)


def test_leaf_indices_match_lightgbm(monkeypatch):
    from ffmcli.tables.fields.tree import build_input_matrix

    boosters, train = [], lightgbm.train
    monkeypatch.setattr(
        lightgbm, "train", lambda *arguments: boosters.append(train(*arguments)) or boosters[-1]
    )
    schema = fit_table_schema(make_mixed_table(), trees=10)
    (block,) = open_table(make_mixed_table(seed=1, missing_fraction=0.1)).iter_blocks()
    matrix = build_input_matrix(schema.forest.inputs, schema.fields, block)
    assert len(schema.forest.nodes.bitsets)
    expected = boosters[-1].predict(matrix, pred_leaf=True)
    np.testing.assert_array_equal(schema.forest.find_leaves(schema.fields, block).T, expected)


def fit_trees_on_two_threads():
    options = TableOptions(label="click", trees=2)
    fit_schema(open_table(make_mixed_table(), options), options, threads=2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a fork")
def test_forked_child_fits_trees_after_parent_did():
    fit_trees_on_two_threads()
    child = multiprocessing.get_context("fork").Process(
        target=fit_trees_on_two_threads, daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_each_tree_adds_one_field(schema):
    assert schema.field_names == [
        "x",
        "y",
        "shop",
        "tags",
        *(f"tree {index}" for index in range(1, 7)),
    ]
    _, entries = encode_table_rows(make_mixed_table(5), schema)[0]
    assert [field for field, *_ in entries[-6:]] == list(range(4, 10))
    assert schema.describe_ids([entries[-1][1]])[0].startswith("tree 6=leaf ")


def test_trees_are_independent_of_threads_and_label_source(schema):
    data, options = make_mixed_table(), TableOptions(trees=6)
    table = open_table(data.drop_columns("click"))
    refitted_schema = fit_schema(table, options, threads=1, labels=data["click"].to_numpy())
    assert serialize_schema(refitted_schema)["forest"] == serialize_schema(schema)["forest"]


def test_only_fitting_needs_lightgbm(schema, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    loaded = deserialize_schema(json.loads(json.dumps(serialize_schema(schema), allow_nan=False)))
    assert encode_table_rows(make_mixed_table(50), loaded) == encode_table_rows(
        make_mixed_table(50), schema
    )
    with pytest.raises(MissingExtraError, match=r"ffmcli\[trees\]"):
        fit_table_schema(make_mixed_table(), trees=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("children", 0), ("children", -999), ("columns", 99), ("roots", 1), ("set_starts", 10**6)],
)
def test_corrupt_tree_indices_are_rejected(schema, name, value):
    content = serialize_schema(schema)
    content["forest"][name][0] = value
    with pytest.raises(DataError, match="damaged"):
        deserialize_schema(content)


def test_trees_are_not_fitted_on_validation_rows(run):
    table = SAMPLE_DIRECTORY / "train.csv"
    model = ffmcli.train(table, label="late", trees=30, model="lr", hold_out="random")
    labels = np.loadtxt(SAMPLE_DIRECTORY / "test.csv", delimiter=",", skiprows=1, usecols=0)
    test_logloss = log_loss(labels, model.predict(SAMPLE_DIRECTORY / "test.csv"))
    assert model.trained.record.best_point.valid["logloss"] == pytest.approx(
        test_logloss, abs=0.025
    )
    assert (
        "every fold" in run("train", table, "--label", "late", "--trees", 2, "--cv", 2, code=2).err
    )
