"""Log messages and warnings, with setting names formatted for the active frontend."""

import inspect
import json
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from typing import Any

SettingFormatter = Callable[[str, Any], str]  # takes a setting's name and its value or None

log = logging.getLogger("ffmcli")

FALLBACK_PHRASES = {"refit": "a new model"}  # for frontends that lack the setting
# A path cannot contain NUL, and `quote_text` escapes it.
_PLACEHOLDER = re.compile(r'\0(\["[^\0]*\])\0')


class FfmWarning(UserWarning):
    """A probable problem that does not stop the operation."""


def format_python_setting(name: str, value: Any) -> str:
    return FALLBACK_PHRASES.get(name) or (f"`{name}`" if value is None else f"`{name}={value!r}`")


active_setting_formatter: ContextVar[SettingFormatter] = ContextVar(
    "setting_formatter", default=format_python_setting
)
_is_suppressed = ContextVar("is_suppressed", default=False)


def format_setting(name: str, value: Any = None) -> str:
    """Return a placeholder for a setting, which `resolve_placeholders` formats for the frontend."""
    return f"\0{json.dumps([name, value])}\0"


def resolve_placeholders(message: str) -> str:
    """Replace each setting placeholder in `message` with the active frontend's syntax."""
    return _PLACEHOLDER.sub(
        lambda match: active_setting_formatter.get()(*json.loads(match[1])), message
    )


@contextmanager
def suppress_messages() -> Iterator[None]:
    """Suppress log messages and warnings, for data that has already been reported on."""
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)


def log_info(message: str) -> None:
    if not _is_suppressed.get():
        log.info("%s", resolve_placeholders(message))


def warn(message: str) -> None:
    """Issue an `FfmWarning` that is attributed to the first stack frame outside ffmcli."""
    if _is_suppressed.get():
        return
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    internal_frames = takewhile(
        lambda frame: frame.f_globals.get("__name__", "").startswith("ffmcli"), frames
    )
    warnings.warn(
        resolve_placeholders(message), FfmWarning, stacklevel=1 + len(list(internal_frames))
    )


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that user data cannot send terminal escape sequences."""
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode() for char in text
    )


def quote_text(text: str | bytes, max_length: int = 60) -> str:
    """Return `text` in single quotes, escaped and truncated to `max_length` characters."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    return f"'{escape_unprintable(text[:max_length])}{'...' if len(text) > max_length else ''}'"


def format_list(
    items: Sequence[Any],
    format_item: Callable[[Any], str] = quote_text,
    max_items: int = 12,
    separator: str = ", ",
) -> str:
    """Join the first `max_items` formatted items, and append the count of the omitted ones."""
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return separator.join(map(format_item, items[:max_items])) + suffix
