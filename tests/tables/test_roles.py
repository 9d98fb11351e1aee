"""Inference of the user, item key and time columns, which fails if they are ambiguous."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from conftest import DATASETS_DIRECTORY

import ffmcli
from ffmcli.errors import DataError, UsageError


def make_positives(row_count=3000, user_count=200):
    """Return users and items, where each user chooses from one of six item groups."""
    random = np.random.default_rng(0)
    users = random.integers(user_count, size=row_count)
    return users, users % 6 * 20 + random.integers(20, size=row_count)


def fit_schema(data, **options):
    return ffmcli.train(data, epochs=1, model="lr", **options).trained.schema


def get_user_field(schema):
    return schema.fields[schema.user_key_field]


@pytest.mark.parametrize("column", ["user_id", "member", "visitor", "CustomerNumber", "visitorid"])
def test_integer_users_are_categories_under_any_name(column):
    users, items = make_positives()
    user_ids = np.random.default_rng(1).choice(10**6, 200, replace=False)
    log = pd.DataFrame({column: user_ids[users], "item": items})
    recommendations = pd.DataFrame(
        ffmcli.train(log, item="item", epochs=10).recommend(log[[column]], 5)
    )
    groups = recommendations[column].map(dict(zip(user_ids, np.arange(200) % 6, strict=True)))
    assert (groups == recommendations["item"] // 20).mean() > 0.95


def test_integer_user_field_is_unordered():
    users, items = make_positives(user_count=12)
    field = get_user_field(fit_schema({"member": users, "item": items}, item="item"))
    assert (field.kind, field.is_ordered) == ("categorical", False)


def test_integer_visitor_ids_are_learned_as_categories(run):
    log, later_log = DATASETS_DIRECTORY / "visitors.csv", DATASETS_DIRECTORY / "visitors_later.csv"
    assert "categorical, 140 values; the user" in run("train", log, "m", "--item", "itemid").err
    report = json.loads(run("evaluate", later_log, "m", "--seen", log, "--json").out)
    assert report["models"][0]["recall@10"] > 0.95


def test_user_with_type_suffix_is_categorical():
    field = get_user_field(
        fit_schema(DATASETS_DIRECTORY / "typed_header.inter", item="item_id:token")
    )
    assert (field.name, field.format_summary()) == ("user_id:token", "categorical, 140 values")


@pytest.mark.parametrize("column", ["user_pseudo_id", "cid"])
def test_client_ids_with_decimal_point_are_categories(column):
    log = pd.read_csv(DATASETS_DIRECTORY / "client_ids.csv", dtype=str)
    log = log.rename(columns={"user_pseudo_id": column})
    model = ffmcli.train(log, label="bought")
    assert model.trained.schema.fields[0].format_summary() == "categorical, 60 values"
    assert ffmcli.evaluate(log, model)["models"][0]["logloss"] < 0.25


def test_column_determined_by_item_key_describes_item(run):
    log, customers = DATASETS_DIRECTORY / "order_lines.csv", DATASETS_DIRECTORY / "customers.csv"
    run("train", log, "m", "--item", "StockCode", "-t", 1)
    options = ffmcli.load("m").trained.schema.options
    assert (options.user, options.item) == ("CustomerID", ("StockCode", "Description"))
    assert len(run("recommend", customers, "m", "--id", "CustomerID").out.splitlines()) == 401
    run("train", log, "m", "--init-model", "m", "--item", "StockCode")


def test_column_named_user_takes_precedence_over_session(run):
    run("train", DATASETS_DIRECTORY / "sessions.csv", "m", "--item", "product_id", "-t", 1)
    assert ffmcli.load("m").trained.schema.options.user == "user_id"
    lines = run("recommend", DATASETS_DIRECTORY / "session_users.csv", "m", "--id", "user_id").out
    assert len(lines.splitlines()) == 601


def make_orders(user_column):
    users, items = make_positives(1000)
    users = np.repeat(users, 3)
    items = np.repeat(items // 20 * 20, 3) + np.random.default_rng(1).integers(20, size=3000)
    return pd.DataFrame({"order_id": np.arange(3000) // 3, user_column: users, "item": items})


def test_seen_items_are_excluded_for_user_and_not_for_order():
    log = make_orders("user_id")
    recommendations = pd.DataFrame(
        ffmcli.train(log, item="item", epochs=3).recommend(log, 5, seen=log)
    )
    assert len(recommendations) >= 5 * log["user_id"].nunique()
    assert recommendations.merge(log, on=["user_id", "item"]).empty


def test_ambiguous_user_is_an_error_that_names_candidates_and_option(run):
    make_orders("member").to_csv("log.csv", index=False)
    error = run("train", "log.csv", "m", "--item", "item", code=2).err
    assert "may be 'order_id' or 'member'; name that column with --user" in error
    assert "the user" in run("train", "log.csv", "m", "--item", "item", "--user", "MEMBER").err
    assert ffmcli.load("m").trained.schema.options.user == "member"


@pytest.mark.parametrize(
    "options", [{"user": "item"}, {"user": "member", "binned": "member"}, {"user": "nobody"}]
)
def test_invalid_user_column_is_rejected(options):
    with pytest.raises(ffmcli.FfmError, match="`user"):
        fit_schema(make_orders("member"), item="item", **options)


def test_numeric_and_low_cardinality_columns_are_not_user_candidates():
    users, items = make_positives()
    random = np.random.default_rng(1)
    log = {
        "member": users,
        "item": items,
        "price": random.integers(1, 900, 3000),
        "progress": random.random(3000),
        "device": random.choice(["phone", "desktop"], 3000),
    }
    assert fit_schema(log, item="item").options.user == "member"


def make_conversions(row_count=3000):
    random = np.random.default_rng(0)
    seconds = pd.to_timedelta(random.integers(60 * 86400, size=row_count), unit="s")
    created, labels = pd.Timestamp("2024-01-01") + seconds, random.integers(2, size=row_count)
    delays = pd.to_timedelta(labels * random.integers(1, 30, row_count), unit="D")
    return pd.DataFrame(
        {"site": random.choice([*"abc"], row_count), "created_at": created, "y": labels}
    ).assign(updated_at=created + delays)


@pytest.mark.parametrize("order", [None, "updated_at"])
def test_ambiguous_time_is_an_error_that_names_candidates_and_option(order):
    log = make_conversions().sort_values(order) if order else make_conversions()
    with pytest.raises(UsageError, match=r"'created_at' or 'updated_at'.*time_column='created_at'"):
        fit_schema(log, label="y")
    assert fit_schema(log, label="y", time_column="created_at").time.column == "created_at"
    assert fit_schema(log, label="y", time_column="none").time is None


def test_earliest_time_column_is_selected_if_table_is_sorted_by_it():
    log = make_conversions().sort_values("created_at")
    assert fit_schema(log, label="y").time.column == "created_at"


def test_nearly_equal_time_columns_are_not_ambiguous():
    log = make_conversions()
    log["updated_at"] = log["created_at"] + pd.to_timedelta(log["y"] * 20, unit="min")
    assert fit_schema(log, label="y").time.column == "created_at"


def test_convert_does_not_require_time_column(run):
    make_conversions().to_csv("log.csv", index=False)
    assert len(run("convert", "log.csv", "--label", "y").out.splitlines()) == 3000


def test_placeholder_dates_are_never_held_out(caplog):
    log = make_conversions().drop(columns="updated_at").rename(columns={"created_at": "date"})
    log = log.astype({"date": str})
    log.loc[log.index % 8 == 0, "date"] = "9999-12-31 00:00:00"
    with caplog.at_level("INFO", "ffmcli"):
        ffmcli.train(log, label="y", model="lr")
    assert "whose 'date' is 2024-02-2" in caplog.text


@pytest.mark.parametrize("pattern", ["dt=%Y-%m-%d", "year=%Y/month=%m/day=%d"])
def test_partition_key_derived_from_time_is_not_required(tmp_path, pattern):
    log = make_conversions(600).drop(columns="updated_at")
    for partition, rows in log.groupby(log["created_at"].dt.strftime(pattern)):
        (directory := tmp_path / "log" / partition / "region=eu").mkdir(parents=True)
        rows.to_csv(directory / "part.csv", index=False)
    model = ffmcli.train(tmp_path / "log", label="y", epochs=1)
    assert model.trained.schema.input_columns == ["site", "created_at", "region"]
    assert len(model.predict(log.assign(region="eu"))) == 600


def make_day(day, transform_prices, row_count=1000):
    random = np.random.default_rng(day)
    prices = random.random(row_count) * 10
    labels = random.random(row_count) < 1 / (1 + np.exp((5 - prices) / 2))
    return pd.DataFrame(
        {"ad": random.choice([*"abcde"], row_count), "price": transform_prices(prices), "y": labels}
    )


@pytest.mark.parametrize("options", [{}, {"hash_bits": 20}, {"cross": "ad,price"}])
def test_column_that_was_empty_gets_its_type_when_values_arrive(tmp_path, options):
    model = ffmcli.train(make_day(0, lambda _: np.nan), label="y", epochs=2, **options)
    model = ffmcli.train(make_day(1, lambda _: np.nan), init_model=model)
    for day in range(2, 10):
        model.save(tmp_path / "m")
        model = ffmcli.train(make_day(day, np.array), init_model=tmp_path / "m")
    assert model.trained.schema.fields[1].kind == "binned"
    assert len(model.ids) < 100
    assert ffmcli.evaluate(make_day(10, np.array), model)["models"][0]["logloss"] < 0.56


def make_invoices(first_day, day_count):
    random = np.random.default_rng(first_day)
    invoices = np.repeat(np.arange(first_day * 40, (first_day + day_count) * 40), 5)
    return pd.DataFrame(
        {
            "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(invoices // 40, unit="D"),
            "invoice": [f"n{index}" for index in invoices],
            "visitor": [f"v{index}" for index in invoices // 3],
            "y": random.integers(2, size=len(invoices)),
        }
    ).sample(frac=1, random_state=0)


def test_id_churn_is_logged_without_warning(caplog):
    model, later_log = ffmcli.train(make_invoices(0, 30), label="y", epochs=1), make_invoices(30, 1)
    with warnings.catch_warnings(action="error"), caplog.at_level("INFO", "ffmcli"):
        model.predict(later_log)
        ffmcli.train(later_log, init_model=model)
    assert "invoice 100%" in caplog.text


def test_table_without_any_user_is_an_error():
    with pytest.raises(DataError, match="name it with `user`"):
        fit_schema({"progress": np.linspace(0, 1, 99), "item": [*"abc"] * 33}, item="item")


def test_update_for_new_users_alone_gives_no_warning():
    users, items = make_positives(user_count=300)
    model = ffmcli.train({"user": users, "item": items}, item="item", epochs=1)
    with warnings.catch_warnings(action="error"):
        updated = ffmcli.train({"user": users + 300, "item": items}, init_model=model)
    assert len(updated.ids) == len(model.ids) + 300
