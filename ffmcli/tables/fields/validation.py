"""Checks of deserialized JSON values. `schema_from_dict` reports their errors as a DataError."""

from typing import Any


def check_valid(is_valid: object, key: str) -> None:
    if not is_valid:
        raise ValueError(f"invalid value for {key!r}")


def check_type(value: Any, expected_type: type) -> Any:
    """Return `value` if its type is exactly `expected_type`."""
    if type(value) is not expected_type:
        raise TypeError(f"expected {expected_type.__name__}, got {value!r:.30}")
    return value


def read_utc_offset_list(offsets: list[Any]) -> tuple[int, ...]:
    check_valid(all(abs(check_type(minutes, int)) < 1440 for minutes in offsets), "utc_offsets")
    return tuple(offsets)
