"""Validation of a table's labels and inference of the `Target` that reads them."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from ffmcli.config.messages import format_list, format_setting, quote_text
from ffmcli.config.table_options import TableOptions
from ffmcli.data.labels import LabelStats
from ffmcli.errors import DataError, UsageError
from ffmcli.losses.registry import LOGISTIC_LOSS, SQUARED_LOSS, get_loss
from ffmcli.tables.encode.target import (
    Target,
    compute_name_digests,
    list_class_names,
    normalize_class_name,
    parse_comparison,
    parse_label_values,
)
from ffmcli.tables.read.block import BadRowsError, Block

MAX_CLASSES = 10_000


class NonBinaryLabelsError(DataError):
    """An error for a few non-binary labels in an otherwise binary column."""


class TargetFitter:
    """A collector of label statistics that infers the task if the options specify none."""

    def __init__(self, column: str, options: TableOptions, first_block: Block) -> None:
        self._options = options
        positives, comparisons = _partition_positives(options.positive, column, first_block)
        task = options.task or LOGISTIC_LOSS.task
        for name in "positive", "impressions":
            if getattr(options, name) and not get_loss(task).is_classification:
                raise UsageError(
                    f"{format_setting(name)} is for two classes, which contradicts "
                    f"{format_setting('task', task)}"
                )
        self._target = Target(column, task, positives, [], comparisons, options.impressions)
        self._is_task_explicit = bool(options.task or options.positive or options.impressions)
        self._classes: dict[str, None] = {}
        # Positives that may be comma-separated lists. One is removed when a label contains it.
        self._comma_positives = [text for text in options.positive if "," in text]
        self._row_count = self._non_binary_count = 0
        self._lowest_labels: set[float] = set()  # the three lowest labels of each block
        self._has_words, self._stats = False, LabelStats()
        self._first_error: BadRowsError | None = None  # the error for the first non-binary label

    def check_block(self, block: Block) -> None:
        """Reject the rows whose labels are invalid for every task that is still possible."""
        values = block.get_cells(self._target.column).values
        is_word = np.isnan(values.numbers) & ~np.isnan(parse_label_values(values))
        is_task_known = self._is_task_explicit or is_word.any()
        target = self._target if is_task_known else replace(self._target, task=SQUARED_LOSS.task)
        target.read_labels(block)

    def add_block(self, block: Block) -> None:
        target = self._target
        values = block.get_cells(target.column).values
        self._row_count += len(block)
        if target.positives and not target.comparisons:
            self._add_classes(block)
        elif not self._is_task_explicit:
            numbers = parse_label_values(values)
            self._has_words |= bool(np.isnan(values.numbers).any())
            is_non_binary = LOGISTIC_LOSS.find_invalid_labels(numbers)
            self._non_binary_count += values.counts[is_non_binary].sum()
            self._lowest_labels.update(np.unique(numbers)[:3].tolist())
        if not self._first_error:
            try:
                labels = target.read_labels(block)
                self._stats += LabelStats.from_labels(labels, np.maximum(labels, 0), None)
                return
            except BadRowsError as error:
                self._first_error = error
        if self._is_task_explicit:
            raise self._first_error
        if self._has_words:
            raise NonBinaryLabelsError(self._first_error.message)
        Target(target.column, SQUARED_LOSS.task).read_labels(block)

    def _add_classes(self, block: Block) -> None:
        column = self._target.column
        self._classes.update(dict.fromkeys(list_class_names(block.get_cells(column).values)))
        if len(self._classes) > MAX_CLASSES:
            raise DataError(
                f"{block.header.source}: {format_setting('positive')} takes a label with at most "
                f"{MAX_CLASSES:,} classes, and {quote_text(column)} has more; for numbers, give a "
                f"comparison such as {format_setting('positive', '>=4')}"
            )
        if self._comma_positives:
            raw_labels = pc.unique(block.get_text(column)).to_pylist()
            self._comma_positives = [
                text
                for text in self._comma_positives
                if not any(text in cell for cell in raw_labels)
            ]

    def build_target(self, source: str) -> Target:
        target, classes = self._target, sorted(self._classes)
        for text in self._comma_positives:
            _reject_joined_classes(text, classes)
        if classes and (absent := [name for name in target.positives if name not in classes]):
            raise DataError(
                f"{source}: the label {quote_text(target.column)} is never "
                f"{quote_text(absent[0])}, which {format_setting('positive')} names; it holds "
                f"{format_list(classes)}"
            )
        # Neither a row of totals among clicks nor the two classes 1 and 2 imply regression.
        if (
            self._first_error
            and self._row_count >= 20
            and self._non_binary_count <= max(self._row_count / 100, 1)
        ):
            raise NonBinaryLabelsError(self._first_error.message)
        if self._first_error and len(self._lowest_labels) == 2:
            raise self._first_error
        is_signed = -1 in self._lowest_labels and not self._lowest_labels <= {-1, 0, 1}
        task = SQUARED_LOSS.task if self._first_error or is_signed else target.task
        if get_loss(task).is_classification:
            self._stats.check_trainable(source, LOGISTIC_LOSS)
        if classes and self._options.hash_bits:
            return replace(target, classes=compute_name_digests(classes), hides_classes=True)
        return replace(target, task=task, classes=classes)


def _partition_positives(
    positive_options: tuple[str, ...], column: str, first_block: Block
) -> tuple[list[str], list[str]]:
    """Split `positive_options` into class names and comparisons.

    Among labels such as `<30` and `never`, `>30` is a class name.
    """
    values = first_block.get_cells(column).values
    names = list_class_names(values) if positive_options else []
    is_word = np.isnan(values.numbers) & ~values.is_missing
    has_numbers = 2 * values.counts[is_word].sum() <= len(first_block)
    comparisons = [
        text
        for text in positive_options
        if has_numbers and parse_comparison(text) and normalize_class_name(text) not in names
    ]
    positives = [
        normalize_class_name(text, first_block.decimal)
        for text in positive_options
        if text not in comparisons
    ]
    return list(dict.fromkeys(positives)), comparisons


def _reject_joined_classes(text: str, classes: list[str]) -> None:
    """Reject a list of classes such as `4,5`, which would be parsed as the number 4.5."""
    names = [name.strip() for name in text.split(",")]
    if all(normalize_class_name(name) in classes for name in names):
        repeated_option = " ".join(format_setting("positive", name) for name in names)
        comparison = f">={names[0]}" if parse_comparison(f">={names[0]}") else ">=4"
        raise UsageError(
            f"{format_setting('positive')} takes one label at a time, and no label is written "
            f"{quote_text(text)}; give {repeated_option}, or a comparison such as "
            f"{format_setting('positive', comparison)}"
        )
