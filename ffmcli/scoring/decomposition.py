"""The score of a context c and an item i, from terms that are precomputed for each of them.

    bias + (linear(c) + linear(i)) / √n + (pairs(c) + pairs(i) + ⟨u(c), z(i)⟩) / n

n is Σx² of the whole row. u and z stack the field sums between the context's fields and the
item's, so all scores are one matrix product. A cross of columns of both is a mixed field, which
has to be looked up for each pair.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from ffmcli.data.chunk import Entries
from ffmcli.data.rows import QUAD, Rows
from ffmcli.kernels.intrinsics import get_element
from ffmcli.kernels.jit import inline, kernel
from ffmcli.kernels.ragged import Ragged, get_subarray
from ffmcli.kernels.vector import (
    LANES,
    fma,
    load_like,
    load_vector,
    splat_quarter,
    sqrt,
    store_vector,
    sum_lanes,
)
from ffmcli.scoring.field_sums import FieldSums, LatentVectors
from ffmcli.tables.encode.derived import DerivedEncoder

LINEAR, PAIRS, SQUARES = range(3)


class StackingPlan(NamedTuple):
    """The mapping from one side's field sums to its stacked vector.

    That vector is u or z, followed by the sums whose targets are the mixed fields.
    """

    is_side_field: np.ndarray  # bool [fields]
    # int64 [steps]: step k adds `weights[k]` times the field sum at `sources[k]` to `targets[k]`.
    targets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray  # float32
    shared_size: int  # the length of u and z
    size: int
    # int64: the offsets of a feature's latent vectors whose targets are this side's fields.
    target_offsets: np.ndarray

    @classmethod
    def from_sides(
        cls,
        vectors: LatentVectors,
        field_count: int,
        sides: Sequence[Sequence[int]],
        is_context: bool,
    ) -> Self:
        """Build one side's mapping. `sides` lists the context, item and mixed fields."""
        context_fields, item_fields, mixed_fields = sides
        side_fields = context_fields if is_context else item_fields
        vector_size = vectors.get_vector_size()
        is_field_aware, is_weighted = len(vectors.offsets) > 1, len(vectors.pair_weights) > 0
        blocks: dict[tuple[int, int], int] = {}
        steps: dict[tuple[int, int], float] = {}
        for field, item_field in product(context_fields, item_fields):
            block = blocks.setdefault(
                (field * is_field_aware, item_field * (is_field_aware or is_weighted)), len(blocks)
            )
            source = (
                vectors.get_sum_offset(field, item_field)
                if is_context
                else vectors.get_sum_offset(item_field, field)
            )
            steps[block * vector_size, source] = (
                float(vectors.get_pair_weight(field, item_field)) if is_context else 1.0
            )
        for block, (mixed_field, field) in enumerate(
            product(mixed_fields, side_fields), len(blocks)
        ):
            steps[block * vector_size, vectors.get_sum_offset(field, mixed_field)] = float(
                vectors.get_pair_weight(field, mixed_field)
            )
        targets, sources = np.array([*steps], np.int64).reshape(-1, 2).T.copy()
        return cls(
            np.isin(np.arange(field_count), side_fields),
            targets,
            sources,
            np.array([*steps.values()], np.float32),
            len(blocks) * vector_size,
            (len(blocks) + len(mixed_fields) * len(side_fields)) * vector_size,
            vectors.offsets[[*map(vectors.get_target_index, side_fields)]].ravel(),
        )


class SideTerms(NamedTuple):
    """The precomputed terms of a set of contexts or items."""

    shared_vectors: np.ndarray  # float32 [rows, StackingPlan.shared_size]: u or z
    mixed_vectors: np.ndarray  # float32 [rows, the rest of StackingPlan.size]
    terms: np.ndarray  # float32 [3, rows + LANES]: LINEAR, PAIRS and SQUARES
    # uint64 [rows, schema fields]: the id in each field, if there are mixed fields.
    ids_by_field: np.ndarray

    @classmethod
    def allocate_buffers(cls, stacking: StackingPlan, row_count: int, field_count: int) -> Self:
        mixed_size = stacking.size - stacking.shared_size
        return cls(
            np.zeros((row_count, stacking.shared_size), np.float32),
            np.zeros((row_count, mixed_size), np.float32),
            np.zeros((3, row_count + LANES), np.float32),
            np.zeros((row_count, field_count), np.uint64),
        )


