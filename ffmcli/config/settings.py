"""Training settings. This module is cheap to import, so commands can validate options early."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Self

from ffmcli.compat.presets import FFMCLI, PRESETS, Preset
from ffmcli.config import limits
from ffmcli.config.messages import format_setting
from ffmcli.errors import UsageError

MODELS = ("ffm", "fm", "fwfm", "lr", "poly2", "plm")  # each is a module of `ffmcli.models`
DEFAULT_MODEL, MODEL_WITHOUT_FIELDS = "ffm", "fm"
TASKS = ("binary", "regression", "poisson")  # each is a module of `ffmcli.losses`
RANKING = "ranking"  # the task for implicit feedback: a table of positive rows only
COMPAT_OPTIMIZERS = ("adagrad", "sgd", "ftrl")
OPTIMIZERS = ("rowwise", *COMPAT_OPTIMIZERS)
TUNABLE_SETTINGS = ("factors", "regions", "lr", "l2", "accumulator")  # unless the user sets them
# The settings in which the models of a blend differ.
BLEND_SETTINGS = ("model", "factors", "lr", "l2", "accumulator")
HOLD_OUT_STRATEGIES = ("last", "random")
FORMATS = ("binary", "text", "libffm", "libffm-text", "xlearn", "xlearn-text", "vectors", "onnx")
RANKING_METRICS = ("ndcg@10", "map@10", "recall@10")  # any other cutoff is valid too
RANKING_VALIDATION_METRICS = ("ndcg@50", "ndcg@10")  # the larger cutoff has lower variance

Options = Mapping[str, Any]  # the settings that the user specified, by name


@dataclass(frozen=True)
class Settings:
    """All training settings. `training.defaults` adapts the defaults to the model and the data."""

    model: str = DEFAULT_MODEL
    task: str = "binary"
    optimizer: str = "adagrad"
    factors: int = 4
    regions: int = 12
    lr: float = 0.2
    l2: float = 0.00002
    l1: float = 0.0
    accumulator: float = 0.01  # the initial value of AdaGrad's G
    epochs: float = 100
    early_stop: bool = True
    patience: float = 1.0  # epochs without improvement before early stopping
    metrics: tuple[str, ...] = ()
    normalize: bool = True
    scale: bool = True
    min_count: int = 1
    keep_negatives: float = 1.0
    half_life: float | None = None  # in days; 0 disables the decay
    # For ranking, as a fraction of a user's rows; 0 disables the decay.
    user_half_life: float | None = None
    days: bool = True  # whether the day of the time column is a feature
    seed: int = 0
    threads: int | None = None
    memory: int | None = None

    # The remaining settings have no option. Presets and model defaults set them.
    dialect: str = FFMCLI.name
    # Initial weights lie within ±init_scale/√k; libffm's and xLearn's are positive.
    init_scale: float = 0.15
    linear_lr: float = 1.0  # the linear term's learning rate, as a multiple of lr
    bias_lr: float = 0.2  # the upper bound on the bias's learning rate
    ftrl_beta: float = 0.1
    checks: int = 4  # validations per epoch
    averaging: float = 0.3  # the coefficient of the newest weights in their moving average

    @classmethod
    def from_options(cls, options: Options) -> Self:
        if unknown := set(options) - set(_SETTING_NAMES):
            raise UsageError(f"there is no setting named '{min(unknown)}'")
        return cls(**options)

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                raise UsageError(f"{format_setting(name)} must be one of {', '.join(allowed)}")
        for name, (value_type, low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name in ("threads", "memory", "half_life", "user_half_life"):
                continue
            number_type = Integral if value_type is int else Real
            if not isinstance(value, number_type) or not low <= value <= high:  # type: ignore[operator]
                expected = _describe_range(value_type, low, high)
                raise UsageError(f"{format_setting(name)} must be {expected}, not {value}")
            object.__setattr__(self, name, value_type(value))  # NumPy's numbers are not JSON
        if self.epochs % 1 == 0:
            object.__setattr__(self, "epochs", int(self.epochs))
        object.__setattr__(self, "metrics", tuple(self.metrics))

    @property
    def preset(self) -> Preset:
        return PRESETS[self.dialect]


_SETTING_NAMES = [field.name for field in fields(Settings)]
USER_SETTING_NAMES = frozenset(_SETTING_NAMES[: _SETTING_NAMES.index("dialect")])


def parse_metric_cutoff(metric: str) -> int:
    """Return the K of a ranking metric such as `ndcg@K`, or 0 for any other name."""
    match = re.fullmatch(r"(?:ndcg|map|recall)@([1-9][0-9]{0,5})", str(metric))
    return int(match[1]) if match else 0


_CHOICES: dict[str, Any] = {
    "model": MODELS,
    "task": (*TASKS, RANKING),
    "optimizer": OPTIMIZERS,
    "dialect": PRESETS,
}
_MIN_POSITIVE, _MAX_MAGNITUDE = 1e-12, 1e12
_RANGES: dict[str, tuple[type, float, float]] = {
    "factors": (int, 1, limits.MAX_FACTORS),
    "regions": (int, 1, limits.MAX_REGIONS),
    "lr": (float, _MIN_POSITIVE, 1e38),
    "l2": (float, 0, 1e38),
    "l1": (float, 0, 1e38),
    "epochs": (float, _MIN_POSITIVE, _MAX_MAGNITUDE),
    "half_life": (float, 0, _MAX_MAGNITUDE),
    "user_half_life": (float, 0, _MAX_MAGNITUDE),
    "patience": (float, 0, math.inf),
    "min_count": (int, 1, math.inf),
    "keep_negatives": (float, _MIN_POSITIVE, 1),
    "seed": (int, 0, 2**63 - 1),
    "threads": (int, 1, limits.MAX_THREADS),
    "memory": (int, 0, math.inf),
    "init_scale": (float, 0, _MAX_MAGNITUDE),
    "accumulator": (float, _MIN_POSITIVE, _MAX_MAGNITUDE),
    "bias_lr": (float, _MIN_POSITIVE, 1e38),
    "linear_lr": (float, _MIN_POSITIVE, _MAX_MAGNITUDE),
    "ftrl_beta": (float, 0, _MAX_MAGNITUDE),
    "checks": (int, 1, 64),
    "averaging": (float, _MIN_POSITIVE, 1),
}


def _describe_range(value_type: type, low: float, high: float) -> str:
    lower_bound = "above 0" if low == _MIN_POSITIVE else f"at least {low}"
    upper_bound = f" and at most {high:,}" if high < _MAX_MAGNITUDE else ""
    return f"{'a whole number' if value_type is int else 'a number'}, {lower_bound}{upper_bound}"
