"""Detection of a file's type from its first bytes."""

import csv
import io
import json
import re
import struct
from collections.abc import Callable

from ffmcli.config import limits

MODEL, CHECKPOINT, SCHEMA, IMAGE = "a model", "a checkpoint", "a schema", "an image"
TABLE, SPARSE_ROWS, PREDICTIONS, VECTORS = "a table", "sparse rows", "predictions", "vectors"
ONNX = "an ONNX file"
# The header of the last output column. A user's table is unlikely to end with one of these.
RESULT_COLUMN_NAMES = {"prediction": "prediction", "score": "raw_score", "sign": "predicted_class"}
_RECOMMENDATION_COLUMNS = ["rank", "score"], ["list_rank", "list_score"]  # the last two columns
PARQUET_RESULT_KEY = "ffmcli.result_columns"  # footer key for the column names, as JSON

LIBFFM_HEADER = struct.Struct("<iiiB")  # n, m, k, normalisation
SIGNATURES = {
    "binary": re.compile(rb"PK\x03\x04"),
    "text": re.compile(rb"ffmcli model "),
    "libffm-text": re.compile(rb"n (\d+)\r?\nm (\d+)\r?\nk (\d+)\r?\nnormalization ([01])\r?\n"),
    "xlearn-text": re.compile(rb"bias: "),
    "xlearn": re.compile(
        rb"(?:\x06\0{7}(linear)|\x02\0{7}(fm)|\x03\0{7}(ffm))"
        rb"(?:\x0d\0{7}cross-entropy|\x07\0{7}(squared))"
    ),
}
_PREFIX_PATTERNS = {
    MODEL: rb"PK\x03\x04.{26}header\.npy",
    CHECKPOINT: rb"PK\x03\x04.{26}checkpoint\.npy",
    ONNX: rb"\x08.\x12\x06ffmcli",
    SCHEMA: rb'\s*\{\s*"format":\s*"ffmcli table schema"',
    IMAGE: rb"\x89PNG|%PDF|\xff\xd8\xff|RIFF....WEBP|(<\?xml.{0,300})?<svg",
    VECTORS: rb"feature\t(linear|latent|gates)[\t:\n]",
    TABLE: rb'PK\x03\x04|PAR1|ARROW1|\xd0\xcf\x11\xe0|\s*(\[\s*)?\{\s*"',
}
_NUMBER = r"([-+]?[\d.]+(e[-+]?\d+)?|nan)"
_SPARSE_ROW = re.compile(
    rf"((true|false|yes|no|{_NUMBER}(:\S+)?)[ \t,]+)?([\w.-]+:){{1,2}}{_NUMBER}(\s|,\d+:|$)",
    re.IGNORECASE,
)
_DELIMITER = re.compile(r"[\t;|\x01]|,(?! [a-z]+ )|::|\d +[-\d]")
_PREDICTION = re.compile(rf'(("([^"]|"")*"|[^,;\t]*),)?{_NUMBER}')
_PROBABILITY = re.compile(r"0\.0*[1-9]\d{4,6}|\d\.\d+e-\d+")

# Matches 99% of the fractions that `%.7g` writes: 6 or 7 significant digits, no trailing zero.
_SEVEN_DIGITS = re.compile(r"-?(0\.0*[1-9]\d{4,5}|[1-9](?=\d*\.)[\d.]{5,6})[1-9](e[-+]\d+)?")


def detect_model_format(prefix: bytes) -> str | None:
    """Return the model format of a file that starts with `prefix`, or None."""
    for file_format, signature in SIGNATURES.items():
        if signature.match(prefix):
            return file_format
    # libffm's binary format has no signature, but other files rarely have a plausible header.
    id_count, field_count, factors, normalize = LIBFFM_HEADER.unpack_from(prefix.ljust(13, b"\xff"))
    is_plausible = (
        id_count > 0
        and 0 < field_count < 1 << 24
        and 0 < factors <= limits.MAX_FACTORS
        and normalize < 2
    )
    return "libffm" if is_plausible else None


