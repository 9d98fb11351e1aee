"""From LLVM IR to machine code, with one optimization for each kernel."""

from itertools import accumulate
from typing import Any

from llvmlite import binding
from numba.core import cgutils, codegen, config

# The levels of the x86-64 psABI, each with the LLVM features that it adds to the previous one.
_LEVELS = {
    "x86-64-v2": "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3",
    "x86-64-v3": "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave",
    "x86-64-v4": "+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl",
}
_WRAPPER_PREFIX = "_ZN7cpython"  # of the mangled name of the function that Python calls


def select_instruction_set(host_features: str) -> tuple[str, str]:
    """Return LLVM's processor name and features for the highest level within `host_features`.

    `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` override the selection.
    """
    levels = dict(zip(_LEVELS, accumulate(_LEVELS.values(), "{},{}".format), strict=True))
    name = "generic"
    for level, features in levels.items():
        if {*features.split(",")} <= {*host_features.split(",")}:
            name = level
    name = config.CPU_NAME or name
    return name, levels.get(name, "") if config.CPU_FEATURES is None else config.CPU_FEATURES


def _is_inlined(function: Any) -> bool:
    return not (function.is_declaration or function.name.startswith(_WRAPPER_PREFIX))


class _Library(codegen.JITCodeLibrary):
    """The IR of one function. Only the library of a kernel is optimized and emitted.

    Numba would optimize and emit every function, and then optimize it again in each caller.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._callees: dict[_Library, None] = {}  # direct and indirect, as an ordered set

    def add_ir_module(self, module: Any) -> None:
        for function in filter(_is_inlined, module.functions):
            function.attributes.add("alwaysinline")
        self._final_module.link_in(binding.parse_assembly(cgutils.normalize_ir_text(str(module))))

    def add_linking_library(self, library: "_Library") -> None:
        self._callees |= {library: None, **library._callees}

    def finalize(self) -> None:
        self._codegen._check_llvm_bugs()
        module = self._final_module
        for callee in self._callees:
            module.link_in(callee._final_module, preserve=True)
        for function in filter(_is_inlined, module.functions):
            function.linkage = "internal"
        module.verify()
        self._optimize_final_module()
        self._finalize_final_module()

    def _optimize_final_module(self) -> None:
        passes = self._codegen._module_pass_manager()
        manager, *builder = passes if isinstance(passes, tuple) else (passes,)  # numba 0.61
        manager.run(self._final_module, *builder)


class KernelCodegen(codegen.JITCPUCodegen):
    """Emits code for an instruction set, so that processors of different models share the cache."""

    _library_class = _Library

    def __init__(self, name: str) -> None:
        self._cpu_name, self._features = select_instruction_set(codegen.get_host_cpu_features())
        super().__init__(name)

    def _get_host_cpu_name(self) -> str:
        return self._cpu_name

    def _get_host_cpu_features(self) -> str:
        return self._features
