"""Training and prediction with xLearn's behaviour, for its commands and its Python interface."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ffmcli.api import functions as api
from ffmcli.compat.formats import dense
from ffmcli.compat.presets import XLEARN
from ffmcli.compat.xlearn.epoch_table import INFO_PREFIX, EpochTable, convert_loss
from ffmcli.compat.xlearn.file_source import FieldAdapter, FileSource
from ffmcli.compat.xlearn.matrix import DMatrix
from ffmcli.compat.xlearn.params import TASKS, Params, use_xlearn_option_names
from ffmcli.config.messages import warn
from ffmcli.data.inputs import Data
from ffmcli.errors import UsageError
from ffmcli.scoring.predictions import PredictRequest
from ffmcli.system.file_types import PREDICTIONS
from ffmcli.system.outputs import check_files
from ffmcli.training.progress_printer import LineWriter
from ffmcli.training.request import TrainRequest

DataInput = api.Path | DMatrix


@dataclass(frozen=True)
class TrainingJob:
    params: Params
    train: DataInput
    valid: DataInput | None = None
    initial_model_path: api.Path | None = None

    def fit_model(
        self, table: EpochTable, binary_path: api.Path = "none", text_path: api.Path = "none"
    ) -> Any:
        """Train, and write the binary and the TXT model unless their path is `none`."""
        paths = {"xlearn": os.fspath(binary_path), "xlearn-text": os.fspath(text_path)}
        outputs = {file_format: path for file_format, path in paths.items() if path != "none"}
        model = self._run_training(table, outputs=outputs).model
        for file_format, path in outputs.items():
            title = "Model" if file_format == "xlearn" else "TXT Model"
            table.print_line(f"{INFO_PREFIX} {title} file: {path}")
        return model

    def cross_validate(self, table: EpochTable) -> None:
        if self.valid is not None:
            warn("Cross-validation ignores the validation data.")
        replace(self, valid=None)._run_training(table, folds=self.params.fold)

    def _run_training(self, table: EpochTable, **request_fields: Any) -> api.TrainResult:
        with use_xlearn_option_names():
            params, initial_model = self.params, self._load_initial_model()
            if initial_model and "ftrl_z" in initial_model.state:
                params = replace(params, opt=params.opt or "ftrl")
            validates = self.valid is not None or "folds" in request_fields
            if validates and params.metric != "none" and not params.metric_title:
                warn(f"The metric {params.metric} is ignored, because the task is {params.task}.")
            data = train = _open_source(self.train)
            valid = self.valid and _open_source(
                self.valid, lambda: getattr(train, "csv_feature_count", 0)
            )
            if not initial_model or len(initial_model.features.fields) == 1:
                data = FieldAdapter(train, has_fields=params.model_type == "ffm")
            options = {"valid": valid, "init_model": initial_model}
            request = TrainRequest.from_options(
                data, options, params.to_options(), **request_fields
            )
            return api.run_training(request, table)

    def _load_initial_model(self) -> Any:
        if self.initial_model_path is None:
            return None
        task, normalize = TASKS[self.params.task], None if self.params.normalize else False
        model = api.load(self.initial_model_path, task=task, normalize=normalize).trained
        if model.spec.preset is not XLEARN:
            raise UsageError(
                f"{os.fspath(self.initial_model_path)} is not in xLearn's format. Convert it with "
                "ffmcli export, or resume training with ffmcli train."
            )
        return model


def predict_with_saved_model(
    params: Params,
    test: DataInput,
    model_path: api.Path,
    output_path: api.Path | None,
    write_line: LineWriter,
) -> np.ndarray | None:
    """Write the predictions for `test` to `output_path`, or return them if it is None."""
    output_path = None if output_path is None else os.fspath(output_path)
    with use_xlearn_option_names():
        check_files([Data(test).path, os.fspath(model_path)], [(output_path, PREDICTIONS)])
        model = api.load(model_path, state=False, normalize=None if params.normalize else False)
    values = predict_with_model(params, test, model, output_path, write_line)
    return values if output_path is None else None


def predict_with_model(
    params: Params,
    test: DataInput,
    model: api.Model,
    output_path: str | None,
    write_line: LineWriter,
) -> np.ndarray:
    """Return the predictions for `test`, and write its loss with `write_line` if it has labels."""
    if params.sign and params.sigmoid:
        warn("Sign and sigmoid cancel each other, so these are the raw scores.")
    output_type: Any = (
        "score" if params.sign == params.sigmoid else "sign" if params.sign else "sigmoid"
    )
    source = _open_source(test, lambda: dense.get_dense_shape(model.trained)[0], is_prediction=True)
    request = PredictRequest(
        Data(source), output_path, output_type, preset=XLEARN, threads=params.nthread
    )
    with use_xlearn_option_names():
        values, loss = model.run_prediction(request)
    if loss is not None:
        xlearn_loss = convert_loss(loss, model.trained.spec.task)
        write_line(f"{INFO_PREFIX} The test loss is: {xlearn_loss:.6f}")
    return values.astype(np.float32)


def _open_source(
    data: DataInput, get_min_feature_count: Callable[[], int] = int, is_prediction: bool = False
) -> Any:
    if isinstance(data, DMatrix):
        return data
    return FileSource(os.fspath(data), get_min_feature_count, is_prediction)
