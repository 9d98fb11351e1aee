"""Each column's contribution to a prediction, and its importance over all rows."""

from functools import cached_property

import numpy as np

from ffmcli.analysis.contributions import FieldContributions, create_contributions
from ffmcli.analysis.effects import compute_effects
from ffmcli.analysis.population import estimate_population
from ffmcli.config.messages import format_setting
from ffmcli.errors import UsageError
from ffmcli.kernels.ragged import find_indices
from ffmcli.models.names import DisplayNames
from ffmcli.models.trained import TrainedModel
from ffmcli.scoring.batch import ScoredChunk
from ffmcli.scoring.field_sums import FieldSorter

BASE = "base"


class Explainer:
    """An attribution of scores to columns.

    A cross's contribution is split equally among its columns, and a tree's among the columns on the
    row's path.
    """

    def __init__(self, model: TrainedModel) -> None:
        if not model.features.has_fields:
            raise UsageError(
                "contributions are computed by field, and this model's rows had none. Train on a "
                f"table, on field:id:value rows, or on a matrix with {format_setting('fields')}"
            )
        self._model, self._sorter, schema = model, FieldSorter(model), model.schema
        self.columns = schema.input_columns if schema else DisplayNames(model).fields
        self.titles = [
            BASE,
            *(f"{column} (column)" if column == BASE else column for column in self.columns),
        ]
        # [fields, columns]: the fraction of a field's contribution that each column receives
        self._fractions = np.eye(len(self.columns))
        self._leaf_fractions: dict[int, np.ndarray] = {}  # by the tree's field
        if not schema:
            return
        field_fractions = self._fractions[
            [self.columns.index(field.column_spec.column) for field in schema.fields]
        ]
        splits = schema.forest.count_splits_by_field(schema.fields) if schema.forest else []
        for field_id, leaves in enumerate(splits, len(field_fractions)):
            self._leaf_fractions[field_id] = _normalize_rows(leaves @ field_fractions)
        trees = [leaves.mean(axis=0) for leaves in self._leaf_fractions.values()]
        crosses = [
            _normalize_rows(field_fractions[[*cross.source_fields]].max(axis=0))
            for cross in schema.crosses
        ]
        self._fractions = np.array([*field_fractions, *trees, *crosses])[model.features.fields]

    @cached_property
    def _contributions(self) -> FieldContributions:
        return create_contributions(self._model)

    def __call__(self, scored: ScoredChunk) -> np.ndarray:
        """Return the base and the contributions, [rows, 1 + columns], in raw score units."""
        model, chunk = self._model, scored.chunk
        by_field = self._contributions.compute_contributions(
            self._sorter.pack_rows(chunk.entries, chunk.has_fields), len(chunk)
        )
        contributions = np.zeros((len(chunk), len(self.titles)))
        for field_id, leaf_fractions in self._leaf_fractions.items():
            assert model.schema
            leaf_ids = chunk.entries.ids[chunk.entries.fields == field_id]
            leaves = find_indices(model.schema.ids[field_id], leaf_ids)
            tree_contributions = by_field[:, model.field_indices[field_id]]
            contributions[:, 1:] += tree_contributions[:, None] * leaf_fractions[leaves]
            tree_contributions[:] = 0
        contributions[:, 1:] += by_field @ self._fractions if model.schema else by_field
        contributions *= model.spec.label_scale
        contributions[:, 0] = model.spec.unscale_scores(
            np.array(model.bias + self._contributions.base)
        )
        residual = scored.scores - contributions.sum(axis=1)
        if model.layout.unknown_field > 0:  # xLearn's linear term for fields that it does not know
            contributions[:, 0] += residual
        else:  # float32 rounding error, or the quadrature error of integrated gradients
            contributions[:, 1:] += residual[:, None] * _normalize_rows(
                np.abs(contributions[:, 1:]) + 1e-30
            )
        return contributions

    def compute_importance(self) -> np.ndarray:
        """Return the root mean square of each column's contribution, for independent fields."""
        model, field_count = self._model, len(self._fractions)
        population = estimate_population(model, model.schema)
        if field_count > 1 and population.feature_fields is None:
            raise UsageError(
                "the model's file has no counts, so pass rows to compute the importance on"
            )
        main, pairs, _ = compute_effects(model, population, 1)
        feature_fields, frequencies = model.features.first_fields, population.frequencies
        sums, entries_per_row = (
            np.bincount(feature_fields, weights, field_count)
            for weights in (frequencies * main * ~population.is_number, frequencies)
        )
        absent_variances = np.where(
            entries_per_row < 0.999, sums**2 / np.maximum(1 - entries_per_row, 1e-3), 0
        )
        variances = (
            np.bincount(feature_fields, frequencies * main**2, field_count) + absent_variances
        )
        if pairs is not None:
            variances += np.square(pairs).sum(axis=1) / 4
        return np.sqrt(variances @ self._fractions**2)


def compute_importance_by_id(model: TrainedModel, id_count: int) -> np.ndarray:
    """Return the importance of each matrix column, from its main effect and strongest pairs."""
    population, features = estimate_population(model, None), model.features
    main, _, pairs = compute_effects(model, population, 1000)
    variances = population.frequencies * main**2
    for pair in pairs:
        variances[[pair.first_feature, pair.second_feature]] += pair.strength**2 / 4
    return np.sqrt(
        np.bincount(features.ids.astype(np.int64), variances * ~features.is_fallback, id_count)
    )


def _normalize_rows(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(axis=-1, keepdims=True)
