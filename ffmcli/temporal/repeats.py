"""Detecting rows that a model was already trained on, by the checksums of their hours."""

from collections.abc import Sequence

import numpy as np

from ffmcli.models.record import TrainedHours
from ffmcli.temporal.decay import MAX_RECORDED_HOURS, HourCounts

_MAX_BATCH_COUNT = 2000


def append_batch(batches: Sequence[TrainedHours], counts: HourCounts) -> tuple[TrainedHours, ...]:
    """Return `batches` and one for `counts`, within a bounded size.

    Before the latest `MAX_RECORDED_HOURS` hours, a batch's checksums are replaced by their sum.
    """
    if not len(counts.hours):
        return tuple(batches)
    latest = TrainedHours(int(counts.hours[0]), int(counts.hours[-1]), counts.checksums.tolist())
    capacity, retained = MAX_RECORDED_HOURS, []
    for batch in reversed([*batches, latest][-_MAX_BATCH_COUNT:]):
        checksums = batch.checksums
        if (excess := len(checksums) - capacity) > 1:
            checksums = [sum(checksums[:excess]) % 2**32, *checksums[excess:]]
        retained.append(batch._replace(checksums=checksums))
        capacity = max(capacity - len(checksums), 0)
    return tuple(reversed(retained))


def find_repeated_hours(batches: Sequence[TrainedHours], counts: HourCounts) -> HourCounts:
    """Return the hours of `counts` whose rows, labels and weights equal those in a batch.

    Unless most rows in the batch's time range match, the matches are treated as coincidences.
    """
    is_repeated = np.zeros(len(counts.hours), bool)
    for first_hour, last_hour, checksums in batches:
        time_range = slice(*np.searchsorted(counts.hours, [first_hour, last_hour + 1]))
        overlap = counts.select_hours(time_range)
        if not len(overlap.hours):
            continue
        is_match = np.isin(overlap.checksums, checksums)
        is_match |= int(overlap.checksums.sum(dtype=np.uint32)) == sum(checksums) % 2**32
        if 2 * overlap.row_counts[is_match].sum() > overlap.row_counts.sum():
            is_repeated[time_range] |= is_match
    return counts.select_hours(is_repeated)
