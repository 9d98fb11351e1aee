"""A schema as a graph: from a table's columns to entries."""

import numpy as np

from ffmcli.config.messages import format_setting
from ffmcli.formats.onnx.score import GraphEntries
from ffmcli.models.trained import TrainedModel
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.fields.derived import GraphFields
from ffmcli.tables.fields.onnx.graph import (
    GraphBuilder,
    Tensor,
    concatenate,
    make_unsupported_error,
)
from ffmcli.tables.fields.onnx.text import trim_whitespace


def check_schema(schema: Schema) -> None:
    if schema.options.hash_bits:
        operation = f"hash text, as {format_setting('hash_bits')} does"
        raise make_unsupported_error(operation, f"Use {format_setting('min_count')} instead")
    for field in schema.fields:
        field.check_onnx_support()
    if schema.forest:
        schema.forest.check_onnx_support(schema.fields)


def build_table_entries(graph: GraphBuilder, model: TrainedModel, schema: Schema) -> GraphEntries:
    fields, inputs = schema.fields, _add_inputs(graph, schema)
    cells = [field.parse_onnx_cells(inputs[field.column_spec.column]) for field in fields]
    slots = [field.compute_onnx_slots(cells[index]) for index, field in enumerate(fields)]
    values = {index: field.compute_onnx_values(cells[index]) for index, field in enumerate(fields)}
    sources = GraphFields(fields, schema.ids, cells, slots, {})
    slots += [derived.compute_onnx_slots(sources) for derived in schema.derived_fields]
    columns = []
    for position, index in enumerate(model.features.fields.tolist()):
        features = slots[index].index_into(model.find_features(index, schema.ids[index]))
        value = values.get(index) or graph.add_constant(1, np.float32).broadcast_like(features)
        columns.append((features, features * 0 + position, value.astype(np.float32)))
    has_lists = any(field.is_list for field in fields)
    return GraphEntries._make([*map(concatenate, zip(*columns, strict=True)), not has_lists])


def _add_inputs(graph: GraphBuilder, schema: Schema) -> dict[str, Tensor]:
    """Return the input of each column. Text is trimmed as one matrix, which needs one If node."""
    fields = {field.column_spec.column: field for field in schema.fields}
    inputs = {column: field.add_onnx_input(graph) for column, field in fields.items()}
    if text_columns := [column for column, tensor in inputs.items() if tensor.dtype.hasobject]:
        matrix = trim_whitespace(concatenate([inputs[name].expand_dims() for name in text_columns]))
        inputs |= {column: matrix.take_column(index) for index, column in enumerate(text_columns)}
    return inputs
