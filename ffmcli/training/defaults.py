"""The settings of a run: the user's options, completed by defaults for the model and the data."""

import math
from typing import Any

import numpy as np

from ffmcli.config.messages import format_list, format_setting, log_info, warn
from ffmcli.config.settings import MODEL_WITHOUT_FIELDS, MODELS, Options, Settings
from ffmcli.data.features import Features
from ffmcli.data.id_check import has_per_field_ids, warn_of_per_field_ids
from ffmcli.data.stats import DataStats
from ffmcli.errors import UsageError
from ffmcli.losses.registry import get_loss
from ffmcli.models.registry import get_model_definition
from ffmcli.models.trained import TrainedModel
from ffmcli.training.cost import LARGE_DATA_ROWS, SMALL_DATA_ROWS, get_cost_ratio

_MIN_ROWS_FOR_INTERVALS = 100
_LARGE_ID_COUNT = 1_000_000
_MAX_WEIGHT_IMBALANCE = 4  # rows per effective row
_MAX_UNSCALED_VALUE = 10  # larger values harm training with a preset's fixed defaults
_PER_RUN_SETTINGS = ("epochs", "early_stop", "patience", "metrics", "seed")
_OPTIMIZER_SETTINGS = ("lr", "l2", "l1", "averaging", "bias_lr")


def inherit_options(options: Options, initial_model: TrainedModel | None) -> dict[str, Any]:
    """Complete `options` with the settings of `initial_model`; raise UsageError on a conflict."""
    if initial_model is None:
        return dict(options)
    spec, state = initial_model.spec, initial_model.state
    fixed = {
        "model": spec.model_type,
        "task": spec.task,
        "normalize": spec.normalize,
        "dialect": spec.dialect,
    }
    if (size := get_model_definition(spec.model_type).size) and not size.from_data:
        fixed[size.name] = getattr(spec, size.name)
    if initial_model.features.is_scaled:
        fixed["scale"] = True
    if state:
        fixed["optimizer"] = "adagrad" if "adagrad" in state else "ftrl"
    if "rowwise" in state and options.get("optimizer") != "adagrad":
        fixed["optimizer"] = "rowwise"
    for name, value in fixed.items():
        if options.get(name, value) != value:
            raise UsageError(
                f"{format_setting(name, options[name])} contradicts the initial model"
                + ("" if isinstance(value, bool) else f", which has {value}")
            )
    stored = initial_model.record.saved_settings
    keeps_optimizer = state or options.get("optimizer") in (None, stored.get("optimizer"))
    dropped = _PER_RUN_SETTINGS + (() if keeps_optimizer else _OPTIMIZER_SETTINGS)
    inherited = {name: value for name, value in stored.items() if name not in dropped}
    if options.get("epochs", 0) % 1:
        inherited.pop("checks", None)
    return {**inherited, **options, **fixed}


def choose_settings(options: Options, stats: DataStats) -> Settings:
    options, fieldless_option = dict(options), format_setting("model", MODEL_WITHOUT_FIELDS)
    if not stats.id_counts.has_fields:
        if "model" not in options:
            options["model"] = MODEL_WITHOUT_FIELDS
            log_info(f"{stats.name} has rows without fields: using {fieldless_option}.")
        elif get_model_definition(options["model"]).needs_fields:
            raise UsageError(
                f"{stats.name} has libsvm rows (id:value), and {options['model'].upper()} needs "
                f"fields. Use {fieldless_option}, or write the rows as field:id:value."
            )
    if options.get("l1"):
        options.setdefault("optimizer", "ftrl")
    base = Settings.from_options(options)
    if base.optimizer == "rowwise" and not get_model_definition(base.model).supports_rowwise:
        raise UsageError(
            f"{format_setting('model', base.model)} has no "
            f"{format_setting('optimizer', 'rowwise')}. Use "
            f"{format_setting('optimizer', 'adagrad')}."
        )
    return Settings.from_options(
        {**(base.preset.fixed_defaults or _compute_defaults(base, stats)), **options}
    )


