"""Field-aware factorization machines and other click-through models.

>>> model = ffmcli.train("train.csv", label="click", valid="valid.csv")  # doctest: +SKIP
>>> model.predict("test.csv")  # doctest: +SKIP
"""

from typing import TYPE_CHECKING, Any

from ffmcli.config.messages import FfmWarning
from ffmcli.errors import FfmError

if TYPE_CHECKING:
    from ffmcli.api.functions import Model, cross_validate, evaluate, load, train, tune

__version__ = "0.2.0"
__all__ = ["FfmError", "FfmWarning", "Model", "cross_validate", "evaluate", "load", "train", "tune"]


def __getattr__(name: str) -> Any:
    """Import `name` lazily, because numba is slow to import and `--help` does not need it."""
    if name not in __all__:
        raise AttributeError(f"module 'ffmcli' has no attribute '{name}'")
    from ffmcli.api import functions as api

    return getattr(api, name)
