"""Top-k recommendation against implicit's ALS: `python -m benchmarks.recommending --data DIR`.

It needs `pip install implicit`. Every row of a log is a positive, and the last 20% of each user's
rows are held out. The same pure-Python NDCG evaluates both tools.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import scipy.sparse
from threadpoolctl import threadpool_limits

import ffmcli
from benchmarks.measure import describe_hardware, print_header, print_row
from benchmarks.public_data import PRODUCT_COLUMNS, prepare_dataset

TOP_K, FACTORS = 10, 64
KEY_COLUMNS = ["user_id", "item_id"]
ALS_SETTINGS = [(16, 1, 1), (32, 10, 2), (32, 20, 1), (64, 20, 2), (64, 30, 4), (128, 30, 2)]
ATTRIBUTES = {"ml100kt": ["year", "genres"], "journey": PRODUCT_COLUMNS}
Recommendations = dict[Any, list[Any]]


def read_log(directory: Path, name: str) -> pd.DataFrame:
    """Return the log in chronological order, without duplicate (user, item) pairs."""
    log = pd.concat(
        pd.read_csv(path, dtype=str) for path in prepare_dataset(directory, name).values()
    )
    log = log.rename(columns={"household_id": "user_id", "product_id": "item_id"})
    return log.drop(columns=["label", "store_id"], errors="ignore").drop_duplicates(KEY_COLUMNS)


def split_by_user(log: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    rows = log.groupby("user_id")["item_id"]
    is_past = (rows.cumcount() < 0.8 * rows.transform("size")).to_numpy()
    return log[is_past], log[~is_past]


def compute_ndcg(recommendations: Recommendations, held_out: pd.DataFrame) -> float:
    def compute_dcg(hits: list[bool]) -> float:
        return sum(hit / math.log2(rank + 2) for rank, hit in enumerate(hits[:TOP_K]))

    relevant_items = held_out.groupby("user_id")["item_id"].agg(set).items()
    ratios = [
        compute_dcg([item in relevant for item in recommendations[user]])
        / compute_dcg([True] * len(relevant))
        for user, relevant in relevant_items
    ]
    return sum(ratios) / len(ratios)


def recommend_with_ffmcli(
    past: pd.DataFrame, item: list[str], **options: Any
) -> tuple[Recommendations, float]:
    """Return each user's recommended items, and the training time in seconds."""
    start_time = time.perf_counter()
    model = ffmcli.train(past, item=item)
    seconds, users = time.perf_counter() - start_time, past.drop_duplicates("user_id")
    result = pd.DataFrame(model.recommend(users, TOP_K, id="user_id", **options))
    return result.groupby("user_id")["item_id"].agg(list).to_dict(), seconds


def fit_als(pairs: scipy.sparse.csr_matrix, *settings: Any, **options: Any) -> Any:
    from implicit.als import AlternatingLeastSquares

    model = AlternatingLeastSquares(*settings, random_state=0, **options)
    model.fit(pairs, show_progress=False)
    return model


def recommend_with_als(past: pd.DataFrame, *settings: Any) -> tuple[Recommendations, float]:
    (rows, users), (columns, items) = (pd.factorize(past[name]) for name in KEY_COLUMNS)
    pairs = scipy.sparse.csr_matrix((np.ones(len(past), np.float32), (rows, columns)))
    start_time = time.perf_counter()
    with threadpool_limits(1, "blas"):  # implicit's documentation recommends this.
        model = fit_als(pairs, *settings)
        seconds = time.perf_counter() - start_time
        top_indices = model.recommend(np.arange(len(users)), pairs)[0]
    return dict(zip(users, items.to_numpy()[top_indices].tolist(), strict=True)), seconds


