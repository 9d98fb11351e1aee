"""The trained model that the Python API and the commands use."""

import os
from collections.abc import Mapping
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ffmcli.config.messages import format_setting, quote_text
from ffmcli.config.table_options import (
    TableOptions,
    get_records,
    is_column,
    is_column_dict,
    is_table,
    normalize_column_name,
)
from ffmcli.data.inputs import Data
from ffmcli.errors import UnknownFeatureError, UsageError
from ffmcli.formats.files import write_model
from ffmcli.models.names import DisplayNames
from ffmcli.models.trained import TrainedModel
from ffmcli.scoring.predictions import Predictions, PredictRequest, predict_rows
from ffmcli.system.file_types import get_file_type
from ffmcli.system.outputs import check_files

if TYPE_CHECKING:
    from ffmcli.analysis.explanation import Explainer
    from ffmcli.ranking.items import EncodedItems, ItemEncoder
    from ffmcli.ranking.recommend import Catalog
    from ffmcli.scoring.single_row import SingleRowScorer

Path = str | os.PathLike[str]

_DEFAULT_TABLE_OPTIONS = TableOptions()
_MAX_SINGLE_ROWS = 1000  # dicts; more are read as a table, which also reports drift


class Ranking(NamedTuple):
    """Items in descending order of score."""

    indices: np.ndarray  # into the items that were passed
    scores: np.ndarray  # as `predict` returns them


