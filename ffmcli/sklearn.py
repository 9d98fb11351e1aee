"""scikit-learn estimators. They need the extra: pip install 'ffmcli[sklearn]'."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from ffmcli.api import functions as api
from ffmcli.config import limits
from ffmcli.config.messages import format_python_setting, quote_text
from ffmcli.config.settings import DEFAULT_MODEL, MODELS
from ffmcli.config.table_options import ROLES, get_records, is_table, normalize_column_name
from ffmcli.data.labels import to_float_column
from ffmcli.data.readers.arrays import is_sparse
from ffmcli.errors import DataError, UsageError, import_extra, use_setting_formatter
from ffmcli.losses.binary import compute_probabilities
from ffmcli.losses.registry import LOGISTIC_LOSS, SQUARED_LOSS
from ffmcli.models.registry import get_model_definition
from ffmcli.system.resources import get_core_count

import_extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import multiclass, validation  # noqa: E402

_TABLE_OPTIONS = (*ROLES, "cross", "multi_sep", "hash_bits", "trees", "time_column")
_PARAMETER_NAMES = {"threads": "n_jobs", "seed": "random_state", "valid": "eval_set"}


def _format_parameter(name: str, value: Any) -> str:
    if value == SQUARED_LOSS.task:
        return "FFMRegressor"
    return format_python_setting(_PARAMETER_NAMES.get(name, name), value)


@dataclass(repr=False, eq=False)
class _Estimator(BaseEstimator):
    model: str = DEFAULT_MODEL
    _: KW_ONLY
    fields: Any = None
    factors: int | None = None
    regions: int | None = None
    optimizer: str | None = None
    lr: float | None = None
    l2: float | None = None
    l1: float | None = None
    accumulator: float | None = None
    epochs: float | None = None
    patience: float | None = None
    hold_out: str | None = None
    retrain: bool | None = None
    half_life: float | None = None
    days: bool | None = None
    time_column: Any = None
    metrics: Any = None
    normalize: bool | None = None
    scale: bool | None = None
    min_count: int | None = None
    categorical: Any = None
    numeric: Any = None
    binned: Any = None
    multi: Any = None
    cross: Any = None
    crosses: bool | None = None
    multi_sep: str | None = None
    ignore: Any = None
    hash_bits: int | None = None
    trees: int | None = None
    n_jobs: int | None = None
    random_state: Any = 0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    @use_setting_formatter(_format_parameter)
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        eval_set: Any = None,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Train. With `eval_set=(X, y)`, stop early on those rows and not on a hold-out.

        `X_val` and `y_val` do the same, and a `Pipeline` can transform `X_val` alone.
        """
        if X_val is not None or y_val is not None:
            if X_val is None or y_val is None or eval_set is not None:
                raise UsageError("give both `X_val` and `y_val`, or else `eval_set`")
            eval_set = X_val, y_val
        self.__dict__.pop("model_", None)
        return self._train_model(X, y, sample_weight, eval_set)

    @use_setting_formatter(_format_parameter)
    def _update_model(self, X: Any, y: Any, sample_weight: Any) -> Self:
        return self._train_model(X, y, sample_weight, None, epochs=self.epochs or 1, retrain=None)

    def _train_model(
        self, X: Any, y: Any, sample_weight: Any, eval_set: Any, **overrides: Any
    ) -> Self:
        options = self.get_params(deep=False) | overrides
        initial_model = getattr(self, "model_", None)
        X = _convert_table(X)
        as_table = any(options[name] is not None for name in _TABLE_OPTIONS) or _has_text(X)
        as_table |= self.fields is None and is_table(X) and not _is_matrix(X)
        if as_table and (self.fields is not None or not is_table(X)):
            raise UsageError(
                f"{', '.join(_TABLE_OPTIONS)} and columns of text are for a data frame, whose "
                "columns are its fields; fields is for a matrix of numbers"
            )
        if initial_model:
            options["init_model"] = initial_model
            as_table = initial_model.trained.schema_json is not None
        y = validation.column_or_1d(y) if initial_model else validation.validate_data(self, y=y)
        X = self._validate_rows(X, as_table, reset=not initial_model)
        validation.check_consistent_length(X, y)
        if sample_weight is not None:
            is_number = isinstance(sample_weight, Real)
            sample_weight = np.full(len(y), sample_weight) if is_number else sample_weight
        labels, options["weights"] = self._encode_targets(y, sample_weight, reset=not initial_model)
        if eval_set is not None:
            rows, valid_labels = _unpack_eval_set(eval_set)
            options["valid"] = (
                self._validate_rows(rows, as_table),
                *self._encode_targets(valid_labels, None),
            )
        lacks_fields = self.fields is None and is_sparse(X) and self.model in MODELS
        if lacks_fields and get_model_definition(self.model).needs_fields:
            options["model"] = None  # with a single field, this is the model without fields

        seed = options.pop("random_state")
        if not isinstance(seed, Integral):
            seed = validation.check_random_state(seed).randint(2**31 - 1)
        del options["n_jobs"]
        options.pop("class_weight", None)
        options.setdefault("task", LOGISTIC_LOSS.task)
        options |= {"seed": seed, "threads": self._get_thread_count()}
        self.model_ = api.train(X, labels, **options)
        return self

    def _encode_targets(self, y: np.ndarray, weights: Any, reset: bool = False) -> tuple[Any, Any]:
        """Return the labels and the weights to train on."""
        raise NotImplementedError

    @property
    def feature_importances_(self) -> np.ndarray:
        """For each column of X, its `Model.importance` as a fraction of the total."""
        from ffmcli.analysis.explanation import compute_importance_by_id

        validation.check_is_fitted(self)
        if self.model_.trained.schema:
            by_column = {
                normalize_column_name(name): value
                for name, value in self.model_.importance().items()
            }
            importances = np.array(
                [by_column.get(normalize_column_name(name), 0) for name in self._columns]
            )
        else:
            importances = compute_importance_by_id(self.model_.trained, self.n_features_in_)
        return importances / (importances.sum() or 1)

    def _validate_rows(
        self, X: Any, as_table: bool, reset: bool = False, dtype: Any = "numeric"
    ) -> Any:
        if as_table and not reset and get_records(X):  # a dict may lack any key
            return X
        X = _convert_table(X)
        if as_table and not is_table(X):
            return self._name_columns(self._validate_rows(X, as_table=False, dtype=None))
        if as_table:
            if reset:
                self._columns = list(
                    map(str, X.schema.names if hasattr(X, "num_rows") else X.columns)
                )
            return validation.validate_data(self, X, reset=reset, skip_check_array=True)
        return validation.validate_data(
            self, X, reset=reset, accept_sparse="csr", dtype=dtype, ensure_all_finite="allow-nan"
        )

    def _name_columns(self, matrix: Any) -> Any:
        """Return `matrix` with the fitted frame's column names, which scikit-learn may strip."""
        columns = (matrix.toarray() if is_sparse(matrix) else matrix).T
        return dict(zip(self._columns, columns, strict=True))

    @use_setting_formatter(_format_parameter)
    def _compute_scores(self, X: Any) -> np.ndarray:
        validation.check_is_fitted(self)
        rows = self._validate_rows(X, as_table=self.model_.trained.schema_json is not None)
        return self.model_.predict(rows, raw=True, threads=self._get_thread_count())

    def _get_thread_count(self) -> int | None:
        if self.n_jobs is None or self.n_jobs >= 0:
            return self.n_jobs
        return max(get_core_count() + 1 + self.n_jobs, 1)


