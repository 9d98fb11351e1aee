"""Separate encoders for the context columns and the item columns of a table model."""

import threading
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ffmcli.data.chunk import Entries
from ffmcli.kernels.jit import bind_first_signature
from ffmcli.kernels.ragged import Ragged
from ffmcli.models.base.definition import VectorPairs
from ffmcli.models.trained import TrainedModel
from ffmcli.scoring.decomposition import PairParameters, SideTerms, StackingPlan, compute_side_terms
from ffmcli.scoring.field_sums import FieldSorter, LatentVectors
from ffmcli.tables.encode.derived import DerivedEncoder, PartialRows, join_rows
from ffmcli.tables.encode.encoder import (
    add_subset_layouts,
    encode_fields,
    get_read_hints,
    iter_checked_blocks,
)
from ffmcli.tables.encode.row import RowEncoder
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.table import Table, open_table


class ContextItemEncoders:
    """The context encoder and the item encoder of a model.

    A mixed field is a cross of context columns and item columns. `field_indices` holds three lists
    of the model's field indices: context, item and mixed.
    """

    def __init__(self, model: TrainedModel, item_columns: Collection[str]) -> None:
        assert model.schema
        self.model, self.schema = model, (schema := model.schema)
        context_fields, item_fields, mixed_fields = _group_fields_by_side(schema, item_columns)
        model_indices = model.field_indices
        self.mixed_fields = [field for field in mixed_fields if field in model_indices]
        self.field_indices = [
            [model_indices[field] for field in fields if field in model_indices]
            for fields in (context_fields, item_fields, mixed_fields)
        ]
        pair_term = model.layout.pair_term
        is_bilinear = (
            isinstance(pair_term, VectorPairs) and not pair_term.score and pair_term.norm_power == 1
        )
        # If the score does not factorize, each (context, item) pair is scored as a full row.
        self.is_factored = (is_bilinear or not pair_term) and not schema.forest
        self.vectors = LatentVectors.from_model(model)
        self.context = SideEncoder(self, context_fields, is_context=True)
        self.item = SideEncoder(self, item_fields, is_context=False)

    @cached_property
    def pair_parameters(self) -> PairParameters:
        model, constants = self.model, self.model.index.constants

        def find_features(field: int) -> np.ndarray:
            ids, constant = (
                self.schema.ids[field],
                constants.index_by_field[model.field_indices[field]],
            )
            if constant < 0:
                return model.find_features(field, ids)
            return np.full(len(ids), constants.features[constant])

        return PairParameters(
            self.vectors,
            model.bias,
            float(len(self.mixed_fields) if model.spec.normalize else 1),
            np.array(self.field_indices[2], np.int64),
            DerivedEncoder.from_schema(self.schema, self.mixed_fields),
            Ragged.from_arrays(map(find_features, self.mixed_fields), np.int64),
            self.context.stacking.target_offsets,
            self.item.stacking.target_offsets,
        )

    @cached_property
    def derived_fields(self) -> DerivedEncoder:
        return DerivedEncoder.from_schema(self.schema)


def _group_fields_by_side(schema: Schema, item_columns: Collection[str]) -> list[list[int]]:
    """Return the schema indices of the context fields, the item fields and the mixed fields."""
    is_item = [field.column_spec.column in item_columns for field in schema.fields]
    sides_by_field = {index: {side} for index, side in enumerate(is_item)}
    for index, cross in enumerate(schema.crosses, schema.first_cross_index):
        sides_by_field[index] = {is_item[source_field] for source_field in cross.source_fields}
    return [
        [index for index in sides_by_field if sides_by_field[index] == sides]
        for sides in ({False}, {True}, {False, True})
    ]


class SideEncoder:
    """The encoder of one side: either the context columns or the item columns."""

    def __init__(
        self, encoders: ContextItemEncoders, fields: Sequence[int], is_context: bool
    ) -> None:
        self._model, self._schema, self._vectors = encoders.model, encoders.schema, encoders.vectors
        schema: Schema = encoders.schema
        self._column_fields = [field for field in fields if field < len(schema.fields)]
        self.columns = [
            *dict.fromkeys(schema.fields[field].column_spec.column for field in self._column_fields)
        ]
        self._crosses = DerivedEncoder.from_schema(
            schema, fields[len(self._column_fields) :] if encoders.is_factored else []
        )
        self._field_count = len(encoders.model.features.fields)
        self._id_field_count = len(schema.fields) if encoders.mixed_fields else 0
        self.stacking = StackingPlan.from_sides(
            encoders.vectors, self._field_count, encoders.field_indices, is_context
        )
        self._sorter, self._thread_state = FieldSorter(encoders.model), threading.local()
        self._compute_side_terms = bind_first_signature(compute_side_terms)

    def iter_blocks(self, table: Table, extra_columns: Sequence[str] = ()) -> Iterator[Block]:
        hints = add_subset_layouts(
            get_read_hints(self._schema), self._schema, [*self.columns, *extra_columns]
        )
        return iter_checked_blocks(table, self._schema, extra_columns, self.columns, hints)

    def encode_block(self, block: Block) -> PartialRows:
        rows = encode_fields(self._schema, self._column_fields, block)
        if not len(self._crosses.field_indices):
            return rows
        return rows._replace(entries=join_rows(self._crosses, len(self._schema.slot_counts), rows))

    def encode_record(self, record: Any) -> PartialRows:
        """Encode one dict. The result is valid until this thread's next call."""
        if (length := self._row_encoder.encode_record(record)) < 0:
            return self.encode_block(next(self.iter_blocks(open_table([record]))))
        starts, fields, ids, values = self._row_encoder.buffers.entries
        inputs = self._row_encoder.buffers.inputs
        return PartialRows(
            Entries(starts, fields[:length], ids[:length], values[:length]), inputs[None]
        )

    @cached_property
    def _row_encoder(self) -> RowEncoder:
        return RowEncoder.from_schema(self._schema, self._column_fields, self._crosses)

    def compute_terms(self, entries: Entries) -> SideTerms:
        """Return each row's vector (u or z) and the score terms that depend on this side alone."""
        state, row_count = self._thread_state, len(entries.starts) - 1
        if not hasattr(state, "side"):
            sums = self._vectors.allocate_sums(self._field_count)
            state.side = self._vectors, self.stacking, sums, self._model.spec.normalize
        terms = SideTerms.allocate_buffers(self.stacking, row_count, self._id_field_count)
        self._compute_side_terms(state.side, entries, self._sorter.pack_rows(entries), terms)
        return terms
