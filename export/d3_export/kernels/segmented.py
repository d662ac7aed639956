"""What the two any-length CPU decoders share: unpadded rows, cut into segments for the delta rule."""

import numpy as np

from d3_export.config import CODE_COUNT
from d3_export.graph import Carried, Value, sequence_type, tensor_type
from d3_export.kernels.any_length import AnyLengthKernels
from d3_export.kernels.base import CONVOLUTION_HISTORY, DecoderKernels
from d3_export.parameters import DeltaRule
from d3_export.safetensors import Floats


class SegmentedKernels(AnyLengthKernels, DecoderKernels):
    _segments: Value  # (start, end, parent) of each unbranched run of rows
    _prompts: Value  # a row for each prompt, which starts with the (start, end) of its last rows

    def decoder_inputs(self, width: int, frequencies: Floats) -> tuple[Value, Value]:
        graph, self._width = self.graph, width
        embeddings = graph.input("embeddings", tensor_type(np.float32, [1, "rows", width]))
        positions = graph.input("positions", tensor_type(np.float32, [1, "rows", 3]))
        self._segments = graph.input("segments", tensor_type(np.int64, ["segments", 3]))
        return embeddings, self.angles(positions, frequencies)

    def decoder_output(self, logits: Value) -> None:
        flat = self.graph.reshape(logits, -1, CODE_COUNT)
        self.graph.output("logits", flat, tensor_type(np.float32, ["prompts", CODE_COUNT]))

    def offer_states(self, x: Value) -> Value:
        """The engine takes the means, so that a run which needs none does no work for them."""
        return self.graph.output("states", x, tensor_type(np.float32, [1, "tokens", self._width]), is_extra=True)

    def offer_last_state(self, x: Value) -> Value:
        return self.graph.output("last_state", x, tensor_type(np.float32, [1, "prompts", self._width]), is_extra=True)

    def last_rows(self, x: Value) -> Value:
        graph = self.graph
        ends = graph.op("Gather", self._prompts, graph.constant(1), axis=1)
        return graph.op("Gather", x, graph.op("Sub", ends, graph.constant(1)), axis=1)

    def run_segments(
        self, rule: DeltaRule, projections: tuple[Value, Value, Value, Value], initial: list[Value], is_tree: bool
    ) -> list[Value]:
        """The delta rule, from the `initial` convolution tail and recurrent state, which are those of parent 0.

        In a tree any earlier segment can be the parent, so the output is followed by the sequences of all tails and
        all states. Otherwise a parent is the previous segment, or 0 with an `initial` of zeros.
        """
        graph, (qkv, z, a, b) = self.graph, projections
        decay, beta = self.delta_gates(rule, a, b)

        def run_segment(index: Value, *carried: Value) -> list[Value]:
            start, end, parent = graph.split(graph.op("Gather", self._segments, index), [1, 1, 1])
            if is_tree:
                tail, state = (graph.op("SequenceAt", history, graph.reshape(parent)) for history in carried)
            else:
                continues = graph.cast(graph.cast(parent, np.bool_), np.float32)
                tail, state = (graph.op("Mul", previous, continues) for previous in carried)
            own_qkv, own_z, *gates = (self.rows(x, start, end) for x in (qkv, z, decay, beta))
            window = graph.op("Concat", tail, own_qkv, axis=1)
            output, state = self.recur(rule, self.convolve(rule, window, has_history=True), gates[0], gates[1], state)
            tail = graph.op("Gather", window, graph.constant(range(-CONVOLUTION_HISTORY, 0)), axis=1)
            if is_tree:
                tail, state = (graph.op("SequenceInsert", *pair) for pair in zip(carried, (tail, state), strict=True))
            return [self.gated_norm(rule, output, own_z), tail, state]

        carried: list[Carried] = [
            (graph.op("SequenceConstruct", value), sequence_type(np.float32))
            if is_tree
            else (value, tensor_type(np.float32, shape))
            for value, shape in zip(initial, get_carried_shapes(rule).values(), strict=True)
        ]
        return graph.add_loop(graph.length(self._segments, 0), run_segment, *carried)


def get_carried_shapes(rule: DeltaRule) -> dict[str, list[int]]:
    return {"convolution": [1, CONVOLUTION_HISTORY, rule.convolution.shape[0]], "recurrent": [1, *rule.state_shape]}
