"""A fitted encoding: the fields, the ids of their features, and the target."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ffmcli.config.messages import escape_unprintable, format_setting
from ffmcli.config.table_options import TableOptions
from ffmcli.kernels.ragged import find_indices
from ffmcli.tables.encode.item_lists import expand_item_lists
from ffmcli.tables.encode.target import Target
from ffmcli.tables.fields.base import Field
from ffmcli.tables.fields.cross import Cross
from ffmcli.tables.fields.derived import DerivedField
from ffmcli.tables.fields.parsing import dates
from ffmcli.tables.fields.parsing.lists import ListFormat
from ffmcli.tables.fields.slots import MISSING_SLOT, OTHER_SLOT
from ffmcli.tables.fields.tree import Forest, TreeField, TreeInput
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.cells import Values, hash_keys, read_strings
from ffmcli.tables.read.sniffing import Dialect

LISTS_ADVICE = "declare them"  # in a remark; `format_summary` substitutes the frontend's option


@dataclass(eq=False)
class Schema:
    """A table's encoding. Field indices run over `fields` and then `derived_fields`."""

    options: TableOptions  # as passed to the fit, with column names written as in the table
    columns: list[str]  # every column of the fitted table
    row_count: int
    target: Target | None
    fields: list[Field]
    remarks: dict[str, str]  # by column
    derived_fields: list[DerivedField]  # in the order of DERIVED_FIELD_TYPES
    # Consecutive ids are assigned in ranges of (field index, count); dropped ids have field -1.
    # Extending a schema appends ranges, so no id ever changes.
    id_ranges: list[tuple[int, int]] = field(default_factory=list)
    decimal: str | None = None  # the decimal mark of the fitted table
    durations: str = ""  # "seconds" if the fitted table had durations; "ticks" in the oldest files
    leaking_columns: list[str] = field(default_factory=list)  # the columns that leak the label
    time: dates.TimeColumn | None = None
    dialect: Dialect | None = None  # of the fitted table, if it was delimited text
    optional_columns: list[str] = field(default_factory=list)  # a later table may lack these
    item_key_type: str = ""  # see `key_types.py`
    item_lists: ListFormat | None = None  # set if the item key's cells are lists
    # The sorted times of the fit's sample. They are not serialized.
    sampled_times: np.ndarray = field(default_factory=lambda: np.empty(0))

    def __post_init__(self) -> None:
        unassigned = np.array(self.slot_counts)
        for index, count in self.id_ranges:
            unassigned[index] -= count * (index >= 0)
        new_ranges = [(index, count) for index, count in enumerate(unassigned.tolist()) if count]
        self.id_ranges = self.id_ranges + new_ranges

    @property
    def label(self) -> str | None:
        return self.target.column if self.target else None

    @property
    def task(self) -> str | None:
        return self.target.task if self.target else None

    @cached_property
    def forest(self) -> Forest | None:
        trees = (derived for derived in self.derived_fields if isinstance(derived, TreeField))
        return next((tree.forest for tree in trees), None)

    @cached_property
    def crosses(self) -> list[Cross]:
        return [derived for derived in self.derived_fields if isinstance(derived, Cross)]

    def replace_crosses(self, crosses: Iterable[Cross], **changes: Any) -> "Schema":
        """Return a copy with `crosses` instead of the current ones, and with `changes`."""
        other_fields = self.derived_fields[: self.first_cross_index - len(self.fields)]
        return replace(self, derived_fields=[*other_fields, *crosses], **changes)

    @property
    def field_names(self) -> list[str]:
        derived_names = [derived.format_name(self.fields) for derived in self.derived_fields]
        return [field.name for field in self.fields] + derived_names

    @property
    def field_columns(self) -> list[str]:
        """The source column of each column field."""
        return [field.column_spec.column for field in self.fields]

    @property
    def input_columns(self) -> list[str]:
        """The distinct columns that the fields read."""
        return list(dict.fromkeys(self.field_columns))

    @property
    def item_fields(self) -> list[int]:
        """For implicit feedback, the fields of the item's columns and the crosses among them."""
        indices = [
            index for index, column in enumerate(self.field_columns) if column in self.options.item
        ]
        crosses = enumerate(self.crosses, self.first_cross_index)
        return indices + [
            index for index, cross in crosses if set(indices) >= set(cross.source_fields)
        ]

    @property
    def item_key_field(self) -> int:
        """The index of the field that identifies the item."""
        return self.field_columns.index(self.options.item[0])

    @property
    def user_key_field(self) -> int | None:
        """The index of the field that identifies the user."""
        columns = self.field_columns
        return columns.index(self.options.user) if self.options.user in columns else None

    def select_outcome_rows(self, block: Block) -> Block:
        """Return the rows of `block` that have an outcome: a label, or one positive item."""
        if self.options.item:
            return expand_item_lists(block, self.options.item[0], self.item_lists)
        return block.drop_empty_rows()

    @property
    def fallback_fields(self) -> list[int]:
        """The fields that learn a feature for unseen values: days, or an implicit log's context."""
        if not self.options.item:
            return self.day_fields
        fields = enumerate(self.fields)
        counted = {
            index for index, field in fields if field.is_counted and len(field.vocabulary) > 1
        }
        return sorted(
            {*counted, *range(self.first_cross_index, len(self.slot_counts))} - {*self.item_fields}
        )

    @property
    def tree_inputs(self) -> list[TreeInput]:
        return self.forest.inputs if self.forest else []

    @property
    def first_cross_index(self) -> int:
        return len(self.fields) + len(self.derived_fields) - len(self.crosses)

    def format_cross_name(self, source_fields: Sequence[int]) -> str:
        return Cross.from_source_fields(source_fields).format_name(self.fields)

    @property
    def slot_counts(self) -> list[int]:
        """The number of slots in each field."""
        return [field.size for field in self.fields] + [field.size for field in self.derived_fields]

    @cached_property
    def ids(self) -> list[np.ndarray]:
        """For each field, the id of each slot."""
        if self.options.hash_bits:
            slots = (np.arange(size, dtype=np.int64) for size in self.slot_counts)
            return [self._compute_hashed_ids(index, keys) for index, keys in enumerate(slots)]
        ranges_by_field: list[list[np.ndarray]] = [[] for _ in self.slot_counts]
        start = 0
        for index, count in self.id_ranges:
            if index >= 0:
                ranges_by_field[index].append(np.arange(start, start + count, dtype=np.uint64))
            start += count
        return list(map(np.concatenate, ranges_by_field))

    @cached_property
    def reserved_ids(self) -> np.ndarray:
        """Each field's ids for unseen values and for missing cells, or 2**64 - 1 if it has none."""
        reserved = np.full((len(self.slot_counts), 2), 2**64 - 1, np.uint64)
        for index in range(len(self.fields)):
            reserved[index] = self.ids[index][[OTHER_SLOT, MISSING_SLOT]]
        reserved[self.first_cross_index :, 0] = [
            ids[OTHER_SLOT] for ids in self.ids[self.first_cross_index :]
        ]
        return reserved

    def _append_dependent_crosses(self, indices: list[int]) -> list[int]:
        """Return `indices` followed by the crosses that include any of those fields."""
        crosses = enumerate(self.crosses, self.first_cross_index)
        return indices + [
            index for index, cross in crosses if set(indices) & set(cross.source_fields)
        ]

    @property
    def transient_fields(self) -> list[int]:
        """The fields whose values expire, so that later rows are expected to have unseen ones."""
        fields = enumerate(self.fields)
        return self._append_dependent_crosses(
            [
                index
                for index, field in fields
                if field.column_spec.date_component or field.is_transient
            ]
        )

    @property
    def day_field(self) -> int | None:
        """The index of the field that has one feature for each day of the time column."""
        day_spec = self.time and (self.time.column, "day")
        for index, source in enumerate(self.fields):
            spec = source.column_spec
            if source.is_categorical and (spec.column, spec.date_component) == day_spec:
                return index
        return None

    @property
    def day_fields(self) -> list[int]:
        """`day_field` and the crosses that include it."""
        return [] if (index := self.day_field) is None else self._append_dependent_crosses([index])

    def _compute_ids(self, field_index: int, values: Values) -> np.ndarray:
        if not self.fields[field_index].is_hashed:
            return self.ids[field_index][self.fields[field_index].find_slots(values)]
        ids = self._compute_hashed_ids(field_index, values.keys)
        ids[values.is_missing] = self.ids[field_index][MISSING_SLOT]
        return ids

    def compute_row_ids(self, field_index: int, block: Block) -> np.ndarray:
        """Return the id of each row's cell in a column field, or of each item of its lists."""
        codes, values = self.fields[field_index].column_spec.get_cells(block)[0]
        return self._compute_ids(field_index, values).take(codes)

    def compute_day_ids(self, field_index: int, days: np.ndarray) -> np.ndarray:
        codes, values = read_strings(list(map(dates.format_day, days)), np.arange(len(days)))
        return self._compute_ids(field_index, values)[codes]

    def _compute_hashed_ids(self, field_index: int, keys: np.ndarray) -> np.ndarray:
        return hash_keys(keys, int(self.salts[field_index]), self.options.hash_bits or 0)

    @cached_property
    def salts(self) -> np.ndarray:
        names = [f"field {name.casefold()}" for name in self.field_names]
        codes, values = read_strings(names, np.arange(len(names)))
        return values.keys[codes]

    def drop_ids(self, expired_ids: np.ndarray) -> "Schema":
        """Return a schema without the values that have `expired_ids`.

        A hashed schema is returned unchanged, because there an id depends on its slot.
        """
        if self.options.hash_bits:
            return self
        fields, crosses, ids = [], [], list(self.ids)
        for index, source in enumerate(self.fields):
            is_retained = ~np.isin(ids[index], expired_ids)
            is_retained[: source.first_value_slot] = True
            vocabulary = source.vocabulary.filter_values(is_retained[source.first_value_slot :])
            fields.append(source.replace_vocabulary(vocabulary, source.spellings))
            ids[index] = ids[index][is_retained]
        for index, cross in enumerate(self.crosses, self.first_cross_index):
            is_retained = ~np.isin(ids[index], expired_ids) | (np.arange(cross.size) == OTHER_SLOT)
            crosses.append(replace(cross, values=cross.values[:, is_retained[1:]]))
            ids[index] = ids[index][is_retained]
        return self.replace_crosses(crosses, fields=fields, id_ranges=_compute_id_ranges(ids))

    def describe_ids(self, ids: Any) -> list[str]:
        """Return a name such as `carrier=UA` for each id, or `#123` if it has no known value."""
        ids = np.asarray(ids, np.uint64)
        positions = find_indices(np.concatenate(self.ids), ids)
        offsets = np.cumsum([0, *self.slot_counts])
        indices = np.searchsorted(offsets, positions, "right") - 1
        names = self.field_names
        slot_names = {
            index: self._list_slot_names(index) for index in set(indices[positions >= 0].tolist())
        }
        slots = np.where(positions >= 0, positions - offsets[indices], -1)
        features = zip(ids.tolist(), indices.tolist(), slots.tolist(), strict=True)
        return [
            f"{names[index]}={slot_names[index][slot]}" if slot >= 0 else f"#{feature_id}"
            for feature_id, index, slot in features
        ]

    def _list_slot_names(self, index: int) -> list[str]:
        if index < len(self.fields):
            return self.fields[index].list_slot_names()
        return self.derived_fields[index - len(self.fields)].list_slot_names(self.fields, self.ids)

    def format_summary(self) -> list[str]:
        """Return one line for each column, which says how it is used, and for derived fields."""
        options, uses = self.options, {column: list[str]() for column in self.columns}
        for source in self.fields:
            component, summary = source.column_spec.date_component, source.format_summary()
            uses[source.column_spec.column].append(
                f"{component}: {summary}" if component else summary
            )
        if self.target:
            uses[self.target.column].append(self.target.format_summary())
        for column in filter(uses.get, options.item):
            uses[column].append("the item" if column == options.item[0] else "of the item")
        roles = {
            "the user": options.item and self.user_key_field is not None and options.user,
            "row weight": options.weight,
            "impressions": options.impressions,
            "the row's time": self.time and self.time.column,
        }
        for role in filter(roles.get, roles):
            uses[str(roles[role])].append(role)
        width = min(max(map(len, self.columns)), 30)
        lines = []
        for column, use in uses.items():
            remark = f" ({self.remarks[column]})" if column in self.remarks else ""
            lines.append(f"{column:<{width}}  {'; '.join(use) or 'left out'}{remark}")
        lines += (derived.format_summary(self.fields, width) for derived in self.derived_fields)
        return [
            escape_unprintable(line).replace(LISTS_ADVICE, f"give {format_setting('multi')}")
            for line in filter(None, lines)
        ]


def _compute_id_ranges(ids: list[np.ndarray]) -> list[tuple[int, int]]:
    """Return the `Schema.id_ranges` that assign `ids` to the fields."""
    all_ids = np.concatenate(ids).astype(np.int64)
    fields = np.repeat(np.arange(len(ids)), list(map(len, ids)))[np.argsort(all_ids)]
    gaps = np.diff(np.sort(all_ids), prepend=-1) - 1
    starts = np.flatnonzero((gaps > 0) | (np.diff(fields, prepend=-1) != 0))
    counts = np.diff(starts, append=len(all_ids))
    ranges = np.column_stack([np.full(len(starts), -1), gaps[starts], fields[starts], counts])
    return [(index, count) for index, count in ranges.reshape(-1, 2).tolist() if count]
