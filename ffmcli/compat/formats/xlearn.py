"""xLearn's binary model and its TXT model."""

import struct
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from ffmcli.compat.formats import dense
from ffmcli.compat.formats.dense import DenseWriter, RowLayout, pad_factors
from ffmcli.compat.presets import XLEARN
from ffmcli.config.messages import format_setting, log_info, warn
from ffmcli.errors import ModelFileError
from ffmcli.formats.lines import PADDING, LineFormat, read_lines
from ffmcli.formats.stored import StoredArray
from ffmcli.models.base.spec import ModelSpec
from ffmcli.models.base.tensors import Tensor
from ffmcli.models.trained import TrainedModel
from ffmcli.system.file_types import SIGNATURES
from ffmcli.system.random_access import RandomAccessFile

_NO_NORM_TRAILER = b"no-norm\n"  # ffmcli's extension after the weights, which xLearn ignores
_SIZE_HEADER = struct.Struct("<5I")  # n, m, k, slot count, n * slot count
_STATE_NAMES = {1: [], 2: ["adagrad"], 3: ["ftrl_n", "ftrl_z"]}  # by slot count
_LOSS_NAMES = {"binary": "cross-entropy", "regression": "squared"}  # by task
_LINEAR_LINE_FORMAT = LineFormat.from_template("i_J: ")


def check_exportable(model: TrainedModel) -> None:
    """Raise ModelFileError if xLearn's format cannot hold `model`."""
    spec, (id_count, field_count) = model.spec, dense.get_dense_shape(model)
    if spec.model_type not in (XLEARN.supported_models or ()):
        raise ModelFileError(f"xLearn's format holds lr, fm and ffm models, not {spec.model_type}.")
    if spec.task not in _LOSS_NAMES:
        raise ModelFileError(f"xLearn's format has no loss for the task {spec.task}.")
    vector_count = id_count * (field_count if _get_export_type(spec) == "ffm" else 1)
    slot_count = 1 + len(model.state.keys() - {"rowwise"})
    float_count = vector_count * pad_factors(spec.factors or 1) * slot_count
    dense.check_representable(model, "xLearn", float_count)
    if float_count >= 2**32:
        raise ModelFileError("xLearn's format holds at most 2^32 numbers. Use ffmcli train.")


def _get_export_type(spec: ModelSpec) -> str:
    """Return the xLearn model type that reproduces the scores of `spec`.

    xLearn never normalizes a linear model, and normalizes FM's pairs twice. So a normalized lr is
    exported as an fm with zero vectors, and a normalized fm as an ffm with repeated vectors.
    """
    if spec.normalize and spec.preset is not XLEARN:
        return "fm" if spec.model_type == "lr" else "ffm"
    return spec.model_type


def _prepare_export(model: TrainedModel) -> tuple[TrainedModel, str, Tensor | None]:
    """Return `model` without label scaling, its export type, and its latent tensor in that type."""
    spec, model_type = model.spec, _get_export_type(model.spec)
    if model_type != spec.model_type:
        log_info(
            f"Writing this {spec.model_type} model as xLearn's {model_type}, to keep its scores."
        )
    if (spec.label_mean, spec.label_scale) != (0, 1):
        bias_section, _, latent_section = model.layout.sections
        weights = model.weights * np.float32(spec.label_scale)
        weights[latent_section] /= np.float32(spec.label_scale**0.5)
        weights[bias_section.start] += spec.label_mean
        model = replace(model, weights=weights, state={})
    latent = model.layout.tensors.get("latent")
    if latent and model_type != spec.model_type:
        latent = replace(latent, offsets=np.tile(latent.offsets, (len(model.features.fields), 1)))
    return model, model_type, latent


def _build_latent_layout(
    model_type: str, field_count: int, factors: int, slot_count: int
) -> RowLayout:
    if model_type == "ffm":
        return RowLayout.from_interleaved(field_count, factors, slot_count)
    return RowLayout.from_planar(factors, slot_count, pad_factors(factors))


def write_binary(model: TrainedModel, file: BinaryIO) -> None:
    model, model_type, latent = _prepare_export(model)
    (id_count, field_count), factors = dense.get_dense_shape(model), model.spec.factors or 4
    state = list(model.expand_state().values())
    slot_count = 1 + len(state)
    layout = _build_latent_layout(model_type, field_count, factors, slot_count)
    for name in model_type.replace("lr", "linear"), _LOSS_NAMES[model.spec.task]:
        file.write(struct.pack("<Q", len(name)) + name.encode())
    sizes = id_count, field_count * (model_type == "ffm"), factors, slot_count
    file.write(_SIZE_HEADER.pack(*sizes, id_count * slot_count))
    if model_type != "lr":
        file.write(struct.pack("<I", id_count * layout.width))
    writer, linear = DenseWriter(model, file), model.layout.tensors.get("linear")
    writer.write_floats(linear, RowLayout.from_planar(1, slot_count), state)
    bias_index = model.layout.sections[0].start
    file.write(np.array([array[bias_index] for array in (model.weights, *state)], np.float32).data)
    if model_type != "lr":
        writer.write_floats(latent, layout, state)
        file.write(b"" if model.spec.normalize else _NO_NORM_TRAILER)


def write_text(model: TrainedModel, file: BinaryIO) -> None:
    model, model_type, latent = _prepare_export(model)
    field_count, factors = dense.get_dense_shape(model)[1], model.spec.factors or 4
    file.write(b"bias: %g\n" % model.weights[model.layout.sections[0].start])
    writer, linear = DenseWriter(model, file), model.layout.tensors.get("linear")
    writer.write_lines(linear, RowLayout.from_planar(1, 1), _LINEAR_LINE_FORMAT)
    if model_type != "lr":
        layout = (
            RowLayout.from_shape(field_count, factors)
            if model_type == "ffm"
            else RowLayout.from_planar(factors, 1)
        )
        writer.write_lines(latent, layout, _build_latent_line_format(model_type, field_count))


