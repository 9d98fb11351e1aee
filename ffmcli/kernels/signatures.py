"""The kernel signatures that typical jobs need, so that they can be compiled before their calls.

`make signatures` records them in `signatures.json`. A missing or stale record costs only time.
"""

import json
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from numba import types

SIGNATURES_PATH = Path(__file__).with_suffix(".json")


class Job(NamedTuple):
    """What selects the kernels of a training, as far as it is known before reading the data."""

    input_type: str
    model_settings: str


def list_records(job: Job) -> list[Any]:
    """Return the records of `job`, or if it has none those common to all jobs of its input type.

    A record is a kernel's name followed by its encoded argument types.
    """
    content = json.loads(SIGNATURES_PATH.read_bytes())
    jobs = content["jobs"].get(job.input_type, {"": []})
    index_lists = [jobs[job.model_settings]] if job.model_settings in jobs else [*jobs.values()]
    return [
        content["records"][index]
        for index in index_lists[0]
        if all(index in indices for indices in index_lists)
    ]


def encode_record(kernel: Any, signature: Any) -> list[Any]:
    return [_encode_name(kernel), *map(_encode_type, signature)]


def decode_record(record: list[Any]) -> tuple[Any, tuple[Any, ...]]:
    """Return the kernel and the signature of `record`."""
    return _decode_name(record[0]), tuple(map(_decode_type, record[1:]))


def _encode_name(definition: Any) -> str:
    return f"{definition.__module__}:{definition.__name__}"


def _decode_name(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(import_module(module), attribute)


def _encode_type(numba_type: Any) -> Any:
    """Encode a tuple as a list that starts with its class, and a scalar or an array as a string."""
    if isinstance(numba_type, types.BaseTuple):
        is_named = isinstance(numba_type, types.BaseNamedTuple)
        tuple_class = numba_type.instance_class if is_named else tuple
        return [_encode_name(tuple_class), *map(_encode_type, numba_type)]
    if isinstance(numba_type, types.Array):
        access = "rw" if numba_type.mutable else "r"
        return f"{_encode_type(numba_type.dtype)} {numba_type.ndim} {numba_type.layout} {access}"
    return "boolean" if numba_type == types.boolean else str(numba_type)


def _decode_type(encoded: Any) -> Any:
    if isinstance(encoded, list):
        members = [*map(_decode_type, encoded[1:])]
        return types.BaseTuple.from_types(members, _decode_name(encoded[0]))
    scalar, *array = encoded.split()
    if not array:
        return getattr(types, scalar)
    dimension_count, layout, access = array
    return types.Array(getattr(types, scalar), int(dimension_count), layout, access == "r")
