"""A model's features: the ids and fields that it knows, and the scaling of their values."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from ffmcli.config import limits
from ffmcli.data.id_counts import IdCounts, sum_by_group
from ffmcli.data.value_rules import Constants, ValueRules
from ffmcli.errors import DataError
from ffmcli.kernels.hash_table import KeyIndexer, KeyTable
from ffmcli.kernels.intrinsics import get_element, prefetch, to_int64
from ffmcli.kernels.jit import kernel, method
from ffmcli.system.threads import map_blocks

KNOWN, UNSEEN, MISPLACED = 0, 1, 2  # the result of looking up an entry in a model

LOOKAHEAD = 24  # entries
_MAX_IDLE_DAYS = 1e7
_NO_SCALE = np.float32(0)
_MIN_SHARED_FRACTION = 0.005  # of a field's features; more shared ids than this suggest hashing
_FIRST_FIELD_TAG = limits.MAX_FIELDS + 2  # lower tags are reserved for fallback features
_NO_INTEGERS, _NO_FLOATS = np.empty(0, np.int64), np.empty(0, np.float32)


@dataclass(frozen=True)
class Features:
    """The feature table. Feature j is row j of the weights, and field f is `fields[f]`.

    The attribute names determine keys in model files and pickles.
    """

    ids: np.ndarray  # uint64 [features]
    field_of: np.ndarray  # int16 [features]: its field f, or ~f if it also occurred in others
    counts: np.ndarray  # int64 [features]: training entries
    fields: np.ndarray  # uint64 [fields]
    fallbacks: np.ndarray  # int32 [fields]: the feature for the field's rare ids, or -1
    scales: np.ndarray  # float32 [fields], or [features] without fields; 0 disables scaling
    has_fields: bool
    ids_by_field: bool = False  # whether one id in two fields is two features
    field_counts: np.ndarray = field(default_factory=_NO_INTEGERS.copy)  # entries by field
    # The numeric features that are scaled individually; see `ValueRules`.
    numbers: np.ndarray = field(default_factory=_NO_INTEGERS.copy)
    number_rules: np.ndarray = field(default_factory=_NO_FLOATS.reshape(0, 4).copy)
    constants: np.ndarray = field(default_factory=_NO_INTEGERS.copy)  # see `Constants`
    constant_values: np.ndarray = field(default_factory=_NO_FLOATS.copy)
    # [features]: days of log time since the last occurrence; empty before the first update
    idle_days: np.ndarray = field(default_factory=_NO_FLOATS.copy)
    # See `RareCounts`.
    rare_keys: np.ndarray = field(default_factory=_NO_INTEGERS.view(np.uint64).copy)
    rare_counts: np.ndarray = field(default_factory=_NO_INTEGERS.copy)
    rows: int = 0  # the number of training rows, or 0 if it is unknown

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Supply `idle_days`, which pickles of 0.2.0 lack."""
        vars(self).update({"idle_days": np.empty(0, np.float32)} | state)

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def create_dense(cls, id_count: int, fields: int | None) -> Self:
        """Create ids 0, 1, 2... that may occur in any field 0, 1, 2..., as in libffm and xLearn."""
        field_count = 1 if fields is None else fields
        return cls(
            ids=np.arange(id_count, dtype=np.uint64),
            field_of=np.full(id_count, 0 if fields is None else ~0, np.int16),
            counts=np.zeros(id_count, np.int64),
            fields=np.arange(field_count, dtype=np.uint64),
            fallbacks=np.full(field_count, -1, np.int32),
            scales=np.zeros(id_count if fields is None else fields, np.float32),
            has_fields=fields is not None,
        )

    def validate(self) -> None:
        """Validate arrays from a file, because kernels index with them without bounds checks."""
        feature_count, field_count = len(self), len(self.fields)
        fallback_features = self.fallbacks[self.fallbacks >= 0]
        if not (
            0 < field_count <= (limits.MAX_FIELDS if self.has_fields else 1)
            and len(self.field_of) == len(self.counts) == feature_count <= limits.MAX_FEATURES
            and len(self.fallbacks) == len(set(self.fields.tolist())) == field_count
            and len(self.scales) == (field_count if self.has_fields else feature_count)
            and np.all(self.first_fields < field_count)
            and np.all((self.fallbacks >= -1) & (self.fallbacks < feature_count))
            and np.array_equal(
                self.field_of[fallback_features], np.flatnonzero(self.fallbacks >= 0)
            )
            and np.all((self.scales >= 0) & (self.scales < 2))
            and np.all(self.counts >= 0)
            and len(self.field_counts) in (0, field_count)
            and len(self.idle_days) in (0, feature_count)
            and np.all((self.idle_days >= 0) & (self.idle_days < _MAX_IDLE_DAYS))
            and len(self.rare_keys) == len(self.rare_counts)
            and self.number_rules.shape == (len(self.numbers), 4)
            and len(self.constant_values) == len(self.constants) <= limits.MAX_ROW_ENTRIES
            and all(
                np.all((indices >= 0) & (indices < feature_count))
                for indices in (self.numbers, self.constants)
            )
            and np.isfinite([*self.number_rules.ravel(), *self.constant_values]).all()
            and np.all(self.number_rules[:, 3] > 0)
            and len(self.id_indexer) == feature_count
        ):
            raise ValueError(
                f"its {feature_count:,} features and {field_count:,} fields are not consistent"
            )

    @property
    def first_fields(self) -> np.ndarray:
        """The field in which each feature first occurred."""
        return np.maximum(self.field_of, ~self.field_of)

    @cached_property
    def entries_per_row(self) -> np.ndarray:
        """Each field's mean entry count per training row, or 1 if it is unknown."""
        counts = self.field_counts
        if not len(counts):
            counts = sum_by_group(self.first_fields, self.counts, len(self.fields))
        return counts / self.rows if self.rows and counts.all() else np.ones(len(self.fields))

    @property
    def field_densities(self) -> np.ndarray:
        """The approximate fraction of rows that have each field."""
        return np.minimum(self.entries_per_row, 1)

    @property
    def is_scaled(self) -> bool:
        return bool(self.scales.any() or len(self.numbers))

    @property
    def constant_fields(self) -> np.ndarray:
        """The indices of the fields whose only feature is a constant."""
        fields = self.first_fields[self.constants]
        return fields[np.bincount(self.first_fields)[fields] == 1] if len(fields) else fields

    @property
    def is_fallback(self) -> np.ndarray:
        """A mask of the features that represent a field's rare ids and therefore have no id."""
        mask = np.zeros(len(self), bool)
        mask[self.fallbacks[self.fallbacks >= 0]] = True
        return mask

    @property
    def seeds(self) -> np.ndarray:
        """A seed for each feature, independent of its index: its id, or ~field for a fallback."""
        seeds, has_fallback = self.ids.copy(), self.fallbacks >= 0
        if self.ids_by_field:
            seeds ^= self.fields[self.first_fields] << 44
        seeds[self.fallbacks[has_fallback]] = ~self.fields[has_fallback]
        return seeds

    @cached_property
    def id_indexer(self) -> KeyIndexer:
        return self.build_id_indexer()

    def build_id_indexer(self) -> KeyIndexer:
        """Return a map from id to feature index. A tag hides each fallback's placeholder id."""
        ids, tags = KeyIndexer(len(self)), compute_id_tags(self.field_of, self.ids_by_field)
        fallback_fields = np.flatnonzero(self.fallbacks >= 0)
        tags[self.fallbacks[fallback_fields]] = fallback_fields + 1
        ids.assign_indices(self.ids, tags)
        return ids

    def take_features(self, indices: np.ndarray) -> Self:
        """Return the features at the increasing `indices`.

        They must include all fallback, numeric and constant features.
        """
        fallbacks = np.where(self.fallbacks < 0, -1, np.searchsorted(indices, self.fallbacks))
        return replace(
            self,
            ids=self.ids[indices],
            field_of=self.field_of[indices],
            counts=self.counts[indices],
            idle_days=self.idle_days[indices] if len(self.idle_days) else self.idle_days,
            fallbacks=fallbacks.astype(np.int32),
            numbers=np.searchsorted(indices, self.numbers),
            constants=np.searchsorted(indices, self.constants),
            scales=self.scales if self.has_fields else self.scales[indices],
        )

    def build_index(self, unknown_field: int = -1) -> "FeatureIndex":
        """Return the lookup tables for kernels.

        Entries of unknown fields are assigned to `unknown_field`, or dropped if it is -1.
        """
        fields = KeyIndexer()
        fields.assign_indices(self.fields)
        first_fields, field_count = self.first_fields, len(self.fields)
        feature_counts = sum_by_group(first_fields, None, field_count)
        shared_counts = sum_by_group(first_fields[self.field_of < 0], None, field_count)
        return FeatureIndex(
            ids=self.id_indexer.table,
            fields=fields.table,
            feature_fields=self.field_of,
            fallbacks=self.fallbacks,
            scales=self.scales,
            shares_ids=shared_counts > _MIN_SHARED_FRACTION * feature_counts,
            has_fields=self.has_fields,
            ids_by_field=self.ids_by_field,
            unknown_field=unknown_field,
            value_rules=ValueRules(self._invert_indices(self.numbers), self.number_rules),
            constants=self._build_constants(),
        )

    def _invert_indices(self, features: np.ndarray) -> np.ndarray:
        indices = np.full(len(self) if len(features) else 0, -1, np.int32)
        indices[features] = np.arange(len(features))
        return indices

    def _build_constants(self) -> Constants:
        features, fields = self.constants, self.first_fields[self.constants].astype(np.int64)
        field_to_constant = np.full(len(self.fields), -1, np.int32)
        is_only_feature = np.isin(fields, self.constant_fields)
        field_to_constant[fields[is_only_feature]] = np.flatnonzero(is_only_feature)
        scales = self.scales[fields if self.has_fields else features]
        return Constants(
            features,
            fields,
            self.constant_values,
            scales,
            field_to_constant,
            self._invert_indices(features),
        )


