"""Accuracy on time-ordered logs: `python -m benchmarks.logs --data DIR choose|report`.

DIR contains NAME.past.csv and NAME.future.csv, sorted by time, with the label in `label`. `choose`
compares values of internal constants. It validates on the last 15% of the past and never reads the
future.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import numpy as np
import pandas as pd

import ffmcli
from benchmarks.measure import print_header, print_row

UPDATE_DAY_COUNTS = {"nyc": 40, "ml100kt": 30, "journey": 40}
TRAINING_VARIANTS = {
    "temporal.unseen_days._HALF_LIFE": (0.05, 0.25, 1, 100),
    "search.half_life._HALVINGS": ((), (4,), (4, 12), (4, 12, 36)),
    "search.half_life._MIN_RELATIVE_GAIN": (0, 0.005, 0.01, 0.03),
}
UPDATE_VARIANTS = {
    "temporal.unseen_days._HALF_LIFE_IN_UPDATES": (3, 7, 14, 60),
    "temporal.expiration._ACCUMULATOR_WINDOW_UPDATES": (30, 365, 3000),
    "temporal.expiration._BIAS_WINDOW_UPDATES": (3, 30, 3000),
    "temporal.update_size.FULL_UPDATE_ROWS": (1, 1000, 2000, 3000),
    "training.plan.UPDATE_EPOCHS": (1, 2),
}


def compute_logloss(labels: Any, predictions: np.ndarray) -> float:
    return float(-np.log(np.where(labels, predictions, 1 - predictions)).mean())


def compute_future_logloss(past: pd.DataFrame, future: pd.DataFrame) -> float:
    return compute_logloss(future["label"], ffmcli.train(past, label="label").predict(future))


class DailyBacktest:
    """A backtest on the last `day_count` days of a log, each predicted before it is trained on."""

    def __init__(self, log: pd.DataFrame, day_count: int) -> None:
        days = pd.to_datetime(log["date" if "date" in log else "time"]).dt.normalize()
        self._log, self._days, self._test_days = log, days, days.unique()[-day_count:]
        self.rows = [log[days == day] for day in self._test_days]
        self._initial_model = ffmcli.train(log[days < self._test_days[0]], label="label")

    def predict_without_updates(self) -> list[np.ndarray]:
        return [self._initial_model.predict(rows) for rows in self.rows]

    def predict_with_updates(self) -> Iterator[np.ndarray]:
        model = self._initial_model
        for rows in self.rows:
            yield model.predict(rows)
            model = ffmcli.train(rows, init_model=model)

    def predict_with_retraining(self) -> Iterator[np.ndarray]:
        for day, rows in zip(self._test_days, self.rows, strict=True):
            yield ffmcli.train(self._log[self._days < day], label="label").predict(rows)

    def predict_trailing_rates(self) -> Iterator[np.ndarray]:
        for day, rows in zip(self._test_days, self.rows, strict=True):
            in_window = self._days.between(day - pd.Timedelta(days=14), day, inclusive="left")
            yield np.full(len(rows), self._log["label"][in_window].mean())

    def compute_logloss(self, predictions: Any) -> float:
        return compute_logloss(pd.concat(self.rows)["label"], np.concatenate(list(predictions)))

    def compute_rate_ratios(self, predictions: Any, window_days: int = 20) -> np.ndarray:
        """Return predicted rate / observed rate for each rolling window of `window_days` days."""
        sums = [
            [values.sum() for values in daily_values]
            for daily_values in (predictions, (rows["label"] for rows in self.rows))
        ]
        return np.divide(
            *(np.convolve(daily_values, np.ones(window_days), "valid") for daily_values in sums)
        )


def iter_variants(choices: dict[str, Any]) -> Iterator[str]:
    """Patch each `ffmcli` constant with each of its values in turn, and yield a row title."""
    for name, values in choices.items():
        for value in values:
            with patch(f"ffmcli.{name}", value):
                yield f"{name} = {value}"


def print_variant_losses(pasts: dict[str, pd.DataFrame]) -> None:
    print_header("Training", *pasts)
    splits = [
        (past[: len(past) * 85 // 100], past[len(past) * 85 // 100 :]) for past in pasts.values()
    ]
    for title in iter_variants(TRAINING_VARIANTS):
        print_row(title, *(f"{compute_future_logloss(*split):.5f}" for split in splits))
    print_header("Updating", *pasts)
    backtests = [
        DailyBacktest(past, UPDATE_DAY_COUNTS.get(name, 30)) for name, past in pasts.items()
    ]
    losses = [test.compute_logloss(test.predict_without_updates()) for test in backtests]
    print_row("Frozen", *(f"{loss:.5f}" for loss in losses))
    for title in iter_variants(UPDATE_VARIANTS):
        losses = [test.compute_logloss(test.predict_with_updates()) for test in backtests]
        print_row(title, *(f"{loss:.5f}" for loss in losses))


def print_report(pasts: dict[str, pd.DataFrame], directory: Path) -> None:
    titles = "Frozen", "Updated", "Retrained", "Predicted/true rate", "Trailing 14-day rate"
    print_header("Log", "Future", "Past shuffled", *titles)
    for name, past in pasts.items():
        future = pd.read_csv(directory / f"{name}.future.csv")
        losses = [
            compute_future_logloss(rows, future)
            for rows in (past, past.sample(frac=1, random_state=0))
        ]
        backtest = DailyBacktest(
            pd.concat([past, future], ignore_index=True), UPDATE_DAY_COUNTS.get(name, 30)
        )
        updated_predictions = list(backtest.predict_with_updates())
        losses += map(
            backtest.compute_logloss,
            (
                backtest.predict_without_updates(),
                updated_predictions,
                backtest.predict_with_retraining(),
            ),
        )
        rate_ratios = map(
            backtest.compute_rate_ratios, (updated_predictions, backtest.predict_trailing_rates())
        )
        ranges = (f"{ratio.min():.2f} to {ratio.max():.2f}" for ratio in rate_ratios)
        print_row(name, *(f"{value:.5f}" for value in losses), *ranges)


@click.command()
@click.argument("mode", type=click.Choice(["choose", "report"]))
@click.argument("names", nargs=-1)
@click.option("--data", "directory", type=click.Path(exists=True, path_type=Path), required=True)
def main(mode: str, names: tuple[str, ...], directory: Path) -> None:
    """Print a Markdown table of log losses on the logs NAMES, or on all."""
    warnings.simplefilter("ignore")
    available_names = sorted(
        path.name.removesuffix(".past.csv") for path in directory.glob("*.past.csv")
    )
    pasts = {name: pd.read_csv(directory / f"{name}.past.csv") for name in names or available_names}
    if mode == "choose":
        print_variant_losses(pasts)
    else:
        print_report(pasts, directory)


if __name__ == "__main__":
    main()
