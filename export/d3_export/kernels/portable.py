"""Kernels from elementary standard operators, at fixed shapes of rank 4 or less, for any ONNX runtime."""

import math
from collections.abc import Sequence
from operator import itemgetter

import numpy as np

from d3_export.graph import Graph, Value, tensor_type
from d3_export.kernels.base import CONVOLUTION_HISTORY, L2_EPSILON, Kernels
from d3_export.kernels.chunked_delta import chunked_delta_rule
from d3_export.kernels.masks import MASKED, build_key_bias
from d3_export.kernels.padded import PaddedKernels
from d3_export.kernels.products import Products
from d3_export.parameters import DeltaRule, Heads, Linear, Norm

PORTABLE_OPSET = 17


def _inverse_rms(graph: Graph, x: Value, epsilon: float) -> Value:
    mean_square = graph.op("ReduceMean", graph.op("Mul", x, x), axes=[-1])
    return graph.op("Reciprocal", graph.op("Sqrt", graph.op("Add", mean_square, graph.number(epsilon))))


class PortableProducts(Products):
    def normalise(self, x: Value, norm: Norm) -> Value:
        if norm.bias:
            return super().normalise(x, norm)
        graph = self.graph
        return graph.op("Mul", graph.op("Mul", x, _inverse_rms(graph, x, norm.epsilon)), graph.parameter(norm.weight))

    def in_fp32(self) -> Products:
        return self

    def multiply(self, x: Value, linears: Sequence[Linear]) -> list[Value]:
        weights = [linear.weight.derive("transposed", np.transpose, linear.weight.shape[::-1]) for linear in linears]
        products = [self.graph.op("MatMul", x, self.graph.parameter(weight)) for weight in weights]
        return [self.add_bias(*pair) for pair in zip(products, linears, strict=True)]


class _PortableKernels(Kernels):
    exact_type = np.float32
    key_bias: Value

    def silu(self, x: Value) -> Value:
        return self.graph.op("Mul", x, self.graph.op("Sigmoid", x))

    def gelu(self, x: Value, exact: bool) -> Value:
        graph = self.graph
        if exact:
            error = graph.op("Erf", graph.op("Div", x, graph.number(math.sqrt(2))))
            return graph.op("Mul", graph.op("Mul", x, graph.op("Add", error, graph.number(1))), graph.number(0.5))
        # (1 + tanh y) / 2 is the logistic function of 2y.
        slope = 2 * math.sqrt(2 / math.pi)
        square = graph.op("Mul", graph.op("Mul", x, x), graph.number(0.044715 * slope))
        return graph.op("Mul", x, graph.op("Sigmoid", graph.op("Mul", x, graph.op("Add", square, graph.number(slope)))))

    def repeat_heads(self, x: Value, heads: int, wanted: int) -> Value:
        if heads == wanted:
            return x
        graph, x = self.graph, self.graph.reshape(x, 0, 0, heads, -1)
        return graph.reshape(graph.op("Concat", *[x] * (wanted // heads), axis=3), 0, 0, -1)

    def rotate(self, x: Value, rotation: tuple[Value, Value], heads: int, size: int, rotated: int) -> Value:
        graph = self.graph
        cos, sin = (graph.reshape(part, 0, 0, 1, -1) for part in rotation)
        sizes = [rotated // 2, rotated // 2] + [size - rotated] * (size > rotated)
        a, b, *rest = graph.split(graph.reshape(x, 0, 0, heads, size), sizes)
        first = graph.op("Sub", graph.op("Mul", a, cos), graph.op("Mul", b, sin))
        second = graph.op("Add", graph.op("Mul", b, cos), graph.op("Mul", a, sin))
        return graph.reshape(graph.op("Concat", first, second, *rest, axis=3), 0, 0, -1)

    def masked_attention(self, query: Value, key: Value, value: Value, heads: Heads, bias: Value) -> Value:
        """`bias` is added to scores of [1, heads, queries, keys]."""
        graph = self.graph

        def by_head(x: Value, count: int) -> Value:
            return graph.op("Transpose", graph.reshape(x, 0, 0, count, heads.size), perm=[0, 2, 1, 3])

        query = graph.op("Mul", by_head(query, heads.queries), graph.number(heads.size**-0.5))
        key, value = (by_head(self.repeat_heads(x, heads.keys, heads.queries), heads.queries) for x in (key, value))
        scores = graph.op("MatMul", query, graph.op("Transpose", key, perm=[0, 1, 3, 2]))
        mixed = graph.op("MatMul", graph.op("Softmax", graph.op("Add", scores, bias), axis=-1), value)
        return graph.reshape(graph.op("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, -1)


class PortableVisionKernels(_PortableKernels):
    def __init__(self, products: Products, patches: int) -> None:
        super().__init__(products)
        with self.graph.scope("input"):
            self.key_bias = build_key_bias(self.graph, self.graph.input("mask", tensor_type(np.float32, [1, patches])))

    def attend(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        return self.masked_attention(query, key, value, heads, self.key_bias)


class PortableDecoderKernels(_PortableKernels, PaddedKernels):
    def attend(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        return self.masked_attention(query, key, value, heads, self.attention_bias)

    def build_causal_bias(self) -> Value:
        shape = (self.length, self.length)
        return self.graph.weight(f"causal_{self.length}", shape, lambda: np.triu(np.full(shape, MASKED, np.float32), 1))

    def attend_last(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        return self.masked_attention(query, key, value, heads, self.key_bias)

    def convolve(self, rule: DeltaRule, qkv: Value, has_history: bool) -> Value:
        graph, total = self.graph, ""
        padded = graph.op("Pad", qkv, graph.constant([0, CONVOLUTION_HISTORY, 0, 0, 0, 0]))
        for tap in range(CONVOLUTION_HISTORY + 1):
            weight = rule.convolution.derive(f"tap{tap}", itemgetter(np.s_[:, 0, tap]), rule.convolution.shape[:1])
            bounds = (graph.constant([tap]), graph.constant([tap + self.length]), graph.constant([1]))
            term = graph.op("Mul", graph.op("Slice", padded, *bounds), graph.parameter(weight))
            total = graph.op("Add", total, term) if total else term
        return self.silu(total)

    def unit_length(self, x: Value, size: int) -> Value:
        graph = self.graph
        return graph.op("Mul", x, graph.op("Mul", _inverse_rms(graph, x, L2_EPSILON / size), graph.number(size**-0.5)))

    def recur(self, rule: DeltaRule, convolved: Value, decay: Value, beta: Value, state: Value = "") -> list[Value]:
        *pair, value = self.delta_heads(rule, convolved)
        query, key = (self.repeat_heads(x, rule.key_heads, rule.value_heads) for x in pair)
        return [chunked_delta_rule(self.graph, rule, self.length, query, key, value, decay, beta)]
