"""Groups nodes into blocks by their names: `layers.3/mlp/Mul_2` is in the block `layers.3`, which is layer 3."""

import re
from itertools import groupby

from d3_decide.errors import RequestError
from d3_decide.inspection.structure import CONSTANT, Graph, Node

Blocks = dict[str, list[Node]]
_LAYER = re.compile(r"(?:^|[./_])(\d{1,9})$")
_RUN_LENGTH = 40
_MOST_NAMES_SHOWN = 30


def find_blocks(graph: Graph) -> Blocks:
    """Nodes whose names are not paths are grouped in file order, as `nodes.1-40`."""
    nodes = [node for node, _ in graph.walk()]
    blocks: Blocks = {}
    for name, group in groupby(enumerate(nodes, 1), lambda numbered: _block_name(numbered[1].name)):
        numbers, members = zip(*group, strict=True)
        if name:
            blocks.setdefault(name, []).extend(members)
            continue
        for start in range(0, len(members), _RUN_LENGTH):
            run = members[start : start + _RUN_LENGTH]
            blocks.setdefault(f"nodes.{numbers[start]}-{numbers[start] + len(run) - 1}", []).extend(run)
    return blocks


def choose_blocks(blocks: Blocks, wanted: str) -> set[Node]:
    """The nodes of the block with this name, or of each block with this layer number."""
    names = [wanted] if wanted in blocks else [name for name in blocks if _layer_number(name) == wanted]
    if not names:
        known = [name for name, nodes in blocks.items() if any(node.operator != CONSTANT for node in nodes)]
        listed = ", ".join(known[:_MOST_NAMES_SHOWN]) + (", ..." if len(known) > _MOST_NAMES_SHOWN else "")
        raise RequestError(f"this graph has no layer or block {wanted!r}; its blocks are {listed or 'none'}")
    return {node for name in names for node in blocks[name]}


def scopes(name: str) -> list[str]:
    return [part for part in name.split("/")[:-1] if part]


def _block_name(name: str) -> str | None:
    path = scopes(name)
    end = next((index for index, part in enumerate(path) if _LAYER.search(part)), 0)
    return "/".join(path[: end + 1]) or None


def _layer_number(block: str) -> str | None:
    return str(int(found[1])) if (found := _LAYER.search(block)) else None
