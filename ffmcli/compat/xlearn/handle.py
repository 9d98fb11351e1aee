"""The `XLearn` handle and its factory functions. Like xLearn's, it prints to standard output."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ffmcli import __version__
from ffmcli.api.functions import Path
from ffmcli.compat.presets import XLEARN_VERSION
from ffmcli.compat.xlearn.epoch_table import EpochTable
from ffmcli.compat.xlearn.jobs import DataInput, TrainingJob, predict_with_saved_model
from ffmcli.compat.xlearn.matrix import DMatrix
from ffmcli.compat.xlearn.params import Params
from ffmcli.errors import UsageError


class XLearn:
    """xLearn's model handle. Values from setters and from `param` persist across calls."""

    def __init__(self, model_type: str) -> None:
        self._params = Params(model_type)
        self._inputs: dict[str, DataInput] = {}
        self._initial_model_path: Path | None = None
        self._text_model_path: Path = "none"
        self._quiet = False

    def setTrain(self, train_path: DataInput) -> None:
        self._inputs["Train"] = _validate_input(train_path)

    def setValidate(self, val_path: DataInput) -> None:
        self._inputs["Validate"] = _validate_input(val_path)

    def setTest(self, test_path: DataInput) -> None:
        self._inputs["Test"] = _validate_input(test_path)

    def setPreModel(self, pre_model_path: Path) -> None:
        self._initial_model_path = pre_model_path or None

    def setTXTModel(self, model_path: Path) -> None:
        self._text_model_path = model_path

    def setQuiet(self) -> None:
        self._quiet = True

    def setOnDisk(self) -> None:
        self._params = replace(self._params, on_disk=True)

    def setNoBin(self) -> None:
        """Do nothing, because ffmcli writes no binary cache files."""

    def disableNorm(self) -> None:
        self._params = replace(self._params, normalize=False)

    def disableLockFree(self) -> None:
        self._params = replace(self._params, lock_free=False)

    def disableEarlyStop(self) -> None:
        self._params = replace(self._params, early_stop=False)

    def setSign(self) -> None:
        self._params = replace(self._params, sign=True)

    def setSigmoid(self) -> None:
        self._params = replace(self._params, sigmoid=True)

    def show(self) -> None:
        print(self._params)

    def fit(self, param: Mapping[str, Any], model_path: Path) -> None:
        """Train, and save the model in xLearn's format."""
        job = self._build_training_job(param)
        job.fit_model(
            EpochTable(self._params, print, self._quiet), model_path, self._text_model_path
        )

    def cv(self, param: Mapping[str, Any]) -> None:
        """Cross-validate, and print the folds' average."""
        self._build_training_job(param).cross_validate(EpochTable(self._params, print, self._quiet))

    def predict(self, model_path: Path, out_path: Path | None = None) -> np.ndarray | None:
        """Return the test rows' scores, or write them to `out_path` and return None."""
        test = self._require_input("Test")
        return predict_with_saved_model(self._params, test, model_path, out_path, print)

    def _build_training_job(self, param: Mapping[str, Any]) -> TrainingJob:
        self._params = self._params.merge_param_dict(param)
        train, valid = self._require_input("Train"), self._inputs.get("Validate")
        return TrainingJob(self._params, train, valid, self._initial_model_path)

    def _require_input(self, role: str) -> DataInput:
        if role not in self._inputs:
            raise UsageError(f"no {role.lower()} data is set: call set{role} first")
        return self._inputs[role]


def _validate_input(data: Any) -> DataInput:
    if not isinstance(data, str | os.PathLike | DMatrix):
        raise UsageError(f"the data must be a path or a DMatrix, not {type(data).__name__}")
    return data


def create_linear() -> XLearn:
    return XLearn("lr")


def create_fm() -> XLearn:
    return XLearn("fm")


def create_ffm() -> XLearn:
    return XLearn("ffm")


def hello() -> None:
    print(f"ffmcli {__version__}, with the interface of xLearn {XLEARN_VERSION}")
