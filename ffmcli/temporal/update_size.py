"""The size of an update, which scales its effect on the model."""

from ffmcli.models.record import TrainingRecord

FULL_UPDATE_ROWS = 1000


def get_update_fraction(row_count: int, record: TrainingRecord) -> float:
    """Return the fraction, up to 1, of a full update that `row_count` rows amount to.

    `record` includes those rows. For a model with fewer rows in all, a full update is smaller.
    """
    return min(row_count / min(FULL_UPDATE_ROWS, max(record.row_count, 1)), 1)
