"""`d3 export`: a self-contained folder for another machine or another runtime."""

import argparse
from pathlib import Path

from d3_decide.cli.options import add_count, add_model_options, chosen_model
from d3_decide.cli.program import SUCCESS
from d3_decide.cli.terminal import write_result
from d3_decide.exporting import DEFAULT_SEQ_LEN, export_model
from d3_decide.messages import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", default="onnx", help="one of those that `d3 formats` shows (default: onnx)")
    add("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder, or an earlier export")
    lengths = f"the fixed lengths in tokens; ncnn takes one (default: {DEFAULT_SEQ_LEN})"
    add_count(parser, "--seq-len", lengths, action="extend", nargs="+")
    pixels = "the largest image that a fixed vision graph takes (default: 307200, which is 640x480)"
    add_count(parser, "--max-pixels", pixels)
    add_model_options(parser, "default: fp32")
    parser.epilog = "example: d3 export --model edge --format onnx-portable --seq-len 256 512 --output edge-portable"


def run(args: argparse.Namespace) -> int:
    path = export_model(
        chosen_model(args),
        args.output,
        format=args.format,
        seq_len=args.seq_len or DEFAULT_SEQ_LEN,
        precision=args.precision or "fp32",
        max_pixels=args.max_pixels,
    )
    write_result(printable(str(path)))
    return SUCCESS
