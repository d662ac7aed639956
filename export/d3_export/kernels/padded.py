"""Decoders for one prompt, padded on the right to a fixed length."""

import numpy as np

from d3_export.config import CODE_COUNT, AttentionMode
from d3_export.graph import Value, tensor_type
from d3_export.kernels.base import DecoderKernels
from d3_export.kernels.masks import build_causal_bias, build_key_bias, build_state_bias
from d3_export.kernels.products import Products
from d3_export.parameters import Heads
from d3_export.safetensors import Floats


class PaddedKernels(DecoderKernels):
    """Padding follows the real tokens, so the causal delta rule never sees it; only attention needs a mask."""

    def __init__(self, products: Products, length: int) -> None:
        super().__init__(products)
        self.length = length

    def decoder_inputs(self, width: int, frequencies: Floats) -> tuple[Value, Value]:
        graph, shape = self.graph, [1, self.length]
        embeddings = graph.input("embeddings", tensor_type(np.float32, [*shape, width]))
        positions = graph.input("positions", tensor_type(np.float32, [*shape, 3]))
        self.read_mask(graph.input("mask", tensor_type(np.float32, shape)))
        return embeddings, self.angles(positions, frequencies)

    def read_mask(self, mask: Value) -> None:
        """Works out what the layers need of the mask, which is 1 for a real token and 0 for padding."""
        graph = self.graph
        self.key_bias = build_key_bias(graph, mask)
        self.attention_bias = self._build_attention_bias()
        # The mask minus the next token's mask is 1 at the last real token and 0 elsewhere.
        mask = graph.reshape(mask, 0, 1, -1)
        following = graph.op("Slice", mask, graph.constant([1]), graph.constant([2**31 - 1]), graph.constant([2]))
        self.last_token = graph.op("Sub", mask, graph.op("Pad", following, graph.constant([0, 0, 0, 0, 0, 1])))

    def _build_attention_bias(self) -> Value:
        graph, mode = self.graph, self.attention_mode
        if mode == AttentionMode.NONCAUSAL:
            return self.key_bias
        if mode == AttentionMode.CAUSAL:
            return self.build_causal_bias()
        state_mask = graph.input("state_mask", tensor_type(np.float32, [1, self.length]))
        causal_bias = self.build_causal_bias() if mode.is_state_causal else None
        return graph.op("Add", build_state_bias(graph, state_mask, causal_bias), self.key_bias)

    def build_causal_bias(self) -> Value:
        return build_causal_bias(self.graph, self.graph.constant([0]), self.graph.constant([self.length]))

    def decoder_output(self, logits: Value) -> None:
        flat = self.graph.reshape(logits, -1, CODE_COUNT)
        self.graph.output("logits", flat, tensor_type(np.float32, [1, CODE_COUNT]))

    def attend(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        square = self.graph.op("Expand", self.attention_bias, self.graph.constant([1, 1, self.length, 1]))
        return self.plain_attention(query, key, value, heads, square)

    def attend_last(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        return self.plain_attention(query, key, value, heads, self.key_bias)

    def last_rows(self, x: Value) -> Value:
        return self.graph.op("MatMul", self.last_token, x)
