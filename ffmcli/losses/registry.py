"""The loss of each task, and the settings that depend on it."""

from ffmcli.compat.presets import FFMCLI, Preset
from ffmcli.config.messages import format_setting
from ffmcli.config.settings import RANKING_METRICS, Options, Settings, parse_metric_cutoff
from ffmcli.errors import UsageError
from ffmcli.losses.base import Loss
from ffmcli.losses.binary import LogisticLoss, ThresholdedLogisticLoss
from ffmcli.losses.poisson import PoissonLoss
from ffmcli.losses.regression import SquaredLoss
from ffmcli.losses.softmax import SoftmaxLoss

LOGISTIC_LOSS, SQUARED_LOSS = LogisticLoss(), SquaredLoss()
_LOSSES = {loss.task: loss for loss in (LOGISTIC_LOSS, SQUARED_LOSS, PoissonLoss(), SoftmaxLoss())}


def get_loss(task: str, preset: Preset = FFMCLI) -> Loss:
    """Return the loss of `task`, with the rule for labels that `preset` has."""
    loss = _LOSSES[task]
    return (
        ThresholdedLogisticLoss() if loss.is_classification and preset.thresholds_labels else loss
    )


def get_training_loss(settings: Settings) -> Loss:
    return get_loss(settings.task, settings.preset)


def list_validation_metrics(settings: Settings) -> list[str]:
    loss = get_loss(settings.task)
    return [
        *dict.fromkeys(settings.metrics if loss.is_ranking else (loss.metric, *settings.metrics))
    ]


def check_options(options: Options) -> Settings:
    """Return the settings, or raise UsageError if `options` contradict each other or the task."""
    settings = Settings.from_options(options)
    loss, task = get_loss(settings.task), format_setting("task", settings.task)
    if settings.l1 and options.get("optimizer", "ftrl") != "ftrl":
        raise UsageError(f"{format_setting('l1')} needs {format_setting('optimizer', 'ftrl')}")
    if settings.keep_negatives < 1 and not loss.is_classification:
        raise UsageError(
            f"{format_setting('keep_negatives')} is for "
            f"{format_setting('task', LOGISTIC_LOSS.task)}"
        )
    if settings.user_half_life and not loss.is_ranking:
        raise UsageError(f"{format_setting('user_half_life')} is for {format_setting('item')}")
    if loss.is_ranking:
        if not all(map(parse_metric_cutoff, settings.metrics)):
            known = ", ".join(RANKING_METRICS)
            raise UsageError(
                f"with {format_setting('item')}, {format_setting('metrics')} is one such as {known}"
            )
    elif unsuitable := [name for name in settings.metrics if name not in loss.metrics]:
        raise UsageError(
            f"{format_setting('metrics', unsuitable[0])} does not suit {task}; choose from "
            + ", ".join(loss.metrics)
        )
    return settings
