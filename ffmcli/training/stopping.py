"""The early-stopping rules."""

import math
from itertools import pairwise

from ffmcli.config.messages import format_setting
from ffmcli.config.settings import Settings
from ffmcli.errors import DataError
from ffmcli.losses.metrics import is_higher_better
from ffmcli.losses.registry import get_loss
from ffmcli.models.record import ValidationPoint

_FAST_IMPROVEMENT = 0.008  # relative change of the objective value per epoch


def get_objective_value(point: ValidationPoint, settings: Settings) -> float:
    """Return the first validation metric, negated if higher is better."""
    name = (*settings.metrics, get_loss(settings.task).metric)[0]
    if math.isnan(value := point.valid[name]):
        raise DataError(
            f"the {name} of the validation rows is not defined. They need both classes and some "
            f"weight; or choose another metric with {format_setting('metrics')}."
        )
    return -value if is_higher_better(name) else value


def should_stop(history: list[ValidationPoint], best: ValidationPoint, settings: Settings) -> bool:
    if settings.preset.stops_on_worse_streak:
        streak = math.floor(min(settings.patience, len(history))) + 1
        values = [get_objective_value(point, settings) for point in history[-streak - 1 :]]
        curve = [-math.inf, *values][-streak - 1 :]
        return len(curve) > streak and all(before < after for before, after in pairwise(curve))
    return history[-1] is not best and history[-1].epoch - best.epoch >= settings.patience


def is_improving_fast(history: list[ValidationPoint], settings: Settings) -> bool:
    """Return whether the next point is unlikely to be the best, so it need not be validated."""
    if len(history) < 2:
        return True
    before, after = (get_objective_value(point, settings) for point in history[-2:])
    return before - after > _FAST_IMPROVEMENT * abs(after) * (history[-1].epoch - history[-2].epoch)
