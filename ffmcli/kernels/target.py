"""A numba target for our kernels, which compiles more than twice as fast as the CPU target.

It has its own contexts, so nothing here affects other users of numba in the process.
"""

import gc
import hashlib
from functools import cache, cached_property
from typing import Any

from numba.core import (
    cgutils,
    cpu,
    dispatcher,
    externals,
    registry,
    target_extension,
    typing,
)
from numba.core.compiler_lock import global_compiler_lock

from ffmcli.kernels.codegen import KernelCodegen
from ffmcli.kernels.pipeline import KernelCompiler
from ffmcli.kernels.wrapper import WrapperBuilder

_TARGET_NAME = "ffmcli"
_OPTIONS = {"nopython": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


class _TypingContext(typing.Context):
    """Memoizes, as type inference resolves each expression several times by trying every template.

    Numba's templates remember their last result for any target, so each kernel starts a new memo.
    """

    def __init__(self) -> None:
        self.memo: dict[Any, Any] = {}
        super().__init__()

    def load_additional_registries(self) -> None:
        from numba.core.typing import enumdecl, mathdecl, npydecl

        for module in mathdecl, npydecl, enumdecl:
            self.install_registry(module.registry)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if isinstance(function, str):  # such as "static_getitem", whose index may be unhashable
            return super().resolve_function_type(function, arguments, keywords)
        key = function, tuple(arguments), tuple(dict(keywords).items())
        if key not in self.memo:
            self.memo[key] = super().resolve_function_type(function, arguments, keywords)
        return self.memo[key]

    def resolve_getattr(self, owner_type: Any, attribute: str) -> Any:
        if (key := (owner_type, attribute)) not in self.memo:
            self.memo[key] = super().resolve_getattr(owner_type, attribute)
        return self.memo[key]


class _ArgumentPacker:
    """Passes tuples and arrays as LLVM structs. Numba would pass each member on its own."""

    def __init__(self, argument_types: list[Any]) -> None:
        self.argument_types = argument_types

    def as_arguments(self, builder: Any, values: Any) -> list[Any]:
        # Numba packs `*args` into a struct, even if their tuple type is an LLVM array.
        return [
            value
            if value.type == expected_type
            else cgutils.pack_array(builder, cgutils.unpack_tuple(builder, value))
            for value, expected_type in zip(values, self.argument_types, strict=True)
        ]

    def from_arguments(self, _builder: Any, values: Any) -> Any:
        return values

    def assign_names(self, *_: Any) -> None:
        pass


class _TargetContext(cpu.CPUContext):
    @global_compiler_lock
    def init(self) -> None:
        self.is32bit = self.address_size == 32
        self._internal_codegen = KernelCodegen(_TARGET_NAME)
        externals.c_math_functions.install(self)

    def load_additional_registries(self) -> None:
        for implementations in _import_implementations():
            self.install_registry(implementations)

    def get_arg_packer(self, argument_types: Any) -> _ArgumentPacker:
        return _ArgumentPacker([*map(self.get_value_type, argument_types)])

    def mangler(
        self, name: str, argument_types: Any, *, abi_tags: Any = (), uid: Any = None
    ) -> str:
        """Hash the argument types, which would make a symbol thousands of characters long."""
        digest = hashlib.sha256(repr((argument_types, abi_tags)).encode()).hexdigest()[:16]
        return str(super().mangler(name, (), abi_tags=[digest], uid=uid))

    def post_lowering(self, module: Any, library: Any) -> None:
        """Do not link numba's runtime."""

    def create_cpython_wrapper(self, library: Any, descriptor: Any, *_: Any, **__: Any) -> None:
        module = self.create_module("wrapper")
        WrapperBuilder(self, module, descriptor).emit_wrapper()
        library.add_ir_module(module)

    def get_executable(self, library: Any, descriptor: Any, environment: Any) -> Any:
        if descriptor.inline:
            return descriptor  # only a key: Python does not call the function
        return super().get_executable(library, descriptor, environment)


@cache
def _import_implementations() -> list[Any]:
    """Import numba's support for numbers, tuples and arrays, and return the separate registries."""
    from numba.core import optional  # noqa: F401
    from numba.cpython import (  # noqa: F401
        builtins,
        enumimpl,
        iterators,
        listobj,
        mathimpl,
        numbers,
        rangeobj,
        slicing,
        tupleobj,
    )
    from numba.np import arrayobj, npyimpl  # noqa: F401

    return [mathimpl.registry, npyimpl.registry]


class _TargetDescriptor(registry.CPUTarget):
    @cached_property
    def typing_context(self) -> _TypingContext:
        return _TypingContext()

    @cached_property
    def target_context(self) -> _TargetContext:
        return _TargetContext(self.typing_context, _TARGET_NAME)


class _InlineDispatcher(dispatcher.Dispatcher):
    """The specializations of a function that only compiled code calls."""

    targetdescr = _TargetDescriptor(_TARGET_NAME)

    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result


@cache
def _get_inline_dispatcher(function: Any) -> _InlineDispatcher:
    options = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}
    return _InlineDispatcher(function, {}, options, KernelCompiler)


class KernelDispatcher(dispatcher.Dispatcher):
    """The specializations of a function that Python calls. Other kernels inline it."""

    targetdescr = _InlineDispatcher.targetdescr

    def __init__(self, function: Any) -> None:
        super().__init__(function, {}, {**_OPTIONS, "nogil": True}, KernelCompiler)

    def __reduce__(self) -> Any:
        return self.py_func.__name__  # pickles by reference, like a function

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        return _get_inline_dispatcher(self.py_func).get_call_template(arguments, keywords)

    def get_overload(self, signature: Any) -> Any:
        return _get_inline_dispatcher(self.py_func).get_overload(signature)

    def compile(self, signature: Any) -> Any:
        with global_compiler_lock, target_extension.target_override(_TARGET_NAME):
            self.typingctx.memo.clear()
            is_collecting = gc.isenabled()
            gc.disable()  # compiling allocates many objects, and frees few
            try:
                return super().compile(signature)
            finally:
                if is_collecting:
                    gc.enable()


class _Target(target_extension.CPU):
    pass


target_extension.target_registry[_TARGET_NAME] = _Target
target_extension.dispatcher_registry[_Target] = _InlineDispatcher
target_extension.jit_registry[_Target] = lambda **_: _get_inline_dispatcher
