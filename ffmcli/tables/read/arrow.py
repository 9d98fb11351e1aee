"""Conversions between Arrow arrays and NumPy buffers or text.

`pyarrow.array`, `pyarrow.scalar` and `to_numpy` would import pandas, which takes longer than
converting a small table.
"""

import re
import uuid
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

PAIR_SEPARATOR = "\x03"  # separates a key from its value, as in Hive's text
_UNIT_EXPONENTS = {"s": 0, "ms": 3, "us": 6, "ns": 9}  # a second has 10**exponent ticks
_LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_FIXED_OFFSET = re.compile(r"([+-])(\d\d):?(\d\d)")


class ConversionError(Exception):
    """A column that cannot be converted to text. The message follows "column NAME"."""


def allocate_pooled(size: int, dtype: type) -> np.ndarray:
    """Return an uninitialized array from Arrow's memory pool.

    The pool reuses pages. Allocating new ones, as `np.empty` does, costs more than filling them.
    """
    return np.frombuffer(pa.allocate_buffer(size * np.dtype(dtype).itemsize), dtype)


def from_integers(values: np.ndarray) -> pa.Array:
    """Return `values` as an int64 Arrow array, for example as indices for `take`."""
    buffer = pa.py_buffer(np.ascontiguousarray(values, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(values), [None, buffer])


def to_integers(array: pa.Array) -> np.ndarray:
    """Return an integer or boolean `array` without nulls as an int64 NumPy array."""
    array = array.cast(pa.int64())
    return np.frombuffer(array.buffers()[1] or b"", np.int64, len(array), 8 * array.offset)


def get_offsets(array: pa.Array) -> np.ndarray:
    """Return the start offset of each string or list, followed by the end of the last one."""
    return np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)


def from_strings(texts: Sequence[str]) -> pa.Array:
    joined, bounds = "".join(texts), np.zeros(len(texts) + 1, np.int32)
    encoded = texts if joined.isascii() else [text.encode(errors="replace") for text in texts]
    np.cumsum(np.fromiter(map(len, encoded), np.int32, len(texts)), out=bounds[1:])
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(joined.encode(errors="replace"))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def make_text_scalar(text: str) -> pa.Scalar:
    """Return `text` as an Arrow scalar, for use as an argument of a compute function."""
    return from_strings([text])[0]


def get_text_bytes(array: pa.Array) -> np.ndarray:
    """Return the concatenated bytes of the strings in `array`."""
    bounds = get_offsets(array)
    return np.frombuffer(array.buffers()[2] or b"", np.uint8)[bounds[0] : bounds[-1]]


def make_batch(columns: Sequence[pa.Array]) -> pa.RecordBatch:
    """Return a record batch of unnamed columns. A `Header` stores the names."""
    return pa.record_batch(list(columns), names=[""] * len(columns))


def make_blank_batch(row_count: int, column_count: int) -> pa.RecordBatch:
    """Return a record batch whose cells are all empty strings."""
    return make_batch([pa.repeat(make_text_scalar(""), row_count)] * column_count)


def is_vector(names: Sequence[str]) -> bool:
    """Return whether a struct with the member `names` is a Spark vector."""
    return (
        "values" in names and len(names) > 1 and {*names} <= {"type", "size", "indices", "values"}
    )


def convert_to_text(array: pa.Array, separator: str = "|") -> pa.Array:
    """Return the cells as strings, formatted as in a CSV file. A null becomes an empty string."""
    data_type = array.type
    if pa.types.is_dictionary(data_type):
        array = convert_to_text(array.dictionary, separator).take(array.indices)
    elif isinstance(data_type, pa.BaseExtensionType):
        if data_type.extension_name != "arrow.uuid":
            return convert_to_text(array.storage, separator)
        array = from_strings(
            [_format_uuid(value) if value else "" for value in array.storage.to_pylist()]
        )
    elif is_list_like(data_type):
        array = pc.binary_join(convert_to_lists(array, separator), make_text_scalar(separator))
    elif pa.types.is_timestamp(data_type):
        array = _format_timestamps(array)
    elif pa.types.is_time(data_type):
        array = pc.replace_substring_regex(array.cast(pa.string()), r"\.0+$", "")
    elif pa.types.is_float16(data_type):
        array = _format_half_floats(array)
    # A slice may start beyond the range of 32-bit offsets, so copy it first.
    elif pa.types.is_large_string(data_type):
        array = pa.concat_arrays([array]).cast(pa.string())
    elif pa.types.is_duration(data_type):
        array = _format_durations(array)
    elif "binary" in str(data_type) and not data_type.num_fields:
        array = _format_binary(array)
    else:
        array = array.cast(pa.string())
    return pc.coalesce(array, make_text_scalar("")) if array.null_count else array


