"""xLearn's parameters and their mapping to `Settings`. This module imports no numba."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from ffmcli.compat.presets import XLEARN
from ffmcli.config.messages import active_setting_formatter, quote_text
from ffmcli.config.settings import COMPAT_OPTIMIZERS, Settings
from ffmcli.errors import UsageError, use_setting_formatter

_PARAM_KEYS = (
    *("task", "metric", "opt", "log", "lr", "k", "lambda", "init", "epoch", "fold", "alpha"),
    *("beta", "lambda_1", "lambda_2", "nthread", "block_size", "stop_window", "seed"),
)
TASKS = {"binary": "binary", "reg": "regression"}
METRIC_TITLES = {
    "binary": {
        "acc": "Accuracy",
        "prec": "Precision",
        "recall": "Recall",
        "f1": "F1",
        "auc": "AUC",
    },
    "reg": {"mae": "MAE", "mape": "MAPE", "rmsd": "RMSD", "rmse": "RMSD"},
}
METRICS = (*METRIC_TITLES["binary"], *METRIC_TITLES["reg"], "none")

_OPTION_NAMES = {
    "model": "the model type (-s)",
    "task": "task (-s)",
    "optimizer": "opt (-p)",
    "factors": "k (-k)",
    "lr": "lr (-r) or FTRL's alpha",
    "l2": "lambda (-b) or FTRL's lambda_2",
    "l1": "lambda_1",
    "ftrl_beta": "beta",
    "init_scale": "init (-u)",
    "epochs": "epoch (-e)",
    "patience": "stop_window (-sw)",
    "seed": "seed",
    "folds": "fold (-f)",
    "valid": "setValidate (-v)",
    "metrics": "metric (-x)",
    "normalize": "disableNorm (--no-norm)",
    "threads": "nthread",
    "memory": "block_size (-block)",
}


@dataclass(frozen=True)
class Params:
    """Parameters with the names and defaults of xLearn's Python interface."""

    model_type: str = "lr"
    task: str = "binary"
    metric: str = "none"
    opt: str | None = None  # None means the initial model's, or else adagrad
    k: int | None = None  # None means the initial model's, or else 4
    lr: float = 0.2
    reg_lambda: float = 0.00002
    init: float = 0.66
    epoch: int = 10
    fold: int = 3
    alpha: float = 0.3
    beta: float = 1.0
    lambda_1: float = 0.00001
    lambda_2: float = 0.00002
    nthread: int | None = None
    block_size: int = 500
    stop_window: int = 2
    seed: int = 1
    on_disk: bool = False
    lock_free: bool = True
    early_stop: bool = True
    normalize: bool = True
    sign: bool = field(default=False, repr=False)
    sigmoid: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        for name, allowed in ("task", TASKS), ("metric", METRICS):
            if getattr(self, name) not in allowed:
                raise UsageError(f"{name} must be one of {', '.join(allowed)}")
        if self.opt not in (None, *COMPAT_OPTIMIZERS):
            raise UsageError(f"opt (-p) must be one of {', '.join(COMPAT_OPTIMIZERS)}")
        with use_xlearn_option_names():
            Settings.from_options(self.to_options())

    def merge_param_dict(self, param: Mapping[str, Any]) -> "Params":
        """Return a copy with the values of xLearn's `param` dictionary."""
        if unknown := [key for key in param if key not in _PARAM_KEYS]:
            raise UsageError(
                f"{quote_text(str(unknown[0]))} is not one of the keys {', '.join(_PARAM_KEYS)}"
            )
        changes = {"reg_lambda" if key == "lambda" else key: value for key, value in param.items()}
        changes.pop("log", None)
        return replace(self, **changes)

    @property
    def metric_title(self) -> str | None:
        """Return the metric's column title, or None if `metric` does not apply to `task`."""
        return METRIC_TITLES[self.task].get(self.metric)

    def to_options(self) -> dict[str, Any]:
        """Return the parameters that are set, keyed by their names in `Settings`."""
        options: dict[str, Any] = {
            "dialect": XLEARN.name,
            "model": self.model_type,
            "task": TASKS[self.task],
            "metrics": [self.metric.replace("rmsd", "rmse")] if self.metric_title else [],
            "optimizer": self.opt,
            "factors": self.k,
            "lr": self.lr,
            "l2": self.reg_lambda,
            "init_scale": self.init,
            "epochs": self.epoch,
            "patience": self.stop_window,
            "early_stop": self.early_stop,
            "seed": self.seed,
            "threads": (self.nthread or None) if self.lock_free else 1,
            "memory": int(self.block_size) << 20 if self.on_disk else None,
            "normalize": None if self.normalize and self.model_type != "lr" else False,
        }
        if self.opt == "ftrl":
            options.update(lr=self.alpha, ftrl_beta=self.beta, l1=self.lambda_1, l2=self.lambda_2)
        return {name: value for name, value in options.items() if value is not None}


def use_xlearn_option_names() -> AbstractContextManager[None]:
    """Return a context in which messages refer to settings by xLearn's names."""
    fallback = active_setting_formatter.get()
    return use_setting_formatter(
        lambda name, value: _OPTION_NAMES.get(name) or fallback(name, value)
    )
