"""Turns a fixed-shape ONNX graph into ncnn layers, node by node.

ncnn has no batch axis, and lines up operands of unlike rank by their outer axes. So each layer gets all its operands at
one rank: the lowest that holds them without their leading axes of 1, and at least 2. A reshape costs nothing until a
layer needs the new shape.
"""

import math
from collections.abc import Sequence
from itertools import permutations
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper, shape_inference

from d3_export.errors import ExportError
from d3_export.graph import Value
from d3_export.ncnn.net_files import Blob, NetWriter, Settings, size_settings
from d3_export.safetensors import Shape
from d3_export.weights_file import DeferredWeights

# ncnn's numbers for an operation, and for the same with its operands swapped.
_BINARY = {"Add": (0, 0), "Sub": (1, 7), "Mul": (2, 2), "Div": (3, 8), "Max": (4, 4), "Min": (5, 5)}
_UNARY = {"Exp": 7, "Log": 8, "Sin": 9, "Cos": 10}
_NO_OPS = ("Reshape", "Identity", "Cast")  # every blob is fp32, and `_view` reshapes it when it is read
_NO_BIAS, _BIAS_BY_COLUMN = -1, 4


class Translator:
    def __init__(self, model: onnx.ModelProto, weights: DeferredWeights, net: NetWriter) -> None:
        self._graph = graph = shape_inference.infer_shapes(model, strict_mode=True).graph
        self._weights, self._net = weights, net
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._shapes: dict[Value, Shape] = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            self._shapes[value.name] = tuple(size.dim_value for size in value.type.tensor_type.shape.dim)
        self._blobs: dict[Value, Blob] = {}
        self._views: dict[tuple[str, Shape], Blob] = {}
        # ncnn treats a blob that nothing reads as an output, so unused values are left out.
        self._needed = {value.name for value in graph.output}
        for node in reversed(graph.node):
            if self._needed.intersection(node.output):
                self._needed.update(node.input)

    def translate(self) -> tuple[dict[str, Shape], dict[str, Shape]]:
        """Returns the shapes of the input blobs and of the output blobs, by name."""
        inputs, outputs = (
            {value.name: self._shape(value.name, self._rank(value.name)) for value in values}
            for values in (self._graph.input, self._graph.output)
        )
        for name, shape in inputs.items():
            self._blobs[name] = self._net.layer("Input", [], shape, size_settings(shape), name)
        for node in self._graph.node:
            for output in node.output:
                if output in self._needed:
                    self._blobs[output] = self._translate(node, output)
        for name, shape in outputs.items():
            self._net.layer("Reshape", [self._blobs[name]], shape, size_settings(shape), name)
        return inputs, outputs

    def _translate(self, node: NodeProto, output: Value) -> Blob:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        x, *rest = node.input
        rank = self._rank(x, output)

        def layer(kind: str, settings: Settings, operands: Sequence[Value] = (x,)) -> Blob:
            return self._layer(kind, operands, output, settings)

        def from_end(axis: int) -> int:
            """The axis counted from the end, so that dropping leading axes does not change it."""
            return axis if axis < 0 else axis - len(self._shapes[x])

        def crop(axis: int, start: int) -> Blob:
            if self._shapes[x] == self._shapes[output]:
                return self._blobs[x]
            return layer("Crop", {9: [start], 10: [start + self._shapes[output][axis]], 11: [rank + from_end(axis)]})

        match node.op_type:
            case kind if kind in _NO_OPS:
                return self._blobs[x]
            case kind if kind in _UNARY:
                return layer("UnaryOp", {0: _UNARY[kind]})
            case kind if kind in _BINARY:
                for code, (tensor, other) in zip(_BINARY[kind], permutations(node.input), strict=True):
                    if other in self._constants and not self._shapes[other]:
                        return layer("BinaryOp", {0: code, 1: 1, 2: float(self._read(other))}, [tensor])
                return layer("BinaryOp", {0: _BINARY[kind][0]}, node.input)
            case "Sigmoid" | "Swish":
                return layer(node.op_type, {})
            case "Gelu":
                return layer("GELU", {0: int(attributes["approximate"] == b"tanh")})
            case "Softmax":
                return layer("Softmax", {0: rank + from_end(attributes["axis"]), 1: 1})
            case "RMSNormalization" | "LayerNormalization":
                kind = node.op_type.removesuffix("alization")
                return self._weighted(layer(kind, {0: self._shapes[x][-1], 1: attributes["epsilon"], 2: 1}), rest)
            case "Gemm":
                (columns, depth), bias = self._shapes[rest[0]], _BIAS_BY_COLUMN if rest[1:] else _NO_BIAS
                product = layer("Gemm", {3: attributes["transB"], 5: 1, 6: 1, 8: columns, 9: depth, 10: bias})
                return self._weighted(product, rest, tagged=True)
            case "MatMul":
                return layer("MatMul", {}, node.input)
            case "Transpose":
                return self._transpose(x, attributes["perm"])
            case "Concat":
                return layer("Concat", {0: rank + from_end(attributes["axis"])}, node.input) if rest else self._blobs[x]
            case "Split":
                return crop(attributes["axis"], int(self._read(rest[0])[: list(node.output).index(output)].sum()))
            case "Slice":
                start, _, axis = (int(self._read(bound).item()) for bound in rest)
                return crop(axis, start)
            case "Pad":
                (*_, top, left), (*_, bottom, right) = self._read(rest[0]).reshape(2, -1).tolist()
                return layer("Padding", {0: top, 1: bottom, 2: left, 3: right})
        raise ExportError(f"{node.name} has no ncnn layer")

    def _layer(self, kind: str, operands: Sequence[Value], output: Value, settings: Settings) -> Blob:
        rank = self._rank(*operands, output)
        blobs = [self._view(operand, self._shape(operand, rank)) for operand in operands]
        return self._net.layer(kind, blobs, self._shape(output, rank), settings)

    def _weighted(self, blob: Blob, weights: Sequence[Value], tagged: bool = False) -> Blob:
        for weight in weights:
            self._net.store(self._read(weight), tagged)
        return blob

    def _transpose(self, x: Value, order: Sequence[int]) -> Blob:
        shape = self._shapes[x]
        moved = [axis for axis in order if shape[axis] > 1]
        kept = sorted(moved)
        if moved == kept:
            return self._blobs[x]
        number = list(permutations(kept)).index(tuple(moved))  # ncnn numbers the orders lexicographically
        blob = self._view(x, tuple(shape[axis] for axis in kept))
        return self._net.layer("Permute", [blob], tuple(shape[axis] for axis in moved), {0: number})

    def _view(self, value: Value, shape: Shape) -> Blob:
        """The value as a blob of this shape."""
        blob = self._blobs.get(value)
        if blob and blob.shape == shape:
            return blob
        key = (blob.name if blob else value, shape)
        if key not in self._views:
            if blob:
                self._views[key] = self._net.layer("Reshape", [blob], shape, size_settings(shape))
            else:
                self._views[key] = self._weighted(
                    self._net.layer("MemoryData", [], shape, size_settings(shape)), [value]
                )
        return self._views[key]

    def _read(self, constant: Value) -> NDArray[Any]:
        if constant in self._weights.readers:
            (values,) = self._weights.readers[constant]()
            return values
        return numpy_helper.to_array(self._constants[constant])

    def _rank(self, *values: Value) -> int:
        shapes = [self._shapes[value] for value in values]
        return next(rank for rank in (2, 3, 4) if all(math.prod(shape[:-rank]) == 1 for shape in shapes))

    def _shape(self, value: Value, rank: int) -> Shape:
        return ((1,) * rank + self._shapes[value])[-rank:]
