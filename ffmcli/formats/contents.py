"""The contents of the binary and text formats: a JSON header and named arrays.

docs/formats.md describes them.
"""

import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from ffmcli.config import limits
from ffmcli.data.chunk import Entries
from ffmcli.data.features import Features
from ffmcli.errors import ModelFileError
from ffmcli.models.base.spec import ModelSpec
from ffmcli.models.base.tensors import Tensor
from ffmcli.models.record import TrainingRecord
from ffmcli.models.registry import check_spec, get_model_definition
from ffmcli.models.trained import TrainedModel
from ffmcli.system.resources import get_core_count
from ffmcli.system.threads import run_for_each

VERSION = 3  # always written; older versions are still read
FEATURE_ARRAYS = {
    "ids": np.uint64,
    "homes": np.int16,
    "counts": np.int64,
    "fields": np.uint64,
    "fallbacks": np.int32,
    "scales": np.float32,
}
OPTIONAL_ARRAYS = {
    "field_counts": np.int64,
    "numbers": np.int64,
    "number_rules": np.float32,
    "constants": np.int64,
    "constant_values": np.float32,
    "idle_days": np.float32,
    "rare_keys": np.uint64,
    "rare_counts": np.int64,
}
ITEM_ARRAYS = {
    "item_starts": np.int64,
    "item_fields": np.uint64,
    "item_ids": np.uint64,
    "item_values": np.float32,
}
# The attribute of `Features` for each file key that differs from it.
_ATTRIBUTES = {"homes": "field_of"}
STATE_NAMES = ("adagrad", "rowwise", "ftrl_n", "ftrl_z", "live")
_VALID_STATES: tuple[set[str], ...] = (set(), {"adagrad"}, {"ftrl_n", "ftrl_z"})