def compute_id_tags(fields: np.ndarray, ids_by_field: bool) -> np.ndarray:
    """Return the tags that distinguish equal ids in the hash table of features."""
    if ids_by_field:
        return (fields + _FIRST_FIELD_TAG).astype(np.uint32)
    return np.zeros(len(fields), np.uint32)


class FeatureIndex(NamedTuple):
    ids: KeyTable
    fields: KeyTable
    feature_fields: np.ndarray
    fallbacks: np.ndarray
    scales: np.ndarray
    shares_ids: np.ndarray  # bool [fields]: whether its ids occur in other fields, as after hashing
    has_fields: bool
    ids_by_field: bool
    unknown_field: int
    value_rules: ValueRules
    constants: Constants

    @method
    def prefetch_id(self, raw_id: np.uint64) -> None:
        """Prefetch the hash slot of `raw_id`, several entries before it is resolved."""
        prefetch(self.ids.slots, self.ids.get_home_slot(raw_id, 0))

    @method
    def resolve_entry(
        self, raw_field: np.uint64, raw_id: np.uint64, row_has_fields: bool
    ) -> tuple[int, int, np.float32, int]:
        """Return an entry's feature index and field index (-1 if none), scale and status."""
        field, uses_row_field = 0, self.has_fields and row_has_fields
        if uses_row_field:
            field = self.fields.find_key_index(raw_field, 0)
        feature = self.ids.find_key_index(
            raw_id, field + _FIRST_FIELD_TAG if self.ids_by_field else 0
        )
        training_field = to_int64(get_element(self.feature_fields, feature)) if feature >= 0 else -1
        if not uses_row_field:
            field = max(training_field, ~training_field)
        elif field < 0:
            return feature if self.unknown_field >= 0 else -1, self.unknown_field, _NO_SCALE, UNSEEN
        status = KNOWN
        if (
            training_field >= 0
            and training_field != field
            and not (self.shares_ids[training_field] or self.shares_ids[field])
        ):
            status = MISPLACED
        if feature < 0:
            feature, status = get_element(self.fallbacks, field), UNSEEN
        scale_index = field if self.has_fields else feature
        return (
            feature,
            field,
            get_element(self.scales, scale_index) if scale_index >= 0 else _NO_SCALE,
            status,
        )


