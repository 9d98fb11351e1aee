"""User options for reading a table and assigning roles to its columns."""

import csv
import datetime
import re
import string
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ffmcli.config.messages import format_setting, quote_text
from ffmcli.config.settings import TASKS
from ffmcli.errors import UsageError

ROLES = ("categorical", "numeric", "binned", "multi", "ignore")
# Each names one column, which is not a feature.
TARGET_ROLES = ("label", "weight", "impressions")
DEFAULT_MULTI_SEP = "|"
NONE = "none"  # disables `quote` or `time_column`
MAX_HASH_BITS = 63
MAX_TREES = 1000
REFIT_HINT = f"start again with {format_setting('refit')}"


@dataclass(frozen=True)
class TableOptions:
    """How to parse a table and which role each column has. None means unspecified."""

    label: str | None = None
    positive: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    binned: tuple[str, ...] = ()
    multi: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    item: tuple[str, ...] = ()  # for implicit feedback; the first column is the item key
    user: str | None = None  # requires `item`
    cross: tuple[tuple[str, ...], ...] = ()
    multi_sep: str | None = None
    weight: str | None = None
    impressions: str | None = None
    time_column: str | None = None
    delimiter: str | None = None
    quote: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool = True
    hash_bits: int | None = None
    trees: int | None = None
    min_count: int | None = None
    task: str | None = None
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        self._normalize_fields()
        delimiter = "," if self.delimiter is None else self.delimiter
        for name, is_valid, expected in (
            ("delimiter", 1 <= len(delimiter) <= 8, "1 to 8 characters, or 'tab'"),
            (
                "delimiter",
                not re.search('["\r\n\0\ud800-\udfff]', delimiter),
                "no quote or line end",
            ),
            (
                "quote",
                self.quote in (None, NONE, *{*string.punctuation} - {self.delimiter}),
                f"one punctuation character other than the delimiter, or '{NONE}'",
            ),
            ("decimal", self.decimal in (None, ".", ","), "'.' or ','"),
            ("multi_sep", self.multi_sep != "", "at least one character"),
            (
                "hash_bits",
                self.hash_bits in (None, *range(1, MAX_HASH_BITS + 1)),
                f"1 to {MAX_HASH_BITS} bits",
            ),
            ("trees", 0 <= (self.trees or 0) <= MAX_TREES, f"at most {MAX_TREES}"),
            ("min_count", self.min_count is None or self.min_count >= 1, "1 or more"),
            ("task", self.task in (None, *TASKS), " or ".join(TASKS)),
            (
                "encoding",
                _is_known_encoding(self.encoding or "utf-8"),
                "a name such as cp1252 or utf-16",
            ),
        ):
            if not is_valid:
                actual = quote_text(str(getattr(self, name)))
                raise UsageError(f"{format_setting(name)} takes {expected}, not {actual}")
        for names in self.cross:
            if not 1 < len(names) == len(set(map(normalize_column_name, names))):
                raise UsageError(
                    f"each {format_setting('cross')} joins two or more different columns, as in "
                    f"'a,b', not {quote_text(join_names(names))}"
                )
        for name in "label", "positive", "impressions", "hash_bits", "trees":
            if self.item and getattr(self, name):
                raise UsageError(
                    f"{format_setting('item')} names the item columns of a table of positive rows; "
                    f"leave out {format_setting(name)}"
                    + (
                        f", and give its column to {format_setting('ignore')}"
                        if name == "label"
                        else ""
                    )
                )
        if self.user is not None and self.label is not None:
            raise UsageError(
                f"{format_setting('user')} requires {format_setting('item')}, and excludes a label"
            )
        if self.positive and self.impressions:
            raise UsageError(
                f"with {format_setting('impressions')} the label is a count, which contradicts "
                + format_setting("positive")
            )

    @property
    def target_columns(self) -> list[str]:
        """The names of the label, weight and impressions columns that are set."""
        return [name for role in TARGET_ROLES if (name := getattr(self, role)) is not None]

    @property
    def named_columns(self) -> list[str]:
        keys = [name for name in (*self.item, self.user, self.time_column) if name]
        return self.target_columns + keys + [name for role in ROLES for name in getattr(self, role)]

    def _normalize_fields(self) -> None:
        """Convert values from Python callers: column numbers to strings, single names to tuples."""
        values = vars(self)  # writable, although the dataclass is frozen
        values.update({name: convert_to_builtin(value) for name, value in values.items()})
        if self.quote is not None and str(self.quote).lower() in ("", NONE):
            values["quote"] = NONE
        for name in (*TARGET_ROLES, "time_column", "user"):
            values[name] = None if values[name] is None else str(values[name])
        for name in (*ROLES, "positive", "item"):
            values[name] = _convert_to_strings(values[name])
        crosses = [self.cross] if isinstance(self.cross, str) else self.cross or ()
        values["cross"] = tuple(
            split_names(cross) if isinstance(cross, str) else _convert_to_strings(cross)
            for cross in crosses
        )
        for name in "delimiter", "multi_sep":
            values[name] = _unescape_separator(values[name])


