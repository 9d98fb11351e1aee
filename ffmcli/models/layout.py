"""The layout of a model's weights in the flat array, and the kernel that scores rows."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ffmcli.config.messages import format_setting
from ffmcli.config.settings import MODEL_WITHOUT_FIELDS
from ffmcli.data.features import Features
from ffmcli.data.rows import QUAD, Packing, Rows
from ffmcli.errors import DataError
from ffmcli.kernels.jit import inline, kernel, method
from ffmcli.models.base.batch import RowBatch
from ffmcli.models.base.linear import Linear, get_feature_capacity
from ffmcli.models.base.spec import ModelSpec
from ffmcli.models.base.tensors import Tensor, WeightAllocator, allocate_aligned_zeros
from ffmcli.models.registry import get_model_definition
from ffmcli.system.resources import format_size, get_memory_limit

_MAX_MEMORY_FRACTION = 0.85
_SCORING_BATCH_SIZE = 512
_ENTRY_COST = 1 / 3  # of the linear term, in FFM tiles


class Scorer(NamedTuple):
    """A model's weights, with the kernels and work units that score them."""

    weights: np.ndarray
    linear: Linear
    row_kernel: Any
    unit_kernel: Any
    units: np.ndarray  # int32 [units, 3]

    @method
    def complete_scores(self, batch: RowBatch) -> None:
        """Add all terms but those of the work units to the scores of `batch`."""
        self.linear.score_batch(self.weights, batch)
        _score_batch(self.row_kernel, self.weights, batch)


# Numba removes the branch for a kernel that is None only if it is an argument.
@inline
def _score_batch(row_kernel: Any, weights: np.ndarray, batch: RowBatch) -> None:
    if row_kernel is not None:
        row_kernel.score_batch(weights, batch)


@inline
def score_unit(unit_kernel: Any, weights: np.ndarray, batch: RowBatch, unit: np.ndarray) -> None:
    if unit_kernel is not None:
        unit_kernel.score_unit(weights, batch, unit)


@kernel
def score_rows(scorer: Scorer, rows: Rows, scratch: np.ndarray, scores: np.ndarray) -> None:
    scores[:], unused = 0, scratch[:0]
    for first in range(0, len(scores), _SCORING_BATCH_SIZE):
        last = min(first + _SCORING_BATCH_SIZE, len(scores))
        batch = RowBatch(rows, first, last, first, scores[first:], unused, unused, unused, scratch)
        for unit in scorer.units:
            score_unit(scorer.unit_kernel, scorer.weights, batch, unit)
        scorer.complete_scores(batch)


class WeightLayout:
    """The offsets, work units and row packing of a model. It holds no weights."""

    def __init__(self, spec: ModelSpec, features: Features, copy_count: float = 1) -> None:
        """Raise DataError if `copy_count` arrays of the weights' size exceed the memory limit."""
        allocator = WeightAllocator(partial(_check_memory, features, copy_count))
        preset = spec.preset
        bias_offset, quad_count = allocator.allocate(1), -(-len(features.fields) // QUAD)
        linear_offset = allocator.allocate(get_feature_capacity(features, quad_count))
        self.sections = (
            slice(0, linear_offset),
            slice(linear_offset, allocator.size),
            slice(allocator.size, None),
        )
        self.linear_end = allocator.size  # The number of floats in the bias and the linear term.
        self._interactions = interactions = get_model_definition(
            spec.model_type
        ).build_interactions(spec, features, allocator)
        has_bias, has_linear = preset.has_linear_terms, interactions.has_linear
        self._linear = Linear(bias_offset, linear_offset, has_bias, has_bias and has_linear)
        self.size = allocator.size
        self.pair_term = interactions.pair_term
        self.squared_norm_scale = interactions.squared_norm_scale

        rounds = np.broadcast_to(interactions.unit_rounds, len(interactions.units))
        order = np.argsort(rounds, kind="stable")
        self.units = interactions.units[order].astype(np.int32, order="C")
        self.unit_costs, self.unit_rounds = interactions.unit_costs[order], rounds[order]
        linear_cost = _ENTRY_COST * (1 + features.entries_per_row.sum()) * has_bias
        self.row_cost = interactions.row_cost + linear_cost
        self.total_cost = self.row_cost + self.unit_costs.sum()  # in FFM tiles per row

        self.tensors: dict[str, Tensor] = {}
        if has_bias:
            self.tensors["bias"] = Tensor(1, 0, np.array(bias_offset), indexed_by="model")
            if has_linear:
                self.tensors["linear"] = Tensor(len(features), 1, np.array(linear_offset))
        self.tensors.update(interactions.tensors)
        self.pair_tensors = list(interactions.tensors.values())

        # An extra group, which no tile reads, gives unknown fields a linear term.
        keeps_unknown_fields = preset.keeps_unknown_fields
        unknown_field = QUAD * quad_count if interactions.group_count else 0
        self.unknown_field = unknown_field if keeps_unknown_fields else -1
        field_groups = np.full(
            0 if interactions.field_groups is None else unknown_field + 1,
            interactions.group_count,
            np.int32,
        )
        if interactions.field_groups is not None:
            field_groups[: len(features.fields)] = interactions.field_groups
        self.packing = Packing(
            by_field=interactions.group_count > 0,
            field_groups=field_groups,
            field_count=len(features.fields),
            group_count=interactions.group_count + keeps_unknown_fields
            if interactions.group_count
            else 1,
            first_filler=len(features),
            normalize=spec.normalize,
            norm_includes_unseen=preset.includes_unseen_in_norm,
            constant_count=len(features.constants),
        )

    def allocate_weights(self) -> np.ndarray:
        return allocate_aligned_zeros(self.size)

    def create_scorer(self, weights: np.ndarray) -> Scorer:
        kernels = self._interactions.row_kernel, self._interactions.unit_kernel
        return Scorer(weights, self._linear, *kernels, self.units)

    def allocate_scratch(self) -> np.ndarray:
        """Return one thread's `RowBatch.scratch`."""
        return allocate_aligned_zeros(self._interactions.scratch_size)

    def allocate_saved(self, row_count: int, entry_count: int) -> np.ndarray:
        """Return `RowBatch.saved` for batches of up to this size."""
        interactions = self._interactions
        return allocate_aligned_zeros(
            row_count * interactions.saved_per_row + entry_count * interactions.saved_per_entry
        )


def _check_memory(features: Features, copy_count: float, float_count: int) -> None:
    required_bytes, memory_limit = int(4 * float_count * copy_count), get_memory_limit()
    if required_bytes > (allowed_bytes := _MAX_MEMORY_FRACTION * memory_limit):
        raise DataError(
            f"a model of {len(features):,} features in {len(features.fields):,} fields needs "
            f"{format_size(required_bytes)} of memory or more, which is "
            f"{required_bytes / memory_limit:.0%} of the {format_size(memory_limit)} here, and it "
            f"may take {allowed_bytes / memory_limit:.0%}. Shrink it with a smaller "
            f"{format_setting('factors')}, with {format_setting('min_count')}, with fewer fields, "
            f"or with {format_setting('model', MODEL_WITHOUT_FIELDS)}."
        )
