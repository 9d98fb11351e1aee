"""Item encoding, and the top-k search over encoded items."""

import threading
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ffmcli.config.messages import format_list
from ffmcli.config.table_options import get_records
from ffmcli.data.chunk import Chunk
from ffmcli.data.inputs import Data
from ffmcli.errors import DataError, UsageError
from ffmcli.kernels.jit import bind_first_signature, kernel
from ffmcli.kernels.ragged import Ragged
from ffmcli.models.trained import TrainedModel
from ffmcli.ranking.encoders import ContextItemEncoders
from ffmcli.ranking.keys import ItemsByKey
from ffmcli.ranking.top_k import SCAN_WIDTH, TopK, push_scores, sort_heaps
from ffmcli.scoring.decomposition import (
    MixedFieldGroups,
    PairParameters,
    PairWorkspace,
    SideTerms,
    complete_scores,
)
from ffmcli.system.resources import resolve_thread_count
from ffmcli.system.threads import map_ordered, single_threaded_blas
from ffmcli.tables.encode.derived import PartialRows, join_rows
from ffmcli.tables.encode.encoder import get_read_hints, iter_checked_blocks
from ffmcli.tables.read.block import Block, Header
from ffmcli.tables.read.records import build_header, find_leaf_keys, parse_record
from ffmcli.tables.read.sniffing import ExpectedColumns
from ffmcli.tables.sources import open_data_table

_NO_EXCLUSIONS = Ragged.from_arrays([], np.int64)
_BLOCK_CONTEXTS, _BLOCK_ITEMS = 192, 1024  # a block's score matrix fits in the CPU cache
_MAX_FAST_PATH_RECORDS, _MAX_BLOCK_RESULTS = 300, 1 << 20


class _ItemBlock(NamedTuple):
    first_item: int
    terms: SideTerms  # without `shared_vectors`, which are in `vectors`
    mixed_groups: MixedFieldGroups
    vectors: np.ndarray  # float32 [vector size, items padded to SCAN_WIDTH]: z in each column


