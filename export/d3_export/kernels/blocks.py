"""The state-once CPU decoder: state blocks and question blocks end to end, each computed once in every layer.

A run's question blocks continue either state blocks in the same run, or the one state in the `past/` inputs. The
`present/` outputs are the `past/` inputs of a later run. docs/model-folder.md describes them.
"""

from collections.abc import Callable

import numpy as np

from d3_export.graph import Dimensions, Value, tensor_type
from d3_export.kernels.segmented import SegmentedKernels, get_carried_shapes
from d3_export.parameters import DeltaRule, Heads
from d3_export.safetensors import Floats


class BlockKernels(SegmentedKernels):
    def decoder_inputs(self, width: int, frequencies: Floats) -> tuple[Value, Value]:
        inputs, graph = super().decoder_inputs(width, frequencies), self.graph
        # (start, end) of a block's rows, then of its state block's rows.
        self._blocks = graph.input("blocks", tensor_type(np.int64, ["blocks", 4]))
        self._prompts = graph.input("questions", tensor_type(np.int64, ["prompts", 4]))
        self._present_rows = graph.input("present_rows", tensor_type(np.int64, ["present_tokens"]))
        self._present_segment = graph.input("present_segment", tensor_type(np.int64, []))
        return inputs

    def delta_rule(self, rule: DeltaRule, qkv: Value, z: Value, a: Value, b: Value) -> Value:
        shapes = get_carried_shapes(rule)
        past = [self._add_past(name, shape) for name, shape in shapes.items()]
        output, *histories = self.run_segments(rule, (qkv, z, a, b), past, is_tree=True)
        for (name, shape), history in zip(shapes.items(), histories, strict=True):
            self._add_present(name, self.graph.op("SequenceAt", history, self._present_segment), shape)
        return output

    def attend(self, query: Value, key: Value, value: Value, heads: Heads, causal: bool = False) -> Value:
        graph, mode, attend_rows = self.graph, self.attention_mode, super().attend

        def attend_block(_: Value, rows: Value, keys: Value, values: Value) -> Value:
            queries = graph.op("Gather", query, rows, axis=1)
            if mode.is_state_causal == mode.is_question_causal:
                return attend_rows(queries, keys, values, heads, mode.is_state_causal)
            return graph.branch(
                graph.op("Equal", graph.length(queries, 1), graph.length(keys, 1)),  # only a state block has no prefix
                lambda: attend_rows(queries, keys, values, heads, mode.is_state_causal),
                lambda: attend_rows(queries, keys, values, heads, mode.is_question_causal),
            )

        return self._map_blocks(self._blocks, key, value, heads, attend_block)

    def attend_last(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        def attend_question(index: Value, _: Value, keys: Value, values: Value) -> Value:
            last_query = self.graph.op("Gather", query, self.graph.reshape(index, 1), axis=1)
            return self.plain_attention(last_query, keys, values, heads)

        return self._map_blocks(self._prompts, key, value, heads, attend_question)

    def _map_blocks(self, blocks: Value, key: Value, value: Value, heads: Heads, attend: Callable[..., Value]) -> Value:
        """Joins `attend(index, rows, keys, values)` over `blocks`. One block's keys are in memory at a time."""
        graph, width, sources = self.graph, heads.keys * heads.size, []
        for name, x in (("key", key), ("value", value)):
            sources.append((self._add_past(name, [1, "past_tokens", width]), x))
            self._add_present(name, graph.op("Gather", x, self._present_rows, axis=1), [1, "present_tokens", width])

        def run_block(index: Value) -> list[Value]:
            bounds = [graph.reshape(bound) for bound in graph.split(graph.op("Gather", blocks, index), [1] * 4)]
            rows, state_rows = (graph.op("Range", *pair, graph.constant(1)) for pair in (bounds[:2], bounds[2:]))
            visible_rows = graph.op("Concat", state_rows, rows, axis=0)
            visible = (
                graph.op("Concat", past, graph.op("Gather", x, visible_rows, axis=1), axis=1) for past, x in sources
            )
            return [attend(index, rows, *visible)]

        return graph.join_over(graph.length(blocks, 0), run_block)

    def _add_past(self, name: str, shape: Dimensions) -> Value:
        return self.graph.input(f"past/{self.graph.outermost_scope}/{name}", tensor_type(np.float32, shape))

    def _add_present(self, name: str, value: Value, shape: Dimensions) -> None:
        graph = self.graph
        graph.output(f"present/{graph.outermost_scope}/{name}", value, tensor_type(np.float32, shape), is_extra=True)
