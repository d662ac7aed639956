"""Ask a Decision 3.0 model about images or videos. With no arguments, it asks about a bar chart."""

import argparse
import sys
from pathlib import Path

from d3_decide.cli.commands.ask import answer_request
from d3_decide.cli.media import add_media_options, media_from_flags
from d3_decide.cli.options import add_engine_options, add_json_option
from d3_decide.cli.program import Parser, run_program
from d3_decide.cli.request_flags import add_question_options, add_state_option, request_from_flags
from d3_decide.errors import UsageError
from d3_decide.messages import say

CHART = Path(__file__).resolve().parent / "artifacts" / "images" / "bar_chart.png"
QUESTIONS = {
    "best": {
        "type": "choice",
        "instructions": "In which quarter were the most units sold?",
        "criteria": {"Q1": None, "Q2": None, "Q3": None, "Q4": None},
    },
    "growth": {"type": "noul", "instructions": "Were more units sold in Q4 than in Q1?"},
    "legibility": {
        "type": "score",
        "instructions": "How easy is this chart to read?",
        "criteria": ["Hard", "Fair", "Easy"],
    },
}


def demo(args: argparse.Namespace) -> int:
    typed, media = request_from_flags(args), media_from_flags(args)
    if not media:
        say(f"Example image: {CHART}")
        media = {"images": [CHART]}
    elif "questions" not in typed:
        raise UsageError('say what to ask with --choice, --score or --noul, as in --noul "cat=Is there a cat?"')
    return answer_request(args, {"questions": QUESTIONS, **typed, **media})


if __name__ == "__main__":
    parser = Parser(description=__doc__, run=demo)
    add_state_option(parser)
    add_json_option(parser)
    add_media_options(parser)
    add_question_options(parser)
    add_engine_options(parser)
    sys.exit(run_program(parser))
