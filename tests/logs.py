"""Seeded synthetic click logs, as data frames."""

import numpy as np
import pandas as pd

START_TIME = pd.Timestamp("2024-01-01")


def make_click_log(
    day_count, rows_per_day=300, first_day=0, seed=0, shift=lambda _: 0, turnover=0, flip_day=None
):
    """Return a log of clicks by site and item.

    `shift(day)` is added to the logits of that day, `turnover` items are replaced each day, and the
    item effects change sign from `flip_day` on.
    """
    random = np.random.default_rng([seed, first_day])
    days = np.repeat(np.arange(first_day, first_day + day_count), rows_per_day)
    sites, items = random.integers(8, size=len(days)), random.integers(150, size=len(days))
    items += turnover * days
    item_effects = np.sin(items * 12.9898) * 1.2 * np.where(days >= (flip_day or np.inf), -1, 1)
    logits = -1 + sites / 8 + item_effects + np.array([shift(day_index) for day_index in days])
    minutes = np.sort(random.integers(1440, size=(day_count, rows_per_day))).ravel()
    return pd.DataFrame(
        {
            "click": (random.random(len(days)) < 1 / (1 + np.exp(-logits))).astype(int),
            "time": START_TIME + pd.to_timedelta(days * 1440 + minutes, "min"),
            "site": [f"s{site_id}" for site_id in sites],
            "item": [f"i{item_id}" for item_id in items],
        }
    )


def make_noisy_table(row_count, seed=0, column_count=6, cardinality=300):
    """Return distinct rows in which only the first column is correlated with the label."""
    random = np.random.default_rng(seed)
    cells = random.integers(cardinality, size=(row_count, column_count))
    cells[:, 0] %= 20
    table = pd.DataFrame(cells).astype(str).add_prefix("c").radd("v")
    return table.assign(
        click=(random.random(row_count) < 0.15 + 0.3 * (cells[:, 0] % 2)).astype(int)
    )


def compute_model_logloss(model, table):
    predictions = model.predict(table)
    return -np.log(np.where(table["click"], predictions, 1 - predictions)).mean()


def compute_base_rate_logloss(table):
    click_rate = table["click"].mean()
    return -click_rate * np.log(click_rate) - (1 - click_rate) * np.log(1 - click_rate)
