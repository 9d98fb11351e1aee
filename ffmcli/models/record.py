"""The record of a model's training. This module must stay cheap to import."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

from ffmcli.config.settings import Settings
from ffmcli.data.inputs import ArrayColumns

_UNSAVED_SETTINGS = ("threads", "memory")


@dataclass(frozen=True)
class ValidationPoint:
    """The losses and metrics at the end of a validation interval."""

    epoch: float
    # The log loss or RMSE of the epoch so far, with each row scored before its update.
    train_loss: float
    # The same loss and the requested metrics on the validation data, if there is any.
    valid: dict[str, float]
    seconds: float = 0.0
    stops_early: bool = False  # whether early stopping ends the training here

    def to_json(self) -> dict[str, Any]:
        metrics = {
            f"valid_{name}": value if value == value else None for name, value in self.valid.items()
        }
        loss = self.train_loss if self.train_loss == self.train_loss else None
        return {"epoch": self.epoch, "train_loss": loss, **metrics}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        metrics = {
            key.removeprefix("valid_"): float("nan" if value is None else value)
            for key, value in content.items()
        }
        return cls(metrics.pop("epoch"), metrics.pop("train_loss"), metrics)


class TrainedHours(NamedTuple):
    """The time range and checksums of the rows of one training or update."""

    first_hour: int
    last_hour: int
    checksums: list[int]  # one per hour; see `HourCounts`


@dataclass(frozen=True)
class TrainingRecord:
    """The data, settings and history of a training. Counts accumulate over updates.

    A model from a libffm or xLearn file has an empty record.
    """

    row_count: int = 0  # in the training data
    rows_seen: int = 0  # summed over all epochs
    epochs: float = 0
    columns: ArrayColumns | None = None
    settings: Settings | None = None
    history: tuple[ValidationPoint, ...] = ()
    best_point: ValidationPoint | None = None  # the point at which the weights were saved
    used_holdout: bool = False  # whether `history` comes from a run with a hold-out
    # The most recent hours in the training data, and the row count of each.
    hours: tuple[list[float], list[int]] | None = None
    # The calibration that was fitted on a hold-out of later rows.
    temperature_scaling: tuple[float, float] | None = None
    batches: tuple[TrainedHours, ...] = ()  # oldest first
    initial_rows: int = 0  # the row count before the first update; 0 if unknown
    entries_by_idle_days: tuple[float, ...] = ()  # in recent updates; see `drop_expired_ids`

    @property
    def saved_settings(self) -> dict[str, Any]:
        settings = asdict(self.settings) if self.settings else {}
        return {
            key: value
            for key, value in settings.items()
            if key not in _UNSAVED_SETTINGS and value is not None
        }

    def get_initial_rows(self) -> int:
        """Return `initial_rows`. Records of 0.2.0 lack it, but their epochs reveal any update."""
        was_updated = (
            self.best_point and not self.used_holdout and self.epochs > self.best_point.epoch
        )
        return self.initial_rows or (0 if was_updated else self.row_count)

    def to_json(self) -> dict[str, Any]:
        """Map each nonempty field to its key in model files. The keys must never change."""
        content = {
            "rows": self.row_count,
            "rows_seen": self.rows_seen,
            "epochs": self.epochs,
            "columns": self.columns
            and {"width": self.columns.width, "fields": self.columns.fields},
            "settings": self.saved_settings,
            "history": [point.to_json() for point in self.history],
            "kept": self.best_point and self.best_point.to_json(),
            "held_out": self.used_holdout,
            "hours": self.hours,
            "tempering": self.temperature_scaling,
            "batches": self.batches,
            "initial_rows": self.initial_rows,
            "entries_by_idle_days": self.entries_by_idle_days,
        }
        return {name: value for name, value in content.items() if value}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Invert `to_json`, and validate the types and ranges that other code relies on."""
        columns, settings, best_point, hours = map(
            content.get, ("columns", "settings", "kept", "hours")
        )
        temperature_scaling = content.get("tempering")
        # 0.2.0 wrote some settings under a separate key.
        later_settings = content.get("later_settings", {})
        record = cls(
            content.get("rows", 0),
            content.get("rows_seen", 0),
            content.get("epochs", 0),
            ArrayColumns(columns["width"], columns["fields"]) if columns else None,
            Settings.from_options(settings | later_settings) if settings else None,
            tuple(map(ValidationPoint.from_json, content.get("history", ()))),
            ValidationPoint.from_json(best_point) if best_point else None,
            bool(content.get("held_out")),
            (list(map(float, hours[0])), list(map(int, hours[1]))) if hours else None,
            (float(temperature_scaling[0]), float(temperature_scaling[1]))
            if temperature_scaling
            else None,
            tuple(
                TrainedHours(int(first_hour), int(last_hour), list(map(int, checksums)))
                for first_hour, last_hour, checksums in content.get("batches", ())
            ),
            int(content.get("initial_rows", 0)),
            tuple(map(float, content.get("entries_by_idle_days", ()))),
        )
        width, field_runs = record.columns or (0, None)
        fields, lengths = field_runs or ([0], [width])
        counts = record.row_count, record.rows_seen, width, *fields, *lengths
        if not (
            all(type(count) is int and 0 <= count < 2**64 for count in counts)
            and (len(fields), sum(lengths)) == (len(lengths), width)
            and (not hours or len(hours[0]) == len(hours[1]))
            and 0 <= record.epochs < 2**53
        ):
            raise ValueError("the training record has an invalid count or inconsistent lengths")
        return record