def convert_to_builtin(value: Any) -> Any:
    """Convert a NumPy scalar or array, as scikit-learn's grids pass, to its Python equivalent."""
    return value.tolist() if type(value).__module__ == "numpy" else value


def split_names(text: str) -> tuple[str, ...]:
    """Split column names as a CSV row, in which a name with a comma is in double quotes."""
    rows = csv.reader([" ".join(text.split())], skipinitialspace=True)
    return tuple(name for row in rows for name in row if name)


def join_names(names: Iterable[str]) -> str:
    """Join column names into the text that `split_names` parses."""
    return ",".join(
        '"{}"'.format(name.replace('"', '""')) if {*name} & {*',"'} else name for name in names
    )


def _convert_to_strings(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    is_scalar = isinstance(value, str) or not hasattr(value, "__iter__")
    return tuple(map(str, [value] if is_scalar else value))


def _unescape_separator(separator: str | None) -> str | None:
    """Convert `tab` and escapes such as `\\t`, `\\x01` and `\\001` to the control character."""
    if separator and re.fullmatch(
        r"\\(t|x[01][0-9a-fA-F]|0[0-3][0-7]|u00[01][0-9a-fA-F])", separator
    ):
        return separator.encode().decode("unicode_escape")
    return "\t" if separator == "tab" else separator


def _is_known_encoding(name: str) -> bool:
    try:
        return "".encode(name) is not None
    except LookupError:
        return False


@lru_cache(1 << 16)
def normalize_column_name(name: str) -> str:
    """Return `name` in the form used for matching, which ignores case and extra whitespace."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_column(value: Any) -> bool:
    """Return whether `value` is a sequence of cells: a list, an array or a series."""
    is_sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return is_sized and not isinstance(value, str | bytes | Mapping)


def is_column_dict(data: Any) -> bool:
    """Return whether `data` is a dict with a sequence under every key."""
    return isinstance(data, Mapping) and len(data) > 0 and all(map(is_column, data.values()))


def get_records(data: Any) -> Sequence[Any]:
    """Return the rows if `data` is one row as a dict, or a list of such rows."""
    if isinstance(data, list | tuple):
        return data if data and isinstance(data[0], Mapping) else ()
    is_dict = isinstance(data, Mapping) and not hasattr(data, "shape")  # SciPy has such a matrix
    return [data] if is_dict and not is_column_dict(data) else ()


def is_table(data: object) -> bool:
    """Return whether `data` is a data frame, an Arrow stream or dicts. It imports nothing."""
    if get_records(data) or is_column_dict(data):
        return True
    data_type = type(data)
    libraries = {base.__module__.partition(".")[0] for base in data_type.__mro__}
    if libraries & {"pandas", "polars"}:
        return hasattr(data_type, "columns")
    is_stream = hasattr(data_type, "__arrow_c_stream__")
    return is_stream and (hasattr(data_type, "columns") or hasattr(data_type, "schema"))


def format_time(time: float, date_format: str) -> str:
    """Format `time`, in days since 1970, as a date, or as a number if `date_format` is empty."""
    if not date_format:
        return f"{time:g}"
    timestamp = datetime.datetime.fromordinal(719_163) + datetime.timedelta(time)  # 1970-01-01
    return timestamp.isoformat(" ", "minutes").removesuffix(" 00:00")
