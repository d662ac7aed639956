"""`d3 pull`, which download_model.py runs too."""

import argparse
from pathlib import Path
from typing import get_args

from d3_decide.cli.options import add_count
from d3_decide.cli.program import SUCCESS
from d3_decide.cli.terminal import write_result
from d3_decide.errors import UsageError
from d3_decide.messages import printable, stand_in_notice, warn
from d3_decide.settings import DEFAULT_SIZE
from d3_decide.types import Precision


def add_arguments(parser: argparse.ArgumentParser, dest: Path | None = None) -> None:
    names = f"a size (default: {DEFAULT_SIZE}), a variant such as lite-int8, or a fine-tune in a Release"
    parser.add_argument("names", nargs="*", metavar="NAME", help=names)
    parser.add_argument("--model", action="extend", nargs="+", default=[], metavar="NAME", help="the same as NAME")
    parser.add_argument("--precision", choices=get_args(Precision), help="default: fp32, or the one in NAME")
    parser.add_argument(
        "--dest", type=Path, default=dest, metavar="DIR", help=f"write DIR/NAME (default: {dest or 'D3_HOME/models'})"
    )
    add_count(parser, "--seq-len", "only these buckets (default: all)", action="extend", nargs="+", default=[])
    parser.add_argument("--list", action="store_true", help="show the files and their sizes, and fetch none")
    group = parser.add_argument_group("Release")
    where = group.add_mutually_exclusive_group()
    where.add_argument("--repo", metavar="OWNER/NAME", help="a public GitHub repository (default: D3_ONNX_REPO)")
    where.add_argument("--base-url", metavar="URL", help="any web folder that holds the assets")
    group.add_argument("--tag", help="the repository's Release (default: latest)")
    for option, effect in (("--include", "keep only"), ("--exclude", "leave out")):
        text = f"{effect} the optional graphs whose file names match"
        group.add_argument(option, action="extend", nargs="+", default=[], metavar="GLOB", help=text)


def run(args: argparse.Namespace) -> int:
    from d3_decide.store import delivery
    from d3_decide.store.local.places import stored
    from d3_decide.store.names import full_name
    from d3_decide.store.remote.manifest import Selection
    from d3_decide.store.remote.release import Release

    release = Release.chosen(args.repo, args.tag, args.base_url)
    if args.tag is not None and (args.base_url or not release):
        raise UsageError("--tag needs a repository: --repo or D3_ONNX_REPO, and no --base-url")
    if (args.include or args.exclude) and not release:
        raise UsageError("--include and --exclude need a Release: --repo, --base-url or D3_ONNX_REPO")
    selection = Selection(args.include, args.exclude, args.seq_len)
    for name in dict.fromkeys(full_name(name, args.precision) for name in args.names + args.model or [DEFAULT_SIZE]):
        if args.list:
            for file, length in delivery.contents(name, release, selection).items():
                write_result(f"{'?' if length is None else f'{length:,}':>15}  {name}/{file}")
            continue
        folder = delivery.pull(name, args.dest / name if args.dest else stored(name), release, selection)
        if folder.metadata.stand_in:
            warn(stand_in_notice(name))
        write_result(printable(str(folder.path)))
    return SUCCESS
