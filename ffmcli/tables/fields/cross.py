"""The field type whose value is the combination of the values of other fields.

FFM models pairs of fields. With a cross as one side of a pair, it models triples.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from ffmcli.data.rare_counts import RareCounts
from ffmcli.kernels.hash_table import KeyIndexer, wrap_key_table
from ffmcli.kernels.intrinsics import hash_splitmix64, to_int64
from ffmcli.kernels.jit import inline, kernel
from ffmcli.kernels.ragged import find_indices, get_subarray
from ffmcli.tables.fields.base import BlockEntries, Field
from ffmcli.tables.fields.derived import DerivedField, DerivedRules, GraphFields
from ffmcli.tables.fields.onnx.graph import Tensor, find_tuples
from ffmcli.tables.fields.slots import OTHER_NAME, OTHER_SLOT
from ffmcli.tables.fields.validation import check_type, check_valid
from ffmcli.tables.read.block import Block

NAME_SEPARATOR = "+"
_MIN_COUNT = 2


@dataclass(eq=False)
class Cross(DerivedField):
    """A cross. Slot 0 is for rare and unseen combinations, and the known ones follow."""

    source_fields: tuple[int, ...]  # the indices of the source fields
    values: np.ndarray  # uint64 [source fields, combinations]: the ids in each combination
    rare: RareCounts = field(default_factory=RareCounts)

    @classmethod
    def from_source_fields(cls, source_fields: Sequence[int]) -> "Cross":
        return cls(tuple(source_fields), np.empty((len(source_fields), 0), np.uint64))

    @property
    def size(self) -> int:
        return 1 + self.values.shape[1]

    @cached_property
    def indexer(self) -> KeyIndexer:
        indexer = KeyIndexer()
        indexer.assign_indices(_hash_combinations(self.values))
        return indexer

    def find_slots(self, ids: np.ndarray) -> np.ndarray:
        """Return the slot of each row, given its `ids` with shape [source fields, rows]."""
        return self.indexer.find_indices(_hash_combinations(ids)) + 1

    def format_name(self, fields: Sequence[Field]) -> str:
        return NAME_SEPARATOR.join(fields[index].name for index in self.source_fields)

    def format_summary(self, fields: Sequence[Field], name_width: int) -> str:
        return f"{self.format_name(fields):<{name_width}}  a cross, {self.size - 1:,} values"

    def list_slot_names(self, fields: Sequence[Field], ids: Sequence[np.ndarray]) -> list[str]:
        columns = []
        for index, value_ids in zip(self.source_fields, self.values.tolist(), strict=True):
            names = dict(zip(ids[index].tolist(), fields[index].list_slot_names(), strict=True))
            columns.append([names.get(value_id, f"#{value_id}") for value_id in value_ids])
        return [OTHER_NAME, *map(NAME_SEPARATOR.join, zip(*columns, strict=True))]

    def compute_block_slots(
        self, fields: Sequence[Field], entries: Sequence[BlockEntries], block: Block
    ) -> np.ndarray:
        return self.find_slots(np.stack([entries[index].ids for index in self.source_fields]))

    @property
    def row_parameters(self) -> tuple[Any, Any]:
        return self.source_fields, self.indexer.table.slots

    @staticmethod
    @inline
    def find_row_slot(
        rules: DerivedRules, index: int, field_ids: np.ndarray, tree_inputs: np.ndarray
    ) -> int:
        return find_combination_slot(rules, index, field_ids)

    def compute_onnx_slots(self, sources: GraphFields) -> Tensor:
        source_ids = (sources.ids[index] for index in self.source_fields)
        known = np.stack([*map(find_indices, source_ids, self.values)])
        retained = np.flatnonzero((known >= 0).all(axis=0))  # an update may have dropped an id
        indices = find_tuples(
            [sources.slots[index] for index in self.source_fields], known[:, retained]
        )
        return indices.index_into(np.append(retained + 1, OTHER_SLOT))

    @classmethod
    def serialize_fields(cls, derived_fields: Sequence[Self]) -> dict[str, Any]:
        crosses = [
            {
                "parts": list(cross.source_fields),
                "values": [" ".join(map(str, ids)) for ids in cross.values.tolist()],
                "rare": cross.rare.to_text(),
            }
            for cross in derived_fields
        ]
        return {"crosses": crosses}

    @classmethod
    def deserialize_fields(cls, content: dict[str, Any], fields: Sequence[Field]) -> list[Self]:
        return [cls._from_dict(cross, fields) for cross in content.get("crosses", [])]

    @classmethod
    def _from_dict(cls, content: dict[str, Any], fields: Sequence[Field]) -> Self:
        indices = tuple(check_type(index, int) for index in content["parts"])
        values = np.array([ids.split() for ids in content["values"]], np.uint64)
        check_valid(len(values) == len(indices) > 1, "crosses")
        check_valid(all(index >= 0 and fields[index].can_be_crossed for index in indices), "parts")
        return cls(indices, values, RareCounts.from_text(content["rare"]))


class CrossCounter:
    """A counter of the combinations that occur in a cross, block by block."""

    def __init__(self, cross: Cross) -> None:
        self._cross, self._indexer = cross, KeyIndexer()
        self._values, self._counts = [cross.values[:, :0]], np.zeros(0, np.int64)

    def add_ids(self, ids: np.ndarray) -> None:
        known_count = len(self._indexer)
        indices = self._indexer.assign_indices(_hash_combinations(ids))
        if len(self._indexer) > len(self._counts):
            self._counts = np.pad(self._counts, (0, len(self._indexer)))
        np.add.at(self._counts, indices, 1)
        example_rows = np.empty(len(self._indexer) - known_count, np.intp)
        new_rows = np.flatnonzero(indices >= known_count)
        example_rows[indices[new_rows] - known_count] = new_rows
        self._values.append(ids[:, example_rows])

    def build_extended_cross(self, min_count: int | None) -> Cross:
        """Return the cross with the new combinations that occur `min_count` times, or twice."""
        cross, values = self._cross, np.concatenate(self._values, axis=1)
        unseen = np.flatnonzero(cross.find_slots(values) == OTHER_SLOT)
        threshold = max(min_count or 0, _MIN_COUNT)
        keys = self._indexer.keys[unseen]
        totals, rare_counts = cross.rare.accumulate_counts(
            keys, self._counts[unseen], threshold, cross.size
        )
        values = np.hstack([cross.values, values[:, unseen[totals >= threshold]]])
        return Cross(cross.source_fields, values, rare_counts)


@inline
def find_combination_slot(rules: DerivedRules, index: int, field_ids: np.ndarray) -> int:
    """Return a single row's slot in cross `index` of `rules`, given its id in each field."""
    key = 0
    for field_index in get_subarray(rules.source_fields, index):
        key = _combine_key(key, field_ids[field_index])
    return wrap_key_table(get_subarray(rules.tables, index)).find_key_index(np.uint64(key), 0) + 1


def _hash_combinations(ids: np.ndarray) -> np.ndarray:
    keys = np.empty(ids.shape[1], np.uint64)
    _fill_keys(np.ascontiguousarray(ids), keys)
    return keys


@inline
def _combine_key(key: int, feature_id: np.uint64) -> int:
    return hash_splitmix64(key + to_int64(feature_id) + 1)


@kernel
def _fill_keys(ids: np.ndarray, keys: np.ndarray) -> None:
    for row in range(len(keys)):
        key = 0
        for source_index in range(len(ids)):
            key = _combine_key(key, ids[source_index, row])
        keys[row] = key
