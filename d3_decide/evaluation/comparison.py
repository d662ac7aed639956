"""Two runs on the same rows: how far they differ, and where."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from d3_decide.errors import RequestError
from d3_decide.evaluation.metrics import Z_95, Share
from d3_decide.evaluation.scoring import Evaluation
from d3_decide.evaluation.sources import Scored, Scorer


@dataclass(frozen=True)
class Change:
    line: int  # in the first run's file
    text: str
    label: str
    before: str
    after: str


@dataclass(frozen=True)
class Difference:
    rows: int  # scored in both
    only_before: int
    only_after: int
    accuracy: Share  # after minus before
    mended: int
    broken: int
    changed: list[Change]


@dataclass(frozen=True)
class Comparison:
    before: Evaluation
    after: Evaluation
    questions: dict[str, Difference]


def compare(before: Scorer, after: Scorer, wanted_precision: float) -> Comparison:
    runs = before.evaluation(wanted_precision), after.evaluation(wanted_precision)
    differences = {name: _difference(name, rows, after.scored[name]) for name, rows in before.scored.items()}
    return Comparison(*runs, differences)


def paired_interval(mended: int, broken: int, rows: int) -> Share:
    """Bonett and Price's: one more row of each kind makes it hold for few rows and few changes."""
    up, down = (mended + 1) / (rows + 2), (broken + 1) / (rows + 2)
    reach = Z_95 * math.sqrt((up + down - (up - down) ** 2) / (rows + 2))
    return Share((mended - broken) / rows, max(-1.0, up - down - reach), min(1.0, up - down + reach))


def _difference(name: str, before: list[Scored], after: list[Scored]) -> Difference:
    later = _by_key(after)
    pairs = [(row, later[key]) for key, row in _by_key(before).items() if key in later]
    if not pairs:
        raise RequestError(f"the two runs have no row in common with the same cells and a label for {name!r}")
    changed = [Change(a.line, a.text, a.label, a.answer, b.answer) for a, b in pairs if a.answer != b.answer]
    mended, broken = sum(row.after == row.label for row in changed), sum(row.before == row.label for row in changed)
    changed.sort(key=lambda row: (row.before != row.label, row.after != row.label))
    rows, interval = len(pairs), paired_interval(mended, broken, len(pairs))
    return Difference(rows, len(before) - rows, len(after) - rows, interval, mended, broken, changed)


def _by_key(rows: Iterable[Scored]) -> dict[tuple[bytes, int], Scored]:
    """Copies of a row are paired in their order."""
    copies, keyed = Counter[bytes](), {}
    for row in rows:
        copies[row.key] += 1
        keyed[row.key, copies[row.key]] = row
    return keyed
