"""Counts of skipped malformed rows, and the limit on their fraction."""

from dataclasses import dataclass
from typing import Any, Self

from ffmcli.config.messages import format_setting, warn
from ffmcli.errors import DataError

_MAX_FRACTION, _TOLERATED_ROWS = 0.01, 10
_EARLY_CHECK_ROWS = 100_000  # above this many malformed rows, the limit is checked early


@dataclass(frozen=True)
class SkippedRowCounts:
    """Counts of malformed and valid rows. `+` merges the counts of two sets of rows."""

    malformed_count: int = 0
    valid_count: int = 0
    first_error: str = ""  # the error message of the first malformed row
    has_limit: bool = True

    @classmethod
    def from_chunk(cls, chunk: Any) -> Self:
        """Count the rows of a chunk, or of a block of a table."""
        return cls(
            len(chunk.skipped), len(chunk), chunk.skipped[0].format_error() if chunk.skipped else ""
        )

    def __add__(self, other: "SkippedRowCounts") -> "SkippedRowCounts":
        total = SkippedRowCounts(
            self.malformed_count + other.malformed_count,
            self.valid_count + other.valid_count,
            self.first_error or other.first_error,
            self.has_limit,
        )
        if total.malformed_count > _EARLY_CHECK_ROWS:
            total._check_limit()
        return total

    def report_skipped(self) -> None:
        self._check_limit()
        if self.malformed_count:
            subject = "row was" if self.malformed_count == 1 else "rows were"
            warn(
                f"{self.malformed_count:,} malformed {subject} skipped, of "
                f"{self.malformed_count + self.valid_count:,}. {self.first_error}"
            )

    def _check_limit(self) -> None:
        limit = max(
            min(_TOLERATED_ROWS, self.valid_count / 3),
            _MAX_FRACTION * (self.malformed_count + self.valid_count),
        )
        if self.has_limit and self.malformed_count > limit:
            raise DataError(
                f"{self.malformed_count:,} of {self.malformed_count + self.valid_count:,} rows "
                f"are malformed, which is too many for {format_setting('skip_bad_rows')}. The "
                f"first: {self.first_error}"
            )
