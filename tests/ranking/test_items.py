"""`Model.rank` matches `Model.predict` on every (context, item) pair."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from serving_helpers import (
    CONTEXT_COLUMNS,
    MODEL_CASES,
    format_rows_as_csv,
    get_serving_model,
    make_edge_case_rows,
    make_serving_rows,
)

import ffmcli
from ffmcli.errors import DataError, UsageError


def split_context_and_items(rows):
    contexts = [{name: row[name] for name in CONTEXT_COLUMNS} for row in rows]
    return contexts, [
        {name: value for name, value in row.items() if name not in CONTEXT_COLUMNS} for row in rows
    ]


@pytest.mark.slow
@pytest.mark.parametrize("case", MODEL_CASES)
def test_rank_scores_and_order_match_predict(case):
    model, (contexts, items) = (
        get_serving_model(case),
        split_context_and_items(make_edge_case_rows()),
    )
    encoded_items = model.encode_items(items)
    for context in contexts[:30]:
        expected = model.predict([context | item for item in items], raw=True)
        indices, scores = model.rank(context, encoded_items, top=None, raw=True)
        assert sorted(indices) == [*range(len(items))]
        assert scores == pytest.approx(expected[indices], abs=1e-5)
        assert (np.diff(scores) <= 0).all()
        assert np.array_equal(model.rank(context, encoded_items, 7).indices, indices[:7])


@pytest.mark.parametrize("case", ["ffm", "trees"])
def test_rank_accepts_large_item_tables_of_any_type(tmp_path, case):
    model, (contexts, items) = (
        get_serving_model(case),
        split_context_and_items(make_serving_rows(2100, seed=2)),
    )
    (tmp_path / "items.csv").write_text(format_rows_as_csv(items))
    expected = model.predict([contexts[0] | item for item in items])
    for item_table in items, pd.DataFrame(items), tmp_path / "items.csv":
        indices, scores = model.rank(pd.DataFrame(contexts[:1]), item_table)
        assert scores == pytest.approx(np.sort(expected)[:-11:-1], abs=1e-6)
        assert scores == pytest.approx(expected[indices], abs=1e-6)


def test_tied_items_keep_input_order_across_threads():
    model, (contexts, items) = (
        get_serving_model("lr"),
        split_context_and_items(make_serving_rows(50)),
    )
    encoded_items = model.encode_items(items[:1] * 200)
    with ThreadPoolExecutor(3) as pool:
        for ranking in pool.map(lambda context: model.rank(context, encoded_items, 5), contexts):
            assert ranking.indices.tolist() == [0, 1, 2, 3, 4]


def test_rank_rejects_invalid_arguments():
    model, (contexts, items) = (
        get_serving_model("ffm"),
        split_context_and_items(make_serving_rows(5)),
    )
    assert len(model.rank(contexts[0], []).indices) == 0
    with pytest.raises(UsageError, match="another model"):
        get_serving_model("fm").rank(contexts[0], model.encode_items(items))
    with pytest.raises(UsageError, match="at least 1"):
        model.rank(contexts[0], items, top=0)
    with pytest.raises(UsageError, match="one row"):
        model.rank(contexts, items)
    with pytest.raises(DataError, match="some of the model's columns"):
        model.rank(contexts[0], [{"colour": "red"}])
    with pytest.raises(UsageError, match="from a table"):
        ffmcli.train(np.eye(4), [0, 1, 0, 1]).rank(contexts[0], items)
