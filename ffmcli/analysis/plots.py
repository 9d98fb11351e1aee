"""The plots of `evaluate` and `inspect`. Importing this module imports matplotlib."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure

from ffmcli.analysis.inspection import Inspection
from ffmcli.config.messages import escape_unprintable, format_setting, log_info
from ffmcli.errors import UsageError
from ffmcli.losses.metrics import ScoredRows, compute_roc_steps
from ffmcli.losses.registry import get_loss
from ffmcli.system.outputs import open_output

MAX_FIELDS = 20
_CURVE_POINTS, _BINS, _MAX_NAME_LENGTH = 500, 10, 32
_STYLE = {
    "font.size": 13,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "lines.linewidth": 2,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "savefig.dpi": 120,
}
_REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "0.6", "linestyle": ":", "linewidth": 1.5}


def plot_evaluation(path: str, scored_rows: dict[str, ScoredRows], report: dict[str, Any]) -> None:
    """Plot calibration, and ROC curves or, for regression, the distribution of absolute errors."""
    is_binary = get_loss(report["task"]).is_classification
    with _open_figure(path, scored_rows) as (left, right, display_names):
        for (name, rows), metrics in zip(scored_rows.items(), report["models"], strict=True):
            metric = "auc" if is_binary else "mae"
            value = "undefined" if metrics[metric] is None else f"{metrics[metric]:#.4g}"
            curve = _compute_roc_curve(rows) if is_binary else _compute_error_quantiles(rows)
            left.plot(*curve, label=f"{metric.upper()} {value}  {display_names[name]}")
            right.plot(*compute_calibration_curve(rows), marker="o")
        if is_binary:
            left.plot([0, 1], [0, 1], **_REFERENCE_LINE_STYLE)
            left.set(title="ROC", xlabel="False positive rate", ylabel="True positive rate")
        else:
            left.set(title="Errors", xlabel="Absolute error", ylabel="Fraction of rows within it")
        left.legend(loc="lower right")
        perfect = right.axline((report["mean_label"],) * 2, slope=1, **_REFERENCE_LINE_STYLE)
        right.legend([perfect], ["perfect calibration"], loc="lower right")
        right.set(
            title="Calibration",
            xlabel="Mean prediction in each tenth of the rows",
            ylabel="Mean label",
        )


def _compute_roc_curve(rows: ScoredRows) -> tuple[np.ndarray, np.ndarray]:
    *class_steps, _ = compute_roc_steps(rows)
    x, y = (np.append(0, np.cumsum(steps)) / (steps.sum() or np.nan) for steps in class_steps)
    # Keep both ends of a long step, so that downsampling does not distort the curve.
    indices = np.searchsorted(x + y, np.linspace(0, 2, _CURVE_POINTS))
    retained = np.unique(np.clip([indices - 1, indices], 0, len(x) - 1))
    return x[retained], y[retained]


def _compute_error_quantiles(rows: ScoredRows) -> tuple[np.ndarray, np.ndarray]:
    fractions, errors = np.linspace(0, 0.99, 100), np.abs(rows.compute_predictions() - rows.labels)
    return np.quantile(errors, fractions, weights=rows.weights, method="inverted_cdf"), fractions


def compute_calibration_curve(rows: ScoredRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean prediction and mean label in bins of equal weight. Ties share a bin."""
    predictions, quantiles = rows.compute_predictions(), np.arange(1, _BINS) / _BINS
    edges = np.quantile(predictions, quantiles, weights=rows.weights, method="inverted_cdf")
    bins = np.searchsorted(edges, predictions)
    weights, x, y = (
        np.bincount(bins, rows.weights * values) for values in (1, predictions, rows.labels)
    )
    return x[weights > 0] / weights[weights > 0], y[weights > 0] / weights[weights > 0]


def plot_inspection(path: str, inspection: Inspection) -> None:
    """Plot learning curves and a heat map of field pairs. Top features replace a missing panel."""
    report, fields, pairs = inspection
    features = report["top_features"][:MAX_FIELDS]
    if not (features or report["history"]):
        raise UsageError(
            f"the model's file has no history or effects to plot; give {format_setting('data')} too"
        )
    peaks = np.zeros(0) if pairs is None else pairs.max(axis=0)
    top_fields = np.sort(np.argsort(-peaks)[:MAX_FIELDS])
    names = [fields[field] for field in top_fields] + [feature["feature"] for feature in features]
    with _open_figure(path, names) as (left, right, display_names):
        if report["history"]:
            _draw_history(left, report)
        if pairs is not None:
            labels = [display_names[fields[field]] for field in top_fields]
            _draw_pairs(right, pairs[np.ix_(top_fields, top_fields)], labels)
            if len(top_fields) < len(fields):
                right.set_title(f"Field pairs: the top {len(top_fields)} of {len(fields):,} fields")
        empty_axes = [axes for axes in (left, right) if not axes.has_data()]
        if empty_axes:
            _draw_features(empty_axes[0], features, display_names)
        if len(empty_axes) == 2:
            right.remove()
            left.set_subplotspec(left.get_gridspec()[:])


