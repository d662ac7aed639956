"""Running sample inputs through the network in fp32, to learn what each matrix is multiplied with.

It runs a layer at a time, as the converter comes to need it, so that only one layer's weights are ever in memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from d3_export.checkpoint import Checkpoint
from d3_export.config import AttentionMode, VisionConfig
from d3_export.decoder import build_decoder
from d3_export.graph import MICROSOFT, Graph, Value, tensor_type
from d3_export.kernels.base import DecoderKernels
from d3_export.kernels.masks import build_causal_bias, build_state_bias
from d3_export.kernels.products import Products
from d3_export.parameters import Heads, Linear
from d3_export.quantise import LEAST_PEAK, Moment
from d3_export.safetensors import Floats
from d3_export.vision import build_vision
from d3_export.weights_file import DeferredWeights

Values = Mapping[Value, NDArray[Any]]
# How many tokens' worth these count for. Many heads rest their attention on the first token, and the last ones decide.
_FIRST_TOKEN, _CLOSING_TOKENS = 25, (2, 2, 2, 2, 2, 2, 2, 8)


@dataclass(frozen=True)
class Samples:
    prompts: Sequence[Values] = ()  # each has `embeddings`, `positions` and `state_mask`
    pictures: Sequence[Values] = ()  # each has the vision graph's inputs
    threads: int = 0
    on_layer: Callable[[], None] = lambda: None

    @property
    def tokens(self) -> int:
        return sum(prompt["embeddings"].shape[1] for prompt in self.prompts)


NO_SAMPLES = Samples()


class Calibration:
    def __init__(self, source: Checkpoint, tower: VisionConfig | None, samples: Samples) -> None:
        self._samples = samples
        self._decoder = self._layers(lambda kernels: build_decoder(source, kernels), samples.prompts)
        if tower:
            self._tower = self._layers(lambda kernels: build_vision(source, tower, kernels), samples.pictures)
        self._inputs: dict[str, list[Floats]] = {}

    def moment_of(self, matrix: str) -> Moment:
        """The second moment of a matrix's inputs. Layers must be asked for in their order."""
        is_tower = matrix.startswith("visual.")
        if not (self._samples.pictures if is_tower else self._samples.prompts):
            return None
        while matrix not in self._inputs:
            self._inputs.clear()
            self._inputs = next(self._tower if is_tower else self._decoder)
        with np.errstate(over="ignore", invalid="ignore"):  # a network that overflows is rounded without a moment
            rows = np.concatenate([_weighted(tokens[0], is_prompt=not is_tower) for tokens in self._inputs[matrix]])
        moment: Floats = rows.T @ rows
        return moment if np.isfinite(moment).all() else None

    def _layers(
        self, build: Callable[[_OneSample], object], samples: Sequence[Values]
    ) -> Iterator[dict[str, list[Floats]]]:
        """For each layer, each matrix's input in every sample."""
        recorder = _Recorder(Graph("calibration", weights := DeferredWeights()))
        build(_OneSample(recorder))
        model = recorder.graph.model()
        constants = {tensor.name: tensor for tensor in model.graph.initializer}
        layers = [(name, [*nodes]) for name, nodes in groupby(model.graph.node, lambda node: node.name.split("/")[0])]
        live = list(samples)
        for index, (name, nodes) in enumerate(layers):
            read, made = _inputs(nodes), [value for node in nodes for value in node.output]
            later = set(_inputs([node for _, rest in layers[index + 1 :] for node in rest]))
            recorded = {matrix: value for matrix, value in recorder.inputs.items() if matrix in read}
            outputs = [value for value in made if value in later or value in recorded.values()]
            if not outputs:  # the rotation, where no layer has full attention
                continue
            stored = {key: _read(weights, constants[key]) for key in read if key in constants}
            given = [key for key in read if key in live[0]]
            run = self._session(model, nodes, stored | {key: live[0][key] for key in given}, outputs)
            live = [{**values, **run(stored | {key: values[key] for key in given})} for values in live]
            del run, stored
            if name.startswith(("layers.", "blocks.")):
                self._samples.on_layer()
            yield {matrix: [values[value] for values in live] for matrix, value in recorded.items()}
            live = [{key: array for key, array in values.items() if key in later} for values in live]

    def _session(
        self, whole: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], inputs: Values, outputs: list[Value]
    ) -> Callable[[Values], Values]:
        import onnxruntime

        typed = [helper.make_value_info(name, tensor_type(array.dtype)) for name, array in inputs.items()]
        graph = helper.make_graph(nodes, "layer", typed, [*map(helper.make_empty_tensor_value_info, outputs)])
        model = helper.make_model(graph, opset_imports=whole.opset_import, ir_version=whole.ir_version)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_cpu_mem_arena = self._samples.threads, False
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return lambda values: dict(zip(outputs, session.run(outputs, values), strict=True))


def _weighted(tokens: Floats, is_prompt: bool) -> Floats:
    """Each token at unit length, as each gets its own scale, times the root of what it counts for."""
    counts = np.ones(len(tokens), np.float32)
    if is_prompt:
        counts[0], counts[-len(_CLOSING_TOKENS) :] = _FIRST_TOKEN, _CLOSING_TOKENS
    scales = np.sqrt(counts)
    scales /= np.maximum(np.linalg.norm(tokens, axis=1), LEAST_PEAK)
    return tokens * scales[:, None]


def _inputs(nodes: Sequence[onnx.NodeProto]) -> list[Value]:
    return list(dict.fromkeys(value for node in nodes for value in node.input))


def _read(weights: DeferredWeights, tensor: onnx.TensorProto) -> NDArray[Any]:
    if tensor.name not in weights.readers:
        return numpy_helper.to_array(tensor)
    (values,) = weights.readers[tensor.name]()
    return values.reshape(tensor.dims)


class _Recorder(Products):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.inputs: dict[str, Value] = {}  # by matrix

    def multiply(self, x: Value, linears: Sequence[Linear]) -> list[Value]:
        self.inputs |= {linear.weight.name: x for linear in linears}
        graph = self.graph
        products = (graph.op(f"{MICROSOFT}.FusedMatMul", x, graph.parameter(each.weight), transB=1) for each in linears)
        return list(map(self.add_bias, products, linears, strict=True))


class _OneSample(DecoderKernels):
    """One prompt or picture, with no loop or branch, so that every value can be an output."""

    _causal = False
    _bias: tuple[Value, ...] = ()

    def decoder_inputs(self, width: int, frequencies: Floats) -> tuple[Value, Value]:
        graph, mode = self.graph, self.attention_mode
        self._causal = mode.is_question_causal
        if mode in (AttentionMode.PREFIX_BIDIR, AttentionMode.PREFIX_CAUSAL):
            length = graph.length("state_mask", 1)
            causal_bias = build_causal_bias(graph, graph.constant([0]), length) if mode.is_state_causal else None
            self._bias = (build_state_bias(graph, "state_mask", causal_bias),)
        return "embeddings", self.angles("positions", frequencies)

    def decoder_output(self, logits: Value) -> None:
        """Nothing reads the logits."""

    def attend(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        return self.plain_attention(query, key, value, heads, *self._bias, causal=self._causal)

    def attend_last(self, query: Value, key: Value, value: Value, heads: Heads) -> Value:
        return self.plain_attention(query, key, value, heads)

    def last_rows(self, x: Value) -> Value:
        return self.graph.op("Gather", x, self.graph.constant([-1]), axis=1)
