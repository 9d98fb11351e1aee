"""Implicit feedback, in which every row is a positive: its items, hold-out and validation."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ffmcli.backends.cpu.host_trainer import HostTrainer
from ffmcli.backends.cpu.local import LocalBackend
from ffmcli.backends.trainer import RowScorer, Trainer
from ffmcli.config.messages import quote_text
from ffmcli.config.settings import MODEL_WITHOUT_FIELDS, Settings, parse_metric_cutoff
from ffmcli.data.chunk import Entries
from ffmcli.data.dataset import Dataset
from ffmcli.data.scans import iter_rows
from ffmcli.data.selection import BY_LIST, Selection, select_range
from ffmcli.data.windows import Windows
from ffmcli.errors import DataError
from ffmcli.kernels.ragged import find_indices
from ffmcli.losses.metrics import ScoredRows
from ffmcli.models.trained import TrainedModel
from ffmcli.ranking.encoders import ContextItemEncoders
from ffmcli.ranking.history import UserHistory
from ffmcli.ranking.items import EncodedItems
from ffmcli.ranking.keys import ItemsByKey
from ffmcli.ranking.queries import PositiveBatch, Queries, find_last_rows, hash_contexts
from ffmcli.ranking.softmax import SoftmaxTrainer
from ffmcli.scoring.field_sums import build_sorted_packing
from ffmcli.system.resources import resolve_thread_count
from ffmcli.tables.encode.derived import PartialRows
from ffmcli.tables.encode.schema import Schema
from ffmcli.temporal.decay import RecencyWeights
from ffmcli.training.data import TrainingData

_SCORES_PER_TRAINING_ROW = 60  # the budget of one validation
_MIN_QUERIES, _MAX_QUERIES = 2000, 20_000
_MAX_FFM_FIELDS = 16  # for FFM as the default; its time is quadratic in the fields
_MIN_KNOWN_USER_QUERIES = 50  # with this many, queries of users without training rows are dropped


class _RankingBackend(LocalBackend):
    schema: Schema
    _items: Entries  # set by `prepare_model`
    _train_selection: Selection  # set by `create_trainer`

    def suggest_hold_out(self, fraction: float, seed: int) -> tuple[Selection, str]:
        """Hold out each user's latest rows. The log's latest rows may cover few users."""
        history, percentage = self._read_history(Selection()), f"{100 * fraction:.2g}%"
        if not self.schema.time and history.is_sorted_by_item():
            selection = select_range(self.stats.row_count, seed, True, 1 - fraction, 1)
            description = f"a random {percentage} of the rows, as they are sorted by item"
            return selection._replace(block_size=1), description
        description = (
            f"the {'latest' if self.schema.time else 'last'} {percentage} of each user's rows"
        )
        return Selection(BY_LIST, row_mask=history.mask_latest_rows(fraction)), description

    def prepare_model(self, model: TrainedModel, initial_model: TrainedModel | None) -> None:
        """Attach the items, and zero field-aware vectors of item-item and context-context pairs."""
        if not hasattr(self, "_items"):
            self._items = self._collect_items(initial_model)
        model.items, latent = self._items, model.layout.tensors.get("latent")
        if not (latent and latent.offsets.ndim == 2):
            return
        is_item_field = np.isin(model.features.fields, self.schema.item_fields)
        for field_mask in is_item_field, ~is_item_field:
            tensor = replace(latent, offsets=latent.offsets[field_mask])
            for rows in tensor.split_rows(np.flatnonzero(field_mask[model.features.first_fields])):
                for weights in model.weights, model.training_weights:
                    tensor.write_rows(weights, np.zeros((len(rows), *tensor.offsets.shape)), rows)

    def create_trainer(
        self, model: TrainedModel, settings: Settings, selection: Selection, recency: RecencyWeights
    ) -> Trainer:
        self._train_selection, row_weights = selection, None
        feature_mapping = model.build_feature_mapping(self._train.id_counts, self.stats.name)
        if settings.user_half_life:
            row_weights = self._read_history(selection).compute_decay_weights(
                settings.user_half_life
            )
            # Uneven weights reduce the effective row count, so they need a larger penalty.
            imbalance = np.square(row_weights).sum(dtype=float) / row_weights.sum(dtype=float)
            settings = replace(settings, l2=settings.l2 * imbalance)
        packing, threads = build_sorted_packing(model), resolve_thread_count(settings.threads)
        windows = Windows(
            self._train, selection, feature_mapping, packing, threads, recency, row_weights
        )
        return HostTrainer(model, settings, SoftmaxTrainer(model, settings, windows, self.stats))

    def create_scorer(
        self, model: TrainedModel, settings: Settings, selection: Selection | None
    ) -> RowScorer:
        """Return a scorer that excludes each user's items in the latest trainer's rows."""
        dataset, item_count = self._train if selection else self._valid, len(self._items.starts) - 1
        assert dataset
        queries = Queries.from_batches(self._iter_interactions(dataset, selection or Selection()))
        seen_items = ItemsByKey(self._iter_seen_items(queries.users))
        indices = np.flatnonzero(np.diff(seen_items.get_items(queries.users).starts))
        if len(indices) < _MIN_KNOWN_USER_QUERIES:
            indices = np.arange(len(queries.users))
        affordable_count = _SCORES_PER_TRAINING_ROW * self.stats.row_count // item_count
        query_count = min(max(affordable_count, _MIN_QUERIES), _MAX_QUERIES)
        queries = queries.select_queries(
            np.sort(np.random.default_rng(0).permutation(indices)[:query_count])
        )
        k = max(map(parse_metric_cutoff, settings.metrics))

        def score_queries(weights: np.ndarray) -> ScoredRows:
            scored_model = model.replace_weights(weights)
            scored_model.schema = self.schema
            encoders = ContextItemEncoders(scored_model, self.schema.options.item)
            items = EncodedItems(encoders, PartialRows.from_entries(self._items))
            return queries.score_rankings(items, seen_items, k, settings.threads)

        return score_queries

    def score_initial_model(self, model: TrainedModel, settings: Settings) -> ScoredRows:
        return self.create_scorer(model, settings, None)(model.weights)

    def _collect_items(self, initial_model: TrainedModel | None) -> Entries:
        """Return each item with the attributes of its last row, ordered by the id of its key."""
        chunks = [initial_model.items] if initial_model and initial_model.items else []
        for (rows, *_), _ in iter_rows(self._train, Selection()):
            items = self._deduplicate_items(rows)
            chunks.append(items.filter_entries(np.isin(items.fields, self.schema.item_fields)))
            if sum(len(chunk.ids) for chunk in chunks) > 3 * len(chunks[0].ids):
                chunks = [self._deduplicate_items(Entries.concatenate(chunks))]
        items = self._deduplicate_items(Entries.concatenate(chunks))
        key_field = self.schema.item_key_field
        frequent_ids = self.schema.ids[key_field][self.schema.fields[key_field].first_value_slot :]
        indices = np.flatnonzero(np.isin(self._get_item_ids(items), frequent_ids))
        if len(indices) < 2:
            column = quote_text(self.schema.options.item[0])
            raise DataError(f"{self.stats.name}: ranking needs two items or more in {column}")
        return items.take_rows(indices)

    def _deduplicate_items(self, rows: Entries) -> Entries:
        return rows.take_rows(find_last_rows(self._get_item_ids(rows)))

    def _get_item_ids(self, rows: Entries) -> np.ndarray:
        return rows.ids[rows.fields == self.schema.item_key_field]

    def _get_user_ids(self, rows: Entries) -> np.ndarray:
        return rows.ids[rows.fields == self.schema.user_key_field]

    def _read_history(self, selection: Selection) -> UserHistory:
        chunks = []
        for (rows, *_, times), row_indices in iter_rows(self._train, selection):
            order = times if self.schema.time else row_indices
            chunks.append((self._get_user_ids(rows), self._get_item_ids(rows), row_indices, order))
        return UserHistory(self.stats.row_count, *map(np.concatenate, zip(*chunks, strict=True)))

    def _iter_interactions(self, dataset: Dataset, selection: Selection) -> Iterator[PositiveBatch]:
        for (rows, *_), _ in iter_rows(dataset, selection):
            contexts = rows.filter_entries(~np.isin(rows.fields, self.schema.item_fields))
            users = self._get_user_ids(rows)
            query_keys = hash_contexts(PartialRows.from_entries(contexts), users)
            yield PositiveBatch(contexts, query_keys, users, self._find_item_indices(rows))

    def _iter_seen_items(self, users: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for (rows, *_), _ in iter_rows(self._train, self._train_selection):
            user_rows = rows.take_rows(np.flatnonzero(np.isin(self._get_user_ids(rows), users)))
            yield self._get_user_ids(user_rows), self._find_item_indices(user_rows)

    def _find_item_indices(self, rows: Entries) -> np.ndarray:
        """Return each row's item index. All unknown items get the index after the last."""
        known_ids = self._get_item_ids(self._items)
        indices = find_indices(known_ids, self._get_item_ids(rows))
        return np.where(indices < 0, len(known_ids), indices)


class ImplicitFeedbackData(TrainingData):
    local_backend_type = _RankingBackend

    def resolve_settings(self, **overrides: Any) -> Settings:
        """Default to FM, which is faster and ranks as well as FFM for items with one column."""
        assert self.schema
        prefers_fm = len(self.schema.item_fields) == 1 or self.stats.field_count > _MAX_FFM_FIELDS
        if prefers_fm and "model" not in self.request.options:
            overrides.setdefault("model", MODEL_WITHOUT_FIELDS)
        return super().resolve_settings(**overrides)
