"""The types with which a model's module declares its `MODEL`.

Code outside a model's module reads these declarations and never branches on the model type.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ffmcli.data.features import Features
from ffmcli.data.stats import DataStats
from ffmcli.models.base.tensors import Tensor


class ScaledDefault(NamedTuple):
    """A data-dependent default: `base_value` times powers of the data's statistics.

    docs/models.md describes how the constants were chosen.
    """

    base_value: float
    width_power: float = 0  # exponent of (entries per row / 10)
    sparse_power: float = 0  # exponent of (mean occurrences per id / 200), if that is below 1
    dense_power: float = 0  # exponent of the same ratio, if it is above 1
    size_power: float = 0  # exponent of (row count / 200,000), if that is above 1

    def __call__(self, stats: DataStats) -> float:
        relative_width = min(max(stats.entry_count / stats.row_count / 10, 0.2), 10)
        relative_frequency = min(max(stats.entry_count / stats.id_count / 200, 0.05), 30)
        relative_size = min(max(stats.row_count / 200_000, 1), 8)
        frequency_factor = relative_frequency ** (
            self.dense_power if relative_frequency > 1 else self.sparse_power
        )
        return (
            self.base_value
            * relative_width**self.width_power
            * frequency_factor
            * relative_size**self.size_power
        )


class SizeParameter(NamedTuple):
    """The field of `ModelSpec` that sets a model's size."""

    name: str
    tuning_range: tuple[int, int] | None = None
    # If this is None, the size comes from the setting `name`.
    from_data: Callable[[DataStats, Features], int] | None = None


class VectorPairs(NamedTuple):
    """A pair term that is a dot product of latent vectors in `tensors`.

    Inspection, explanation, ranking and export read this description. Training does not.
    """

    tensors: tuple[str, ...] = ("latent",)
    # The name of a tensor whose upper triangle holds a weight for each pair of fields.
    field_weights: str | None = None
    norm_power: int = 1  # the term is divided by the row's norm to this power
    # These are set if the score is not quadratic in the sum of a row's vectors. `score` maps each
    # tensor's sums to the score, using only operations that an ONNX graph can trace. `gradient`
    # returns the score's gradient with respect to the concatenated sums.
    score: Callable[..., Any] | None = None
    gradient: Callable[[np.ndarray], np.ndarray] | None = None


class HashedPairs(NamedTuple):
    """A pair term whose weight is in the tensor `pairs`.

    A pair's index is the top `bits` bits of the product of its two features' `keys`.
    """

    keys: np.ndarray  # uint32 [features and fillers]
    bits: int
    start: int
    norm_power: int = 1

    @property
    def tensors(self) -> tuple[str, ...]:
        """The names of the tensors of latent vectors, of which hashed pairs have none."""
        return ()

    @property
    def field_weights(self) -> None:
        return None

    def get_weights(self, weights: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the weights of the pairs of feature indices `left` and `right`, broadcast."""
        return weights[self.start :][self.keys[left] * self.keys[right] >> (32 - self.bits)]


@dataclass(frozen=True)
class Interactions:
    """The terms of a model other than the bias and the linear term.

    A model has at most one of two types of kernel, which are named tuples.

    A row kernel has `score_batch(weights, batch)`, and `update_entries(weights, batch, queue,
    optimizer)`. An update may access only the weights of the queue's owner, so it takes whatever
    else its gradients need from `batch.saved`.

    A unit kernel's score is a sum over work units. It has `score_unit(weights, batch, unit)` and
    `update_unit(weights, batch, unit, optimizer)`. Units of the same round share no weight.
    """

    # all weights that are saved or exported
    tensors: dict[str, Tensor] = field(default_factory=dict)
    pair_term: VectorPairs | HashedPairs | None = None
    row_kernel: Any = None
    row_cost: float = 0.0  # in FFM tiles per row
    saved_per_row: int = 0  # floats of `RowBatch.saved`
    saved_per_entry: int = 0
    unit_kernel: Any = None
    units: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))  # [units, 3]
    unit_costs: np.ndarray = field(default_factory=lambda: np.zeros(0))
    unit_rounds: np.ndarray | int = 0
    group_count: int = 0  # the number of field groups, if the kernel reads rows by field
    # The group index of each field, for rows sorted by field. If None, rows are packed in quads.
    field_groups: np.ndarray | None = None
    scratch_size: int = 0
    has_linear: bool = True
    # For a model that fills `squared_norms`: the factor that converts the sum of those squares
    # to a mean per weight.
    squared_norm_scale: float = 0.0


@dataclass(frozen=True)
class ModelDefinition:
    """A model type's weight layout, default settings and capabilities."""

    # Its arguments are a `ModelSpec`, `Features` and a `WeightAllocator`.
    build_interactions: Callable[..., Interactions]
    defaults: Mapping[str, Any]  # setting values, or functions of `DataStats`
    size: SizeParameter | None = None
    needs_fields: bool = False
    # Whether the model consists of a linear term and at most one tensor of `VectorPairs`.
    supports_blending: bool = False
    # Whether training on a table searches for crosses and hyperparameters.
    supports_search: bool = False
    # The defaults for implicit feedback. They are set only if the pair terms are dot products.
    ranking_defaults: Mapping[str, Any] | None = None
    supports_rowwise: bool = False  # whether its `Interactions` set `squared_norm_scale`
