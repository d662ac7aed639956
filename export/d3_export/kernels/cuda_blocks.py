"""The state-once CUDA decoder: a padded batch of blocks, each of which continues one of the states in `past/`.

One run takes state blocks from an empty past, and its `present/` outputs are the past of the runs that take question
blocks. The layers' tensors are stacked, so that a state is three copies on the GPU.
docs/model-folder.md describes the inputs.
"""

from collections import defaultdict
from itertools import batched

import numpy as np

from d3_export.graph import Dimensions, Value, tensor_type
from d3_export.kernels.base import CONVOLUTION_HISTORY
from d3_export.kernels.cuda import CudaDecoderKernels
from d3_export.parameters import DeltaRule, Heads
from d3_export.safetensors import Floats

_INDEX_SHAPES: dict[str, Dimensions] = {
    "state_indices": ["batch"],
    "key_rows": ["batch", "keys"],
    "padded_lengths": ["batch"],
    "present_blocks": [1, "present_states"],
    "present_rows": [1, "present_states", "present_tokens"],
    "present_tails": [1, "present_states", CONVOLUTION_HISTORY],
}
_MAX_CONCAT_INPUTS = 32  # with more, the operator cannot be captured
_CLOSED_GATE = -1e4  # finite in fp16; its softplus and its sigmoid are both 0


class CudaBlockKernels(CudaDecoderKernels):
    def decoder_inputs(self, width: int, frequencies: Floats) -> tuple[Value, Value]:
        inputs, graph = super().decoder_inputs(width, frequencies), self.graph
        self._present: dict[str, list[Value]] = defaultdict(list)
        self._shapes: dict[str, Dimensions] = {}  # of one state in one layer
        padding = graph.input("padding", tensor_type(np.float32, ["batch", "length", 1]))
        self._gate_bias = self.products.narrow(graph.op("Mul", padding, graph.number(_CLOSED_GATE)))
        return inputs

    def decoder_output(self, logits: Value) -> None:
        super().decoder_output(logits)
        graph = self.graph
        for name, layers in self._present.items():
            past_type, present_type = (
                tensor_type(
                    np.float32, [len(layers), *(f"{side}_{n}" if isinstance(n, str) else n for n in self._shapes[name])]
                )
                for side in ("past", "present")
            )
            graph.input(f"past/{name}", past_type)
            groups = [graph.op("Concat", *group, axis=0) for group in batched(layers, _MAX_CONCAT_INPUTS, strict=False)]
            stacked = graph.op("Concat", *groups, axis=0) if len(groups) > 1 else groups[0]
            graph.output(f"present/{name}", stacked, present_type, is_extra=True)

    def delta_rule(self, rule: DeltaRule, qkv: Value, z: Value, a: Value, b: Value) -> Value:
        graph, products = self.graph, self.products
        tail, state = (
            graph.op("Gather", self._get_past(name), self._get_index("state_indices"))
            for name in ("convolution", "recurrent")
        )
        # Padding must neither decay nor update the recurrent state.
        a, b = (graph.op("Add", gate, self._gate_bias) for gate in (a, b))
        output, state = self.run_delta_rule(rule, qkv, z, a, b, products.narrow(tail), state)
        tail = graph.op("Gather", graph.op("Flatten", qkv, axis=2), self._get_index("present_tails"))
        self._add_present("convolution", products.widen(tail), CONVOLUTION_HISTORY, rule.convolution.shape[0])
        state = graph.op("Gather", state, self._get_index("present_blocks"))
        self._add_present("recurrent", state, rule.value_heads, rule.value_size, rule.key_size)
        return output

    def attend(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        graph, mode = self.graph, self.attention_mode
        operands = self.ungroup_heads(self._prepend_past(key, heads), self._prepend_past(value, heads), heads)

        def attend_blocks(causal: bool) -> Value:
            # The operator aligns a causal mask's last query with the last of these keys.
            lengths = self._get_index("padded_lengths") if causal else self._lengths
            return self.plain_attention(query, *operands, "", "", "", lengths, causal=causal)

        if mode.is_state_causal == mode.is_question_causal:
            return attend_blocks(mode.is_state_causal)
        # A branch cannot be captured, so both are computed. Only a state block starts at position 0.
        first_time = graph.op("Gather", graph.reshape(self._positions, -1), graph.constant([0]))
        is_state = graph.op("Less", first_time, graph.number(1))
        return graph.op("Where", is_state, attend_blocks(mode.is_state_causal), attend_blocks(mode.is_question_causal))

    def attend_last(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        return super().attend_last(query, self._prepend_past(key, heads), self._prepend_past(value, heads), heads)

    def _prepend_past(self, x: Value, heads: Heads) -> Value:
        """Each block's keys or values, after those of its state with no padding between them."""
        graph, products = self.graph, self.products
        past, own = (graph.op("Flatten", rows, axis=2) for rows in (products.narrow(self._get_past("attention")), x))
        present = products.widen(graph.op("Gather", own, self._get_index("present_rows")))
        self._add_present("attention", present, "tokens", heads.keys * heads.size)
        return graph.op("Gather", graph.op("Concat", past, own, axis=0), self._get_index("key_rows"))

    def _get_past(self, name: str) -> Value:
        """The slice of `past/name` that matches the next `_add_present`."""
        return self.graph.op("Gather", f"past/{name}", self.graph.constant(len(self._present[name])))

    def _add_present(self, name: str, value: Value, *shape: int | str) -> None:
        self._present[name].append(value)
        self._shapes[name] = ["states", *shape]

    def _get_index(self, name: str) -> Value:
        """An input is declared at its first use, as not every geometry and mode needs each."""
        if all(declared.name != name for declared in self.graph.inputs):
            self.graph.input(name, tensor_type(np.int64, _INDEX_SHAPES[name]))
        return name
