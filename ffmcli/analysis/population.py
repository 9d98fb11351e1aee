"""The distribution of rows over which a model's effects are averaged.

A model stores each feature's count, but neither co-occurrences nor values. So these rows draw their
fields independently. Without fields, each feature is drawn independently.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ffmcli.data.dataset import Dataset
from ffmcli.data.features import FeatureMapping
from ffmcli.errors import DataError
from ffmcli.models.trained import TrainedModel

if TYPE_CHECKING:
    from ffmcli.tables.encode.schema import Schema

NUMBER_MEAN, NUMBER_STD = 0.5, 0.3  # those of a uniform distribution on [0, 1]


@dataclass
class Population:
    """A distribution of rows. Each array has one element per feature."""

    counts: np.ndarray | None
    frequencies: np.ndarray  # the mean number of entries per row
    feature_fields: np.ndarray | None  # each feature's field, if there are several and known
    field_count: int
    means: np.ndarray  # the mean value of each feature's entries
    is_number: np.ndarray  # whether the feature's value varies
    is_normalized: bool  # whether the model normalizes its rows

    @cached_property
    def entries_per_row(self) -> np.ndarray:
        """The mean number of entries per row in each field, or [1] without fields."""
        if self.feature_fields is None:
            return np.ones(1)
        return np.bincount(self.feature_fields, self.frequencies, self.field_count)

    @cached_property
    def features_by_field(self) -> list[np.ndarray]:
        """The features that occur, by field. Without fields, they are all in one array."""
        features = np.flatnonzero(self.frequencies)
        if self.feature_fields is None:
            return [features]
        ends = np.cumsum(np.bincount(self.feature_fields[features], minlength=self.field_count))
        return np.split(
            features[np.argsort(self.feature_fields[features], kind="stable")], ends[:-1]
        )

    @cached_property
    def expected_values(self) -> np.ndarray:
        """The mean value of each feature over all rows."""
        return self.frequencies * self.means

    @property
    def norm(self) -> float:
        """1/Σx² for the mean row, or 1 if rows are not normalized."""
        squares = (self.frequencies * (self.means**2 + self.is_number * NUMBER_STD**2)).sum()
        return 1 / squares if squares and self.is_normalized else 1.0

    def compute_deviations(
        self, features: np.ndarray, weights: np.ndarray, center: Any
    ) -> np.ndarray:
        """Return each feature's value times its `weights`, minus its field's `center`.

        For a numeric feature, return `weights` times one standard deviation of its value.
        """
        shape = (-1,) + (1,) * (weights.ndim - 1)
        is_number = self.is_number[features]
        values = np.where(is_number, NUMBER_STD, self.means[features])
        if self.feature_fields is None:
            values, center = values * np.where(is_number, 1, 1 - self.frequencies[features]), 0
        result = weights * values.astype(np.float32).reshape(shape)
        result -= center
        result[is_number] = NUMBER_STD * weights[is_number]
        return result


def estimate_population(
    model: TrainedModel, schema: "Schema | None", data: Dataset | None = None
) -> Population:
    """Estimate the population from `data` or the training counts, or else assume it uniform."""
    features = model.features
    counts, feature_fields = features.counts, features.first_fields
    has_known_fields = features.has_fields and bool(counts.any())
    row_count = data.row_count if data else model.record.row_count or 1
    if data:
        indices, fields = FeatureMapping.from_counts(data.id_counts, model.index)[:2]
        known = np.flatnonzero((indices >= 0) & (fields >= 0) & (fields < len(features.fields)))
        data_counts = data.id_counts.counts[known]
        counts = np.bincount(indices[known], data_counts, len(features)).astype(int)
        if not counts.any():
            raise DataError(f"{data.name} has none of the model's features")
        feature_fields[indices[known]], has_known_fields = fields[known], features.has_fields
    is_used = np.ones(len(features), bool)
    if schema and features.has_fields and not has_known_fields:
        is_used[:], has_known_fields = False, True
        for field_index, ids in enumerate(schema.ids[: len(features.fields)]):
            ids = ids[ids < len(features)]  # in libffm and xLearn models, an id is a row index
            feature_fields[ids], is_used[ids] = field_index, True
    has_known_fields = has_known_fields and len(features.fields) > 1
    if counts.any():
        frequencies = counts / row_count if has_known_fields else np.minimum(counts / row_count, 1)
    else:
        sizes = (
            np.bincount(feature_fields, is_used)[feature_fields]
            if has_known_fields
            else len(features) + 1
        )
        frequencies = is_used / np.maximum(sizes, 1)

    # An id that every row has can only matter through its value.
    is_number = (features.scales[feature_fields] if features.has_fields else features.scales) > 0
    is_number |= (frequencies > 0.999) & (not schema)
    is_number[features.constants] = False
    means = np.where(is_number, NUMBER_MEAN, 1.0)
    is_number[features.numbers] = True
    means[features.numbers] = NUMBER_MEAN * (features.number_rules[:, 2] == 0)
    if schema and has_known_fields:
        entries_per_row = np.bincount(feature_fields, frequencies, len(features.fields))
        for field_index, field_id in enumerate(features.fields.tolist()):
            field = schema.fields[field_id] if field_id < len(schema.fields) else None
            if field and (prior := field.get_value_prior(entries_per_row[field_index])):
                slot, mean, varies = prior
                is_selected = feature_fields == field_index
                if slot is not None:
                    is_selected = features.ids == schema.ids[field_id][slot]
                means[is_selected] = mean
                is_number[is_selected] |= varies
    return Population(
        counts if counts.any() else None,
        frequencies,
        feature_fields if has_known_fields else None,
        len(features.fields),
        means,
        is_number,
        model.spec.normalize,
    )
