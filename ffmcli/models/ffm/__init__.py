"""Field-aware factorization machine (Juan et al. 2016): Σ_{i<j} ⟨v[i, f(j)], v[j, f(i)]⟩ xᵢxⱼ.

With the field sums S[f, g] = Σ_{i in f} xᵢ v[i, g], that is

    Σ_{f<g} ⟨S[f, g], S[g, f]⟩ + ½ Σ_f Σ_{i in f} ⟨xᵢ v[i, f], S[f, f] - xᵢ v[i, f]⟩,

and the gradient for v[i, g] is xᵢ S[g, f(i)], minus the term of i itself if g = f(i).

Two kernels work on the same weights: `tiles`, and `pairs` for rows that lack most fields.
"""

import math

import numpy as np

from ffmcli.data.features import Features
from ffmcli.data.rows import QUAD
from ffmcli.data.stats import DataStats
from ffmcli.kernels.vector import LANES
from ffmcli.models.base.definition import (
    Interactions,
    ModelDefinition,
    ScaledDefault,
    SizeParameter,
    VectorPairs,
)
from ffmcli.models.base.linear import get_feature_capacity
from ffmcli.models.base.spec import ModelSpec
from ffmcli.models.base.tensors import Tensor, WeightAllocator
from ffmcli.models.ffm.pairs import PairKernel
from ffmcli.models.ffm.tiles import TileKernel

# Below this mean number of fields per nonempty quad, `PairKernel` is faster than `TileKernel`.
_MIN_QUAD_OCCUPANCY = 1.7
_PAIR_GROUP_COUNT = 16
_PAIR_COST = 2.0  # in tiles, as each pair reads two cache lines that few other rows use


