import itertools
import json

import numpy as np
import pytest
from conftest import SAMPLE_DIRECTORY
from hypothesis import given
from hypothesis import strategies as st
from oracle import compute_list_metrics
from sklearn.metrics import ndcg_score

import ffmcli
from ffmcli.losses.list_metrics import RankedRows

NAMES = "ndcg", "map", "recall"


@given(
    st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=5), st.integers(1, 6)
)
def test_ties_count_with_the_mean_of_their_orders(rows, length):
    rows = [(0, True), *rows]
    relevant = {index for index, (_, label) in enumerate(rows) if label}
    orders = (
        sorted(x, key=lambda index: -rows[index][0])
        for x in itertools.permutations(range(len(rows)))
    )
    expected = np.mean([compute_list_metrics(order, relevant, length) for order in orders], axis=0)
    lists = RankedRows.from_scores(*np.array(rows, float).T, np.zeros(len(rows), int))
    assert [lists.compute_metric(f"{name}@{length}") for name in NAMES] == pytest.approx(
        expected, abs=1e-9
    )


def test_graded_labels_are_gains():
    scores, labels = np.random.default_rng(0).integers(1, 6, size=(2, 30, 12)).astype(float)
    lists = RankedRows.from_scores(scores.ravel(), labels.ravel(), np.repeat(np.arange(30), 12))
    assert lists.compute_metric("ndcg@5") == pytest.approx(
        ndcg_score(labels, scores, k=5), abs=1e-9
    )


def test_labelled_rows_are_ranked_within_their_qid(run, tmp_path):
    lines = (SAMPLE_DIRECTORY / "test.ffm").read_text().splitlines()
    groups = np.random.default_rng(0).integers(150, size=len(lines))
    (tmp_path / "rows").write_text(
        "".join(f"{x[0]} qid:{g}{x[1:]}\n" for x, g in zip(lines, groups, strict=True))
    )
    (model := ffmcli.train(SAMPLE_DIRECTORY / "train.ffm", epochs=2)).save("m")
    scores, expected = model.predict("rows"), []
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        if relevant := {row for row in rows if lines[row][0] == "1"}:
            expected.append(
                compute_list_metrics(sorted(rows, key=lambda row: -scores[row]), relevant, 3)
            )
    report = json.loads(
        run("evaluate", "rows", "m", "--json", *(f"--metric={x}@3" for x in NAMES)).out
    )
    assert [report["models"][0][f"{x}@3"] for x in NAMES] == pytest.approx(
        np.mean(expected, 0), abs=1e-9
    )
    assert "recall@10" in run("evaluate", "rows", "m", "--group", "qid").out
    assert "choose from" in run("evaluate", "rows", "m", "--metric", "ndcg", code=2).err