def _convert_table(X: Any) -> Any:
    """Return dicts, a lazy frame or a stream as an Arrow table, which has a shape and names."""
    if not is_table(X) or hasattr(X, "iloc") or hasattr(X, "get_columns"):
        return X
    from ffmcli.tables.read.frames import convert_to_arrow_table

    if records := get_records(X):
        names = dict.fromkeys(name for record in records for name in record)
        X = {name: [record.get(name) for record in records] for name in names}
    return convert_to_arrow_table(X)


def _unpack_eval_set(eval_set: Any) -> tuple[Any, np.ndarray]:
    try:
        rows, labels = eval_set[0] if len(eval_set) == 1 else eval_set
        return rows, validation.column_or_1d(labels)
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(
            "`eval_set` takes (X, y), with one label for each row. A Pipeline would transform y "
            "too, so there pass `X_val` and `y_val`, with transform_input=['X_val']"
        ) from error


def _is_matrix(frame: Any) -> bool:
    """Return whether a numeric `frame` is too wide for a table, or only wraps an array.

    scikit-learn requires a frame without column names to give the same predictions as its array.
    That holds here, unless it has integers and at least 30 rows, so that they may be ids.
    """
    is_unnamed = hasattr(frame, "iloc") and not any(isinstance(name, str) for name in frame.columns)
    is_wrapper = is_unnamed and (
        len(frame) < 30 or all(dtype.kind == "f" for dtype in frame.dtypes)
    )
    return is_wrapper or frame.shape[1] > limits.MAX_FIELDS


