"""Which node feeds which, through Loop, If and Scan bodies."""

from collections import ChainMap
from dataclasses import dataclass

from d3_decide.inspection.structure import CONSTANT, Graph, Node, Weight


@dataclass(frozen=True)
class Port:
    """One of the whole graph's inputs or outputs."""

    name: str
    type: str
    is_output: bool = False


Vertex = Node | Port
_Scope = ChainMap[str, list[Vertex]]


class Flow:
    """Data enters a subgraph through its node, and leaves from the nodes that make the subgraph's outputs."""

    def __init__(self, graph: Graph) -> None:
        self.edges: list[tuple[Vertex, Vertex]] = []
        self.weights: dict[Node, list[Weight]] = {}
        defaults = {weight.name for weight in graph.weights}
        self.ports = [Port(name, type_) for name, type_ in graph.inputs.items() if name not in defaults]
        sources: _Scope = ChainMap({port.name: [port] for port in self.ports})
        self._follow(graph, sources, ChainMap())
        for name, type_ in graph.outputs.items():
            self.ports.append(port := Port(name, type_, is_output=True))
            self.edges += [(source, port) for source in sources.get(name, [])]

    def _follow(self, graph: Graph, sources: _Scope, weights: ChainMap[str, Weight], owner: Node | None = None) -> None:
        weights = weights.new_child({weight.name: weight for weight in graph.weights})
        for node in graph.nodes:
            if node.operator == CONSTANT:
                weights.update(zip(node.outputs, node.weights, strict=False))
                continue
            self.weights[node] = [weights[name] for name in node.inputs if name in weights]
            self.edges += [(source, node) for name in node.inputs if name for source in sources.get(name, [])]
            if owner:  # ties a branch, which takes no inputs, to its If
                self.edges.append((owner, node))
                owner = None
            results: dict[str, list[Vertex]] = {name: [] for name in node.outputs}
            for subgraph in node.subgraphs.values():
                inner = sources.new_child({name: [node] for name in subgraph.inputs})
                self._follow(subgraph, inner, weights, node)
                # Paired from the end, since a Loop's body has one more output, its condition, at the front.
                for name, made in zip(reversed(node.outputs), reversed(subgraph.outputs), strict=False):
                    results[name] += inner.get(made, [])
            sources.update({name: makers or [node] for name, makers in results.items()})


def without_shortcuts[T](order: list[T], edges: list[tuple[T, T]]) -> list[tuple[T, T]]:
    """Leaves out each forward edge whose ends a longer forward path joins too."""
    place = {item: index for index, item in enumerate(order)}
    reach = dict.fromkeys(order, 0)  # a bit for each item that can be reached
    kept = []
    for source, target in sorted(edges, key=lambda edge: (-place[edge[0]], place[edge[1]])):
        if not reach[source] >> place[target] & 1:
            kept.append((source, target))
            if place[target] > place[source]:
                reach[source] |= reach[target] | 1 << place[target]
    return kept[::-1]
