"""The exceptions that user input can cause. Each message suggests a remedy."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from ffmcli.config.messages import SettingFormatter, active_setting_formatter, resolve_placeholders


class FfmError(Exception):
    """The base class of every exception that ffmcli raises deliberately."""

    def __init__(self, message: str) -> None:
        super().__init__(resolve_placeholders(message))
        self.message = message  # retains the placeholders of `format_setting`


class UsageError(FfmError, ValueError):
    """Options that are invalid, or that contradict each other or the model."""


class DataError(FfmError, ValueError):
    """Data that is missing, malformed, over a limit or incompatible with the model."""


class ModelFileError(FfmError, ValueError):
    """A model file that cannot be read, or a format that cannot represent the model."""


class UnknownFeatureError(UsageError, KeyError):
    """An id or a name that a model does not have."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes


class OutputError(FfmError):
    """An output that cannot be written."""


class DivergedError(FfmError):
    """Training produced NaN or infinite values."""


class ClusterError(FfmError):
    """A cluster that is unreachable or fails to run a task."""


class ThreadError(FfmError, RuntimeError):
    """A thread that cannot be started, or a wait for one that timed out."""


class MissingExtraError(FfmError, ImportError):
    """An optional dependency that is not installed."""


class BrokenExtraError(MissingExtraError):
    """An optional dependency that is installed, but raises an exception on import."""


def import_extra(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`, which the optional extra `extra` installs."""
    package, install_command = module_name.partition(".")[0], f"pip install 'ffmcli[{extra}]'"
    try:
        return importlib.import_module(module_name)
    except MemoryError:
        raise
    except Exception as error:  # a missing shared library is an OSError, an ABI mismatch any type
        if isinstance(error, ModuleNotFoundError) and str(error.name).split(".")[0] == package:
            raise MissingExtraError(
                f"this needs {package}: install it with {install_command}"
            ) from error
        raise BrokenExtraError(
            f"this needs {package}, but importing it raised {type(error).__name__}: {error}. "
            f"Install the library that it lacks, or uninstall it and run {install_command}"
        ) from error


@contextmanager
def use_setting_formatter(formatter: SettingFormatter) -> Iterator[None]:
    """Make errors, warnings and log messages format setting names with `formatter`."""
    token = active_setting_formatter.set(formatter)
    try:
        yield
    except FfmError as error:
        # The error may have been raised in another process, with another formatter.
        error.message = resolve_placeholders(error.message)
        error.args = (error.message,)
        raise
    finally:
        active_setting_formatter.reset(token)
