"""Filling the cache of compiled code by running each operation once on synthetic rows."""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ffmcli.api import functions as api
from ffmcli.api.model import Model
from ffmcli.config.messages import suppress_messages
from ffmcli.config.settings import MODELS
from ffmcli.config.table_options import TableOptions
from ffmcli.data.inputs import Data
from ffmcli.errors import OutputError
from ffmcli.formats.results import format_csv
from ffmcli.kernels.cache import get_cache_directory
from ffmcli.scoring.predictions import PredictRequest

_UNSEEN_VALUE = "-987654321"  # valid both as a category and as a number
_ROW_COUNT = 6000  # enough for training to hold out rows and to search for crosses


def precompile(path: str | None) -> Path:
    """Compile the kernels that serve the model at `path`, or if it is None all kernels.

    Return the cache directory.
    """
    if not (cache := get_cache_directory()):
        raise OutputError(
            "there is no writable directory for compiled code; name one in NUMBA_CACHE_DIR"
        )
    with tempfile.TemporaryDirectory(prefix="ffmcli-") as name, suppress_messages():
        directory = Path(name)
        for model in (
            _train_sample_models(directory) if path is None else [api.load(path, state=False)]
        ):
            (_serve_table if model.trained.schema else _serve_sparse)(model, directory)
    return cache


def _train_sample_models(directory: Path) -> list[Model]:
    draws = np.random.default_rng(0).integers(40, size=(_ROW_COUNT, 4)).tolist()
    rows = [
        (str(a % 2), f"2024-01-{a % 28 + 1:02} 10:00", f"b{b}", str(c / 3), f"x{c}|x{d}")
        for a, b, c, d in draws
    ]
    (table := directory / "train.csv").write_bytes(format_csv(["ytbcd", *rows]))
    lines = (f"{a % 2} {b}:{b}:1 {40 + c}:{40 + c}:0.5\n" for a, b, c, _ in draws)
    (text := directory / "train.ffm").write_text("".join(lines))
    train = partial(api.train, l2=0.0, patience=0.5)  # so that it overfits and stops soon
    models = [train(table, label="y", model=model_type) for model_type in MODELS] + [train(text)]
    models += [train(table, item=item, user="c", ignore="y") for item in ("b", ["b", "d"])]
    for model in models:
        model.save(directory / "model")
    return models


def _serve_files(model: Model, directory: Path, texts: list[bytes], **table_options: Any) -> None:
    for text in texts:
        (directory / "rows").write_bytes(text)
        rows = Data(
            directory / "rows", table_options=TableOptions(skip_bad_rows=True, **table_options)
        )
        for breakdown in None, model.explainer if model.trained.features.has_fields else None:
            model.run_prediction(PredictRequest(rows, str(directory / "out"), breakdown=breakdown))


def _serve_table(model: Model, directory: Path) -> None:
    schema = model.trained.schema
    assert schema
    row = dict.fromkeys(schema.columns, "")
    row |= {
        field.column_spec.column: _UNSEEN_VALUE
        for field in schema.fields
        if not (field.column_spec.date_component or field.is_list)
    }
    if schema.label:
        row[schema.label] = "1"
    line = ",".join(f'"{cell}"' for cell in row.values()).encode()
    text = b"%s\n" % line * 9 + b'"'  # the last line is malformed
    if schema.options.header:
        text = format_csv([row]) + text
        _serve_files(model, directory, [json.dumps(row).encode()])
    _serve_files(model, directory, [text], delimiter=",")
    model.predict(row)
    if schema.options.item:
        model.recommend([row], seen=[row])
        return
    # Crosses use different kernels if the items have one of their columns, or all.
    crossed = [
        schema.fields[index].column_spec.column
        for cross in schema.crosses[:1]
        for index in cross.source_fields
    ]
    for item_columns in {*schema.input_columns[-1:]}, {*crossed[:1]}, {*crossed}:
        if 0 < len(item_columns) < len(schema.input_columns):
            for item_count in 1, 1000:
                model.rank(row, [{column: row[column] for column in item_columns}] * item_count)


def _serve_sparse(model: Model, directory: Path) -> None:
    features = model.trained.features
    field = int(features.fields[features.first_fields[0]]) if features.has_fields else None
    entry = f"{'' if field is None else f'{field}:'}{features.ids[0]}:1"
    all_fields_row = (
        " ".join(f"{field}:{2**62}:0.5" for field in features.fields)
        if features.has_fields
        else entry
    )
    _serve_files(
        model, directory, [f"1 {line}\n".encode() * 9 + b"x:\n" for line in (entry, all_fields_row)]
    )
    model.predict_row(None if field is None else [field], features.ids[:1])
    if columns := model.trained.record.columns:
        model.predict(np.ones((1, columns.width)))
