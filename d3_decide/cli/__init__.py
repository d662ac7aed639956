"""The `d3` command.

A subcommand is a module of its name in commands/, with add_arguments(parser) and run(args). Only the chosen one is
imported, and it leaves numpy and onnxruntime until run, so that help and usage errors are instant.
"""

import sys
from collections.abc import Sequence
from importlib import import_module

from d3_decide.cli.program import Parser, ShowVersion, run_program

COMMANDS = {
    "ask": "answer questions about a state, images or videos, given as options or as a JSON request",
    "batch": "answer questions for every row of a file, or every image in a folder; a stopped run resumes",
    "serve": "serve the System One protocol and a playground over HTTP",
    "eval": "measure a model or the output of `d3 batch` against your labels, choose a threshold, or compare two runs",
    "fit": "learn from your labels, and write questions that carry the fit and its threshold",
    "pull": "fetch a model: converted, from a GitHub Release; or else from Hugging Face, to convert here",
    "list": "show the installed models, their disk use and their self-checks",
    "rm": "remove models, or clear damaged, half-made and orphaned ones",
    "check": "verify an installed model's digests and test vectors; or compare int8 or fp16 with fp32",
    "doctor": "examine the packages, the machine and the store, and give each fault's repair",
    "export": "write a model as ONNX, portable ONNX or ncnn, checked against the default engine",
    "formats": "show what each export format supports",
    "inspect": "show, check or draw a model's graph, or any ONNX file",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run `d3` and return its exit code."""
    parser = Parser(prog="d3", description="Ask the Decision 3.0 models typed questions about a state.")
    parser.add_argument("--version", action=ShowVersion, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name in (sys.argv[1:] if argv is None else argv):
            command = import_module(f"d3_decide.cli.commands.{name}")
            subparser.set_defaults(run=command.run)
            command.add_arguments(subparser)
    return run_program(parser, argv)
