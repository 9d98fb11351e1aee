"""Inferring a column's field type from a sample. Its values take precedence over its name."""

import re
from itertools import compress

import numpy as np
import pyarrow as pa

from ffmcli.config.messages import quote_text
from ffmcli.tables.encode.schema import LISTS_ADVICE
from ffmcli.tables.fields.base import Field
from ffmcli.tables.fields.categorical import CategoricalField
from ffmcli.tables.fields.column_spec import ColumnSpec
from ffmcli.tables.fields.date import BinnedDateField, DateField
from ffmcli.tables.fields.lists import ListField, VectorField
from ffmcli.tables.fields.numeric import BinnedField, NumericField
from ffmcli.tables.fields.parsing import dates
from ffmcli.tables.fields.vocabulary import Vocabulary
from ffmcli.tables.fit.bins import (
    compute_separating_edges,
    find_edges,
    find_entry_scales,
    find_scale,
)
from ffmcli.tables.fit.date_detection import (
    detect_numeric_format,
    detect_text_formats,
    find_utc_offsets,
)
from ffmcli.tables.fit.list_detection import find_list, read_declared_list
from ffmcli.tables.fit.sample import (
    LabeledSample,
    compute_row_fraction,
    count_sorted_numbers,
    count_value_rows,
)
from ffmcli.tables.read import arrow
from ffmcli.tables.read.cells import Cells, Values

LOW_CARDINALITY_LIMIT = 32
_DOUBLE_DIGITS = 17  # a number with more digits was never a float64
_MIN_BINS, _MAX_BINS = 10, 64
_ROWS_PER_BIN = 70  # a table that cannot fill _MIN_BINS such bins gets fewer, but at least six
_MIN_UNIQUE_ROWS = 30  # fewer rows may all differ by chance
_MIN_ROWS_PER_DAY = 30  # with fewer, days are binned
_MIN_ROWS_FOR_QUARTER_HOURS = 100_000

_ENTITY_NAMES = (
    "user|item|movie|customer|client|product|store|shop|account|session|device|ad|app|site|"
    "publisher|advertiser|creative|category|merchant|seller|order|channel|ip|os|row"
)
_CODE_NAME = re.compile(
    rf"({_ENTITY_NAMES})|id .*|(.* )?(({_ENTITY_NAMES}|u)?ids?|(zip|post|postal)?code|"
    r"zip|key|hash|sku|isbn|phone|no|nr|idx|fips|plz)"
)
_ROW_NAME = re.compile(r"(.* )?id|row|index")
_MEASURE_NAME = re.compile(
    r"\b(age|amount|area|balance|byte|cost|count|cnt|days|distance|duration|income|length|minutes|"
    r"lead time|latency|nights|tenure|"
    r"n|num|population|price|qty|quantity|revenue|salary|score|seconds|size|sum|total|views|weight|"
    r"year)s?\b"
)
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def infer_fields(
    column: str, role: str | None, sample: LabeledSample, is_hashed: bool = False
) -> tuple[list[Field], str]:
    """Return the fields for `column` and a remark, which gives the reason if there are none."""
    if role:
        return [_build_declared_field(column, role, sample)], ""
    cells = sample.block.get_cells(column)
    if cells.values.is_missing.all() and column.startswith("Unnamed: "):
        return [], "it has no name and no values"
    if _is_index(column, cells):
        return [], "it is a data frame's index"
    if arrow.is_list_like(sample.get_type(column)):
        return [_build_declared_field(column, "multi", sample)], ""
    name = split_column_name(column)
    date_formats = detect_date_formats(name, cells)
    if len(date_formats) == 1:
        return _build_date_fields(column, date_formats[0], sample), f"dates, {date_formats[0]}"
    if date_formats:
        remark = "dates, but nothing shows whether the day or the month comes first"
        return _infer_categorical(column, name, sample, is_hashed, remark)
    list_spec, is_certain = find_list(column, sample)
    if list_spec and is_certain:
        return [_build_list_field(list_spec, sample)], ""
    remark = ""
    if list_spec:
        remark = f"if these are lists split at {quote_text(list_spec.separator)}, {LISTS_ADVICE}"
    spec = _infer_number_spec(column, sample)
    if _is_measure(name, spec.get_cells(sample.block)[0], sample):
        return [_build_binned_field(spec, sample)], remark
    return _infer_categorical(column, name, sample, is_hashed, remark)


