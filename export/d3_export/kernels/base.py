"""The operations that a kernel set provides. The defaults are those fastest on ONNX Runtime's CPU provider."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from d3_export.config import AttentionMode
from d3_export.graph import MICROSOFT, Graph, Value
from d3_export.kernels.products import Products
from d3_export.parameters import DeltaRule, Heads, Norm
from d3_export.safetensors import Floats

L2_EPSILON = 1e-6
CONVOLUTION_HISTORY = 3  # earlier tokens that the convolution reads
_SOFTPLUS_LINEAR_ABOVE = 30


class Kernels(ABC):
    # For logarithms, sines and cosines. In fp32 the CPU rounds them differently at different places in a tensor. int8
    # would magnify that, and an answer would depend on the prompts that are run with it.
    exact_type: type[np.floating[Any]] = np.float64

    def __init__(self, products: Products) -> None:
        self.products = products
        self.graph: Graph = products.graph

    @abstractmethod
    def attend(self, query: Value, key: Value, value: Value, heads: Heads) -> Value: ...

    def by_rows(self, function: Callable[..., Value], *inputs: Value) -> Value:
        """Applies a function that treats each token by itself."""
        return function(*inputs)

    def silu(self, x: Value) -> Value:
        return self.graph.op(f"{MICROSOFT}.QuickGelu", x, alpha=1.0)

    def gelu(self, x: Value, exact: bool) -> Value:
        return self.graph.op("Gelu", x, approximate="none" if exact else "tanh")

    def head_norm(self, x: Value, norm: Norm, heads: int) -> Value:
        return self.graph.reshape(self.products.normalise(self.graph.reshape(x, 0, 0, heads, -1), norm), 0, 0, -1)

    def repeat_heads(self, x: Value, heads: int, wanted: int) -> Value:
        if heads == wanted:
            return x
        graph, repeated = self.graph, np.arange(wanted) // (wanted // heads)
        x = graph.op("Gather", graph.reshape(x, 0, 0, heads, -1), graph.constant(repeated), axis=2)
        return graph.reshape(x, 0, 0, -1)

    def rotation(self, angles: Value) -> tuple[Value, Value]:
        angles = self.graph.cast(angles, self.exact_type)
        cos, sin = (self.graph.cast(self.graph.op(name, angles), self.products.dtype) for name in ("Cos", "Sin"))
        return cos, sin

    def rotate(self, x: Value, rotation: tuple[Value, Value], heads: int, size: int, rotated: int) -> Value:
        """Rotary embedding of the first `rotated` of each head's `size` values; i pairs with i + rotated / 2."""
        return self.graph.op("RotaryEmbedding", x, *rotation, num_heads=heads, rotary_embedding_dim=rotated)

    def plain_attention(
        self, query: Value, key: Value, value: Value, heads: Heads, *mask: Value, causal: bool = False
    ) -> Value:
        """Computes all scores at once, so memory grows with the square of the length."""
        counts = {"q_num_heads": heads.queries, "kv_num_heads": heads.keys}
        return self.graph.op("Attention", query, key, value, *mask, is_causal=int(causal), **counts)


