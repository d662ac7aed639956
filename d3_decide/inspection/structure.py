"""What an ONNX file holds, as plain values."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

CONSTANT = "Constant"


@dataclass(frozen=True)
class Weight:
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int  # in bytes
    file: str | None  # where it is external data
    offset: int
    values: str | None  # where they are few

    @property
    def type(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __str__(self) -> str:
        if self.file is not None:
            return f"{self.type} in {self.file} at {self.offset}"
        return f"{self.type} {self.values}" if self.values else self.type


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    operator: str  # with its domain, unless that is the standard one
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, str]
    weights: list[Weight]  # those among its attributes
    subgraphs: dict[str, Graph]


@dataclass(frozen=True)
class Graph:
    name: str
    inputs: dict[str, str]  # each name's type
    outputs: dict[str, str]
    weights: list[Weight]
    nodes: list[Node]

    def walk(self, depth: int = 0) -> Iterator[tuple[Node, int]]:
        """Every node, followed by those of its subgraphs, with how deep it lies."""
        for node in self.nodes:
            yield node, depth
            for subgraph in node.subgraphs.values():
                yield from subgraph.walk(depth + 1)

    def all_weights(self) -> Iterator[Weight]:
        yield from self.weights
        for node in self.nodes:
            yield from node.weights
            for subgraph in node.subgraphs.values():
                yield from subgraph.all_weights()


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    producer: str
    ir_version: int
    opsets: dict[str, int]
    graph: Graph
    functions: list[Graph]

    def walk(self) -> list[tuple[Node, int]]:
        return [found for graph in (self.graph, *self.functions) for found in graph.walk()]

    def weights(self) -> list[Weight]:
        return [weight for graph in (self.graph, *self.functions) for weight in graph.all_weights()]
