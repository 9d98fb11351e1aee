"""Display names of a model's fields and features."""

from typing import Any

import numpy as np

from ffmcli.errors import DataError
from ffmcli.models.trained import TrainedModel


class DisplayNames:
    """Column names and values if there is a schema, or else indices like `field 3` and `3:17`."""

    def __init__(self, model: TrainedModel, schema: Any = None) -> None:
        self._features, self._schema = model.features, schema or model.schema
        field_ids = model.features.fields.tolist()
        self.fields = [f"field {field_id}" for field_id in field_ids]
        if self._schema and model.features.has_fields:
            names = self._schema.field_names
            if max(field_ids) >= len(names):
                raise DataError(
                    "the schema has fewer fields than the model, so it belongs to another model"
                )
            self.fields = [names[field_id] for field_id in field_ids]

    def format_features(self, feature_indices: np.ndarray) -> list[str]:
        features = self._features
        ids, field_indices = features.ids[feature_indices], features.first_fields[feature_indices]
        if self._schema:
            names = self._schema.describe_ids(ids)
        else:
            has_unique_field = features.has_fields & (features.field_of[feature_indices] >= 0)
            columns = (
                features.fields[field_indices].tolist(),
                ids.tolist(),
                has_unique_field.tolist(),
            )
            names = [
                f"{field_id}:{feature_id}" if show_field else str(feature_id)
                for field_id, feature_id, show_field in zip(*columns, strict=True)
            ]
        for index in np.flatnonzero(features.is_fallback[feature_indices]):
            is_day = (
                self._schema and features.fields[field_indices[index]] in self._schema.day_fields
            )
            names[index] = f"{self.fields[field_indices[index]]} ({'later' if is_day else 'rare'})"
        return names
