"""The sentences and tables that the terminal and the report both show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from d3_decide.evaluation.comparison import Comparison, Difference
from d3_decide.evaluation.metrics import Share
from d3_decide.evaluation.scoring import Evaluation, Scores
from d3_decide.evaluation.threshold import DECIMALS, RISK, Threshold
from d3_decide.messages import stand_in_notice
from d3_decide.rows.names import listed

Sides = tuple[str, str]
NO_PROBABILITIES = "not known: the saved answers lack probabilities (d3 batch --probabilities)"


@dataclass(frozen=True)
class Table:
    title: str
    heads: tuple[str, ...]
    rows: list[tuple[str, ...]]
    text_columns: int  # the first ones; numbers follow


def origin(evaluation: Evaluation) -> str:
    seen = f", seeing {listed(evaluation.seen)}" if evaluation.seen else ""
    precision = f" ({evaluation.precision})" if evaluation.precision else ""
    return f"{evaluation.model}{precision} on {evaluation.input}{seen}"


def sides(is_fit: bool) -> Sides:
    """The names of two runs."""
    return ("before", "after") if is_fit else ("A", "B")


def origins(comparison: Comparison, is_fit: bool) -> list[str]:
    if not is_fit:
        return [f"A: {origin(comparison.before)}", f"B: {origin(comparison.after)}"]
    return [origin(comparison.after), "Each row was answered by a fit that had not seen its label."]


def cautions(*runs: Evaluation) -> Iterator[str]:
    if any(run.seen is None for run in runs):
        yield (
            "These answers do not record which columns the model saw. "
            "If d3 batch ran without --state-column, it saw the labels, and the scores mean nothing."
        )
    if any(run.is_fitted for run in runs):
        yield "Some answers are fitted. If these are the rows that the fit learnt from, its scores are too good."
    if any(run.stand_in for run in runs):
        yield stand_in_notice()


def failures(*runs: Evaluation) -> Iterator[str]:
    for name, scores in (item for run in runs for item in run.questions.items()):
        if scores.unanswered:
            yield f"{name}: {scores.unanswered:,} rows had no answer, starting with {scores.first_error}"


def _row_counts(scores: Scores) -> str:
    rows = f"{scores.rows:,} scored"
    if scores.unlabelled:
        rows += f"; {scores.unlabelled:,} left out with no label"
    if scores.empty:
        rows += f"; {scores.empty:,} left out as empty"
    if scores.unanswered:
        rows += f"; {scores.unanswered:,} left out with no answer"
    return rows


def facts(scores: Scores) -> list[tuple[str, str]]:
    lines = [
        ("rows", _row_counts(scores)),
        ("accuracy", _with_interval(scores.accuracy)),
        ("baseline", f"{scores.baseline:.1%}, by always answering {scores.commonest_label}"),
    ]
    if scores.mean_level_error is not None:
        lines.append(("level error", f"{scores.mean_level_error:.2f} levels on average"))
    lines.append(("log loss", NO_PROBABILITIES if scores.log_loss is None else f"{scores.log_loss:.3f}"))
    if scores.calibration_error is None:
        return [*lines, ("threshold", NO_PROBABILITIES)]
    return [*lines, ("calibration error", f"{scores.calibration_error:.1%}"), *_threshold_facts(scores.threshold)]


def difference_facts(difference: Difference, after: Scores, is_fit: bool) -> list[tuple[str, str]]:
    gain = difference.accuracy
    alone = zip((difference.only_before, difference.only_after), sides(is_fit), strict=True)
    rows = f"{difference.rows:,} in both" + "".join(f"; {n:,} scored in {name} alone" for n, name in alone if n)
    points = f"{100 * gain.value:+.1f} points (95% interval {100 * gain.low:+.1f} to {100 * gain.high:+.1f})"
    changed = f"{len(difference.changed):,} answers: {difference.mended:,} to right, {difference.broken:,} to wrong"
    return [
        ("rows", _row_counts(after) if is_fit else rows),
        ("accuracy gained" if is_fit else "B minus A", points + ", which may be chance" * (gain.low <= 0 <= gain.high)),
        ("changed", changed),
        *(_threshold_facts(after.threshold) if is_fit else ()),
    ]


def _threshold_facts(threshold: Threshold) -> list[tuple[str, str]]:
    promise = f"{100 * threshold.wanted_precision:g}% precision with {1 - RISK:.0%} certainty"
    if threshold.precision:
        return [
            ("threshold", f"probability >= {threshold.probability:.{DECIMALS}f}, for {promise}"),
            ("its coverage", f"{threshold.coverage:.1%}: {threshold.kept:,} rows"),
            ("its precision", f"{threshold.precision.value:.1%} on those rows"),
        ]
    if threshold.rows_needed:
        return [("threshold", f"none yet: {promise} would take about {threshold.rows_needed:,} rows like these")]
    return [("threshold", f"none gives {promise}, nor would more rows like these; lower --target-precision")]


def class_table(scores: Scores) -> Table:
    rows: list[tuple[str, ...]] = [
        (each.name, f"{each.rows:,}", f"{each.answered:,}", _percent(each.precision), _percent(each.recall))
        for each in scores.classes
    ]
    return Table("By class", ("class", "labelled", "answered", "precision", "recall"), rows, 1)


def confusion_table(scores: Scores) -> Table:
    rows: list[tuple[str, ...]] = [(each.label, each.answer, f"{each.rows:,}") for each in scores.confusions]
    return Table("Worst confusions", ("label", "answer", "rows"), rows, 2)


def measure_table(runs: Sequence[Scores], names: Sides) -> Table:
    def column(scores: Scores) -> tuple[str, ...]:
        accuracy, threshold = scores.accuracy, scores.threshold
        return (
            f"{accuracy.value:.1%} ({accuracy.low:.1%} to {accuracy.high:.1%})",
            _percent(scores.baseline),
            "-" if scores.log_loss is None else f"{scores.log_loss:.3f}",
            _percent(scores.calibration_error),
            "-" if threshold.probability is None else f"{threshold.probability:.{DECIMALS}f}",
            _percent(threshold.coverage),
        )

    terms = ("accuracy", "baseline", "log loss", "calibration error", "threshold", "its coverage")
    return Table("Measures", ("measure", *names), list(zip(terms, *map(column, runs), strict=True)), 1)


def change_table(difference: Difference, names: Sides, most: int) -> Table:
    rows: list[tuple[str, ...]] = [
        (each.text, each.label, each.before, each.after, str(each.line)) for each in difference.changed[:most]
    ]
    part = f": {len(rows):,} of {len(difference.changed):,}, all in --json" * (len(rows) < len(difference.changed))
    return Table(f"Changed answers{part}", ("row", "label", *names, "line"), rows, 4)


def mistake_table(scores: Scores) -> Table:
    rows: list[tuple[str, ...]] = [
        (each.text, each.label, each.answer, _percent(each.probability), str(each.line)) for each in scores.mistakes
    ]
    return Table("Surest mistakes", ("row", "label", "answer", "probability", "line"), rows, 3)


def _with_interval(share: Share) -> str:
    return f"{share.value:.1%} (95% interval {share.low:.1%} to {share.high:.1%})"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"