def split_column_name(column: str) -> str:
    """Return the words of a column name, in lower case and separated by spaces."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", column).lower().strip()


def _build_declared_field(column: str, role: str, sample: LabeledSample) -> Field:
    if role == "multi":
        return _build_list_field(read_declared_list(column, sample), sample)
    if role == "categorical":
        return CategoricalField(_infer_code_spec(column, sample))
    if role == "numeric" and (list_spec := find_list(column, sample)[0]) and list_spec.pairing:
        return _build_list_field(list_spec, sample)
    spec = _infer_number_spec(column, sample)
    if role == "binned":
        return _build_binned_field(spec, sample)
    numbers, counts = count_sorted_numbers(spec.get_cells(sample.block)[0].values)
    return NumericField(spec, scale=find_scale(numbers, counts))


def _infer_categorical(
    column: str, name: str, sample: LabeledSample, is_hashed: bool, remark: str
) -> tuple[list[Field], str]:
    values, row_count = sample.block.get_cells(column).values, len(sample.block)
    counts = count_value_rows(values)
    if row_count >= _MIN_UNIQUE_ROWS and len(counts) == row_count:
        return [], "; ".join(filter(None, ["it differs in every row", remark]))
    spec, numbers = _infer_code_spec(column, sample), count_sorted_numbers(values)[0]
    is_ordered = (
        1 < len(numbers) <= LOW_CARDINALITY_LIMIT
        and _is_mostly_numbers(values, numbers)
        and not (spec.number_style or _CODE_NAME.fullmatch(name) or _is_written_as_code(values))
    )
    if is_ordered and is_hashed:  # hashing keeps no vocabulary in which to find the nearest number
        edges = compute_separating_edges(numbers)
        return [BinnedField(spec, vocabulary=_collect_text_values(values), edges=edges)], remark
    min_count = _choose_min_count(counts, row_count, sample)
    return [CategoricalField(spec, min_count=min_count, is_ordered=is_ordered)], remark


def _choose_min_count(counts: np.ndarray, entry_count: int, sample: LabeledSample) -> int:
    is_mostly_unique = np.sum(counts == 1) > 0.9 * entry_count
    return 2 if is_mostly_unique and sample.table_row_count >= 1000 else 1


def _build_list_field(spec: ColumnSpec, sample: LabeledSample) -> Field:
    items = spec.get_items(sample.block)
    if spec.pairing:
        return VectorField(spec, entry_scales=find_entry_scales(items))
    min_count = _choose_min_count(
        count_value_rows(items.cells.values), len(items.cells.codes), sample
    )
    return ListField(spec, min_count=min_count)


def _build_binned_field(
    spec: ColumnSpec, sample: LabeledSample, field_type: type[BinnedField] = BinnedField
) -> Field:
    cells, _ = spec.get_cells(sample.block)
    numbers, counts = count_sorted_numbers(cells.values)
    bin_count = min(sample.table_row_count ** (1 / 3) / 2, _MAX_BINS)
    if sample.has_discontinuous_labels(numbers, cells, is_strict=False):
        bin_count, counts = 4 * bin_count, counts * (sample.table_row_count / len(sample.block))
    edges = find_edges(
        numbers,
        counts,
        max(bin_count, min(max(sample.table_row_count // _ROWS_PER_BIN, 6), _MIN_BINS)),
    )
    if sample.get_type(spec.column) == pa.float16():
        edges = _align_float16_edges(edges, numbers)
    return field_type(spec, vocabulary=_collect_text_values(cells.values), edges=edges)


def _align_float16_edges(edges: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Move `edges` so that the decimal forms of a float16, such as 0.1 and 0.09998, share a bin."""
    upper = numbers[np.searchsorted(numbers, edges)].astype(np.float16)
    return np.unique(upper.astype(float) / 2 + np.nextafter(upper, -np.inf).astype(float) / 2)