def _build_latent_line_format(model_type: str, field_count: int) -> LineFormat:
    return (
        LineFormat.from_template("v_J_F: ", field_count)
        if model_type == "ffm"
        else LineFormat.from_template("v_J: ")
    )


def read_binary(file: RandomAccessFile, with_state: bool) -> TrainedModel:
    prefix = file.read_bytes(0, 128)
    header = SIGNATURES["xlearn"].match(prefix)
    assert header
    model_type = (header[2] or header[3] or b"lr").decode()
    id_count, field_count, factors, slot_count, _ = _SIZE_HEADER.unpack_from(prefix, header.end())
    start = header.end() + _SIZE_HEADER.size + 4 * (model_type != "lr")
    vector_count = {"lr": 0, "fm": id_count, "ffm": id_count * field_count}[model_type]
    end = start + 4 * slot_count * (id_count + 1 + vector_count * pad_factors(factors))
    has_trailer = (
        file.size == end + len(_NO_NORM_TRAILER)
        and file.read_bytes(end, len(_NO_NORM_TRAILER)) == _NO_NORM_TRAILER
    )
    if slot_count not in _STATE_NAMES or not id_count or (file.size != end and not has_trailer):
        raise ModelFileError(
            f"it is truncated or damaged: by its header, this xLearn model has {end:,} bytes, "
            f"not {file.size:,}"
        )
    linear = StoredArray(file, start, np.float32, (id_count * slot_count,))
    bias = StoredArray(file, linear.end, np.float32, (slot_count,))
    latent = StoredArray(file, bias.end, np.float32, ((end - bias.end) // 4,))
    if slot_count == 3 and factors % 4 and model_type != "lr":
        # xLearn's FTRL trains the padding too, and scores with it.
        padded = _build_latent_layout(model_type, field_count, pad_factors(factors), slot_count)
        if np.count_nonzero(latent[:].reshape(id_count, -1)[:, padded.offsets[..., factors:]]):
            factors = pad_factors(factors)

    spec = _build_spec(model_type, factors, "regression" if header[4] else "binary")
    spec = replace(spec, normalize=False) if has_trailer else spec
    model = dense.allocate_model(
        spec, id_count, field_count, _STATE_NAMES[slot_count] if with_state else []
    )
    dense.read_tensor(model, "linear", linear, RowLayout.from_planar(1, slot_count))
    dense.read_tensor(model, "bias", bias, RowLayout.from_planar(1, slot_count))
    if model_type != "lr":
        layout = _build_latent_layout(model_type, field_count, factors, slot_count)
        dense.read_tensor(model, "latent", latent, layout)
    return model


def read_text(text: bytes) -> TrainedModel:
    bias, offset = read_lines(text, 0, LineFormat.from_template("bias: "), 1, 1)
    id_count = text.count(b"\ni_", 0, text.find(b"\nv_"))
    linear, offset = read_lines(text, offset, _LINEAR_LINE_FORMAT, id_count, 1)
    first_vector = text[offset : text.find(b"\n", offset) + 1].split()
    model_type = "lr" if not first_vector else "ffm" if first_vector[0].count(b"_") > 1 else "fm"
    factors = max(len(first_vector) - 1, 0)
    field_count = (
        text.count(b"\nv_0_", offset - 1, text.find(b"\nv_1_", offset))
        if model_type == "ffm"
        else 1
    )
    if model_type != "lr":
        latent, offset = read_lines(
            text,
            offset,
            _build_latent_line_format(model_type, field_count),
            id_count * field_count,
            factors,
        )
    if not id_count or text[offset : -len(PADDING)].strip():
        raise ValueError("its lines do not form a complete xLearn model")

    model = dense.allocate_model(
        _build_spec(model_type, factors, "binary"), id_count, field_count, []
    )
    dense.read_tensor(model, "bias", bias.ravel(), RowLayout.from_shape(1, 1))
    dense.read_tensor(model, "linear", linear.ravel(), RowLayout.from_shape(1, 1))
    if model_type != "lr":
        dense.read_tensor(
            model, "latent", latent.ravel(), RowLayout.from_shape(field_count, factors)
        )
    return model


def _build_spec(model_type: str, factors: int, task: str) -> ModelSpec:
    has_pairs = model_type != "lr"
    return ModelSpec(
        model_type, task, factors * has_pairs, normalize=has_pairs, dialect=XLEARN.name
    )


def get_unrecorded_keys(spec: ModelSpec, file_format: str) -> set[str]:
    """Return the fields of `spec` that are assumed, because `file_format` does not record them."""
    keys = {"task"} if file_format == "xlearn-text" else set()
    return keys | {"normalize"} if file_format.startswith("xlearn") and spec.normalize else keys


def warn_about_unrecorded_settings(spec: ModelSpec, file_format: str) -> None:
    """Warn about settings of `spec` that xLearn cannot read from a file in `file_format`."""
    if file_format.startswith("xlearn") and not spec.normalize and spec.model_type != "lr":
        warn(
            "xLearn's format does not record that rows are not normalised: "
            "disable normalisation when predicting with xLearn."
        )
    if file_format == "xlearn-text" and spec.loss.has_identity_link:
        warn(
            "This format does not record the task: use it with "
            f"{format_setting('task', spec.task)}."
        )
