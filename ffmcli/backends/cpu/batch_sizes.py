"""The size of each batch, which depends on the model and the data but not on the threads.

All rows of a batch are scored before any of their steps. Those steps then overshoot together unless
they are small, and AdaGrad's steps shrink with the square root of the rows seen. So batches grow at
that rate, up to a size at which the barriers of many threads cost little.
"""

import math
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from ffmcli.config.settings import Settings
from ffmcli.models.base.batch import MAX_BATCH_SIZE
from ffmcli.models.trained import TrainedModel

_MAX_BATCH_COST = 64_000  # in FFM tiles; a larger batch leaves the caches before it is updated
_MIN_MAX_SIZE = 32  # amortizes the fetch of a unit's weights in a model that exceeds the caches
_MAX_BATCH_ENTRIES = 1 << 16
_MIN_BATCH_COUNT = 128  # in the rows seen so far, and in all rows
_BATCHES_PER_SIZE = 32
_MAX_GAIN = 2 / 3  # above 2, batches oscillate
# Bounds on the loss's curvature over the root mean square of its gradient.
_CLASSIFICATION_CURVATURE, _OTHER_CURVATURE = 0.5, 2.0
_PARTNER_NORM = 0.6  # an estimate for the trained vectors that a feature's weights multiply


class BatchSizes(NamedTuple):
    max_size: int
    # A batch of b rows after t rows corrects about `step_gain` * b / √t times its mean residual.
    step_gain: float

    @classmethod
    def from_model(cls, model: TrainedModel, settings: Settings, entries_per_row: float) -> Self:
        if settings.optimizer == "sgd":  # its steps never shrink
            return cls(1, 1.0)
        layout, features, entry_count = model.layout, model.features, max(entries_per_row, 1)
        max_size = min(
            max(_MAX_BATCH_COST / layout.total_cost, _MIN_MAX_SIZE),
            _MAX_BATCH_ENTRIES / entry_count,
            features.rows / _MIN_BATCH_COUNT,
            MAX_BATCH_SIZE,
        )
        # A feature in a fraction q of the rows takes qb steps of size 1/√(qt), which q rows feel.
        frequencies = features.counts / features.rows
        overlap = max(float((frequencies * np.sqrt(frequencies)).sum()), 1)
        value = 1 / math.sqrt(entry_count) if settings.normalize else 1
        weight_count = sum(tensor.offsets.size for tensor in layout.pair_tensors)
        rate = settings.lr * (settings.linear_lr + _PARTNER_NORM * math.sqrt(weight_count))
        is_classification = model.spec.loss.is_classification
        curvature = _CLASSIFICATION_CURVATURE if is_classification else _OTHER_CURVATURE
        return cls(math.ceil(max_size), curvature * rate * value * overlap)

    def list_batches(self, first: int, last: int, rows_seen: int) -> list[tuple[int, int]]:
        """Split the rows from `first` to `last`, which follow `rows_seen` rows of this run."""
        starts, cursor = list[int](), first
        while cursor < last:
            row_count = rows_seen + cursor - first
            stable_size = _MAX_GAIN * math.sqrt(row_count) / self.step_gain
            size = max(int(min(stable_size, row_count / _MIN_BATCH_COUNT, self.max_size)), 1)
            starts += range(cursor, min(cursor + _BATCHES_PER_SIZE * size, last), size)
            cursor += _BATCHES_PER_SIZE * size
        return list(pairwise([*starts, last]))