def print_accuracy(directory: Path, names: tuple[str, ...]) -> None:
    columns: dict[str, list[str]] = {}
    for name in names:
        log, item = read_log(directory, name), ["item_id", *ATTRIBUTES[name]]
        past, future = split_by_user(log)
        runs = {
            "ALS, defaults": [recommend_with_als(past)],
            "ALS, the best of six on these rows": [
                recommend_with_als(past, *settings) for settings in ALS_SETTINGS
            ],
            "User and item, shuffled": [
                recommend_with_ffmcli(
                    past[KEY_COLUMNS].sample(frac=1, random_state=0), item[:1], seen=past
                )
            ],
            "User and item": [recommend_with_ffmcli(past[KEY_COLUMNS], item[:1], seen=past)],
            "User and item, sorted by user": [
                recommend_with_ffmcli(
                    past[KEY_COLUMNS].sort_values("user_id", kind="stable"), item[:1], seen=past
                )
            ],
            "All columns": [recommend_with_ffmcli(past, item, seen=past)],
        }
        for title, results in runs.items():
            ndcg, seconds = max(
                (compute_ndcg(recommendations, future), seconds)
                for recommendations, seconds in results
            )
            columns.setdefault(title, []).append(f"{ndcg:.3f} ({seconds:.1f} s)")
        new_items = log[item].drop_duplicates("item_id").sample(frac=0.2, random_state=0)
        is_new = log["item_id"].isin(new_items["item_id"])
        recommendations, _ = recommend_with_ffmcli(log[~is_new], item, items=new_items)
        new_item_rows = log[is_new & log["user_id"].isin(recommendations)]
        random = np.random.default_rng(0)
        random_recommendations = {
            user: random.choice(new_items["item_id"].to_numpy(), TOP_K, replace=False)
            for user in recommendations
        }
        columns.setdefault("New items among themselves", []).append(
            f"{compute_ndcg(recommendations, new_item_rows):.3f}"
        )
        columns.setdefault("The same in a random order", []).append(
            f"{compute_ndcg(random_recommendations, new_item_rows):.3f}"
        )
    print_header(f"NDCG@{TOP_K} (seconds of training)", *names)
    for title, cells in columns.items():
        print_row(title, *cells)


def print_speed(directory: Path, user_count: int, item_count: int) -> None:
    """Time top-k recommendation, excluding 20 seen items for each user."""
    random = np.random.default_rng(0)
    rows = np.repeat(np.arange(user_count), 20)
    offsets = item_count * random.random(len(rows)) ** 3
    columns = (rows % 50 * 997 + offsets).astype(int) % item_count
    columns[random.choice(len(rows), item_count, replace=False)] = np.arange(item_count)
    log = pd.DataFrame({"user_id": rows, "item_id": columns})
    contexts = pd.DataFrame({"user_id": np.arange(user_count)})
    model = ffmcli.train(log, item="item_id", factors=FACTORS, epochs=3)
    model.recommend(contexts[:500], seen=log[:500])
    pairs = scipy.sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, columns)))
    print_header(
        f"Top {TOP_K} of {item_count:,} items for {user_count:,} users", "Seconds", "Peak MB"
    )
    start_time = time.perf_counter()
    model.recommend(contexts, TOP_K, seen=log)
    print_row("`model.recommend`", f"{time.perf_counter() - start_time:.1f}", "")
    for threads in 1, os.cpu_count():
        with threadpool_limits(1, "blas"):
            als_model = fit_als(pairs, FACTORS, iterations=3)
        with threadpool_limits(threads, "blas"):
            start_time = time.perf_counter()
            als_model.recommend(np.arange(user_count), pairs, TOP_K)
        print_row(f"implicit, BLAS on {threads}", f"{time.perf_counter() - start_time:.1f}", "")

    model.save(directory / "model")
    for name, table in {"log": log, "users": contexts}.items():
        table.to_csv(directory / name, index=False)
    start_time, command = time.perf_counter(), "recommend users model lists --seen log --quiet"
    # An intermediate process keeps this process's memory out of the child's ru_maxrss.
    peak_megabytes = subprocess.check_output(
        [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *command.split()], cwd=directory
    )
    print_row(
        "`ffmcli recommend`, from files to a file",
        f"{time.perf_counter() - start_time:.1f}",
        int(peak_megabytes),
    )


_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "ffmcli", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
"""


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*ATTRIBUTES, "speed"]))
@click.option("--data", type=Path, required=True, help="Directory of the data sets.")
def main(names: tuple[str, ...], data: Path) -> None:
    """Print Markdown tables of recommendation accuracy on two logs, and of speed."""
    click.echo(describe_hardware())
    if logs := tuple(name for name in names or ATTRIBUTES if name in ATTRIBUTES):
        print_accuracy(data, logs)
    if not names or "speed" in names:
        with tempfile.TemporaryDirectory() as directory:
            print_speed(Path(directory), 100_000, 50_000)


if __name__ == "__main__":
    main()
