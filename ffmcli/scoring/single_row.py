"""Scoring a single row in microseconds, for serving."""

import math
import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ffmcli.config import limits
from ffmcli.data.chunk import Chunk, Entries
from ffmcli.data.features import MISPLACED
from ffmcli.data.packing import EntryFeed, pack_rows
from ffmcli.data.rows import Packer
from ffmcli.errors import DataError
from ffmcli.kernels.jit import bind_first_signature, kernel
from ffmcli.models.layout import Scorer, score_rows
from ffmcli.models.trained import TrainedModel
from ffmcli.tables.sources import expand_column_fields

if TYPE_CHECKING:
    from ffmcli.tables.encode.row import RowEncoder


class _RowBuffers(NamedTuple):
    """One thread's preallocated buffers. The row is written into the arrays of `feed`."""

    feed: EntryFeed
    packer: Packer
    scorer: Scorer
    scratch: np.ndarray
    score: np.ndarray


@kernel
def _score_row(buffers: _RowBuffers, entry_count: int) -> float:
    """Return the score, or NaN if the row needs the validation of the batch path."""
    feed = buffers.feed
    feed.entries.starts[1] = entry_count
    for value in feed.entries.values[:entry_count]:
        if not 0 < abs(value) < np.inf:
            return np.nan
    pack_rows(feed, 1, buffers.packer)
    score_rows(buffers.scorer, buffers.packer.rows, buffers.scratch, buffers.score)
    misplaced = 0
    for counts in feed.status_counts:
        misplaced, counts[MISPLACED] = misplaced + counts[MISPLACED], 0
    return np.nan if misplaced else buffers.score[0]


class SingleRowScorer:
    """A thread-safe scorer of single rows."""

    def __init__(self, model: TrainedModel) -> None:
        self._model, self._spec = model, model.spec
        self._thread_state, self._score_row = threading.local(), bind_first_signature(_score_row)
        self.predict_score = model.spec.loss.predict_scalar
        columns = model.record.columns
        self._matrix_shape = columns and (1, columns.width)
        self._column_fields = columns and expand_column_fields(columns)

    def score_matrix(self, matrix: Any) -> float | None:
        """Return the score if `matrix` is one canonical CSR row of the trained width, or None."""
        is_row = getattr(matrix, "format", None) == "csr" and matrix.shape == self._matrix_shape
        if not (is_row and matrix.has_canonical_format):
            return None
        fields, ids = self._column_fields, matrix.indices
        return self.score_entries(None if fields is None else fields.take(ids), ids, matrix.data)

    def score_record(self, row: Any) -> float | None:
        """Return the score of a dict of raw values, or None if it must be read as a table."""
        try:
            encode, run_kernel = self._thread_state.record_functions
        except AttributeError:
            encoder = self._encoder
            scorer = self._bind_kernel(encoder.buffers.entries, True)
            encode, run_kernel = self._thread_state.record_functions = encoder.encode_record, scorer
        if (entry_count := encode(row)) < 0 or not math.isfinite(score := run_kernel(entry_count)):
            return None
        return score * self._spec.label_scale + self._spec.label_mean

    @cached_property
    def _encoder(self) -> "RowEncoder":
        from ffmcli.tables.encode.row import RowEncoder

        assert self._model.schema
        return RowEncoder.from_schema(self._model.schema)

    def score_entries(self, fields: Any, ids: Any, values: Any) -> float:
        entry_count, has_fields = len(ids), fields is not None
        buffers = getattr(self._thread_state, "buffers", None)
        if buffers is None or buffers[0] < entry_count or buffers[1] != has_fields:
            buffers = self._thread_state.buffers = self._allocate_buffers(entry_count, has_fields)
        _, _, entries, run_kernel = buffers
        try:
            entries.ids[:entry_count], entries.values[:entry_count] = ids, values
            if has_fields:
                entries.fields[:entry_count] = fields
        except (OverflowError, TypeError, ValueError) as error:
            raise DataError(f"a row is equally many fields, ids and values: {error}") from None
        score = run_kernel(entry_count)
        if math.isfinite(score):
            return score * self._spec.label_scale + self._spec.label_mean
        return self._score_with_validation(entries, entry_count, has_fields)

    def _allocate_buffers(
        self, entry_count: int, has_fields: bool
    ) -> tuple[int, bool, Entries, Any]:
        if entry_count > limits.MAX_ROW_ENTRIES:
            raise DataError(f"the row has more than {limits.MAX_ROW_ENTRIES:,} entries")
        capacity = min(max(2 * entry_count, 256), limits.MAX_ROW_ENTRIES)
        self._model.check_row_format(has_fields, "the row")
        entries = Entries.allocate(np.zeros(2, np.int64), capacity)
        entries.fields[:] = 0
        return capacity, has_fields, entries, self._bind_kernel(entries, has_fields)

    def _bind_kernel(self, entries: Entries, has_fields: bool) -> Callable[[int], float]:
        """Return a function that scores the row in `entries`, given its number of entries."""
        model = self._model
        buffers = _RowBuffers(
            EntryFeed(entries, has_fields, model.index, model.create_status_counts()),
            Packer.allocate(model.layout.packing, 1, len(entries.ids)),
            model.layout.create_scorer(model.weights),
            model.layout.allocate_scratch(),
            np.empty(1, np.float32),
        )
        return partial(self._score_row, buffers)

    def _score_with_validation(self, entries: Entries, entry_count: int, has_fields: bool) -> float:
        nonzero = np.flatnonzero(np.abs(entries.values[:entry_count]) > 0)
        row = Entries(np.array([0, len(nonzero)]), *(column[nonzero] for column in entries[1:]))
        if not np.isfinite(row.values).all():
            raise DataError("the row has a value that is infinite, or too large for float32")
        chunk = Chunk(row, None, None, lambda _: "the row", has_fields)
        return float(self._model.score_chunk(chunk).scores[0])
