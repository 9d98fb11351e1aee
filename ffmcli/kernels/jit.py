"""The decorators that compile functions: `kernel`, `inline` and `method`.

Compiled code does no allocation or reference counting: callers pass in the output arrays. It uses
no fast-math flags, so NaN and infinity keep their meaning.
"""

from collections.abc import Callable
from functools import wraps
from inspect import isfunction
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.core.typing.templates import infer_getattr, make_overload_method_template
from numba.extending import overload

from ffmcli.kernels.parallel import CachedKernel

Function = TypeVar("Function", bound=Callable[..., Any])

_method_names: set[str] = set()


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    return cast(Function, CachedKernel(function))


def bind_first_signature(dispatcher: Any) -> Callable[..., Any]:
    """Wrap a kernel whose arguments always have the same types as in its first call.

    Later calls skip type dispatch, which takes longer than a short kernel.
    """
    entry_points: list[Callable[..., Any]] = []

    def call_entry_point(*arguments: Any) -> Any:
        if not entry_points:
            entry_points.append(dispatcher.compile(tuple(map(numba.typeof, arguments))))
        return entry_points[0](*arguments)

    return call_entry_point


def inline(function: Function) -> Function:
    """Make `function` callable, inlined, from compiled code. Python calls remain uncompiled."""
    overload(function, strict=False)(wraps(function)(lambda *_: function))
    return function


def method(function: Function) -> Function:
    """Make a method of a named tuple callable from compiled code.

    The tuple's class selects the implementation at compile time, so one loop serves every model,
    optimizer and loss without overhead. Methods with the same name must take the same arguments.
    """
    if function.__name__ not in _method_names:
        _method_names.add(function.__name__)
        _register_method(function)
    return function


def _register_method(prototype: Callable[..., Any]) -> None:
    """Register like numba's `overload_method`, but skip named tuples that lack the method."""
    name = prototype.__name__
    select_implementation = wraps(prototype)(lambda self, *_: getattr(self.instance_class, name))
    template = make_overload_method_template(
        types.BaseNamedTuple, name, select_implementation, inline="never"
    )

    class MethodTemplate(template):  # type: ignore[misc, valid-type]
        def _resolve(self, tuple_type: Any, attribute: str) -> Any:
            is_method = isfunction(getattr(tuple_type.instance_class, name, None))
            return super()._resolve(tuple_type, attribute) if is_method else None

    infer_getattr(MethodTemplate)
    overload(select_implementation, strict=False)(select_implementation)
