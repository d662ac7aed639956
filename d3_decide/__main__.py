"""`python -m d3_decide` is the `d3` command."""

import sys

from d3_decide.cli import main

if __name__ == "__main__":
    sys.exit(main())
