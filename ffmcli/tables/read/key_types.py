"""The Python type of a key column, so that user and item ids are returned with their input type."""

import datetime
import uuid
from collections.abc import Callable, Sequence
from decimal import Decimal
from numbers import Integral
from typing import Any

import numpy as np

UNTYPED = ""  # the type of a column of a text file
# Each type name, as stored in schemas, maps to the values' class and the parser of their text.
_TYPES: dict[str, tuple[Any, Callable[[str], Any]]] = {
    "boolean": (bool | np.bool_, lambda text: text.lower() == "true"),
    "integer": (Integral, int),
    "float": (float | np.floating, float),
    "decimal": (Decimal, Decimal),
    "uuid": (uuid.UUID, uuid.UUID),
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "text": (object, str),
}
KEY_TYPES = (UNTYPED, *_TYPES)


def get_key_type(value: Any) -> str:
    """Return the name of the type of a cell, or of its first item if it is a list."""
    if isinstance(value, list | tuple | np.ndarray):
        return get_key_type(value[0]) if len(value) else UNTYPED
    if value is None:
        return UNTYPED
    return next(name for name, (classes, _) in _TYPES.items() if isinstance(value, classes))


def parse_keys(texts: Sequence[str], key_type: str) -> np.ndarray:
    """Return the keys as an array of `key_type`, or as text if one is not of that type.

    Untyped keys become integers only if all are in canonical form, so `007` keeps them as text.
    """
    is_integer = key_type in (UNTYPED, "integer")
    try:
        keys = list(map(_TYPES[key_type or "integer"][1], texts))
    except (ArithmeticError, ValueError):
        return np.array(texts, object)
    if not is_integer:
        return np.array(keys, None if key_type in ("boolean", "float") else object)
    if list(map(str, keys)) != list(texts):
        return np.array(texts, object)
    low, high = min(keys, default=0), max(keys, default=0)
    ranges = map(np.iinfo, (np.int64, np.uint64))
    return np.array(
        keys, next((info.dtype for info in ranges if info.min <= low <= high <= info.max), object)
    )
