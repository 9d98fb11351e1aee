"""Serving latency against LightGBM and CatBoost: `python -m benchmarks.serving --data DIR`.

It needs `pip install lightgbm catboost onnx onnxruntime`. Each tool starts from the same dicts of
raw values, and scores on one thread.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import ffmcli
from benchmarks import boosters
from benchmarks.measure import describe_hardware, print_header, print_row
from benchmarks.public_data import LOGS, TABLES, prepare_dataset

CONTEXT_COLUMNS, ITEM_COUNT = ["date", "weekday", "hour"], 1000
Row = dict[str, Any]
Scorers = tuple[Callable[[Row], Any], Callable[[Row], Any]]  # (predict one row, rank one context)


def measure_median_latency(call: Callable[[Any], Any], requests: Sequence[Any]) -> str:
    """Return the formatted median latency. No request is repeated, so caching cannot help."""
    call(requests[-1])
    times = []
    for request in requests[:-1]:
        start_time = time.perf_counter()
        call(request)
        times.append(time.perf_counter() - start_time)
    return f"{statistics.median(times) * 1e6:,.1f} µs"


def select_top_ten(scores: np.ndarray) -> np.ndarray:
    top = np.argpartition(-scores, 10)[:10]
    return top[np.argsort(-scores[top])]


def build_ffmcli_scorers(model: ffmcli.Model, items: list[Row]) -> Scorers:
    encoded = model.encode_items(items)
    return model.predict, lambda context: model.rank(context, encoded)


def build_lightgbm_scorers(train: pd.DataFrame, valid: pd.DataFrame, items: list[Row]) -> Scorers:
    """Score from a NumPy array, LightGBM's fastest input; a data frame takes about 1 ms."""
    booster = boosters.fit_lightgbm(train, valid, None, len(train))[0].booster_
    names = [*train.columns.drop("label")]
    codes = {
        name: {value: code for code, value in enumerate(train[name].cat.categories)}
        for name in train.select_dtypes("category")
    }

    def encode_row(row: Row, names: list[str]) -> list[float]:
        return [
            codes[name].get(str(row[name]), np.nan) if name in codes else row[name]
            for name in names
        ]

    def predict_row(row: Row) -> np.ndarray:
        return booster.predict(np.array([encode_row(row, names)]), num_threads=1)

    def rank_items(context: Row) -> np.ndarray:
        matrix[:, : len(CONTEXT_COLUMNS)] = encode_row(context, CONTEXT_COLUMNS)
        return select_top_ten(booster.predict(matrix, num_threads=1))

    matrix = np.array(
        [
            [0] * len(CONTEXT_COLUMNS) + encode_row(item, names[len(CONTEXT_COLUMNS) :])
            for item in items
        ],
        float,
    )
    return predict_row, rank_items


def build_catboost_scorers(train: pd.DataFrame, valid: pd.DataFrame, items: list[Row]) -> Scorers:
    model = boosters.fit_catboost(train, valid, None, len(train))[0]
    names, categorical_names = [*train.columns.drop("label")], {*train.select_dtypes("category")}

    def get_cells(row: Row, names: list[str]) -> list[Any]:
        return [str(row[name]) if name in categorical_names else row[name] for name in names]

    def rank_items(context: Row) -> np.ndarray:
        context_cells = get_cells(context, CONTEXT_COLUMNS)
        return select_top_ten(
            model.predict_proba([context_cells + item for item in item_cells], thread_count=1)[:, 1]
        )

    item_cells = [get_cells(item, names[len(CONTEXT_COLUMNS) :]) for item in items]
    return lambda row: model.predict_proba(get_cells(row, names), thread_count=1), rank_items


def build_onnx_inputs(session: Any, table: pd.DataFrame) -> dict[str, np.ndarray]:
    """Convert a table of strings to the input arrays of `session`."""
    readers = {
        "tensor(string)": lambda cells: cells.to_numpy(object),
        "tensor(double)": lambda cells: pd.to_numeric(cells).to_numpy(float),
        "tensor(int64)": lambda cells: pd.to_datetime(cells).to_numpy("M8[s]").view(np.int64),
    }
    return {
        graph_input.name: readers[graph_input.type](table[graph_input.name])
        for graph_input in session.get_inputs()
    }


def add_missing_and_unseen_values(table: pd.DataFrame, session: Any) -> pd.DataFrame:
    """Return a copy of `table` with 5% missing and 5% unseen values in each column."""
    unseen = {"tensor(string)": "new", "tensor(double)": "1e7", "tensor(int64)": None}
    table, random = table.copy(), np.random.default_rng(0)
    for graph_input in session.get_inputs():
        draws, cells = random.random(len(table)), table[graph_input.name]
        table[graph_input.name] = cells.mask(
            draws < 0.1, unseen[graph_input.type] or "21" + cells.str[2:]
        )
        table[graph_input.name] = table[graph_input.name].mask(draws < 0.05, "")
    return table