def build_interactions(
    spec: ModelSpec, features: Features, allocator: WeightAllocator
) -> Interactions:
    field_indices, factor_indices = np.arange(len(features.fields)), np.arange(spec.factors)
    quad_count = math.ceil(len(field_indices) / QUAD)
    plane_count = math.ceil(len(factor_indices) / QUAD)
    densities, capacity = features.field_densities, get_feature_capacity(features, quad_count)
    # For each quad: the expected number of its fields in a row, and the probability of at least
    # one.
    quad_occupancy = np.add.reduceat(densities, field_indices[::QUAD])
    quad_probability = 1 - np.multiply.reduceat(1 - densities, field_indices[::QUAD])
    is_sparse = (
        quad_count > 2 and quad_occupancy.sum() < _MIN_QUAD_OCCUPANCY * quad_probability.sum()
    )

    stride = plane_count * quad_count * LANES
    # Ranking has few fields and many factors, and reads a whole latent vector at a time.
    if spec.loss.is_ranking:
        is_sparse, stride = True, math.ceil(plane_count * len(field_indices) / QUAD) * LANES

    start = allocator.allocate(stride * capacity)
    # Weights from a libffm or xLearn file have no counts, and are laid out before any row is seen.
    if is_sparse and features.counts.any():
        plane_size = QUAD
        column_offsets = start + field_indices * plane_count * QUAD
    else:
        stride, plane_size = LANES, quad_count * LANES * capacity
        column_offsets = (
            start + field_indices // QUAD * LANES * capacity + field_indices % QUAD * QUAD
        )
    offsets = column_offsets[:, None] + factor_indices // QUAD * plane_size + factor_indices % QUAD

    has_shared_ids, field_groups = bool((features.field_of < 0).any()), None
    kernel: PairKernel | TileKernel
    if is_sparse:
        kernel = PairKernel(column_offsets, stride, plane_count, plane_size)
        field_groups = _assign_groups(quad_occupancy, has_shared_ids)[field_indices // QUAD]
        group_sizes = np.bincount(field_groups, densities) * math.sqrt(_PAIR_COST * plane_count)
        units = _build_pair_units(len(group_sizes), has_shared_ids)
        cumulative_sizes = np.append(0, np.cumsum(group_sizes))
        right_sizes = cumulative_sizes[units[:, 2]] - cumulative_sizes[units[:, 1]]
    else:
        # Each row's squared norm is estimated from at least four tiles of each plane.
        norm_period = 1 << max(quad_count * (quad_count + 1) // 8, 1).bit_length() - 1
        kernel = TileKernel(start, LANES * capacity, quad_count, norm_period)
        units = np.argwhere(np.triu(np.ones((plane_count, quad_count, quad_count), bool)))
        units = units[:, [1, 2, 0]]
        quad_depths = np.maximum.reduceat(
            np.maximum(features.entries_per_row, 1), field_indices[::QUAD]
        )
        group_sizes = quad_probability * np.sqrt(quad_depths)
        right_sizes = group_sizes[units[:, 1]]
    left_groups, right_groups = units.T[:2]
    left_sizes = group_sizes[left_groups]
    return Interactions(
        {"latent": Tensor(len(features), stride, offsets, has_random_init=True)},
        VectorPairs(),
        unit_kernel=kernel,
        units=units,
        unit_costs=left_sizes * (right_sizes - 0.4 * left_sizes * (left_groups == right_groups)),
        # Two units write the same weight only if an id occurs in two groups. Units with the same
        # sum of group indices never do, as they have no column in common.
        unit_rounds=(left_groups + right_groups) % len(group_sizes) if has_shared_ids else 0,
        group_count=len(group_sizes),
        field_groups=field_groups,
        squared_norm_scale=1 / (densities.sum() * len(field_indices) * spec.factors),
    )


def _assign_groups(quad_occupancy: np.ndarray, has_shared_ids: bool) -> np.ndarray:
    """Return the group index of each quad, so that the units of `PairKernel` cost the same."""
    quantiles = (np.cumsum(quad_occupancy) - quad_occupancy / 2) / quad_occupancy.sum()
    # Without shared ids, a unit pairs its group with all later ones, so early groups are smaller.
    quantiles = quantiles / 2 if has_shared_ids else 1 - (1 - quantiles) ** 2
    return np.unique((quantiles * _PAIR_GROUP_COUNT).astype(int), return_inverse=True)[1]


def _build_pair_units(group_count: int, has_shared_ids: bool) -> np.ndarray:
    """Return rows (a, b, c), which each pair the group a with the groups from b up to c."""
    if has_shared_ids:
        left_groups, right_groups = np.triu_indices(group_count)
        return np.column_stack([left_groups, right_groups, right_groups + 1])
    return np.array([(group, group, group_count) for group in range(group_count)])


def _choose_factors(stats: DataStats) -> int:
    """Return 8, or 4 for large data, where twice the time and memory gain little accuracy."""
    return (
        4
        if stats.row_count * stats.field_count**2 > 1e8 or stats.id_count * stats.field_count > 2e7
        else 8
    )


def _choose_ranking_factors(stats: DataStats) -> int:
    """Return a factor count that gives each feature about 256 weights over all fields."""
    return 64 if stats.field_count <= 4 else 32 if stats.field_count <= 8 else 16


MODEL = ModelDefinition(
    build_interactions,
    defaults={
        "optimizer": "rowwise",
        "factors": _choose_factors,
        "lr": ScaledDefault(0.182, dense_power=0.22, size_power=0.42),
        "l2": ScaledDefault(1.3e-4, width_power=-2, sparse_power=-0.65, dense_power=-0.2),
        "accumulator": ScaledDefault(
            0.0165, width_power=-0.4, sparse_power=-0.45, dense_power=0.9, size_power=1.58
        ),
        "init_scale": ScaledDefault(0.3, dense_power=-0.6),
        "linear_lr": ScaledDefault(0.7, dense_power=-0.15),
    },
    size=SizeParameter("factors", tuning_range=(2, 32)),
    needs_fields=True,
    supports_blending=True,
    supports_search=True,
    ranking_defaults={
        "factors": _choose_ranking_factors,
        "lr": 0.2,
        "l2": 0.05,
        "accumulator": 5.0,
        "init_scale": 0.1,
    },
    supports_rowwise=True,
)
