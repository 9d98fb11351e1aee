"""From a Python function to LLVM IR, by only those steps of numba that kernels need.

Kernels have no generators, closures, `with` blocks, array expressions or reference counts.
"""

import operator
from collections import Counter
from typing import Any

from numba import types
from numba.core import (
    analysis,
    cgutils,
    compiler,
    compiler_machinery,
    interpreter,
    ir,
    ir_utils,
    lowering,
    rewrites,
    ssa,
    transforms,
    typed_passes,
)


class _Lower(lowering.Lower):
    def _find_singly_assigned_variable(self) -> None:
        """Keep a variable in an LLVM register if its only assignment dominates all its uses.

        Numba does so only within a block, and would copy whole named tuples through the stack.
        """
        blocks = self.func_ir.blocks
        assignments = [
            (statement.target.name, label)
            for label, block in blocks.items()
            for statement in block.find_insts(ir.Assign)
        ]
        counts, definitions = Counter(name for name, _ in assignments), dict(assignments)
        names = {name for name in counts if counts[name] == 1} - analysis.must_use_alloca(blocks)
        dominators = analysis.compute_cfg_from_blocks(blocks).dominators()
        for label, used_names in analysis.compute_use_defs(blocks).usemap.items():
            # Blocks are lowered in the order of their labels.
            earlier = {other for other in dominators.get(label, ()) if other < label}
            names -= {name for name in used_names if definitions.get(name) not in earlier}
        self._singly_assigned_vars = names
        self._blk_local_varmap: dict[str, Any] = {}

    def lower_binop(self, result_type: Any, expression: Any, function: Any) -> Any:
        """Skip numba's search for an implementation with constant operands, except for `**`."""
        if function in (operator.pow, operator.ipow):
            return super().lower_binop(result_type, expression, function)
        context, signature = self.context, self.fndesc.calltypes[expression]
        operands = [*map(self._load_as, (expression.lhs, expression.rhs), signature.args)]
        function_type = context.typing_context.resolve_value_type(function)
        resolved = context.typing_context.resolve_function_type(function_type, signature.args, {})
        result = context.get_function(function_type, resolved)(self.builder, operands)
        return context.cast(self.builder, result, signature.return_type, result_type)

    def lower_getitem(
        self, result_type: Any, expression: Any, array: Any, index: Any, signature: Any
    ) -> Any:
        if (pointer := self._emit_element_pointer(array, index)) is None:
            return super().lower_getitem(result_type, expression, array, index, signature)
        array_type = self.typeof(array.name)
        element = self.context.unpack_value(self.builder, array_type.dtype, pointer)
        return self.context.cast(self.builder, element, array_type.dtype, result_type)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> None:
        if (pointer := self._emit_element_pointer(array, index)) is None:
            super().lower_setitem(array, index, value, signature)
        else:
            array_type = self.typeof(array.name)
            element = self._load_as(value, array_type.dtype)
            self.context.pack_value(self.builder, array_type.dtype, element, pointer)

    def _emit_element_pointer(self, array: Any, index: Any) -> Any:
        """Emit `&array[index]` for the most common types, and return None for the others.

        Numba's general indexing emits several times as many instructions.
        """
        builder, array_type = self.builder, self.typeof(array.name)
        is_vector = isinstance(array_type, types.Array) and array_type.ndim == 1
        is_signed = types.unliteral(self.typeof(index.name)) in types.signed_domain
        if not (is_vector and array_type.layout == "C" and array_type.aligned and is_signed):
            return None
        data, length = emit_array_members(
            self.context, builder, array_type, self.loadvar(array.name)
        )
        offset = self._load_as(index, types.intp)
        offset = builder.select(
            cgutils.is_neg_int(builder, offset), builder.add(offset, length), offset
        )
        if self.context.enable_boundscheck:
            cgutils.do_boundscheck(self.context, builder, offset, length)
        return builder.gep(data, [offset])

    def _load_as(self, variable: Any, target_type: Any) -> Any:
        value, value_type = self.loadvar(variable.name), self.typeof(variable.name)
        return self.context.cast(self.builder, value, value_type, target_type)


def emit_array_members(context: Any, builder: Any, array_type: Any, array: Any) -> tuple[Any, Any]:
    """Return the data pointer and the size of `array`, without copying it to the stack."""
    model = context.data_model_manager[array_type]
    return model.get(builder, array, "data"), model.get(builder, array, "nitems")


class _LoweringPass(typed_passes.NativeLowering):
    lowering_class = _Lower


def _build_ssa_form(state: Any) -> None:
    """Set `state.func_ir`, without the liveness analysis that numba repeats after each step."""
    function_ir = state.func_ir = interpreter.Interpreter(state.func_id).interpret(state.bc)
    blocks = function_ir.blocks = transforms.canonicalize_cfg(function_ir.blocks)
    analysis.rewrite_semantic_constants(function_ir, state.args)
    analysis.dead_branch_prune(function_ir, state.args)
    for rewrite_class in rewrites.rewrite_registry.rewrites["before-inference"]:
        rewrite = rewrite_class(state)
        for label in blocks:
            while rewrite.match(function_ir, blocks[label], None, None):
                blocks[label] = rewrite.apply()
    ssa.reconstruct_ssa(function_ir)
    function_ir._definitions = ir_utils.build_definitions(function_ir.blocks)


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _KernelPass(compiler_machinery.LoweringPass):
    _name = "ffmcli"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        _build_ssa_form(state)
        typed_passes.NopythonTypeInference().run_pass(state)
        typed_passes.PreLowerStripPhis()._strip_phi_nodes(state.func_ir)
        state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
        _LoweringPass().run_pass(state)
        typed_passes.NoPythonBackend().run_pass(state)
        return True


class KernelCompiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = compiler_machinery.PassManager("ffmcli")
        manager.add_pass(_KernelPass)
        manager.finalize()
        return [manager]
