"""xLearn's Python interface: a script only needs `import ffmcli.xlearn as xl`."""

from typing import TYPE_CHECKING, Any

from ffmcli.compat.presets import XLEARN_VERSION

if TYPE_CHECKING:
    from ffmcli.compat.xlearn.estimators import FFMModel, FMModel, LRModel
    from ffmcli.compat.xlearn.handle import XLearn, create_ffm, create_fm, create_linear, hello
    from ffmcli.compat.xlearn.matrix import DMatrix, write_data_to_xlearn_format

__version__ = XLEARN_VERSION  # scripts may check xLearn's version
__all__ = [
    "DMatrix", "FFMModel", "FMModel", "LRModel", "XLearn", "create_ffm", "create_fm",
    "create_linear", "hello", "write_data_to_xlearn_format",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Import `name` lazily, because numba is slow to import and scikit-learn is optional."""
    if name not in __all__:
        raise AttributeError(f"module 'ffmcli.xlearn' has no attribute '{name}'")
    if name.endswith("Model"):
        from ffmcli.compat.xlearn import estimators

        return getattr(estimators, name)
    from ffmcli.compat.xlearn import handle, matrix

    return getattr(handle if hasattr(handle, name) else matrix, name)
