"""The tasks into which `backends.cpu.parallel_step` divides the update of a batch."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ffmcli.models.base.linear import get_feature_capacity
from ffmcli.models.trained import TrainedModel

CLAIM_STRIDE = 16  # int64s between the claims of two tasks, so that they share no cache line
OWNER_BITS = 4  # 16 consecutive features have one owner, as their linear weights share a line
_MAX_TASKS = 64  # of each type in a phase
_BIAS_ENTRIES = 3  # each step of the bias waits for the last, so it takes as long as this many


class TaskPlan(NamedTuple):
    """Tasks in phases, between which the threads wait for each other."""

    # int64 [tasks, 5]: the owner or -1, the partition to score or -1, whether to update the units,
    # the first unit, and the end of the units.
    tasks: np.ndarray
    phase_starts: np.ndarray  # int64 [phases + 1]
    thread_starts: np.ndarray  # int64 [phases, threads]: each thread's first task within a phase
    owners: np.ndarray  # uint8: the owner of each 16 features, in increasing order
    queue_ends: np.ndarray  # int64 [threads, at least owners]


class TaskPlanner:
    """Builds the plans of one model. Its partitions do not depend on the thread count."""

    def __init__(self, model: TrainedModel, max_batch_size: int) -> None:
        layout, features = model.layout, model.features
        self._row_cost = layout.row_cost
        self._cumulative_costs = np.append(0, np.cumsum(layout.unit_costs))
        max_tasks = min(_MAX_TASKS, max_batch_size)  # tiny batches are not worth dividing
        round_starts = np.flatnonzero(np.diff(layout.unit_rounds, prepend=-1)).tolist()
        # Units of different rounds share weights, so all are updated before any is scored.
        has_rounds = len(round_starts) > 1
        partitions = self._split_units(0, len(layout.units), max_tasks)
        self.partition_count = len(partitions)
        self._phases = [
            [(-1, -1, True, *units) for units in self._split_units(first, end, max_tasks)]
            for first, end in pairwise([*round_starts, len(layout.units)])
            if has_rounds
        ]
        self._phases.append(
            [(-1, index, not has_rounds, *units) for index, units in enumerate(partitions)]
        )
        counts = np.zeros(get_feature_capacity(features, layout.packing.group_count))
        counts[: len(features)] = features.counts
        counts[0] += _BIAS_ENTRIES * features.rows
        block_counts = np.add.reduceat(counts, np.arange(0, len(counts), 1 << OWNER_BITS))
        self._block_quantiles = _compute_midpoints(block_counts + 1e-3)

    def build_plan(self, thread_count: int) -> TaskPlan:
        owners = (self._block_quantiles * min(thread_count, _MAX_TASKS)).astype(np.uint8)
        owner_count = int(owners[-1]) + 1
        first_phase = self._phases[0] + [(owner, -1, False, 0, 0) for owner in range(owner_count)]
        phases = [np.array(tasks, np.int64) for tasks in (first_phase, *self._phases[1:])]
        thread_starts = []
        for tasks in phases:
            costs = np.diff(self._cumulative_costs[tasks[:, 3:]]).ravel()
            costs[tasks[:, 0] >= 0] = self._row_cost / owner_count
            quantiles = np.arange(thread_count) / thread_count
            thread_starts.append(np.searchsorted(_compute_midpoints(costs + 1e-9), quantiles))
        return TaskPlan(
            np.vstack(phases),
            np.cumsum([0, *map(len, phases)]),
            np.array(thread_starts),
            owners,
            np.zeros((thread_count, _MAX_TASKS + CLAIM_STRIDE), np.int64),
        )

    def _split_units(self, first: int, end: int, max_count: int) -> list[tuple[int, int]]:
        """Split the units from `first` to `end` into ranges of about equal cost."""
        costs = np.diff(self._cumulative_costs[first : end + 1]) + 1e-9
        range_indices = (_compute_midpoints(costs) * max_count).astype(int)
        starts = (first + np.flatnonzero(np.diff(range_indices, prepend=-1))).tolist()
        return list(pairwise([*starts, end]))


def _compute_midpoints(costs: np.ndarray) -> np.ndarray:
    """Return the fraction of the total cost that precedes the middle of each item."""
    return (np.cumsum(costs) - costs / 2) / (costs.sum() + 1e-6)
