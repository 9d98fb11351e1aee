"""An immutable training request, validated as far as possible without the data."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from ffmcli.config.messages import format_setting
from ffmcli.config.settings import (
    BLEND_SETTINGS,
    HOLD_OUT_STRATEGIES,
    RANKING,
    RANKING_VALIDATION_METRICS,
    USER_SETTING_NAMES,
    Options,
    Settings,
)
from ffmcli.config.table_options import TableOptions, convert_to_builtin, is_table
from ffmcli.data.inputs import Data
from ffmcli.errors import UsageError
from ffmcli.system.file_types import CHECKPOINT, MODEL
from ffmcli.system.outputs import check_files, is_stream
from ffmcli.system.resources import parse_size

if TYPE_CHECKING:
    from ffmcli.models.trained import TrainedModel

_TABLE_OPTIONS = {field.name for field in fields(TableOptions)} - {"task"}
_DATA_OPTIONS = "labels", "weights", "fields", "valid", "init_model", "cluster"
_CONFLICTS = {
    "folds": ("valid",),
    "hold_out": ("valid",),
    "blend": ("init_model", "folds", "checkpoint"),
    "item": ("blend", "labels", "task"),
}


class Budget(NamedTuple):
    """The limits of tuning."""

    trials: float
    seconds: float
    is_extensible: bool = False  # whether `seconds` grows if trials are slow

    @classmethod
    def from_limits(cls, trials: Any, seconds: Any) -> "Budget":
        """Validate the user's limits. None is no limit, and no limit at all is the default."""
        trials = math.inf if trials is None else convert_to_builtin(trials)
        seconds = math.inf if seconds is None else convert_to_builtin(seconds)
        are_numbers = all(isinstance(limit, Real) for limit in (trials, seconds))
        if not (are_numbers and trials >= 1 and seconds >= 0):
            raise UsageError("tuning takes at least 1 trial, and a time of 0 seconds or more")
        return cls(trials, seconds) if min(trials, seconds) < math.inf else DEFAULT_BUDGET


DEFAULT_BUDGET = Budget(trials=80, seconds=100, is_extensible=True)


class Splitter(NamedTuple):
    """Folds that the caller defines."""

    folds: Any  # a scikit-learn splitter, or pairs of training and validation row indices
    groups: Any = None