def _draw_history(axes: Any, report: dict[str, Any]) -> None:
    history, best_point, loss = report["history"], report["kept"], get_loss(report["task"]).metric
    validation_metrics = [
        key.removeprefix("valid_") for key in best_point if key.startswith("valid_")
    ]
    # A ranking metric cannot share an axis with the training loss.
    is_ranking = bool(validation_metrics) and loss not in validation_metrics
    loss = validation_metrics[0] if is_ranking else loss
    epochs, marker = [point["epoch"] for point in history], "." if len(history) < 50 else ""
    validation_label = "hold-out" if report["held_out"] else "validation"
    series = {"train_loss": "training, over the epoch so far", f"valid_{loss}": validation_label}
    series = {key: label for key, label in [*series.items()][is_ranking:] if key in best_point}
    for key, label in series.items():
        axes.plot(epochs, [point[key] for point in history], marker=marker, label=label)
    best_label = f"chosen: epoch {best_point['epoch']:g}"
    axes.plot(best_point["epoch"], best_point[[*series][-1]], "k*", markersize=15, label=best_label)
    axes.set(title="Learning curves", xlabel="Epoch", ylabel=loss)
    axes.legend()


def _draw_pairs(axes: Any, strengths: np.ndarray, names: list[str]) -> None:
    count = len(names) - 1
    lower = np.ma.masked_array(strengths[1:, :-1], ~np.tri(count, dtype=bool))
    image = axes.imshow(lower, cmap="Blues", vmin=0)
    size = 13 if count < 12 else 10
    axes.set_xticks(
        range(count), names[:-1], size=size, rotation=45, ha="right", rotation_mode="anchor"
    )
    axes.set_yticks(range(count), names[1:], size=size)
    axes.set_title("Field pairs")
    axes.figure.colorbar(image, label="Strength: typical change of the score", shrink=0.8)


def _draw_features(
    axes: Any, features: list[dict[str, Any]], display_names: dict[str, str]
) -> None:
    for label, color, sign in ("raises the score", "C3", 1), ("lowers it", "C0", -1):
        if indices := [
            index for index, feature in enumerate(features) if sign * feature["effect"] > 0
        ]:
            strengths = [features[index]["strength"] for index in indices]
            axes.barh(indices, strengths, color=color, label=label)
            axes.legend(loc="lower right")
    axes.set_yticks(
        range(len(features)), [display_names[feature["feature"]] for feature in features]
    )
    axes.set(title="Strongest features", xlabel="Strength: typical change of the score")
    axes.invert_yaxis()


@contextmanager
def _open_figure(path: str, names: Iterable[str]) -> Iterator[tuple[Any, Any, dict[str, str]]]:
    """Yield two axes and the display text of each of `names`, then save the figure to `path`."""
    file_format, half = Path(path).suffix[1:].lower(), _MAX_NAME_LENGTH // 2
    display_names = {name: escape_unprintable(name) for name in names}
    display_names = {
        name: text if len(text) <= 2 * half else f"{text[:half]}…{text[-half:]}"
        for name, text in display_names.items()
    }
    families, missing_glyphs = _find_fonts("".join(display_names.values()))
    if missing_glyphs and file_format != "svg":  # SVG stores text, which the viewer's fonts render
        log_info(
            "No installed font draws some of the names, so they are escaped. Try an .svg file."
        )
        escapes = {code: ascii(chr(code))[1:-1] for code in missing_glyphs}
        display_names = {name: text.translate(escapes) for name, text in display_names.items()}
    style: Any = ["default", _STYLE | {"font.family": families}]
    with matplotlib.style.context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(13, 5.8), layout="constrained")
        left, right = figure.subplots(1, 2)
        yield left, right, display_names
        with open_output(path) as file:
            figure.savefig(file, format=file_format)


def _find_fonts(text: str) -> tuple[list[str], set[int]]:
    """Return installed font families that cover `text`, and the code points that none covers."""
    families, missing_glyphs = [], set(map(ord, text + "x"))
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: font.name != "DejaVu Sans")
    for font in fonts:
        is_regular = (font.style, font.weight) == ("normal", 400) and "Last Resort" not in font.name
        if missing_glyphs and is_regular and Path(font.fname).exists():
            covered = missing_glyphs & font_manager.get_font(font.fname).get_charmap().keys()
            families += [font.name] if covered else []
            missing_glyphs -= covered
    return [*families, "sans-serif"], missing_glyphs
