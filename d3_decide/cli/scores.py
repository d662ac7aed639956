"""Shows the scores of eval and fit, writes their report, and words the command to run next."""

import argparse
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from d3_decide.cli.program import FAILURE, SUCCESS
from d3_decide.cli.terminal import quoted, show, table, write_error
from d3_decide.evaluation import wording
from d3_decide.evaluation.comparison import Comparison
from d3_decide.evaluation.scoring import Evaluation
from d3_decide.messages import printable
from d3_decide.store.local.files import write_whole

_MOST_CHANGES = 10
_CARRIED_OVER = {
    "--model": "model",
    "--model-dir": "model_dir",
    "--precision": "precision",
    "--device": "device",
    "--max-pixels": "max_image_pixels",
    "--max-tokens": "max_tokens",
}


def show_scores(args: argparse.Namespace, result: Any, lines: Iterable[str], page: Callable[[], str]) -> None:
    try:
        show(result, lines, as_json=args.json)
    finally:  # also when the reader of stdout has gone
        if args.report:
            write_whole(args.report, page().encode("utf-8", "backslashreplace"))
            write_error(f"Wrote {args.report}.")


def exit_code(*runs: Evaluation) -> int:
    for line in (failed := list(wording.failures(*runs))):
        write_error(printable(line))
    return FAILURE if failed else SUCCESS


def evaluation_lines(evaluation: Evaluation) -> Iterator[str]:
    for name, scores in evaluation.questions.items():
        yield from (f"{name} ({scores.type})", *_facts(wording.facts(scores)))
        yield from (*_tables(wording.class_table(scores), wording.confusion_table(scores)), "")
    yield from (wording.origin(evaluation), *wording.cautions(evaluation))


def comparison_lines(comparison: Comparison, verdicts: Mapping[str, str] | None = None) -> Iterator[str]:
    """`verdicts` are a fit's, by question."""
    sides = wording.sides(is_fit := bool(verdicts))
    for name, difference in comparison.questions.items():
        runs = comparison.before.questions[name], comparison.after.questions[name]
        yield f"{name} ({runs[0].type})" + (f": {verdicts[name]}" if verdicts else "")
        yield from _facts(wording.difference_facts(difference, runs[1], is_fit))
        yield from _tables(wording.measure_table(runs, sides))
        yield from (*_tables(wording.change_table(difference, sides, 0 if verdicts else _MOST_CHANGES)), "")
    yield from (*wording.origins(comparison, is_fit), *wording.cautions(comparison.before, comparison.after))


def state_and_model(args: argparse.Namespace) -> list[str]:
    """The options that the next command must repeat, to get the same answers."""
    pairs = [(f"--{role}-column", name) for role in ("state", "image") for name in getattr(args, f"{role}_columns")]
    pairs += [(flag, str(value)) for flag, name in _CARRIED_OVER.items() if (value := getattr(args, name))]
    return [word for pair in pairs for word in pair] + ["--permutation-average"] * bool(args.permutation_average)


def batch_command(*options: str) -> str:
    return quoted("d3", "batch", "NEW_ROWS", *options, "-o", "labelled.csv")


def _facts(facts: list[tuple[str, str]]) -> Iterator[str]:
    return (f"  {term:<19}{fact}" for term, fact in facts)


def _tables(*parts: wording.Table) -> Iterator[str]:
    for part in parts:
        if part.rows:
            yield from ("", f"  {part.title}", *table([part.heads, *part.rows], "    ", part.text_columns))