@dataclass(frozen=True)
class TrainRequest:
    train: Data  # holds all table options
    valid: Data | None = None
    user_options: Options = field(default_factory=dict)
    init_model: Any = None  # a path or a TrainedModel
    cluster: str | None = None
    outputs: Mapping[str, str] = field(default_factory=dict)  # the path for each file format
    folds: int | Splitter | None = None  # cross-validate; a model is trained only for `outputs`
    budget: Budget | None = None  # tune
    checkpoint: str | None = None
    hold_out: str | None = None
    retrain: bool = False
    crosses: bool = True  # whether to search for crosses
    blend: tuple[Options, ...] = ()  # the weight (`share`) and the settings of each member
    extra_train: Data | None = None  # the former validation rows, when retraining

    @classmethod
    def from_options(
        cls, data: Any, options: Options, internal: Options | None = None, **overrides: Any
    ) -> Self:
        """Parse the options of `ffmcli.train`.

        `internal` holds settings that are not public options. `overrides` are request fields.
        """
        options = {
            name: value if name in _DATA_OPTIONS else convert_to_builtin(value)
            for name, value in options.items()
            if value is not None
        }
        table_options = TableOptions(
            **{name: options.pop(name) for name in _TABLE_OPTIONS & options.keys()}
        )
        labels, weights, column_fields, valid, init_model, cluster = (
            options.pop(name, None) for name in _DATA_OPTIONS
        )
        if "checkpoint" in options:
            overrides["checkpoint"] = os.fspath(options.pop("checkpoint"))
        overrides |= {
            name: options.pop(name) for name in options.keys() & {"hold_out", "retrain", "crosses"}
        }
        overrides["blend"] = _parse_blend(options.pop("blend", ()))
        if unknown := options.keys() - USER_SETTING_NAMES:
            raise UsageError(f"there is no option named '{min(unknown)}'")
        if isinstance(valid, tuple) and not 1 <= len(valid) <= 3:
            raise UsageError("valid takes the data, (data, labels) or (data, labels, weights)")
        if valid is not None:
            valid = Data(*valid) if isinstance(valid, tuple) else Data(valid)
            valid = replace(valid, table_options=table_options)
        if isinstance(options.get("metrics"), str):
            options["metrics"] = [options["metrics"]]
        if isinstance(options.get("memory"), str):
            options["memory"] = parse_size(options["memory"])
        train = Data(data, labels, weights, column_fields, table_options)
        init_model = getattr(init_model, "trained", init_model)  # unwraps a Model
        if not (isinstance(init_model, str | os.PathLike | None) or hasattr(init_model, "spec")):
            raise UsageError(
                f"{format_setting('init_model')} takes a Model or a path, "
                f"not a {type(init_model).__name__}"
            )
        request = cls(
            train, valid, options | dict(internal or {}), init_model, cluster, **overrides
        )
        request._check_settings()
        request._check_conflicts()
        request._check_files()
        if init_model is None:
            _ = request.settings  # checks them against the task; last, because it imports numba
        return request

    def _check_settings(self) -> None:
        Settings.from_options(
            {**self.user_options, **({"task": RANKING} if self.train.table_options.item else {})}
        )
        if self.user_options.get("task") == RANKING:
            raise UsageError(
                f"to learn from positives alone, give {format_setting('item')} and no task"
            )
        if isinstance(self.folds, int) and self.folds < 2:
            raise UsageError(f"{format_setting('folds')} takes from 2 folds up")
        if isinstance(self.folds, Splitter) and (self.cluster or self.checkpoint):
            conflict = format_setting("cluster" if self.cluster else "checkpoint")
            raise UsageError(
                f"with {conflict}, {format_setting('folds')} takes a number and no splitter"
            )
        if self.hold_out not in (None, *HOLD_OUT_STRATEGIES):
            raise UsageError(
                f"{format_setting('hold_out')} must be one of {', '.join(HOLD_OUT_STRATEGIES)}"
            )
        if self.retrain and not self.valid:
            raise UsageError(
                f"{format_setting('retrain')} adds the rows of {format_setting('valid')}; give that"
            )

    def _check_conflicts(self) -> None:
        values = vars(self) | {
            "blend": self.blend or None,
            "item": self.train.table_options.item or None,
            "labels": self.train.labels,
            "task": self.user_options.get("task"),
        }
        for name, conflicts in _CONFLICTS.items():
            for conflict in conflicts:
                if values[name] is not None and values[conflict] is not None:
                    raise UsageError(
                        f"{format_setting(name)} contradicts {format_setting(conflict)}"
                    )

    def _check_files(self) -> None:
        if self.checkpoint is not None and (self.checkpoint == "-" or is_stream(self.checkpoint)):
            raise UsageError(f"{format_setting('checkpoint')} takes a file, not a pipe or a device")
        inputs = [data.path for data in (self.train, self.valid) if data]
        if self.retrain and any(path == "-" or is_stream(path) for path in filter(None, inputs)):
            raise UsageError(
                f"{format_setting('retrain')} reads the data twice, so it takes no pipes"
            )
        outputs = [(path, MODEL) for path in self.outputs.values()]
        check_files([*inputs, Data(self.init_model).path])  # the model may be updated in place
        check_files(inputs, [*outputs, (self.checkpoint, CHECKPOINT)])

    @cached_property
    def initial_model(self) -> "TrainedModel | None":
        """The model to warm-start from, read from its file if `init_model` is a path."""
        if (path := Data(self.init_model).path) is None:
            return self.init_model
        from ffmcli.formats.files import read_model

        assumed: dict[str, Any] = {
            name: self.user_options.get(name) for name in ("task", "normalize")
        }
        return read_model(path, with_state=True, **assumed)

    @cached_property
    def is_table(self) -> bool:
        options = self.train.table_options
        has_schema = self.initial_model and self.initial_model.schema_json
        if has_schema or options.label is not None or options.item or is_table(self.train.rows):
            return True
        if replace(options, min_count=None, skip_bad_rows=False) != TableOptions():
            raise UsageError(
                f"these options are for a table: name its {format_setting('label')} column"
            )
        return False

    @cached_property
    def options(self) -> dict[str, Any]:
        """The user's options, and those that the initial model or the table options imply."""
        from ffmcli.losses.registry import get_loss
        from ffmcli.training.defaults import inherit_options

        options = inherit_options(self.user_options, self.initial_model)
        table = self.train.table_options
        if table.item:
            options = {"task": RANKING} | options
        if get_loss(options.get("task", Settings.task)).is_ranking:
            options = {"metrics": RANKING_VALIDATION_METRICS, "normalize": False} | options
        if table.min_count and (table.hash_bits or not self.is_table):  # else the schema applies it
            options["min_count"] = table.min_count
        return options

    @cached_property
    def settings(self) -> Settings:
        """The settings without the defaults that depend on the data."""
        from ffmcli.losses.registry import check_options

        return check_options(self.options)

    @property
    def is_ranking(self) -> bool:
        from ffmcli.losses.registry import get_loss

        return get_loss(self.settings.task).is_ranking

    @property
    def needs_hold_out(self) -> bool:
        """Whether to validate on some of the training rows, if there are enough."""
        if self.budget:
            return not self.valid
        has_stopping_rule = self.valid or self.initial_model or "epochs" in self.options
        return self.settings.early_stop and not has_stopping_rule

    @cached_property
    def schema_key(self) -> tuple[Any, ...]:
        """What can vary between derived requests and changes their encoding, except the crosses."""
        fits_schema = self.is_table and not self.initial_model
        fit_inputs = (self.train.table_options.trees, self.needs_hold_out) if fits_schema else None
        return bool(self.extra_train), fit_inputs

    @property
    def allows_search(self) -> bool:
        """Whether to search for crosses and settings, if there are enough rows."""
        from ffmcli.models.registry import get_model_definition

        return bool(
            self.is_table
            and (self.valid or self.needs_hold_out)
            and not (self.initial_model or self.blend or self.is_ranking)
            and get_model_definition(self.settings.model).supports_search
        )

    def override_options(self, options: Options) -> Self:
        """Return a copy with `options`: settings, table options, `crosses` or `blend`."""
        settings = dict(options)
        changes = {name: settings.pop(name) for name in options.keys() & {"crosses", "blend"}}
        table_options = {name: settings.pop(name) for name in options.keys() & _TABLE_OPTIONS}
        return replace(
            self,
            train=replace(
                self.train, table_options=replace(self.train.table_options, **table_options)
            ),
            user_options={**self.user_options, **settings},
            init_model=self.initial_model,  # so that its file is read only once
            **changes,
        )


def get_member_settings(member: Options) -> dict[str, Any]:
    """Return the options of a blend member without its weight."""
    return {name: value for name, value in member.items() if name != "share"}


def _parse_blend(members: Any) -> tuple[Options, ...]:
    for member in members:
        weight = member.get("share") if isinstance(member, Mapping) else None
        has_weight = isinstance(weight, Real) and 0 < float(weight) < math.inf
        if not has_weight or member.keys() - {"share", *BLEND_SETTINGS}:
            raise UsageError(
                f"each model of {format_setting('blend')} takes a share above 0, and any of "
                + ", ".join(BLEND_SETTINGS)
            )
        Settings.from_options(get_member_settings(member))
    return tuple(
        {name: convert_to_builtin(value) for name, value in member.items()} for member in members
    )
