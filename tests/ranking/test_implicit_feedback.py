"""Training on implicit feedback: a table of positives without labels."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from shop import (
    CATEGORY_COUNT,
    ITEM_COUNT,
    USER_COUNT,
    compute_category_precision,
    get_ranking_model,
    make_item_table,
    make_purchase_log,
    make_user_table,
)

import ffmcli
from ffmcli.data.selection import Selection
from ffmcli.errors import DataError, ModelFileError
from ffmcli.losses.metrics import RunningLoss
from ffmcli.ranking import softmax
from ffmcli.ranking.data import ImplicitFeedbackData
from ffmcli.ranking.history import UserHistory
from ffmcli.temporal.decay import RecencyWeights
from ffmcli.training.initialize import initialize_model
from ffmcli.training.progress import Observer
from ffmcli.training.request import TrainRequest

KEY_COLUMNS = ["user", "item"]


@pytest.mark.parametrize("model_type", ["fm", "ffm"])
def test_update_matches_softmax_gradient_of_predicted_scores(monkeypatch, model_type):
    for name, value in {
        "NEGATIVE_COUNT": 2048,
        "CONTEXT_DROPOUT_RATE": 0,
        "ITEM_KEY_DROPOUT_RATE": 0,
    }.items():
        monkeypatch.setattr(softmax, f"_{name}", value)
    monkeypatch.setattr(softmax, "_ATTRIBUTE_LR_FACTOR", 1)
    rows, learning_rate = make_purchase_log()[:16], 3e-3
    options = {
        "item": ["item", "kind", "tags"],
        "model": model_type,
        "factors": 3,
        "optimizer": "sgd",
    }
    request = TrainRequest.from_options(
        rows, options | {"lr": learning_rate, "l2": 0}, {"init_scale": 1.0}
    )
    data = ImplicitFeedbackData(request, Observer())
    model = initialize_model(data, settings := data.resolve_settings())
    initial_weights, items = (
        model.weights.copy(),
        rows.iloc[:, 2:].drop_duplicates(ignore_index=True),
    )
    pairs = rows.iloc[:, :2].merge(items, "cross")

    def compute_loss(weights):
        scores = ffmcli.Model(replace(model, weights=weights)).predict(pairs).reshape(16, -1)
        positive_scores = scores[np.arange(16), pd.Index(items["item"]).get_indexer(rows["item"])]
        return np.sum(np.log(np.exp(scores).sum(axis=1)) - positive_scores)

    running_loss = RunningLoss("ranking")
    list(
        data.create_trainer(model, settings, Selection(), RecencyWeights()).train_intervals(
            0, range(1), running_loss
        )
    )
    gradient = (initial_weights - model.weights) / np.float32(learning_rate)
    assert running_loss.total == pytest.approx(compute_loss(initial_weights), rel=3e-3)
    for seed in range(4):
        direction = np.random.default_rng(seed).normal(0, 0.01, len(initial_weights)).astype(
            "f"
        ) * (gradient != 0)
        assert (
            compute_loss(initial_weights + direction) - compute_loss(initial_weights - direction)
        ) / 2 == pytest.approx(gradient @ direction, abs=2e-3)


@pytest.mark.slow
def test_defaults_learn_from_key_columns_and_stop_on_ndcg(run):
    make_purchase_log()[KEY_COLUMNS].to_csv("log.csv", index=False)
    stderr = run("train", "log.csv", "m", "--item", "ITEM").err
    assert "the last 10% of each user's rows" in stderr and "valid ndcg@10" in stderr
    assert "logloss" not in stderr and "the user" in stderr
    model = ffmcli.load("m")
    assert (
        compute_category_precision(model.recommend(make_user_table(range(USER_COUNT))[["user"]]))
        > 0.9
    )
    assert "hold-out ndcg@10" in run("inspect", "m", "--plot", "m.png").out
    header, *scores = run("predict", "log.csv", "m", "--header").out.split()
    assert header == "raw_score" and max(map(float, scores)) > 1


@pytest.mark.parametrize("model_type", ["fm", "ffm"])
def test_unseen_users_and_items_are_ranked_by_attributes(model_type):
    model = get_ranking_model(model_type)
    assert compute_category_precision(model.recommend(make_user_table(range(1000, 1030)))) > 0.9
    new_items = make_item_table(range(600, 660))
    assert (
        compute_category_precision(model.recommend(make_user_table(range(30)), 5, items=new_items))
        > 0.9
    )


def test_weights_are_independent_of_threads_and_memory():
    serial_weights, parallel_weights = (
        ffmcli.train(make_purchase_log(), item="item", epochs=2, **options).trained.weights
        for options in ({"threads": 1}, {"threads": 2, "memory": 0})
    )
    assert np.array_equal(serial_weights, parallel_weights)


def make_drifting_log():
    """Return a log in which each user switches to the next item category halfway through."""
    early_log, late_log = make_purchase_log(0, 8)[KEY_COLUMNS], make_purchase_log(1, 8)[KEY_COLUMNS]
    late_log["item"] = [f"i{(int(item[1:]) + 1) % ITEM_COUNT}" for item in late_log["item"]]
    return pd.concat([early_log, late_log], ignore_index=True)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["rows", "users", "times"])
def test_user_half_life_is_selected_when_preferences_drift(order):
    rows = make_drifting_log()
    if order == "users":
        rows = rows.sort_values("user", kind="stable")
    elif order == "times":
        rows = rows.assign(time=pd.date_range("2024-01-01", periods=len(rows), freq="h")).sample(
            frac=1, random_state=0
        )
    model = ffmcli.train(rows, item="item", factors=8)
    assert model.trained.record.settings.user_half_life
    assert compute_category_precision(model.recommend(rows[["user"]][:200])) < 0.1


def test_log_sorted_by_item_is_not_treated_as_chronological(caplog):
    with caplog.at_level("INFO", "ffmcli"):
        model = ffmcli.train(
            make_purchase_log()[KEY_COLUMNS].sort_values(KEY_COLUMNS), item="item", factors=8
        )
    assert "as they are sorted by item" in caplog.text
    assert not model.trained.record.settings.user_half_life


def test_history_weights_decay_with_row_age():
    users, times = np.array([7, 3, 7, 3, 7, 7]), np.array([1, 5, 3, 5, 2, np.nan])
    history = UserHistory(7, users, users, np.arange(1, 7), times)
    assert history.compute_decay_weights(0.25) == pytest.approx(
        np.array([0, 8, 15, 32, 15, 16, 4]) / 15
    )
    assert np.flatnonzero(
        history.mask_latest_rows(0.5) & np.append(False, users == 7)
    ).tolist() == [3, 5]


@pytest.mark.parametrize("file_format", ["binary", "text"])
def test_model_file_stores_items_and_update_extends_them(tmp_path, file_format):
    model, users = get_ranking_model(), make_user_table(range(40))
    model.save(tmp_path / "m", file_format)
    assert pd.DataFrame(ffmcli.load(tmp_path / "m").recommend(users)).equals(
        pd.DataFrame(model.recommend(users))
    )
    later_log = make_purchase_log(1, item_count=2 * ITEM_COUNT)
    later_log = later_log[later_log["item"].str[1:].astype(int) >= ITEM_COUNT // 2]
    updated = ffmcli.train(
        later_log,
        init_model=tmp_path / "m",
        epochs=5,
        valid=make_purchase_log(2, item_count=2 * ITEM_COUNT),
    )
    recommendations = updated.recommend(users[:1], top=1000)
    assert (
        len(recommendations["item"]) == 2 * ITEM_COUNT
        and compute_category_precision(updated.recommend(users)) > 0.9
    )


def test_corrupt_item_catalog_is_rejected(tmp_path):
    trained = get_ranking_model().trained
    items = trained.items._replace(fields=trained.items.fields + np.uint64(50))
    ffmcli.Model(replace(trained, items=items)).save(tmp_path / "m")
    with pytest.raises(ModelFileError, match="its items"):
        ffmcli.load(tmp_path / "m")


def test_cross_validation_and_tuning_support_crosses_and_weights():
    rows = make_purchase_log().assign(w=1)
    options = {"item": ["item", "kind"], "ignore": "tags", "weight": "w", "factors": 4}
    folds = ffmcli.cross_validate(
        rows, folds=2, epochs=10, cross=["item,kind", "user,club"], **options
    )
    assert min(fold["ndcg@10"] for fold in folds) > 0.2
    tuned = ffmcli.tune(rows, trials=2, epochs=4, **options)
    assert (
        tuned.tuned_options.keys() >= {"lr", "l2"} and len(tuned.recommend(rows[:1])["item"]) == 10
    )


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--label one", 1, "To learn from positives alone, give --item"),
        ("--item item --label one", 2, "leave out --label"),
        ("--item itme", 1, "did you mean 'item'"),
        ("--item item --ignore item", 2, "is its key"),
        ("--item item,user,club,kind,tags,one", 1, "says who took the item"),
        ("--item one", 1, "two items or more"),
        ("--item item --model plm", 2, "It takes the models ffm, fm, lr"),
        ("--item item --cross user,item", 2, "has both"),
        ("--item item --metric auc", 2, "such as ndcg@10"),
        ("--item item --hash 20", 2, "leave out --hash"),
        ("--item item --task regression", 2, "contradicts --task"),
        ("--label kind --positive 1 --user-half-life 0.2", 2, "is for --item"),
    ],
)
def test_invalid_ranking_options_report_cause(run, options, code, message):
    make_purchase_log().assign(one=1).to_csv("log.csv", index=False)
    assert message in run("train", "log.csv", "m", *options.split(), code=code).err


def test_five_row_log_trains():
    rows = pd.DataFrame({"user": [*"aabbc"], "item": [*"xyxzy"]})
    assert ffmcli.train(rows, item="item").recommend({"user": "a"}, seen=rows)["item"].tolist() == [
        "z"
    ]
    with pytest.raises(DataError, match="lacks 'user'"):
        ffmcli.train(rows, item="item").recommend({"who": CATEGORY_COUNT})


def test_row_with_missing_key_is_malformed(run, tmp_path):
    (tmp_path / "log").write_text(make_purchase_log()[KEY_COLUMNS].to_csv(index=False) + "Total,\n")
    assert "the item 'item' is missing" in run("train", "log", "m", "--item", "item", code=1).err
    run("train", "log", "m", "--item", "item", "--skip-bad-rows", "-t", 1)
    assert "user=Total" not in ffmcli.load("m").feature_names
    (tmp_path / "users").write_text("user,age\nu1,3\n,years\n")
    assert "line 3: the id 'user' is missing" in run("recommend", "users", "m", code=1).err


def test_default_model_is_ffm_with_item_attributes_unless_table_is_wide():
    def get_default_model(rows, item):
        spec = ffmcli.train(rows, item=item, epochs=1).trained.spec
        return spec.model_type, spec.factors

    rows, item = make_purchase_log()[:300], ["item", "kind", "tags"]
    assert get_default_model(rows[[*KEY_COLUMNS, "club"]], "item") == ("fm", 64)
    assert get_default_model(rows[["user", *item]], item) == ("ffm", 64)
    assert get_default_model(rows, item) == ("ffm", 32)
    assert (
        get_default_model(rows.assign(**{f"c{index}": rows["club"] for index in range(12)}), item)[
            0
        ]
        == "fm"
    )
