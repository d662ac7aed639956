"""`d3 formats`: what each export format supports."""

import argparse
from dataclasses import asdict
from typing import Any

from d3_decide.cli.options import add_json_option
from d3_decide.cli.program import SUCCESS
from d3_decide.cli.terminal import show
from d3_export.formats import FORMATS, SHORTEST_EXPORT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="also say whether this size or checkpoint folder can be exported here")
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    rows = {name: asdict(format) | {"shortest": SHORTEST_EXPORT} for name, format in FORMATS.items()}
    if args.model is not None:
        from d3_decide.store import export, lookup

        source = lookup.convertible(args.model)
        for name, row in rows.items():
            row["refusal"] = export.refusal_of_size(source, name)
    show(rows, (line for name, row in rows.items() for line in _lines(name, row)), as_json=args.json)
    return SUCCESS


def _lines(name: str, row: dict[str, Any]) -> list[str]:
    count, least, most = "several" if row["several_lengths"] else "one", row["shortest"], row["longest"]
    facts = {
        "runs on": row["runs_on"],
        "precisions": ", ".join(row["precisions"]),
        "lengths": f"{count}, of {least} to {most} tokens{'' if row['is_fixed'] else '; and a graph for any length'}",
        "images": "up to --max-pixels" if row["is_fixed"] else "any size",
        "sizes": "all" if row["maps_weights"] else "those whose weights fit in memory",
        "extra": row["extra"],
    }
    if "refusal" in row:
        facts["this model"] = f"no: {row['refusal']}" if row["refusal"] else "yes"
    return [name, *(f"  {label:<12}{fact}" for label, fact in facts.items())]
