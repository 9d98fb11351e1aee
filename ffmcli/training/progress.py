"""The progress callbacks of a training."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from ffmcli.config.settings import Settings
from ffmcli.models.record import ValidationPoint

if TYPE_CHECKING:
    from ffmcli.models.trained import TrainedModel

# The checkpoint's key for each field of `Trial`, in order.
_TRIAL_KEYS = "found", "badness", "kept", "ending", "model", "size", "size_by_field", "seconds"


class Trial(NamedTuple):
    """The result of one set of options in tuning."""

    options: dict[str, Any]  # the searched options
    objective_value: float = math.inf  # the first metric, negated if higher is better
    best_point: ValidationPoint | None = None  # None if the trial did not finish
    status: str = ""  # for display
    model_type: str = ""
    weight_count: int = 0
    field_aware_weight_count: int | None = None  # as an FFM; None if it cannot be blended
    seconds: float = 0

    def to_json(self) -> dict[str, Any]:
        content = dict(zip(_TRIAL_KEYS, self, strict=True))
        return content | {"kept": self.best_point and self.best_point.to_json()}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Trial":
        content = content | {"kept": content["kept"] and ValidationPoint.from_json(content["kept"])}
        return cls._make(content[key] for key in _TRIAL_KEYS)


class Observer:
    """The callbacks of a training. Each does nothing unless it is overridden."""

    def read(self, name: str, row_count: int) -> None:
        """Report that `row_count` more rows of the input `name` have been read."""

    def search(self, fraction: float) -> None:
        """Report that `fraction` of the search for crosses and settings is done."""

    def begin(self, model: "TrainedModel", settings: Settings, validates: bool) -> None:
        """Report the start of a run. A hold-out and each fold are separate runs."""

    def progress(self, epoch: int, fraction: float) -> None:
        """Report that `fraction` of `epoch` is done."""

    def point(self, point: ValidationPoint) -> None:
        """Report a validation point."""

    def end(self, best_point: ValidationPoint, /) -> None:
        """Report the end of a run, whose model has the weights of `best_point`."""

    def folds(self, fold_metrics: list[dict[str, float]], /) -> None:
        """Report the metrics of each fold at the end of cross-validation."""

    def trial(self, trial: Trial, is_best: bool) -> None:
        """Report a finished trial of tuning."""
