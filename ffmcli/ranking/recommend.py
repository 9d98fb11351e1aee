"""Top-k recommendations for contexts, and nearest neighbours of items."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ffmcli.config.messages import format_setting, log_info, quote_text, warn
from ffmcli.config.table_options import normalize_column_name
from ffmcli.data.inputs import Data
from ffmcli.data.skipped_rows import SkippedRowCounts
from ffmcli.errors import DataError, UnknownFeatureError, UsageError
from ffmcli.kernels.hash_table import KeyIndexer
from ffmcli.kernels.ragged import find_indices
from ffmcli.models.trained import TrainedModel
from ffmcli.ranking.encoders import SideEncoder
from ffmcli.ranking.items import EncodedItems, ItemEncoder
from ffmcli.ranking.keys import ItemsByKey, KeyColumn, KeyRepair, read_keys
from ffmcli.ranking.queries import PositiveBatch, assign_key_indices, find_last_rows, hash_contexts
from ffmcli.scoring.drift import count_marker_ids, report_model_drift
from ffmcli.tables.encode.derived import PartialRows
from ffmcli.tables.encode.encoder import add_subset_layouts, get_read_hints
from ffmcli.tables.encode.item_lists import expand_item_lists
from ffmcli.tables.encode.schema import Schema
from ffmcli.tables.encode.target import check_keys
from ffmcli.tables.fields.vocabulary import hash_lines
from ffmcli.tables.read.block import Block
from ffmcli.tables.read.key_types import get_key_type, parse_keys
from ffmcli.tables.read.records import format_cell
from ffmcli.tables.read.table import Table
from ffmcli.tables.sources import open_data_table

_MIN_CONTEXTS_TO_WARN = 20  # with fewer contexts, all users may plausibly be new


class ResultBatch(NamedTuple):
    """A batch of result rows. Each array has one element for each row."""

    query_names: list[str]  # the keys of the contexts, or of the query items
    query_indices: np.ndarray  # into `query_names`
    items: np.ndarray  # catalog indices
    ranks: np.ndarray  # 1-based
    scores: np.ndarray
    key_type: str  # of `query_names`


class Catalog:
    """The candidate items and their keys."""

    def __init__(
        self,
        key_column: KeyColumn,
        items: EncodedItems,
        names: list[str],
        keys: np.ndarray,
        key_type: str,
    ) -> None:
        self.key_column, self.key_column_name, self.key_type = key_column, key_column.name, key_type
        self.items, self.schema = items, items.encoders.schema
        self.names = np.array(names, object)
        self.get_user_column = cache(partial(KeyColumn, schema=self.schema))
        self._indexer = KeyIndexer()  # from an item's key to its catalog index
        self._indexer.assign_indices(keys)

    @classmethod
    def from_model(cls, model: TrainedModel, encoder: ItemEncoder) -> "Catalog":
        """Return the catalog of the items that `model` stored during training."""
        if not (model.items and (schema := model.schema)):
            raise UsageError(
                f"a model trained on labelled rows stores no items; give {format_setting('items')}"
            )
        field = schema.fields[schema.item_key_field]
        ids, keys = schema.ids[schema.item_key_field][field.first_value_slot :], model.items.ids
        indices = find_indices(ids, keys[model.items.fields == schema.item_key_field])
        retained_rows = np.flatnonzero(indices >= 0)  # updates drop expired items
        indices, names = indices[retained_rows], field.vocabulary.text.split("\n")
        rows = PartialRows.from_entries(model.items.take_rows(retained_rows))
        original_names = {normalized: original for original, normalized in field.spellings.items()}
        return cls(
            KeyColumn(field.column_spec.column, schema),
            EncodedItems(encoder.get_encoders(frozenset(schema.options.item)), rows),
            [original_names.get(names[index], names[index]) for index in indices.tolist()],
            hash_lines(field.vocabulary.text)[indices].view(np.uint64),
            schema.item_key_type,
        )

    @classmethod
    def from_table(cls, encoder: ItemEncoder, data: Data, column: str | None) -> "Catalog":
        """Return the catalog of `data`, keyed by `column`. The last row of each key is used."""
        encoders, header, blocks, column = encoder.open_item_table(data, column)
        key_column, batches, names, key_batches = KeyColumn(column, encoders.schema), [], [], []
        for block, rows in _iter_encoded_blocks(encoders.item, blocks, {column: "item"}):
            batches.append(rows)
            names += read_keys(block, column)
            key_batches.append(key_column.hash_cells(block))
        if not names:
            raise DataError(f"{header.source} has no items")
        keys = np.concatenate(key_batches)
        retained_rows = np.sort(find_last_rows(keys))
        items = EncodedItems(encoders, PartialRows.concatenate(batches).take_rows(retained_rows))
        names = [names[row] for row in retained_rows.tolist()]
        key_type = header.key_types.get(normalize_column_name(column))
        key_column = KeyColumn(column, encoders.schema, names)
        return cls(key_column, items, names, keys[retained_rows], key_type or "")

    def read_seen_items(self, data: Data | None, user_column_name: str) -> ItemsByKey:
        """Return the catalog items that `data` pairs with each user."""
        if data is None:
            return ItemsByKey()
        user_repair = KeyRepair(self.get_user_column(user_column_name))
        item_repair = KeyRepair(self.key_column)

        def read_pairs(block: Block) -> tuple[np.ndarray, np.ndarray]:
            block = expand_item_lists(block, self.key_column_name, self.schema.item_lists)
            items = self._indexer.find_indices(item_repair.hash_cells(block))
            return user_repair.hash_cells(block)[items >= 0], items[items >= 0]

        table, columns = open_data_table(data), [user_column_name, self.key_column_name]
        hints = add_subset_layouts(get_read_hints(self.schema), self.schema, columns)
        seen = ItemsByKey(map(read_pairs, table.iter_blocks(columns, hints)))
        if not len(seen):
            warn(
                f"{table.name} has no known {quote_text(self.key_column_name)}, so no item is "
                "left out."
            )
        return seen

    def iter_positives(
        self, table: Table, user_column: str, is_by_user: bool
    ) -> Iterator[PositiveBatch]:
        """Yield the rows of `table`. A query is a user if `is_by_user`, or else a context."""
        encoder, item_column = self.items.encoders.context, self.key_column_name
        user_repair = KeyRepair(self.get_user_column(user_column))
        item_repair, unknown_items = KeyRepair(self.key_column), KeyIndexer()
        blocks = (
            expand_item_lists(block, item_column, self.schema.item_lists)
            for block in encoder.iter_blocks(table, [user_column, item_column])
        )
        for block, rows in _iter_encoded_blocks(
            encoder, blocks, {item_column: "item"}, user_repair
        ):
            keys, users = item_repair.hash_cells(block), user_repair.hash_cells(block)
            items = self._indexer.find_indices(keys)
            items[items < 0] = len(self.items) + unknown_items.assign_indices(keys[items < 0])
            query_keys = users if is_by_user else hash_contexts(rows, users)
            yield PositiveBatch(rows.entries, query_keys, users, items)

    def recommend_items(
        self, contexts: Data, id_column: str, k: int, seen: ItemsByKey, threads: int | None
    ) -> Iterator[ResultBatch]:
        """Yield the top `k` items of each distinct context, excluding its user's `seen` items."""
        spec, has_seen, context_count = self.items.encoders.model.spec, False, 0
        if normalize_column_name(id_column) in map(
            normalize_column_name, [self.key_column_name, *self.items.encoders.item.columns]
        ):
            raise UsageError(
                f"{quote_text(id_column)} names the contexts, so the items must not have it"
            )
        for names, key_type, keys, rows in self._iter_contexts(
            open_data_table(contexts), id_column
        ):
            start, has_seen = 0, has_seen or seen.has_any_key(keys)
            context_count += len(keys)
            for top_k in self.items.iter_top_k(rows, keys, seen, k, threads):
                queries, ranks = np.nonzero(top_k.items >= 0)
                scores = spec.loss.predict(spec.unscale_scores(top_k.scores[queries, ranks]))
                end = start + len(top_k.items)
                yield ResultBatch(
                    names[start:end],
                    queries,
                    top_k.items[queries, ranks],
                    ranks + 1,
                    scores,
                    key_type,
                )
                start = end
        if len(seen) and context_count and not has_seen:
            report = warn if context_count >= _MIN_CONTEXTS_TO_WARN else log_info
            report(
                f"No {quote_text(id_column)} of the contexts occurs in {format_setting('seen')} "
                "with a known item, so no item was left out."
            )

    def _iter_contexts(
        self, table: Table, id_column: str
    ) -> Iterator[tuple[list[str], str, np.ndarray, PartialRows]]:
        """Yield the names, key type, keys and rows of the distinct contexts, and report drift."""
        encoder, model = self.items.encoders.context, self.items.encoders.model
        indexer, counts = KeyIndexer(), np.zeros((len(model.features.fields) + 1, 3), np.int64)
        repair = KeyRepair(self.get_user_column(id_column))
        blocks = encoder.iter_blocks(table, [id_column])
        for block, rows in _iter_encoded_blocks(encoder, blocks, {id_column: "id"}, repair):
            keys = repair.hash_cells(block)
            new_rows = assign_key_indices(indexer, hash_contexts(rows, keys))[1]
            rows = rows.take_rows(new_rows)
            key_type = block.header.key_types.get(normalize_column_name(id_column), "")
            counts[:-1] += count_marker_ids(self.schema, *rows.entries[1:3])[model.features.fields]
            yield read_keys(block, id_column, new_rows), key_type, keys[new_rows], rows
        optional_fields = [
            index
            for index, field in enumerate(self.schema.fields)
            if field.column_spec.column in self.schema.optional_columns
        ]
        counts[:-1][np.isin(model.features.fields, optional_fields)] = 0
        if len(indexer):
            report_model_drift(table.name, len(indexer), counts, model)

    def find_similar_items(self, query_keys: Sequence[Any], k: int) -> Iterator[ResultBatch]:
        """Yield the `k` nearest items to each of `query_keys`, by cosine similarity."""
        names = [*map(format_cell, query_keys)]
        indices = self._indexer.find_indices(self.key_column.hash_texts(names))
        if (indices < 0).any():
            raise UnknownFeatureError(
                f"{quote_text(names[indices.argmin()])} is not among the {len(self.names):,} "
                f"items of column {quote_text(self.key_column_name)}, whose keys are such as "
                f"{quote_text(self.names[0])}; to compare new items, list them in "
                f"{format_setting('items')}"
            )
        for index in indices.tolist():
            cosines = self._unit_vectors @ self._unit_vectors[index]
            order = np.argsort(-cosines, kind="stable")[: k + 1]
            items = order[order != index][:k]
            ranks = np.arange(1, len(items) + 1)
            scores = cosines[items].astype(float)
            key_type = get_key_type(self.typed_keys[index])
            yield ResultBatch([self.names[index]], 0 * items, items, ranks, scores, key_type)

    def concatenate_results(
        self, column_names: Sequence[str], batches: Iterable[ResultBatch]
    ) -> dict[str, np.ndarray]:
        """Concatenate `batches` into named columns, with the keys in their original types."""
        names, key_type = list[str](), ""
        columns = [(np.empty(0, int), np.empty(0, int), np.empty(0, int), np.empty(0))]
        for batch in batches:
            queries = len(names) + batch.query_indices
            columns.append((queries, batch.items, batch.ranks, batch.scores))
            names += batch.query_names
            key_type = batch.key_type
        queries, items, ranks, scores = map(np.concatenate, zip(*columns, strict=True))
        keys = parse_keys(names, key_type)[queries], self.typed_keys[items]
        return dict(zip(column_names, (*keys, ranks, scores), strict=True))

    def get_key_columns(self, batch: ResultBatch, is_typed: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the query key and the item key of each row, as text unless `is_typed`.

        The type of untyped query keys is not inferred, because a later batch may hold any text.
        """
        if not is_typed:
            return np.array(batch.query_names, object)[batch.query_indices], self.names[batch.items]
        query_keys = parse_keys(batch.query_names, batch.key_type or "text")
        return query_keys[batch.query_indices], self.typed_keys[batch.items]

    @cached_property
    def typed_keys(self) -> np.ndarray:
        return parse_keys(self.names.tolist(), self.key_type)

    @cached_property
    def _unit_vectors(self) -> np.ndarray:
        """Return the normalized item vectors, centered because a common offset changes no rank."""
        if not (self.items.encoders.is_factored and self.items.encoders.item.stacking.shared_size):
            raise UsageError(
                "this model has no vectors for its items; train one with factors and no trees"
            )
        vectors = self.items.stack_vectors()
        vectors -= vectors.mean(axis=0)
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)


def _iter_encoded_blocks(
    encoder: SideEncoder,
    blocks: Iterator[Block],
    key_roles: Mapping[str, str],
    repair: KeyRepair | None = None,
) -> Iterator[tuple[Block, PartialRows]]:
    """Yield each non-empty block, without its skipped rows, and its encoding.

    `key_roles` maps each key column to validate to its role, such as "item".
    """

    def encode_block(block: Block) -> PartialRows:
        for column, role in key_roles.items():
            check_keys(block, column, role)
        return encoder.encode_block(repair.repair_block(block) if repair else block)

    skipped = SkippedRowCounts()
    for unfiltered_block in blocks:
        block, rows = unfiltered_block.drop_empty_rows().apply_to_valid_rows(encode_block)
        skipped += SkippedRowCounts.from_chunk(block)
        if len(block):
            yield block, rows
    skipped.report_skipped()


def resolve_user_column(schema: Schema, requested_column: str | None) -> str:
    """Return the column that identifies a context: `requested_column`, or the model's user key."""
    if requested_column is not None:
        return str(requested_column)
    if not schema.options.item or schema.user_key_field is None:
        raise UsageError(
            f"name the column that identifies the contexts, with {format_setting('id')}"
        )
    return schema.fields[schema.user_key_field].column_spec.column


def build_result_header(first_key: str, second_key: str | None = None) -> list[str]:
    """Return a result's column names. Generated names get a prefix if a key column has them."""
    keys = [first_key] if second_key is None else [first_key, second_key]
    generated_names = [*["similar"] * (second_key is None), "rank", "score"]
    while set(map(normalize_column_name, keys)).intersection(generated_names):
        generated_names = [f"list_{name}" for name in generated_names]
    return keys + generated_names
