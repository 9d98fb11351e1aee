"""Validation of the user's table options against a table's header or a fitted schema."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ffmcli.config.messages import format_list, format_setting, quote_text
from ffmcli.config.table_options import (
    DEFAULT_MULTI_SEP,
    NONE,
    REFIT_HINT,
    ROLES,
    TARGET_ROLES,
    TableOptions,
    join_names,
    normalize_column_name,
)
from ffmcli.errors import DataError, UsageError
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.encode.target import normalize_class_name
from ffmcli.tables.fields.parsing.dates import COMPONENTS
from ffmcli.tables.read.block import Header


def check_against_schema(schema: Schema, options: TableOptions) -> None:
    """Raise UsageError for an option that differs from the one that `schema` was fitted with."""
    fitted = schema.options
    separators = [field.column_spec.separator for field in schema.fields]
    separator = options.multi_sep if options.multi_sep in separators else fitted.multi_sep
    fitted_item = fitted.item[: len(options.item)]  # inferred attributes follow the given ones
    time_column = schema.time.column if schema.time else NONE
    column_names = {
        "label": (options.label, schema.label),
        "impressions": (options.impressions, fitted.impressions),
        "item": (join_names(options.item) or None, join_names(fitted_item)),
        "user": (options.user, fitted.user),
        "weight": (options.weight, fitted.weight),
        "time_column": (options.time_column, time_column),
    }
    settings: dict[str, Any] = {
        option: [name and normalize_column_name(name) for name in names]
        for option, names in column_names.items()
    }
    settings |= {
        "positive": (_format_classes(options.positive), _format_classes(fitted.positive)),
        "multi_sep": (options.multi_sep, separator or DEFAULT_MULTI_SEP),
        "hash_bits": (options.hash_bits, fitted.hash_bits),
        "trees": (options.trees, fitted.trees or 0),
        "min_count": (options.min_count, fitted.min_count or 1),
        "task": (options.task, schema.task or options.task),
    }
    for name, (requested, fitted_value) in settings.items():
        if requested is not None and requested != fitted_value:
            state = f"with {quote_text(str(fitted_value))}" if fitted_value else "without it"
            raise UsageError(
                f"{format_setting(name, requested)} contradicts the schema, which was fitted "
                f"{state}; leave the option out, or {REFIT_HINT}"
            )
    fitted_crosses = [cross.source_fields for cross in schema.crosses]
    for names in options.cross:
        if find_cross_fields(names, schema) not in fitted_crosses:
            raise UsageError(
                f"{format_setting('cross', join_names(names))} contradicts the schema, which was "
                f"fitted without it; leave the option out, or {REFIT_HINT}"
            )
    _check_roles(schema, options)


def _check_roles(schema: Schema, options: TableOptions) -> None:
    """Raise UsageError if `options` give a column a role that its field's type does not have."""
    usages = {
        normalize_column_name(name): (field.roles, f"reads it as {field.type_name}")
        for field in schema.fields
        for name in (field.column_spec.column, field.name)
    }
    if schema.item_lists:
        usages[normalize_column_name(schema.options.item[0])] = ("multi",), "reads it as multi"
    for role in ROLES:
        for name in getattr(options, role):
            roles, usage = usages.get(normalize_column_name(name), (("ignore",), "does not use it"))
            if role not in roles:
                raise UsageError(
                    f"{format_setting(role, name)} contradicts the schema, which {usage}; "
                    f"leave the option out, or {REFIT_HINT}"
                )


def resolve_column_names(options: TableOptions, header: Header) -> TableOptions:
    """Return `options` with each column name as written in `header`, where it must exist."""
    roles: dict[str, str] = {}

    def find_column(name: str, option: str) -> str:
        return header.names[header.get_index(name, f" for {format_setting(option)}")]

    def resolve_name(name: str, role: str) -> str:
        column, _, component = name.rpartition(".")
        if (
            role == "ignore"
            and name not in header
            and component.lower() in COMPONENTS
            and column in header
        ):
            return f"{find_column(column, role)}.{component.lower()}"
        name = find_column(name, role)
        if roles.setdefault(name, role) != role:
            both = f"{format_setting(roles[name])} and {format_setting(role)}"
            raise UsageError(f"column {quote_text(name)} is given to both {both}")
        return name

    def list_members(name: str) -> list[str]:
        """Return the columns nested in `name`, or `name` itself if it is not nested."""
        prefix = f"{normalize_column_name(name)}."
        nested = [
            other for other in header.names if normalize_column_name(other).startswith(prefix)
        ]
        return [name] if name in header else nested or [name]

    outcome_columns = {role: getattr(options, role) for role in TARGET_ROLES}
    changes: dict[str, Any] = {
        role: resolve_name(name, role) for role, name in outcome_columns.items() if name is not None
    }
    for role in ROLES:
        changes[role] = tuple(
            resolve_name(member, role)
            for name in getattr(options, role)
            for member in list_members(name)
        )
    item_members = (member for name in options.item for member in list_members(name))
    changes["item"] = tuple(dict.fromkeys(find_column(member, "item") for member in item_members))
    role = roles.get(changes["item"][0], "categorical") if options.item else "categorical"
    if role not in ("categorical", "multi"):
        raise UsageError(
            f"the first column of {format_setting('item')} is its key, not for "
            f"{format_setting(role)}"
        )
    if options.user is not None:
        user = changes["user"] = find_column(options.user, "user")
        role = "item" if user in changes["item"] else roles.get(user, "categorical")
        if role != "categorical" or not options.item:
            raise UsageError(
                f"{format_setting('user', user)} needs {format_setting('item')}, and a column "
                "that no other option names"
            )
    if options.time_column is not None and (options.time_column != NONE or NONE in header):
        changes["time_column"] = find_column(options.time_column, "time_column")
    numeric_names = [name for name in header.names if name.isdigit()]
    column_numbers = list(map(str, range(max(len(numeric_names), 2))))
    if options.label in ("0", "1") and numeric_names != column_numbers:
        raise DataError(
            f"{header.source}: the first row looks like data; give "
            f"{format_setting('header', False)}"
        )
    return replace(options, **changes)


def find_cross_fields(names: Sequence[str], schema: Schema) -> tuple[int, ...]:
    """Return the sorted field indices of `names`. A date column selects its first component."""
    option, fields = format_setting("cross", join_names(names)), list(enumerate(schema.fields))
    field_indices = {
        normalize_column_name(field.column_spec.column): index for index, field in fields[::-1]
    }
    field_indices |= {normalize_column_name(field.name): index for index, field in fields}
    source_fields = set()
    for name in names:
        if (field_index := field_indices.get(normalize_column_name(name))) is None:
            known = format_list([field.name for field in schema.fields if field.can_be_crossed])
            raise UsageError(
                f"{option}: {quote_text(name)} is none of the fields, which are {known}"
            )
        if not schema.fields[field_index].can_be_crossed:
            raise UsageError(
                f"{option}: {quote_text(name)} is {schema.fields[field_index].format_summary()}, "
                f"but a cross joins columns that are {format_setting('categorical')} or "
                f"{format_setting('binned')}"
            )
        source_fields.add(field_index)
    if len(source_fields) < len(names):
        raise UsageError(f"{option} names one field twice")
    return tuple(sorted(source_fields))


def _format_classes(positive: tuple[str, ...]) -> str | None:
    return ", ".join(sorted(map(normalize_class_name, positive))) or None
