"""`d3 check`: whether an installed model is sound; or what a lower precision costs in answers, and gains in speed."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from d3_decide.cli.options import add_engine_options, add_json_option, chosen_model, engine_options
from d3_decide.cli.program import FAILURE, SUCCESS
from d3_decide.cli.terminal import show, write_error
from d3_decide.errors import ModelError, UsageError
from d3_decide.settings import Settings
from d3_decide.store import lookup
from d3_decide.store.local import inventory

if TYPE_CHECKING:
    from d3_decide.store.checks.audit import Audit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    requests = "requests to compare on: one in JSON, an array, or JSON Lines; - reads stdin (default: built-in)"
    parser.add_argument("file", nargs="?", metavar="FILE", help=requests)
    baseline = "the model in fp32 (default: made from the same checkpoint)"
    parser.add_argument("--baseline", type=Path, metavar="FOLDER", help=baseline)
    add_json_option(parser)
    add_engine_options(parser, precision_help="int8 or fp16: compare it with fp32, converting what is missing")
    parser.epilog = "examples: d3 check --model lite-int8; d3 check --precision int8 my-requests.jsonl"


def run(args: argparse.Namespace) -> int:
    from d3_decide.cli import comparison
    from d3_decide.store.checks import audit

    if args.precision not in (None, "fp32"):
        return comparison.run(args)
    if args.file is not None or args.baseline is not None:
        raise UsageError("say what to compare with fp32: --precision int8, or --precision fp16")
    if args.permutation_average or args.max_tokens:
        raise UsageError("the test vectors are asked as published, without --permutation-average or --max-tokens")
    entry = lookup.installed(chosen_model(args), args.precision)
    if entry.metadata and args.precision not in (None, own := entry.metadata.precision):
        raise ModelError(f"{entry.path} holds an {own} model, not {args.precision}; leave the precision out")
    given = {name: value for name, value in engine_options(args).items() if name != "precision"}
    write_error(f"Checking {entry.path}.")
    result = audit.run(entry, Settings(**given))
    show(asdict(result), _lines(result) + comparison.seven_bits(result.int8_activation_bits), as_json=args.json)
    if result.file_faults:
        write_error(inventory.repair(entry))
    return FAILURE if result.outcome == "failed" else SUCCESS


def _lines(result: Audit) -> list[str]:
    lines = [f"{result.name} ({result.model}, {result.precision}): {result.outcome}"]
    lines += [f"  digests  {fault}" for fault in result.file_faults or [f"all {result.files} files match"]]
    lines += [f"  vectors  {fault}" for fault in result.vector_faults]
    if result.file_faults:
        lines.append("  vectors  not asked")
    elif result.unchecked_because and not result.vector_faults:
        lines.append(f"  vectors  unchecked: {result.unchecked_because}")
    elif not result.vector_faults:
        lines += [f"  vectors  {name}: within {gap:.2g} of the published" for name, gap in result.largest_gaps.items()]
    if result.drift or result.advice:
        lines.append(f"  drift    {result.advice or f'from fp32, when it was converted: {result.drift}'}")
    if result.media_refusal:
        lines.append(f"  images   {result.media_refusal}")
    return lines
