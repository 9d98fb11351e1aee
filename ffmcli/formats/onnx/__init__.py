"""Export to ONNX: a graph of standard operators that encodes and scores rows. It is write-only."""

from typing import BinaryIO

from ffmcli import __version__
from ffmcli.config.messages import format_setting
from ffmcli.errors import ModelFileError, import_extra
from ffmcli.models.trained import TrainedModel
from ffmcli.system.resources import format_size

_MAX_BYTES = 2**31 - 2**24  # the size limit of a protocol buffer
_BYTES_PER_FEATURE = 40  # excluding its weights and its name


def check_model(model: TrainedModel) -> None:
    byte_count = _BYTES_PER_FEATURE * len(model.features) + 4 * sum(
        tensor.row_count * tensor.offsets.size for tensor in model.layout.tensors.values()
    )
    if model.schema:
        from ffmcli.formats.onnx.table import check_schema

        check_schema(model.schema)
        byte_count += sum(len(field.vocabulary.text.encode()) for field in model.schema.fields)
    _check_size(byte_count)


def _check_size(byte_count: int) -> None:
    if byte_count > _MAX_BYTES:
        raise ModelFileError(
            f"an ONNX file holds 2 GB, and this one would be {format_size(byte_count)}. Train a "
            f"smaller model, with {format_setting('min_count')} or fewer "
            f"{format_setting('factors')}."
        )


def write_model(model: TrainedModel, file: BinaryIO) -> None:
    import_extra("onnx", "onnx")
    from ffmcli.formats.onnx.score import build_prediction, build_sparse_entries
    from ffmcli.tables.fields.onnx.graph import GraphBuilder

    graph = GraphBuilder()
    if model.schema:
        from ffmcli.formats.onnx.table import build_table_entries

        entries = build_table_entries(graph, model, model.schema)
    else:
        entries = build_sparse_entries(graph, model)
    result = build_prediction(model, entries)
    _check_size(graph.byte_count)
    file.write(
        graph.serialize_model(result, f"{model.spec.task} {model.spec.model_type}", __version__)
    )
