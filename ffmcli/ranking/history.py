"""The chronological position of each log row among the rows of its user."""

import numpy as np

_MAX_RESIDUAL_VARIANCE_FRACTION = 0.5  # below this, the log counts as sorted by item


class UserHistory:
    """Log rows sorted by user, then by time. A row without a time is its user's oldest.

    `row_indices` locates the rows in a dataset of `row_count` rows.
    """

    def __init__(
        self,
        row_count: int,
        users: np.ndarray,
        items: np.ndarray,
        row_indices: np.ndarray,
        times: np.ndarray,
    ) -> None:
        times = np.nan_to_num(times, nan=-np.inf)
        order = np.lexsort((times, users))
        self._items, self._row_indices = items[order], row_indices[order]
        self._row_count = row_count
        is_new_user, is_new_time = (
            np.append(True, keys[order][1:] != keys[order][:-1]) for keys in (users, times)
        )
        self._users = np.cumsum(is_new_user) - 1
        self._time_groups = np.cumsum(is_new_user | is_new_time) - 1
        self._user_counts = np.bincount(self._users)

    def _compute_later_fractions(self, offsets: np.ndarray) -> np.ndarray:
        """Return, for each row, the fraction of its user's rows at or after its offset."""
        user_ends = np.cumsum(self._user_counts)[self._users]
        return (user_ends - offsets) / self._user_counts[self._users]

    def mask_latest_rows(self, fraction: float) -> np.ndarray:
        """Return a mask of the latest `fraction` of each user's rows.

        Rounding is random, because many users have few rows.
        """
        rounding = np.random.default_rng(0).random(len(self._user_counts)) / self._user_counts
        ages = self._compute_later_fractions(np.arange(len(self._users)) + 1)
        mask = np.zeros(self._row_count, bool)
        mask[self._row_indices] = ages + rounding[self._users] < fraction
        return mask

    def compute_decay_weights(self, half_life: float) -> np.ndarray:
        """Return row weights with a mean of 1 for each user.

        A weight halves for each fraction `half_life` of the user's rows that came later.
        """
        group_ends = np.cumsum(np.bincount(self._time_groups))[self._time_groups]
        decay = 0.5 ** (self._compute_later_fractions(group_ends) / half_life)
        weights = np.zeros(self._row_count, np.float32)
        weights[self._row_indices] = (
            decay * (self._user_counts / np.bincount(self._users, decay))[self._users]
        )
        return weights

    def is_sorted_by_item(self) -> bool:
        """Return whether the item explains most of the variance of a row's position."""
        positions = self._compute_later_fractions(np.arange(len(self._users)) + 0.5)
        _, items, counts = np.unique(self._items, return_inverse=True, return_counts=True)
        residuals = positions - (np.bincount(items, positions) / counts)[items]
        residual_variance = np.square(residuals).sum() / max(len(positions) - len(counts), 1)
        return bool(residual_variance < _MAX_RESIDUAL_VARIANCE_FRACTION * positions.var())