def _collect_text_values(values: Values) -> Vocabulary:
    is_text = np.isnan(values.numbers) & ~values.is_missing
    texts = dict.fromkeys(compress(values.decode_texts(), is_text) if is_text.any() else ())
    return Vocabulary("".join(f"{text}\n" for text in texts))


def _infer_number_spec(column: str, sample: LabeledSample) -> ColumnSpec:
    """Return the column's spec, with the ledger style if some numbers end in a minus sign."""
    text = sample.block.get_cells(column).values.text.tobytes()
    is_ledger = b"-\n" in text and re.search(rb"^[\d.,' ]+-$", text, re.MULTILINE)
    return ColumnSpec(column, number_style="ledger" if is_ledger else "")


def _infer_code_spec(column: str, sample: LabeledSample) -> ColumnSpec:
    """Return the column's spec, with the codes style if it has values such as 1.1 and 1.10."""
    values = sample.block.get_cells(column).values
    keys = values.keys[~np.isnan(values.numbers)]
    if len(np.unique(keys)) == len(keys):
        return ColumnSpec(column)
    codes = sample.block.get_cells(column, "codes").values
    has_more_codes = len(count_value_rows(codes)) > len(count_value_rows(values))
    return ColumnSpec(column, number_style="codes" if has_more_codes else "")


def _is_index(column: str, cells: Cells) -> bool:
    """Return whether `column` is a pandas or R row index. Merged frames can have two."""
    if column not in ("Unnamed: 0", "Unnamed: 0.1"):
        return bool(_PANDAS_INDEX.fullmatch(column))
    numbers = cells.values.numbers
    return bool(((numbers >= 0) & (numbers == np.floor(numbers))).all())


def _is_mostly_numbers(values: Values, numbers: np.ndarray) -> bool:
    is_number = ~np.isnan(values.numbers)
    text_count = np.sum(~is_number & ~values.is_missing)
    return bool(compute_row_fraction(values, is_number) >= 0.98 or 10 * text_count <= len(numbers))


def _is_written_as_code(values: Values, digits: int = 9) -> bool:
    """Return whether some number has a leading zero or over 15 digits, or all have `digits`."""
    is_number = ~np.isnan(values.numbers)
    leading_zeros = (values.text[values.starts[:-1]] == ord("0")) & (values.lengths > 1)
    lengths = values.lengths[is_number]
    return bool((leading_zeros & is_number).any() or lengths.min() >= digits or lengths.max() > 15)


def _is_measure(name: str, cells: Cells, sample: LabeledSample) -> bool:
    """Return whether the cells are numbers with a meaningful order, unlike ids."""
    values = cells.values
    numbers, counts = count_sorted_numbers(values)
    if not len(numbers) or not _is_mostly_numbers(values, numbers):
        return False
    row_count, span = counts.sum(), numbers[-1] - numbers[0] + 1
    has_code_name = bool(_CODE_NAME.fullmatch(name))
    if (numbers % 1).any():  # some codes have a point, such as those of diagnoses
        is_id = (is_id_name(name) and numbers[0] > 1e6) or _count_digits(values) > _DOUBLE_DIGITS
        if is_id and len(numbers) <= row_count / 2:
            return False
        is_repeated = has_code_name and len(numbers) < row_count / 10
        return not is_repeated or sample.has_trend(numbers, cells)
    if len(numbers) <= min(LOW_CARDINALITY_LIMIT, row_count / 2):
        return False
    if is_measure_name(name):
        return True
    # Values that rarely repeat are useless as categories, unless the table is far larger.
    if len(numbers) == row_count or (
        len(numbers) > 0.9 * row_count and sample.table_row_count < 4 * row_count
    ):
        return _is_high_cardinality_measure(name, cells, sample)
    if has_code_name or _is_written_as_code(values):
        return False
    if numbers[0] < -1 or counts.max() > row_count / 2:
        return True
    if sample.has_discontinuous_labels(numbers, cells, is_strict=True):
        return False
    # Ids fill their range, or differ in frequency from their neighbors. Noise alone gives 0.5.
    roughness = np.minimum(np.diff(np.sqrt(counts)) ** 2, 4).mean()
    looks_like_ids = len(numbers) > 100 and (len(numbers) > 0.9 * span or roughness > 1.2)
    return not looks_like_ids or sample.has_trend(numbers, cells)


