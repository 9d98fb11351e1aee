"""Helpers that write, fit and encode tables."""

import csv
import io
import json

import numpy as np

from ffmcli.config.table_options import TableOptions
from ffmcli.data.labels import get_chunk_targets
from ffmcli.losses.registry import get_loss
from ffmcli.tables.encode.encoder import TableSource
from ffmcli.tables.encode.schema_json import deserialize_schema, serialize_schema
from ffmcli.tables.fit.fitting import fit_schema
from ffmcli.tables.read.table import open_table


def make_shop_columns(row_count=300, seed=0):
    """Return string columns that cover every inferred field type."""
    random = np.random.default_rng(seed)
    minutes = random.integers(0, 28 * 1440, row_count) + np.datetime64("2023-03-01T00:00")
    return {
        "order": [str(1000 * seed + row) for row in range(row_count)],
        "when": [f"{minute}:00".replace("T", " ") for minute in minutes],
        "city": random.choice(["Köln", "New York", 'The "Hub", east', ""], row_count).tolist(),
        "price": [f"{price:.2f}" for price in random.lognormal(6, 1.5, row_count)],
        "stars": random.choice(["1", "2", "3", ""], row_count).tolist(),
        "member": random.choice(["true", "false"], row_count).tolist(),
        "tags": random.choice(["a|b", "b", "c|a|b", ""], row_count).tolist(),
        "click": random.choice(["0", "1"], row_count).tolist(),
    }


def format_csv(columns, header=True, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n"} | dialect)
    writer.writerows([list(columns)] * header + list(zip(*columns.values(), strict=True)))
    return text.getvalue()


def save_table_file(directory, content, name="table.csv"):
    content = format_csv(content) if isinstance(content, dict) else content
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(directory / name)


def fit_table_schema(data, **overrides):
    options = TableOptions(**{"label": "click"} | overrides)
    return fit_schema(open_table(data, options), options)


def encode_table_chunks(data, schema, keep=(), **options):
    source = TableSource(open_table(data, TableOptions(**options)), schema, keep)
    return [job() for job in source.iter_jobs()]


def encode_table_rows(data, schema, **options):
    """Return each row as its label and a list of (field, id, value) entries."""
    rows = []
    for chunk in encode_table_chunks(data, schema, **options):
        starts, *arrays = (array.tolist() for array in chunk.entries)
        entries = list(zip(*arrays, strict=True))
        labels = (
            [None] * len(chunk)
            if chunk.labels is None
            else get_chunk_targets(chunk, get_loss(schema.task)).tolist()
        )
        rows += [
            (label, entries[starts[index] : starts[index + 1]])
            for index, label in enumerate(labels)
        ]
    return rows


def describe_table_rows(data, schema, **options):
    """Return each row as a list of feature names."""
    rows = encode_table_rows(data, schema, **options)
    names = iter(schema.describe_ids([entry[1] for _, entries in rows for entry in entries]))
    return [[next(names) for _ in entries] for _, entries in rows]


def round_trip_schema(schema):
    return deserialize_schema(json.loads(json.dumps(serialize_schema(schema))))
