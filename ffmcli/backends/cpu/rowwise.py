"""AdaGrad with one accumulator for all the vectors of a feature.

    G[i] += s²xᵢ²N,    v[i] -= η(g + λv[i]) / (√G[i] + ηλ)

s is the gradient of the row's loss with respect to its score. The gradient g is s·xᵢ times the
vectors that v[i] interacts with in the row, and N is their mean square, which the model accumulates
while scoring. So G grows by about the mean square of the feature's gradients, and η and λ have the
same meaning as with one G per weight. The term ηλ keeps a large penalty from overshooting zero.

A step uses the G of the earlier batches plus its own row's term, so rows are independent.
"""

import math
from typing import NamedTuple

import numpy as np

from ffmcli.data.rows import Rows
from ffmcli.kernels.intrinsics import get_element, set_element, to_int64
from ffmcli.kernels.jit import method
from ffmcli.kernels.optimizers import EntryRates, Optimizer, PerWeightRates
from ffmcli.models.base.batch import EntryQueue, RowBatch, add_to_element


class RowwiseAdaGrad(NamedTuple):
    rate: np.float32
    l2: np.float32  # positive
    squares: np.ndarray  # G, by feature
    norm_scale: np.float32  # converts the model's accumulated squared norm to N
    decays: np.ndarray  # float32 [entries of a batch]: see `EntryRates`

    @method
    def prepare_steps(self, batch: RowBatch) -> None:
        """Write each entry's decay, and replace the rows' squared norms with s²N."""
        rows, first_entry = batch.rows, batch.get_first_entry(batch.origin)
        decay = self.rate * self.l2
        for row in range(batch.first, batch.last):
            norm = get_element(batch.squared_norms, row - batch.origin) * self.norm_scale
            increment = batch.get_score_gradient(row) * batch.get_score_gradient(row) * norm
            set_element(batch.squared_norms, row - batch.origin, increment)
            for entry in range(batch.get_first_entry(row), batch.get_first_entry(row + 1)):
                squares = get_element(self.squares, get_element(rows.features, entry))
                value = get_element(rows.values, entry)
                set_element(self.decays, entry - first_entry, squares + increment * value * value)
        for entry in range(batch.get_first_entry(batch.first), batch.get_first_entry(batch.last)):
            root = np.float32(math.sqrt(get_element(self.decays, entry - first_entry)))
            set_element(self.decays, entry - first_entry, -decay / (root + decay))

    @method
    def accumulate_squares(self, batch: RowBatch, queue: EntryQueue) -> None:
        for offset in queue.get_offsets():
            feature, value, row_index, _ = queue.get_entry(offset)
            increment = get_element(batch.squared_norms, row_index)
            add_to_element(self.squares, feature, increment * value * value)

    @method
    def bind_batch(self, rows: Rows, first: int) -> EntryRates:
        """Return the optimizer of the batch that starts at the row `first`."""
        return EntryRates(
            self.decays, to_int64(rows.get_row_span(first)[0]), np.float32(1) / self.l2
        )


class PerWeightOptimizer(NamedTuple):
    """An adapter for the other optimizers, which need no preparation for a batch."""

    optimizer: Optimizer

    @method
    def prepare_steps(self, batch: RowBatch) -> None:
        pass

    @method
    def accumulate_squares(self, batch: RowBatch, queue: EntryQueue) -> None:
        pass

    @method
    def bind_batch(self, rows: Rows, first: int) -> PerWeightRates:
        return PerWeightRates(self.optimizer)