class FeatureMapping(NamedTuple):
    """A model's feature, field, scale and status for each counted (field, id) pair."""

    features: np.ndarray  # int32 [pairs]
    fields: np.ndarray  # int16 [pairs]
    scales: np.ndarray  # float32 [pairs]
    status: np.ndarray  # uint8 [pairs]
    value_rules: ValueRules
    constants: Constants

    @classmethod
    def from_counts(cls, id_counts: IdCounts, index: FeatureIndex) -> Self:
        pair_count = len(id_counts.ids)
        arrays = (
            np.empty(pair_count, dtype) for dtype in (np.int32, np.int16, np.float32, np.uint8)
        )
        mapping = cls._make([*arrays, index.value_rules, index.constants])
        map_blocks(
            lambda block: _resolve_pairs(id_counts, index, mapping, block.start, block.stop),
            pair_count,
        )
        return mapping


@kernel
def _resolve_pairs(
    data: IdCounts, index: FeatureIndex, mapping: FeatureMapping, first: int, end: int
) -> None:
    for code in range(first, end):
        index.prefetch_id(data.ids[min(code + LOOKAHEAD, end - 1)])
        resolved = index.resolve_entry(data.fields[code], data.ids[code], data.has_fields)
        mapping.features[code], mapping.fields[code], mapping.scales[code], mapping.status[code] = (
            resolved
        )


def check_count_limits(field_count: int, feature_count: int) -> None:
    if field_count > limits.MAX_FIELDS:
        raise DataError(
            f"the data has more than {limits.MAX_FIELDS:,} fields. An entry is field:id:value, "
            "and a field is a column, not one of its values."
        )
    if feature_count > limits.MAX_FEATURES:
        raise DataError(f"the data has more than {limits.MAX_FEATURES:,} distinct ids. Hash them.")
