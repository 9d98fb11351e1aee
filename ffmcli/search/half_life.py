"""The search for half-lives, which down-weight older rows. It validates on later rows."""

import math
from dataclasses import replace
from typing import Any

from ffmcli.config.messages import format_setting, log_info
from ffmcli.config.settings import Options
from ffmcli.data.selection import BY_RANDOM, get_holdout_fraction
from ffmcli.losses.registry import get_loss
from ffmcli.search.significance import is_significant_gain
from ffmcli.temporal.unseen_days import has_day_features
from ffmcli.training.defaults import round_to_two_digits
from ffmcli.training.loop import RunContext, run_trial
from ffmcli.training.plan import Run
from ffmcli.training.stopping import get_objective_value

_HALVINGS = (4, 12)  # over the time range of the log
_USER_HALF_LIVES = (0.25, 0.12)
_MIN_HOUR_COUNT = 5
_MIN_RELATIVE_GAIN = 0.01  # a smaller gain often turns into a loss on later rows
_MIN_RELATIVE_RANKING_GAIN = 0.03  # ranking metrics are noisier
_NOISE_SCALE = 0.6  # divided by √(validation rows), a relative gain that noise seldom reaches


def format_options(options: Options) -> str:
    return " ".join(format_setting(name, value) for name, value in options.items())


def list_half_life_candidates(run: Run) -> dict[str, list[float]]:
    """Return the values to try for each half-life setting, longest first."""
    settings, split, candidates = run.settings, run.split, dict[str, list[float]]()
    if not (run.has_validation and settings.early_stop) or run.data.request.initial_model:
        return {}
    is_ordered = not split or split.valid.mode != BY_RANDOM
    if get_loss(settings.task).is_ranking and settings.user_half_life is None and is_ordered:
        candidates["user_half_life"] = [*_USER_HALF_LIVES]
    if settings.half_life is None and (half_lives := _list_half_lives_in_days(run)):
        candidates["half_life"] = half_lives
    return candidates


def _list_half_lives_in_days(run: Run) -> list[float]:
    hours, valid = run.data.stats.hours, run.data.valid_stats and run.data.valid_stats.hours
    if len(hours.hours) < _MIN_HOUR_COUNT:
        return []
    start = hours.compute_quantile(0.01)
    end = min(hours.compute_quantile(0.99), hours.find_latest_time())
    is_valid_later = (
        run.split.is_by_time
        if run.split
        else valid
        and len(valid.hours)
        and valid.compute_quantile(0.1) >= hours.compute_quantile(0.95)
    )
    if not (is_valid_later and end > start):
        return []
    rounded = (round_to_two_digits((end - start) / halvings) for halvings in _HALVINGS)
    return [days if days % 1 else int(days) for days in rounded]


def choose_half_lives(
    best: Run, candidates: dict[str, list[float]], context: RunContext
) -> tuple[Run, dict[str, Any]]:
    """Return the best trial and the settings that it changed, starting from the trial `best`.

    Each half-life must gain significantly over the previous one, and the first over none. Day
    features absorb drift that the other weights should follow, so it is tried without them first.
    """
    data, settings = best.data, best.settings
    valid_row_count = (
        data.valid_stats.row_count
        if data.valid_stats
        else get_holdout_fraction(data.stats.row_count) * data.stats.row_count
    )
    is_ranking = get_loss(settings.task).is_ranking
    tolerance = max(
        _MIN_RELATIVE_RANKING_GAIN if is_ranking else _MIN_RELATIVE_GAIN,
        _NOISE_SCALE / math.sqrt(valid_row_count),
    )
    best_options, has_days = dict[str, Any](), has_day_features(data.schema, settings)
    variants: list[dict[str, Any]] = [{"days": False}, {}] if has_days else [{}]
    for name, half_lives in candidates.items():
        for half_life in half_lives:
            for variant in variants:
                options: dict[str, Any] = {**best_options, **variant, name: half_life}
                log_info(f"Letting recent rows count more: {format_options(options)}")
                run = Run(data, replace(settings, **options), best.epochs, best.split)
                trial = run_trial(run, context)
                if is_significant_gain(_get_trial_value(trial), _get_trial_value(best), tolerance):
                    best, best_options, variants = trial, options, [variant]
                    break
            else:
                break
    if candidates:
        log_info(
            f"Keeping {format_options(best_options)}" if best_options else "All rows count alike."
        )
    return best, best_options


def _get_trial_value(trial: Run) -> float:
    assert trial.trial_record and trial.trial_record.best_point
    return get_objective_value(trial.trial_record.best_point, trial.settings)
