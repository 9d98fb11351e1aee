"""A training request together with its rows."""

import hashlib
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from ffmcli import __version__
from ffmcli.backends.cpu.local import LocalBackend, Sources
from ffmcli.backends.trainer import Backend, Result, Trainer
from ffmcli.config.messages import format_setting, suppress_messages, warn
from ffmcli.config.settings import Options, Settings
from ffmcli.data.outliers import warn_of_outliers
from ffmcli.data.selection import Selection
from ffmcli.data.stats import DataStats
from ffmcli.errors import DataError, UsageError
from ffmcli.losses.registry import get_training_loss
from ffmcli.models.trained import TrainedModel
from ffmcli.scoring.drift import UNSEEN_ENTRIES, count_dataset_entries, report_model_drift
from ffmcli.temporal.decay import RecencyWeights
from ffmcli.training.defaults import choose_settings
from ffmcli.training.load import TableCache, open_sources
from ffmcli.training.progress import Observer
from ffmcli.training.request import TrainRequest

if TYPE_CHECKING:
    from ffmcli.tables.encode.schema import Schema


@dataclass
class _RowCache:
    """The rows in the encoding that was used last. Only one encoding is in memory at a time."""

    key: tuple[Any, ...] = ()  # the `schema_key` and the crosses of that encoding
    backend: Backend | None = None
    tables: TableCache | None = None
    results: dict[Any, Any] = field(default_factory=dict)  # of `TrainingData.compute_once`


@dataclass(frozen=True)
class TrainingData:
    """An immutable request and its rows, which are read on first use.

    Copies by `override_options` or `dataclasses.replace` share the rows. These are read again when
    a copy with other crosses, trees or inputs is used.
    """

    request: TrainRequest
    observer: Observer = field(default_factory=Observer)
    sources: Sources | None = None  # replaces the inputs of `request`
    _cache: _RowCache = field(default_factory=_RowCache)
    local_backend_type: ClassVar[type[LocalBackend]] = LocalBackend

    def override_options(self, options: Options) -> Self:
        return replace(self, request=self.request.override_options(options))

    def load_rows(self) -> Backend:
        """Return the back end that holds the rows, encoded as the request specifies."""
        cache, request = self._cache, self.request
        key = request.schema_key, request.train.table_options.cross
        if not (cache.backend and cache.key == key):
            base_schema = cache.backend.schema if cache.backend and cache.key[0] == key[0] else None
            cache.backend, cache.results = None, {}  # frees the rows first
            with suppress_messages() if cache.key else nullcontext():
                backend = self._create_backend(base_schema)
                _check_rows(request, backend)
            cache.backend, cache.key = backend, key
        return cache.backend

    def _create_backend(self, base_schema: "Schema | None") -> Backend:
        """Read the rows. `base_schema` is that of a request that differed only in its crosses."""
        tables = self._cache.tables = self._cache.tables or TableCache(self.request)
        sources = self.sources or open_sources(self.request, tables, base_schema)
        return self.local_backend_type(sources, self.request.settings, self.observer.read)

    def release_tables(self) -> None:
        """Free the tables' temporary files or frame copies, once the encoding is final."""
        self.load_rows()
        self._cache.tables = None

    def compute_once(self, function: Callable[["TrainingData"], Result]) -> Result:
        """Return `function(self)`, cached until the rows are read again."""
        self.load_rows()
        if function not in self._cache.results:
            self._cache.results[function] = function(self)
        return self._cache.results[function]

    @property
    def stats(self) -> DataStats:
        return self.load_rows().stats

    @property
    def valid_stats(self) -> DataStats | None:
        return self.load_rows().valid_stats

    @property
    def schema(self) -> "Schema | None":
        return self.load_rows().schema

    def resolve_settings(self, **overrides: Any) -> Settings:
        """Return the request's options and `overrides`, completed by defaults for these rows."""
        loss = get_training_loss(self.request.settings)
        if self.valid_stats and self.valid_stats.labels.has_one_class(loss):
            overrides["early_stop"] = False
        return choose_settings(self.request.options | overrides, self.stats)

    def create_trainer(
        self, model: TrainedModel, settings: Settings, selection: Selection, recency: RecencyWeights
    ) -> Trainer:
        return self.load_rows().create_trainer(model, settings, selection, recency)

    def compute_fingerprint(self) -> str:
        """Return a hash of all that the result depends on, except row order and thread count."""
        request = self.request
        options = [item for item in request.options.items() if item[0] not in ("threads", "memory")]
        checksum = request.initial_model and zlib.crc32(request.initial_model.weights.data)
        mode = (
            request.folds,
            bool(request.budget),
            bool(request.cluster),
            request.train.table_options,
            request.hold_out,
            request.retrain,
            request.crosses,
        )
        digest = hashlib.sha256(repr((__version__, sorted(options), checksum, mode)).encode())
        for stats in filter(None, (self.stats, self.valid_stats)):
            label_summary = f"{stats.labels.mean:.9g} {stats.labels.total_weight:.9g}"
            digest.update(repr((stats.row_count, label_summary)).encode())
            # The sums of the values depend on the thread count in their last digits.
            for array in (*stats.id_counts[:3], stats.id_counts.values.astype(np.float32)):
                digest.update(array.tobytes())
        return digest.hexdigest()


def _check_rows(request: TrainRequest, backend: Backend) -> None:
    """Raise an error if the rows cannot be trained on, and warn about suspicious ones."""
    train, valid, schema = backend.stats, backend.valid_stats, backend.schema
    settings, loss = request.settings, get_training_loss(request.settings)
    for stats in filter(None, (train, valid)):
        stats.skipped.report_skipped()
    if not train.row_count:
        raise DataError(f"{train.name}: there are no rows to train on")
    if not train.entry_count:
        raise DataError(f"{train.name}: the rows have labels but no entries to learn from")
    train.labels.check_trainable(train.name, loss, bool(request.initial_model))
    if request.user_options.get("half_life") and not len(train.hours.hours):
        raise UsageError(
            f"{format_setting('half_life')} needs a table with the rows' times; name their column "
            f"with {format_setting('time_column')}"
        )
    warn_of_outliers(train.outliers, train.labels, train.row_count, settings.task)
    if loss.thresholds_labels and len(set(train.labels.positive_range)) > 1:
        lowest, highest = train.labels.positive_range
        warn(f"{train.name}: labels from {lowest:g} to {highest:g} all count as positive.")
    if valid:
        _check_validation_rows(valid, settings)
    if model := request.initial_model:
        model.build_feature_mapping(train.id_counts, train.name)
        counts = count_dataset_entries(model, train.id_counts)
        if schema and schema.options.item:  # an update may contain only new users or items
            is_key = np.isin(
                model.features.fields, np.array([schema.user_key_field, schema.item_key_field])
            )
            counts[:-1][is_key, UNSEEN_ENTRIES] = 0
        report_model_drift(train.name, train.row_count, counts, model, "the earlier model")


def _check_validation_rows(valid: DataStats, settings: Settings) -> None:
    if not valid.row_count:
        raise DataError(f"{valid.name}: there are no rows to validate on")
    valid.labels.validate(valid.name, get_training_loss(settings))
    if valid.labels.has_one_class(get_training_loss(settings)):
        problem = f"{valid.name}: the validation rows have only one class, like placeholders"
        if settings.early_stop and settings.preset.validates_data:
            raise DataError(
                f"{problem}. Give rows of both, or leave out {format_setting('valid')}."
            )
        warn(f"{problem}, so training does not stop early on them.")
