"""The noncausal CPU decoder: any number of prompts of any length, with no padding, sharing their prefixes.

docs/model-folder.md describes the inputs.
"""

from collections.abc import Callable

import numpy as np

from d3_export.graph import Value, sequence_type, tensor_type
from d3_export.kernels.segmented import SegmentedKernels, get_carried_shapes
from d3_export.parameters import DeltaRule, Heads
from d3_export.safetensors import Floats


class PackedKernels(SegmentedKernels):
    """The first layers run on a tree of tokens, in which a shared prefix appears once. From the first `per_prompt` on,
    layers run on one pack at a time: a group of whole prompts, end to end."""

    _in_packs = False

    def decoder_inputs(self, width: int, frequencies: Floats) -> tuple[Value, Value]:
        inputs, graph = super().decoder_inputs(width, frequencies), self.graph
        self._packs = [graph.input(f"pack_{name}", sequence_type(np.int64)) for name in ("rows", "segments", "prompts")]
        return inputs

    def offer_states(self, x: Value) -> Value:
        return super().offer_states(x if self._in_packs else self.per_prompt(lambda rows: rows, x))

    def per_prompt(self, layer: Callable[..., Value], x: Value, *shared: Value) -> Value:
        """Each layer gets its own loop over the packs. ONNX Runtime holds a loop's weights twice while it rearranges
        them for speed at load, so one loop around all layers would double the memory. It skips those in nested loops.
        """
        graph = self.graph
        x_is_in_packs, self._in_packs = self._in_packs, True

        def pack(index: Value, start: Value) -> list[Value]:
            with graph.scope("pack"):
                rows, self._segments, self._prompts = (graph.op("SequenceAt", table, index) for table in self._packs)
                end = graph.op("Add", start, graph.length(rows, 0))
                own_x = self.rows(x, start, end) if x_is_in_packs else graph.op("Gather", x, rows, axis=1)
                others = [graph.op("Gather", value, rows, axis=1) for value in shared]
            return [layer(own_x, *others), end]

        first_row = graph.constant([0]), tensor_type(np.int64, [1])
        return graph.join_over(graph.op("SequenceLength", self._packs[0]), pack, first_row)

    def delta_rule(self, rule: DeltaRule, qkv: Value, z: Value, a: Value, b: Value) -> Value:
        graph = self.graph
        zeros = [graph.op("ConstantOfShape", graph.constant(shape)) for shape in get_carried_shapes(rule).values()]
        return self.run_segments(rule, (qkv, z, a, b), zeros, is_tree=not self._in_packs)[0]

    def attend(self, query: Value, key: Value, value: Value, heads: Heads, causal: bool = False) -> Value:
        attend_one = super().attend

        def prompt(index: Value) -> list[Value]:
            start, end = self._span(index)
            rows = [self.rows(x, start, end) for x in (query, key, value)]
            return [attend_one(rows[0], rows[1], rows[2], heads, causal)]

        return self.graph.join_over(self.graph.length(self._prompts, 0), prompt)

    def attend_last(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        graph = self.graph

        def prompt(index: Value) -> list[Value]:
            start, end = self._span(index)
            own_query = graph.op("Gather", query, graph.reshape(index, 1), axis=1)
            own_key, own_value = self.rows(key, start, end), self.rows(value, start, end)
            return [self.plain_attention(own_query, own_key, own_value, heads)]

        return graph.join_over(graph.length(self._prompts, 0), prompt)

    def _span(self, index: Value) -> list[Value]:
        return self.graph.split(self.graph.op("Gather", self._prompts, index), [1, 1])
