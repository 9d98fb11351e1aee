"""Appending derived fields to a single row, or to rows whose columns were encoded separately."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from ffmcli.data.chunk import Entries
from ffmcli.kernels.jit import inline, kernel, method
from ffmcli.kernels.ragged import Ragged, get_subarray
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.fields.cross import find_combination_slot
from ffmcli.tables.fields.derived import DerivedRules
from ffmcli.tables.fields.registry import DERIVED_FIELD_TYPES, dispatch_row_slot
from ffmcli.tables.fields.tree import NO_NODES, TreeNodes


class DerivedEncoder(NamedTuple):
    """Some derived fields of a schema, for compiled code. Most arrays are indexed by field."""

    field_indices: np.ndarray  # int64: the indices in the schema
    type_indices: np.ndarray  # int64: into DERIVED_FIELD_TYPES
    ids: Ragged  # the id of each slot
    source_fields: Ragged  # this and the next two are the attributes of `DerivedRules`
    tables: Ragged
    nodes: TreeNodes

    @classmethod
    def from_schema(cls, schema: Schema, crosses: Sequence[int] | None = None) -> Self:
        """Select the fields with the indices `crosses`, or by default all derived fields."""
        fields = dict(enumerate(schema.derived_fields, len(schema.fields)))
        fields = fields if crosses is None else {index: fields[index] for index in crosses}
        parameters = [field.row_parameters for field in fields.values()]
        return cls(
            np.array([*fields], np.int64),
            np.array(
                [DERIVED_FIELD_TYPES.index(type(field)) for field in fields.values()], np.int64
            ),
            Ragged.from_arrays((schema.ids[index] for index in fields), np.uint64),
            Ragged.from_arrays((source_fields for source_fields, _ in parameters), np.int64),
            Ragged.from_arrays((table for _, table in parameters), np.int64),
            schema.forest.nodes if schema.forest and crosses is None else NO_NODES,
        )

    @method
    def find_cross_slot(self, index: int, field_ids: np.ndarray) -> int:
        """Return the slot in cross `index` of the row that has `field_ids`."""
        rules = DerivedRules(self.source_fields, self.tables, self.nodes)
        return find_combination_slot(rules, index, field_ids)

    @method
    def write_derived_entries(
        self, out: Entries, cursor: int, field_ids: np.ndarray, tree_inputs: np.ndarray
    ) -> int:
        """Write one row's entries to `out`, starting at `cursor`. Return their end."""
        rules = DerivedRules(self.source_fields, self.tables, self.nodes)
        for index, field_index in enumerate(self.field_indices):
            arguments = rules, index, field_ids, tree_inputs
            slot = dispatch_row_slot(self.type_indices[index], arguments)
            out.fields[cursor + index], out.values[cursor + index] = field_index, 1
            out.ids[cursor + index] = get_subarray(self.ids, index)[slot]
        return cursor + len(self.field_indices)


class PartialRows(NamedTuple):
    """Encoded rows of a subset of a table's columns."""

    entries: Entries
    tree_inputs: np.ndarray  # float64 [rows, columns]: the trees' inputs; 0 for the other columns

    @classmethod
    def from_entries(cls, entries: Entries) -> Self:
        return cls(entries, np.zeros((len(entries.starts) - 1, 0)))

    def take_rows(self, rows: np.ndarray) -> "PartialRows":
        return PartialRows(self.entries.take_rows(rows), self.tree_inputs[rows])

    def iter_batches(self, batch_size: int) -> Iterator[tuple[int, "PartialRows"]]:
        """Yield the index of each batch's first row, and the batch."""
        row_count = len(self.tree_inputs)
        for start in range(0, row_count, batch_size):
            yield start, self.take_rows(np.arange(start, min(start + batch_size, row_count)))

    def copy(self) -> "PartialRows":
        return PartialRows(Entries(*map(np.ndarray.copy, self.entries)), self.tree_inputs.copy())

    @classmethod
    def concatenate(cls, batches: Sequence["PartialRows"]) -> Self:
        entries, inputs = zip(*batches, strict=True)
        return cls(Entries.concatenate(entries), np.concatenate(inputs))


def join_rows(
    derived: DerivedEncoder,
    field_count: int,
    rows: PartialRows,
    shared: PartialRows | None = None,
    shared_row: int = 0,
) -> Entries:
    """Return each of `rows` combined with row `shared_row` of `shared` and the derived fields."""
    empty_row = Entries.allocate(np.zeros(2, np.int64), 0), np.zeros((1, rows.tree_inputs.shape[1]))
    shared = shared or PartialRows(*empty_row)
    shared_length = shared.entries.starts[shared_row + 1] - shared.entries.starts[shared_row]
    added = (len(derived.field_indices) + shared_length) * np.arange(len(rows.tree_inputs) + 1)
    starts = rows.entries.starts + added
    out = Entries.allocate(starts, starts[-1])
    buffers = np.zeros(field_count, np.uint64), np.zeros(rows.tree_inputs.shape[1])
    _write_joined_rows(derived, (rows, shared), shared_row, out, buffers)
    return out


@inline
def _copy_row(source: Entries, row: int, out: Entries, cursor: int, field_ids: np.ndarray) -> int:
    for entry in range(source.starts[row], source.starts[row + 1]):
        out.fields[cursor], out.values[cursor] = source.fields[entry], source.values[entry]
        out.ids[cursor] = field_ids[source.fields[entry]] = source.ids[entry]
        cursor += 1
    return cursor


@kernel
def _write_joined_rows(
    derived: DerivedEncoder,
    sources: tuple[PartialRows, PartialRows],
    shared_row: int,
    out: Entries,
    buffers: tuple[np.ndarray, np.ndarray],
) -> None:
    (rows, shared), (field_ids, tree_inputs) = sources, buffers
    for row in range(len(rows.tree_inputs)):
        cursor = _copy_row(shared.entries, shared_row, out, out.starts[row], field_ids)
        cursor = _copy_row(rows.entries, row, out, cursor, field_ids)
        for column in range(len(tree_inputs)):
            tree_inputs[column] = (
                rows.tree_inputs[row, column] + shared.tree_inputs[shared_row, column]
            )
        derived.write_derived_entries(out, cursor, field_ids, tree_inputs)
