import json

import numpy as np
import pandas as pd
import pytest
import serving_helpers
from oracle import compute_list_metrics
from shop import (
    CATEGORY_COUNT,
    ITEM_COUNT,
    get_ranking_model,
    make_item_table,
    make_purchase_log,
    make_user_table,
)

import ffmcli


def rank_with_predict(model, contexts, items, seen=()):
    pairs = contexts.merge(items, "cross")
    pairs["score"] = model.predict(pairs)
    pairs = pairs[[pair not in seen for pair in zip(pairs["user"], pairs["item"], strict=True)]]
    return pairs.sort_values("score", ascending=False, kind="stable").groupby("user", sort=False)


@pytest.mark.parametrize("model_type", ["fm", "ffm", "lr"])
def test_recommendations_match_predict_on_all_pairs(model_type):
    model, users, history = (
        get_ranking_model(model_type),
        make_user_table(range(0, 450, 2)),
        make_purchase_log(),
    )
    seen = set(zip(history["user"], history["item"], strict=True))
    expected = rank_with_predict(model, users, make_item_table(range(ITEM_COUNT)), seen)
    actual = pd.DataFrame(model.recommend(users, 7, seen=history))
    assert [*actual] == ["user", "item", "rank", "score"]
    assert actual["user"].tolist() == users["user"].repeat(7).tolist()
    for user, user_rows in actual.groupby("user"):
        top_items = expected.get_group(user)[:7]
        assert user_rows["item"].tolist() == top_items["item"].tolist() and user_rows[
            "rank"
        ].tolist() == [*range(1, 8)]
        assert user_rows["score"].to_numpy() == pytest.approx(top_items["score"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ffm", "poly2", "trees"])
def test_click_model_recommends_from_items_table(run, case):
    model, rows = (
        serving_helpers.get_serving_model(case),
        pd.DataFrame(serving_helpers.make_serving_rows(40, 3)),
    )
    users = rows[[*serving_helpers.CONTEXT_COLUMNS]][:5].assign(user=[*"abcde"])
    items = rows.drop(columns=[*serving_helpers.CONTEXT_COLUMNS, "click"]).assign(item=range(40))
    model.save("m"), users.to_csv("users.csv", index=False), items.to_csv("items.csv", index=False)
    assert "give --items" in run("recommend", "users.csv", "m", "--id", "user", code=2).err
    for _ in range(2):  # The second run overwrites the output of the first.
        run(
            "recommend",
            "users.csv",
            "m",
            "out",
            "--id",
            "user",
            "--items",
            "items.csv",
            "--item",
            "item",
        )
    actual, expected = pd.read_csv("out"), rank_with_predict(model, users, items).head(10)
    expected = expected.sort_values("user", kind="stable")
    assert actual["item"].tolist() == expected["item"].tolist()
    assert actual["score"].to_numpy() == pytest.approx(expected["score"], abs=1e-6)


def test_keys_match_after_normalization_and_are_written_as_text(run, tmp_path):
    rows = pd.DataFrame(
        {"User ID": [1, 1, 2, 2, 3] * 9, "item": ["7", "=SUM(A1)", "7", "a,b", "007"] * 9}
    )
    ffmcli.train(rows, item="item").save("m")
    (tmp_path / "users").write_text("user id\n1\n\n9\n")
    (tmp_path / "seen").write_text("A title\nITEM;user id\n7,0;1,0\n007;1\nother;9\n")
    lines = run("recommend", "users", "m", "--seen", "seen").out.splitlines()
    assert lines[0] == "User ID,item,rank,score" and len(lines) == 1 + 2 + 4
    assert {line.rsplit(",", 2)[0] for line in lines[1:3]} == {"1,'=SUM(A1)", '1,"a,b"'}


def test_duplicate_items_and_contexts_are_deduplicated():
    model, users = get_ranking_model(), make_user_table(range(5))
    assert (
        model.recommend(make_purchase_log(), 1)["user"].tolist()
        == make_purchase_log()["user"].unique().tolist()
    )
    assert pd.DataFrame(model.recommend(users, items=make_purchase_log())).equals(
        pd.DataFrame(model.recommend(users))
    )
    with pytest.raises(ffmcli.FfmError, match=r"no column '(kind|tags)', which describes"):
        model.recommend(users, items=make_purchase_log()[["item"]])


def test_similar_returns_items_of_same_category(run):
    ffmcli.train(make_purchase_log()[["user", "item"]], item="item", factors=8, epochs=20).save("m")
    header, *lines = (line.split(",") for line in run("similar", "m", "i3", "i4").out.split())
    assert header == ["item", "similar", "rank", "score"] and len(lines) == 20
    assert all(
        item != neighbor and int(item[1:]) % CATEGORY_COUNT == int(neighbor[1:]) % CATEGORY_COUNT
        for item, neighbor, *_ in lines
    )
    assert ffmcli.load("m").similar("i3", 3)["similar"].tolist() == [line[1] for line in lines[:3]]
    assert "'x' is not among the 120 items" in run("similar", "m", "x", code=2).err


@pytest.mark.parametrize("top_k", [1, 10, 500])
def test_evaluate_ranks_full_catalog(run, top_k):
    model, history, later_log = (
        get_ranking_model(),
        make_purchase_log(),
        make_purchase_log(5, rows_per_user=4, item_count=ITEM_COUNT + 12),
    )
    model.save("m"), history.to_csv("past", index=False), later_log.to_csv("later", index=False)
    recommendations = pd.DataFrame(
        model.recommend(later_log.drop_duplicates("user"), top_k, seen=history)
    )
    recommendations, relevant_items = (
        recommendations.groupby("user")["item"].agg(list),
        later_log.groupby("user")["item"].agg(set),
    )
    expected = np.mean(
        [
            compute_list_metrics(recommendations[user], relevant, top_k)
            for user, relevant in relevant_items.items()
        ],
        0,
    )
    names = [f"{name}@{top_k}" for name in ("ndcg", "map", "recall")]
    report = json.loads(
        run(
            "evaluate",
            "later",
            "m",
            "--seen",
            "past",
            "--json",
            *(f"--metric={name}" for name in names),
        ).out
    )
    assert [report["models"][0][name] for name in names] == pytest.approx(expected, abs=1e-9)
    assert report["groups"] == len(relevant_items)


def test_evaluate_marks_worse_ranking_model(run):
    (
        get_ranking_model().save("fm"),
        get_ranking_model("lr").save("lr"),
        make_purchase_log(5).to_csv("later", index=False),
    )
    text = run("evaluate", "later", "lr", "fm").out
    assert [line.split()[-1] for line in text.splitlines()[-2:]] == ["worse", "best"]
    serving_helpers.get_serving_model("lr").save("clicks")
    assert "one at a time" in run("evaluate", "later", "fm", "clicks", code=2).err


def test_recommend_warns_if_all_contexts_are_unseen():
    with pytest.warns(ffmcli.FfmWarning, match="user: 100% unseen"):
        get_ranking_model().recommend(make_user_table(range(1000, 1050)))


def test_ranking_model_supports_explain_and_rank():
    model, rows = get_ranking_model("ffm"), make_purchase_log()[:30]
    assert sum(model.explain(rows).values()) == pytest.approx(model.predict(rows), abs=1e-6)
    top_items = model.rank(rows.iloc[0, :2].to_dict(), make_item_table(range(ITEM_COUNT)))
    assert [f"i{index}" for index in top_items.indices] == model.recommend(rows[:1])[
        "item"
    ].tolist()
