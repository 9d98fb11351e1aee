"""The interface of the field types that are computed from column fields."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ffmcli.kernels.ragged import Ragged
from ffmcli.tables.fields.base import BlockEntries, Field
from ffmcli.tables.fields.onnx.graph import Tensor
from ffmcli.tables.fields.onnx.text import GraphCells
from ffmcli.tables.read.block import Block


class GraphFields(NamedTuple):
    """The column fields of a schema in a graph. Each list is indexed by field."""

    fields: Sequence[Field]
    ids: Sequence[np.ndarray]  # the id of each slot
    cells: Sequence[GraphCells]
    slots: Sequence[Tensor]
    memo: dict[Any, Tensor]  # results that several derived fields share


class DerivedRules(NamedTuple):
    """The `row_parameters` of some derived fields, for compiled code."""

    source_fields: Ragged
    tables: Ragged
    nodes: Any  # the `TreeNodes` of the trees, which are the first of these fields


class DerivedField(ABC):
    """A field that is computed from column fields. Each row has one entry with the value 1."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of slots."""

    @abstractmethod
    def format_name(self, fields: Sequence[Field]) -> str: ...

    @abstractmethod
    def format_summary(self, fields: Sequence[Field], name_width: int) -> str:
        """Return the field's line in the schema's summary, or "" if it has none."""

    @abstractmethod
    def list_slot_names(self, fields: Sequence[Field], ids: Sequence[np.ndarray]) -> list[str]:
        """Return the name of each slot. `ids` has the id of each slot of each of `fields`."""

    @abstractmethod
    def compute_block_slots(
        self, fields: Sequence[Field], entries: Sequence[BlockEntries], block: Block
    ) -> np.ndarray:
        """Return the slot of each row of `block`, which has `entries` in `fields`."""

    @property
    def row_parameters(self) -> tuple[Any, Any]:
        """The integers that `find_row_slot` finds in `rules.source_fields` and `rules.tables`."""
        return (), ()

    @staticmethod
    @abstractmethod
    def find_row_slot(
        rules: DerivedRules, index: int, field_ids: np.ndarray, tree_inputs: np.ndarray
    ) -> int:
        """Return a single row's slot, in compiled code. This is field `index` of `rules`."""

    @abstractmethod
    def compute_onnx_slots(self, sources: GraphFields) -> Tensor:
        """Return the slots, with shape [rows, 1]."""

    @classmethod
    @abstractmethod
    def serialize_fields(cls, derived_fields: Sequence[Self]) -> dict[str, Any]:
        """Return the schema file's keys for `derived_fields`, which are all those of this type."""

    @classmethod
    @abstractmethod
    def deserialize_fields(cls, content: dict[str, Any], fields: Sequence[Field]) -> list[Self]:
        """Return the validated fields of this type in `content`, a whole serialized schema."""
