"""A uniform sample of a table's rows, and statistical tests on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from ffmcli.tables.read import arrow
from ffmcli.tables.read.block import Block, Header, TableRows
from ffmcli.tables.read.cells import Cells, Values

_MAX_ARRAYS = 20_000  # each array uses a kilobyte regardless of its row count


class RowSample:
    """A reservoir that retains the `size` rows with the lowest random keys, in table order.

    The sample is independent of block boundaries, so a file, a pipe and a data frame with the same
    rows produce the same schema.
    """

    def __init__(self, columns: Sequence[str], size: int, separator: str) -> None:
        self.rows_seen = 0
        self._columns, self._size, self._separator = list(columns), size, separator
        self._random = np.random.default_rng(0)
        self._key_threshold = 1.0
        self._batches: list[tuple[pa.RecordBatch, np.ndarray, np.ndarray]] = []
        self._decimal = "."

    def add_block(self, block: Block) -> None:
        random_keys = self._random.random(len(block))
        rows = np.flatnonzero(random_keys < self._key_threshold)
        batch = block.batch.select([block.header.get_index(name) for name in self._columns])
        if len(rows) < len(block):
            batch = batch.take(arrow.from_integers(rows))
        batch = batch.rename_columns(self._columns)
        if set(batch.schema.types) != {pa.string()}:
            typed_block = Block(
                Header(self._columns, block.header.source), partial(TableRows, batch, str)
            )
            texts = [typed_block.get_text(name, self._separator) for name in self._columns]
            batch = pa.record_batch(texts, names=self._columns)
        self._batches.append((batch, random_keys[rows], rows + self.rows_seen))
        self.rows_seen += len(block)
        self._decimal = block.decimal if block.decimal == "," else self._decimal
        is_fragmented = (
            len(self._batches) * len(self._columns) > _MAX_ARRAYS and len(self._batches) > 8
        )
        if self._lower_threshold() > 3 * self._size or is_fragmented:
            self._drop_excess_rows()

    def drop_rows(self, row_indices: np.ndarray) -> None:
        self._filter_rows(lambda _, rows: ~np.isin(rows, row_indices))

    def build_block(self, source: str) -> tuple[Block, np.ndarray]:
        """Return the sampled rows and their indices in the table."""
        self._drop_excess_rows()
        ((batch, _, rows),) = self._batches
        load = partial(TableRows, batch, lambda row: f"{source}, row {rows[row] + 1}")
        return Block(Header(self._columns, source), load, self._decimal), rows

    def _lower_threshold(self) -> int:
        """Lower the key threshold, which is cheaper than dropping rows. Return the row count."""
        random_keys = np.concatenate([random_keys for _, random_keys, _ in self._batches])
        if len(random_keys) > self._size:
            self._key_threshold = float(np.partition(random_keys, self._size)[self._size])
        return len(random_keys)

    def _drop_excess_rows(self) -> None:
        self._filter_rows(lambda random_keys, _: random_keys < self._key_threshold)

    def _filter_rows(self, predicate: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> None:
        """Merge the rows that satisfy `predicate(random_keys, rows)` into one batch."""
        batches, *arrays = zip(*self._batches, strict=True)
        random_keys, rows = map(np.concatenate, arrays)
        retained = np.flatnonzero(predicate(random_keys, rows))
        self._batches = []
        columns = pa.Table.from_batches(batches).columns
        del batches
        order = arrow.from_integers(retained)
        # Pop the columns, so that each is freed as soon as it has been copied.
        filtered = [columns.pop().combine_chunks().take(order) for _ in self._columns]
        batch = pa.record_batch(filtered[::-1], names=self._columns)
        self._batches = [(batch, random_keys[retained], rows[retained])]


@dataclass
class LabeledSample:
    """Sampled rows of a table, with their labels and weights if there are any."""

    block: Block
    labels: np.ndarray | None
    table_row_count: int
    separator: str  # the separator that joins the items of typed lists
    weights: np.ndarray | None = None
    is_held_out: np.ndarray | None = None  # the rows whose labels must not be used
    # The types of the columns before their conversion to text.
    column_types: Mapping[str, pa.DataType] = field(default_factory=dict)
    times: np.ndarray | None = None  # the time of each row

    def get_type(self, column: str) -> pa.DataType:
        return self.column_types.get(column, pa.string())

    def is_transient(self, cells: Cells) -> bool:
        """Return whether most repeated values of the last tenth of the rows occur only there.

        Both the table order and the time order are tested.
        """
        row_count = len(cells.codes)
        by_time = [] if self.times is None else [cells.codes[np.argsort(self.times)]]
        for codes in cells.codes, *by_time:
            previous, latest = np.split(codes, [row_count * 9 // 10])
            repeated = latest[cells.values.counts[latest] > 1]
            if len(repeated) >= 20 and np.isin(repeated, previous).mean() < 0.5:
                return True
        return False

    @cached_property
    def _training_rows(self) -> np.ndarray | slice:
        return slice(None) if self.is_held_out is None else np.flatnonzero(~self.is_held_out)

    @cached_property
    def label_ranks(self) -> np.ndarray:
        """Return the standardized ranks of the training labels, which are robust to outliers."""
        assert self.labels is not None
        labels = self.labels[self._training_rows]
        ranks = np.searchsorted(np.sort(labels), labels)
        return (ranks - ranks.mean()) / (ranks.std() or 1)

    def has_discontinuous_labels(self, numbers: np.ndarray, cells: Cells, is_strict: bool) -> bool:
        """Return whether the mean labels of adjacent `numbers` differ significantly."""
        if self.labels is None or not 30 <= len(numbers) <= self.table_row_count / 3:
            return False
        totals = self._sum_label_ranks(numbers, cells)
        counts, sums, squares = totals[:, totals[0] > 1]
        if len(counts) < 30:
            return False
        noise = max(np.mean((squares - sums**2 / counts) / (counts - 1)), 0.5)
        steps = np.diff(sums / counts) ** 2 / (1 / counts[1:] + 1 / counts[:-1])
        threshold = 1.2 + 8 / len(counts) ** 0.5 if is_strict else 1.3 + 5 / len(counts) ** 0.5
        return bool(np.minimum(steps / noise, 9).mean() > threshold)

    def has_trend(self, numbers: np.ndarray, cells: Cells) -> bool:
        """Return whether the mean label differs significantly among eight ranges of `numbers`."""
        if self.labels is None:
            return False
        starts = np.unique(np.arange(8) * len(numbers) // 8)
        counts, sums, _ = np.add.reduceat(self._sum_label_ranks(numbers, cells), starts, axis=1)
        return bool(np.sum((sums - counts * sums.sum() / counts.sum()) ** 2 / counts) > 30)

    def _sum_label_ranks(self, numbers: np.ndarray, cells: Cells) -> np.ndarray:
        """Return the row count, rank sum and squared rank sum for each of the sorted `numbers`."""
        finite_numbers = np.where(np.isinf(cells.values.numbers), np.nan, cells.values.numbers)
        number_indices = np.searchsorted(numbers, finite_numbers)
        row_groups, ranks = number_indices[cells.codes[self._training_rows]], self.label_ranks
        sums = [
            np.bincount(row_groups, weights, len(numbers)) for weights in (None, ranks, ranks**2)
        ]
        return np.array(sums)[:, : len(numbers)]


def count_sorted_numbers(values: Values) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted, distinct, finite numbers and the row count of each."""
    is_finite = np.isfinite(values.numbers)
    numbers, indices = np.unique(values.numbers[is_finite], return_inverse=True)
    return numbers, np.bincount(indices, values.counts[is_finite]).astype(np.int64)


def count_value_rows(values: Values) -> np.ndarray:
    """Return the row count of each distinct normalized value that is not missing."""
    is_present = ~values.is_missing
    _, indices = np.unique(values.keys[is_present], return_inverse=True)
    return np.bincount(indices, values.counts[is_present])


def compute_row_fraction(values: Values, is_selected: np.ndarray) -> float:
    """Return the row count of the selected values as a fraction of the non-missing rows."""
    return values.counts[is_selected].sum() / max(values.counts[~values.is_missing].sum(), 1)


def is_determined_by(values: np.ndarray, keys: np.ndarray, min_distance: int = 1) -> bool:
    """Return whether rows with equal `keys` have equal `values`, far more often than by chance.

    Only rows that are at least `min_distance` apart are compared.
    """
    order = np.argsort(keys, kind="stable")
    is_pair = (np.diff(keys[order]) == 0) & (np.diff(order) >= min_distance)
    differing_count = np.count_nonzero(np.diff(values[order])[is_pair])
    frequencies = np.unique(values, return_counts=True)[1] / len(values)
    expected_count = is_pair.sum() * (1 - np.sum(frequencies**2))
    return bool(expected_count >= 15 and differing_count < 0.05 * expected_count)
