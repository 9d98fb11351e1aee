"""The dense layout of libffm's and xLearn's files: a row for every id from 0 to the largest."""

import math
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from ffmcli.compat.presets import LIBFFM
from ffmcli.config.messages import format_setting
from ffmcli.data.features import Features
from ffmcli.errors import ModelFileError
from ffmcli.formats.lines import LineFormat, format_lines
from ffmcli.models.base.spec import ModelSpec
from ffmcli.models.base.tensors import StridedView, Tensor, copy_rows
from ffmcli.models.registry import check_spec
from ffmcli.models.trained import TrainedModel
from ffmcli.system.resources import format_size, get_core_count, get_memory_limit
from ffmcli.system.threads import map_ordered, run_for_each

_CHUNK_FLOATS = 1 << 18
_OptimizerState = Sequence[np.ndarray | None]


def pad_factors(factors: int) -> int:
    """Round `factors` up to a multiple of 4, as libffm and xLearn store them."""
    return -(-factors // 4) * 4


class RowLayout(NamedTuple):
    """The layout of one id's floats. Slot 0 is the weights, and later slots are optimizer state."""

    width: int
    offsets: np.ndarray  # of the weights
    slot_stride: int

    @classmethod
    def from_planar(cls, factors: int, slot_count: int, slot_width: int | None = None) -> Self:
        """Return the layout with all weights first, followed by each slot of state."""
        slot_width = slot_width or factors
        return cls(slot_count * slot_width, np.arange(factors), slot_width)

    @classmethod
    def from_interleaved(cls, field_count: int, factors: int, slot_count: int) -> Self:
        """Return the layout in which each group of 4 weights is followed by its state."""
        field_width, indices = pad_factors(factors) * slot_count, np.arange(factors)
        field_starts = field_width * np.arange(field_count)[:, None]
        offsets = field_starts + indices // 4 * 4 * slot_count + indices % 4
        return cls(field_count * field_width, offsets, 4)

    @classmethod
    def from_shape(cls, field_count: int, factors: int) -> Self:
        """Return the contiguous layout without state or padding."""
        width = field_count * factors
        return cls(width, np.arange(width).reshape(field_count, factors), 0)


def get_dense_shape(model: TrainedModel) -> tuple[int, int]:
    """Return libffm's n and m: the largest id plus 1, and the largest field plus 1."""
    width, field_runs = model.record.columns or (0, None)  # trailing columns may be all zeros
    id_count = int(model.features.ids.max(initial=0)) + 1
    field_count = int(model.features.fields.max()) + 1
    return max(id_count, width), max(field_count, max(field_runs[0]) + 1 if field_runs else 0)


def check_representable(model: TrainedModel, format_name: str, float_count: int) -> None:
    """Raise ModelFileError if a dense format cannot hold `model` in `float_count` floats."""
    features, (id_count, field_count) = model.features, get_dense_shape(model)
    for is_unsupported, description in (
        (
            model.schema_json is not None,
            "a table's encoding; train on the output of ffmcli convert",
        ),
        (features.ids_by_field, "ids that start again in each field; give each value its own"),
        (features.is_scaled, f"scaled values; train with {format_setting('scale', False)}"),
        (features.is_fallback.any(), f"shared ids; train without {format_setting('min_count')}"),
    ):
        if is_unsupported:
            raise ModelFileError(f"{format_name}'s format cannot hold {description}.")
    if max(id_count, field_count) >= 2**31 or 4 * float_count > get_memory_limit():
        raise ModelFileError(
            f"{format_name}'s format has weights for every id up to the largest ({id_count - 1:,}) "
            f"and every field up to the largest ({field_count - 1:,}), which takes "
            f"{format_size(4 * float_count)}. Use ffmcli train and its own format, which stores "
            f"only the {len(features):,} ids that occur."
        )


def allocate_model(
    spec: ModelSpec, id_count: int, field_count: int, state_names: Sequence[str]
) -> TrainedModel:
    """Return a model with zero weights. Only FFM uses `field_count`."""
    check_spec(spec)
    features = Features.create_dense(id_count, field_count if spec.model_type == "ffm" else None)
    features.validate()
    return TrainedModel.create_zeroed(spec, features, state_names)


def read_tensor(model: TrainedModel, name: str, floats: Any, layout: RowLayout) -> None:
    """Copy a file's `floats` into the tensor `name` of `model` and into its optimizer state."""
    tensor = model.layout.tensors[name]

    def read_chunk(ids: np.ndarray) -> None:
        chunk = floats[ids[0] * layout.width : (ids[-1] + 1) * layout.width]
        chunk, rows = np.require(chunk, None, ["C", "A", "W"]), ids - ids[0]
        for slot, array in enumerate([model.weights, *model.state.values()]):
            offsets = layout.offsets.ravel() + slot * layout.slot_stride
            copy_rows(StridedView(chunk, rows, layout.width, offsets), tensor.get_view(array, ids))

    run_for_each(read_chunk, tensor.split_rows(), get_core_count())


class DenseWriter:
    """A writer that densifies tensors in chunks, so the dense model is never in memory at once."""

    def __init__(self, model: TrainedModel, file: BinaryIO) -> None:
        self._model, self._file = model, file
        self._feature_by_id = np.full(get_dense_shape(model)[0], -1, np.int32)
        self._feature_by_id[model.features.ids.view(np.int64)] = np.arange(len(model.features))

    def write_floats(
        self, tensor: Tensor | None, layout: RowLayout, state: _OptimizerState
    ) -> None:
        """Write `tensor` and `state` as float32. Missing weights are 0, and missing state is 1."""
        self._write_chunks(tensor, layout, state, lambda _, floats: floats.data)

    def write_lines(
        self, tensor: Tensor | None, layout: RowLayout, line_format: LineFormat
    ) -> None:
        def format_chunk(first_id: int, floats: np.ndarray) -> memoryview:
            lines = floats.reshape(len(floats) * line_format.field_count, -1)
            return format_lines(
                lines, line_format, LIBFFM.significant_digits, first_id * line_format.field_count
            )

        self._write_chunks(tensor, layout, [], format_chunk)

    def _write_chunks(
        self,
        tensor: Tensor | None,
        layout: RowLayout,
        state: _OptimizerState,
        serialize: Callable[[int, np.ndarray], memoryview],
    ) -> None:
        """Write `serialize(first_id, rows)` for each chunk of ids, computed in parallel."""
        model, chunk_size = self._model, math.ceil(_CHUNK_FLOATS / layout.width)
        default_row = np.zeros(layout.width, np.float32)
        if state:
            default_row.reshape(-1, 1 + len(state), layout.slot_stride)[:, 1:] = 1
        by_field = layout.offsets.ndim == 2
        offsets = (layout.offsets[model.features.fields] if by_field else layout.offsets).ravel()

        def build_chunk(first_id: int) -> memoryview:
            features = self._feature_by_id[first_id : first_id + chunk_size]
            floats = np.tile(default_row, (len(features), 1))
            known_rows = np.flatnonzero(features >= 0)
            for slot, array in enumerate([model.weights, *state]):
                if tensor and array is not None:
                    target = StridedView(
                        floats.ravel(),
                        known_rows,
                        layout.width,
                        offsets + slot * layout.slot_stride,
                    )
                    copy_rows(tensor.get_view(array, features[known_rows]), target)
            return serialize(first_id, floats)

        for chunk in map_ordered(
            build_chunk, range(0, len(self._feature_by_id), chunk_size), get_core_count()
        ):
            self._file.write(chunk)
