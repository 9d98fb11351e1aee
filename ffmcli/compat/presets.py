"""Presets that select the behaviour of ffmcli, libffm or xLearn."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Preset:
    """A set of behaviour flags, with ffmcli's as defaults. Model files store `name` as dialect."""

    name: str
    supported_models: tuple[str, ...] | None = None  # None means all model types
    fixed_defaults: Mapping[str, Any] | None = None  # replace the data-dependent defaults

    has_linear_terms: bool = True  # the bias and the linear term
    normalizes_fm_pairs_twice: bool = False
    includes_unseen_in_norm: bool = False  # unseen features count fully towards a row's norm
    keeps_unknown_fields: bool = False  # in the linear term

    thresholds_labels: bool = False  # any label above 0 is positive
    validates_data: bool = True  # repair or reject clearly invalid data, instead of only warning
    centers_labels: bool = True  # start the bias at the click rate, and scale regression labels
    centers_initial_weights: bool = True  # if False, random initial weights are positive
    stops_on_worse_streak: bool = False  # if False, stop when the best loss does not improve
    has_contiguous_folds: bool = False
    decays_on_update: bool = True  # updates decay old state, and never save a worse model
    significant_digits: int = 7  # of a written prediction


_COMPAT_DEFAULTS = {"scale": False, "accumulator": 1, "bias_lr": 1e38, "checks": 1, "averaging": 1}

XLEARN_VERSION = "0.4.4"  # the version whose interface is implemented

FFMCLI = Preset("ffmcli")
LIBFFM = Preset(
    "libffm",
    supported_models=("ffm",),
    fixed_defaults={**_COMPAT_DEFAULTS, "init_scale": 1.0, "patience": 1},
    has_linear_terms=False,
    includes_unseen_in_norm=True,
    thresholds_labels=True,
    validates_data=False,
    centers_labels=False,
    centers_initial_weights=False,
    decays_on_update=False,
    significant_digits=6,
)
XLEARN = Preset(
    "xlearn",
    supported_models=("lr", "fm", "ffm"),
    fixed_defaults={**_COMPAT_DEFAULTS, "init_scale": 0.66, "patience": 2},
    normalizes_fm_pairs_twice=True,
    includes_unseen_in_norm=True,
    keeps_unknown_fields=True,
    thresholds_labels=True,
    validates_data=False,
    centers_labels=False,
    centers_initial_weights=False,
    stops_on_worse_streak=True,
    has_contiguous_folds=True,
    decays_on_update=False,
    significant_digits=6,
)
PRESETS = {preset.name: preset for preset in (FFMCLI, LIBFFM, XLEARN)}
