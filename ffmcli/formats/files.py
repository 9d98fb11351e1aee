"""Reading a model file in a detected format, and writing one in a named format."""

import io
import os
import struct
import tokenize
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO

from ffmcli.compat.formats import libffm, xlearn
from ffmcli.config.messages import escape_unprintable, format_setting, log_info
from ffmcli.config.settings import FORMATS
from ffmcli.errors import DataError, FfmError, ModelFileError, UsageError
from ffmcli.formats import binary, onnx, text, vectors
from ffmcli.formats.lines import PADDING
from ffmcli.losses.registry import SQUARED_LOSS
from ffmcli.models.base.tensors import is_all_finite
from ffmcli.models.trained import TrainedModel
from ffmcli.system.file_types import ONNX, detect_file_type, detect_model_format
from ffmcli.system.inputs import InputStream, get_display_name, open_input
from ffmcli.system.outputs import open_output
from ffmcli.system.random_access import RandomAccessFile

_TEXT_READERS: dict[str, Callable[[bytes, bool], TrainedModel]] = {
    "text": text.read_model,
    "libffm-text": lambda content, _: libffm.read_text(content),
    "xlearn-text": lambda content, _: xlearn.read_text(content),
}
_BINARY_READERS = {
    "binary": binary.read_model,
    "libffm": libffm.read_binary,
    "xlearn": xlearn.read_binary,
}
# Each format's check, which raises ModelFileError for a model that it cannot hold, and its writer.
_WRITERS: dict[
    str, tuple[Callable[[TrainedModel], None] | None, Callable[[TrainedModel, BinaryIO], None]]
] = {
    "binary": (None, binary.write_model),
    "text": (None, text.write_model),
    "libffm": (libffm.check_exportable, libffm.write_binary),
    "libffm-text": (libffm.check_exportable, libffm.write_text),
    "xlearn": (xlearn.check_exportable, xlearn.write_binary),
    "xlearn-text": (xlearn.check_exportable, xlearn.write_text),
    "vectors": (vectors.check_model, vectors.write_model),
    "onnx": (onnx.check_model, onnx.write_model),
}
_ASSUMPTIONS = {
    "task": f"a binary task (else give {format_setting('task', SQUARED_LOSS.task)})",
    "normalize": f"normalised rows (else give {format_setting('normalize', False)})",
}
_MALFORMED_FILE_ERRORS = (
    *(ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError),
    *(NotImplementedError, SyntaxError, struct.error, tokenize.TokenError, zipfile.BadZipFile),
)


def check_format(model: TrainedModel, file_format: str) -> None:
    """Raise an error if `file_format` is unknown or cannot represent `model`."""
    if file_format not in FORMATS:
        raise UsageError(f"the format must be one of {', '.join(FORMATS)}")
    if reason := _get_rejection_reason(model, file_format):
        supported_formats = [
            candidate for candidate in FORMATS if not _get_rejection_reason(model, candidate)
        ]
        raise ModelFileError(f"{reason} These formats can hold it: {', '.join(supported_formats)}.")


def _get_rejection_reason(model: TrainedModel, file_format: str) -> str | None:
    try:
        if check_model := _WRITERS[file_format][0]:
            check_model(model)
    except ModelFileError as error:
        return error.message
    return None


def write_model(
    model: TrainedModel, path: str, file_format: str, permission_template: str | None = None
) -> None:
    check_format(model, file_format)
    with open_output(path, permission_template) as file:
        _WRITERS[file_format][1](model, file)


def read_model(
    path: str, with_state: bool = False, lenient: bool = False, **spec_hints: Any
) -> TrainedModel:
    """Read the model at `path`, with its optimizer state if `with_state` is set.

    `spec_hints` supplies `task` and `normalize` for xLearn files, which may not record them. A hint
    that contradicts the file raises UsageError, or is ignored if `lenient` is set.
    """
    name = get_display_name(path)
    try:
        with _detect_modification(path), open_input(path) as stream:
            file_format = _detect_format(stream.peek(80, blocking=True))
            model = _read_stream(stream, file_format, with_state)
        accumulators = (
            model.state[key] for key in model.state.keys() & {"adagrad", "rowwise", "ftrl_n"}
        )
        if any(array.min() < 0 for array in accumulators):
            raise ValueError("its optimizer state has negative sums of squares")
        if not all(map(is_all_finite, (model.weights, *model.training_arrays.values()))):
            raise ValueError("it holds NaN or infinite weights, as after a training that diverged")
    except DataError:
        raise
    except FfmError as error:
        raise ModelFileError(f"{name}: {error.message}") from None
    except _MALFORMED_FILE_ERRORS as error:
        detail = escape_unprintable(str(error))[:200]
        raise ModelFileError(f"{name}: the model is truncated or damaged: {detail}") from error

    unrecorded_keys = xlearn.get_unrecorded_keys(model.spec, file_format)
    user_values = {key: value for key, value in spec_hints.items() if value is not None}
    for key in user_values.keys() - unrecorded_keys:
        if (value := user_values.pop(key)) != getattr(model.spec, key) and not lenient:
            raise UsageError(
                f"{format_setting(key, value)} contradicts {name}, which records its training"
            )
    if assumed_keys := sorted(unrecorded_keys - user_values.keys()):
        assumptions = " and ".join(_ASSUMPTIONS[key] for key in assumed_keys)
        log_info(f"{name} is in an xLearn format that omits settings; assuming {assumptions}.")
    return replace(model, spec=replace(model.spec, **user_values))


@contextmanager
def _detect_modification(path: str) -> Iterator[None]:
    """Raise ModelFileError if the file at `path` is modified in place within the block.

    Replacing the file by a rename is safe, as the open file stays intact.
    """
    initial_stat = os.stat(path) if os.path.isfile(path) else None
    try:
        yield
    finally:
        with suppress(OSError):
            if initial_stat and _is_modified(initial_stat, os.stat(path)):
                raise ModelFileError(
                    "it changed while it was being read. To replace a model that is in use, "
                    "copy the new file to a temporary name and rename it."
                )


def _is_modified(before: os.stat_result, after: os.stat_result) -> bool:
    is_changed = (before.st_mtime_ns, before.st_size) != (after.st_mtime_ns, after.st_size)
    return is_changed and os.path.samestat(before, after)


def _detect_format(prefix: bytes) -> str:
    """Return the format of the model file that starts with `prefix`, or raise ModelFileError."""
    if file_format := detect_model_format(prefix):
        return file_format
    hint = "" if prefix else ": it is empty"
    if detect_file_type(prefix) == ONNX:
        hint = ". It is an ONNX file, which onnxruntime runs."
    elif prefix.isascii() and (b":" in prefix or b"," in prefix):
        hint = ". It looks like data: check the order of the arguments."
    raise ModelFileError(f"it is not a model of ffmcli, libffm or xLearn{hint}")


def _read_stream(stream: InputStream, file_format: str, with_state: bool) -> TrainedModel:
    if file_format in _TEXT_READERS:
        return _TEXT_READERS[file_format](stream.readall() + PADDING, with_state)
    file = stream.open_random_access() or RandomAccessFile(io.BytesIO(stream.readall()))
    return _BINARY_READERS[file_format](file, with_state)
