"""The function through which Python calls a kernel.

Numba's wrapper copies every member of every array through registers, and for a small kernel takes
longer to compile than the kernel. This one unboxes the arguments into one struct on the stack.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils


class WrapperBuilder:
    def __init__(self, context: Any, module: Any, descriptor: Any) -> None:
        self._context, self._descriptor = context, descriptor
        pointer = context.get_value_type(types.pyobject)
        function_type = ir.FunctionType(pointer, [pointer] * 3)  # closure, arguments, keywords
        self._function = ir.Function(module, function_type, descriptor.llvm_cpython_wrapper_name)
        self._builder = ir.IRBuilder(self._function.append_basic_block())
        self._api = context.get_python_api(self._builder)
        self._error_block = self._function.append_basic_block()

    def emit_wrapper(self) -> None:
        context, builder, api = self._context, self._builder, self._api
        return_type, argument_types = self._descriptor.restype, self._descriptor.argtypes
        tuple_type = types.BaseTuple.from_types(argument_types)
        storage = builder.alloca(context.get_value_type(tuple_type))
        self._emit_unboxing(tuple_type, self._function.args[1], storage)
        arguments = [
            builder.load(cgutils.gep_inbounds(builder, storage, 0, index))
            for index in range(len(argument_types))
        ]
        thread_state = api.save_thread()
        kernel = context.declare_function(builder.module, self._descriptor)
        status, result = context.call_conv.call_function(
            builder, kernel, return_type, argument_types, arguments
        )
        api.restore_thread(thread_state)
        with builder.if_then(status.is_error, likely=False):
            context.call_conv.raise_error(builder, api, status)
            builder.ret(api.get_null_object())
        with builder.if_then(status.is_none):
            api.return_none()
        is_optional = isinstance(return_type, types.Optional)
        builder.ret(api.from_native_value(return_type.type if is_optional else return_type, result))

        builder.position_at_end(self._error_block)
        api.err_set_string("PyExc_TypeError", f"{self._descriptor.qualname} takes other types")
        builder.ret(api.get_null_object())

    def _emit_unboxing(self, value_type: Any, python_object: Any, storage: Any) -> None:
        """Emit the conversion of a tuple, an array or a scalar into the memory at `storage`."""
        builder, api = self._builder, self._api
        if isinstance(value_type, types.BaseTuple):
            self._emit_check(api.tuple_size(python_object), len(value_type))
            for index, member_type in enumerate(value_type):
                member_storage = cgutils.gep_inbounds(builder, storage, 0, index)
                member = api.tuple_getitem(python_object, index)
                self._emit_unboxing(member_type, member, member_storage)
        elif isinstance(value_type, types.Array):
            address = builder.bitcast(storage, api.voidptr)
            self._emit_check(api.numba_array_adaptor(python_object, address), 0)
            index = self._context.data_model_manager[value_type].get_field_position("itemsize")
            item_size = builder.load(cgutils.gep_inbounds(builder, storage, 0, index))
            item_type = self._context.get_data_type(value_type.dtype)
            self._emit_check(item_size, self._context.get_abi_sizeof(item_type))
        else:
            native = api.to_native_value(value_type, python_object)
            assert native.cleanup is None, f"a kernel cannot take {value_type}"
            self._emit_check(native.is_error, 0)
            builder.store(native.value, storage)

    def _emit_check(self, value: Any, expected: int) -> None:
        """Emit a branch that raises TypeError unless `value` equals `expected`."""
        builder, next_block = self._builder, self._function.append_basic_block()
        is_expected = builder.icmp_signed("==", value, value.type(expected))
        builder.cbranch(is_expected, next_block, self._error_block)
        builder.position_at_end(next_block)
