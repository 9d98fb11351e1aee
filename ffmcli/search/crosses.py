"""The search on a sample: first a few dissimilar settings, and then crosses one at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice, pairwise

from ffmcli.config.messages import escape_unprintable, log_info
from ffmcli.config.settings import TUNABLE_SETTINGS
from ffmcli.data.rows import QUAD
from ffmcli.losses.registry import get_loss
from ffmcli.search.candidates import rank_columns
from ffmcli.search.half_life import format_options
from ffmcli.search.sample_trials import (
    CONCURRENT_TRIALS,
    FieldIndices,
    SampleConfig,
    SampleResult,
    SampleTrials,
)
from ffmcli.system.resources import resolve_thread_count
from ffmcli.training.cost import LARGE_DATA_ROWS, estimate_training_seconds
from ffmcli.training.data import TrainingData
from ffmcli.training.splits import Split, get_hold_out

_MIN_TRAIN_ROWS, _MIN_VALID_ROWS = 900, 200
_MIN_SAMPLE_FRACTION = 0.1  # settings that suit a much smaller sample may not suit all rows
_BASE_BUDGET_SECONDS, _BUDGET_EPOCHS = 0.8, 10
_MAX_CROSSES, _MAX_CONSECUTIVE_FAILURES = 8, 3
_MAX_FIELDS_IN_CROSS, _MIN_LARGE_CROSS_COVERAGE = 12, 0.8
_HIGH_L2 = {"l2": 10}  # for ids that have few rows each, such as users and items
_LOW_LR = {"lr": 0.25, "accumulator": 0.02}  # lets rare values learn as fast as frequent ones
_MIN_ENTRIES_PER_ID = 500  # with fewer, `_LOW_LR` raised the loss on every table
_MAX_WEIGHT_COUNT, _MAX_EPOCH_SECONDS = 2e8, 1.2  # with more factors than the default
_COMPETITIVE_LOSS_RATIO = 1.003
# The standard errors that a gain must exceed.
_SETTINGS_Z_SCORE, _CROSS_Z_SCORE, _LEADING_CROSS_Z_SCORE, _FACTORS_Z_SCORE = 1.5, 2.0, 1.5, 2.0
_MIN_FACTORS_GAIN = 0.015  # a fraction of the loss


def search_options(
    data: TrainingData, effort: float = 1, fold: Split | None = None
) -> TrainingData:
    """Return `data` with the best crosses and settings, if its request allows a search.

    `effort` multiplies the budget. With `fold`, only that fold's training rows are used.
    """
    if not data.request.allows_search:
        return data
    request, settings, stats = data.request, data.resolve_settings(), data.stats
    searches_settings = not request.user_options.keys() & set(TUNABLE_SETTINGS)
    if not (settings.early_stop and (searches_settings or request.crosses)):
        return data
    if not ((split := get_hold_out(data, fold)) or request.valid):
        return data
    trials = SampleTrials(data, split)
    if len(trials.train.labels) < _MIN_TRAIN_ROWS or len(trials.valid.labels) < _MIN_VALID_ROWS:
        return data
    searches_settings &= len(trials.train.labels) >= _MIN_SAMPLE_FRACTION * stats.row_count
    epoch_seconds = estimate_training_seconds(
        stats, min(stats.row_count, LARGE_DATA_ROWS), settings.factors
    )
    budget = effort * (_BASE_BUDGET_SECONDS + _BUDGET_EPOCHS * epoch_seconds)
    data.observer.search(0)
    best, low_cost_best = _search_settings(trials, budget) if searches_settings else (None, None)
    steps = _search_crosses(trials, low_cost_best, budget, effort) if request.crosses else []
    if steps[1:] and best is low_cost_best:
        best = steps[-1]
    elif steps[1:] and best:  # more factors may already provide the gain of the crosses
        (crossed,) = trials.run_trials([best.config._replace(crosses=steps[-1].config.crosses)])
        if crossed.is_better_than(best, _CROSS_Z_SCORE):
            best = crossed
    if not best:
        return data
    for before, after in pairwise(steps if best.config.crosses else []):
        _report_cross(trials, before, after)
    fields = trials.schema.fields
    crosses = [tuple(fields[index].name for index in cross) for cross in best.config.crosses]
    del trials  # frees the samples before the rows are read again
    data = data.override_options({"cross": (*request.train.table_options.cross, *crosses)})
    if options := best.config.compute_options(data):
        log_info(f"These settings did better than the defaults: {format_options(options)}")
    return data.override_options(options)


def _search_settings(trials: SampleTrials, budget: float) -> tuple[SampleResult, SampleResult]:
    """Return the best result, and the best with at most the default number of factors."""
    stats, factors = trials.data.stats, trials.data.resolve_settings().factors
    configs = {"high l2": SampleConfig((), QUAD, _HIGH_L2), "default": SampleConfig()}
    if stats.entry_count > _MIN_ENTRIES_PER_ID * stats.id_count:
        configs = {"low lr": SampleConfig((), QUAD, _LOW_LR), **configs}
    if factors > QUAD:
        configs["few factors"] = SampleConfig((), QUAD)
    results = dict(zip(configs, trials.run_trials([*configs.values()]), strict=True))
    default, high_l2 = results["default"], results["high l2"]
    few_factors, best = results.get("few factors", default), _select_best(results.values(), default)

    # Training time grows with factors, so raise them only if these trials suggest a lower loss.
    is_competitive = high_l2.loss < _COMPETITIVE_LOSS_RATIO * min(few_factors.loss, best.loss)
    has_signal = high_l2.is_better_than(trials.evaluate_constant(), _SETTINGS_Z_SCORE)
    promising = [high_l2] if is_competitive and has_signal else []
    if default.is_better_than(few_factors, _FACTORS_Z_SCORE, _MIN_FACTORS_GAIN):
        promising.append(default)
    epochs = max((result.epochs for result in promising), default=0)
    if not promising or (max_factors := _find_max_factors(trials, epochs, budget)) <= factors:
        return best, best
    larger_configs = [result.config._replace(factors=max_factors) for result in promising]
    return _select_best(trials.run_trials(larger_configs), best), best


def _select_best(results: Iterable[SampleResult], baseline: SampleResult) -> SampleResult:
    better = (result for result in results if result.is_better_than(baseline, _SETTINGS_Z_SCORE))
    return min(better, key=lambda result: result.loss, default=baseline)


def _find_max_factors(trials: SampleTrials, epochs: float, budget: float) -> int:
    """Return the largest number of factors that is affordable on the sample and on all rows."""
    stats, trial_rows = trials.data.stats, len(trials.train.labels) * epochs
    for factors in 32, 16, 8:
        if (
            stats.id_count * stats.field_count * factors <= _MAX_WEIGHT_COUNT
            and estimate_training_seconds(stats, stats.row_count, factors) <= _MAX_EPOCH_SECONDS
            and estimate_training_seconds(stats, trial_rows, factors) <= 1.5 * budget
        ):
            return factors
    return QUAD


def _search_crosses(
    trials: SampleTrials, baseline: SampleResult | None, budget: float, effort: float
) -> list[SampleResult]:
    """Return the baseline, and then the result after each cross that greedy selection adds."""
    steps, pending = [baseline] if baseline else [], _iter_cross_candidates(trials)
    retries: dict[FieldIndices, float] = {}
    failure_count = 0
    while z_scores := retries | dict(islice(pending, CONCURRENT_TRIALS - len(retries))):
        steps = steps or trials.run_trials([SampleConfig()])
        best, config = steps[-1], steps[-1].config
        configs = [config._replace(crosses=(*config.crosses, cross)) for cross in z_scores]
        better = [
            result
            for result in sorted(trials.run_trials(configs), key=lambda result: result.loss)
            if result.is_better_than(best, z_scores[result.config.crosses[-1]])
        ]
        steps += better[:1]
        retries = {(cross := result.config.crosses[-1]): z_scores[cross] for result in better[1:]}
        failure_count = 0 if better else failure_count + 1
        trials.data.observer.search(trials.total_cost / budget)
        if (
            trials.total_cost + steps[-1].cost > budget
            or len(steps) > _MAX_CROSSES
            or failure_count >= effort * _MAX_CONSECUTIVE_FAILURES
        ):
            break
    return steps


def _iter_cross_candidates(trials: SampleTrials) -> Iterator[tuple[FieldIndices, float]]:
    """Yield crosses, the most promising first, each with the z-score that its gain must exceed.

    A cross is useless if the validation rows lack its values. A pair that scores far above all
    others on the training rows is not subject to multiple comparisons, so its threshold is lower.
    """
    train, fields, settings = trials.train, trials.fields, trials.data.request.settings
    if len(fields) < 2:
        return
    existing = [cross.source_fields for cross in trials.schema.crosses]
    threads = resolve_thread_count(settings.threads)
    ranked = rank_columns(trials.columns[0], train.labels, train.weights, settings.task, threads)
    scores = {
        (fields[first], fields[second]): score for (first, second), score in ranked.pairs.items()
    }
    if scores and (cross := _find_large_cross(trials, ranked.columns)) and cross not in existing:
        yield cross, _CROSS_Z_SCORE
    coverages: dict[FieldIndices, float] = {}
    is_first = True
    while scores:
        pair = max(scores, key=scores.__getitem__)
        if pair not in coverages:
            coverages[pair] = trials.compute_coverage(pair)
            scores[pair] *= coverages[pair] ** 2
            continue
        score = scores.pop(pair)
        if coverages[pair] > 0.5 and pair not in existing:
            is_leading = is_first and scores and score > 2 * max(scores.values())
            yield pair, _LEADING_CROSS_Z_SCORE if is_leading else _CROSS_Z_SCORE
            is_first = False


def _find_large_cross(trials: SampleTrials, columns: list[int]) -> FieldIndices:
    """Return the most leading `columns`, at least three, whose combined values mostly recur.

    Such a cross helps if whole contexts repeat. The result is empty if there is none.
    """
    cross: FieldIndices = ()
    for count in range(3, min(len(columns), _MAX_FIELDS_IN_CROSS) + 1):
        larger = tuple(sorted(trials.fields[column] for column in columns[:count]))
        if trials.compute_coverage(larger) < _MIN_LARGE_CROSS_COVERAGE:
            break
        cross = larger
    return cross


def _report_cross(trials: SampleTrials, before: SampleResult, after: SampleResult) -> None:
    name = escape_unprintable(trials.schema.format_cross_name(after.config.crosses[-1]))
    loss = get_loss(trials.data.request.settings.task)
    log_info(
        f"Adding the cross {name}: it took a trial's valid {loss.metric} from "
        f"{loss.compute_metric(before.loss):.5g} to {loss.compute_metric(after.loss):.5g}."
    )