@kernel
def compute_side_terms(
    side: tuple[LatentVectors, StackingPlan, FieldSums, bool],
    entries: Entries,
    rows: Rows,
    out: SideTerms,
) -> None:
    """Write the terms of each row to `out`.

    `rows` is the packed form of `entries`. The last element of `side` is whether it is normalized.
    """
    (vectors, stacking, sums, is_normalized), zero = side, splat_quarter(0.0)
    for row in range(len(out.shared_vectors)):
        first, end = entries.starts[row], entries.starts[row + 1]
        for entry in range(first, end if out.ids_by_field.shape[1] else first):
            if entries.fields[entry] < out.ids_by_field.shape[1]:
                out.ids_by_field[row, entries.fields[entry]] = entries.ids[entry]
        squared_norm = 1 / rows.norms[row]
        present = sums.present_fields[: vectors.sum_fields(rows, row, np.sqrt(squared_norm), sums)]
        linear, pairs, squares = 0.0, 0.0, squared_norm * (first < end or len(present) > 0)
        for position, field in enumerate(present):
            # Packing adds constant features to both sides.
            if not stacking.is_side_field[field]:
                squares -= sums.squares[field]
                continue
            linear, pairs = linear + sums.linear[field], pairs + sums.within_field_pairs[field]
            for other_field in present[:position]:
                if stacking.is_side_field[other_field]:
                    pairs += vectors.compute_pair_term(
                        sums.vectors, sums.vectors, field, other_field
                    )
        out.terms[LINEAR, row], out.terms[PAIRS, row] = linear, pairs
        out.terms[SQUARES, row] = squares * is_normalized
        for step, target in enumerate(stacking.targets):
            is_shared = target < stacking.shared_size
            destination = (
                out.shared_vectors[row, target:]
                if is_shared
                else out.mixed_vectors[row, target - stacking.shared_size :]
            )
            for offset in range(0, vectors.get_vector_size(), QUAD):
                term = load_like(sums.vectors, stacking.sources[step] + offset, zero)
                store_vector(
                    destination,
                    offset,
                    fma(term, stacking.weights[step], load_like(destination, offset, zero)),
                )


class PairParameters(NamedTuple):
    """The model data that is needed to combine a context's terms with an item's."""

    vectors: LatentVectors
    bias: float
    squares: float  # the part of Σx² that is common to all rows
    mixed_fields: np.ndarray  # int64: the indices of the mixed fields
    crosses: DerivedEncoder  # the schema's definitions of the mixed fields
    features: Ragged  # per mixed field: the feature index of each slot, or -1
    context_offsets: np.ndarray  # see `StackingPlan.target_offsets`
    item_offsets: np.ndarray


class MixedFieldGroups(NamedTuple):
    """Groups of items with equal values in a mixed field's columns, which need one lookup."""

    group_indices: np.ndarray  # int64 [mixed, items]: each item's group
    representatives: Ragged  # one item of each group


class PairWorkspace(NamedTuple):
    """A thread's buffers for scoring context-item pairs."""

    ids_by_field: np.ndarray
    # int64 [groups], in the order of `MixedFieldGroups.representatives`
    features: np.ndarray
    group_terms: np.ndarray  # float32 [groups, 2]: the linear term, and the pairs with the context
    linear: np.ndarray  # float32 [items + LANES]: the linear term of the mixed fields

    @classmethod
    def allocate_buffers(cls, items: SideTerms, groups: MixedFieldGroups) -> Self:
        group_count = len(groups.representatives.items)
        return cls(
            np.zeros(items.ids_by_field.shape[1], np.uint64),
            np.zeros(group_count, np.int64),
            np.zeros((group_count, 2), np.float32),
            np.zeros(items.terms.shape[1], np.float32),
        )


@inline
def _sum_side_pairs(
    vectors: LatentVectors, feature: int, run_offsets: np.ndarray, sums: np.ndarray
) -> np.float32:
    """Return the sum of the pair terms between a mixed field's `feature` and one side."""
    pairs = zero = splat_quarter(0.0)
    for run in range(len(run_offsets)):
        vector = load_like(
            vectors.weights, feature * vectors.stride + get_element(run_offsets, run), zero
        )
        pairs = fma(vector, load_like(sums, QUAD * run, zero), pairs)
    return sum_lanes(pairs)


