"""A builder of ONNX graphs whose tensors support NumPy's arithmetic."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ffmcli.config.messages import quote_text
from ffmcli.errors import ModelFileError

OUTPUT_NAME = "prediction"
_ML_DOMAIN = "ai.onnx.ml"
_OPSETS, _IR_VERSION = {"": 20, _ML_DOMAIN: 4}, 9  # the first that can split and match strings


def make_unsupported_error(operation: str, remedy: str) -> ModelFileError:
    return ModelFileError(
        f"ONNX has no way to {operation}. {remedy}, or convert the table to sparse rows, and "
        "train and export a model of those."
    )


class GraphBuilder:
    def __init__(self) -> None:
        from onnx import helper, numpy_helper  # an optional dependency

        self._helper, self._to_proto = helper, numpy_helper.from_array
        self._nodes, self._inputs, self._constants = list[Any](), list[Any](), list[Any]()
        self._names = (f"ffmcli:{index}" for index in itertools.count())
        self._small_constants: dict[Any, Tensor] = {}
        self.byte_count = 0  # an estimate of the file size

    def get_onnx_type(self, dtype: Any) -> int:
        return self._helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def add_input(
        self, name: str, dtype: Any, description: str, shape: Sequence[str] = ("N",)
    ) -> "Tensor":
        if name == OUTPUT_NAME:
            raise ModelFileError(f"ONNX's output is named {quote_text(name)}; rename that column.")
        onnx_type = self.get_onnx_type(dtype)
        self._inputs.append(
            self._helper.make_tensor_value_info(name, onnx_type, shape, description)
        )
        return Tensor(self, name, dtype)

    def add_constant(self, content: Any, dtype: Any = None) -> "Tensor":
        array = np.asarray(content, dtype)
        key = (array.dtype, array.shape, repr(array.tolist())) if array.size < 5 else None
        if key not in self._small_constants:
            tensor = Tensor(self, next(self._names), array.dtype)
            self._constants.append(self._to_proto(array, tensor.name))
            self.byte_count += array.nbytes
            if key is None:
                return tensor
            self._small_constants[key] = tensor
        return self._small_constants[key]

    def add_node(
        self, operator: str, inputs: Sequence["Tensor"], dtype: Any, **attributes: Any
    ) -> "Tensor":
        outputs = [next(self._names) for _ in range(1 + (operator == "StringSplit"))]
        for name, attribute in attributes.items():
            if isinstance(attribute, np.ndarray):
                attributes[name] = self._to_proto(attribute)
                self.byte_count += attributes[name].ByteSize()
        domain = _ML_DOMAIN if operator == "LabelEncoder" else ""
        names = [tensor.name for tensor in inputs]
        self._nodes.append(
            self._helper.make_node(operator, names, outputs, domain=domain, **attributes)
        )
        return Tensor(self, outputs[0], dtype)

    def add_branch(
        self, condition: "Tensor", build: Callable[[], "Tensor"], default: "Tensor"
    ) -> "Tensor":
        """Return the result of `build` if `condition` holds, or else `default`, lazily."""
        branches, onnx_type = {}, self.get_onnx_type(default.dtype)
        for name, build_branch in ("then_branch", build), ("else_branch", lambda: default):
            outer_nodes, self._nodes = self._nodes, []
            result = build_branch().apply("Identity")
            output = self._helper.make_tensor_value_info(result.name, onnx_type, None)
            branches[name] = self._helper.make_graph(self._nodes, result.name, [], [output])
            self._nodes = outer_nodes
        return self.add_node("If", [condition], default.dtype, **branches)

    def serialize_model(self, result: "Tensor", title: str, version: str) -> bytes:
        helper = self._helper
        nodes = [*self._nodes, helper.make_node("Identity", [result.name], [OUTPUT_NAME])]
        output = helper.make_tensor_value_info(OUTPUT_NAME, self.get_onnx_type(result.dtype), ["N"])
        return helper.make_model(
            helper.make_graph(nodes, title, self._inputs, [output], self._constants),
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid(*pair) for pair in _OPSETS.items()],
            producer_name="ffmcli",
            producer_version=version,
        ).SerializeToString()


def _make_operator(
    name: str, dtype: Any = None, is_reflected: bool = False
) -> Callable[..., "Tensor"]:
    def apply_operator(self: "Tensor", *operands: Any) -> "Tensor":
        inputs = [self, *map(self.to_tensor, operands)]
        return self.graph.add_node(name, inputs[:: -1 if is_reflected else 1], dtype or self.dtype)

    return apply_operator


class Tensor:
    """A tensor in a graph. An operand that is a number or an array is cast to its dtype."""

    def __init__(self, graph: GraphBuilder, name: str, dtype: Any) -> None:
        self.graph, self.name, self.dtype = graph, name, np.dtype(dtype)

    __add__ = __radd__ = _make_operator("Add")
    __mul__ = __rmul__ = _make_operator("Mul")
    __sub__, __rsub__ = _make_operator("Sub"), _make_operator("Sub", is_reflected=True)
    __truediv__, __rtruediv__ = _make_operator("Div"), _make_operator("Div", is_reflected=True)
    __neg__, __matmul__ = _make_operator("Neg"), _make_operator("MatMul")
    __and__, __or__, __invert__ = _make_operator("And"), _make_operator("Or"), _make_operator("Not")
    __lt__, __gt__ = _make_operator("Less", bool), _make_operator("Greater", bool)
    __le__, __ge__ = _make_operator("LessOrEqual", bool), _make_operator("GreaterOrEqual", bool)
    equals = _make_operator("Equal", bool)

    def __floordiv__(self, divisor: int) -> "Tensor":
        if self.dtype.kind == "f":
            return (self / divisor).apply("Floor")
        return (self - self % divisor) / divisor

    def __mod__(self, divisor: int) -> "Tensor":
        is_float = self.dtype.kind == "f"
        return self - self // divisor * divisor if is_float else self.apply("Mod", divisor)

    def __array_ufunc__(self, ufunc: Any, _method: str, first: Any, *operands: Any) -> "Tensor":
        return _UFUNCS[ufunc.__name__](self.to_tensor(first), *operands)

    def to_tensor(self, value: Any) -> "Tensor":
        """Return `value` if it is a tensor, or else a constant with this tensor's dtype."""
        return value if isinstance(value, Tensor) else self.graph.add_constant(value, self.dtype)

    def apply(
        self, operator: str, *operands: Any, dtype: Any = None, **attributes: Any
    ) -> "Tensor":
        inputs = [self, *map(self.to_tensor, operands)]
        return self.graph.add_node(operator, inputs, dtype or self.dtype, **attributes)

    def astype(self, dtype: Any) -> "Tensor":
        onnx_type = self.graph.get_onnx_type(dtype)
        return self if self.dtype == dtype else self.apply("Cast", dtype=dtype, to=onnx_type)

    def sum(self, axis: int | Sequence[int], keepdims: bool = False) -> "Tensor":
        """Sum over `axis`, which must not be negative: old runtimes skip -1 in an empty batch."""
        return self.apply("ReduceSum", self._add_integers(axis), keepdims=int(keepdims))

    def expand_dims(self, axis: int = -1) -> "Tensor":
        return self.apply("Unsqueeze", self._add_integers(axis))

    def reshape(self, *shape: int) -> "Tensor":
        """Reshape the tensor. A 0 in `shape` keeps the size of that axis."""
        return self.apply("Reshape", self._add_integers(shape))

    def broadcast_like(self, other: "Tensor") -> "Tensor":
        return self.apply("Expand", other.apply("Shape", dtype=np.int64))

    def take_column(self, index: int | np.ndarray) -> "Tensor":
        """Return `self[..., index]`."""
        return self.apply("Gather", self.graph.add_constant(index, np.int64), axis=-1)

    def index_into(self, table: Any, dtype: Any = None) -> "Tensor":
        """Return `table[self]`. As in NumPy, the index -1 selects the last row."""
        return self.graph.add_constant(table, dtype).apply("Gather", self)

    def map_keys(self, keys: Any, values: Any) -> "Tensor":
        """Map each element from `keys` to the integer `values`, or to -1 if it is not a key."""
        if not len(keys):
            return self.graph.add_constant(-1, np.int64).broadcast_like(self)
        return self.apply(
            "LabelEncoder",
            dtype=np.int64,
            keys_tensor=np.asarray(keys, self.dtype),
            values_tensor=np.asarray(values, np.int64),
            default_tensor=np.array([-1], np.int64),
        )

    def search_sorted(self, bounds: np.ndarray) -> "Tensor":
        """Return, for each element of a matrix, the number of `bounds` that do not exceed it."""
        return (self.expand_dims() >= np.append(bounds, np.nan)).astype(np.int64).sum(2)

    def _add_integers(self, integers: int | Sequence[int]) -> "Tensor":
        return self.graph.add_constant(np.atleast_1d(integers), np.int64)