def _compute_defaults(base: Settings, stats: DataStats) -> dict[str, Any]:
    """Return the defaults for rows with `stats`. `base` holds the user's options."""
    definition, loss = get_model_definition(base.model), get_loss(base.task)
    rules = definition.ranking_defaults if loss.is_ranking else definition.defaults
    if rules is None or (loss.is_ranking and base.optimizer == "rowwise"):
        conflict = (
            format_setting("optimizer", "rowwise") if rules else format_setting("model", base.model)
        )
        supported = ", ".join(
            name for name in MODELS if get_model_definition(name).ranking_defaults
        )
        raise UsageError(
            f"{format_setting('item')} does not go with {conflict}. It takes the models "
            f"{supported}."
        )
    defaults = {name: rule(stats) if callable(rule) else rule for name, rule in rules.items()}
    # More rows make the validation curve smoother and each epoch more expensive.
    defaults["patience"] = 1.0 if stats.row_count < LARGE_DATA_ROWS else 0.25
    if stats.row_count < SMALL_DATA_ROWS:
        defaults["patience"] = max(12 / get_cost_ratio(stats, base), 2.0)
    if stats.row_count < _MIN_ROWS_FOR_INTERVALS:
        defaults["checks"] = 1
    if stats.id_count > max(_LARGE_ID_COUNT, stats.entry_count / 3):
        # Most ids occur once, so a pass over the weights takes longer than one over the rows.
        defaults |= {"checks": 1, "averaging": 1.0}
    if base.epochs % 1:
        defaults.pop("checks", None)

    defaults["lr"] *= loss.lr_factor
    defaults["l2"] *= loss.l2_factor
    if base.optimizer == "sgd":
        defaults |= {"lr": loss.sgd_lr, "bias_lr": 0.005}
    if loss.is_ranking:
        # Ranking metrics are noisier and more expensive than a loss.
        defaults["patience"] = max(
            defaults["patience"], 6.0 if stats.row_count < LARGE_DATA_ROWS else 2.0
        )
        defaults |= {} if base.epochs % 1 else {"checks": 1, "averaging": 0.4}
    elif not base.normalize:
        # Values are √entries times larger, so weights must be that much smaller.
        entries_per_row = max(stats.entry_count / stats.row_count, 1)
        defaults["lr"] /= entries_per_row if base.optimizer == "sgd" else math.sqrt(entries_per_row)
        defaults["init_scale"] = defaults.get("init_scale", 0) / math.sqrt(entries_per_row)
        defaults["l2"] *= entries_per_row
        defaults["accumulator"] *= entries_per_row
    if (imbalance := stats.row_count / stats.labels.effective_rows) > _MAX_WEIGHT_IMBALANCE:
        # A few heavily weighted rows would each take a full step, but are no more informative.
        defaults["accumulator"] *= (imbalance / _MAX_WEIGHT_IMBALANCE) ** 2
    defaults["ftrl_beta"] = math.sqrt(defaults["accumulator"])
    if base.l1:
        defaults["averaging"] = 1.0  # an average would lose the exact zeros
    return {
        name: round_to_two_digits(value) if isinstance(value, float) else value
        for name, value in defaults.items()
    }


def round_to_two_digits(value: float) -> float:
    """Round to two significant digits, which keeps a printed command line short."""
    return float(f"{value:.2g}")


def report_features(features: Features, stats: DataStats, settings: Settings) -> None:
    """Report how the model reinterprets ids and rescales values, or warn that it does not."""

    def format_location(fields: np.ndarray, ids: np.ndarray, mask: np.ndarray) -> str:
        noun, keys = ("field", fields) if features.has_fields else ("id", ids)
        distinct = np.unique(keys[mask]).tolist()
        return f"{noun}{'s' if len(distinct) > 1 else ''} {format_list(distinct, str, 8)}"

    counts = stats.id_counts
    if features.ids_by_field:
        log_info(
            "The ids start again in each field, so one id in two fields counts as two features."
        )
    elif not settings.preset.validates_data and has_per_field_ids(counts):
        warn_of_per_field_ids(stats.name)
    if len(features.numbers):
        is_numeric = np.isin(np.arange(len(features)), features.numbers)
        location = format_location(features.fields[features.first_fields], features.ids, is_numeric)
        log_info(
            f"The numbers in {location} are centred or scaled; the model stores that. "
            f"{format_setting('scale', False)} leaves them alone."
        )
    elif features.scales.any():
        location = format_location(features.fields, features.ids, features.scales > 0)
        log_info(
            f"Values beyond ±1 in {location} are compressed to sign(x)·ln(1+|x|) and scaled; the "
            f"model stores that. {format_setting('scale', False)} leaves them alone."
        )
    elif settings.preset.fixed_defaults and (is_large := counts.peaks > _MAX_UNSCALED_VALUE).any():
        location = format_location(counts.fields, counts.ids, is_large)
        warn(
            f"Values up to {counts.peaks.max():g} in {location} dominate the other entries. "
            "Scale them, or use ffmcli train, which does."
        )