def create_onnx_session(model: ffmcli.Model, directory: Path) -> Any:
    import onnxruntime

    model.save(directory / "model.onnx", "onnx")
    return onnxruntime.InferenceSession(directory / "model.onnx")


def measure_subprocess_latency(
    model: ffmcli.Model, rows: list[Row], directory: Path
) -> tuple[str, str]:
    """Return the first and the median response time of an `ffmcli predict -` subprocess.

    The kernel cache contains only what `ffmcli compile` wrote.
    """
    model.save(directory / "model", state=False)
    command = [sys.executable, "-m", "ffmcli"]
    env = os.environ | {"NUMBA_CACHE_DIR": str(directory)}
    subprocess.run([*command, "compile", directory / "model", "--quiet"], env=env, check=True)
    cached_file_count, start_time = len([*directory.rglob("*")]), time.perf_counter()
    arguments = [*command, "predict", "-", directory / "model", "--quiet"]
    with subprocess.Popen(
        arguments, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
    ) as process:

        def request_score(row: Row) -> float:
            process.stdin.write(json.dumps(row).encode() + b"\n")
            return float(process.stdout.readline())

        request_score(rows[0])
        first_latency = time.perf_counter() - start_time
        steady_latency = measure_median_latency(request_score, rows)
    compiled_count = len([*directory.rglob("*")]) - cached_file_count
    return f"{first_latency:.2f} s, {compiled_count} kernels compiled", steady_latency


def train_model(files: dict[str, Path]) -> ffmcli.Model:
    return ffmcli.train(
        files.get("train") or files["past"], label="label", valid=files.get("valid")
    )


def print_times(files: dict[str, Path], directory: Path) -> None:
    model, table = train_model(files), pd.read_csv(files["test"]).drop(columns="label")
    rows = table[:20_000].to_dict("records")
    contexts = table[CONTEXT_COLUMNS][:500].to_dict("records")
    items = table.drop(columns=CONTEXT_COLUMNS)[-ITEM_COUNT:].to_dict("records")
    frames = boosters.read_tables([files["train"], files["valid"]])
    tools = {
        "ffmcli": build_ffmcli_scorers(model, items),
        "LightGBM": build_lightgbm_scorers(*frames, items),
        "CatBoost": build_catboost_scorers(*frames, items),
    }
    print_header("Median time", *tools)
    print_row("One dict", *(measure_median_latency(predict, rows) for predict, _ in tools.values()))
    print_row(
        f"Top 10 of {ITEM_COUNT:,} items",
        *(measure_median_latency(ranker, contexts) for _, ranker in tools.values()),
    )
    session = create_onnx_session(model, directory)
    inputs = build_onnx_inputs(session, table.astype(str))
    requests = [
        {name: cells[index : index + 1] for name, cells in inputs.items()} for index in range(2000)
    ]
    print_row(
        "One row in onnxruntime",
        measure_median_latency(lambda request: session.run(None, request), requests),
        "",
        "",
    )
    first_latency, steady_latency = measure_subprocess_latency(model, rows[:2000], directory)
    print_row("Co-process, first response", first_latency, "", "")
    print_row("Co-process, later responses", steady_latency, "", "")


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*TABLES, *LOGS]))
@click.option("--data", type=Path, required=True, help="Directory of the data sets.")
def main(names: tuple[str, ...], data: Path) -> None:
    """Time flights. Then, or with NAMES alone, check ONNX and explain against predict."""
    click.echo(describe_hardware())
    with tempfile.TemporaryDirectory() as directory:
        if not names:
            print_times(prepare_dataset(data, "flights"), Path(directory))
        print_header("Largest difference from predict", "onnxruntime", "explain's sums")
        for name in names or TABLES | LOGS:
            model = train_model(files := prepare_dataset(data, name))
            session = create_onnx_session(model, Path(directory))
            path = files.get("test") or files["future"]
            table = add_missing_and_unseen_values(
                pd.read_csv(path, dtype=str, keep_default_na=False), session
            )
            differences = (
                session.run(None, build_onnx_inputs(session, table))[0] - model.predict(table),
                sum(model.explain(table).values()) - model.predict(table, raw=True),
            )
            print_row(name, *(f"{np.abs(difference).max():.1e}" for difference in differences))


if __name__ == "__main__":
    main()
