"""The facts about a file, in the form that `d3 inspect --json` prints."""

import os
from collections import Counter
from collections.abc import Collection
from math import prod
from pathlib import PureWindowsPath
from typing import Any

from d3_decide.inspection.structure import Node, OnnxFile
from d3_decide.store.local.places import readable_size

_LARGEST_SHOWN = 5


def summarise(file: OnnxFile) -> dict[str, Any]:
    nodes, weights = file.walk(), file.weights()
    defaults = {weight.name for weight in file.graph.weights}
    by_type: Counter[str] = Counter()
    for weight in weights:
        by_type[weight.dtype] += weight.size
    largest = sorted(weights, key=lambda weight: -weight.size)[:_LARGEST_SHOWN]
    return {
        "file": str(file.path),
        "producer": file.producer,
        "ir_version": file.ir_version,
        "opsets": file.opsets,
        "inputs": [{"name": n, "type": type_, "optional": n in defaults} for n, type_ in file.graph.inputs.items()],
        "outputs": [{"name": name, "type": type_} for name, type_ in file.graph.outputs.items()],
        "node_count": len(nodes),
        "nodes_in_subgraphs": sum(depth > 0 for _, depth in nodes),
        "operators": dict(Counter(node.operator for node, _ in nodes).most_common()),
        "weights": {
            "tensors": len(weights),
            "values": sum(prod(weight.shape) for weight in weights),
            "bytes": by_type.total(),
            "bytes_by_type": dict(by_type.most_common()),
            "largest": [{"name": weight.name, "type": weight.type, "bytes": weight.size} for weight in largest],
        },
        "external_data": external_data(file),
    }


def list_nodes(file: OnnxFile, chosen: Collection[Node]) -> list[dict[str, Any]]:
    fields = ("name", "operator", "inputs", "outputs", "attributes")
    return [{f: getattr(node, f) for f in fields} | {"depth": depth} for node, depth in file.walk() if node in chosen]


def external_data(file: OnnxFile) -> list[dict[str, Any]]:
    """Each file that holds weights, how many bytes of it the graph uses, and what is wrong with it."""
    used: Counter[str] = Counter()
    ends: Counter[str] = Counter()
    for weight in file.weights():
        if weight.file is not None:
            used[weight.file] += weight.size
            ends[weight.file] = max(ends[weight.file], weight.offset + weight.size)
    return [{"file": name, "bytes": used[name], "fault": _fault(file, name, end)} for name, end in ends.items()]


def _fault(file: OnnxFile, name: str, needed: int) -> str | None:
    location = PureWindowsPath(name)  # knows both kinds of separator
    if location.anchor or ".." in location.parts:
        return f"the external data {name} is outside the graph's folder"
    path = file.path.parent / name
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for an over-long name
        return f"the external data {name} is missing; it belongs beside the graph"
    if (found := path.stat().st_size) < needed:
        return f"the external data {name} is cut short: it has {found:,} bytes, and the graph needs {needed:,}"
    return None


def readable_bytes(count: int) -> str:
    return readable_size(count) if count >= 100_000 else counted(count, "byte")


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"