class DecoderKernels(Kernels):
    attention_mode: AttentionMode  # set by build_decoder

    @abstractmethod
    def decoder_inputs(self, width: int, frequencies: Floats) -> tuple[Value, Value]:
        """Declares the graph's inputs, and returns the embeddings and the rotary angles."""

    @abstractmethod
    def decoder_output(self, logits: Value) -> None: ...

    @abstractmethod
    def last_rows(self, x: Value) -> Value:
        """Each prompt's last token."""

    @abstractmethod
    def attend_last(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        """Attention for queries that went through `last_rows`."""

    def offer_states(self, x: Value) -> Value:
        """Passes on the last layer's input. A graph that serves fitted questions also makes it an output."""
        return x

    def offer_last_state(self, x: Value) -> Value:
        """Likewise for the readout's input."""
        return x

    def delta_rule(self, rule: DeltaRule, qkv: Value, z: Value, a: Value, b: Value) -> Value:
        """For tokens that form one sequence from its start."""
        output, *_ = self.recur(rule, self.convolve(rule, qkv, has_history=False), *self.delta_gates(rule, a, b))
        return self.gated_norm(rule, output, z)

    def per_prompt(self, layer: Callable[..., Value], x: Value, *shared: Value) -> Value:
        """Applies a layer in which prompts cannot share tokens. `shared` was computed while they still could."""
        return layer(x, *shared)

    def angles(self, positions: Value, frequencies: Floats) -> Value:
        return self.graph.op("MatMul", positions, self.graph.constant(frequencies, np.float32))

    def convolve(self, rule: DeltaRule, qkv: Value, has_history: bool) -> Value:
        """The causal convolution and its activation. With history, the first tokens of `qkv` only feed later ones."""
        graph, channels = self.graph, rule.convolution.shape[0]
        taps = rule.convolution.derive("2d", lambda values: values, (channels, 1, 1, CONVOLUTION_HISTORY + 1))
        pads = [0, 0 if has_history else CONVOLUTION_HISTORY, 0, 0]
        x = graph.op("Transpose", graph.reshape(qkv, 0, 1, -1, channels), perm=[0, 3, 1, 2])
        x = graph.op("Conv", x, graph.local_parameter(taps), group=channels, pads=pads)
        return self.silu(graph.reshape(graph.op("Transpose", x, perm=[0, 2, 3, 1]), 0, -1, channels))

    def delta_heads(self, rule: DeltaRule, convolved: Value) -> tuple[Value, Value, Value]:
        """Queries and keys of unit length, and the values."""
        graph, size = self.graph, rule.key_size
        key_width = rule.key_heads * size
        *pair, value = graph.split(convolved, [key_width, key_width, rule.value_heads * rule.value_size])
        units = (self.unit_length(graph.reshape(x, 0, 0, rule.key_heads, size), size) for x in pair)
        query, key = (graph.reshape(x, 0, 0, -1) for x in units)
        return query, key, value

    def unit_length(self, x: Value, size: int) -> Value:
        weight = self.graph.constant(np.full(size, size**-0.5), np.float32)
        return self.graph.op("RMSNormalization", x, weight, epsilon=L2_EPSILON / size)

    def delta_gates(self, rule: DeltaRule, a: Value, b: Value) -> tuple[Value, Value]:
        """The logarithm of the state's decay, and the rate of its update."""
        graph = self.graph
        rate = graph.parameter(rule.a_log.derive("minus_exp", lambda values: -np.exp(values)))
        decay = graph.op("Mul", self.softplus(graph.op("Add", a, graph.parameter(rule.dt_bias))), rate)
        return decay, graph.op("Sigmoid", b)

    def softplus(self, x: Value) -> Value:
        graph, x = self.graph, self.graph.cast(x, self.exact_type)
        capped = graph.op("Min", x, graph.constant(_SOFTPLUS_LINEAR_ABOVE, self.exact_type))
        curve = graph.op("Log", graph.op("Add", graph.op("Exp", capped), graph.constant(1, self.exact_type)))
        return graph.cast(graph.op("Max", x, curve), np.float32)

    def recur(self, rule: DeltaRule, convolved: Value, decay: Value, beta: Value, state: Value = "") -> list[Value]:
        """The delta rule's recurrence over the tokens. Returns the outputs and the last state."""
        heads = rule.state_shape[0]
        return self.graph.multi_op(
            f"{MICROSOFT}.LinearAttention",
            2,
            *self.delta_heads(rule, convolved),
            state,
            *(self.repeat_heads(gate, rule.value_heads, heads) for gate in (decay, beta)),
            q_num_heads=rule.key_heads,
            kv_num_heads=heads,
            update_rule="gated_delta",
            scale=rule.key_size**-0.5,
        )

    def gated_norm(self, rule: DeltaRule, x: Value, z: Value) -> Value:
        return self.graph.op("Mul", self.head_norm(x, rule.norm, rule.value_heads), self.silu(z))