class Model:
    """A trained model, from `train` or `load`. It is thread-safe and can be pickled."""

    def __init__(self, trained: TrainedModel) -> None:
        self.trained = trained
        self.tuned_options: dict[str, Any] = {}  # from `tune`: `train` options that reproduce it

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.trained,), {"tuned_options": self.tuned_options}

    def __repr__(self) -> str:
        spec, features = self.trained.spec, self.trained.features
        return f"<ffmcli.Model: {spec.task} {spec.model_type} of {len(features):,} features>"

    def predict(
        self,
        data: Any,
        *,
        fields: Any = None,
        raw: bool = False,
        threads: int | None = None,
        **table_options: Any,
    ) -> np.ndarray:
        """Return each row's probability, its value for regression, or with `raw` its score.

        `data` has the format that the model was trained on. A model remembers the `fields` of the
        array that it was trained on. `table_options` are `delimiter`, `decimal`, `encoding` and
        `header`, for a table in a file.
        """
        table = TableOptions(**table_options) if table_options else _DEFAULT_TABLE_OPTIONS
        if isinstance(data, list | tuple) and not data:
            return np.empty(0)
        rows = get_records(data) or get_records(data := self._resolve_row(data))
        if self.trained.schema_json and 0 < len(rows) <= _MAX_SINGLE_ROWS:
            scores: list[Any] = [*map(self._row_scorer.score_record, rows)]
            if None not in scores:
                return np.array(scores if raw else [*map(self._row_scorer.predict_score, scores)])
        if fields is None and (score := self._row_scorer.score_matrix(data)) is not None:
            return np.array([score if raw else self._row_scorer.predict_score(score)])
        source = Data(data, fields=fields, table_options=table)
        output_type: Any = "score" if raw else "prediction"
        request = PredictRequest(
            source, output_type=output_type, computes_loss=False, threads=threads
        )
        return self.run_prediction(request).values

    def _resolve_row(self, data: Any) -> Any:
        """Return `data`, as a list of one dict if it is a single row in an ambiguous form.

        That is a pandas Series that is indexed by the model's columns, or a dict that has only
        lists of scalars, all in multi-valued columns.
        """
        is_series = hasattr(data, "iloc") and data.ndim == 1
        if not ((is_series or is_column_dict(data)) and (schema := self.trained.schema)):
            return data
        is_list = {
            normalize_column_name(field.column_spec.column): field.is_list
            for field in schema.fields
        }
        if is_series:
            names = (normalize_column_name(str(name)) for name in data.index[:1000])
            is_row = data.index.dtype.kind == "O" and any(name in is_list for name in names)
            return [data.to_dict()] if is_row else data
        columns = {
            key: column
            for name, column in data.items()
            if (key := normalize_column_name(str(name))) in is_list
        }
        has_rows = any(is_column(cell) for column in columns.values() for cell in column)
        return [data] if columns and all(map(is_list.get, columns)) and not has_rows else data

    def run_prediction(self, request: PredictRequest) -> Predictions:
        """Run a batch prediction. Every frontend calls this method."""
        if not request.cluster:
            return predict_rows(self.trained, request)
        from ffmcli.backends.dask.prediction import score_on_cluster

        return predict_rows(self.trained, request, score_on_cluster)

    def predict_row(self, fields: Any, ids: Any, values: Any = 1.0, *, raw: bool = False) -> float:
        """Predict one sparse row, in microseconds. `fields` is None for a libsvm row."""
        score = self._row_scorer.score_entries(fields, ids, values)
        return score if raw else self._row_scorer.predict_score(score)

    def encode_items(self, items: Any, **table_options: Any) -> "EncodedItems":
        """Encode `items`, a table of some of the model's columns, in advance for `rank`."""
        return self._item_encoder.encode_items(
            Data(items, table_options=TableOptions(**table_options))
        )

    def rank(self, context: Any, items: Any, top: int | None = 10, *, raw: bool = False) -> Ranking:
        """Return the best items for `context`, a dict of the columns that the items lack.

        `items` is a table, a list of dicts, or the result of `encode_items`. `top=None` returns all
        items.
        """
        from ffmcli.ranking.items import EncodedItems, rank_items  # imports pyarrow

        if not isinstance(items, EncodedItems):
            if isinstance(items, list | tuple) and not items:
                return Ranking(np.empty(0, np.int64), np.empty(0))
            items = self.encode_items(items)
        if items.encoders.model is not self.trained:
            raise UsageError("the items were encoded by another model; encode them with this one")
        best, spec = rank_items(items, context, _validate_top(top, len(items))), self.trained.spec
        scores = spec.unscale_scores(best.scores[0])
        return Ranking(best.items[0], scores if raw else spec.loss.predict(scores))

    def recommend(
        self,
        contexts: Any,
        top: int = 10,
        *,
        id: str | None = None,
        items: Any = None,
        item: str | None = None,
        seen: Any = None,
        threads: int | None = None,
        **table_options: Any,
    ) -> dict[str, np.ndarray]:
        """Return the best items for each context, as the columns that `ffmcli recommend` writes.

        `items` is a table whose key is the column `item`; it defaults to the items of training.
        `seen` is a table of the pairs to exclude. `contexts` may also be a list of user keys. Keys
        are returned with their original text and type.
        """
        from ffmcli.ranking.recommend import build_result_header, resolve_user_column

        table = TableOptions(**table_options)
        catalog = self.get_catalog(Data.from_optional(items, table), item)
        user, top = resolve_user_column(catalog.schema, id), _validate_top(top, len(catalog.items))
        contexts = self._resolve_row(contexts)
        if not (is_table(contexts) or isinstance(contexts, str | os.PathLike | Mapping)):
            contexts = {user: contexts if is_column(contexts) else [contexts]}
        excluded_pairs = catalog.read_seen_items(Data.from_optional(seen, table), user)
        batches = catalog.recommend_items(
            Data(contexts, table_options=table), user, top, excluded_pairs, threads
        )
        return catalog.concatenate_results(
            build_result_header(user, catalog.key_column_name), batches
        )

    def similar(
        self,
        keys: Any,
        top: int = 10,
        *,
        items: Any = None,
        item: str | None = None,
        **table_options: Any,
    ) -> dict[str, np.ndarray]:
        """Return the items most similar to one key or to each of a list, like `ffmcli similar`."""
        from ffmcli.ranking.recommend import build_result_header

        catalog = self.get_catalog(Data.from_optional(items, TableOptions(**table_options)), item)
        keys = keys if np.ndim(keys) else [keys]
        batches = catalog.find_similar_items(keys, _validate_top(top, len(catalog.items)))
        return catalog.concatenate_results(build_result_header(catalog.key_column_name), batches)

    def get_catalog(self, items: Data | None, key: str | None = None) -> "Catalog":
        """Return the catalog of `items`, or by default of the items of training."""
        from ffmcli.ranking.recommend import Catalog

        key = None if key is None else str(key)
        return (
            Catalog.from_table(self._item_encoder, items, key) if items else self._training_catalog
        )

    def explain(
        self, data: Any, *, fields: Any = None, threads: int | None = None, **table_options: Any
    ) -> dict[str, np.ndarray]:
        """Return `base` and each column's contribution to each raw score of `data`.

        `data` is as for `predict`.
        """
        source = Data(
            self._resolve_row(data), fields=fields, table_options=TableOptions(**table_options)
        )
        explainer = self.explainer
        request = PredictRequest(source, computes_loss=False, threads=threads, breakdown=explainer)
        return dict(zip(explainer.titles, self.run_prediction(request).values.T, strict=True))

    def importance(self, data: Any = None, **options: Any) -> dict[str, float]:
        """Return the root mean square of each column's contribution, in descending order.

        It is measured on `data`, or else estimated from the value counts of training.
        """
        if data is None:
            magnitudes = self.explainer.compute_importance()
        else:
            _, *contributions = self.explain(data, **options).values()
            magnitudes = np.sqrt(np.nanmean(np.square(contributions), axis=1))
        pairs = zip(self.explainer.columns, magnitudes.tolist(), strict=True)
        return dict(sorted(pairs, key=lambda pair: -pair[1]))

    def save(self, path: Path, format: str | None = None, *, state: bool = True) -> None:
        """Write the model atomically, in any format of `ffmcli export`.

        The default is binary, or ONNX for a `path` that ends in `.onnx`. `state=False` omits the
        state that only further training needs.
        """
        path = check_path(path)
        format = format or ("onnx" if path.lower().endswith(".onnx") else "binary")
        check_files([], [(path, get_file_type(format))])
        trained = self.trained if state else self.trained.strip_state()
        write_model(trained, path, format)

    @property
    def ids(self) -> np.ndarray:
        """The id of each feature, in the order of the rows of `weights`."""
        return self.trained.features.ids.copy()

    @cached_property
    def feature_names(self) -> list[str]:
        """The name of each feature: `carrier=UA` for a model of a table, or else `field:id`."""
        return DisplayNames(self.trained).format_features(np.arange(len(self.trained.features)))

    @property
    def field_names(self) -> list[str]:
        return DisplayNames(self.trained).fields

    @property
    def history(self) -> list[dict[str, float]]:
        """The losses at each validation point of the training."""
        return [point.to_json() for point in self.trained.record.history]

    def weights(self, feature: int | str | None = None) -> dict[str, np.ndarray]:
        """Return copies of the weights by name, such as `bias`, `linear` and `latent`.

        Each array has a row for each feature. If `feature` is an id or a name, only that feature's
        weights are returned.
        """
        tensors = self.trained.layout.tensors
        if feature is None:
            return {name: self.trained.read_tensor(name) for name in tensors}
        if feature not in self._feature_indices:
            raise UnknownFeatureError(
                f"the model has no feature {quote_text(str(feature))}; see `feature_names` and "
                "`ids`"
            )
        row = np.array([self._feature_indices[feature]])
        names = (name for name, tensor in tensors.items() if tensor.indexed_by == "feature")
        return {name: self.trained.read_tensor(name, row)[0] for name in names}

    @cached_property
    def _feature_indices(self) -> dict[int | str, int]:
        features = self.trained.features
        rows = np.flatnonzero(~features.is_fallback & (not features.ids_by_field))
        by_id = zip(features.ids[rows].tolist(), rows.tolist(), strict=True)
        return dict(by_id) | {name: row for row, name in enumerate(self.feature_names)}

    @cached_property
    def explainer(self) -> "Explainer":
        from ffmcli.analysis.explanation import Explainer

        return Explainer(self.trained)

    @cached_property
    def _training_catalog(self) -> "Catalog":
        from ffmcli.ranking.recommend import Catalog

        return Catalog.from_model(self.trained, self._item_encoder)

    @cached_property
    def _item_encoder(self) -> "ItemEncoder":
        from ffmcli.ranking.items import ItemEncoder

        return ItemEncoder(self.trained)

    @cached_property
    def _row_scorer(self) -> "SingleRowScorer":
        from ffmcli.scoring.single_row import SingleRowScorer

        return SingleRowScorer(self.trained)


def check_path(path: Any) -> str:
    """Return the path of a model file as a string. Raise UsageError for any other type."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"a model file is given by its path, not as a {type(path).__name__}")
    return os.fspath(path)


def _validate_top(top: Any, item_count: int) -> int:
    if top is not None and not (isinstance(top, Integral) and int(top) > 0):
        raise UsageError(f"{format_setting('top')} must be a whole number, at least 1, not {top}")
    return item_count if top is None else int(top)
