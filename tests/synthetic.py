"""Seeded sparse rows. A row is a list of (field, id, value) entries."""

import numpy as np

from ffmcli.api.functions import run_training
from ffmcli.config.settings import USER_SETTING_NAMES, Settings
from ffmcli.training.request import TrainRequest


def make_ragged_rows(row_count, field_count=6, seed=0, shared_ids=False):
    """Return rows with missing fields, multi-valued fields, shuffled entries and values in ±1."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(row_count):
        row = [
            (
                field,
                int(feature_id) + (2 if shared_ids else 5 * field),
                round(random.uniform(0.2, 1) * sign, 3),
            )
            for field in range(field_count)
            for feature_id in random.choice(
                5, random.choice(4, p=[0.2, 0.5, 0.2, 0.1]), replace=False
            )
            for sign in random.choice([1, 1, -1], 1)
        ]
        rows.append([row[index] for index in random.permutation(len(row))])
    return rows


def make_sparse_rows(row_count, field_count=37, seed=0, shared_ids=False):
    """Return rows that use a few of many fields; later rows have a second entry in one field."""
    rows = [row[:6] for row in make_ragged_rows(row_count, field_count, seed, shared_ids)]
    return [
        row + [(row[0][0], 1000 + row[0][0], 0.5)] * (index > row_count / 2)
        for index, row in enumerate(rows)
    ]


def make_one_hot_rows(row_count, field_count=6, seed=0, cardinality=5):
    value_indices = (
        np.random.default_rng(seed).integers(cardinality, size=(row_count, field_count)).tolist()
    )
    return [
        [(field, cardinality * field + index, 1) for field, index in enumerate(row)]
        for row in value_indices
    ]


def make_interaction_labels(rows, seed=0):
    """Return labels that depend on the interaction of the first two entries, not on either one."""
    random = np.random.default_rng(seed)
    return [int(random.random() < (0.85 if (row[0][1] + row[1][1]) % 2 else 0.15)) for row in rows]


def write_rows(path, rows, labels=None):
    labels = [index % 2 for index in range(len(rows))] if labels is None else labels
    lines = (
        " ".join(
            [str(label), *(f"{field}:{feature_id}:{value}" for field, feature_id, value in row)]
        )
        for label, row in zip(labels, rows, strict=True)
    )
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def train_with_settings(data, **options):
    """Train like `ffmcli.train`, but also accept `Settings` fields that are not public options."""
    internal_settings = {
        name: options.pop(name)
        for name in vars(Settings()).keys() & options.keys() - USER_SETTING_NAMES
    }
    return run_training(TrainRequest.from_options(data, options, internal_settings)).model
