"""Ids expire by the time that has elapsed in the log."""

import numpy as np
import pandas as pd
import pytest
from logs import START_TIME

import ffmcli

pytestmark = pytest.mark.filterwarnings("ignore:.*look broken")


def generate_rows(ads, day):
    time = START_TIME + pd.to_timedelta(day, "D")
    return pd.DataFrame(
        {"time": time, "ad": [f"a{ad}" for ad in ads], "click": np.arange(len(ads)) % 2}
    )


def count_ads_after_updates(updates, has_time=True):
    """Train on 300 ads over days 0 to 9, and then on each (ads, day) of `updates`."""
    batches = [generate_rows(np.arange(1200) % 300, np.arange(1200) // 120)]
    batches += [generate_rows(ads, day) for ads, day in updates]
    first, *rest = (rows if has_time else rows.drop(columns="time") for rows in batches)
    model = ffmcli.train(first, label="click", model="lr", epochs=1)
    for rows in rest:
        model = ffmcli.train(rows, init_model=model)
    return sum(name.startswith("ad=a") for name in model.feature_names)


@pytest.mark.parametrize(
    "days",
    [10 + np.arange(70) / 24, -np.arange(1, 70), [400, 401, 402, 403], [10, 5000, 11, 12, 13]],
    ids=["hourly", "backfill", "gap", "mistyped date"],
)
def test_ids_do_not_expire_without_elapsed_time(days):
    assert count_ads_after_updates((range(120), day) for day in days) == 300


def test_ids_do_not_expire_without_a_time_column():
    assert count_ads_after_updates(((range(120), 0) for _ in range(70)), has_time=False) == 300


@pytest.mark.parametrize(("end_day", "expected"), [(60, 300), (100, 120)])
def test_weekly_updates_expire_ids_after_60_days(end_day, expected):
    assert count_ads_after_updates((range(120), day) for day in range(10, end_day, 7)) == expected


def test_ids_that_return_after_long_gaps_survive_an_update_without_them():
    random = np.random.default_rng(0)
    updates = [(random.integers(300, size=10), day) for day in range(10, 90, 2)]
    assert count_ads_after_updates([*updates, (updates[-1][0], 90)]) == 300
