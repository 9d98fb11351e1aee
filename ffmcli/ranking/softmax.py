"""Training on implicit feedback with a sampled softmax.

The loss of a row with the context c and the item i is ln(1 + Σⱼ exp(s(c, j) - s(c, i)) / (N qⱼ)),
over N items j ≠ i sampled with the probabilities q. This estimates the softmax over all items
(Bengio and Senécal 2008). A batch of rows shares its N negatives, and s(c, j) = ⟨u(c), z(j)⟩ with
the item-only terms in the last element of z, so scores and gradients take three matrix products.

Two batches are scored concurrently. Then one thread updates the context weights and another the
item weights, so the result does not depend on the thread count.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ffmcli.backends.cpu.optimizer_state import create_optimizers
from ffmcli.config.settings import Settings
from ffmcli.data.rows import QUAD, Rows
from ffmcli.data.stats import DataStats
from ffmcli.data.windows import Windows
from ffmcli.kernels.jit import bind_first_signature
from ffmcli.losses.metrics import RunningLoss
from ffmcli.models.trained import TrainedModel
from ffmcli.ranking.encoders import ContextItemEncoders
from ffmcli.ranking.softmax_step import (
    BatchRows,
    NegativeSampler,
    SideState,
    SoftmaxBatch,
    compute_gradients,
    embed_rows,
    sample_items,
    update_weights,
)
from ffmcli.scoring.field_sums import FieldSorter
from ffmcli.system.resources import resolve_thread_count
from ffmcli.system.threads import run_for_each, single_threaded_blas

_NEGATIVE_COUNT = 256
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _STEPS_PER_EPOCH = 16, 512, 200
_POPULARITY_EXPONENT = 0.75  # an item's sampling probability is proportional to count ** this
_CONTEXT_DROPOUT_RATE = 0.05  # the fraction of context values treated as unseen, to serve new users
_ITEM_KEY_DROPOUT_RATE = 0.1  # the fraction of batches that omit the item key, to serve new items
_ATTRIBUTE_LR_FACTOR = 0.1  # for fields other than the user and item keys, whose noise is global
_REFERENCE_ITEM_COUNT = 100  # an item with this many rows gets the unscaled L2 penalty


class SoftmaxTrainer:
    """The `Trainer` for implicit feedback."""

    def __init__(
        self, model: TrainedModel, settings: Settings, windows: Windows, stats: DataStats
    ) -> None:
        schema, items = model.schema, model.items
        assert schema and items
        self.rows_seen: int = model.record.rows_seen
        self._settings, self._windows = settings, windows
        self._weight_scale = stats.row_count / stats.labels.total_weight
        self._thread_count = resolve_thread_count(settings.threads)
        self._batch_size = min(
            max(stats.row_count // _STEPS_PER_EPOCH, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE
        )
        self._items, key_field = (
            FieldSorter(model).pack_rows(items),
            model.field_indices[schema.item_key_field],
        )
        keys = model.find_features(
            schema.item_key_field, items.ids[items.fields == schema.item_key_field]
        )
        popularity = model.features.counts[keys] ** _POPULARITY_EXPONENT
        self._sampler = NegativeSampler.from_weights(
            key_field, keys, len(model.features), popularity, _NEGATIVE_COUNT
        )
        self._context_side, self._item_side = _build_side_states(model, settings, key_field)
        width = self._context_side.vector_size + QUAD
        self._batches = [
            SoftmaxBatch.allocate_buffers(self._batch_size, _NEGATIVE_COUNT, width)
            for _ in range(2)
        ]
        self._sample_items, self._embed_rows, self._compute_gradients, self._update_weights = map(
            bind_first_signature, (sample_items, embed_rows, compute_gradients, update_weights)
        )

    def train_intervals(self, epoch: int, intervals: range, loss: RunningLoss) -> Iterator[float]:
        seed, interval_count = self._settings.seed, self._settings.checks
        for rows, ranges, progress in self._windows.iter_shuffled(
            seed, epoch, interval_count, intervals
        ):
            for start, end in ranges:
                self._train_range(rows, start, end, loss)
            yield progress

    def _train_range(self, rows: Rows, start: int, end: int, loss: RunningLoss) -> None:
        offsets = range(start, end, self._batch_size)
        random = np.random.default_rng([self._settings.seed, self.rows_seen])
        seeds = random.integers(2**62, size=len(offsets))
        contexts = [
            BatchRows(rows, np.arange(offset, min(offset + self._batch_size, end)), 0, batch_seed)
            for offset, batch_seed in zip(offsets, seeds.tolist(), strict=True)
        ]
        with single_threaded_blas:
            for index in range(0, len(contexts), 2):
                pairs = [*zip(contexts[index : index + 2], self._batches, strict=False)]
                run_for_each(lambda pair: self._score_batch(*pair), pairs, self._thread_count)
                run_for_each(partial(self._update_side, pairs), [False, True], self._thread_count)
                for _, batch in pairs:
                    loss.total = loss.total + batch.loss_sums[0]
                    loss.weight = loss.weight + batch.loss_sums[1]
        self.rows_seen += end - start

    def _get_item_rows(self, contexts: BatchRows, batch: SoftmaxBatch) -> BatchRows:
        return BatchRows(
            self._items,
            batch.items[: _NEGATIVE_COUNT + len(contexts.row_indices)],
            _NEGATIVE_COUNT,
            contexts.seed,
        )

    def _score_batch(self, contexts: BatchRows, batch: SoftmaxBatch) -> None:
        """Sample negatives, and fill `batch` with the loss and its gradients for u and z."""
        row_count = len(contexts.row_indices)
        u, z = batch.u[:row_count], batch.z[:_NEGATIVE_COUNT]
        score_gradients = batch.score_gradients[:row_count]
        self._sample_items(self._sampler, contexts, batch)
        self._embed_rows(self._context_side, contexts, batch.u)
        self._embed_rows(self._item_side, self._get_item_rows(contexts, batch), batch.z)
        np.matmul(u, z.T, out=score_gradients)
        self._compute_gradients(contexts, batch, self._weight_scale)
        batch.u_gradients[:row_count] += score_gradients @ z
        np.matmul(score_gradients.T, u, out=batch.z_gradients[:_NEGATIVE_COUNT])

    def _update_side(self, pairs: list[tuple[BatchRows, SoftmaxBatch]], is_item: bool) -> None:
        for contexts, batch in pairs:
            if is_item:
                self._update_weights(
                    self._item_side,
                    self._get_item_rows(contexts, batch),
                    batch.z,
                    batch.z_gradients,
                )
            else:
                self._update_weights(self._context_side, contexts, batch.u, batch.u_gradients)


def _build_side_states(
    model: TrainedModel, settings: Settings, key_field: int
) -> tuple[SideState, SideState]:
    """Return the states of the context side and the item side. `key_field` is the item key's."""
    schema, features = model.schema, model.features
    assert schema and schema.user_key_field is not None
    encoders, user_field = (
        ContextItemEncoders(model, schema.options.item),
        model.field_indices[schema.user_key_field],
    )
    vectors, fallbacks = (
        encoders.vectors._replace(weights=model.training_weights),
        features.fallbacks,
    )
    rates = settings.lr, settings.lr * _ATTRIBUTE_LR_FACTOR
    updaters = [create_optimizers(model, replace(settings, l2=0, lr=rate))[1:] for rate in rates]
    # An item's total penalty grows with the square root of its row count, so the vector of a rare
    # item stays close to that of its attributes.
    count_scales = np.sqrt(_REFERENCE_ITEM_COUNT / np.maximum(features.counts, 1))
    penalties = (
        settings.l2 * np.where(features.first_fields == key_field, count_scales, 1)
    ).astype("f")
    key_dropout_rates = (
        _ITEM_KEY_DROPOUT_RATE
        * (len(schema.item_fields) > 1)
        * (np.arange(len(fallbacks)) == key_field)
    )
    context_regularization = _CONTEXT_DROPOUT_RATE * (fallbacks >= 0), fallbacks, penalties
    item_regularization = key_dropout_rates, np.full_like(fallbacks, -1), penalties
    return (
        SideState.from_stacking(
            vectors, encoders.context.stacking, False, context_regularization, user_field, *updaters
        ),
        SideState.from_stacking(
            vectors, encoders.item.stacking, True, item_regularization, key_field, *updaters
        ),
    )
