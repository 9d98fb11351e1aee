"""Reading the label and the weight of each row."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ffmcli.config.messages import format_list, format_setting, quote_text
from ffmcli.config.settings import TASKS
from ffmcli.data.labels import FLOAT32_MAX, LABEL_WORDS
from ffmcli.losses.binary import LABEL_ADVICE
from ffmcli.losses.registry import get_loss
from ffmcli.tables.fields.validation import check_type, check_valid
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.cells import Values, compute_digests, read_strings

_OPERATORS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
_COMPARISON = re.compile(rf"\s*({'|'.join(_OPERATORS)})\s*([-+]?\d*[.,]?\d+)\s*")


@dataclass
class Target:
    """The label column and the rules for reading it."""

    column: str
    task: str
    positives: list[str] = field(default_factory=list)  # the classes that count as 1
    classes: list[str] = field(default_factory=list)  # with `positives`: all classes in the fit
    comparisons: list[str] = field(default_factory=list)  # a number that satisfies one counts as 1
    impressions: str | None = None  # if set, the label counts clicks out of this column
    hides_classes: bool = False  # whether `classes` holds digests

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes under their file keys, which must never change."""
        return {
            "column": self.column,
            "task": self.task,
            "classes": self.classes,
            "positives": self.positives,
            "comparisons": self.comparisons,
            "impressions": self.impressions,
            "hides_classes": self.hides_classes,
        }

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        legacy = [] if content.get("positive") is None else [content["positive"]]  # version 1 or 2
        positives, classes, comparisons = (
            [check_type(text, str) for text in texts]
            for texts in (
                content.get("positives", legacy + content.get("other_positives", [])),
                content["classes"],
                content.get("comparisons", []),
            )
        )
        check_valid(content["task"] in TASKS, "task")
        check_valid(all(map(parse_comparison, comparisons)), "comparisons")
        return cls(
            content["column"],
            content["task"],
            positives,
            classes,
            comparisons,
            content.get("impressions"),
            bool(content.get("hides_classes")),
        )

    def read_labels(self, block: Block) -> np.ndarray:
        """Return each row's label as a number, to which the rules of `data.labels` then apply."""
        cells = block.get_cells(self.column)
        numbers, loss = cells.values.numbers, get_loss(self.task)
        check_keys(block, self.column, "label")
        if self.impressions:
            return self._read_rates(block, self.impressions)
        if self.positives or self.comparisons:
            labels, is_invalid, advice = self._match_classes(cells.values)
        elif not loss.is_classification:
            labels, is_invalid = numbers, loss.find_invalid_labels(numbers)
            advice = (
                f"that is {loss.label_requirement}. For classes, give {format_setting('positive')}"
            )
        else:
            labels = parse_label_values(cells.values)
            is_invalid = loss.find_invalid_labels(labels)
            advice = (
                f"name the positive class with {format_setting('positive')}, or what a count of "
                f"clicks is out of with {format_setting('impressions')}, or use {LABEL_ADVICE}"
            )
        _reject_values(block, self.column, is_invalid, advice)
        return labels.astype(float)[cells.codes]

    def _match_classes(self, values: Values) -> tuple[np.ndarray, np.ndarray, str]:
        """Return each value's label, whether it is invalid, and the advice for that error."""
        names = list_class_names(values)
        labels = np.isin(names, self.positives)
        if self.comparisons:
            is_invalid = np.isnan(values.numbers) & ~labels
            for text in self.comparisons:
                labels |= (parse_comparison(text) or np.isnan)(values.numbers)
            option = format_setting("positive", self.comparisons[0])
            return labels, is_invalid, f"{option} needs a number"
        if self.hides_classes:
            is_invalid = ~np.isin(compute_name_digests(names), self.classes)
            return labels, is_invalid, "the training table had no such class"
        is_invalid = ~np.isin(names, self.classes or names)
        return labels, is_invalid, f"the training table had only {format_list(self.classes)}"

    def _read_rates(self, block: Block, impressions: str) -> np.ndarray:
        block.header.get_index(impressions, f" for {format_setting('impressions')}")
        impression_counts = _read_nonnegative(block, impressions, "count")
        clicks = _read_nonnegative(block, self.column, "label")
        block.reject_rows(
            clicks > impression_counts,
            lambda row: (
                f"the label {quote_text(self.column)} is {clicks[row]:g}, which is more than the "
                f"{impression_counts[row]:g} in {quote_text(impressions)}; fix or remove the row"
            ),
        )
        return clicks / np.where(impression_counts > 0, impression_counts, 1)

    def format_summary(self) -> str:
        if self.positives or self.comparisons:
            positive_names = " or ".join(map(quote_text, [*self.positives, *self.comparisons]))
            return f"label, 1 for {positive_names} and 0 for the rest"
        if self.impressions:
            return f"label, clicks out of {quote_text(self.impressions)}"
        return f"label, {get_loss(self.task).label_summary}"


def read_weights(block: Block, *columns: str | None) -> np.ndarray | None:
    """Return the product of `columns`, skipping None. A row counts once per impression."""
    factors = [_read_nonnegative(block, column, "weight") for column in columns if column]
    return np.minimum(np.prod(factors, axis=0), FLOAT32_MAX).astype(np.float32) if factors else None


def check_keys(block: Block, column: str, role: str) -> None:
    """Reject rows whose cell in `column` is missing, because they may be rows of totals."""
    _reject_values(
        block, column, block.get_cells(column).values.is_missing, "fix or remove the row", role
    )


def parse_comparison(text: str) -> Callable[[np.ndarray], Any] | None:
    """Return the predicate for a text such as `>=4`, or None if `text` is not a comparison."""
    if not (match := _COMPARISON.fullmatch(text)):
        return None
    bound = read_strings([match[2]], np.zeros(1, int)).values.numbers[0]  # rounded as cells are
    return lambda numbers: _OPERATORS[match[1]](numbers, bound)


def normalize_class_name(text: str, decimal: str = ".") -> str:
    """Return `text` as classes are compared: normalized like a cell, and case-folded."""
    return list_class_names(read_strings([text], np.zeros(1, int), decimal).values)[0]


def list_class_names(values: Values) -> list[str]:
    return [name.casefold() for name in values.decode_texts()]


def compute_name_digests(names: list[str]) -> list[str]:
    """Return the digest of each of `names`, such as `#123`."""
    codes, values = read_strings(names, np.arange(len(names)))
    return [f"#{digest}" for digest in compute_digests(values.keys)[codes].tolist()]


def parse_label_values(values: Values) -> np.ndarray:
    if not np.isnan(values.numbers).any():
        return values.numbers
    return np.fmax(
        values.numbers, [LABEL_WORDS.get(name, np.nan) for name in list_class_names(values)]
    )


def _read_nonnegative(block: Block, column: str, role: str) -> np.ndarray:
    codes, values = block.get_cells(column)
    is_invalid = ~((values.numbers >= 0) & (values.numbers <= FLOAT32_MAX))
    _reject_values(block, column, is_invalid, "it must be a finite number, 0 or more", role)
    return values.numbers[codes]


def _reject_values(
    block: Block, column: str, is_invalid: np.ndarray, advice: str, role: str = "label"
) -> None:
    """Reject the rows of invalid values. `is_invalid` has one element per distinct value."""
    if is_invalid.any():
        cells = block.get_cells(column)

        def describe_problem(row: int) -> str:
            actual = quote_text(name) if (name := cells.decode_cell(row)) else "missing"
            return f"the {role} {quote_text(column)} is {actual}; {advice}"

        block.reject_rows(is_invalid[cells.codes], describe_problem)