def _has_text(X: Any) -> bool:
    """Return whether `X` is a table with a column that is not numeric."""
    if not is_table(X):
        return False
    from pyarrow import types

    from ffmcli.tables.read.frames import convert_to_arrow_table

    numeric = types.is_integer, types.is_floating, types.is_boolean
    return not all(
        any(is_type(dtype) for is_type in numeric)
        for dtype in convert_to_arrow_table(X[:0]).schema.types
    )


@dataclass(repr=False, eq=False)
class FFMClassifier(ClassifierMixin, _Estimator):
    """A classifier for any two classes; `model` is any of those of `ffmcli.train`.

    X is an array, a sparse matrix or a data frame. `fields` gives the field of each column of a
    matrix. The other parameters are the options of `ffmcli.train`, with None for their defaults.
    After `fit`, `model_` is the `ffmcli.Model`, which predicts the second of `classes_`.

    `y` may also be fractions from 0 to 1, and the classes are then 0 and 1. `class_weight` is
    "balanced" or a dict by class.
    """

    _: KW_ONLY
    class_weight: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Update with new rows for `epochs`, by default 1. The first call needs two classes."""
        if self.class_weight == "balanced":
            raise UsageError("partial_fit takes class_weight as a dict, as it sees only some rows")
        self._update_model(X, y, sample_weight)
        if classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise DataError(f"classes must be those of the first rows: {self.classes_.tolist()}")
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the logit of the second class."""
        return self._compute_scores(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        scores = self._compute_scores(X)
        return compute_probabilities(np.column_stack([-scores, scores]))

    def predict(self, X: Any) -> np.ndarray:
        is_second = self._compute_scores(X) > 0
        return self.classes_[is_second.astype(np.intp)]

    def _encode_targets(self, y: np.ndarray, weights: Any, reset: bool = False) -> tuple[Any, Any]:
        """Apply `class_weight`. A soft label is that fraction of a row of the second class."""
        labels = self._encode_labels(y, reset).astype(float)
        if self.class_weight is None:
            return labels, weights
        weights = np.ones(len(y)) if weights is None else to_float_column(weights, "weights")
        validation.check_consistent_length(y, weights)
        fractions = np.array([1 - labels, labels])
        if reset:
            self._class_weights = self._compute_class_weights(fractions @ weights)
        fractions *= self._class_weights[:, None]
        totals = fractions.sum(axis=0)
        return np.divide(fractions[1], totals, out=labels, where=totals > 0), weights * totals

    def _compute_class_weights(self, totals: np.ndarray) -> np.ndarray:
        if self.class_weight == "balanced":
            return totals.mean() / np.where(totals > 0, totals, 1)
        if not isinstance(self.class_weight, dict) or self.class_weight.keys() - {*self.classes_}:
            raise UsageError(f"class_weight is 'balanced' or a dict by {self.classes_.tolist()}")
        return np.array([self.class_weight.get(label, 1) for label in self.classes_], float)

    def _encode_labels(self, y: np.ndarray, reset: bool) -> np.ndarray:
        is_soft = y.dtype.kind == "f" and ((y >= 0) & (y <= 1)).all() and (y % 1).any()
        if is_soft and reset:
            self.classes_ = np.arange(2)
        if is_soft and self.classes_.tolist() == [0, 1]:
            return y
        if reset:
            multiclass.check_classification_targets(y)
            self.classes_ = np.unique(y)
            if len(self.classes_) == 1:
                raise DataError("y has only one class, and training needs rows of both")
            if len(self.classes_) > 2:
                raise DataError(
                    f"Only binary classification is supported. For {len(self.classes_):,} "
                    "classes, wrap this estimator in OneVsRestClassifier."
                )
        elif len(unknown := y[~np.isin(y, self.classes_)]):
            raise DataError(
                f"the class {quote_text(str(unknown[0]))} was not among the first labels"
            )
        return y == self.classes_[1]


@dataclass(repr=False, eq=False)
class FFMRegressor(RegressorMixin, _Estimator):
    """A regressor. It takes the data and the parameters of `FFMClassifier`.

    `task` is "regression" for squared error, or "poisson" for counts.
    """

    _: KW_ONLY
    task: str = SQUARED_LOSS.task

    def _encode_targets(self, y: np.ndarray, weights: Any, reset: bool = False) -> tuple[Any, Any]:
        if self.task == LOGISTIC_LOSS.task:
            raise UsageError(f"FFMRegressor has no task={self.task!r}; use FFMClassifier")
        return y, weights

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Update with new rows for `epochs`, by default 1."""
        return self._update_model(X, y, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        scores = self._compute_scores(X)
        return np.asarray(self.model_.trained.spec.loss.predict(scores))
