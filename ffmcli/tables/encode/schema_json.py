"""Serializing a schema as JSON, for a schema file or a model file."""

import json
from dataclasses import asdict, replace
from typing import Any

from ffmcli.config.messages import escape_unprintable
from ffmcli.config.table_options import TableOptions
from ffmcli.errors import DataError
from ffmcli.system.inputs import open_input
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.encode.target import Target
from ffmcli.tables.fields.parsing import dates
from ffmcli.tables.fields.parsing.lists import ListFormat
from ffmcli.tables.fields.registry import DERIVED_FIELD_TYPES, deserialize_field
from ffmcli.tables.fields.validation import check_type, check_valid, read_utc_offset_list
from ffmcli.tables.read.key_types import KEY_TYPES
from ffmcli.tables.read.sniffing import Dialect

FORMAT = "ffmcli table schema"
VERSION = 3  # all earlier versions can be read too


def serialize_schema(schema: Schema) -> dict[str, Any]:
    options = json.loads(json.dumps(asdict(schema.options)))
    del options["skip_bad_rows"], options["time_column"], options["cross"]
    content = {
        "format": FORMAT,
        "version": VERSION,
        "options": options,
        "columns": schema.columns,
        "decimal": schema.decimal,
        "durations": schema.durations,
        "leaks": schema.leaking_columns,
        "time": schema.time and [*schema.time[:2], list(schema.time.utc_offsets)],
        "rows": schema.row_count,
        "target": schema.target and schema.target.to_dict(),
        "remarks": schema.remarks,
        "runs": list(map(list, schema.id_ranges)),
        "fields": [field.to_dict() for field in schema.fields],
        "dialect": schema.dialect and list(schema.dialect[:2]),
        "optional_columns": schema.optional_columns,
        "item_key_type": schema.item_key_type,
        "item_lists": schema.item_lists and list(schema.item_lists),
    }
    for field_type in DERIVED_FIELD_TYPES:
        content |= field_type.serialize_fields(
            [derived for derived in schema.derived_fields if type(derived) is field_type]
        )
    return content


def deserialize_schema(content: Any, source: str = "the stored encoding") -> Schema:
    """Invert `schema_to_dict`. Invalid `content` raises a DataError that names `source`."""
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise DataError(f"{source} is not a schema of ffmcli")
    if content.get("version") not in range(1, VERSION + 1):
        raise DataError(f"{source} is a schema of a later version of ffmcli. Upgrade it.")
    try:
        return _read_schema(content)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise DataError(
            f"{source} is a damaged schema ({escape_unprintable(str(error))[:100]}); fit it again"
        ) from error


def load_schema(path: str) -> Schema:
    with open_input(path) as stream:
        text = stream.readall()
    try:
        content = json.loads(text)
    except (RecursionError, ValueError):
        content = None
    return deserialize_schema(content, path)


def _read_schema(content: dict[str, Any]) -> Schema:
    options = TableOptions(**content["options"])
    fields = list(map(deserialize_field, content["fields"]))
    id_ranges = [
        (check_type(index, int), check_type(count, int)) for index, count in content["runs"]
    ]
    schema = Schema(
        options,
        [check_type(column, str) for column in content["columns"]],
        check_type(content["rows"], int),
        Target.from_dict(content["target"]) if content["target"] else None,
        fields,
        {column: check_type(remark, str) for column, remark in content["remarks"].items()},
        [
            derived
            for field_type in DERIVED_FIELD_TYPES
            for derived in field_type.deserialize_fields(content, fields)
        ],
        id_ranges,
        decimal=content.get("decimal"),
        durations=check_type(content.get("durations", "ticks"), str),
        leaking_columns=[check_type(column, str) for column in content.get("leaks", [])],
        optional_columns=[check_type(name, str) for name in content.get("optional_columns", [])],
        item_key_type=content.get("item_key_type", ""),
    )
    used_columns = [*schema.field_columns, options.weight, options.impressions]
    used_columns += [schema.target.column, schema.target.impressions] if schema.target else []
    check_valid(fields and set(used_columns) <= {*schema.columns, None}, "columns")
    check_valid(
        check_type(options.hash_bits or 0, int) or not any(field.is_hashed for field in fields),
        "hashed",
    )
    check_valid(schema.decimal in (None, ".", ","), "decimal")
    check_valid(schema.item_key_type in KEY_TYPES, "item_key_type")
    if content.get("time"):
        column, date_format, *offsets = content["time"]
        check_valid(column in schema.columns and date_format in ("", *dates.FORMATS), "time")
        schema.time = dates.TimeColumn(column, date_format, *map(read_utc_offset_list, offsets))
    if content.get("dialect"):
        delimiter, quote = content["dialect"]
        TableOptions(delimiter=delimiter, quote=quote)  # validates both
        schema.dialect = Dialect(delimiter, quote)
    if content.get("item_lists"):
        types = str, str, str, bool
        schema.item_lists = ListFormat(*map(check_type, content["item_lists"], types))
        check_valid(schema.item_lists.separator, "item_lists")
    if options.item and content["version"] < 3:
        schema.options = replace(options, user=_find_implicit_user(schema))
    check_valid(not options.item or not (schema.forest or schema.user_key_field is None), "item")
    check_valid(
        schema.id_ranges == id_ranges
        and all(index >= -1 and count >= 0 for index, count in id_ranges)
        and sum(count for _, count in id_ranges) < 2**63,
        "runs",
    )
    return schema


def _find_implicit_user(schema: Schema) -> str:
    """Return the user column of a file up to version 2: the context column with most values."""
    scalars = (field for field in schema.fields if field.can_be_crossed)
    context = [field for field in scalars if field.column_spec.column not in schema.options.item]
    user_field = max(context, key=lambda field: (not field.column_spec.date_component, field.size))
    return user_field.column_spec.column
