"""The network as ncnn files, from stock layers in fp32. docs/model-folder.md describes them."""

import json
from pathlib import Path
from typing import Any

from d3_export.checkpoint import Checkpoint
from d3_export.config import VisionConfig
from d3_export.decoder import build_decoder
from d3_export.graph import Graph
from d3_export.ncnn.kernels import NCNN_OPSET, NcnnDecoderKernels, NcnnProducts, NcnnVisionKernels
from d3_export.ncnn.net_files import NetWriter
from d3_export.ncnn.translate import Translator
from d3_export.vision import build_vision
from d3_export.weights_file import DeferredWeights

METADATA_FILE = "metadata.yaml"


def write(
    source: Checkpoint, tower: VisionConfig | None, out: Path, length: int, patches: int
) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns the model folder's graph entries, and the names of the files written."""
    weights = DeferredWeights()
    nets: dict[str, dict[str, Any]] = {}
    entries: list[dict[str, Any]] = []

    def save(graph: Graph, role: str, **size: int) -> None:
        param, binary = (f"{graph.name}.ncnn.{suffix}" for suffix in ("param", "bin"))
        with (out / binary).open("wb") as file:
            net = NetWriter(file)
            inputs, outputs = Translator(graph.model(), weights, net).translate()
        (out / param).write_bytes(net.param_text().encode())
        nets[role] = {"param": param, "bin": binary, **size, "inputs": inputs, "outputs": outputs}
        entries.append(
            {"file": param, "role": role, "kind": "fixed", **size, "inputs": list(inputs), "outputs": list(outputs)}
        )

    graph = Graph("model", weights, NCNN_OPSET)
    build_decoder(source, NcnnDecoderKernels(NcnnProducts(graph), length))
    save(graph, "decoder", length=length)
    if tower:
        graph = Graph("vision", weights, NCNN_OPSET)
        build_vision(source, tower, NcnnVisionKernels(NcnnProducts(graph), patches), patches)
        save(graph, "vision", patches=patches)

    metadata = {"precision": "fp32", "temperature": source.decision.temperature, **nets}
    (out / METADATA_FILE).write_bytes(f"{json.dumps(metadata, indent=2)}\n".encode())  # JSON is also YAML
    return entries, [*(net[part] for net in nets.values() for part in ("param", "bin")), METADATA_FILE]
