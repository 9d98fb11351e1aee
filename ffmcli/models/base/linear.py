"""The bias and the linear term, which all models share."""

from typing import NamedTuple

import numpy as np

from ffmcli.data.features import Features
from ffmcli.data.rows import FILLER_SPACING
from ffmcli.kernels.intrinsics import get_element
from ffmcli.kernels.jit import method
from ffmcli.kernels.optimizers import Optimizer
from ffmcli.kernels.vector import splat_single
from ffmcli.models.base.batch import EntryQueue, RowBatch, add_to_element


def get_feature_capacity(features: Features, group_count: int = 0) -> int:
    """Return the number of weight rows: the features, then fillers, whose weights stay zero."""
    return len(features) + FILLER_SPACING * (group_count + 1)


class Linear(NamedTuple):
    """The row kernel of b + Σ wᵢxᵢ."""

    bias_offset: int
    start: int
    has_bias: bool
    has_weights: bool

    @method
    def score_batch(self, weights: np.ndarray, batch: RowBatch) -> None:
        rows = batch.rows
        for row in range(batch.first, batch.last if self.has_bias else 0):
            score = get_element(weights, self.bias_offset)
            if self.has_weights:
                for entry in range(*rows.get_row_span(row)):
                    offset = self.start + get_element(rows.features, entry)
                    score += get_element(weights, offset) * get_element(rows.values, entry)
            add_to_element(batch.scores, row - batch.origin, score)

    @method
    def update_entries(
        self,
        weights: np.ndarray,
        batch: RowBatch,
        queue: EntryQueue,
        optimizer: tuple[Optimizer, ...],
    ) -> None:
        bias_optimizer, linear_optimizer = optimizer
        if self.has_bias and queue.owner == 0:
            for row in range(batch.first, batch.last):
                gradient = splat_single(batch.get_score_gradient(row))
                bias_optimizer.step(weights, self.bias_offset, gradient)
        if self.has_weights:
            for offset in queue.get_offsets():
                feature, value, row_index, _ = queue.get_entry(offset)
                gradient = splat_single(get_element(batch.score_gradients, row_index) * value)
                linear_optimizer.step(weights, self.start + feature, gradient)
