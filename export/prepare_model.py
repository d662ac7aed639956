"""Convert a Decision 3.0 checkpoint into a model folder: verify it, convert it and run the self-check."""

import argparse
import sys
from pathlib import Path
from typing import get_args

from d3_decide import store
from d3_decide.cli.program import SUCCESS, Parser, run_program
from d3_decide.errors import UsageError
from d3_decide.messages import say
from d3_decide.types import Precision


def run(args: argparse.Namespace) -> int:
    if not args.model and not args.hf_dir:
        raise UsageError("give --model, --hf-dir or both")
    if args.hf_dir and args.model in store.TINY_MODELS:
        raise UsageError(f"{args.model} has no pin to check --hf-dir against; leave one of them out")
    folder = store.prepare(
        args.hf_dir or args.model,
        args.out,
        precision=args.precision,
        seq_lens=args.seq_len,
        vision=not args.skip_vision,
        size=args.model,
    )
    check = folder.metadata.check
    outcome = "passed for text only" if check.vision_fault else check.outcome
    say(f"Saved {folder.metadata.model_name} in {folder.path} (self-check: {outcome}).")
    return SUCCESS


def main() -> int:
    parser = Parser(description=__doc__, run=run)
    parser.add_argument("--model", choices=store.MODEL_NAMES, help="a size to download, or a tiny stand-in")
    parser.add_argument(
        "--hf-dir", type=Path, metavar="FOLDER", help="a checkpoint folder; with --model, it must match that size's pin"
    )
    parser.add_argument("--out", type=Path, required=True, help="a new or empty folder, or a model folder to replace")
    parser.add_argument("--precision", choices=get_args(Precision), default="fp32", help="default: fp32")
    parser.add_argument(
        "--seq-len",
        type=int,
        action="append",
        metavar="N",
        help="write a fixed-length graph for N tokens; repeatable (default: the usual buckets, 128 to 2048)",
    )
    parser.add_argument("--skip-vision", action="store_true", help="leave out the vision tower: a model for text only")
    return run_program(parser)


if __name__ == "__main__":
    sys.exit(main())
