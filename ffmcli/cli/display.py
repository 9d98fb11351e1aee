"""Formatting of tables, metrics and models, and validation of plot paths."""

import os
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ffmcli.config.messages import escape_unprintable, quote_text
from ffmcli.errors import UsageError, import_extra
from ffmcli.system.file_types import IMAGE
from ffmcli.system.outputs import check_files

if TYPE_CHECKING:
    from ffmcli.models.trained import TrainedModel

_PLOT_EXTENSIONS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def check_plot_and_inputs(plot_path: str | None, input_paths: Sequence[str | None]) -> None:
    """Validate the paths, and check that matplotlib is installed if `plot_path` is set."""
    if plot_path is not None and os.path.splitext(plot_path)[1].lower() not in _PLOT_EXTENSIONS:
        raise UsageError(
            f"--plot {quote_text(plot_path)} must end in one of {', '.join(_PLOT_EXTENSIONS)}"
        )
    check_files(input_paths, [(plot_path, IMAGE)])
    if plot_path is not None:
        import_extra("matplotlib", "plot")


def format_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a text table whose first column is left-aligned and whose others are right-aligned."""
    lines = [list(map(escape_unprintable, row)) for row in (titles, *rows)]
    for column in range(len(titles)):
        width = max(_get_display_width(line[column]) for line in lines)
        for line in lines:
            padding = " " * (width - _get_display_width(line[column]))
            line[column] = padding + line[column] if column else line[column] + padding
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _get_display_width(text: str) -> int:
    return sum(
        1 + (unicodedata.east_asian_width(char) in "WF") - (unicodedata.category(char) == "Mn")
        for char in text
    )


def describe_model(model: "TrainedModel") -> str:
    spec, features = model.spec, model.features
    size = f" (k = {spec.factors})" if spec.factors else ""
    size += f" ({spec.regions} regions)" if spec.regions else ""
    fields = f" in {len(features.fields):,} fields" if features.has_fields else ""
    return f"{spec.model_type.upper()}{size} on {len(features):,} features{fields}"


def format_metric(value: float) -> str:
    """Return `value` with 5 decimals, or with 6 significant digits if it is very small or large."""
    return f"{value:.5f}" if value == 0 or 0.001 <= abs(value) < 1000 else f"{value:.6g}"


def format_metrics(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {format_metric(value)}" for name, value in values.items())
