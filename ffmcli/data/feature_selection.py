"""Selection of a model's features from the id counts of its training data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ffmcli.config.settings import Settings
from ffmcli.data.features import Features, check_count_limits, compute_id_tags
from ffmcli.data.id_check import has_per_field_ids
from ffmcli.data.id_counts import IdCounts, sum_by_group
from ffmcli.data.rare_counts import RareCounts
from ffmcli.data.rows import QUAD
from ffmcli.data.stats import DataStats
from ffmcli.data.value_rules import find_constants, find_numeric_features
from ffmcli.kernels.hash_table import KeyIndexer
from ffmcli.kernels.intrinsics import GOLDEN_RATIO_64
from ffmcli.losses.registry import get_loss
from ffmcli.system.threads import map_blocks

_FREQUENCY_CLASSES = 64  # one for each power of two


class _Candidates(NamedTuple):
    """The known features, followed by the data's other distinct ids in order of occurrence."""

    ids: np.ndarray
    field_of: np.ndarray  # as in `Features`
    counts: np.ndarray  # entries in the data
    pair_indices: np.ndarray  # the candidate of each (field, id) pair


def choose_features(
    data: DataStats,
    settings: Settings,
    known: Features | None,
    open_fields: Sequence[int] = (),
    elapsed_days: float = 0,
) -> Features:
    """Return the features of a new model, or the `known` features followed by the new ones.

    New features are sorted by field, then by frequency. That keeps frequently used weights close
    together, and separates the weights that different threads write. `open_fields` always get a
    fallback feature, for future days or users. `elapsed_days` is added to the idle time of the
    known features that are not in `data`.
    """
    id_counts, checks_data = data.id_counts, settings.preset.validates_data
    previous = (
        Features.create_dense(0, 0 if id_counts.has_fields else None) if known is None else known
    )
    if known is None and checks_data and has_per_field_ids(id_counts):
        previous = replace(previous, ids_by_field=True)
    fields, field_counts, pair_fields = _index_fields(id_counts, previous)
    ids, field_of, counts, pair_indices = _list_candidates(id_counts, pair_fields, previous)
    known_count, idle_days = len(previous), previous.idle_days
    if known:
        idle_days = np.pad(idle_days, (0, len(ids) - len(idle_days)))
        idle_days = (idle_days + np.float32(elapsed_days)) * (counts == 0)
        counts[:known_count] += previous.counts

    rare, is_rare = RareCounts(previous.rare_keys, previous.rare_counts), np.zeros(len(ids), bool)
    new_fields = np.maximum(field_of, ~field_of)[known_count:]
    if settings.min_count > 1:
        tags = compute_id_tags(new_fields, previous.ids_by_field)
        keys = ids[known_count:] + tags * np.uint64(GOLDEN_RATIO_64 % 2**64)
        totals, rare = rare.accumulate_counts(
            keys, counts[known_count:], settings.min_count, known_count
        )
        counts = np.append(counts[:known_count], totals)
        is_rare[known_count:] = totals < settings.min_count
    is_open = np.isin(fields, open_fields)
    if is_open.any() and not settings.days and not get_loss(settings.task).is_ranking:
        is_rare[known_count:] |= is_open[new_fields]
    retained = _sort_candidates(new_fields, counts, is_rare, len(fields))

    rare_pairs = np.flatnonzero(is_rare[pair_indices] if len(retained) < len(ids) else ())
    rare_counts = sum_by_group(pair_fields[rare_pairs], id_counts.counts[rare_pairs], len(fields))
    fallbacks = np.full(len(fields), -1, np.int32)
    fallbacks[: len(previous.fields)] = previous.fallbacks
    fallback_fields = np.flatnonzero(((rare_counts > 0) | is_open) & (fallbacks < 0))
    fallbacks[fallback_fields] = len(retained) + np.arange(len(fallback_fields))
    check_count_limits(len(fields), len(retained) + len(fallback_fields))

    large_pairs = np.flatnonzero((pair_peaks := id_counts.peaks) > 1)
    pair_peaks = pair_peaks[large_pairs]
    if previous.has_fields:
        peaks = _compute_group_peaks(pair_fields[large_pairs], pair_peaks, len(fields))
    else:
        peaks = _compute_group_peaks(pair_indices[large_pairs], pair_peaks, len(ids))
        peaks = np.append(peaks[retained], [peaks[is_rare].max(initial=0)] * len(fallback_fields))
    scales = np.zeros(len(peaks), np.float32)
    is_scaled = settings.scale & (peaks > 1)
    scales[is_scaled] = 1 / np.log1p(peaks[is_scaled])
    scales[: len(previous.scales)] = previous.scales

    field_counts[: len(previous.field_counts)] += previous.field_counts
    has_field_counts, zeros = known is None or len(previous.field_counts), 0 * fallback_fields
    features = replace(
        previous,
        ids=_take_and_append(ids, retained, zeros),
        field_of=_take_and_append(field_of, retained, fallback_fields),
        counts=_take_and_append(counts, retained, rare_counts[fallback_fields]),
        fields=fields,
        fallbacks=fallbacks,
        scales=scales,
        field_counts=field_counts if has_field_counts else field_counts[:0],
        constants=previous.constants[:0],
        constant_values=previous.constant_values[:0],
        idle_days=_take_and_append(idle_days, retained, zeros) if known else idle_days,
        rare_keys=rare.keys,
        rare_counts=rare.counts,
        rows=previous.rows + data.row_count,
    )

    def find_features(pairs: np.ndarray) -> np.ndarray:
        if not len(pairs):
            return pairs
        feature_indices = np.full(len(ids), -1, np.int32)
        feature_indices[retained] = np.arange(len(retained), dtype=np.int32)
        candidates = pair_indices[pairs]
        return np.where(field_of[candidates] < 0, -1, feature_indices[candidates])

    if checks_data:
        return _add_special_features(features, data, find_features, settings.scale, known)
    return features


