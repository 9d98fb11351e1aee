"""Lossless conversion of pandas, Polars and other in-memory tables to Arrow."""

import datetime
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from ffmcli.config.messages import escape_unprintable, format_list, quote_text
from ffmcli.errors import DataError
from ffmcli.tables.read.key_types import get_key_type
from ffmcli.tables.read.records import CONTAINER_TYPES, build_table, parse_record

KEY_TYPE_METADATA = b"ffmcli:key_type"  # field metadata: the type of objects converted to text
_Column = tuple[pa.Field, Any]


def convert_to_arrow_table(data: Any) -> pa.Table:
    """Convert a data frame, a dict of columns or an Arrow stream."""
    if type(data).__module__.partition(".")[0] == "polars":
        data = (data.collect() if hasattr(data, "collect") else data).to_dict()
    if isinstance(data, Mapping) or hasattr(data, "iloc"):
        _check_lengths(data)
        columns = [
            column for name, cells in data.items() for column in _convert_column(str(name), cells)
        ]
    else:
        try:
            table = pa.table(data)
        except (pa.ArrowException, OSError, TypeError) as error:
            reason = escape_unprintable(str(error))
            raise DataError(f"the {type(data).__name__} cannot be read: {reason}") from error
        columns = list(zip(table.schema, table.columns, strict=True))
    schema = pa.schema([field for field, _ in columns])
    return pa.Table.from_arrays([_merge_chunks(array) for _, array in columns], schema=schema)


def _check_lengths(data: Any) -> None:
    lengths = {len(cells): name for name, cells in data.items()}
    if len(lengths) > 1:
        description = format_list(
            [*lengths], lambda size: f"{quote_text(str(lengths[size]))} has {size:,} values"
        )
        raise DataError(
            f"the columns of a dict must have equal lengths, but {description}; for one row of "
            "lists, put the dict in a list"
        )


def _merge_chunks(array: Any) -> Any:
    """Merge chunks, as each would become a block. Keep them if an index type would overflow."""
    if isinstance(array, pa.ChunkedArray) and array.num_chunks > 1:
        with suppress(pa.ArrowException):
            return array.combine_chunks()
    return array


def _convert_column(name: str, cells: Any) -> Iterator[_Column]:
    if hasattr(cells, "to_arrow"):
        array = _convert_polars_series(cells)
    else:
        array = _convert_typed_cells(cells)
    if array is not None:
        yield pa.field(name, array.type), array
        return
    if hasattr(cells, "iloc"):
        cells = cells.astype(object).where(cells.notna(), None)
    yield from _convert_objects(name, list(cells))


def _convert_polars_series(series: Any) -> pa.Array | None:
    """Return an Arrow array, or None for Python objects. 128-bit integers become text."""
    import polars

    def narrow_type(dtype: Any) -> Any:
        if isinstance(dtype, polars.List | polars.Array) and "Int128" in str(dtype):
            return polars.List(narrow_type(dtype.inner))
        if isinstance(dtype, polars.Struct):
            return polars.Struct({field.name: narrow_type(field.dtype) for field in dtype.fields})
        return polars.String if "Int128" in str(dtype) else dtype

    if series.dtype == polars.Object:
        return None
    has_int128 = "Int128" in str(series.dtype)
    return (series.cast(narrow_type(series.dtype)) if has_int128 else series).to_arrow()


def _convert_typed_cells(cells: Any) -> Any:
    """Return an Arrow array, or None if Arrow would fail on the cells or change their meaning."""
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    dtype = str(getattr(cells, "dtype", "object"))
    if dtype.startswith(("period", "interval", "Sparse")) or (
        dtype == "category" and cells.dtype.categories.dtype.kind == "O"
    ):
        cells, dtype = cells.astype(object), "object"
    try:
        array = pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, ValueError):  # mixed or unknown types
        return None
    if dtype != "object":
        return array
    if pa.types.is_date(array.type) and not any(
        isinstance(cell, datetime.datetime) for cell in cells
    ):
        return array
    is_list = pa.types.is_list(array.type)
    # Arrow would split a string into a list of characters.
    if is_list and any(isinstance(cell, str | bytes) for cell in cells):
        return None
    return array if _is_inferred_safely(array.type) else None


def _is_inferred_safely(data_type: pa.DataType) -> bool:
    """Return whether Arrow's inference of `data_type` from Python objects preserves the values.

    Arrow applies the first time's type and UTC offset to all times, and reads pairs as lists.
    """
    members = [data_type.field(index).type for index in range(data_type.num_fields)]
    if pa.types.is_list(data_type) and pa.types.is_list(members[0]):
        return False
    is_empty_struct = pa.types.is_struct(data_type) and not members
    return not (pa.types.is_temporal(data_type) or is_empty_struct) and all(
        map(_is_inferred_safely, members)
    )


def _convert_objects(name: str, cells: Sequence[Any]) -> Iterator[_Column]:
    """Convert each cell as a value of a record. The members of nested cells form a struct."""
    records = [
        parse_record({"_": cell}, f"column {quote_text(name)}, row {row_number}")
        if isinstance(cell, CONTAINER_TYPES)
        else {"_": cell}
        for row_number, cell in enumerate(cells, 1)
    ]
    table = build_table(records)
    members = {key[2:]: table[key].combine_chunks() for key in table.column_names}
    scalars = members.pop("", None if members.keys() - {""} else pa.nulls(len(cells)))
    if scalars is not None:
        key_type = get_key_type(next((cell for cell in cells if cell is not None), None))
        yield pa.field(name, scalars.type, metadata={KEY_TYPE_METADATA: key_type}), scalars
    if members:
        struct = pa.StructArray.from_arrays(list(members.values()), list(members))
        yield pa.field(name, struct.type), struct
