"""`d3 list`: the installed models, and the downloads that they were made from."""

import argparse
from dataclasses import asdict
from typing import Any

from d3_decide.cli.options import add_json_option
from d3_decide.cli.program import SUCCESS
from d3_decide.cli.terminal import show, table
from d3_decide.folder import ModelFolder
from d3_decide.metadata import DriftRecord
from d3_decide.store import home
from d3_decide.store.local import hub_copies, inventory
from d3_decide.store.local.inventory import LEFTOVER_STATES, Entry
from d3_decide.store.local.places import readable_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    models = [_describe(entry) for entry in inventory.entries()]
    copies = [
        {"size": size, "path": str(copy.snapshot), "bytes": copy.bytes, "complete": copy.is_complete}
        for size, copy in hub_copies.find().items()
    ]
    result = {"home": str(home()), "models": models, "hub_cache": str(hub_copies.cache()), "hub_copies": copies}
    show(result, _lines(result), as_json=args.json)
    return SUCCESS


def _describe(entry: Entry) -> dict[str, Any]:
    row: dict[str, Any] = {"name": entry.name, "path": str(entry.path), "state": entry.state, "problem": entry.problem}
    row["bytes"] = inventory.disk_bytes(entry.path.resolve())
    if (metadata := entry.metadata) is None:
        unknown = "model size stand_in format precision modalities source self_check drift advice"
        return row | dict.fromkeys(unknown.split())
    size, check = inventory.published_size(metadata), metadata.check
    passed = "passed on text" if check.vision_fault else "passed"
    return row | {
        "model": metadata.model_name,
        "size": size,
        "stand_in": metadata.stand_in,
        "format": metadata.format,
        "precision": metadata.precision,
        "modalities": ModelFolder(entry.path, metadata).modalities,
        "source": metadata.source.kind,
        "self_check": passed if size and check.outcome == "passed" else "unchecked",
        "drift": check.drift and asdict(check.drift),
        "advice": inventory.advice(entry),
    }


def _lines(result: dict[str, Any]) -> list[str]:
    rows = [("NAME", "SIZE", "PRECISION", "READS", "DISK", "SELF-CHECK", "STATE")]
    for model in result["models"]:
        size = model["size"] or (model["precision"] and ("stand-in" if model["stand_in"] else "fine-tune"))
        reads, disk = ",".join(model["modalities"] or ()), readable_size(model["bytes"])
        rows.append((model["name"], size, model["precision"], reads, disk, model["self_check"], model["state"]))
    lines = [f"No model is installed in {result['home']}. `d3 pull` installs one."]
    if result["models"]:
        lines = [f"Models (the store is {result['home']}):", *table([cell or "-" for cell in row] for row in rows)]
    for model in result["models"]:
        drift = model["drift"] and f"drift from fp32: {DriftRecord(**model['drift'])}"
        lines += [f"{model['name']}: {remark}" for remark in (model["problem"], drift, model["advice"]) if remark]
    exports = [model for model in result["models"] if model["format"] not in (None, "onnx")]
    lines += [f"{model['name']}: an {model['format']} export, with fixed lengths only" for model in exports]
    if any(model["state"] in LEFTOVER_STATES for model in result["models"]):
        lines.append("`d3 rm --leftovers` clears the store's damaged, half-made and orphaned folders.")
    if copies := result["hub_copies"]:
        lines += ["", f"Downloads in {result['hub_cache']} (`d3 rm SIZE --hub-only` removes one):"]
        lines += table(
            (c["size"], readable_size(c["bytes"]), "complete" if c["complete"] else "partial") for c in copies
        )
    return lines
