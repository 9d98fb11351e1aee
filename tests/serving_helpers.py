"""A table with every field type, and models trained on it."""

import csv
import io
from functools import cache

import numpy as np
from table_helpers import format_csv

import ffmcli

CONTEXT_COLUMNS = ("when", "city", "age", "stars", "taste")
MODEL_CASES = {
    "ffm": {"cross": ["city,brand", "when.weekday,brand,price", "city,stars", "brand,price"]},
    "odd k": {"factors": 5, "numeric": ["age"], "min_count": 3, "normalize": False},
    "fm": {"model": "fm", "cross": ["city,brand", "stars,brand"]},
    "fwfm": {"model": "fwfm", "factors": 20, "cross": ["city,brand", "stars,brand"]},
    "lr": {"model": "lr", "cross": ["city,brand"]},
    "poly2": {"model": "poly2", "cross": ["city,stars"]},
    "plm": {"model": "plm", "regions": 5},
    "trees": {"trees": 4, "cross": ["city,brand"]},
    "regression": {"task": "regression", "model": "plm"},
    "no lists": {"ignore": ["tags", "words", "taste", "topics", "shop"], "numeric": ["age"]},
    "hashed": {"hash_bits": 18, "cross": ["city,brand"], "trees": 2},
}


def make_serving_rows(row_count=1500, seed=0):
    """Return rows as dicts of strings."""
    random = np.random.default_rng(seed)

    def draw_values(*values):
        return random.choice(values, row_count).tolist()

    def draw_lists(items, format_list):
        return [
            format_list(random.choice(items, random.integers(4), replace=False))
            for _ in range(row_count)
        ]

    minutes = random.integers(0, 20 * 1440, row_count) + np.datetime64("2024-02-20T00:00")
    columns = {
        "when": [f"{minute}:07".replace("T", " ") for minute in minutes],
        "city": draw_values("Köln", "New York", "Oslo", "", "true"),
        "age": [f"{age:.1f}" for age in random.uniform(18, 80, row_count)],
        "stars": draw_values("1", "2", "3", "6", ""),
        "taste": [str(random.normal(0, [0.3, 5, 1]).round(2).tolist()) for _ in range(row_count)],
        "brand": draw_values(*(f"b{index}" for index in range(12))),
        "price": [f"{price:.2f}" for price in random.lognormal(3, 1, row_count)],
        "tags": draw_lists([*"abcdef"], "|".join),
        "words": draw_lists(["red", "tall", "new", "old"], lambda items: str(items.tolist())),
        "topics": draw_lists(
            [*"xyz"],
            lambda items: ",".join(f"{topic}:{random.uniform(0, 5):.2f}" for topic in items),
        ),
        "shop": ["only"] * row_count,
    }
    columns["price"][::100] = ["ask"] * len(columns["price"][::100])
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for row in rows:
        signals = (
            "a" in row["tags"],
            row["city"] == "Oslo",
            float(row["age"]) > 50,
            "x" in row["topics"],
        )
        row["click"] = str(int(random.random() < 0.1 + 0.2 * sum(signals)))
    return rows


def make_edge_case_rows():
    """Return rows with values that are unseen, missing or formatted differently from training."""
    edge_cases = {
        "when": ["", "2031-12-31 23:59:59", "1969-07-20 20:17:00", "2024-02-29"],
        "city": ["", "KÖLN", "oslo", " Oslo ", "Paris", "N/A", "TRUE"],
        "age": ["", "0", "-3", "1e9"],
        "stars": ["", "4", "2.0", "3.00", "4.5", "99", "many", "+1"],
        "taste": ["", "[0, 0, 0]", "[1, 2, 3, 4]", "[nan, 80]"],
        "brand": ["", "B3", "b99", "null"],
        "price": ["", "ask", "0", "1e6"],
        "tags": ["", "a|a", "q", "a||q|NA", " b | c"],
        "words": ["[]", "", "['blue', 'red']", '["old"]'],
        "topics": ["", "q:2", "x:0", "y:-7,z:0.5"],
        "shop": ["", "another"],
    }
    overrides = [{name: value} for name, values in edge_cases.items() for value in values]
    rows = make_serving_rows(len(overrides) + 60, seed=1)
    return [row | override for row, override in zip(rows, overrides, strict=False)] + rows[
        len(overrides) :
    ]


def format_rows_as_csv(rows):
    return format_csv({name: [row[name] for row in rows] for name in rows[0]})


def parse_csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


@cache
def get_serving_model(case):
    return ffmcli.train(make_serving_rows(), label="click", epochs=4, **MODEL_CASES[case])


def predict_from_csv(model, rows, directory, **options):
    (directory / "rows.csv").write_text(format_rows_as_csv(rows), "utf-8")
    return model.predict(directory / "rows.csv", **options)
