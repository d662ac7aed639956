"""What batch, eval and fit have in common: the options for rows and labels, and the guard on their outputs."""

import argparse
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from d3_decide.batch.inputs import Input
from d3_decide.cli.options import add_engine_options, add_json_option, add_max_pixels_option, engine_options
from d3_decide.cli.request_file import STDIN
from d3_decide.cli.request_flags import add_question_options, given_questions
from d3_decide.errors import RequestError
from d3_decide.rows import FORMATS
from d3_decide.store.local.files import require_folder_of

if TYPE_CHECKING:
    from d3_decide.evaluation.run import Study


def add_input_options(parser: argparse.ArgumentParser) -> None:
    """The rows, what to make of them, and the questions."""
    parser.add_argument("input", metavar="INPUT", help="CSV, TSV, JSON, lines, .gz, xlsx, Parquet, a folder, or -")
    group = parser.add_argument_group("input")
    group.add_argument("--input-format", choices=FORMATS, help="default: by the file's name")
    group.add_argument("--encoding", metavar="NAME", help="default: UTF-8")
    group.add_argument("--sheet", metavar="NAME", help="of a workbook that has several")
    for role, meaning in (
        ("state", "one gives its text as the state; several give a JSON object (default: all)"),
        ("image", "a column of image paths; repeatable"),
    ):
        group.add_argument(
            f"--{role}-column", dest=f"{role}_columns", action="append", default=[], metavar="NAME", help=meaning
        )
    add_max_pixels_option(group)
    add_question_options(parser)


def chosen_input(args: argparse.Namespace) -> Input:
    return Input(args.input, args.input_format, args.encoding, args.state_columns, args.image_columns, args.sheet)


def add_study_options(parser: argparse.ArgumentParser) -> None:
    add_input_options(parser)
    group = parser.add_argument_group("evaluation")
    label = "the column with a question's right answers; repeatable"
    group.add_argument(
        "--label", dest="labels", action="append", required=True, type=_label, metavar="QUESTION=COLUMN", help=label
    )
    target = "the share of answers above the threshold that must be right (default: 0.95)"
    group.add_argument("--target-precision", type=share, default=0.95, metavar="P", help=target)
    group.add_argument("--report", type=Path, metavar="FILE", help="write an HTML page with plots and mistakes")
    add_json_option(parser)
    add_engine_options(parser)


def chosen_study(args: argparse.Namespace) -> Study:
    from d3_decide.evaluation.report import require_replaceable
    from d3_decide.evaluation.run import Study

    if args.report:
        require_replaceable(args.report)
    model = args.model_dir or args.model
    return Study(given_questions(args), args.labels, model, engine_options(args), args.target_precision)


def protect_inputs(args: argparse.Namespace, *outputs: Path | None) -> None:
    """None stands for stdout."""
    files = [output for output in outputs if output]
    if len({os.path.normcase(file.resolve()) for file in files}) < len(files):
        raise RequestError(f"two outputs are both named {files[0]}; give each its own file")
    for output in outputs:
        if output:
            require_folder_of(output)
        for name in filter(None, (args.input, args.questions_file)):
            with suppress(OSError):  # a missing input is reported when it is opened
                read = os.fstat(sys.stdin.fileno()) if name == STDIN else Path(name).stat()
                written = output.stat() if output else os.fstat(sys.stdout.fileno())
                if stat.S_ISREG(read.st_mode) and os.path.samestat(read, written):
                    raise RequestError(f"the output {output or name} is also an input; choose another output")


def _label(text: str) -> tuple[str, str]:
    question, equals, column = (part.strip() for part in text.partition("="))
    if not question or (equals and not column):
        raise argparse.ArgumentTypeError(f"expected QUESTION=COLUMN, not {text!r}")
    return question, column or question


def share(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a number above 0 and up to 1, such as 0.95, not {text!r}")
    return float(text)
