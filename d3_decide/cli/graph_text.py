"""An ONNX file's contents as lines for people to read. The caller makes each line safe for the terminal."""

import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from d3_decide.cli.terminal import table
from d3_decide.inspection.structure import Graph, Node, OnnxFile
from d3_decide.inspection.summary import counted, readable_bytes

_INDENT = "  "


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    if model := summary.get("model"):
        yield f"Model: {model['name']}, {model['precision']}" + (", a stand-in" if model["stand_in"] else "")
        yield from _wrapped("Graphs (choose with --graph): " + ", ".join(model["graphs"]), "")
    opsets = ", ".join(f"{domain} {version}" for domain, version in summary["opsets"].items())
    yield f"File: {summary['file']}"
    yield f"Made by {summary['producer'] or 'an unnamed tool'}; IR version {summary['ir_version']}; opsets: {opsets}"
    for side in ("inputs", "outputs"):
        yield from ("", side.capitalize())
        yield from table([(v["name"], v["type"], "optional" if v.get("optional") else "") for v in summary[side]])
    inside = f", {count:,} of them in subgraphs" if (count := summary["nodes_in_subgraphs"]) else ""
    yield from ("", f"Operators: {counted(summary['node_count'], 'node')}{inside}")
    yield from _wrapped(", ".join(f"{name}={count}" for name, count in summary["operators"].items()), _INDENT)
    weights = summary["weights"]
    totals = (counted(weights["tensors"], "tensor"), counted(weights["values"], "value"))
    yield from ("", f"Weights: {readable_bytes(weights['bytes'])} in {', '.join(totals)}")
    places = [(f"in {data['file']}", data["bytes"]) for data in summary["external_data"]]
    yield from table([(name, readable_bytes(size)) for name, size in (*weights["bytes_by_type"].items(), *places)])
    if weights["largest"]:
        yield from ("", "Largest weights")
        yield from table([(w["name"], w["type"], readable_bytes(w["bytes"])) for w in weights["largest"]])


def node_lines(nodes: Sequence[dict[str, Any]]) -> Iterator[str]:
    yield from ("", "Nodes")
    yield from table([(_INDENT * node["depth"] + node["operator"], node["name"]) for node in nodes])


def check_lines(faults: dict[str, str | None]) -> Iterator[str]:
    yield from ("", "ONNX checker")
    yield from table([(name, f"FAILED: {fault}" if fault else "passed") for name, fault in faults.items()])


def dump_lines(file: OnnxFile, chosen: Collection[Node]) -> Iterator[str]:
    """Each graph's inputs, then a line a node, each weight coming just before its first use."""
    yield from _dump(f"graph {file.graph.name}", file.graph, chosen, {}, "")
    for function in file.functions:
        yield from _dump(f"function {function.name}", function, chosen, {}, "")


def _dump(title: str, graph: Graph, chosen: Collection[Node], outer: dict[str, str], indent: str) -> Iterator[str]:
    inner = indent + _INDENT
    unseen = outer | {weight.name: str(weight) for weight in graph.weights}
    yield f"{indent}{title} {{"
    yield from (f"{inner}input {name}: {type_}" for name, type_ in graph.inputs.items())
    for node in graph.nodes:
        if node in chosen or any(found in chosen for part in node.subgraphs.values() for found, _ in part.walk()):
            yield from (f"{inner}weight {name}: {unseen.pop(name)}" for name in node.inputs if name in unseen)
            arguments = [name or "_" for name in node.inputs] + [f"{k}={v}" for k, v in node.attributes.items()]
            yield f"{inner}{', '.join(node.outputs)} = {node.operator}({', '.join(arguments)})"
            for role, subgraph in node.subgraphs.items():
                yield from _dump(role, subgraph, chosen, unseen, inner + _INDENT)
    yield from (f"{inner}output {name}: {type_}" for name, type_ in graph.outputs.items())
    yield f"{indent}}}"


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent=indent, subsequent_indent=_INDENT, break_long_words=False)