def where(condition: Any, if_true: Any, if_false: Any) -> Tensor:
    """Select elements like `np.where`. At least one of the two choices must be a Tensor."""
    typed = if_true if isinstance(if_true, Tensor) else if_false
    choices = map(typed.to_tensor, (if_true, if_false))
    return condition.apply("Where", *choices, dtype=typed.dtype)


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate `tensors` along the last axis."""
    return tensors[0].apply("Concat", *tensors[1:], axis=-1)


def find_tuples(columns: Sequence[Tensor], known: np.ndarray) -> Tensor:
    """Return the index of each row's tuple among the distinct columns of `known`, or -1.

    All elements are non-negative integers. They are combined in pairs, so that no key overflows.
    """
    codes, known_codes = columns[0], known[0]
    for column, known_row in zip(columns[1:], known[1:], strict=True):
        size = int(known_row.max(initial=0)) + 2
        keys, known_codes = np.unique(known_codes * size + known_row, return_inverse=True)
        codes = (codes * size + column.apply("Min", size - 1)).map_keys(keys, np.arange(len(keys)))
    return codes.index_into(np.append(np.argsort(known_codes), -1))


_UFUNCS: dict[str, Callable[..., Tensor]] = {
    **{name.lower(): _make_operator(name) for name in ("Sign", "Exp", "Log", "Sqrt")},
    "absolute": _make_operator("Abs"),
    "add": _make_operator("Add"),
    "multiply": _make_operator("Mul"),
    "minimum": _make_operator("Min"),
    "maximum": _make_operator("Max"),
    "isnan": _make_operator("IsNaN", bool),
    "log1p": lambda tensor: (tensor + 1).apply("Log"),
    "copysign": lambda magnitude, sign: where(sign < 0, -magnitude, magnitude),
}
