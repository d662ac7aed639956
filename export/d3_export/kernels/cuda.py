"""Kernels for NVIDIA GPUs, where launching a kernel costs more than its arithmetic.

No shape is computed in the graph, so every node runs on the GPU and a run can be captured and replayed. Every operator
also has a CPU kernel, which lets the fp32 graphs be tested without a GPU.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from d3_export.config import CODE_COUNT
from d3_export.graph import MICROSOFT, Graph, Value, tensor_type
from d3_export.kernels.base import DecoderKernels, Kernels
from d3_export.kernels.products import Products
from d3_export.parameters import DeltaRule, Heads, Linear
from d3_export.safetensors import Floats
from d3_export.weights_file import Slot

CUDA_OPSET = 24  # for Attention's key lengths


class CudaProducts(Products):
    def __init__(self, graph: Graph, storage: type[np.floating[Any]] = np.float32) -> None:
        super().__init__(graph, storage)
        self.dtype = storage

    def multiply(self, x: Value, linears: Sequence[Linear]) -> list[Value]:
        graph, name = self.graph, f"{linears[0].weight.name}.stack"
        y = graph.op(f"{MICROSOFT}.FusedMatMul", x, graph.stored(name, self.stack(linears)), transB=1)
        sizes = [linear.weight.shape[0] for linear in linears]
        if biases := [linear.bias for linear in linears if linear.bias]:

            def joined() -> Any:
                return np.concatenate([bias.read() for bias in biases]).astype(self.dtype)

            y = graph.op("Add", y, graph.weight(f"{name}.bias", (sum(sizes),), joined))
        return graph.split(y, sizes) if len(linears) > 1 else [y]


class CudaKernels(Kernels):
    exact_type = np.float32

    def attend(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        return self.plain_attention(query, key, value, heads)


class CudaDecoderKernels(CudaKernels, DecoderKernels):
    """A batch of prompts, padded on the right. The embedding table is on the GPU too, so only ids are copied to it."""

    def __init__(self, products: Products, table: Slot) -> None:
        super().__init__(products)
        self._table = table

    def decoder_inputs(self, width: int, frequencies: Floats) -> tuple[Value, Value]:
        graph, shape = self.graph, ["batch", "length"]
        tokens = graph.input("tokens", tensor_type(np.int64, shape))
        media = graph.input("media", tensor_type(np.float32, ["media_rows", width]))
        positions = graph.input("positions", tensor_type(np.float32, [*shape, 3]))
        self._lengths = graph.input("lengths", tensor_type(np.int64, ["batch"]))
        self._last = graph.input("last", tensor_type(np.int64, ["batch", 1]))
        self._positions, self._state_type = positions, tensor_type(np.float32, ["batch", 1, width])
        zero = graph.constant(0)
        text = graph.op("Gather", graph.stored("embedding_table", self._table), graph.op("Max", tokens, zero))
        media = graph.op("Gather", media, graph.op("Max", graph.op("Sub", graph.constant(-1), tokens), zero))
        is_media = graph.op("Less", graph.reshape(tokens, 0, 0, 1), zero)
        x = graph.op("Where", is_media, self.products.narrow(media), graph.cast(text, self.products.dtype))
        return x, self.angles(positions, frequencies)

    def decoder_output(self, logits: Value) -> None:
        flat = self.graph.reshape(logits, -1, CODE_COUNT)
        self.graph.output("logits", flat, tensor_type(np.float32, ["batch", CODE_COUNT]))

    def offer_states(self, x: Value) -> Value:
        """Only their mean, as copying them all off the GPU is slow. The first token and padding have position 0."""
        graph = self.graph
        place = graph.op("MatMul", self._positions, graph.number(np.ones((3, 1))))
        column = graph.cast(graph.op("Less", graph.number(0), place), np.float32)
        row = graph.reshape(column, 0, 1, -1)
        count = graph.op("Max", graph.op("MatMul", row, column), graph.number(1))
        mean = graph.op("Div", graph.op("MatMul", row, self.products.widen(x)), count)
        graph.output("mean_state", mean, self._state_type, is_extra=True)
        return x

    def offer_last_state(self, x: Value) -> Value:
        return self.graph.output("last_state", x, self._state_type, is_extra=True)

    def delta_rule(self, rule: DeltaRule, qkv: Value, z: Value, a: Value, b: Value) -> Value:
        return self.run_delta_rule(rule, qkv, z, a, b)[0]

    def run_delta_rule(
        self, rule: DeltaRule, qkv: Value, z: Value, a: Value, b: Value, tail: Value = "", state: Value = ""
    ) -> list[Value]:
        """The output; and the final recurrent state, if given the initial convolution `tail` and `state`."""
        graph, parameter = self.graph, self.products.parameter
        operands = (qkv, parameter(rule.convolution), "", tail)
        convolved, _ = graph.multi_op(
            f"{MICROSOFT}.CausalConvWithState", 2, *operands, activation="silu", channels_last=1
        )
        shapes = [(rule.key_heads, rule.key_size)] * 2 + [(rule.value_heads, rule.value_size)]
        parts = graph.split(convolved, [heads * size for heads, size in shapes])
        output, *final_state = graph.multi_op(  # its state and its gates' arithmetic are fp32 in any precision
            f"{MICROSOFT}.GatedDeltaNet",
            2 if state else 1,
            *(graph.reshape(part, 0, 0, *shape) for part, shape in zip(parts, shapes, strict=True)),
            *("", a, b, state, graph.parameter(rule.a_log), graph.parameter(rule.dt_bias)),
            gate_activation="softplus",
            beta_activation="sigmoid",
            qk_l2_norm=1,
        )
        inputs = (graph.reshape(output, 0, 0, -1), parameter(rule.norm.weight), z)
        return [graph.op(f"{MICROSOFT}.GatedRMSNorm", *inputs, epsilon=rule.norm.epsilon), *final_state]

    def attend(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        return self.attend_last(query, *self.ungroup_heads(key, value, heads))

    def attend_last(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        return self.plain_attention(query, key, value, heads, "", "", "", self._lengths)

    def ungroup_heads(self, key: Value, value: Value, heads: Heads) -> tuple[Value, Value, Heads]:
        """In fp32 only ungrouped heads get the attention kernel whose memory is linear in the length."""
        if self.products.dtype != np.float32:
            return key, value, heads
        key, value = (self.repeat_heads(x, heads.keys, heads.queries) for x in (key, value))
        return key, value, replace(heads, keys=heads.queries)

    def last_rows(self, x: Value) -> Value:
        return self.graph.op("Gather", self.graph.op("Flatten", x, axis=2), self._last)
