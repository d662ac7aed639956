"""Builds a request from --state, --questions, --choice, --score and --noul."""

import argparse
import csv
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from d3_decide.cli.program import StoreOnce
from d3_decide.cli.request_file import STDIN, read_request
from d3_decide.cli.terminal import write_error
from d3_decide.errors import RequestError, UsageError
from d3_decide.inference.json_values import parse_json
from d3_decide.rows.text import whole_text
from d3_decide.types import Kind, Request

FORMS: dict[Kind, str] = {"choice": "NAME=a,b", "score": "NAME=low,high", "noul": "NAME=QUESTION"}
HELP: dict[Kind, str] = {
    "choice": "pick one of these options",
    "score": "rate on these levels, lowest first",
    "noul": "answer a yes/no question",
}


@dataclass(frozen=True)
class QuestionFlag:
    kind: Kind
    name: str
    typed: str
    text: str = ""
    options: tuple[str, ...] = ()


def add_state_option(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--state", action=StoreOnce, metavar="TEXT", help="what the questions are about: text, a JSON object or array")
    add("--state-file", action=StoreOnce, metavar="FILE", help="the same from a file; - reads stdin")
    parser.add_argument("--encoding", metavar="NAME", help="of --state-file (default: UTF-8)")


def add_question_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("questions", "Give any number; the answers come in the same order.")
    group.add_argument(
        "--questions", dest="questions_file", action=StoreOnce, metavar="FILE", help="JSON: the questions, by name"
    )
    for kind, form in FORMS.items():
        parse = partial(_parse_flag, kind)
        group.add_argument(f"--{kind}", dest="questions", action="append", type=parse, metavar=form, help=HELP[kind])
    group.add_argument(
        "--instructions", action=StoreOnce, metavar="TEXT", help="the wording of every choice and score (default: NAME)"
    )


def request_from_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The fields that were given: `state`, `questions`, both or neither."""
    request = {}
    if args.state is not None:
        request["state"] = _read_state(args.state)
    elif args.state_file is not None:
        if args.state_file == STDIN and STDIN in (args.questions_file, getattr(args, "file", None)):
            raise UsageError("the state and the questions cannot both come from stdin")
        request["state"] = _read_state(
            whole_text(None if args.state_file == STDIN else Path(args.state_file), args.encoding)
        )
    if questions := given_questions(args):
        request["questions"] = questions
    return request


def given_questions(args: argparse.Namespace) -> dict[str, Any] | None:
    typed = _typed_questions(args)
    if args.questions_file is None:
        return typed or None
    if typed:
        raise UsageError("both --questions and the options give questions; keep one of them")
    if args.questions_file == STDIN and STDIN in (getattr(args, "input", None), getattr(args, "file", None)):
        raise UsageError("the input and the questions cannot both come from stdin")
    return read_questions(args.questions_file)


def read_questions(path: str) -> dict[str, Any]:
    """The file holds questions by name, or a request that has them."""
    saved = read_request(path)
    inner = saved.get("questions")
    questions = inner if isinstance(inner, dict) and not isinstance(inner.get("type"), str) else saved
    if not questions:
        raise RequestError(f"{path} holds no questions")
    unused = [field for field in Request.__annotations__ if field != "questions" and saved.get(field)]
    if questions is inner and unused:
        write_error(f"Note: --questions takes only the questions from {path}, not its {' or '.join(unused)}.")
    return questions


def _typed_questions(args: argparse.Namespace) -> dict[str, Any]:
    flags: list[QuestionFlag] = args.questions or []
    if args.instructions is not None and all(flag.kind == "noul" for flag in flags):
        raise UsageError("--instructions words a --choice or a --score, and there is neither")
    questions = {}
    for flag in flags:
        if flag.name in questions:
            raise UsageError(f"two questions are named {flag.name!r}; give each its own name")
        if flag.kind == "choice" and len(flag.options) == 1:
            write_error(f"Note: {flag.name!r} has only one option, which is sure to win. Separate options with commas.")
        questions[flag.name] = _question(flag, args.instructions)
    return questions


def _question(flag: QuestionFlag, instructions: str | None) -> Mapping[str, Any]:
    if flag.kind == "noul":
        return {"type": "noul", "instructions": flag.text}
    criteria = dict.fromkeys(flag.options) if flag.kind == "choice" else list(flag.options)
    return {"type": flag.kind, "instructions": instructions or flag.name, "criteria": criteria}


def _read_state(text: str) -> Any:
    # Only objects and arrays are parsed: as JSON, 1.50 would reach the model as 1.5, and null as no state at all.
    if not text.lstrip().startswith(("{", "[")):
        return text
    try:
        return parse_json(text, "--state")
    except json.JSONDecodeError:
        return text


def _parse_flag(kind: Kind, value: str) -> QuestionFlag:
    name, _, text = (part.strip() for part in value.partition("="))
    if not name or not text:
        raise argparse.ArgumentTypeError(f"expected {FORMS[kind]}, not {value!r}")
    if kind == "noul":
        return QuestionFlag(kind, name, value, text=text)
    return QuestionFlag(kind, name, value, options=_split_options(text))


def _split_options(text: str) -> tuple[str, ...]:
    try:
        cells = next(csv.reader([text], skipinitialspace=True, strict=True))
    except csv.Error:
        problem = (
            f"cannot split {text!r} into options; keep them on one line, with double quotes only around a whole one"
        )
        raise argparse.ArgumentTypeError(problem) from None
    options = tuple(cell.strip() for cell in cells)
    if "" in options:
        raise argparse.ArgumentTypeError(f"{text!r} has an empty option; if the list has spaces, quote all of it")
    option, count = Counter(options).most_common(1)[0]
    if count > 1:
        raise argparse.ArgumentTypeError(f"the option {option!r} is given more than once")
    return options
