"""Builds an ONNX graph node by node. A value is its name; names are paths such as `layers.3/mlp/Mul_2`."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper, numpy_helper

from d3_export.parameters import Parameter
from d3_export.weights_file import WEIGHTS_FILE, Slot, WeightsFile

Value = str
Carried = tuple[Value, onnx.TypeProto]  # a loop variable's first value, and its type
Dimensions = Sequence[int | str]
MICROSOFT = "com.microsoft"


def tensor_type(dtype: DTypeLike, shape: Dimensions | None = None) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(element_type(dtype), shape)


def sequence_type(dtype: DTypeLike, shape: Dimensions | None = None) -> onnx.TypeProto:
    return helper.make_sequence_type_proto(tensor_type(dtype, shape))


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    def __init__(self, name: str, weights: WeightsFile, opset: int = 23) -> None:
        self.name = name
        self.weights = weights
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self._opsets = {"": opset}
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: dict[str, onnx.TensorProto] = {}
        self._local: list[onnx.TensorProto] | None = None
        self._constants: dict[tuple[Any, ...], Value] = {}
        self._path: list[str] = []
        self._uses: Counter[str] = Counter()

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        self._path.append(name)
        yield
        self._path.pop()

    @property
    def outermost_scope(self) -> str:
        return self._path[0]

    def input(self, name: str, type_: onnx.TypeProto) -> Value:
        self.inputs.append(helper.make_value_info(name, type_))
        return name

    def optional_input(self, name: str, default: NDArray[Any]) -> Value:
        if name not in self._initializers:
            self._initializers[name] = numpy_helper.from_array(
                default, self.input(name, tensor_type(default.dtype, default.shape))
            )
        return name

    def output(self, name: str, value: Value, type_: onnx.TypeProto, *, is_extra: bool = False) -> Value:
        """Extra outputs come last. Later nodes must read the value by the returned name, or it would be copied."""
        node = self._fresh_name("Identity") if is_extra else f"output/{name}"
        self._nodes.append(helper.make_node("Identity", [value], [name], name=node))
        self.outputs.insert(len(self.outputs) * is_extra, helper.make_value_info(name, type_))
        return name

    def op(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        return self.multi_op(op_type, 1, *inputs, **attributes)[0]

    def multi_op(self, op_type: str, outputs: int, *inputs: Value, **attributes: Any) -> list[Value]:
        """`op_type` carries its domain, if it has one: `com.microsoft.QuickGelu`."""
        domain, _, op_type = op_type.rpartition(".")
        self._opsets.setdefault(domain, 1)
        name = self._fresh_name(op_type)
        results = [f"{name}:{index}" for index in range(outputs)]
        self._nodes.append(helper.make_node(op_type, inputs, results, name=name, domain=domain or None, **attributes))
        return results

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Value:
        array = np.asarray(values, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = self._constants[key] = f"constant_{len(self._constants)}"
            self._initializers[name] = numpy_helper.from_array(array, name)
        return self._constants[key]

    def number(self, values: ArrayLike) -> Value:
        return self.constant(values, np.float32)

    def parameter(self, parameter: Parameter) -> Value:
        return self.weight(parameter.name, parameter.shape, parameter.read)

    def local_parameter(self, parameter: Parameter) -> Value:
        """Stored in the subgraph being built, if any: ONNX Runtime's layout optimiser ignores outer weights."""
        if self._local is None:
            return self.parameter(parameter)
        self._local.append(numpy_helper.from_array(parameter.read().reshape(parameter.shape), parameter.name))
        return parameter.name

    def weight(self, name: str, shape: tuple[int, ...], make: Callable[[], NDArray[Any]]) -> Value:
        return self.stored(name, self.weights.store(name, shape, lambda: [make()]))

    def stored(self, name: str, slot: Slot) -> Value:
        tensor = onnx.TensorProto(name=name, dims=slot.shape, data_type=element_type(slot.dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        length = math.prod(slot.shape) * slot.dtype.itemsize
        for key, value in (("location", WEIGHTS_FILE), ("offset", slot.offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
        self._initializers[name] = tensor
        return name

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.op("Reshape", x, self.constant(shape))

    def split(self, x: Value, sizes: Sequence[int], axis: int = -1) -> list[Value]:
        return self.multi_op("Split", len(sizes), x, self.constant(sizes), axis=axis)

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        return self.op("Cast", x, to=element_type(dtype))

    def length(self, x: Value, axis: int) -> Value:
        """The size of an axis, as a tensor of shape [1]."""
        return self.op("Shape", x, start=axis, end=axis + 1)

    def branch(self, condition: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
        def build(name: str, make: Callable[[], Value]) -> onnx.GraphProto:
            return self._subgraph(name, [], [tensor_type(np.float32)], lambda: [make()])

        return self.op("If", condition, then_branch=build("then", if_true), else_branch=build("else", if_false))

    def join_over(self, count: Value, step: Callable[..., Sequence[Value]], *carried: Carried) -> Value:
        """A loop whose steps' results are joined along the token axis."""
        return self.add_loop(count, step, *carried)[0]

    def add_loop(self, count: Value, step: Callable[..., Sequence[Value]], *carried: Carried) -> list[Value]:
        """Returns the steps' results joined along the token axis, then the final carried values.

        `step(index, *carried)` returns its result, then the carried values for the next step.
        """

        def body(index: Value, proceed: Value, results: Value, *values: Value) -> list[Value]:
            result, *following = step(index, *values)
            return [self.op("Identity", proceed), self.op("SequenceInsert", results, result), *following]

        types = [tensor_type(np.bool_, []), sequence_type(np.float32), *(type_ for _, type_ in carried)]
        subgraph = self._subgraph("loop", [tensor_type(np.int64, []), *types], types, body)
        initial = (self.constant(True, np.bool_), self.op("SequenceEmpty"), *(value for value, _ in carried))
        results, *final = self.multi_op("Loop", 1 + len(carried), self.reshape(count), *initial, body=subgraph)
        return [self.op("ConcatFromSequence", results, axis=1), *final]

    def model(self) -> onnx.ModelProto:
        graph = helper.make_graph(self._nodes, self.name, self.inputs, self.outputs, list(self._initializers.values()))
        opsets = [helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        ir_version = 8 if self._opsets[""] <= 18 else 10  # onnx's own default is too new for runtimes to load
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name="d3-decide")

    def _fresh_name(self, kind: str) -> str:
        stem = "/".join([*self._path, kind])
        self._uses[stem] += 1
        return f"{stem}_{self._uses[stem]}"

    def _subgraph(
        self,
        kind: str,
        input_types: Sequence[onnx.TypeProto],
        output_types: Sequence[onnx.TypeProto],
        build: Callable[..., Sequence[Value]],
    ) -> onnx.GraphProto:
        name = self._fresh_name(kind)
        inputs = [helper.make_value_info(f"{name}:in{index}", type_) for index, type_ in enumerate(input_types)]
        outer, self._nodes, self._local = (self._nodes, self._local), [], []
        results = build(*(value.name for value in inputs))
        outputs = [helper.make_value_info(*pair) for pair in zip(results, output_types, strict=True)]
        subgraph = helper.make_graph(self._nodes, name, inputs, outputs, self._local)
        self._nodes, self._local = outer
        return subgraph
