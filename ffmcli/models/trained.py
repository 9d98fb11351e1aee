"""A trained model: its weights, optimizer state and scoring of chunks."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from ffmcli.data.chunk import Chunk, Entries
from ffmcli.data.features import MISPLACED, FeatureIndex, FeatureMapping, Features
from ffmcli.data.id_check import check_field_consistency
from ffmcli.data.id_counts import NO_VALUES, IdCounts
from ffmcli.data.packing import EntryFeed, pack_rows
from ffmcli.data.rows import QUAD, Packer
from ffmcli.errors import DataError
from ffmcli.models.base.spec import ModelSpec
from ffmcli.models.base.tensors import StridedView, allocate_aligned_zeros, copy_rows
from ffmcli.models.layout import WeightLayout, score_rows
from ffmcli.models.record import TrainingRecord
from ffmcli.models.registry import get_model_definition

if TYPE_CHECKING:
    from ffmcli.tables.encode.schema import Schema


class ChunkScores(NamedTuple):
    """The scores of a chunk's rows, and the counts of its entries by field and status."""

    scores: np.ndarray  # float64: logits, or values for regression
    status_counts: np.ndarray  # see `EntryFeed`


@dataclass(eq=False)
class TrainedModel:
    """A model with its weights. Scoring does not modify it, so it is thread-safe."""

    spec: ModelSpec
    features: Features
    weights: np.ndarray  # float32, arranged by `layout`
    # The optimizer's state, laid out like `weights`. With `rowwise`, each array ends after the
    # linear term.
    state: dict[str, np.ndarray] = field(default_factory=dict)
    record: TrainingRecord = field(default_factory=TrainingRecord)
    schema_json: dict[str, Any] | None = None  # the encoding of table rows
    # The latest training weights, if `weights` is a running average.
    unaveraged_weights: np.ndarray | None = None
    items: Entries | None = None  # for ranking: one row per item in the training data

    @classmethod
    def create_zeroed(
        cls, spec: ModelSpec, features: Features, state: Iterable[str], spare_copies: float = 0
    ) -> Self:
        """Return a model whose weights and `state` arrays are zero.

        Raise DataError if they and `spare_copies` more arrays of the weights' size exceed the
        memory limit.
        """
        names = list(state)
        truncated_names = {"adagrad", "rowwise"} if "rowwise" in names else set()
        layout = WeightLayout(
            spec, features, copy_count=1 + len(names) - len(truncated_names) + spare_copies
        )
        sizes = {
            name: layout.linear_end if name in truncated_names else layout.size for name in names
        }
        model = cls(
            spec,
            features,
            layout.allocate_weights(),
            {name: allocate_aligned_zeros(size) for name, size in sizes.items()},
        )
        model.layout = layout
        return model

    def __post_init__(self) -> None:
        self._thread_state = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainedModel, tuple(getattr(self, attribute.name) for attribute in fields(self))

    @cached_property
    def layout(self) -> WeightLayout:
        return WeightLayout(self.spec, self.features)

    @cached_property
    def _is_from_compat_file(self) -> bool:
        return not self.features.counts.any()

    @cached_property
    def _sparse_layout(self) -> WeightLayout:
        """A layout of the same weights for rows that lack most fields.

        Files of libffm and xLearn do not record how sparse the rows are.
        """
        counts = np.ones(len(self.features.fields), np.int64)
        return WeightLayout(
            self.spec, replace(self.features, field_counts=counts, rows=len(counts))
        )

    @cached_property
    def index(self) -> FeatureIndex:
        return self.features.build_index(self.layout.unknown_field)

    @cached_property
    def schema(self) -> "Schema | None":
        """The table schema, which is parsed lazily because that imports pyarrow."""
        if self.schema_json is None:
            return None
        from ffmcli.tables.encode.schema_json import deserialize_schema

        return deserialize_schema(self.schema_json)

    def replace_weights(self, weights: np.ndarray, **changes: Any) -> "TrainedModel":
        """Return a copy with `weights` and `changes` that reuses the cached layout and index."""
        model = replace(self, weights=weights, **changes)
        model.layout, model.index = self.layout, self.index
        return model

    def read_tensor(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """Return a copy of the `rows` of the tensor `name`, by default all rows."""
        return self.layout.tensors[name].read_rows(self.weights, rows)

    @property
    def training_weights(self) -> np.ndarray:
        """The weights that training updates, as opposed to their running average."""
        return self.weights if self.unaveraged_weights is None else self.unaveraged_weights

    @property
    def training_arrays(self) -> dict[str, np.ndarray]:
        """The arrays that are needed only to resume training."""
        return (
            self.state
            if self.unaveraged_weights is None
            else {**self.state, "live": self.unaveraged_weights}
        )

    def get_tensor_arrays(self, name: str) -> dict[str, np.ndarray]:
        """Return the arrays that contain the tensor `name`.

        The weights have the key "", and the others have their key in `training_arrays`.
        """
        arrays, start = (
            {"": self.weights, **self.training_arrays},
            self.layout.tensors[name].offsets.min(),
        )
        return {key: array for key, array in arrays.items() if start < len(array)}

    def take_features(self, retained_indices: np.ndarray) -> "TrainedModel":
        """Return a copy with only the features at `retained_indices`."""
        result = self.create_zeroed(
            self.spec, self.features.take_features(retained_indices), self.training_arrays
        )
        result.record = self.record
        result.schema_json = self.schema_json
        result.items = self.items
        result.unaveraged_weights = result.state.pop("live", None)
        for name, source_tensor in self.layout.tensors.items():
            target_tensor, targets = result.layout.tensors[name], result.get_tensor_arrays(name)
            rows = (
                retained_indices
                if source_tensor.indexed_by == "feature"
                else np.arange(source_tensor.row_count)
            )
            for key, array in self.get_tensor_arrays(name).items():
                copy_rows(
                    source_tensor.get_view(array, rows),
                    target_tensor.get_view(targets[key], np.arange(len(rows))),
                )
        return result

    def strip_state(self) -> "TrainedModel":
        """Return a copy without the data that is needed only to resume training."""
        empty = np.empty(0, np.int64)
        features = replace(
            self.features,
            idle_days=empty.astype(np.float32),
            rare_keys=empty.astype(np.uint64),
            rare_counts=empty,
        )
        schema = self.schema_json and self.schema_json | {
            key: [field_json | {"rare": ""} for field_json in self.schema_json[key]]
            for key in self.schema_json.keys() & {"fields", "crosses"}
        }
        return replace(
            self, features=features, state={}, schema_json=schema, unaveraged_weights=None
        )

    def expand_state(self) -> dict[str, np.ndarray]:
        """Return `state`, with each rowwise accumulator repeated for all weights of its feature."""
        if "rowwise" not in self.state:
            return self.state
        squares = np.ones(self.layout.size, np.float32)
        squares[: self.layout.linear_end] = self.state["adagrad"]
        copy_rows(*self._get_accumulator_views(squares))
        return {"adagrad": squares}

    def set_accumulators(self, squares: np.ndarray) -> None:
        """Set AdaGrad's G or FTRL's n from the per-weight `squares`.

        This is the inverse of `expand_state` for the first array of `state`.
        """
        accumulator = next(iter(self.state.values()))
        accumulator[:] = squares[: len(accumulator)]
        if "rowwise" in self.state:
            copy_rows(*reversed(self._get_accumulator_views(squares)))

    def _get_accumulator_views(self, squares: np.ndarray) -> tuple[StridedView, StridedView]:
        """Return matching views of the rowwise accumulators and the latent part of `squares`."""
        latent, rows = self.layout.tensors["latent"], np.arange(len(self.features))
        repeated_offsets = np.full(latent.offsets.size, self.layout.sections[1].start)
        return StridedView(self.state["rowwise"], rows, 1, repeated_offsets), latent.get_view(
            squares, rows
        )

    @property
    def is_sparse(self) -> bool:
        """Whether the model was trained with L1, so that its file omits all-zero features."""
        return bool(self.record.settings and self.record.settings.l1)

    @property
    def needs_fields(self) -> bool:
        uses_fields = (
            get_model_definition(self.spec.model_type).needs_fields or self.features.ids_by_field
        )
        return uses_fields and len(self.features.fields) > 1

    def check_row_format(self, has_fields: bool, source_name: str) -> None:
        """Raise DataError if the model needs fields and the rows have none."""
        if self.needs_fields and not has_fields:
            raise DataError(
                f"{source_name}: these are libsvm rows (id:value), but the model needs each "
                "entry's field. Write the rows as field:id:value; with an array, pass its fields."
            )

    def build_feature_mapping(self, id_counts: IdCounts, source_name: str) -> FeatureMapping:
        """Map the ids in `id_counts` to features. Raise DataError if the data is incompatible."""
        self.check_row_format(id_counts.has_fields, source_name)
        mapping = FeatureMapping.from_counts(id_counts, self.index)
        check_field_consistency(id_counts, mapping, source_name)
        return mapping

    @cached_property
    def field_indices(self) -> dict[int, int]:
        """The index in `features.fields` of each field id that the model knows."""
        return {field_id: index for index, field_id in enumerate(self.features.fields.tolist())}

    def find_features(self, field_id: int, ids: np.ndarray) -> np.ndarray:
        """Return the feature index of each of `ids` in the field `field_id`, or -1."""
        fields, counts = np.full(len(ids), field_id, np.uint64), np.ones(len(ids), np.int64)
        mapping = FeatureMapping.from_counts(
            IdCounts(fields, ids, counts, NO_VALUES, True), self.index
        )
        return mapping.features.astype(np.int64)

    @property
    def bias(self) -> float:
        return float(self.read_tensor("bias")[0]) if "bias" in self.layout.tensors else 0.0

    def create_status_counts(self) -> np.ndarray:
        return np.zeros((len(self.features.fields) + 1, 3), np.int64)

    def score_chunk(self, chunk: Chunk) -> ChunkScores:
        """Return the scores of `chunk` as logits, or in the unit of the labels."""
        scores, status_counts = self.compute_kernel_scores(chunk)
        return ChunkScores(self.spec.unscale_scores(scores), status_counts)

    def compute_kernel_scores(self, chunk: Chunk) -> ChunkScores:
        """Return the float32 scores of `chunk`, before the label scale and mean are applied."""
        entries, status_counts = chunk.entries, self.create_status_counts()
        if len(entries.ids) and not chunk.has_fields and self.needs_fields:
            self.check_row_format(False, chunk.locate_row(0))
        is_sparse = QUAD * len(entries.ids) < len(chunk) * len(self.features.fields)
        layout = self._sparse_layout if is_sparse and self._is_from_compat_file else self.layout
        previous_packer = getattr(self._thread_state, "packer", None)
        packer = Packer.allocate(layout.packing, len(chunk), len(entries.ids), previous_packer)
        self._thread_state.packer = packer
        pack_rows(
            EntryFeed(entries, chunk.has_fields, self.index, status_counts), len(chunk), packer
        )
        if status_counts[:, MISPLACED].sum() > 0.01 * len(entries.ids):
            self.build_feature_mapping(IdCounts.from_chunk(chunk), chunk.locate_row(0))
        scores = np.empty(len(chunk), np.float32)
        score_rows(
            layout.create_scorer(self.weights), packer.rows, layout.allocate_scratch(), scores
        )
        if not np.isfinite(scores).all():
            raise DataError(
                f"{chunk.locate_row(int(np.isfinite(scores).argmin()))}: the row's values are too "
                "large for this model to score. Scale them as the training data was scaled."
            )
        return ChunkScores(scores, status_counts)
