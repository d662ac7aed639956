"""`d3 batch`: answer the same questions for every row of a file."""

import argparse
import codecs
import sys
from pathlib import Path
from typing import Any

from d3_decide.cli.options import add_engine_options, chosen_model, engine_options
from d3_decide.cli.program import FAILURE, SUCCESS
from d3_decide.cli.request_file import STDIN
from d3_decide.cli.request_flags import given_questions
from d3_decide.cli.row_options import add_input_options, chosen_input, protect_inputs, share
from d3_decide.cli.terminal import write_error, write_result
from d3_decide.errors import UsageError
from d3_decide.inference.questions import valid_questions
from d3_decide.messages import printable, say
from d3_decide.rows.names import find_name, listed

_FORMAT_BY_SUFFIX = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_options(parser)
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", type=Path, metavar="FILE", help="a .csv or .jsonl file (default: stdout)")
    group.add_argument("--output-format", choices=("csv", "jsonl"), help="default: by the file's name; jsonl on stdout")
    group.add_argument("--probabilities", action="store_true", help="in CSV, add a column for every option")
    accept = "accept an answer from this probability up; repeatable"
    group.add_argument(
        "--threshold", dest="thresholds", action="append", default=[], type=_threshold, metavar="Q=P", help=accept
    )
    group.add_argument("--unsure", type=Path, metavar="FILE", help="also write the rows not accepted: .csv or .jsonl")
    again = group.add_mutually_exclusive_group().add_argument
    again("--overwrite", action="store_true", help="replace the output, rather than resume or refuse")
    again("--update", action="store_true", help="keep the output's answers for unchanged rows, and ask the rest")
    parser.add_argument("--ray", metavar="ADDRESS", help="run on a Ray cluster; 'local' starts one")
    add_engine_options(parser)
    parser.epilog = 'example: d3 batch in.csv --state-column text --noul "refund=Do they want money back?" -o out.csv'


def run(args: argparse.Namespace) -> int:
    from d3_decide.batch.run import run_batch

    if args.output == Path(STDIN):
        args.output = None
    by_name = _FORMAT_BY_SUFFIX.get(args.output.suffix.lower()) if args.output else "jsonl"
    if not (output_format := args.output_format or by_name):
        raise UsageError(f"cannot tell the format of {args.output}; end it in .csv or .jsonl, or give --output-format")
    if args.update and not args.output:
        raise UsageError("--update needs -o, with the output to bring up to date")
    questions, model = _with_thresholds(args), (chosen_model(args), engine_options(args))
    protect_inputs(args, args.output, *filter(None, [args.unsure]))
    how = {"probabilities": args.probabilities, "overwrite": args.overwrite, "update": args.update, "ray": args.ray}
    how["unsure"] = args.unsure and _unsure(args.unsure, Path(args.input), questions)
    summary = run_batch(chosen_input(args), questions, *model, args.output or _to_stdout, output_format, **how)
    done, failed, empty = summary.counts
    unasked = f", {empty:,} empty and left unanswered" * bool(empty)
    unasked += f"; kept {summary.kept:,} and asked {done - empty - summary.kept:,}" * bool(args.update or summary.kept)
    first = printable(f" Row {bad.row.number:,}: {bad.error:.300}") if (bad := summary.first_failure) else ""
    seen = f"\nThe model saw {listed(summary.seen)}." * bool(summary.seen)
    write_error(f"Done: {done:,} rows in {args.output or 'stdout'}, {failed:,} failed{unasked}.{first}{seen}")
    if args.unsure:
        write_error(f"{summary.unsure:,} of them were not accepted, and are also in {args.unsure}.")
    return FAILURE if failed else SUCCESS


def _threshold(text: str) -> tuple[str, float]:
    question, _, probability = text.rpartition("=")
    if not question.strip():
        raise argparse.ArgumentTypeError(f"expected QUESTION=PROBABILITY, such as team=0.9, not {text!r}")
    return question.strip(), share(probability.strip())


def _with_thresholds(args: argparse.Namespace) -> dict[str, Any] | None:
    questions = given_questions(args)
    if not args.thresholds:
        return questions
    if not questions:
        raise UsageError("--threshold needs questions; rows that are whole requests carry their own x_threshold")
    valid_questions(questions)
    chosen = {find_name(name, questions, "the request", "question"): value for name, value in args.thresholds}
    if len(chosen) < len(args.thresholds):
        raise UsageError("a question has more than one --threshold; keep one of them")
    return questions | {name: questions[name] | {"x_threshold": value} for name, value in chosen.items()}


def _unsure(file: Path, source: Path, questions: dict[str, Any] | None) -> tuple[Path, str]:
    if file.suffix.lower() not in _FORMAT_BY_SUFFIX or file.is_dir():
        raise UsageError(f"cannot tell the format of {file}; name a file that ends in .csv or .jsonl")
    if source.resolve() in file.resolve().parents:
        raise UsageError(f"{file} would become part of the input; put it outside {source}")
    if questions:
        unjudged = [name for name, question in valid_questions(questions).items() if question.threshold is None]
        if len(unjudged) == len(questions):
            raise UsageError(
                "--unsure needs a threshold; give --threshold QUESTION=PROBABILITY, or questions from d3 fit"
            )
        if unjudged:
            say(f"--unsure does not judge the answers to {listed(unjudged)}, which have no threshold.")
    return file, _FORMAT_BY_SUFFIX[file.suffix.lower()]


def _to_stdout(data: bytes) -> None:
    if sys.stdout.isatty():  # users' text must not drive a terminal
        for line in data.removeprefix(codecs.BOM_UTF8).splitlines():
            write_result(printable(line.decode()))
        return
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except OSError:
        write_result("")  # meets the same fault, and reports it as every command does
        raise
