"""Matrix products, with the norms before them and the residual sums after them. Subclasses vary the precision."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d3_export.errors import ExportError
from d3_export.graph import MICROSOFT, Graph, Value
from d3_export.parameters import Heads, Linear, Norm, Parameter
from d3_export.weights_file import Slot


class Products:
    """Computes in fp32."""

    dtype: type[np.floating[Any]] = np.float32  # of activations

    def __init__(self, graph: Graph, storage: type[np.floating[Any]] = np.float32) -> None:
        self.graph = graph
        self._storage = storage  # of matrices in the weights file

    def narrow(self, x: Value) -> Value:
        return x if self.dtype == np.float32 else self.graph.cast(x, self.dtype)

    def parameter(self, parameter: Parameter) -> Value:
        """The parameter, stored in the activations' type."""
        if self.dtype == np.float32:
            return self.graph.parameter(parameter)
        return self.graph.weight(f"{parameter.name}.half", parameter.shape, lambda: _stored(parameter, self.dtype))

    def widen(self, x: Value) -> Value:
        return x if self.dtype == np.float32 else self.graph.cast(x, np.float32)

    def product(self, x: Value, linear: Linear) -> Value:
        """One linear layer, with no norm before it and no residual sum after it."""
        return self.multiply(x, [linear])[0]

    def project(self, x: Value, norm: Norm, linears: Sequence[Linear]) -> list[Value]:
        """Normalises `x`, then applies each linear layer to it."""
        return self.multiply(self.normalise(x, norm), linears)

    def add_product(self, x: Value, y: Value, linear: Linear) -> Value:
        """The residual sum x + linear(y)."""
        return self.graph.op("Add", x, self.product(y, linear))

    def add_gated_mlp(
        self, x: Value, norm: Norm, linears: Sequence[Linear], activate: Callable[[Value], Value]
    ) -> Value:
        """`linears` are the gate, up and down projections."""
        gate, up = self.project(x, norm, linears[:2])
        return self.add_product(x, self.graph.op("Mul", activate(gate), up), linears[2])

    def scorer(self, query: Value, key: Value, heads: Heads) -> tuple[Callable[..., Value], list[Value]]:
        """For a long prompt's queries and keys, each [key heads, rows, size]: `score` and `keys`, such that
        `score(some queries, *keys)` gives attention's scores. The last axis of each of `keys` runs over the tokens."""
        score = partial(self.graph.op, f"{MICROSOFT}.FusedMatMul", alpha=heads.size**-0.5)
        return score, [self.graph.op("Transpose", key, perm=[0, 2, 1])]

    def in_fp32(self) -> Products:
        """For the final norm and the product that gives the logits, whatever the precision."""
        return Products(self.graph)

    def normalise(self, x: Value, norm: Norm) -> Value:
        graph, weight = self.graph, self.parameter(norm.weight)
        if norm.bias:
            return graph.op("LayerNormalization", x, weight, self.parameter(norm.bias), epsilon=norm.epsilon)
        return graph.op("RMSNormalization", x, weight, epsilon=norm.epsilon)

    def multiply(self, x: Value, linears: Sequence[Linear]) -> list[Value]:
        """One product each: on a CPU, splitting a fused product's output costs more than the fusion saves."""
        stack, results = self.stack(linears), []
        offset = stack.offset
        for linear in linears:
            rows, columns = linear.weight.shape
            weight = self.graph.stored(linear.weight.name, Slot(offset, stack.dtype, (rows, columns)))
            offset += rows * columns * stack.dtype.itemsize
            if stack.dtype != self.dtype:
                weight = self.graph.cast(weight, self.dtype)  # computed once, when the graph loads
            results.append(self.add_bias(self.graph.op(f"{MICROSOFT}.FusedMatMul", x, weight, transB=1), linear))
        return results

    def add_bias(self, x: Value, linear: Linear) -> Value:
        return self.graph.op("Add", x, self.graph.parameter(linear.bias)) if linear.bias else x

    def stack(self, linears: Sequence[Linear]) -> Slot:
        """Stores the matrices end to end, so that a graph can read them as one or one by one."""
        weights = [linear.weight for linear in linears]
        shape = (sum(weight.shape[0] for weight in weights), weights[0].shape[1])
        return self.graph.weights.store(
            f"{weights[0].name}.stack", shape, lambda: (_stored(w, self._storage) for w in weights)
        )


def _stored(parameter: Parameter, dtype: type[np.floating[Any]]) -> NDArray[Any]:
    values = parameter.read()
    if dtype == np.float32:
        return values
    largest, limits = float(max(values.max(), -values.min())), np.finfo(dtype)
    if largest and not float(limits.smallest_normal) <= largest <= float(limits.max):
        raise ExportError(f"{parameter.name} peaks at {largest:.3g}, outside the range of fp16; use fp32")
    return values.astype(dtype)
