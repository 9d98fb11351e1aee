"""The file format and the compression that an output's name requests."""

import os
from typing import Literal

from ffmcli.errors import UsageError

FileFormat = Literal["csv", "tsv", "parquet"]

_CODECS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".zst": "zstd",
    ".zstd": "zstd",
}
_FILE_FORMATS: dict[str, FileFormat] = {
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
}
_UNSUPPORTED_EXTENSIONS = frozenset(
    """
    .xlsx .xlsm .xlsb .xls .ods .feather .arrow .arrows .ipc .orc .avro .json .jsonl .ndjson
    .npy .npz .pkl .pickle .joblib .h5 .hdf .hdf5 .mat .rds .rdata .dta .sav .sas7bdat .pt
    .safetensors .tfrecord .db .sqlite .sqlite3 .duckdb
    .zip .7z .rar .tar .tgz .tbz2 .txz .lz4 .lzma .lzo .br .snappy .z
    """.split()  # noqa: SIM905
)


def _split_extensions(path: str) -> tuple[str, str]:
    """Return the format's extension and the codec's, in lower case. Either may be empty."""
    stem, extension = os.path.splitext(path.lower())
    return (os.path.splitext(stem)[1], extension) if extension in _CODECS else (extension, "")


def get_codec(path: str) -> str | None:
    return _CODECS.get(_split_extensions(path)[1])


def get_file_format(path: str) -> FileFormat:
    return _FILE_FORMATS.get(_split_extensions(path)[0], "csv")


def get_delimiter(path: str) -> str:
    return "\t" if get_file_format(path) == "tsv" else ","


def check_extension(path: str, allow_parquet: bool) -> None:
    """Raise if `path` names a format other than text, compressed text or, if allowed, Parquet."""
    extension, codec_extension = _split_extensions(path)
    is_unsupported = extension in _UNSUPPORTED_EXTENSIONS or extension in _CODECS
    if get_file_format(path) == "parquet":
        is_unsupported = not allow_parquet or bool(codec_extension)
    if is_unsupported:
        choices = ".csv, .tsv or .parquet" if allow_parquet else ".ffm or .txt"
        raise UsageError(
            f"cannot write {path}: {extension}{codec_extension} is not a supported format for this "
            f"output. Use {choices}; text is compressed if .gz, .bz2, .xz or .zst follows."
        )
