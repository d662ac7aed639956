"""Fetch a model into models/NAME: converted, from a GitHub Release; or else from Hugging Face, to convert here."""

import sys
from pathlib import Path

from d3_decide.cli.commands import pull
from d3_decide.cli.program import Parser, run_program

if __name__ == "__main__":
    parser = Parser(description=__doc__, run=pull.run)
    pull.add_arguments(parser, dest=Path("models"))
    sys.exit(run_program(parser))
