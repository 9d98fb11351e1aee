"""The training kernel, whose result is the same for any number of threads.

Each batch takes two stages, which end at a barrier:

1. Each thread takes a range of rows. It completes their scores, computes the gradients of the
   loss, and queues each entry for the owner of its feature.
2. The threads claim tasks. An owner's task updates its features from the queues. A partition's
   task updates its work units, and then computes their partial scores for the next batch.

Only one thread writes a weight during a stage, it does so in row order, and no other thread reads
that weight. Partial scores are added in a fixed order.
"""

from typing import Any, NamedTuple

import numpy as np

from ffmcli.backends.cpu.rowwise import PerWeightOptimizer, RowwiseAdaGrad
from ffmcli.backends.cpu.task_plan import CLAIM_STRIDE, OWNER_BITS, TaskPlan
from ffmcli.data.rows import QUAD, Rows
from ffmcli.kernels.barrier import Barrier
from ffmcli.kernels.intrinsics import exchange_element, get_element, set_element, to_int64
from ffmcli.kernels.jit import inline, kernel
from ffmcli.kernels.vector import load_like, splat_quarter, store_vector
from ffmcli.models.base.batch import ENTRY_WORDS, EntryQueue, QueuedEntry, RowBatch
from ffmcli.models.layout import Scorer, score_unit


class TrainState(NamedTuple):
    """What all threads use throughout a training run."""

    scorer: Scorer
    linear_optimizers: tuple[Any, ...]  # for the bias and for the linear term
    optimizer: PerWeightOptimizer | RowwiseAdaGrad  # for the interactions
    loss: Any
    inverse_mean_weight: np.float32  # of the training rows
    partial_scores: np.ndarray  # float32 [partitions, batch size]
    partial_norms: np.ndarray  # the same for `RowBatch.squared_norms`, possibly of width 0
    squared_norms: np.ndarray
    score_gradients: np.ndarray
    saved: np.ndarray
    # uint32 [owners * capacity]: an owner has a queue for each thread, which starts at the offset
    # of that thread's first entry in the batch.
    queues: np.ndarray
    queue_capacity: int


class TrainCall(NamedTuple):
    """What all threads use during one call of the kernel."""

    rows: Rows
    batches: np.ndarray  # int64 [batches, 2]: the first row and the end of each
    scores: np.ndarray  # float32 [rows]: receives each row's score before its update
    plan: TaskPlan
    barrier: Barrier
    claims: np.ndarray  # int64 [tasks * CLAIM_STRIDE]: the last step in which each was claimed


@kernel
def train_rows(state: TrainState, call: TrainCall, thread_index: int, scratch: np.ndarray) -> None:
    """Train on `call.batches`. All threads of `call.barrier` must call this."""
    plan, batch_count, previous = call.plan, len(call.batches), (0, 0)
    for step in range(batch_count + 1):
        bounds = (call.batches[step, 0], call.batches[step, 1]) if step < batch_count else (0, 0)
        for phase in range(len(plan.phase_starts) - 1):
            first_task = plan.phase_starts[phase]
            task_count = plan.phase_starts[phase + 1] - first_task
            # A thread usually gets the same tasks, whose weights are in its cache. When it reaches
            # a claimed one, it turns to those that the preceding thread has not reached.
            cursor, direction = plan.thread_starts[phase, thread_index], 1
            while True:
                task = first_task + cursor % task_count
                if exchange_element(call.claims, task * CLAIM_STRIDE, step + 1) != step + 1:
                    _run_task(state, call, task, (previous, bounds), scratch)
                    cursor += direction
                elif direction > 0:
                    cursor, direction = plan.thread_starts[phase, thread_index] + task_count - 1, -1
                else:
                    break
            call.barrier.wait(thread_index)
        if step < batch_count:
            batch = _get_thread_rows(state, call, bounds, thread_index, scratch)
            _compute_gradients(state, batch)
            state.optimizer.prepare_steps(batch)
            if state.queue_capacity:
                _queue_entries(state, batch, plan.owners, plan.queue_ends[thread_index])
            call.barrier.wait(thread_index)
        previous = bounds


