"""Which graphs a model folder gets in each precision, and the writing of them over one weights file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from d3_export.checkpoint import Checkpoint
from d3_export.config import VisionConfig
from d3_export.decoder import build_decoder
from d3_export.graph import Graph
from d3_export.kernels.any_length import AnyLengthKernels
from d3_export.kernels.base import DecoderKernels, Kernels
from d3_export.kernels.blocks import BlockKernels
from d3_export.kernels.cuda import CUDA_OPSET, CudaDecoderKernels, CudaKernels, CudaProducts
from d3_export.kernels.cuda_blocks import CudaBlockKernels
from d3_export.kernels.int8 import Int8Products, build_probe
from d3_export.kernels.packed import PackedKernels
from d3_export.kernels.padded import PaddedKernels
from d3_export.kernels.portable import PORTABLE_OPSET, PortableDecoderKernels, PortableProducts, PortableVisionKernels
from d3_export.kernels.products import Products
from d3_export.layout import EMBEDDING, VISION_POSITIONS
from d3_export.vision import build_vision
from d3_export.weights_file import Slot, WeightsFile


@dataclass(frozen=True)
class Precision:
    on_cpu: Callable[[Graph], Products]
    on_cuda: Callable[[Graph], Products] | None


def precision_named(name: str, int8: Callable[[Graph], Products]) -> Precision:
    return {
        "fp32": Precision(Products, CudaProducts),
        "int8": Precision(int8, None),
        # A CPU has no half-precision products, so there the weights are widened as they load.
        "fp16": Precision(partial(Products, storage=np.float16), partial(CudaProducts, storage=np.float16)),
    }[name]


_TABLE_TYPES = {"BF16": TensorProto.BFLOAT16, "F16": TensorProto.FLOAT16, "F32": TensorProto.FLOAT}


@dataclass
class GraphWriter:
    """`graphs` and `tables` collect the metadata's entries."""

    source: Checkpoint
    tower: VisionConfig | None
    out: Path
    weights: WeightsFile
    graphs: list[dict[str, Any]] = field(default_factory=list)
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)

    def write_all(self, precision: Precision, buckets: Sequence[int]) -> None:
        embeddings = self.write_tables(self.weights)
        is_state_once = self.source.decision.attention_mode.is_state_once

        def on_cpu(name: str) -> Products:
            return precision.on_cpu(Graph(name, self.weights))

        self.decoder((BlockKernels if is_state_once else PackedKernels)(on_cpu("decoder")), kind="any_length")
        for length in buckets:
            self.decoder(PaddedKernels(on_cpu(f"decoder_L{length}"), length), kind="fixed", length=length)
        self.vision(AnyLengthKernels(on_cpu("vision")), kind="any_length")
        if isinstance(probe := on_cpu("int8_probe"), Int8Products):
            build_probe(probe.graph)
            self._save(probe.graph, role="probe", kind="int8")
        if on_cuda := precision.on_cuda:
            decoder, vision = (
                on_cuda(Graph(name, self.weights, CUDA_OPSET)) for name in ("decoder_cuda", "vision_cuda")
            )
            self.decoder((CudaBlockKernels if is_state_once else CudaDecoderKernels)(decoder, embeddings), kind="cuda")
            self.vision(CudaKernels(vision), kind="cuda")

    def write_portable(self, lengths: Sequence[int], patches: int, tables: WeightsFile) -> None:
        """The tables get their own file: a browser has to load the whole weights file into memory."""
        self.write_tables(tables)

        def products(name: str) -> Products:
            return PortableProducts(Graph(name, self.weights, PORTABLE_OPSET))

        for length in lengths:
            self.decoder(PortableDecoderKernels(products(f"decoder_L{length}"), length), kind="fixed", length=length)
        if self.tower:
            self.vision(PortableVisionKernels(products("vision"), patches), kind="fixed", patches=patches)

    def write_tables(self, file: WeightsFile) -> Slot:
        """Returns where the embedding table lies in the file."""
        embeddings = self.table("embeddings", EMBEDDING, file)
        if self.tower:
            self.table("vision_positions", VISION_POSITIONS, file)
        return embeddings

    def table(self, name: str, tensor: str, file: WeightsFile) -> Slot:
        """Copies a table in the checkpoint's own type."""
        table = self.source.tensors[tensor]
        offset = file.store(tensor, table.shape, table.raw_blocks).offset
        self.tables[name] = {"file": file.name, "offset": offset, "dtype": table.dtype, "shape": list(table.shape)}
        return Slot(offset, helper.tensor_dtype_to_np_dtype(_TABLE_TYPES[table.dtype]), table.shape)

    def decoder(self, kernels: DecoderKernels, **details: Any) -> None:
        build_decoder(self.source, kernels)
        self._save(kernels.graph, role="decoder", **details)

    def vision(self, kernels: Kernels, **details: Any) -> None:
        if self.tower:
            build_vision(self.source, self.tower, kernels, details.get("patches", "patches"))
            self._save(kernels.graph, role="vision", **details)

    def _save(self, graph: Graph, **details: Any) -> None:
        file = f"{graph.name}.onnx"
        (self.out / file).write_bytes(graph.model().SerializeToString())
        inputs, outputs = ([value.name for value in values] for values in (graph.inputs, graph.outputs))
        self.graphs.append({"file": file, **details, "inputs": inputs, "outputs": outputs})
