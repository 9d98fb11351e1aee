"""The progress bar and the epoch table that every frontend's progress output is built on."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

from ffmcli.training.progress import Observer

LineWriter = Callable[[str], None]


class ProgressPrinter(Observer):
    """An observer that prints table rows with `write_line`, above a progress bar.

    `quiet` suppresses the bar and the rows. The bar appears only if standard error is a terminal.
    """

    column_widths: Sequence[int] = ()
    column_separator = ""

    def __init__(self, write_line: LineWriter, quiet: bool, show_bar: bool = True) -> None:
        self._write_line, self._quiet = write_line, quiet
        self._shows_bar = show_bar and not quiet and sys.stderr.isatty()
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._close_bar()

    def read(self, name: str, row_count: int) -> None:
        if self._open_bar(f"reading {name}", unit=" rows", unit_scale=True):
            self._bar.update(row_count)

    def progress(self, epoch: int, fraction: float) -> None:
        self.update_bar(f"epoch {epoch}", fraction)

    def search(self, fraction: float) -> None:
        self.update_bar("searching", fraction)

    def update_bar(self, title: str, fraction: float) -> None:
        if self._open_bar(title, total=1.0, bar_format="{l_bar}{bar}| {elapsed}<{remaining}"):
            self._bar.update(min(fraction, 1.0) - self._bar.n)

    def print_line(self, line: str) -> None:
        """Print `line`, even if `quiet` is set."""
        self._close_bar()
        self._write_line(line)

    def print_status(self, line: str) -> None:
        """Print `line`, unless `quiet` is set."""
        if not self._quiet:
            self.print_line(line)

    def print_row(self, *cells: str) -> None:
        """Print `cells` right-aligned to `column_widths`, unless `quiet` is set."""
        self.print_status(self.column_separator.join(map(str.rjust, cells, self.column_widths)))

    def _open_bar(self, title: str, **style: Any) -> bool:
        """Open a bar named `title` unless it is already open. Return whether bars are shown."""
        if self._shows_bar and (self._bar is None or self._bar.desc != title):
            from tqdm import tqdm

            self._close_bar()
            self._bar = tqdm(desc=title, leave=False, file=sys.stderr, **style)
        return self._shows_bar

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
