"""The rows that training may hold out, whose labels schema fitting must not use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ffmcli.config.settings import HOLD_OUT_STRATEGIES
from ffmcli.data.selection import Selection, get_holdout_fraction, select_latest_rows, select_range
from ffmcli.tables.encode.encoder import hash_rows
from ffmcli.tables.fields.column_spec import ColumnSpec
from ffmcli.tables.read.block import Block


class HoldOutRule(NamedTuple):
    strategy: str | None  # the requested strategy, or None to choose automatically
    seed: int

    def list_selections(self, row_count: int, sorted_times: np.ndarray) -> list[Selection]:
        """Return the possible hold-outs. Without times, training chooses one from the row order."""
        if not (fraction := get_holdout_fraction(row_count)):
            return []
        if self.strategy != "random" and (latest := select_latest_rows(sorted_times, fraction)):
            return [latest]
        strategies = [self.strategy] if self.strategy else HOLD_OUT_STRATEGIES
        return [
            select_range(row_count, self.seed, strategy == "random", 1 - fraction, 1)
            for strategy in strategies
        ]


def include_duplicates(is_held_out: np.ndarray, block: Block, columns: Sequence[str]) -> np.ndarray:
    """Extend `is_held_out` to rows with equal `columns`, unless that covers 80% of the rows."""
    keys = hash_rows(list(map(ColumnSpec, columns)), block)
    extended_mask = np.isin(keys, keys[is_held_out])
    return extended_mask if extended_mask.mean() < 0.8 else is_held_out
