"""Containers for the data that a caller passes. This module has no expensive imports."""

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ffmcli.config.table_options import TableOptions, is_table


@dataclass(frozen=True)
class Data:
    """Rows (a path, data frame, array, sparse matrix or Source) with their labels and options."""

    rows: Any
    labels: Any = None
    weights: Any = None
    fields: Any = None  # the field of each column of an array
    table_options: TableOptions = field(default_factory=TableOptions)

    @classmethod
    def from_optional(cls, rows: Any, table_options: TableOptions) -> "Data | None":
        return None if rows is None else cls(rows, table_options=table_options)

    @property
    def path(self) -> str | None:
        """The path of the rows, or None. A Source that reads files supplies its `path`."""
        is_path = isinstance(self.rows, str | os.PathLike)
        return os.fspath(self.rows) if is_path else self.rows.path if self.is_source else None

    @property
    def is_source(self) -> bool:
        return hasattr(type(self.rows), "iter_jobs")

    @property
    def is_array(self) -> bool:
        return not (self.is_source or self.path is not None or is_table(self.rows))


class ArrayColumns(NamedTuple):
    """The column layout of a model's training array. Its field names are file keys."""

    width: int
    fields: list[list[int]] | None  # run-length encoded: each run's field, then each run's length