class StreamedArray(NamedTuple):
    """An array that is produced in chunks, so that a large one is never in memory twice."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    chunk_factories: Sequence[Callable[[], np.ndarray]]

    @classmethod
    def from_array(cls, name: str, array: np.ndarray) -> Self:
        return cls(name, array.dtype, array.shape, [lambda: array])


def encode_header(model: TrainedModel) -> bytes:
    header = {
        "format": "ffmcli",
        "version": VERSION,
        "design": model.spec.to_json(),
        "has_fields": model.features.has_fields,
        "ids_by_field": model.features.ids_by_field,
        "state": list(model.training_arrays),
        "record": model.record.to_json(),
        "schema": model.schema_json,
    }
    return json.dumps(header, separators=(",", ":")).encode()


def iter_arrays(model: TrainedModel) -> Iterator[StreamedArray]:
    retained_indices = _select_saved_features(model)
    features = model.features
    if len(retained_indices) < len(features):
        features = features.take_features(retained_indices)
    for name in FEATURE_ARRAYS:
        yield StreamedArray.from_array(name, getattr(features, _ATTRIBUTES.get(name, name)))
    for name in OPTIONAL_ARRAYS:
        if len(array := getattr(features, name)):
            yield StreamedArray.from_array(name, array)
    for name, array in zip(ITEM_ARRAYS, model.items or (), strict=False):
        yield StreamedArray.from_array(name, array)
    for name, tensor in model.layout.tensors.items():
        rows = retained_indices if tensor.indexed_by == "feature" else np.arange(tensor.row_count)
        if tensor.indexed_by == "hash":  # mostly zeros, so only the other rows are stored
            rows = np.concatenate(
                [_find_nonzero_rows(model, tensor, block) for block in tensor.split_rows()]
            )
            yield StreamedArray.from_array(f"{name}.rows", rows.astype(np.uint32))
        for suffix, array in _get_arrays_by_suffix(model, name).items():
            chunk_factories = [
                partial(tensor.read_rows, array, block) for block in tensor.split_rows(rows)
            ]
            shape = (len(rows), *tensor.shape[1:])
            yield StreamedArray(name + suffix, np.dtype(np.float32), shape, chunk_factories)


def _get_arrays_by_suffix(model: TrainedModel, tensor_name: str) -> dict[str, np.ndarray]:
    return {
        name and f".{name}": array for name, array in model.get_tensor_arrays(tensor_name).items()
    }


def _find_nonzero_rows(model: TrainedModel, tensor: Tensor, rows: np.ndarray) -> np.ndarray:
    return rows[tensor.read_rows(model.weights, rows).reshape(len(rows), -1).any(axis=1)]


def _select_saved_features(model: TrainedModel) -> np.ndarray:
    """Return the indices of the features to save.

    A feature whose weights L1 made zero is omitted if it then scores the same as an unseen id.
    """
    features, tensors = model.features, model.layout.tensors.values()
    if not model.is_sparse or any(tensor.indexed_by == "hash" for tensor in tensors):
        return np.arange(len(features))
    # An unseen id maps to its field's fallback, and adds at most 1 to a row's squared norm.
    is_retained = (features.fallbacks >= 0).any() & (
        (features.field_of < 0) | (features.fallbacks[features.first_fields] >= 0)
    )
    if model.spec.normalize and not (model.record.settings and model.record.settings.scale):
        is_retained[:] = True
    elif features.scales.any():
        field_indices = features.first_fields if features.has_fields else slice(None)
        is_retained |= features.scales[field_indices] > 0
    is_retained[features.numbers] = is_retained[features.constants] = True
    for tensor in (candidate for candidate in tensors if candidate.indexed_by == "feature"):
        for block in tensor.split_rows():
            is_retained[_find_nonzero_rows(model, tensor, block)] = True
    return np.flatnonzero(is_retained)


def check_version(version: object) -> None:
    if version not in range(1, VERSION + 1):
        raise ModelFileError(
            f"its format has version {version}, and this ffmcli reads up to {VERSION}. Upgrade it."
        )


def build_model(header_text: bytes, arrays: Mapping[str, Any], with_state: bool) -> TrainedModel:
    """Build a model from a file's header and `arrays`.

    All contents are validated here, because kernels do not check their input.
    """
    header = json.loads(header_text)
    check_version(header["version"])
    spec = ModelSpec.from_json(header["design"])
    check_spec(spec)
    record = TrainingRecord.from_json(header["record"])
    features = _read_features(header, arrays, record.row_count)
    state = [*header.get("linear_state", []), *header["state"]]  # 0.2.0 wrote two lists
    supports_rowwise = (
        get_model_definition(spec.model_type).supports_rowwise and spec.preset.has_linear_terms
    )
    if set(state) - {"live"} not in [
        *_VALID_STATES,
        {"adagrad", "rowwise"} if supports_rowwise else set(),
    ]:
        raise ValueError(f"the header lists an invalid optimizer state: {state}")

    model = TrainedModel.create_zeroed(spec, features, state if with_state else [])
    model.record, model.schema_json = record, header["schema"]
    model.unaveraged_weights = model.state.pop("live", None)
    if spec.loss.is_ranking:
        model.items = _read_items(model, arrays)
    _read_tensors(model, arrays)
    return model


def _read_features(header: dict[str, Any], arrays: Mapping[str, Any], row_count: int) -> Features:
    dtypes = FEATURE_ARRAYS | {
        name: dtype for name, dtype in OPTIONAL_ARRAYS.items() if name in arrays
    }
    feature_arrays = {name: arrays[name][:] for name in dtypes}
    for name, array in feature_arrays.items():
        if array.dtype != dtypes[name] or array.ndim != 1 + (name == "number_rules"):
            raise ValueError(f"array {name} cannot be {array.dtype} with shape {array.shape}")
    feature_arrays = {_ATTRIBUTES.get(name, name): array for name, array in feature_arrays.items()}
    features = Features(
        **feature_arrays,
        has_fields=bool(header["has_fields"]),
        ids_by_field=bool(header.get("ids_by_field")),
        rows=row_count,
    )
    features.validate()
    return features


def _read_tensors(model: TrainedModel, arrays: Mapping[str, Any]) -> None:
    """Copy the weights and the optimizer state from `arrays` into `model`, in parallel."""
    jobs = []
    for name, tensor in model.layout.tensors.items():
        rows = (
            arrays[f"{name}.rows"][:]
            if tensor.indexed_by == "hash"
            else np.arange(tensor.row_count)
        )
        if (
            rows.ndim != 1
            or rows.dtype.kind not in "iu"
            or not np.all((rows >= 0) & (rows < tensor.row_count))
        ):
            raise ValueError(f"array {name}.rows: expected indices below {tensor.row_count}")
        for suffix, array in _get_arrays_by_suffix(model, name).items():
            values, expected_shape = arrays[name + suffix], (len(rows), *tensor.shape[1:])
            if values.shape != expected_shape or values.dtype != np.float32:
                raise ValueError(
                    f"array {name}{suffix}: expected float32 with shape {expected_shape}, "
                    f"got {values.dtype} with shape {values.shape}"
                )
            jobs += [
                partial(_copy_block, tensor, array, values, block, rows)
                for block in tensor.split_rows(np.arange(len(rows)))
            ]
    run_for_each(operator.call, jobs, get_core_count())


def _read_items(model: TrainedModel, arrays: Mapping[str, Any]) -> Entries:
    items, schema = Entries._make(arrays[name][:] for name in ITEM_ARRAYS), model.schema
    lengths = np.diff(items.starts)
    if not (
        all(
            (array.dtype, array.ndim) == (dtype, 1)
            for array, dtype in zip(items, ITEM_ARRAYS.values(), strict=True)
        )
        and items.starts[0] == 0
        and items.starts[-1] == len(items.fields) == len(items.ids) == len(items.values)
        and 0 < lengths.min() <= lengths.max() <= limits.MAX_ROW_ENTRIES
        and np.isfinite(items.values).all()
        and schema
        and np.isin(items.fields, schema.item_fields).all()
        and np.array_equal(
            np.diff(items.filter_entries(items.fields == schema.item_key_field).starts), lengths > 0
        )
    ):
        raise ValueError("its items are not consistent with each other or with the schema")
    return items


def _copy_block(
    tensor: Tensor, array: np.ndarray, values: Any, block: np.ndarray, rows: np.ndarray
) -> None:
    tensor.write_rows(array, values[block[0] : block[-1] + 1], rows[block])
