"""Training of a `Forest` with LightGBM."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ffmcli.config.messages import format_setting
from ffmcli.config.table_options import TableOptions
from ffmcli.errors import DataError, import_extra
from ffmcli.losses.registry import get_loss
from ffmcli.system.threads import map_ordered
from ffmcli.tables.fields.base import Field
from ffmcli.tables.fields.tree import (
    Forest,
    TreeInput,
    TreeNodes,
    build_input_matrix,
    compute_column_offsets,
)
from ffmcli.tables.fit.sample import LabeledSample
from ffmcli.tables.read.cells import compute_digests

_LEAF_COUNTS = (8, 16, 32, 64, 128)
_MAX_CATEGORIES = 255
_MAX_INDICATORS = 32  # indicator columns per multi-valued field
_MIN_CATEGORY_ROWS = 10


def train_forest(
    fields: Sequence[Field], sample: LabeledSample, options: TableOptions, task: str, threads: int
) -> Forest:
    """Train up to `options.trees` boosted trees on the sampled rows.

    OpenMP keeps a pool for each thread that used it, and deadlocks on that pool in a forked child.
    Training therefore runs on a new thread, which `map_ordered` provides.
    """
    (forest,) = map_ordered(partial(_run_lightgbm, fields, sample, options, task), [threads], 2)
    return forest


def _run_lightgbm(
    fields: Sequence[Field], sample: LabeledSample, options: TableOptions, task: str, threads: int
) -> Forest:
    lightgbm = import_extra("lightgbm", "trees")
    block, labels, tree_count = sample.block, sample.labels, options.trees or 0
    assert labels is not None
    inputs = [_choose_input(field_index, field, sample) for field_index, field in enumerate(fields)]
    column_offsets = compute_column_offsets(inputs, fields)
    categorical_columns = [
        column_index
        for column_index, tree_input, field in zip(column_offsets, inputs, fields, strict=False)
        if tree_input.keys is not None and not field.is_list
    ]
    loss = get_loss(task)
    if loss.has_identity_link:
        labels = (labels - labels.mean(dtype=float)) / (labels.std(dtype=float) or 1)
    parameters = {
        "objective": loss.tree_objective,
        "learning_rate": min(10 / tree_count, 0.25),
        "feature_fraction": 0.5,
        "max_cat_threshold": 4,  # splits over many categories overfit
        "min_data_in_leaf": min(10, max(len(block) // 10, 1)),
        "num_threads": threads,
        "deterministic": True,
        "force_col_wise": True,
        "seed": 0,
        "verbosity": -1,
    }
    matrix = build_input_matrix(inputs, fields, block)
    dataset = lightgbm.Dataset(
        matrix,
        labels,
        weight=sample.weights,
        categorical_feature=categorical_columns,
        params=parameters,
    )
    parameters["num_leaves"] = _choose_leaf_count(lightgbm, parameters, dataset, tree_count)
    trees = lightgbm.train(parameters, dataset, tree_count).dump_model()["tree_info"]
    structures = [tree["tree_structure"] for tree in trees if tree["num_leaves"] > 1]
    if not structures:
        raise DataError(
            f"{block.header.source}: no column splits the rows; leave out {format_setting('trees')}"
        )
    return Forest(inputs, _flatten_trees(structures))


def _choose_leaf_count(
    lightgbm: Any, parameters: dict[str, Any], dataset: Any, tree_count: int
) -> int:
    """Return the leaf count at which the validation loss stops improving.

    The second stage trains on the same rows as the trees, so it would rely on overfitted leaves.
    """
    row_count = dataset.construct().num_data()
    best_leaf_count, best_loss = _LEAF_COUNTS[0], np.inf
    if row_count < 500:
        return best_leaf_count
    order = np.random.default_rng(0).permutation(row_count)
    validation_set, training_set = (
        dataset.subset(indices.tolist()) for indices in np.split(order, [row_count // 5])
    )
    for leaf_count in _LEAF_COUNTS:
        booster = lightgbm.Booster(parameters | {"num_leaves": leaf_count}, training_set)
        booster.add_valid(validation_set, "held out")
        for _ in range(tree_count):
            booster.update()
        if (loss := booster.eval_valid()[0][2]) > 0.997 * best_loss:
            break
        best_leaf_count, best_loss = leaf_count, loss
    return best_leaf_count


def _choose_input(field_index: int, field: Field, sample: LabeledSample) -> TreeInput:
    """Return a numeric input if `field` is ordered, or else its most frequent categories."""
    values = field.column_spec.get_cells(sample.block)[0].values
    is_numeric = not np.isnan(values.numbers[~values.is_missing]).any()
    is_ordered = is_numeric and (len(values.keys) <= 40 or field.column_spec.date_component)
    if field.is_numeric or (is_ordered and not field.is_list):
        return TreeInput(field_index, None)
    keys, key_indices = np.unique(compute_digests(values.keys), return_inverse=True)
    counts = np.bincount(key_indices, values.counts)
    limit = _MAX_INDICATORS if field.is_list and not field.has_amounts else _MAX_CATEGORIES
    frequent = np.argsort(-counts, kind="stable")[:limit]
    return TreeInput(
        field_index, np.sort(keys[frequent[counts[frequent] >= _MIN_CATEGORY_ROWS]]).tolist()
    )


def _flatten_trees(trees: list[dict[str, Any]]) -> TreeNodes:
    """Convert LightGBM's nested tree dump to flat arrays."""
    columns: list[int] = []
    thresholds, category_sets = [], []
    children: list[list[int]] = []

    def add_node(node: dict[str, Any]) -> int:
        if "leaf_index" in node:
            return ~node["leaf_index"]
        node_index = len(columns)
        columns.append(node["split_feature"])
        children.append([])
        if node["decision_type"] == "==":
            bits = sum(1 << int(category) for category in str(node["threshold"]).split("||"))
            category_sets.append(bits.to_bytes((bits.bit_length() + 7) // 8, "little"))
            thresholds.append(0.0)
            nan_goes_left = False
        else:
            category_sets.append(b"")
            thresholds.append(node["threshold"])
            has_nan_branch = node["missing_type"] == "NaN"
            nan_goes_left = node["default_left"] if has_nan_branch else node["threshold"] >= 0
        left, right = add_node(node["left_child"]), add_node(node["right_child"])
        children[node_index] = [left, right, left if nan_goes_left else right]
        return node_index

    roots = [add_node(tree) for tree in trees]
    return TreeNodes(
        np.array(roots, np.int64),
        np.array(columns, np.int64),
        np.array(thresholds, np.float64),
        np.array(children, np.int64),
        np.cumsum([0, *map(len, category_sets)], dtype=np.int64),
        np.frombuffer(bytearray().join(category_sets), np.uint8),
    )
