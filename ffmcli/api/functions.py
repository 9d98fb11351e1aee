"""The public functions, on which the commands and the other frontends are built."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from ffmcli.api.model import Model, Path, check_path
from ffmcli.config.table_options import TableOptions, convert_to_builtin
from ffmcli.data.inputs import Data
from ffmcli.errors import UsageError
from ffmcli.formats.files import read_model
from ffmcli.training.progress import Observer
from ffmcli.training.request import Budget, Splitter, TrainRequest


def load(
    path: Path, *, task: str | None = None, normalize: bool | None = None, state: bool = True
) -> Model:
    """Read a model of ffmcli, libffm or xLearn. That never runs code from the file.

    `task` and `normalize` are for xLearn's files that do not record them. `state=False` leaves out
    the optimiser's state, which only further training needs, and so halves the memory.
    """
    return Model(
        read_model(check_path(path), state, task=task, normalize=convert_to_builtin(normalize))
    )


def train(
    data: Any, labels: Any = None, *, observer: Observer | None = None, **options: Any
) -> Model:
    """Train a model.

    `data` is a path, a data frame, an Arrow stream, dicts, a 2-D array or a sparse matrix. Arrays
    need `labels`; a table needs them or `label="column"`. Options:

    - `fields`: the field of each column of an array. A dense array's columns default to one each.
    - `weights`: a weight for each row.
    - `valid`: validation data: like `data`, or `(data, labels)` or `(data, labels, weights)`.
    - `init_model`: a `Model`, or the path of one, to warm-start from.
    - `checkpoint`: a file to save the progress in, and to resume from if it exists.
    - `cluster`: the address of a Dask scheduler, or `local:N`.
    - The options of `ffmcli train`, as in docs/python.md: `model`, `epochs`, `factors` and so on.

    `observer` receives the progress.
    """
    request = TrainRequest.from_options(data, options | {"labels": labels})
    model = run_training(request, observer).model
    assert model
    return model


def cross_validate(
    data: Any,
    labels: Any = None,
    *,
    folds: Any = 5,
    groups: Any = None,
    observer: Observer | None = None,
    **options: Any,
) -> list[dict[str, float]]:
    """Return the loss and the `metrics` of each fold. It takes the options of `train`.

    `folds` is a fold count, a scikit-learn splitter with any `groups` that it needs, or pairs of
    the training rows and the validation rows.
    """
    if isinstance(folds, Integral) and groups is not None:
        raise UsageError("`groups` is for a splitter, such as `folds=GroupKFold(5)`")
    folds = int(folds) if isinstance(folds, Integral) else Splitter(folds, groups)
    request = TrainRequest.from_options(data, options | {"labels": labels}, folds=folds)
    return run_training(request, observer).folds


def tune(
    data: Any,
    labels: Any = None,
    *,
    trials: int | None = None,
    time: float | None = None,
    observer: Observer | None = None,
    **options: Any,
) -> Model:
    """Return the best model found within `trials` trials or `time` seconds.

    The `options` stay fixed, and the model's `tuned_options` hold the tuned values.
    """
    request = TrainRequest.from_options(
        data, options | {"labels": labels}, budget=Budget.from_limits(trials, time)
    )
    model = run_training(request, observer).model
    assert model
    return model


def evaluate(
    data: Any,
    models: Any,
    labels: Any = None,
    *,
    weights: Any = None,
    fields: Any = None,
    group: str | int | None = None,
    metrics: str | Sequence[str] = (),
    seen: Any = None,
    items: Any = None,
    threads: int | None = None,
    **table_options: Any,
) -> dict[str, Any]:
    """Return the report that `ffmcli evaluate` prints as JSON.

    `models` is a `Model` or a path, a list of them, or a dict of them by name.
    """
    from ffmcli.api.evaluate import run_evaluation

    if not isinstance(models, Mapping):
        numbered = enumerate(models if isinstance(models, list | tuple) else [models], 1)
        models = {Data(model).path or f"model {index}": model for index, model in numbered}
    is_valid = models and all(
        isinstance(model, Model | str | os.PathLike) for model in models.values()
    )
    if isinstance(data, Model) or not is_valid:
        raise UsageError("evaluate takes the data, and then a model, a path or a list of them")
    loaded = {
        str(name): model if isinstance(model, Model) else load(model, state=False)
        for name, model in models.items()
    }
    table = TableOptions(**table_options)
    return run_evaluation(
        loaded,
        Data(data, labels, weights, fields, table),
        None if group is None else str(group),
        [metrics] if isinstance(metrics, str) else metrics,
        Data.from_optional(seen, table),
        Data.from_optional(items, table),
        threads,
    )[0]


class TrainResult(NamedTuple):
    model: Model | None  # None if there were only folds
    folds: list[dict[str, float]]


def run_training(request: TrainRequest, observer: Observer | None = None) -> TrainResult:
    """Read the data, train or tune, and save the model. Every frontend trains through this."""
    from ffmcli.api.train import execute_training  # lazy, as prediction does not need it

    if observer is not None and not all(hasattr(observer, name) for name in ("read", "point")):
        raise UsageError(
            "`observer` takes an instance of a subclass of ffmcli.training.progress.Observer, not "
            f"a {type(observer).__name__}; override its method `point` to see each validation point"
        )
    trained, folds, tuned_options = execute_training(request, observer or Observer())
    if model := Model(trained) if trained else None:
        model.tuned_options = dict(tuned_options or {})
    return TrainResult(model, list(folds))