@inline
def _find_mixed_features(
    parameters: PairParameters,
    contexts: SideTerms,
    row: int,
    items: SideTerms,
    groups: MixedFieldGroups,
    workspace: PairWorkspace,
) -> None:
    vectors, representatives = parameters.vectors, groups.representatives
    for mixed_index in range(len(parameters.mixed_fields)):
        sums = contexts.mixed_vectors[row, mixed_index * QUAD * len(parameters.context_offsets) :]
        for group in range(
            representatives.starts[mixed_index], representatives.starts[mixed_index + 1]
        ):
            for field in get_subarray(parameters.crosses.source_fields, mixed_index):
                workspace.ids_by_field[field] = (
                    contexts.ids_by_field[row, field]
                    + items.ids_by_field[representatives.items[group], field]
                )
            slot = parameters.crosses.find_cross_slot(mixed_index, workspace.ids_by_field)
            feature = get_subarray(parameters.features, mixed_index)[slot]
            workspace.features[group] = feature
            if feature >= 0:
                workspace.group_terms[group, 0] = vectors.weights[vectors.linear_offset + feature]
                workspace.group_terms[group, 1] = _sum_side_pairs(
                    vectors, feature, parameters.context_offsets, sums
                )


@inline
def _add_mixed_terms(
    parameters: PairParameters,
    items: SideTerms,
    groups: MixedFieldGroups,
    workspace: PairWorkspace,
    pairs: np.ndarray,
) -> None:
    vectors, zero = parameters.vectors, splat_quarter(0.0)
    for item in range(len(items.shared_vectors)):
        linear, mixed_pairs = np.float32(0), zero
        for mixed_index, field in enumerate(parameters.mixed_fields):
            group = groups.group_indices[mixed_index, item]
            feature = workspace.features[group]
            if feature < 0:
                continue
            sums = items.mixed_vectors[item, mixed_index * QUAD * len(parameters.item_offsets) :]
            linear += workspace.group_terms[group, 0]
            pairs[item] += workspace.group_terms[group, 1] + _sum_side_pairs(
                vectors, feature, parameters.item_offsets, sums
            )
            for previous_index in range(mixed_index):
                partner = workspace.features[groups.group_indices[previous_index, item]]
                other_field = parameters.mixed_fields[previous_index]
                for run in range(vectors.offsets.shape[1] if partner >= 0 else 0):
                    feature_offset = (
                        feature * vectors.stride
                        + vectors.offsets[vectors.get_target_index(other_field), run]
                    )
                    partner_offset = (
                        partner * vectors.stride
                        + vectors.offsets[vectors.get_target_index(field), run]
                    )
                    left = load_like(
                        vectors.weights, feature_offset, zero
                    ) * vectors.get_pair_weight(field, other_field)
                    mixed_pairs = fma(
                        left, load_like(vectors.weights, partner_offset, zero), mixed_pairs
                    )
        workspace.linear[item] = linear
        pairs[item] += sum_lanes(mixed_pairs)


@inline
def complete_scores(
    parameters: PairParameters,
    contexts: SideTerms,
    row: int,
    items: SideTerms,
    groups: MixedFieldGroups,
    workspace: PairWorkspace,
    scores: np.ndarray,
) -> None:
    """Convert `scores` in place from ⟨u, z⟩ to the scores of context `row` with each item.

    The length of `scores` must be a multiple of LANES.
    """
    if len(parameters.mixed_fields):
        _find_mixed_features(parameters, contexts, row, items, groups, workspace)
        _add_mixed_terms(parameters, items, groups, workspace, scores)
    context_terms, terms = contexts.terms[:, row], items.terms
    linear, pairs, squares = terms[LINEAR], terms[PAIRS], terms[SQUARES]
    context_squares = np.float32(max(context_terms[SQUARES] + parameters.squares, 1e-30))
    for offset in range(0, len(items.shared_vectors), LANES):
        factor = 1.0 / sqrt(load_vector(squares, offset) + context_squares)
        all_pairs = load_vector(scores, offset) + load_vector(pairs, offset) + context_terms[PAIRS]
        all_linear = (
            load_vector(linear, offset)
            + load_vector(workspace.linear, offset)
            + context_terms[LINEAR]
        )
        store_vector(
            scores, offset, fma(fma(all_pairs, factor, all_linear), factor, parameters.bias)
        )
