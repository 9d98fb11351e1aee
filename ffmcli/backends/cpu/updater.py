"""In-place updates of a model's weights from windows of rows."""

import math
import time
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from ffmcli.backends.cpu.batch_sizes import BatchSizes
from ffmcli.backends.cpu.optimizer_state import create_optimizers, create_rowwise_optimizer
from ffmcli.backends.cpu.parallel_step import TrainCall, TrainState, train_rows
from ffmcli.backends.cpu.rowwise import PerWeightOptimizer, RowwiseAdaGrad
from ffmcli.backends.cpu.task_plan import CLAIM_STRIDE, TaskPlanner
from ffmcli.backends.cpu.thread_tuner import ThreadTuner
from ffmcli.config.settings import Settings
from ffmcli.data.rows import Rows
from ffmcli.data.stats import DataStats
from ffmcli.data.windows import ShuffledRows
from ffmcli.kernels.barrier import Barrier
from ffmcli.kernels.vector import LANES
from ffmcli.losses.base import GradientContext
from ffmcli.losses.metrics import RunningLoss, ScoredRows
from ffmcli.models.base.batch import ENTRY_WORDS
from ffmcli.models.base.tensors import allocate_aligned_zeros
from ffmcli.models.trained import TrainedModel
from ffmcli.system.resources import resolve_thread_count
from ffmcli.system.threads import run_concurrently

_MIN_THREAD_COST = 100  # in FFM tiles per batch: an estimate of the cost of its two barriers


class MeanRow(NamedTuple):
    """The mean sample weight and entry count of the training rows."""

    weight: float
    entry_count: float

    @classmethod
    def from_stats(cls, stats: DataStats) -> Self:
        return cls(stats.labels.total_weight / stats.row_count, stats.entry_count / stats.row_count)


class WeightUpdater:
    def __init__(
        self, model: TrainedModel, settings: Settings, mean_row: MeanRow, label_origin: float
    ) -> None:
        self.rows_seen = self._initial_rows_seen = model.record.rows_seen
        self._spec, self._layout = model.spec, model.layout
        self._label_origin = np.float64(label_origin)
        self._sampling_offset = -math.log(settings.keep_negatives)
        self._batch_sizes = BatchSizes.from_model(model, settings, mean_row.entry_count)
        planner = TaskPlanner(model, self._batch_sizes.max_size)
        self._get_plan = cache(planner.build_plan)
        self._scratches = [
            model.layout.allocate_scratch() for _ in range(resolve_thread_count(settings.threads))
        ]
        self._tuner = ThreadTuner(len(self._scratches))
        self._entry_capacity = -1

        rowwise = create_rowwise_optimizer(model, settings)
        *linear_optimizers, interaction_optimizer = create_optimizers(model, settings)
        context = GradientContext(
            model.spec.label_mean, model.spec.label_scale, self._label_origin, self._sampling_offset
        )
        # An odd number of cache lines keeps the partitions' rows in different cache sets.
        width = LANES * (self._batch_sizes.max_size // LANES + 1 | 1)
        norm_width, count = width if rowwise else 0, planner.partition_count
        self._state = TrainState(
            model.layout.create_scorer(model.training_weights),
            tuple(linear_optimizers),
            rowwise or PerWeightOptimizer(interaction_optimizer),
            model.spec.loss.create_gradient(context),
            np.float32(1 / mean_row.weight),
            partial_scores=allocate_aligned_zeros(count * width).reshape(count, width),
            partial_norms=allocate_aligned_zeros(count * norm_width).reshape(count, norm_width),
            squared_norms=allocate_aligned_zeros(norm_width),
            score_gradients=allocate_aligned_zeros(width),
            saved=allocate_aligned_zeros(0),
            queues=np.empty(0, np.uint32),
            queue_capacity=0,
        )

    def update_weights(self, shuffled: ShuffledRows, loss: RunningLoss) -> None:
        """Train on the `shuffled` rows, and add their loss to `loss`."""
        rows, ranges, _ = shuffled
        bounds, rows_seen = list[tuple[int, int]](), self.rows_seen - self._initial_rows_seen
        for first, last in ranges:
            bounds += self._batch_sizes.list_batches(first, last, rows_seen)
            rows_seen += last - first
        batches = np.array(bounds, np.int64).reshape(-1, 2)
        self._reserve_buffers(int(np.diff(rows.starts[batches * rows.group_count]).max(initial=0)))
        scores = np.empty(len(rows.labels), np.float32)
        while len(batches):
            thread_count, planned_rows = self._tuner.plan_next_call()
            sizes = np.diff(batches).ravel()
            batch_count = np.searchsorted(np.cumsum(sizes), planned_rows) + 1
            row_count, start_time = int(sizes[:batch_count].sum()), time.perf_counter()
            batch_cost = sizes[:batch_count].mean() * self._layout.total_cost
            thread_count = min(thread_count, math.ceil(batch_cost / _MIN_THREAD_COST))
            self._run_threads(rows, batches[:batch_count], scores, thread_count)
            self._tuner.record_duration(row_count, time.perf_counter() - start_time)
            self.rows_seen += row_count
            batches = batches[batch_count:]
        for range_loss in run_concurrently(
            lambda bounds: self._compute_loss(rows, scores, slice(*bounds)), ranges
        ):
            loss.merge_loss(range_loss)

    def _reserve_buffers(self, entry_count: int) -> None:
        """Grow the buffers that hold a value for each of a batch's `entry_count` entries."""
        if entry_count <= self._entry_capacity:
            return
        capacity = self._entry_capacity = entry_count * 5 // 4 | 1
        layout, optimizer = self._layout, self._state.optimizer
        if isinstance(optimizer, RowwiseAdaGrad):
            optimizer = optimizer._replace(decays=allocate_aligned_zeros(capacity))
        queue_capacity = capacity if self._state.scorer.linear.has_bias else 0
        owner_count = int(self._get_plan(len(self._scratches)).owners[-1]) + 1
        self._state = self._state._replace(
            optimizer=optimizer,
            saved=layout.allocate_saved(self._batch_sizes.max_size, capacity),
            queues=np.empty(ENTRY_WORDS * owner_count * queue_capacity, np.uint32),
            queue_capacity=queue_capacity,
        )

    def _run_threads(
        self, rows: Rows, batches: np.ndarray, scores: np.ndarray, thread_count: int
    ) -> None:
        plan, barrier = self._get_plan(thread_count), Barrier.from_thread_count(thread_count)
        claims = np.zeros(CLAIM_STRIDE * len(plan.tasks), np.int64)
        call = TrainCall(rows, batches, scores, plan, barrier, claims)

        def run_thread(thread_index: int) -> None:
            train_rows(self._state, call, thread_index, self._scratches[thread_index])
            barrier.check_timeout()

        run_concurrently(run_thread, range(thread_count), barrier.abort)

    def _compute_loss(self, rows: Rows, scores: np.ndarray, span: slice) -> RunningLoss:
        spec, loss = self._spec, RunningLoss(self._spec.task)
        scores = (
            scores[span] + self._sampling_offset
            if spec.loss.is_classification
            else spec.unscale_scores(scores[span])
        )
        labels = rows.labels[span] + self._label_origin
        loss.add_rows(ScoredRows(spec.task, scores, labels, rows.weights[span]))
        return loss