class EncodedItems:
    """Items encoded in advance for one model. Instances are thread-safe."""

    def __init__(self, encoders: ContextItemEncoders, rows: PartialRows) -> None:
        self.encoders, self._item_count = encoders, len(rows.tree_inputs)
        self._thread_state = threading.local()
        batches = [*rows.iter_batches(_BLOCK_ITEMS)]
        self._unfactored_batches = [] if encoders.is_factored else batches
        self._blocks = [self._build_block(*batch) for batch in batches if encoders.is_factored]

    def __len__(self) -> int:
        return self._item_count

    def _build_block(self, first_item: int, rows: PartialRows) -> _ItemBlock:
        terms, item_count = self.encoders.item.compute_terms(rows.entries), len(rows.tree_inputs)
        schema, group_indices, representatives = self.encoders.schema, [], list[np.ndarray]()
        for field in self.encoders.mixed_fields:
            ids = terms.ids_by_field[
                :, schema.crosses[field - schema.first_cross_index].source_fields
            ]
            _, first_rows, groups = np.unique(ids, return_index=True, return_inverse=True, axis=0)
            group_indices.append(groups.ravel() + sum(map(len, representatives)))
            representatives.append(first_rows)
        mixed_groups = MixedFieldGroups(
            np.array(group_indices, np.int64).reshape(-1, item_count),
            Ragged.from_arrays(representatives, np.int64),
        )
        padded_count = -(-item_count // SCAN_WIDTH) * SCAN_WIDTH
        vectors = np.zeros((terms.shared_vectors.shape[1], padded_count), np.float32)
        vectors[:, :item_count] = terms.shared_vectors.T
        terms = terms._replace(shared_vectors=np.empty((item_count, 0), np.float32))
        return _ItemBlock(first_item, terms, mixed_groups, vectors)

    def stack_vectors(self) -> np.ndarray:
        """Return a matrix with each item's vector z as a row. The model must be factored."""
        return np.vstack(
            [block.vectors.T[: len(block.terms.shared_vectors)] for block in self._blocks]
        )

    def iter_top_k(
        self,
        contexts: PartialRows,
        users: np.ndarray,
        seen: ItemsByKey,
        k: int,
        threads: int | None,
    ) -> Iterator[TopK]:
        """Yield `find_top_k` for batches of `contexts`, excluding the `seen` items of `users`."""

        def rank_batch(batch: tuple[int, PartialRows]) -> TopK:
            start, rows = batch
            return self.find_top_k(rows, k, seen.get_items(users[start:][: len(rows.tree_inputs)]))

        batch_size = min(max(_MAX_BLOCK_RESULTS // min(k, len(self)), 1), _BLOCK_CONTEXTS)
        with single_threaded_blas:
            yield from map_ordered(
                rank_batch, contexts.iter_batches(batch_size), resolve_thread_count(threads)
            )

    def find_top_k(self, contexts: PartialRows, k: int, excluded: Ragged = _NO_EXCLUSIONS) -> TopK:
        """Return the sorted top `k` items and kernel scores of up to _BLOCK_CONTEXTS contexts."""
        encoders, state = self.encoders, self._thread_state
        context_count = len(contexts.tree_inputs)
        top_k = TopK.allocate_heaps(context_count, min(k, self._item_count), excluded)
        if not hasattr(state, "workspaces"):
            state.workspaces = [
                PairWorkspace.allocate_buffers(block.terms, block.mixed_groups)
                for block in self._blocks
            ]
            state.scores = np.zeros(_BLOCK_CONTEXTS * _BLOCK_ITEMS, np.float32)
        if self._blocks:
            terms = encoders.context.compute_terms(contexts.entries)
        for block, workspace in zip(self._blocks, state.workspaces, strict=True):
            scores = state.scores[: context_count * block.vectors.shape[1]].reshape(
                context_count, -1
            )
            np.matmul(terms.shared_vectors, block.vectors, out=scores)
            _push_block_typed(encoders.pair_parameters, terms, block, workspace, scores, top_k)
        for first_item, rows in self._unfactored_batches:
            for row in range(context_count):
                entries = join_rows(
                    encoders.derived_fields, len(encoders.schema.slot_counts), rows, contexts, row
                )
                chunk = Chunk(entries, None, None, partial(_format_item_location, first_item))
                state.scores[: len(chunk)] = encoders.model.compute_kernel_scores(chunk)[0]
                push_scores(top_k, row, state.scores, first_item, len(chunk))
        sort_heaps(top_k.items, top_k.scores)
        return top_k


def _format_item_location(first_item: int, offset: int) -> str:
    return f"item {first_item + offset + 1}"


@kernel
def _push_block(
    parameters: PairParameters,
    contexts: SideTerms,
    block: _ItemBlock,
    workspace: PairWorkspace,
    products: np.ndarray,
    top_k: TopK,
) -> None:
    """Convert the `products` ⟨u, z⟩ to scores in place, and push those onto the heaps."""
    for row in range(len(products)):
        complete_scores(
            parameters, contexts, row, block.terms, block.mixed_groups, workspace, products[row]
        )
        top_k.push_scores(row, products[row], block.first_item, len(block.terms.shared_vectors))


_push_block_typed = bind_first_signature(_push_block)


class ItemEncoder:
    """The encoder of item tables. Model columns that a table lacks are context columns."""

    def __init__(self, model: TrainedModel) -> None:
        if not model.schema:
            raise UsageError("ranking needs a model that was trained from a table")
        self._schema = model.schema
        self.get_encoders = lru_cache(8)(partial(ContextItemEncoders, model))

    def encode_items(self, data: Data) -> EncodedItems:
        if 0 < len(rows := get_records(data.rows)) <= _MAX_FAST_PATH_RECORDS:
            rows_by_keys = {tuple(row) if isinstance(row, dict) else id(row): row for row in rows}
            leaf_keys = find_leaf_keys(self._schema.columns)
            records = [parse_record(row, "an item", leaf_keys) for row in rows_by_keys.values()]
            encoders = self._select_encoders(build_header(records, (), "the items"))
            return EncodedItems(
                encoders,
                PartialRows.concatenate([encoders.item.encode_record(row).copy() for row in rows]),
            )
        encoders, _, blocks, _ = self.open_item_table(data)
        return EncodedItems(
            encoders, PartialRows.concatenate([*map(encoders.item.encode_block, blocks)])
        )

    def open_item_table(
        self, data: Data, key_column: str | None = None
    ) -> tuple[ContextItemEncoders, Header, Iterator[Block], str]:
        """Return the table's encoders, header, blocks and key column.

        `key_column` defaults to the model's item key, or else to the first column.
        """
        table, item_columns = open_data_table(data), self._schema.options.item
        hints = get_read_hints(self._schema)
        if item_columns and hints.headerless_layouts:
            hints, key_column = self._name_columns(hints, key_column), item_columns[0]
        blocks = iter_checked_blocks(table, self._schema, required_columns=(), hints=hints)
        if (first_block := next(blocks, None)) is None:
            raise DataError(f"{table.name} has no items")
        header = first_block.header
        key_column = key_column or (*item_columns, *header.names)[0]
        return self._select_encoders(header), header, chain([first_block], blocks), key_column

    def _name_columns(self, hints: ExpectedColumns, key_column: str | None) -> ExpectedColumns:
        """Return `hints` for a headerless table, where `key_column` is a column index.

        The item's attribute columns keep their training order.
        """
        model_key, *names = self._schema.options.item
        index = (
            int(key_column) if key_column and key_column.isdecimal() and len(key_column) < 5 else 0
        )
        names += [""] * (index - len(names))
        names.insert(index, model_key)
        layouts = hints.headerless_layouts if key_column in (None, model_key) else [names]
        return hints._replace(headerless_layouts=layouts, leading_names=names)

    def _select_encoders(self, header: Header) -> ContextItemEncoders:
        model_columns, item_columns = self._schema.input_columns, self._schema.options.item
        if item_columns:  # the model was trained for this split of the columns only
            for name in set(item_columns) & set(model_columns):
                header.get_index(name, ", which describes the model's items")
            return self.get_encoders(frozenset(item_columns))
        present = [
            name for name in model_columns if name in header and name not in header.absent_columns
        ]
        if not 0 < len(present) < len(model_columns):
            raise DataError(
                f"{header.source} must have some of the model's columns, and leave the others to "
                f"the context. Model columns: {format_list(model_columns)}. "
                f"Item columns: {format_list(header.names)}"
            )
        return self.get_encoders(frozenset(present))


def rank_items(items: EncodedItems, context: Any, k: int) -> TopK:
    """Return the top `k` of `items` for `context`, which is a dict or a table of one row."""
    encoder = items.encoders.context
    if len(records := [context] if isinstance(context, Mapping) else get_records(context)) == 1:
        return items.find_top_k(encoder.encode_record(records[0]), k)
    batches = [
        encoder.encode_block(block) for block in encoder.iter_blocks(open_data_table(Data(context)))
    ]
    if sum(len(batch.tree_inputs) for batch in batches) != 1:
        raise UsageError("the context is one row: a dict, or a table of one row")
    return items.find_top_k(PartialRows.concatenate(batches), k)