def _list_candidates(pairs: IdCounts, pair_fields: np.ndarray, previous: Features) -> _Candidates:
    """Merge the pairs that have the same id with each other and with the `previous` features."""
    if not len(previous) and not _has_duplicates(pairs.ids):  # sorting is faster than hashing
        pair_indices = np.arange(len(pairs.ids), dtype=np.uint32)
        return _Candidates(pairs.ids, pair_fields, pairs.counts, pair_indices)
    ids, tags = previous.build_id_indexer(), compute_id_tags(pair_fields, previous.ids_by_field)
    pair_indices = ids.assign_indices(pairs.ids, tags)
    field_of = np.empty(len(ids), np.int16)
    field_of[pair_indices[::-1]] = pair_fields[::-1]
    field_of[: len(previous)] = previous.first_fields
    shared = pair_indices[field_of[pair_indices] != pair_fields]
    shared = np.append(shared, np.flatnonzero(previous.field_of < 0))
    field_of[shared] = ~field_of[shared]
    counts = np.bincount(pair_indices, pairs.counts, len(ids)).astype(np.int64)
    return _Candidates(ids.keys, field_of, counts, pair_indices)


def _has_duplicates(ids: np.ndarray) -> bool:
    ids = np.sort(ids)
    return bool((ids[1:] == ids[:-1]).any())


def _sort_candidates(
    new_fields: np.ndarray, counts: np.ndarray, is_rare: np.ndarray, field_count: int
) -> np.ndarray:
    """Return the indices of the known features, and then of the new ones that are not rare."""
    known_count, rare_key = len(counts) - len(new_fields), _FREQUENCY_CLASSES * field_count
    keys = np.zeros(len(counts), np.min_scalar_type(rare_key))  # 16 bits allow a radix sort

    def fill_keys(block: slice) -> None:
        exponents = np.log2(counts[known_count:][block], dtype=np.float32).astype(np.int32)
        field_ends = _FREQUENCY_CLASSES * (new_fields[block].astype(np.int32) + 1)
        keys[known_count:][block] = field_ends - 1 - exponents

    map_blocks(fill_keys, len(new_fields))
    keys[is_rare] = rare_key
    return np.argsort(keys, kind="stable")[: len(keys) - np.count_nonzero(is_rare)]


def _take_and_append(values: np.ndarray, indices: np.ndarray, suffix: np.ndarray) -> np.ndarray:
    """Return `values[indices]` followed by `suffix`, computed in parallel."""
    result = np.empty(len(indices) + len(suffix), values.dtype)
    map_blocks(lambda block: np.copyto(result[block], values.take(indices[block])), len(indices))
    result[len(indices) :] = suffix
    return result


def _add_special_features(
    features: Features,
    data: DataStats,
    find_features: Callable[[np.ndarray], np.ndarray],
    scale: bool,
    known: Features | None,
) -> Features:
    """Return `features` with the constant and the numeric features of `data`.

    `find_features` returns the feature index of each (field, id) pair, or -1 if it is shared.
    """
    pairs, values = find_constants(data.id_counts, data.row_count)
    constants = set(zip(find_features(pairs).tolist(), values.tolist(), strict=True))
    if known is not None:
        constants &= set(zip(known.constants.tolist(), known.constant_values.tolist(), strict=True))
    retained = np.reshape(sorted(constant for constant in constants if constant[0] >= 0), (-1, 2))
    pairs, rules = find_numeric_features(data.id_counts, data.row_count)
    numbers = find_features(pairs)
    is_new = scale & (numbers >= len(known or ()))
    return replace(
        features,
        numbers=np.append(features.numbers, numbers[is_new]),
        number_rules=np.vstack([features.number_rules, rules[is_new]]),
        constants=retained[:, 0].astype(np.int64),
        constant_values=retained[:, 1].astype(np.float32),
    )


def _compute_group_peaks(groups: np.ndarray, values: np.ndarray, group_count: int) -> np.ndarray:
    """Return the maximum of `values` in each group, or 0 for an empty group."""
    peaks = np.zeros(group_count, np.float32)
    np.maximum.at(peaks, groups, values)
    return peaks


def _index_fields(id_counts: IdCounts, previous: Features) -> tuple[np.ndarray, ...]:
    """Return all fields with the new ones last, their entry counts, and each pair's field index.

    Fields with similar entry counts stay in increasing order, as rows usually list them. The others
    are grouped by entry count, because FFM's cost depends on the longest field in each group of
    four.
    """
    if not previous.has_fields:
        entry_counts = id_counts.counts.sum(keepdims=True)
        return previous.fields, entry_counts, np.zeros(len(id_counts.ids), np.int16)
    seen, fields = KeyIndexer(), KeyIndexer()
    pair_fields = seen.assign_indices(id_counts.fields)
    check_count_limits(len(seen), 0)
    seen_counts = sum_by_group(pair_fields, id_counts.counts, len(seen))
    size_classes = np.round(1.5 * np.log2(seen_counts / np.median(seen_counts))) * (
        len(seen) > QUAD
    )
    fields.assign_indices(
        np.append(previous.fields, seen.keys[np.lexsort((seen.keys, -size_classes))])
    )
    indices = fields.assign_indices(seen.keys).astype(np.int16)
    entry_counts = sum_by_group(indices, seen_counts, len(fields))
    return fields.keys.copy(), entry_counts, _take_and_append(indices, pair_fields, indices[:0])
