"""What goes into a picture: blocks for a large graph, and single nodes for a small graph or one layer."""

from collections import Counter
from collections.abc import Collection

from d3_decide.inspection.blocks import Blocks, find_blocks, scopes
from d3_decide.inspection.dot import Dot
from d3_decide.inspection.flow import Flow, Port, Vertex, without_shortcuts
from d3_decide.inspection.structure import Graph, Node, OnnxFile
from d3_decide.inspection.summary import counted, readable_bytes

_MOST_SINGLE_NODES = 60
_MOST_NAMES = 3
_PORT, _NEIGHBOUR, _PLAIN, _WEIGHTED, _CONTROL = "#dafbe1", "#eaeef2", "#ffffff", "#ddf4ff", "#fff8c5"
_BLOCK_COLOURS = ("#ddf4ff", "#fbefff", "#fff1e5", "#ffeff7")


def draw(file: OnnxFile, chosen: Collection[Node] | None = None) -> str:
    """In Graphviz's language."""
    flow = Flow(file.graph)
    # Only nodes that compute are drawn: a constant shows in the nodes that use it.
    blocks = {name: [n for n in nodes if n in flow.weights] for name, nodes in find_blocks(file.graph).items()}
    blocks = {name: nodes for name, nodes in blocks.items() if nodes}
    if chosen is not None:
        opened = ", ".join(name for name, nodes in blocks.items() if nodes[0] in chosen)
        dot = Dot([f"{file.path.name}: {opened}"])
        _draw_layer(dot, file.graph, flow, blocks, chosen)
    elif len(flow.weights) <= _MOST_SINGLE_NODES:
        dot = Dot([file.path.name])
        for port in flow.ports:
            dot.box(port, [port.name, port.type], _PORT)
        _draw_nodes(dot, file.graph, flow, flow.weights)
        dot.arrows(dict.fromkeys(flow.edges))
    else:
        dot = Dot([file.path.name, "An arrow that a longer path implies is left out."])
        _draw_blocks(dot, flow, blocks)
    return dot.source()


def _draw_blocks(dot: Dot, flow: Flow, blocks: Blocks) -> None:
    for port in flow.ports:
        dot.box(port, [port.name, port.type], _PORT)
    contents = {name: _contents(name, nodes) for name, nodes in blocks.items()}
    repeated = [kind for kind, count in Counter(contents.values()).items() if count > 1]
    for name, nodes in blocks.items():
        size = sum(weight.size for weight in {weight for node in nodes for weight in flow.weights[node]})
        facts = counted(len(nodes), "node") + (f", {readable_bytes(size)}" if size else "")
        kind = contents[name]
        colour = _BLOCK_COLOURS[repeated.index(kind) % len(_BLOCK_COLOURS)] if kind in repeated else _PLAIN
        dot.box(name, [f"{name}  ({facts})", kind], colour)
    owners = _owners(blocks)
    edges = dict.fromkeys((owners.get(source, source), owners.get(target, target)) for source, target in flow.edges)
    inputs, outputs = ([port for port in flow.ports if port.is_output == side] for side in (False, True))
    order: list[Vertex | str] = [*inputs, *blocks, *outputs]
    kept = without_shortcuts(order, [(source, target) for source, target in edges if source != target])
    dot.arrows(kept)


def _contents(block: str, nodes: list[Node]) -> str:
    """The scopes inside a block, or else its commonest operators."""
    depth = block.count("/") + 1
    parts = list(dict.fromkeys(part for node in nodes for part in scopes(node.name)[depth : depth + 1]))
    names = parts or [name for name, _ in Counter(map(_operator, nodes)).most_common()]
    return ", ".join(names[:_MOST_NAMES]) + (", …" if len(names) > _MOST_NAMES else "")


def _draw_layer(dot: Dot, graph: Graph, flow: Flow, blocks: Blocks, chosen: Collection[Node]) -> None:
    _draw_nodes(dot, graph, flow, chosen)
    owners = _owners(blocks)

    def end(vertex: Vertex, side: str) -> Vertex | tuple[str, str]:
        """A block that both feeds the layer and reads it is drawn twice, above and below."""
        return vertex if isinstance(vertex, Port) or vertex in chosen else (side, owners[vertex])

    edges = dict.fromkeys((end(a, "from"), end(b, "to")) for a, b in flow.edges if a in chosen or b in chosen)
    for key in dict.fromkeys(key for edge in edges for key in edge):
        if isinstance(key, Port):
            dot.box(key, [key.name, key.type], _PORT)
        elif isinstance(key, tuple):
            dot.box(key, [" ".join(key)], _NEIGHBOUR)
    dot.arrows(edges)


def _draw_nodes(dot: Dot, graph: Graph, flow: Flow, chosen: Collection[Node]) -> None:
    for node in graph.nodes:
        if node in chosen and node in flow.weights:
            weights = [weight.type for weight in flow.weights[node] if not weight.values]
            colour = _CONTROL if node.subgraphs else _WEIGHTED if weights else _PLAIN
            dot.box(node, [*_title(node), *weights], colour)
        for role, subgraph in node.subgraphs.items():
            with dot.frame(role):
                _draw_nodes(dot, subgraph, flow, chosen)


def _title(node: Node) -> list[str]:
    """The end of its name, under its operator if the name does not tell that."""
    name = "/".join(node.name.strip("/").split("/")[-2:])
    if not name or name.rpartition("/")[2].split("_")[0] == _operator(node):
        return [name or _operator(node)]
    return [_operator(node), name]


def _operator(node: Node) -> str:
    return node.operator.rpartition(".")[2]


def _owners(blocks: Blocks) -> dict[Vertex, str]:
    return {node: name for name, nodes in blocks.items() for node in nodes}
