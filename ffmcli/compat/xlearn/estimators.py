"""xLearn's LRModel, FMModel and FFMModel. Their defaults differ from its other APIs'."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from ffmcli.api.functions import Model
from ffmcli.compat.formats import dense
from ffmcli.compat.xlearn.epoch_table import EpochTable
from ffmcli.compat.xlearn.jobs import DataInput, TrainingJob, predict_with_model
from ffmcli.compat.xlearn.matrix import DMatrix
from ffmcli.compat.xlearn.params import Params
from ffmcli.errors import DataError, UsageError, import_extra

_BaseEstimator: Any = import_extra("sklearn.base", "sklearn").BaseEstimator


class _Estimator(_BaseEstimator):
    _MODEL_TYPE: str

    def __init__(
        self, model_type: str | None = None, task: str = "binary", metric: str = "auc",
        block_size: int = 500, lr: float = 0.2, k: int = 4, reg_lambda: float = 0.1,
        init: float = 0.1, fold: int = 1, epoch: int = 5, stop_window: int = 2, opt: str = "sgd",
        nthread: int | None = None, n_jobs: int = 4, alpha: float = 1, beta: float = 1,
        lambda_1: float = 1, lambda_2: float = 1, seed: int = 1, **kwargs: Any,
    ) -> None:  # fmt: skip
        if model_type not in (None, self._MODEL_TYPE):
            raise UsageError(f"the model_type of {type(self).__name__} is '{self._MODEL_TYPE}'")
        self.model_type, self.task, self.metric = model_type or self._MODEL_TYPE, task, metric
        self.block_size, self.lr, self.k, self.reg_lambda = block_size, lr, k, reg_lambda
        self.init, self.fold, self.epoch, self.stop_window = init, fold, epoch, stop_window
        self.opt, self.nthread, self.n_jobs, self.seed = opt, nthread, n_jobs, seed
        self.alpha, self.beta, self.lambda_1, self.lambda_2 = alpha, beta, lambda_1, lambda_2

    def get_xlearn_params(self) -> dict[str, Any]:
        """Return the parameters as the `param` dictionary of `XLearn.fit`."""
        param = self.get_params()
        del param["model_type"], param["n_jobs"]
        param["lambda"] = param.pop("reg_lambda")
        return param | {"nthread": max(self.nthread or self.n_jobs or 0, 0)}

    def fit(
        self, X: Any, y: Any = None, fields: Any = None, is_lock_free: bool = True,
        is_instance_norm: bool = True, eval_set: Any = None, is_quiet: bool = False,
    ) -> "_Estimator":  # fmt: skip
        """Train on `X`, a path or an array with labels `y`. `eval_set` is a path or `[X, y]`."""
        if self._MODEL_TYPE == "ffm" and fields is None and not _is_path(X):
            raise UsageError("FFMModel needs the field of each column: pass fields")
        if not (eval_set is None or _is_path(eval_set) or len(eval_set) == 2):
            raise UsageError("eval_set is a path, or [X, y]")
        self.fields, self._column_count = fields, None if _is_path(X) else np.shape(X)[-1]
        valid = eval_set if eval_set is None or _is_path(eval_set) else self._build_input(*eval_set)
        params = Params(self._MODEL_TYPE).merge_param_dict(self.get_xlearn_params())
        params = replace(params, lock_free=is_lock_free, normalize=is_instance_norm)
        table = EpochTable(params, print, is_quiet)
        self.model_ = TrainingJob(params, self._build_input(X, y), valid).fit_model(table)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's probability, or its value for regression."""
        model = self.get_model()
        params = Params(sigmoid=model.trained.spec.loss.is_classification)
        return predict_with_model(params, self._build_input(X), model, None, print)

    def get_model(self) -> Model:
        if not hasattr(self, "model_"):
            raise UsageError("there is no model yet: call fit first")
        return self.model_

    @property
    def weights(self) -> tuple[np.ndarray, np.ndarray | None] | None:
        """Return the bias followed by the linear weights, and the vectors in TXT model order."""
        if not hasattr(self, "model_"):
            return None
        model, weights = self.model_.trained, self.model_.weights()
        id_count = max(dense.get_dense_shape(model)[0], self._column_count or 0)
        ids = model.features.ids.astype(np.int64)
        linear = np.zeros(1 + id_count, np.float32)
        linear[0], linear[1 + ids] = weights["bias"].item(), weights["linear"].ravel()
        if "latent" not in weights:
            return linear, None
        fields = (
            model.features.fields.astype(np.int64) if self._MODEL_TYPE == "ffm" else np.array([0])
        )
        latent = np.zeros((id_count, fields.max() + 1, model.spec.factors), np.float32)
        latent[np.ix_(ids, fields)] = weights["latent"].reshape(len(ids), len(fields), -1)
        return linear, latent.reshape(-1, model.spec.factors)

    def _build_input(self, X: Any, y: Any = None) -> DataInput:
        if _is_path(X):
            return X
        matrix = DMatrix(X, y, self.fields)
        if self._column_count not in (None, matrix.shape[1]):
            raise DataError(
                f"X has {matrix.shape[1]:,} columns, but training had {self._column_count:,}"
            )
        return matrix


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


class LRModel(_Estimator):
    """A linear model."""

    _MODEL_TYPE = "lr"


class FMModel(_Estimator):
    """A factorization machine."""

    _MODEL_TYPE = "fm"


class FFMModel(_Estimator):
    """A field-aware factorization machine."""

    _MODEL_TYPE = "ffm"