def get_file_type(file_format: str) -> str:
    """Return the type of the file that exporting a model in `file_format` writes."""
    return {"vectors": VECTORS, "onnx": ONNX}.get(file_format, MODEL)


def is_result_parquet(path: str) -> bool:
    """Return whether ffmcli wrote the Parquet file at `path`.

    Other tools copy metadata to derived tables, so the column names must match too.
    """
    import pyarrow.parquet

    try:
        with open(path, "rb") as file:
            footer = pyarrow.parquet.read_metadata(file)
        return (
            json.loads((footer.metadata or {})[PARQUET_RESULT_KEY.encode()]) == footer.schema.names
        )
    except (OSError, KeyError, ValueError, pyarrow.ArrowException):
        return False


def is_result_text(prefix: bytes, delimiter: str) -> bool:
    """Return whether `prefix` starts a result table, by its header or its last column's digits."""
    text = prefix.replace(b"\0", b"").decode("ascii", "ignore")
    rows = [row for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter) if row]
    rows = rows[: min(max(len(rows) - 1, 2), 200)]  # the last may be truncated
    if not rows or len(rows[0]) < 2:
        return False
    if not re.fullmatch(_NUMBER, rows[0][-1]):
        return _has_result_header(rows[0], rows[1:])
    matches = [bool(_SEVEN_DIGITS.fullmatch(row[-1])) for row in rows if row[-1] != "nan"]
    return len(rows[0]) <= 6 and sum(matches) > 0.7 * len(matches)


def _has_result_header(header: list[str], rows: list[list[str]]) -> bool:
    """Return whether `header` is that of predictions, recommendations or explanations."""
    if header[-1] in RESULT_COLUMN_NAMES.values() or header[-2:] in _RECOMMENDATION_COLUMNS:
        return True
    if "base" not in header:
        return False
    bases = {row[header.index("base")] for row in rows if len(row) == len(header)} - {"nan"}
    return len(bases) == 1 and bool(re.fullmatch(r"-?\d+\.\d{4,}(e-\d+)?", bases.pop()))


def _are_result_lines(lines: list[str]) -> bool:
    """Return whether `lines` are explanations, recommendations or keyed predictions."""
    header, *rows = csv.reader(lines)
    if _has_result_header(header, rows):
        return True
    rows = [row for row in (header, *rows) if row[-1] != "nan"]
    is_probability = [len(row) <= 6 and bool(_PROBABILITY.fullmatch(row[-1])) for row in rows]
    return bool(re.fullmatch(_NUMBER, header[-1])) and sum(is_probability) > 0.9 * len(rows)


def detect_file_type(prefix: bytes) -> str | None:
    """Return the type of a file that starts with `prefix`, or None if it is ambiguous."""
    for file_type, pattern in _PREFIX_PATTERNS.items():
        if re.match(pattern, prefix, re.DOTALL):
            return file_type
    if detect_model_format(prefix):
        return MODEL
    text = prefix.replace(b"\0", b"").decode("ascii", "ignore")  # also handles UTF-16
    lines = [line.strip() for line in text.splitlines()[:200] if line.strip("# \t")]
    lines = [line for line in lines[: max(len(lines) - 1, 2)] if not line.startswith("# ")]
    if not lines or re.search("[\x03-\x08\x0e-\x19]", text):
        return None
    # A time such as 12:30 resembles a sparse entry, so a header takes precedence.
    has_header = _DELIMITER.search(lines[0]) and not _SPARSE_ROW.match(lines[0])
    if not has_header and _is_majority_match(_SPARSE_ROW.match, lines):
        return SPARSE_ROWS
    if all(map(_PREDICTION.fullmatch, lines)) or _are_result_lines(lines):
        return PREDICTIONS
    return TABLE if len(lines) > 1 and _is_majority_match(_DELIMITER.search, lines) else None


def _is_majority_match(predicate: Callable[[str], object], lines: list[str]) -> bool:
    return 2 * len([*filter(predicate, lines)]) > len(lines)
