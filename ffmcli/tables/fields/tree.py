"""The field type for a boosted tree: a row's feature is the leaf that it reaches."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from ffmcli.config.messages import format_setting, quote_text
from ffmcli.kernels.jit import inline, kernel, method
from ffmcli.kernels.ragged import find_indices, find_sorted_index
from ffmcli.tables.fields.base import BlockEntries, Field, RowItems
from ffmcli.tables.fields.derived import DerivedField, DerivedRules, GraphFields
from ffmcli.tables.fields.onnx.graph import Tensor, concatenate, make_unsupported_error, where
from ffmcli.tables.fields.onnx.text import GraphCells
from ffmcli.tables.fields.validation import check_valid
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.cells import DIGEST_MASK, compute_digests

# A `TreeInput` in compiled code. `field` indexes the fields that the row encoder reads.
ROW_INPUT_DTYPE = np.dtype(
    [("field", np.int64), ("column", np.int64), ("has_keys", bool), ("is_list", bool)], align=True
)


class TreeInput(NamedTuple):
    """The columns that one field contributes to the trees' input matrix.

    If `keys` is None, the column holds the cell's number. Otherwise it holds the index of the
    cell's digest in the sorted `keys`. A list has one column per key, which holds 1 if the row has
    that item; in a vector it holds the item's amount.
    """

    field: int
    keys: list[int] | None

    def count_columns(self, fields: Sequence[Field]) -> int:
        return len(self.keys or ()) if fields[self.field].is_list else 1

    def compute_onnx_columns(self, field: Field, cells: GraphCells) -> Tensor:
        if self.keys is None:
            return cells.numbers
        indices = field.find_onnx_digests(cells, self.keys)
        if not field.is_list:
            return where(indices < 0, np.nan, indices.astype(np.float64))
        is_key = indices.expand_dims().equals(np.arange(len(self.keys))).astype(np.float64)
        sums = (is_key * cells.amounts.expand_dims()).sum(1)
        return sums if field.has_amounts else np.minimum(sums, 1)


class TreeNodes(NamedTuple):
    """The splits of all trees. A child is the index of a later node, or ~leaf."""

    roots: np.ndarray  # int64 [trees]
    columns: np.ndarray  # int64 [nodes]
    thresholds: np.ndarray  # float64 [nodes]: a number up to the threshold goes left
    children: np.ndarray  # int64 [nodes, 3]: left, right, and the child for NaN
    bitset_starts: np.ndarray  # int64 [nodes + 1]: only a categorical split has a bitset
    bitsets: np.ndarray  # uint8: one bit per category, which is set if the category goes left

    @method
    def find_tree_leaf(self, tree: int, inputs: np.ndarray) -> int:
        node = self.roots[tree]
        while node >= 0:
            number = inputs[self.columns[node]]
            start, end = self.bitset_starts[node], self.bitset_starts[node + 1]
            if number != number:
                branch = 2
            elif start == end:
                branch = int(number > self.thresholds[node])
            elif 0 <= number < 8 * (end - start):
                branch = 1 - (self.bitsets[start + (int(number) >> 3)] >> (int(number) & 7) & 1)
            else:
                branch = 1
            node = self.children[node, branch]
        return ~node


_EMPTY = np.empty(0, np.int64)
NO_NODES = TreeNodes(
    _EMPTY, _EMPTY, np.empty(0), _EMPTY.reshape(0, 3), _EMPTY, np.empty(0, np.uint8)
)


@dataclass(eq=False)
class Forest:
    """The trees and their inputs. All trees are evaluated together."""

    inputs: list[TreeInput]
    nodes: TreeNodes

    @cached_property
    def leaf_counts(self) -> list[int]:
        return (np.diff(self.nodes.roots, append=len(self.nodes.columns)) + 1).tolist()

    @property
    def trees(self) -> list["TreeField"]:
        return [TreeField(self, index) for index in range(len(self.nodes.roots))]

    def find_leaves(self, fields: Sequence[Field], block: Block) -> np.ndarray:
        """Return the leaf of each row in each tree, with shape [trees, rows]."""
        leaves = np.empty((len(self.nodes.roots), len(block)), np.int64)
        _fill_leaves(self.nodes, build_input_matrix(self.inputs, fields, block), leaves)
        return leaves

    def count_splits_by_field(self, fields: Sequence[Field]) -> list[np.ndarray]:
        """Return, for each tree, the number of splits on each field on the path to each leaf."""
        nodes, widths = self.nodes, np.diff(compute_column_offsets(self.inputs, fields))
        split_fields = np.repeat([source.field for source in self.inputs], widths)[nodes.columns]
        trees = [np.zeros((leaf_count, len(fields))) for leaf_count in self.leaf_counts]
        path_counts = np.zeros((len(split_fields), len(fields)))
        for root, leaves in zip(nodes.roots.tolist(), trees, strict=True):
            for node in range(root, root + len(leaves) - 1):
                path_counts[node, split_fields[node]] += 1
                for child in nodes.children[node, :2].tolist():
                    (path_counts if child >= 0 else leaves)[max(child, ~child)] = path_counts[node]
        return trees

    def check_onnx_support(self, fields: Sequence[Field]) -> None:
        for index, keys in self.inputs:
            if (
                keys
                and not np.isin(keys, compute_digests(fields[index].list_onnx_values()[0])).all()
            ):
                raise make_unsupported_error(
                    f"pass values of {quote_text(fields[index].name)} without a feature to the "
                    "trees",
                    f"Train from scratch with a lower {format_setting('min_count')}",
                )

    def compute_onnx_leaves(self, fields: Sequence[Field], cells: Sequence[GraphCells]) -> Tensor:
        """Return the leaves, [rows, trees]. Trees descend in lockstep; a leaf is a self-loop."""
        matrix = concatenate(
            [
                source.compute_onnx_columns(fields[source.field], cells[source.field])
                for source in self.inputs
                if source.count_columns(fields)
            ]
        )
        nodes, add_constant = self.nodes, matrix.graph.add_constant
        split_count, leaf_count = len(nodes.columns), max(self.leaf_counts)
        successors = np.where(nodes.children < 0, split_count + ~nodes.children, nodes.children)
        self_loops = np.repeat(split_count + np.arange(leaf_count), 3)
        children = add_constant(np.append(successors, self_loops))
        goes_right = add_constant(
            np.append(np.unpackbits(nodes.bitsets, bitorder="little") == 0, True)
        )
        bit_ranges = 8 * nodes.bitset_starts[:-1], 8.0 * np.diff(nodes.bitset_starts)
        tables = [
            add_constant(np.pad(array, (0, leaf_count)))
            for array in (nodes.columns, nodes.thresholds, *bit_ranges)
        ]
        node = add_constant(nodes.roots[None]).broadcast_like(cells[0].codes.sum(1, keepdims=True))
        depth = max(tree.sum(axis=1).max() for tree in self.count_splits_by_field(fields))
        for _ in range(int(depth)):
            column, threshold, start, size = (table.apply("Gather", node) for table in tables)
            number = matrix.apply("GatherElements", column, axis=1)
            is_in_range = (number >= 0) & (number < size)
            bit = where(is_in_range, start + where(is_in_range, number, 0).astype(np.int64), -1)
            is_right = goes_right.apply("Gather", bit) & ((size > 0) | (number > threshold))
            branch = where(np.isnan(number), 2, is_right.astype(np.int64))
            node = children.apply("Gather", 3 * node + branch)
        return node - split_count

    def to_dict(self) -> dict[str, Any]:
        """Return the arrays under their file keys, which must never change."""
        return {
            "roots": self.nodes.roots.tolist(),
            "columns": self.nodes.columns.tolist(),
            "thresholds": self.nodes.thresholds.tolist(),
            "children": self.nodes.children.ravel().tolist(),
            "set_starts": self.nodes.bitset_starts.tolist(),
            "sets": self.nodes.bitsets.tobytes().hex(),
            "inputs": list(map(list, self.inputs)),
        }

    @classmethod
    def from_dict(cls, content: dict[str, Any], fields: Sequence[Field]) -> Self:
        """Deserialize a forest, and validate every index that the kernels use unchecked."""
        inputs = [TreeInput(*source) for source in content["inputs"]]
        roots, columns, children, starts = (
            np.array(content[key], np.int64).ravel()
            for key in ("roots", "columns", "children", "set_starts")
        )
        node_count = len(columns)
        children = np.reshape(children, [node_count, 3])
        thresholds = np.array(content["thresholds"], np.float64).reshape(node_count)
        bitsets = np.frombuffer(bytearray.fromhex(content["sets"]), np.uint8)
        splits = np.diff(roots, append=node_count)
        check_valid(roots[0] == 0 and splits.min() >= 1, "roots")
        ends, leaf_counts = np.repeat([roots + splits, splits + 1], splits, axis=1)[..., None]
        is_later_node = (children > np.arange(node_count)[:, None]) & (children < ends)
        check_valid(
            all(type(index) is int and 0 <= index < len(fields) for index, _ in inputs)
            and all(keys is not None for index, keys in inputs if fields[index].is_list)
            and all(
                type(key) is int and 0 <= key <= DIGEST_MASK
                for _, keys in inputs
                for key in keys or ()
            )
            and np.where(children < 0, ~children < leaf_counts, is_later_node).all()
            and 0 <= columns.min() <= columns.max() < compute_column_offsets(inputs, fields)[-1]
            and len(starts) == node_count + 1
            and 0 <= starts.min() <= starts.max() <= len(bitsets),
            "forest",
        )
        return cls(inputs, TreeNodes(roots, columns, thresholds, children, starts, bitsets))


@dataclass
class TreeField(DerivedField):
    """One tree of a forest, with one slot per leaf."""

    forest: Forest
    index: int

    @property
    def size(self) -> int:
        return self.forest.leaf_counts[self.index]

    def format_name(self, fields: Sequence[Field]) -> str:
        return f"tree {self.index + 1}"

    def format_summary(self, fields: Sequence[Field], name_width: int) -> str:
        """Return one line for the whole forest, if this is its first tree."""
        counts = self.forest.leaf_counts
        summary = f"{len(counts)} trees with {sum(counts):,} leaves, a field for each tree"
        return summary if self.index == 0 else ""

    def list_slot_names(self, fields: Sequence[Field], ids: Sequence[np.ndarray]) -> list[str]:
        return [f"leaf {leaf}" for leaf in range(self.size)]

    def compute_block_slots(
        self, fields: Sequence[Field], entries: Sequence[BlockEntries], block: Block
    ) -> np.ndarray:
        if self.forest not in block.memo:
            block.memo[self.forest] = self.forest.find_leaves(fields, block)
        return block.memo[self.forest][self.index]

    @staticmethod
    @inline
    def find_row_slot(
        rules: DerivedRules, index: int, field_ids: np.ndarray, tree_inputs: np.ndarray
    ) -> int:
        return rules.nodes.find_tree_leaf(index, tree_inputs)

    def compute_onnx_slots(self, sources: GraphFields) -> Tensor:
        if self.forest not in sources.memo:
            leaves = self.forest.compute_onnx_leaves(sources.fields, sources.cells)
            sources.memo[self.forest] = leaves
        return sources.memo[self.forest].take_column(self.index).expand_dims()

    @classmethod
    def serialize_fields(cls, derived_fields: Sequence[Self]) -> dict[str, Any]:
        return {"forest": derived_fields[0].forest.to_dict() if derived_fields else None}

    @classmethod
    def deserialize_fields(cls, content: dict[str, Any], fields: Sequence[Field]) -> list[Any]:
        return Forest.from_dict(content["forest"], fields).trees if content["forest"] else []


def compute_column_offsets(inputs: Sequence[TreeInput], fields: Sequence[Field]) -> list[int]:
    """Return the first matrix column of each of `inputs`, followed by the column count."""
    return np.cumsum([0, *(source.count_columns(fields) for source in inputs)]).tolist()


def build_input_matrix(
    inputs: Sequence[TreeInput],
    fields: Sequence[Field],
    block: Block,
    field_indices: Container[int] | None = None,
) -> np.ndarray:
    """Return the trees' input matrix, [rows, columns], with NaN for missing and rare values.

    If `field_indices` is given, the columns of all other fields are 0.
    """
    offsets = compute_column_offsets(inputs, fields)
    matrix = np.zeros((len(block), offsets[-1]))
    for (index, keys), column in zip(inputs, offsets, strict=False):
        if field_indices is not None and index not in field_indices:
            continue
        spec = fields[index].column_spec
        (codes, values), lengths = spec.get_cells(block)
        numbers = values.numbers
        if keys is not None:
            key_indices = find_indices(np.array([*keys, -1]), compute_digests(values.keys))
            numbers = np.where(key_indices < 0, np.nan, key_indices)
        if lengths is None:
            matrix[:, column] = numbers[codes]
        else:
            rows, key_indices = np.repeat(np.arange(len(block)), lengths), numbers[codes]
            is_known, amounts = ~np.isnan(key_indices), spec.get_items(block).amounts
            matrix[rows[is_known], column + key_indices[is_known].astype(np.int64)] = (
                1 if amounts is None else amounts[is_known]
            )
    return matrix


@inline
def fill_row_input(
    source: Any,
    keys: np.ndarray,
    items: RowItems,
    item_range: tuple[int, int],
    missing_key: int,
    inputs: np.ndarray,
) -> None:
    """Write a single row's columns of the input matrix for `source`, a `ROW_INPUT_DTYPE` record."""
    (start, end), columns = item_range, inputs[source["column"] :]
    if not source["is_list"]:
        match = find_sorted_index(keys, items.keys[start] & DIGEST_MASK)
        category = np.nan if match < 0 else match
        columns[0] = category if source["has_keys"] else items.numbers[start]
        return
    columns[: len(keys)] = 0
    for index in range(start, end):
        key = missing_key if items.is_missing[index] else items.keys[index]
        match = find_sorted_index(keys, key & DIGEST_MASK)
        if match >= 0 and items.values[index] != 0:
            columns[match] = items.numbers[index]


@kernel
def _fill_leaves(nodes: TreeNodes, matrix: np.ndarray, leaves: np.ndarray) -> None:
    for tree in range(len(nodes.roots)):
        for row in range(len(matrix)):
            leaves[tree, row] = nodes.find_tree_leaf(tree, matrix[row])
