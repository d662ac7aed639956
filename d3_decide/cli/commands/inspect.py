"""`d3 inspect`: look inside a model's graphs, or any ONNX file."""

import argparse
from itertools import chain
from pathlib import Path
from typing import Any, get_args

from d3_decide import store
from d3_decide.cli.options import add_json_option
from d3_decide.cli.program import FAILURE, SUCCESS
from d3_decide.cli.terminal import show
from d3_decide.errors import ModelError, UsageError
from d3_decide.messages import warn
from d3_decide.store.local.files import write_whole
from d3_decide.types import Precision


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="MODEL_OR_ONNX_FILE", help="an installed size, tiny, a folder or a file")
    parser.add_argument("--graph", metavar="NAME", help="which of a model's graphs (default: decoder)")
    parser.add_argument("--precision", choices=get_args(Precision), help="which of a size's installed precisions")
    parser.add_argument("--nodes", action="store_true", help="also list every node")
    parser.add_argument("--text", action="store_true", help="print the whole graph as text, in place of the summary")
    add_json_option(parser)
    parser.add_argument("--check", action="store_true", help="run the ONNX checker; on a model, for every graph")
    parser.add_argument("--svg", type=_svg_file, metavar="FILE", help="draw the graph with Graphviz")
    parser.add_argument("--layer", metavar="N", help="open one layer, or a block by name, in --svg, --nodes or --text")
    parser.epilog = "example: d3 inspect lite --svg layer.svg --layer 3"


def _svg_file(text: str) -> Path:
    if not text.lower().endswith(".svg"):  # so that a slip cannot write over a model
        raise argparse.ArgumentTypeError(f"expected a file name that ends in .svg, not {text!r}")
    return Path(text).expanduser()


def run(args: argparse.Namespace) -> int:
    if args.text and (args.json or args.nodes):
        raise UsageError("--text goes with neither --json nor --nodes")
    if args.layer is not None and not (args.svg or args.nodes or args.text):
        raise UsageError("--layer needs --svg, --nodes or --text")
    from d3_decide.cli import graph_text
    from d3_decide.inspection import blocks, dot, drawing, reading, summary

    paths, model = _find_graphs(args)
    file = reading.read(paths[0])
    layer = None if args.layer is None else blocks.choose_blocks(blocks.find_blocks(file.graph), args.layer)
    shown = layer or {node for node, _ in file.walk()}
    report = model | summary.summarise(file)
    if args.nodes:
        report["nodes"] = summary.list_nodes(file, shown)
    if args.check:
        report["check"] = {path.name: _fault(path) for path in paths}
    if args.svg:
        write_whole(args.svg, dot.render(drawing.draw(file, layer)))
    lines = chain(
        graph_text.dump_lines(file, shown) if args.text else graph_text.summary_lines(report),
        graph_text.node_lines(report["nodes"]) if args.nodes else (),
        graph_text.check_lines(report["check"]) if args.check else (),
    )
    show(report, lines, as_json=args.json)
    for data in report["external_data"]:
        if data["fault"] and not args.check:
            warn(data["fault"])
    return FAILURE if any(report.get("check", {}).values()) else SUCCESS


def _find_graphs(args: argparse.Namespace) -> tuple[list[Path], dict[str, Any]]:
    """The graph to show, then the others to check; and what the report says of their model."""
    path = Path(args.target).expanduser()
    if args.target not in store.MODEL_NAMES and path.is_file():
        if args.graph or args.precision:
            raise UsageError("--graph and --precision choose among a model's files, and this is one file")
        return [path], {}
    if path.suffix.lower() == ".onnx" and not path.exists():
        raise ModelError(f"the file {path} does not exist")
    if store.needs_fetching(args.target, args.precision):
        option = f" --precision {args.precision}" if args.precision else ""
        raise ModelError(f"{args.target} is not installed; run: d3 pull {args.target}{option}")
    folder = store.locate(args.target, args.precision)
    if folder.metadata.format == "ncnn":
        raise ModelError(f"{folder.path} is an ncnn export, and this command reads ONNX; its .param files are text")
    graphs = {Path(graph.file).stem: folder.path / graph.file for graph in folder.metadata.graphs}
    name = (args.graph or next(iter(graphs))).removesuffix(".onnx")
    if name not in graphs:
        raise ModelError(f"{args.target} has no graph {name!r}; it has {', '.join(graphs)}")
    facts = {"precision": folder.metadata.precision, "stand_in": folder.metadata.stand_in}
    model = {"name": folder.metadata.model_name, **facts, "graphs": list(graphs)}
    return [graphs[name]] if args.graph else list(graphs.values()), {"model": model}


def _fault(path: Path) -> str | None:
    from d3_decide.inspection import reading, summary

    # The checker does not see that external data is cut short.
    faults = [data["fault"] for data in summary.external_data(reading.read(path)) if data["fault"]]
    return "; ".join(faults) or reading.checker_fault(path)
