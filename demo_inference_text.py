"""Ask a Decision 3.0 model about a text. With no arguments, it asks the README's example."""

import argparse
import sys

from d3_decide.cli.commands.ask import answer_request
from d3_decide.cli.options import add_engine_options, add_json_option
from d3_decide.cli.program import Parser, run_program
from d3_decide.cli.request_flags import add_question_options, add_state_option, request_from_flags
from d3_decide.messages import say

STATE = "The order arrived damaged yesterday. The customer has a receipt and asks for a replacement today."
QUESTIONS = {
    "route": {
        "type": "choice",
        "instructions": "Which team should handle this request?",
        "criteria": {
            "returns": "Refunds, replacements and damaged deliveries",
            "billing": "Payments, invoices and charges",
            "technical": "Product setup and faults",
        },
    },
    "receipt": {"type": "noul", "instructions": "Does the customer have a receipt?"},
    "urgency": {
        "type": "score",
        "instructions": "How urgent is this request?",
        "criteria": ["Routine", "Soon", "Today"],
    },
}


def demo(args: argparse.Namespace) -> int:
    typed = request_from_flags(args)
    if "state" not in typed:
        say(f"Example state: {STATE}")
    return answer_request(args, {"state": typed.get("state", STATE), "questions": typed.get("questions", QUESTIONS)})


if __name__ == "__main__":
    parser = Parser(description=__doc__, run=demo)
    add_state_option(parser)
    add_json_option(parser)
    add_question_options(parser)
    add_engine_options(parser)
    sys.exit(run_program(parser))