def is_id_name(name: str) -> bool:
    """Return whether the words of a column's name say that it holds ids."""
    return bool(re.search(r"\b(id|uid|uuid|guid)\b", name))


def is_measure_name(name: str) -> bool:
    return bool(_MEASURE_NAME.search(name)) and not _CODE_NAME.fullmatch(name)


def _count_digits(values: Values) -> float:
    """Return the median count of significant digits among some of the values."""
    texts = values.text[:2000].tobytes().split(b"\n")[:-1]
    return float(np.median([len(text.replace(b".", b"").lstrip(b"-0")) for text in texts] or [0]))


def _is_high_cardinality_measure(name: str, cells: Cells, sample: LabeledSample) -> bool:
    """Decide `_is_measure` for integers that are nearly all distinct."""
    numbers, counts = count_sorted_numbers(cells.values)
    row_count, span = counts.sum(), numbers[-1] - numbers[0] + 1
    if _is_written_as_code(cells.values, digits=16):
        return False
    if row_count < _MIN_UNIQUE_ROWS:
        return not (_CODE_NAME.fullmatch(name) or _is_written_as_code(cells.values))
    # Measures this dense would have duplicates by chance, so these are row numbers.
    is_row_counter = len(numbers) == row_count and row_count * row_count >= 10 * span
    if not (is_row_counter or _CODE_NAME.fullmatch(name)):
        return True
    is_in_order = abs(np.nanmean(np.sign(np.diff(cells.values.numbers[cells.codes])))) > 0.9
    is_row_id = is_in_order or (is_row_counter and _ROW_NAME.fullmatch(name))
    return not is_row_id and sample.has_trend(numbers, cells)


def detect_date_formats(name: str, cells: Cells) -> list[str]:
    if compute_row_fraction(cells.values, ~np.isnan(cells.values.numbers)) < 0.5:
        return detect_text_formats(cells.values)
    if _CODE_NAME.fullmatch(name) or _MEASURE_NAME.search(name):
        return []
    return [date_format] if (date_format := detect_numeric_format(name, cells)) else []


def _build_date_fields(column: str, date_format: str, sample: LabeledSample) -> list[Field]:
    """Return fields for the day, the weekday, the month if over a year passes, and any time."""
    values = sample.block.get_cells(column).values
    days, hours = dates.parse_datetimes(values, date_format)
    days = np.unique(days[~np.isnan(days)])
    has_component = {
        "day": len(days) > 0,
        "weekday": len(days) > 0,
        "month": len(days) > 0 and days[-1] - days[0] > 366,
        "hour": (hours >= 1).any() or "hh" in date_format or not len(days),
        "quarter_hour": sample.table_row_count >= _MIN_ROWS_FOR_QUARTER_HOURS
        and np.mean(hours % 1 > 0) > 0.2,
    }
    spec = ColumnSpec(
        column, date_format=date_format, utc_offsets=find_utc_offsets(values, date_format)
    )
    specs = [spec._replace(date_component=name) for name in dates.COMPONENTS if has_component[name]]
    fields = list[Field](map(DateField, specs))
    if len(days) > max(LOW_CARDINALITY_LIMIT, sample.table_row_count / _MIN_ROWS_PER_DAY):
        fields[0] = _build_binned_field(specs[0], sample, BinnedDateField)
    return fields
