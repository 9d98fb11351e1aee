"""The options of a conversion and the path of its schema. This module is cheap to import."""

import glob
import os
import re
from dataclasses import dataclass

from ffmcli.config.messages import format_list, format_setting
from ffmcli.config.table_options import TableOptions, normalize_column_name
from ffmcli.errors import UsageError
from ffmcli.system.file_types import SCHEMA, SPARSE_ROWS
from ffmcli.system.outputs import check_files

SCHEMA_SUFFIX = ".schema.json"


@dataclass
class ConvertRequest:
    data: str
    out: str
    options: TableOptions
    schema: str | None = None
    refit: bool = False
    extend: bool = False
    fill_label: float | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.refit and self.extend:
            raise UsageError(
                f"{format_setting('refit', True)} and {format_setting('extend')} contradict each "
                "other"
            )
        if self.fill_label is not None and not abs(self.fill_label) < 1e38:
            raise UsageError(f"{format_setting('fill_label')} takes a finite number")
        path = self.schema_path = self.schema or _find_default_schema(self.options.label)
        self.needs_fit = self.refit or not os.path.exists(path)
        if path == "-" or os.path.realpath(path) == os.path.realpath(self.out):
            raise UsageError(
                f"{format_setting('schema')} must be a file other than the output, not {path}"
            )
        check_files(
            [self.data],
            [(self.out, SPARSE_ROWS), (path if self.needs_fit or self.extend else None, SCHEMA)],
        )
        if self.needs_fit and self.options.label is None:
            raise UsageError(
                f"fitting {path} needs {format_setting('label')}, the column to predict"
            )


def _find_default_schema(label: str | None) -> str:
    """Return the working directory's schema for `label`, ignoring case, or else its only schema."""
    schema_paths = sorted(glob.glob(f"*{SCHEMA_SUFFIX}"))
    if label is not None:
        name = re.sub(r"[^\w +=-]", "_", " ".join(label.split()))[:60] + SCHEMA_SUFFIX
        key = normalize_column_name(name)
        return next((path for path in schema_paths if normalize_column_name(path) == key), name)
    if not schema_paths:
        raise UsageError(
            f"this directory has no schema; fit one with {format_setting('label')}, or name one "
            f"with {format_setting('schema')}"
        )
    if len(schema_paths) > 1:
        raise UsageError(
            f"this directory has several schemas ({format_list(schema_paths)}); "
            f"choose with {format_setting('label')} or {format_setting('schema')}"
        )
    return schema_paths[0]
