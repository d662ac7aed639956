"""8-bit products, with one scale for each token and one for each output channel.

Activations are mixed in blocks before they are rounded, and the weights undo that: quantise.py has the method.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from d3_export.graph import MICROSOFT, Graph, Value, tensor_type
from d3_export.kernels.products import Products
from d3_export.parameters import Heads, Linear, Norm, Parameter
from d3_export.quantise import LEAST_PEAK, LEVELS, Moment, Quantised, block_size, hadamard, quantise

_ALWAYS_FLOAT = (".v_proj",)  # 1% of the arithmetic, and on trained weights a quarter of the error
_QUIETEST_CHANNEL = 0.01  # of the mean power; bounds how far a channel of queries or keys is scaled
_SAFE_LEVELS = 63  # 7-bit activations; with 8 bits, a processor without VNNI overflows its 16-bit sums


class Int8Products(Products):
    def __init__(
        self, graph: Graph, float_projections: Sequence[str], moment_of: Callable[[str], Moment], signs: int = 0
    ) -> None:
        """A matrix stays in fp32 if its name holds one of `float_projections`. `moment_of` describes its inputs."""
        super().__init__(graph)
        self._float_projections, self._moment_of, self._signs = (*_ALWAYS_FLOAT, *float_projections), moment_of, signs

    def multiply(self, x: Value, linears: Sequence[Linear]) -> list[Value]:
        results, rounded = {}, [linear for linear in linears if not self._stays_float(linear)]
        if rounded:
            products, scales = self._integer_products(x, rounded)
            for linear, product in zip(rounded, products, strict=True):
                results[linear] = self.add_bias(self.graph.op("Mul", product, scales), linear)
        return [results.get(linear) or Products.multiply(self, x, [linear])[0] for linear in linears]

    def add_product(self, x: Value, y: Value, linear: Linear) -> Value:
        if self._stays_float(linear):
            return super().add_product(x, y, linear)
        (product,), scales = self._integer_products(y, [linear])
        return self.add_bias(self.graph.op(f"{MICROSOFT}.GatedAdd", x, product, scales), linear)

    def add_gated_mlp(
        self, x: Value, norm: Norm, linears: Sequence[Linear], activate: Callable[[Value], Value]
    ) -> Value:
        if any(map(self._stays_float, linears)):
            return super().add_gated_mlp(x, norm, linears, activate)
        graph = self.graph
        (gate, up), scales = self._integer_products(self.normalise(x, norm), linears[:2])
        # The result is linear in `up`, so its scales are applied after the down projection, to fewer values.
        hidden = graph.op("Mul", activate(graph.op("Mul", gate, scales)), up)
        (down,), hidden_scales = self._integer_products(hidden, linears[2:])
        return graph.op(f"{MICROSOFT}.GatedAdd", x, down, graph.op("Mul", scales, hidden_scales))

    def scorer(self, query: Value, key: Value, heads: Heads) -> tuple[Callable[..., Value], list[Value]]:
        """Neither step before the rounding changes the attention: the keys' mean, which shifts all of a query's scores
        alike, is dropped, and each channel is scaled so that queries and keys are equally large in it."""
        graph, size = self.graph, block_size(heads.size)

        def mean(x: Value) -> Value:
            """Over the rows, as a product: ReduceMean adds them in an order that depends on the number of threads."""
            rows = graph.length(x, 1)
            shares = graph.op(
                "Expand",
                graph.op("Reciprocal", graph.cast(rows, np.float32)),
                graph.op("Concat", graph.constant([1]), rows, axis=0),
            )
            return graph.op("MatMul", shares, x)

        def power(x: Value) -> Value:
            channels = mean(graph.op("Mul", x, x))
            floor = graph.op("Mul", graph.op("ReduceMean", channels), graph.number(_QUIETEST_CHANNEL))
            return graph.op("Add", channels, graph.op("Max", floor, graph.number(LEAST_PEAK)))

        def mixed(x: Value) -> Value:
            with graph.scope("mix"):
                x = graph.op("MatMul", graph.reshape(x, -1, size), graph.number(hadamard(size, self._signs)))
                return graph.reshape(x, heads.keys, -1, heads.size)

        key = graph.op("Sub", key, mean(key))
        balance = graph.op("Sqrt", graph.op("Sqrt", graph.op("Div", power(key), power(query))))
        key = graph.op("Transpose", mixed(graph.op("Div", key, balance)), perm=[0, 2, 1])
        key_scales = self._scales(key, 1, graph.number(LEVELS))
        key = graph.op("QuantizeLinear", graph.op("Div", key, key_scales), graph.number(1), graph.constant(0, np.int8))

        def score(query: Value, key: Value, key_scales: Value) -> Value:
            # One scale for all of a key head's queries: one for each would cost another pass over the scores.
            levels, scales = self._rounded(graph.reshape(mixed(graph.op("Mul", query, balance)), 1, heads.keys, -1))
            levels = graph.reshape(levels, heads.keys, -1, heads.size)
            scales = graph.op("Mul", key_scales, graph.reshape(scales, -1, 1, 1))
            factor = graph.number(heads.size**-0.5)
            return graph.op(f"{MICROSOFT}.MatMulIntegerToFloat", levels, key, factor, scales, self._zero())

        return score, [key, key_scales]

    def _stays_float(self, linear: Linear) -> bool:
        return linear.sensitive or any(part in linear.weight.name for part in self._float_projections)

    def _zero(self) -> Value:
        return self.graph.optional_input("int8_zero", np.array(_SAFE_LEVELS + 1, np.uint8))

    def _integer_products(self, x: Value, linears: Sequence[Linear]) -> tuple[list[Value], Value]:
        """The products of `x` with each matrix, and each token's scale, by which they must still be multiplied."""
        graph, first = self.graph, linears[0].weight
        width, size = first.shape[1], block_size(first.shape[1])

        @cache
        def quantised() -> Quantised:
            return quantise([linear.weight.read() for linear in linears], self._moment_of(first.name), self._signs)

        def product(index: int, weight: Parameter) -> Value:
            values = graph.weight(f"{weight.name}.int8", weight.shape[::-1], lambda: quantised().weights[index])
            scales = graph.weight(f"{weight.name}.scales", weight.shape[:1], lambda: quantised().scales[index])
            return graph.op(f"{MICROSOFT}.MatMulIntegerToFloat", levels, values, graph.number(1), scales, self._zero())

        mixers = graph.weight(f"{first.name}.mixers", (width // size, size, size), lambda: quantised().mixers)
        with graph.scope("mix"):
            by_block = graph.op(
                f"{MICROSOFT}.FusedMatMul", graph.reshape(x, -1, width // size, size), mixers, transBatchA=1
            )
            mixed = graph.reshape(graph.op("Transpose", by_block, perm=[1, 0, 2]), 1, -1, width)
        levels, token_scales = self._rounded(mixed)
        return [product(index, linear.weight) for index, linear in enumerate(linears)], token_scales

    def _rounded(self, x: Value) -> tuple[Value, Value]:
        """[1, tokens, width] as uint8 values, and each token's scale."""
        graph = self.graph
        scales = self._scales(x, 2, graph.optional_input("int8_levels", np.array(_SAFE_LEVELS, np.float32)))
        zeros = graph.op("Expand", self._zero(), graph.length(x, 1))
        return graph.op("QuantizeLinear", x, graph.reshape(scales, -1), zeros, axis=1), scales

    def _scales(self, x: Value, axis: int, levels: Value) -> Value:
        graph = self.graph
        highest, lowest = (graph.op(name, x, graph.constant([axis])) for name in ("ReduceMax", "ReduceMin"))
        return graph.op("Div", graph.op("Max", highest, graph.op("Neg", lowest), graph.number(LEAST_PEAK)), levels)


def build_probe(graph: Graph) -> None:
    """One int8 product with the largest possible weights, which shows whether a processor's sums overflow."""
    levels, one = graph.input("levels", tensor_type(np.uint8, ["rows", 64])), graph.constant(1, np.float32)
    product = graph.op(
        f"{MICROSOFT}.MatMulIntegerToFloat", levels, graph.constant(np.full((64, 16), LEVELS), np.int8), one, one
    )
    graph.output("product", product, tensor_type(np.float32, ["rows", 16]))
