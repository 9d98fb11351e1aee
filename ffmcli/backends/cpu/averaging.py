"""The arithmetic of the running average of a model's weights."""

import numpy as np

from ffmcli.config.settings import Settings
from ffmcli.kernels.jit import kernel
from ffmcli.kernels.vector import LANES, fma, load_vector, store_vector
from ffmcli.system.threads import run_partitioned


@kernel
def _blend_range(old: np.ndarray, new: np.ndarray, rate: np.float32, output: np.ndarray) -> None:
    for offset in range(0, len(output), LANES):
        store_vector(
            output,
            offset,
            fma(
                load_vector(new, offset) - load_vector(old, offset), rate, load_vector(old, offset)
            ),
        )


def blend_weights(
    old: np.ndarray, new: np.ndarray, rate: float, output: np.ndarray, threads: int
) -> None:
    """Write `old + rate * (new - old)` to `output`, which may be `old`."""

    def blend_lines(lines: slice) -> None:
        span = slice(LANES * lines.start, LANES * lines.stop)
        _blend_range(old[span], new[span], np.float32(rate), output[span])

    run_partitioned(blend_lines, len(output) // LANES, threads)


def can_undo_average(settings: Settings) -> bool:
    """Return whether the best average can be recovered by inverting the last update.

    That requires stopping at the first worse point. Plain SGD is excluded because its weights can
    grow so fast that the old average is lost to rounding.
    """
    stops_at_once = settings.patience * settings.checks <= 1
    return stops_at_once and settings.averaging < 1 and settings.optimizer != "sgd"
