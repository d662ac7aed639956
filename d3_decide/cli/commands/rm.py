"""`d3 rm`: remove models, leftovers and downloads."""

import argparse
import os
from pathlib import Path

from d3_decide.cli.program import SUCCESS
from d3_decide.cli.terminal import write_error, write_result
from d3_decide.errors import ModelError, UsageError
from d3_decide.messages import printable
from d3_decide.store import home
from d3_decide.store.local import hub_copies, inventory, removal
from d3_decide.store.local.hub_copies import HubCopy
from d3_decide.store.local.places import readable_size
from d3_decide.store.local.removal import Removal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help="a name from `d3 list`, or a converted folder such as ./models/lite"
    )
    hub = parser.add_mutually_exclusive_group()
    hub.add_argument("--hub", action="store_true", help="also remove the size's download in the Hugging Face cache")
    hub.add_argument("--hub-only", action="store_true", help="remove that download, and keep the model")
    parser.add_argument("--leftovers", action="store_true", help="clear damaged, half-made and orphaned folders")
    parser.add_argument("--dry-run", action="store_true", help="say what would be removed, and remove nothing")
    parser.epilog = "example: d3 rm lite lite-int8 --hub"


def run(args: argparse.Namespace) -> int:
    if not args.models and (args.hub or args.hub_only or not args.leftovers):
        raise UsageError("name a model (`d3 list` shows them), or give --leftovers alone")

    folders, copies = _targets(args)
    for folder in folders:  # every refusal comes before the first removal
        removal.require_removable(folder)
    for copy in copies:
        hub_copies.removable(copy)
    for folder in folders:
        _report(removal.remove(folder, dry_run=args.dry_run), args.dry_run)
    for copy in copies:
        _report(removal.remove_hub_copy(copy, dry_run=args.dry_run), args.dry_run)
    if args.leftovers:
        removals = removal.remove_leftovers(dry_run=args.dry_run)
        for done in removals:
            _report(done, args.dry_run)
        if not removals:
            write_error("There are no leftovers.")
    return SUCCESS


def _targets(args: argparse.Namespace) -> tuple[list[Path], list[HubCopy]]:
    folders, copies, cached = [], {}, hub_copies.find()
    for model in args.models:
        folder = _folder(model)
        size = inventory.VARIANTS[model][0] if model in inventory.VARIANTS else None
        if size is None and folder and (metadata := inventory.examine(folder).metadata):
            size = inventory.published_size(metadata)
        copy = cached.get(size or "") if args.hub or args.hub_only else None
        if copy:
            copies[copy.size] = copy
        elif args.hub_only:
            raise ModelError(f"{hub_copies.cache()} holds no download of {model}")
        elif folder is None:
            nearby = [f"./{path}" for path in (model, f"models/{model}") if model and Path(path).is_dir()]
            hint = f"For the folder here, write {nearby[0]}" if nearby else "`d3 list` shows what is there"
            raise ModelError(f"{home()} holds no model named {model!r}. {hint}")
        if folder and not args.hub_only:
            folders.append(folder)
    return list(dict.fromkeys(folders)), list(copies.values())


def _folder(model: str) -> Path | None:
    """A bare word is only ever a name in the store."""
    if model not in (".", "..") and Path(model).name == model:
        return inventory.stored_folder(model)
    path = Path(model).expanduser().absolute()
    if not os.path.lexists(path):
        raise ModelError(f"the model folder {path} does not exist")
    return path.resolve() if path.name == ".." else path


def _report(removal: Removal, dry_run: bool) -> None:
    line = f"{'Would remove' if dry_run else 'Removed'} {removal.path} ({readable_size(removal.freed_bytes)})"
    if removal.kept:
        line += f", except for what d3-decide did not put there: {', '.join(removal.kept)}"
    if removal.shares_blobs:
        line += ". Its large files are in the cache's shared store, which `hf cache prune` frees"
    write_result(printable(f"{line}."))
