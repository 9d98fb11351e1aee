"""An implicit-feedback log in which each user buys items of one category."""

from functools import cache

import numpy as np
import pandas as pd

import ffmcli

USER_COUNT, ITEM_COUNT, CATEGORY_COUNT = 300, 120, 6


def make_item_table(indices):
    indices = np.asarray(indices)
    tags = [f"t{index % 5}|u{index % 7}" for index in indices]
    return pd.DataFrame(
        {"item": [f"i{index}" for index in indices], "kind": indices % CATEGORY_COUNT, "tags": tags}
    )


def make_user_table(indices):
    indices = np.asarray(indices)
    return pd.DataFrame(
        {
            "user": [f"u{index}" for index in indices],
            "club": [f"c{index % CATEGORY_COUNT}" for index in indices],
        }
    )


def make_purchase_log(seed=0, rows_per_user=10, item_count=ITEM_COUNT):
    random = np.random.default_rng(seed)
    users = random.permutation(np.repeat(np.arange(USER_COUNT), rows_per_user))
    purchased_items = (
        CATEGORY_COUNT * random.integers(item_count // CATEGORY_COUNT, size=len(users))
        + users % CATEGORY_COUNT
    )
    return (
        make_user_table(users)
        .join(make_item_table(purchased_items))
        .drop_duplicates(ignore_index=True)
    )


@cache
def get_ranking_model(model_type="fm"):
    return ffmcli.train(
        make_purchase_log(), item=["item", "kind", "tags"], model=model_type, factors=8, epochs=15
    )


def compute_category_precision(recommendations):
    """Return the fraction of recommended items that are in their user's category."""
    users, items = (
        pd.Series(recommendations[name]).str[1:].astype(int) for name in ("user", "item")
    )
    return np.mean(users % CATEGORY_COUNT == items % CATEGORY_COUNT)
