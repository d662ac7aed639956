"""Turn converted model folders into GitHub Release assets, and print the command that uploads them."""

import argparse
import sys
from pathlib import Path

import assets
from d3_decide.cli.options import positive_integer
from d3_decide.cli.program import SUCCESS, Parser, run_program
from d3_decide.cli.terminal import quoted, write_result
from d3_decide.errors import UsageError
from d3_decide.folder import ModelFolder
from d3_decide.messages import say
from d3_decide.store.names import full_name


def run(args: argparse.Namespace) -> int:
    if args.name and len(args.name) != len(args.folders):
        raise UsageError("give one --name for each FOLDER, or none")
    if args.part_size > assets.PART_BYTES:
        raise UsageError(f"--part-size can be at most {assets.PART_BYTES:,}")
    if args.tag.startswith("-"):
        raise UsageError("a tag cannot start with -")
    folders: dict[str, ModelFolder] = {}
    for index, path in enumerate(args.folders):
        folder = ModelFolder.open(path.expanduser().resolve())
        given = args.name[index] if args.name else folder.metadata.source.size or folder.path.name
        if (name := full_name(given, folder.metadata.precision)) in folders:
            raise UsageError(f"two folders would be released as {name}; tell them apart with --name")
        folders[name] = folder
    written = assets.write(folders, args.out.expanduser().absolute(), args.part_size)
    say(f"Wrote {len(written)} assets to {args.out}, and uploaded nothing. To publish them:")
    command = ["gh", "release", "create", args.tag, *(["--repo", args.repo] if args.repo else [])]
    command += ["--title", args.tag, "--notes", f"Models for d3-decide: {', '.join(folders)}", *map(str, written)]
    write_result(quoted(*command))
    return SUCCESS


def main(argv: list[str] | None = None) -> int:
    parser = Parser(description=__doc__, run=run)
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER", help="a converted model")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--name", action="append", help="one for each FOLDER (default: its published size, or else the folder's name)"
    )
    parser.add_argument("--tag", default="models-v1", help="for the printed command (default: %(default)s)")
    parser.add_argument("--repo", metavar="OWNER/NAME", help="for the printed command (default: the current one)")
    parser.add_argument(
        "--part-size", type=positive_integer, default=assets.PART_BYTES, metavar="BYTES", help="default: %(default)s"
    )
    return run_program(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
