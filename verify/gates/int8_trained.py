"""On trained weights, int8's error is near that of bf16, whichever signs its rotation happens to have."""

from collections.abc import Iterator

from banking77 import DATA_FILE, Banking77
from make_stand_in import HYBRID, cached_stand_in
from trained_stand_in import ORIGINALS
from verify.checks import Check, verdict
from verify.gates.int8_drift import MESSAGES, figures, int8_engine
from verify.gates.trained import fetch_original
from verify.workbench import Workbench

MOST_TIMES_BF16 = 1.25
SIGN_PATTERNS = 3
LONG_MESSAGES = 12
STATE_ONCE = "trained@prefix_bidir"


def run(bench: Workbench, messages: int = MESSAGES) -> Iterator[Check]:
    banking77 = bench.data_file(DATA_FILE)
    data = Banking77(banking77)
    for name in ORIGINALS:
        fetch_original(name)
    for name in (*ORIGINALS, STATE_ONCE, HYBRID):
        checkpoint = cached_stand_in(name, banking77)
        for signs in range(SIGN_PATTERNS):
            found = figures(name, int8_engine(bench, checkpoint, signs=signs), data.requests(messages))
            yield verdict(
                f"{name}, signs {signs}", found.times_bf16 <= MOST_TIMES_BF16, f"{found}, of {MOST_TIMES_BF16}"
            )
    for name in ("trained", STATE_ONCE):  # only long prompts have their attention scored in int8
        found = figures(name, int8_engine(bench, cached_stand_in(name)), data.long_requests(LONG_MESSAGES))
        yield verdict(f"{name}, long prompts", found.times_bf16 <= MOST_TIMES_BF16, f"{found}, of {MOST_TIMES_BF16}")
