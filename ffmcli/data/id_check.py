"""Detection of ids that are numbered per field, or differently from the training data."""

import numpy as np

from ffmcli.config.messages import warn
from ffmcli.data.chunk import Entries
from ffmcli.data.features import MISPLACED, UNSEEN, FeatureMapping
from ffmcli.data.id_counts import IdCounts
from ffmcli.errors import DataError

_MAX_MISPLACED_FRACTION = 0.2
_MIN_MISPLACED_ENTRIES = 5


def check_field_consistency(id_counts: IdCounts, mapping: FeatureMapping, name: str) -> None:
    """Raise DataError if too many known ids are in another field than in training.

    The fraction is computed both over distinct ids and over entries.
    """
    is_known, is_misplaced = mapping.status != UNSEEN, mapping.status == MISPLACED
    misplaced_entries = id_counts.counts[is_misplaced].sum()
    if misplaced_entries < _MIN_MISPLACED_ENTRIES:
        return
    fraction = max(
        is_misplaced.sum() / is_known.sum(), misplaced_entries / id_counts.counts[is_known].sum()
    )
    if fraction > _MAX_MISPLACED_FRACTION:
        example_index = is_misplaced.argmax()
        raise DataError(
            f"{name}: {fraction:.0%} of the known ids are in another field than in training, "
            f"such as id {id_counts.ids[example_index]} in field "
            f"{id_counts.fields[example_index]}. The two files were encoded separately. "
            "Encode them with one mapping, as ffmcli convert does with its schema."
        )


def warn_of_per_field_ids(name: str) -> None:
    warn(
        f"{name}: the ids start again in each field, so unrelated values share their "
        "weights. Give every value an id of its own, or use ffmcli train, which does."
    )


def has_per_field_ids(data: IdCounts | Entries) -> bool:
    """Return whether each field numbers its ids from 0 or 1, so that equal ids are unrelated."""
    restarting_fields = max(
        len(np.unique(data.fields[data.ids == first_id])) for first_id in (0, 1)
    )
    return restarting_fields >= 2 and restarting_fields >= 0.8 * len(np.unique(data.fields))