def is_list_like(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a list, a map or a Spark vector."""
    return isinstance(data_type, (*_LIST_TYPES, pa.MapType)) or (
        pa.types.is_struct(data_type) and is_vector([member.name for member in data_type])
    )


def convert_to_lists(array: pa.Array, separator: str = "|") -> pa.Array:
    """Return lists of non-null strings. The items of maps and vectors become key-value pairs."""
    if pa.types.is_struct(array.type):
        members = dict(zip([member.name for member in array.type], array.flatten(), strict=True))
        lengths, values = _flatten_lists(members["values"])
        item_indices = np.arange(len(values)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        if "indices" in members and isinstance(members["indices"].type, _LIST_TYPES):
            index_counts, indices = _flatten_lists(members["indices"])
            if indices.null_count or ((index_counts != lengths) & (index_counts > 0)).any():
                raise pa.ArrowInvalid("a vector's indices do not match its values")
            item_indices[np.repeat(index_counts > 0, lengths)] = to_integers(indices)
        items = _join_pairs(from_integers(item_indices), values)
    elif pa.types.is_map(array.type):
        pair_type = pa.struct([array.type.key_field, array.type.item_field])
        lengths, pairs = _flatten_lists(array.cast(pa.list_(pair_type)))
        items = _join_pairs(*pairs.flatten())
    else:
        lengths, items = _flatten_lists(array)
    return make_lists(convert_to_text(items, separator), lengths)


def make_lists(items: pa.Array, lengths: np.ndarray) -> pa.Array:
    """Return a list array whose row r holds the next `lengths[r]` of `items`."""
    bounds = from_integers(np.append(0, np.cumsum(lengths))).cast(pa.int32())
    return pa.ListArray.from_arrays(bounds, items)


def get_list_lengths(lists: pa.Array) -> np.ndarray:
    """Return the length of each list. A null has length 0."""
    lengths = pc.list_value_length(lists).cast(pa.int64())
    return to_integers(pc.coalesce(lengths, from_integers(np.zeros(1))[0]))


def _flatten_lists(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return the length of each list, and all items."""
    return get_list_lengths(lists), pc.list_flatten(lists)


def _join_pairs(keys: pa.Array, values: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(
        convert_to_text(keys), convert_to_text(values), make_text_scalar(PAIR_SEPARATOR)
    )


def _format_timestamps(array: pa.Array) -> pa.Array:
    """Format as `str(datetime)` does, but without a time of midnight that has no UTC offset."""
    zone, suffix = array.type.tz, ""
    # Older versions of Arrow support only named time zones.
    if zone and (offset := _FIXED_OFFSET.fullmatch(zone)):
        sign, hours, minutes = offset.groups()
        seconds = from_integers(np.array([int(f"{sign}60") * (60 * int(hours) + int(minutes))]))
        array = pc.add(array.cast(pa.timestamp(array.type.unit)), seconds.cast(pa.duration("s"))[0])
        zone, suffix = None, f"{sign}{hours}:{minutes}"
    try:
        text = array.cast(pa.string())
    except pa.ArrowInvalid as error:
        if not zone:
            raise
        raise ConversionError(
            f"has the time zone {zone!r}, which the time zone database lacks; convert the column "
            "to UTC, or install tzdata"
        ) from error
    if suffix:
        return pc.replace_substring_regex(
            text, r"(:\d\d:\d\d(?:\.\d*[1-9]\d*)?)(\.0+)?$", rf"\1{suffix}"
        )
    if zone:
        text = pc.replace_substring(text, "Z", "+0000")
        return pc.replace_substring_regex(text, r"(\.0+)?([+-]\d\d)(\d\d)$", r"\2:\3")
    return pc.replace_substring_regex(text, r"( 00:00:00)?(\.0+)?$", "")


def _format_half_floats(array: pa.Array) -> pa.Array:
    """Use the fewest digits that identify each value, as pandas does in a CSV file."""
    codes = pc.dictionary_encode(array.view(pa.uint16()))
    values = to_integers(codes.dictionary).astype(np.uint16).view(np.float16)
    return from_strings(values.astype(str).tolist()).take(codes.indices)


def _format_durations(durations: pa.Array) -> pa.Array:
    """Format as seconds, such as `1500e-3`, which normalizes exactly and equally for all units."""
    ticks = durations.cast(pa.int64()).cast(pa.string())
    exponent = f"-{_UNIT_EXPONENTS[durations.type.unit]}"
    return pc.binary_join_element_wise(ticks, make_text_scalar(exponent), make_text_scalar("e"))


def _format_binary(array: pa.Array) -> pa.Array:
    try:
        return array.cast(pa.string())
    except pa.ArrowInvalid:
        return from_strings([format_bytes(value or b"") for value in array.to_pylist()])


def format_bytes(value: bytes) -> str:
    """Decode `value` as UTF-8, or else format it as a UUID if it has 16 bytes, or in hex."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return _format_uuid(value) if len(value) == 16 else value.hex()


def _format_uuid(value: bytes) -> str:
    return str(uuid.UUID(bytes=value))
