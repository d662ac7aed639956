"""Writes Graphviz's language, and has `dot` lay it out as SVG."""

import shutil
import subprocess
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

from d3_decide.errors import D3Error
from d3_decide.messages import printable

_FONT = 'fontname="Helvetica,Arial,sans-serif" fontsize=11'
_LONGEST_LINE = 64
_MOST_SECONDS = 60
# dot reads backslash escapes and HTML entities in a label; XML has no place for the last two.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\ufffe": "\ufffd", "\uffff": "\ufffd"})


class Dot:
    """A file's names go into labels only, as text."""

    def __init__(self, caption: Iterable[str]) -> None:
        self._ids: dict[Hashable, int] = {}
        self._lines = [
            f"graph [{_FONT} label={_label(caption)} labelloc=t ranksep=0.22 nodesep=0.2 pad=0.15 newrank=true]",
            f'node [{_FONT} shape=box style="rounded,filled" color="#8b949e" height=0.3 margin="0.14,0.05"]',
            'edge [color="#6e7781" arrowsize=0.6]',
        ]

    def box(self, key: Hashable, lines: Iterable[str], colour: str) -> None:
        self._lines.append(f'{self._id(key)} [label={_label(lines)} fillcolor="{colour}"]')

    def arrows(self, edges: Iterable[tuple[Hashable, Hashable]]) -> None:
        self._lines += [f"{self._id(source)} -> {self._id(target)}" for source, target in edges]

    @contextmanager
    def frame(self, title: str) -> Iterator[None]:
        self._lines.append(f"subgraph cluster{len(self._lines)} {{")
        self._lines.append(f'graph [label={_label([title])} labeljust=l style="rounded,dashed" color="#bf8700"]')
        yield
        self._lines.append("}")

    def source(self) -> str:
        return "\n".join(["digraph onnx {", *self._lines, "}"])

    def _id(self, key: Hashable) -> int:
        return self._ids.setdefault(key, len(self._ids))


def render(source: str) -> bytes:
    if not (program := shutil.which("dot")):
        raise D3Error(
            "drawing needs Graphviz's dot on the PATH; install it with: "
            "apt install graphviz, brew install graphviz, or winget install graphviz"
        )
    try:
        result = subprocess.run([program, "-Tsvg"], input=source.encode(), capture_output=True, timeout=_MOST_SECONDS)
    except subprocess.TimeoutExpired:
        raise D3Error(f"dot did not finish the drawing in {_MOST_SECONDS} s; draw a part with --layer") from None
    if result.returncode:
        raise D3Error(f"dot could not draw the graph: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout


def _label(lines: Iterable[str]) -> str:
    shown = (printable(line) for line in lines if line)
    short = (line if len(line) <= _LONGEST_LINE else f"{line[:30]}…{line[-30:]}" for line in shown)
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in short) + '"'
