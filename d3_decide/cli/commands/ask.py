"""`d3 ask`: answer one request."""

import argparse
import sys
from typing import Any, cast

from d3_decide.cli.display import show_response
from d3_decide.cli.media import add_media_options, media_from_flags, require_readable_media
from d3_decide.cli.options import add_engine_options, add_json_option, open_engine
from d3_decide.cli.request_file import STDIN, read_request
from d3_decide.cli.request_flags import add_question_options, add_state_option, request_from_flags
from d3_decide.errors import UsageError
from d3_decide.inference.questions import require_a_valid_question
from d3_decide.rows.media_paths import MEDIA_FIELDS
from d3_decide.types import Request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="a JSON request; - reads stdin, as does a bare pipe")
    add_state_option(parser)
    add_json_option(parser)
    add_media_options(parser)
    add_question_options(parser)
    add_engine_options(parser)
    parser.epilog = 'example: d3 ask --state "I was charged twice." --noul "refund=Do they want money back?"'


def run(args: argparse.Namespace) -> int:
    return answer_request(args, cast(Request, _gather_request(args)))


def answer_request(args: argparse.Namespace, request: Request) -> int:
    require_a_valid_question(request)  # before a download of gigabytes, not after
    require_readable_media(args, request)
    with open_engine(args) as engine:
        response = engine.system_one(**request)
        return show_response(response, as_json=args.json, is_stand_in=engine.is_stand_in)


def _gather_request(args: argparse.Namespace) -> dict[str, Any]:
    typed, media = request_from_flags(args), media_from_flags(args)
    if args.file is not None:
        return _combine(read_request(args.file), typed | media)
    if not typed and sys.stdin and not sys.stdin.isatty():
        return _combine(read_request(STDIN), media)
    if "questions" not in typed:
        raise UsageError(
            "nothing to ask; give a request file, or questions with --questions, --choice, --score or --noul"
        )
    if "state" not in typed and not media:
        raise UsageError('the questions need a --state, --image or --video to be about (--state "" for none)')
    return typed | media


def _combine(saved: dict[str, Any], typed: dict[str, Any]) -> dict[str, Any]:
    for field in typed:
        if saved.get(field) if field in MEDIA_FIELDS else field in saved:
            raise UsageError(f"both the request file and the options give the {field}; keep one of them")
    return saved | typed
