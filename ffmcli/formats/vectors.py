"""A write-only TSV export of feature names and their weights."""

from typing import BinaryIO

import numpy as np

from ffmcli.config.messages import escape_unprintable
from ffmcli.errors import ModelFileError
from ffmcli.formats.lines import LineFormat, format_lines
from ffmcli.models.names import DisplayNames
from ffmcli.models.trained import TrainedModel
from ffmcli.system.outputs import escape_formula


def check_model(model: TrainedModel) -> None:
    if any(tensor.indexed_by == "hash" for tensor in model.layout.tensors.values()):
        raise ModelFileError(
            f"vectors cannot hold the hashed pairs of a {model.spec.model_type} model."
        )


def write_model(model: TrainedModel, file: BinaryIO) -> None:
    """Write one line per feature, with its weights and those of its field."""
    names, feature_indices = DisplayNames(model), np.arange(len(model.features))
    row_indices = {"feature": feature_indices, "field": model.features.first_fields}
    tensors = {
        name: tensor
        for name, tensor in model.layout.tensors.items()
        if tensor.indexed_by in row_indices
    }
    titles = ["feature"]
    for name, tensor in tensors.items():
        for index in np.ndindex(tensor.shape[1:]):
            field_indices = index if tensor.indexed_by == "field" else index[:-1]
            components = [
                name,
                *(names.fields[field] for field in field_indices),
                *map(str, index[len(field_indices) :]),
            ]
            titles.append(":".join(components))
    file.write("\t".join(map(escape_unprintable, titles)).encode() + b"\n")

    feature_names = names.format_features(feature_indices)
    widest_tensor = max(tensors.values(), key=lambda tensor: tensor.offsets.size)
    for block in widest_tensor.split_rows(feature_indices):
        rows = [
            tensor.read_rows(model.weights, row_indices[tensor.indexed_by][block])
            for tensor in tensors.values()
        ]
        weights = np.hstack([values.reshape(len(block), -1) for values in rows])
        lines = bytes(format_lines(weights, LineFormat.from_template(" "), 9)).replace(b" ", b"\t")
        for row, line in zip(block, lines.splitlines(keepends=True), strict=True):
            file.write(escape_formula(escape_unprintable(feature_names[row])).encode() + line)
