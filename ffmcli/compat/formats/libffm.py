"""libffm's binary model (since 1.2) and its text model (1.12 to 1.14)."""

from typing import BinaryIO

import numpy as np

from ffmcli.compat.formats import dense
from ffmcli.compat.formats.dense import DenseWriter, RowLayout, pad_factors
from ffmcli.compat.presets import LIBFFM
from ffmcli.errors import ModelFileError
from ffmcli.formats.lines import PADDING, LineFormat, read_lines
from ffmcli.formats.stored import StoredArray
from ffmcli.models.base.spec import ModelSpec
from ffmcli.models.trained import TrainedModel
from ffmcli.system.file_types import LIBFFM_HEADER, SIGNATURES
from ffmcli.system.random_access import RandomAccessFile


def check_exportable(model: TrainedModel) -> None:
    """Raise ModelFileError if libffm's format cannot hold `model`."""
    spec, (id_count, field_count) = model.spec, dense.get_dense_shape(model)
    if spec.model_type != "ffm" or not spec.loss.is_classification:
        raise ModelFileError(
            f"libffm's format holds only binary FFM models, not {spec.task} {spec.model_type}."
        )
    if "bias" in model.layout.tensors:
        raise ModelFileError(
            "libffm's format cannot hold a bias or linear terms. ffm-train trains without them."
        )
    dense.check_representable(
        model, "libffm", 2 * id_count * field_count * pad_factors(spec.factors)
    )


def write_binary(model: TrainedModel, file: BinaryIO) -> None:
    (id_count, field_count), factors = dense.get_dense_shape(model), model.spec.factors
    file.write(LIBFFM_HEADER.pack(id_count, field_count, factors, model.spec.normalize))
    layout = RowLayout.from_interleaved(field_count, factors, 2)
    DenseWriter(model, file).write_floats(
        model.layout.tensors["latent"], layout, [model.state.get("adagrad")]
    )


def write_text(model: TrainedModel, file: BinaryIO) -> None:
    (id_count, field_count), spec = dense.get_dense_shape(model), model.spec
    file.write(b"n %d\nm %d\nk %d\n" % (id_count, field_count, spec.factors))
    file.write(b"normalization %d\n" % spec.normalize)
    layout, line_format = (
        RowLayout.from_shape(field_count, spec.factors),
        _build_line_format(field_count),
    )
    DenseWriter(model, file).write_lines(model.layout.tensors["latent"], layout, line_format)


def _build_line_format(field_count: int) -> LineFormat:
    return LineFormat.from_template("wJ,F ", field_count, " \n")


def read_binary(file: RandomAccessFile, with_state: bool) -> TrainedModel:
    id_count, field_count, factors, normalize = LIBFFM_HEADER.unpack(
        file.read_bytes(0, LIBFFM_HEADER.size)
    )
    body_size, vector_count = file.size - LIBFFM_HEADER.size, id_count * field_count
    sse_size, scalar_size = 8 * vector_count * pad_factors(factors), 8 * vector_count * factors
    if body_size not in (sse_size, scalar_size):
        raise ModelFileError(
            f"it is truncated or damaged: a libffm model with n = {id_count}, m = {field_count} "
            f"and k = {factors} has {sse_size + LIBFFM_HEADER.size:,} bytes, not {file.size:,}"
        )
    floats = StoredArray(file, LIBFFM_HEADER.size, np.float32, (body_size // 4,))
    # A build without SSE alternates weights and accumulators. Accumulators are never below 1.
    sample = floats[: 1 << 16]
    if body_size == sse_size and (sample.reshape(-1, 2, 4)[:, 1] >= 1).all():
        layout = RowLayout.from_interleaved(field_count, factors, 2)
    elif body_size == scalar_size and (sample[1::2] >= 1).all():
        layout = RowLayout(
            2 * field_count * factors, 2 * RowLayout.from_shape(field_count, factors).offsets, 1
        )
    else:
        raise ModelFileError("it is damaged: some of libffm's accumulators are not at least 1")
    spec = _build_spec(factors, normalize)
    model = dense.allocate_model(spec, id_count, field_count, ["adagrad"] if with_state else [])
    dense.read_tensor(model, "latent", floats, layout)
    return model


def read_text(text: bytes) -> TrainedModel:
    header = SIGNATURES["libffm-text"].match(text)
    assert header
    id_count, field_count, factors, normalize = map(int, header.groups())
    values, end = read_lines(
        text, header.end(), _build_line_format(field_count), id_count * field_count, factors
    )
    if text[end : -len(PADDING)].strip():
        raise ValueError("it has more lines than its header says")
    model = dense.allocate_model(_build_spec(factors, normalize), id_count, field_count, [])
    dense.read_tensor(model, "latent", values.ravel(), RowLayout.from_shape(field_count, factors))
    return model


def _build_spec(factors: int, normalize: int) -> ModelSpec:
    return ModelSpec("ffm", factors=factors, normalize=bool(normalize), dialect=LIBFFM.name)
