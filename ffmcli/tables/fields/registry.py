"""The list of field types, and the dispatch to their compiled single-row encoders."""

from collections.abc import Callable, Sequence
from typing import Any

from ffmcli.kernels.jit import inline
from ffmcli.tables.fields.base import Field
from ffmcli.tables.fields.categorical import CategoricalField
from ffmcli.tables.fields.cross import Cross
from ffmcli.tables.fields.date import BinnedDateField, DateField
from ffmcli.tables.fields.derived import DerivedField
from ffmcli.tables.fields.lists import ListField, VectorField
from ffmcli.tables.fields.numeric import BinnedField, NumericField
from ffmcli.tables.fields.tree import TreeField

FIELD_TYPES: tuple[type[Field], ...] = (
    CategoricalField,
    BinnedField,
    DateField,
    BinnedDateField,
    NumericField,
    ListField,
    VectorField,
)
# In the order of their fields in a schema. Trees must come first, and crosses last.
DERIVED_FIELD_TYPES: tuple[type[DerivedField], ...] = (TreeField, Cross)


def deserialize_field(content: dict[str, Any]) -> Field:
    for field_type in FIELD_TYPES:
        if field_type.is_type_of(content):
            return field_type.from_dict(content)
    raise ValueError(f"unknown field type {content['kind']!r} or date part")


def _build_dispatcher(functions: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    """Return a compiled function `(index, arguments)` that calls `functions[index](*arguments)`.

    It is a chain of inlined comparisons, so that it costs no more than a hand-written branch.
    """
    first = functions[0]
    if len(functions) == 1:
        return inline(lambda index, arguments: first(*arguments))
    dispatch_rest = _build_dispatcher(functions[1:])
    return inline(
        lambda index, arguments: dispatch_rest(index - 1, arguments) if index else first(*arguments)
    )


# The first argument of each is an index into the corresponding tuple of types.
dispatch_row_values = _build_dispatcher([cls.fill_row_values for cls in FIELD_TYPES])
dispatch_row_slot = _build_dispatcher([cls.find_row_slot for cls in DERIVED_FIELD_TYPES])