@inline
def _get_thread_rows(
    state: TrainState,
    call: TrainCall,
    bounds: tuple[int, int],
    thread_index: int,
    scratch: np.ndarray,
) -> RowBatch:
    """Return a thread's range of the batch `bounds`, in whole groups of four rows."""
    (origin, end), thread_count = bounds, len(call.plan.queue_ends)
    group_count = (end - origin + QUAD - 1) // QUAD
    return RowBatch(
        call.rows,
        min(origin + QUAD * (group_count * thread_index // thread_count), end),
        min(origin + QUAD * (group_count * (thread_index + 1) // thread_count), end),
        origin,
        call.scores[origin:],
        state.squared_norms,
        state.score_gradients,
        state.saved,
        scratch,
    )


@inline
def _compute_gradients(state: TrainState, batch: RowBatch) -> None:
    """Complete the scores of `batch`, and write their gradients."""
    zero, rows = splat_quarter(0.0), batch.rows
    indices = range(batch.first - batch.origin, batch.last - batch.origin, QUAD)
    for totals, partials in (
        (batch.scores, state.partial_scores),
        (batch.squared_norms, state.partial_norms),
    ):
        for index in indices if len(totals) else range(0):
            sums = zero
            for partition in range(len(partials)):
                sums += load_like(partials, partition * partials.shape[1] + index, zero)
            store_vector(totals, index, sums)
    state.scorer.complete_scores(batch)
    for index in indices:
        labels = load_like(rows.labels, batch.origin + index, zero)
        gradients = state.loss.compute_gradients(load_like(batch.scores, index, zero), labels)
        gradients *= load_like(rows.weights, batch.origin + index, zero)
        store_vector(batch.score_gradients, index, gradients * state.inverse_mean_weight)


@inline
def _get_queue_start(state: TrainState, batch: RowBatch, owner: int) -> int:
    entry_index = batch.get_first_entry(batch.first) - batch.get_first_entry(batch.origin)
    return ENTRY_WORDS * (owner * state.queue_capacity + entry_index)


@inline
def _queue_entries(
    state: TrainState, batch: RowBatch, owners: np.ndarray, queue_ends: np.ndarray
) -> None:
    """Append each nonzero entry of `batch` to the queue of its feature's owner."""
    rows = batch.rows
    for owner in range(owners[-1] + 1):
        queue_ends[owner] = _get_queue_start(state, batch, owner)
    for row in range(batch.first, batch.last):
        start = batch.get_first_entry(row)
        for position in range(batch.get_first_entry(row + 1) - start):
            feature = to_int64(get_element(rows.features, start + position))
            value = get_element(rows.values, start + position)
            owner = get_element(owners, feature >> OWNER_BITS)
            offset = get_element(queue_ends, owner)
            entry = QueuedEntry(feature, value, row - batch.origin, position)
            entry.write_words(state.queues, offset)
            set_element(queue_ends, owner, offset + ENTRY_WORDS * (value != 0))


@inline
def _run_task(
    state: TrainState, call: TrainCall, task: int, bounds: tuple[Any, ...], scratch: np.ndarray
) -> None:
    """Update the task's weights for the rows `bounds[0]`, and score the rows `bounds[1]`."""
    (previous, current), scorer, plan = bounds, state.scorer, call.plan
    owner, partition, is_update = plan.tasks[task, 0], plan.tasks[task, 1], plan.tasks[task, 2]
    optimizer = state.optimizer.bind_batch(call.rows, previous[0])
    if owner >= 0:
        for thread_index in range(len(call.plan.queue_ends) if previous[1] else 0):
            batch = _get_thread_rows(state, call, previous, thread_index, scratch)
            start, end = _get_queue_start(state, batch, owner), plan.queue_ends[thread_index, owner]
            queue = EntryQueue(state.queues, start, end, owner, plan.owners[-1] + 1)
            scorer.linear.update_entries(scorer.weights, batch, queue, state.linear_optimizers)
            state.optimizer.accumulate_squares(batch, queue)
            _update_entries(scorer.row_kernel, scorer.weights, batch, queue, optimizer)
        return
    scores, norms = state.partial_scores[max(partition, 0)], state.partial_norms[max(partition, 0)]
    (first, last), buffers = (
        current if partition >= 0 else (0, 0),
        (scores, norms, state.score_gradients, state.saved, scratch),
    )
    scores[: last - first], norms[: last - first] = 0, 0
    scored = RowBatch(call.rows, first, last, first, *buffers)
    first, last = previous if is_update else (0, 0)
    updated = RowBatch(call.rows, first, last, first, *buffers)
    for unit in scorer.units[plan.tasks[task, 3] : plan.tasks[task, 4]]:
        _update_unit(scorer.unit_kernel, scorer.weights, updated, unit, optimizer)
        score_unit(scorer.unit_kernel, scorer.weights, scored, unit)


# Numba removes the branch for a kernel that is None only if it is an argument.
@inline
def _update_entries(
    row_kernel: Any, weights: np.ndarray, batch: RowBatch, queue: EntryQueue, optimizer: Any
) -> None:
    if row_kernel is not None:
        row_kernel.update_entries(weights, batch, queue, optimizer)


@inline
def _update_unit(
    unit_kernel: Any, weights: np.ndarray, batch: RowBatch, unit: np.ndarray, optimizer: Any
) -> None:
    if unit_kernel is not None:
        unit_kernel.update_unit(weights, batch, unit, optimizer)
