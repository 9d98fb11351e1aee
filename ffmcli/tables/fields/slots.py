"""The rules that give a value its slot in a field, and its entry a numeric value.

A slot is a feature's index within its field. In order, the slots are: unseen values, the missing
cell, the bins or the one scaled number, and the vocabulary. The schema maps slots to ids.

The Arrow and single-row encoders share these rules. The purely arithmetic ones also accept NumPy
arrays and ONNX tensors.
"""

from typing import Any, NamedTuple

import numpy as np

from ffmcli.kernels.hash_table import KeyTable
from ffmcli.kernels.intrinsics import prefetch
from ffmcli.kernels.jit import inline, kernel, method
from ffmcli.kernels.ragged import count_at_most, find_sorted_index
from ffmcli.tables.read.cells import Values

OTHER_SLOT, MISSING_SLOT, FIRST_NUMERIC_SLOT = 0, 1, 2
OTHER_NAME = "(other)"
_PREFETCH_DISTANCE = 24  # in values


class SlotRule(NamedTuple):
    """The bins and the vocabulary of one field, for compiled code."""

    table: KeyTable  # the vocabulary's hash table
    key_mask: int  # the bits of a key that the table compares
    first_value_slot: int
    edges: np.ndarray  # the lower bound of each bin after the first

    @method
    def find_value_slot(self, key: int, number: float, is_missing: bool) -> int:
        if self.first_value_slot > FIRST_NUMERIC_SLOT and number == number:
            return FIRST_NUMERIC_SLOT + count_at_most(self.edges, number)
        if is_missing:
            return MISSING_SLOT
        index = self.table.find_key_index(np.uint64(key & self.key_mask), 0)
        return OTHER_SLOT if index < 0 else self.first_value_slot + index


class FallbackRule(NamedTuple):
    """The known values that replace unseen ones. Every array may be empty."""

    lowercase_keys: np.ndarray  # int64, sorted
    lowercase_slots: np.ndarray  # the slot for each of `lowercase_keys`
    midpoints: np.ndarray  # float64: between consecutive known numbers
    number_slots: np.ndarray  # the slot of each known number, in ascending order

    @method
    def find_fallback_slot(self, lowercase_key: int, number: float) -> int:
        index = find_sorted_index(self.lowercase_keys, lowercase_key)
        if index >= 0:
            return self.lowercase_slots[index]
        if len(self.number_slots) and number == number:
            return self.number_slots[count_at_most(self.midpoints, number)]
        return OTHER_SLOT


@kernel
def fill_slots(rule: SlotRule, values: Values, slots: np.ndarray) -> None:
    for index in range(len(slots)):
        prefetch_key = values.keys[min(index + _PREFETCH_DISTANCE, len(slots) - 1)] & rule.key_mask
        prefetch(rule.table.slots, rule.table.get_home_slot(np.uint64(prefetch_key), 0))
        is_missing = values.starts[index + 1] == values.starts[index] + 1
        slots[index] = rule.find_value_slot(values.keys[index], values.numbers[index], is_missing)


@kernel
def fill_fallback_slots(
    rule: FallbackRule, lowercase_keys: np.ndarray, numbers: np.ndarray, slots: np.ndarray
) -> None:
    for index in range(len(slots)):
        if slots[index] == OTHER_SLOT:
            slots[index] = rule.find_fallback_slot(lowercase_keys[index], numbers[index])


@inline
def compute_signed_log(number: Any, center: Any, unit: Any) -> Any:
    """Return sign(z) ln(1 + |z|), where z = (number - center) / unit."""
    return np.sign(number - center) * np.log1p(np.abs(number - center) / unit)


@inline
def scale_number(number: Any, center: Any, unit: Any, limit: Any) -> Any:
    """Return the signed logarithm of `number` divided by `limit`, clipped to [-1, 1]."""
    return np.minimum(np.maximum(compute_signed_log(number, center, unit) / limit, -1.0), 1.0)
