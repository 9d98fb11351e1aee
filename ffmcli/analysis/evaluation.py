"""Scoring of labelled data with several models in one pass."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ffmcli.config.messages import escape_unprintable, format_setting, log_info, quote_text
from ffmcli.data.chunk import NO_GROUP, Chunk, Source
from ffmcli.data.inputs import Data
from ffmcli.data.labels import LabelStats
from ffmcli.errors import DataError, UsageError
from ffmcli.kernels.hash_table import KeyIndexer
from ffmcli.losses.metrics import ScoredRows
from ffmcli.losses.registry import get_loss
from ffmcli.models.trained import TrainedModel
from ffmcli.scoring.batch import ScoredChunk, iter_with_reports, score_chunks
from ffmcli.tables.sources import apply_array_columns, attach_labels, open_source


class EvaluationResult(NamedTuple):
    scored_rows: dict[str, ScoredRows]  # by model, all with the same labels and weights
    groups: np.ndarray | None  # each row's group from 0, or -1 if it has none
    times: np.ndarray | None = None  # if the first model has a time column
    time_format: str = ""


class _PartialResult(NamedTuple):
    scored_rows: list[ScoredRows]
    labels: LabelStats
    groups: tuple[np.ndarray, np.ndarray] | None  # a mask of grouped rows, and their uint64 keys
    times: np.ndarray | None


def evaluate_models(
    models: Mapping[str, TrainedModel], data: Data, group: str | None, threads: int | None
) -> EvaluationResult:
    """Score `data` with every model. `group` is a table column, or a field of sparse rows."""
    _check_compatible(models)
    trained = list(models.values())
    loss, is_table = get_loss(trained[0].spec.task), trained[0].schema_json is not None
    if group is not None and not is_table and not re.fullmatch("[0-9]+|qid", group):
        raise UsageError(
            f"{format_setting('group')} takes a field's number or qid for sparse rows, not "
            f"{quote_text(group)}"
        )
    sources = _open_sources(data, trained, [group] if group is not None and is_table else [])
    name = sources[0].name

    def collect_scored_rows(*scored: ScoredChunk) -> _PartialResult:
        if len({len(result.chunk) for result in scored}) > 1:
            raise DataError(f"{name}: the models skip different rows. Evaluate them one at a time.")
        scored_rows, stats = zip(
            *(result.build_scored_rows(loss) for result in scored), strict=True
        )
        chunk, weights = scored[0].chunk, [result.chunk.weights for result in scored]
        _require_equal([rows.labels for rows in scored_rows], chunk, "label")
        weight_columns = [column for column in weights if column is not None]
        shared_weights = _require_equal(weight_columns or [scored_rows[0].weights], chunk, "weight")
        keys = None if group is None else _read_group_keys(chunk, group)
        return _PartialResult(
            [rows._replace(weights=shared_weights) for rows in scored_rows],
            stats[0],
            keys,
            chunk.times,
        )

    models_by_title = {escape_unprintable(path): model for path, model in models.items()}
    results = list(
        iter_with_reports(
            score_chunks(trained, sources, collect_scored_rows, threads), name, models_by_title
        )
    )
    if not any(result.scored_rows[0].weights.any() for result in results):
        raise DataError(f"{name}: there are no rows to evaluate, or all have the weight 0")
    sum((result.labels for result in results), LabelStats()).validate(name, loss)
    by_model = zip(*(result.scored_rows for result in results), strict=True)
    scored_rows = dict(zip(models, map(ScoredRows.concatenate, by_model), strict=True))
    groups = None if group is None else _index_groups(results, name, group)
    times = [result.times for result in results if result.times is not None]
    if (schema := trained[0].schema) and schema.time and len(times) == len(results):
        return EvaluationResult(scored_rows, groups, np.concatenate(times), schema.time.date_format)
    return EvaluationResult(scored_rows, groups)


def _check_compatible(models: Mapping[str, TrainedModel]) -> None:
    def describe_model(model: TrainedModel) -> tuple[str, str]:
        schema, input_format = model.schema, "takes sparse rows"
        if schema:
            headless = f" of {len(schema.columns)} columns with no header"
            input_format = "takes a table" if schema.options.header else f"takes a table{headless}"
        return f"is a {model.spec.task} model", input_format

    (first_name, model), *others = models.items()
    for name, other in others:
        for trait, other_trait in zip(describe_model(model), describe_model(other), strict=True):
            if trait != other_trait:
                raise UsageError(
                    f"{escape_unprintable(first_name)} {trait}, but {escape_unprintable(name)} "
                    f"{other_trait}. Evaluate them one at a time."
                )


class _SharedTable:
    """A proxy for a table, so that each block is read once and encoded by several schemas."""

    cache = None

    def __init__(self, table: Any, followers: Sequence["_SharedTable"] | None = None) -> None:
        self.name, self._table, self._followers = table.name, table, followers
        self._pending_blocks: deque[Any] = deque()

    def iter_blocks(self, *header_hints: Any) -> Iterator[Any]:
        if self._followers is None:
            while self._pending_blocks:  # the leader always reads a block before its followers
                yield self._pending_blocks.popleft()
            return
        for block in self._table.iter_blocks(*header_hints):
            for follower in self._followers:
                follower._pending_blocks.append(block)
            yield block


def _open_sources(data: Data, models: list[TrainedModel], extra_columns: list[str]) -> list[Source]:
    """Return a source for each model. Models with equal schemas share one."""
    schemas = [model.schema_json for model in models]
    distinct_schemas: dict[int, Any] = {
        index: models[index].schema for index in map(schemas.index, schemas)
    }
    if len(distinct_schemas) == 1:
        data = apply_array_columns(data, models[0].record.columns)
        return [open_source(data, models[0].schema, extra_columns)] * len(models)
    from ffmcli.tables.encode.encoder import TableSource
    from ffmcli.tables.read.table import open_table

    table = open_table(data.rows, data.table_options)
    followers = [_SharedTable(table) for _ in range(len(distinct_schemas) - 1)]
    tables: list[Any] = [_SharedTable(table, followers), *followers]
    sources = {
        index: attach_labels(data, TableSource(proxy, distinct_schemas[index], extra_columns))
        for index, proxy in zip(distinct_schemas, tables, strict=True)
    }
    return [sources[schemas.index(schema)] for schema in schemas]


def _require_equal(columns: list[np.ndarray], chunk: Chunk, column_name: str) -> np.ndarray:
    for other in columns[1:]:
        if (differs := other != columns[0]).any():
            raise DataError(
                f"{chunk.locate_row(int(differs.argmax()))}: the models read different "
                f"{column_name}s here, so their losses cannot be compared. "
                "Evaluate them one at a time."
            )
    return columns[0]


def _read_group_keys(chunk: Chunk, group: str) -> tuple[np.ndarray, np.ndarray]:
    if chunk.columns:
        from ffmcli.tables.read.cells import read_cells

        codes, values = read_cells(chunk.columns[group])
        is_grouped = ~values.is_missing[codes]
        return is_grouped, values.keys[codes[is_grouped]].view(np.uint64)
    if group == "qid":
        keys = np.full(len(chunk), NO_GROUP) if chunk.groups is None else chunk.groups
        return keys != NO_GROUP, keys[keys != NO_GROUP]
    if not chunk.has_fields:
        raise UsageError(
            f"{chunk.locate_row(0)}: libsvm rows have no fields for {format_setting('group')}"
        )
    entries = np.flatnonzero(chunk.entries.fields == int(group))
    counts = np.diff(np.searchsorted(entries, chunk.entries.starts))
    if counts.max(initial=0) > 1:
        raise DataError(
            f"{chunk.locate_row(int((counts > 1).argmax()))}: field {group} has several entries, "
            f"so the row's group is ambiguous. Give {format_setting('group')} another field."
        )
    return counts > 0, chunk.entries.ids[entries]


def _index_groups(results: list[_PartialResult], name: str, group: str) -> np.ndarray:
    is_grouped, keys = map(
        np.concatenate, zip(*(result.groups for result in results if result.groups), strict=True)
    )
    if not len(keys):
        raise DataError(f"{name}: no row has a value for {format_setting('group', group)}")
    if ungrouped_count := len(is_grouped) - len(keys):
        log_info(
            f"{name}: {ungrouped_count:,} rows have no group, and are excluded from group metrics."
        )
    groups = np.full(len(is_grouped), -1)
    groups[is_grouped] = KeyIndexer().assign_indices(keys)
    return groups
