"""The report's two plots, as SVG. They hold numbers and fixed words, never users' text."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from d3_decide.evaluation.scoring import Scores

_LEFT, _TOP, _WIDTH, _HEIGHT = 62, 16, 350, 260


def reliability_plot(runs: Sequence[Scores]) -> str:
    marks = [_line([(0, 0), (1, 1)], "guide"), *_series(runs, _reliability_marks)]
    return _plot("Reliability", "Probability of the answer", "Answers that are right", marks)


def coverage_plot(runs: Sequence[Scores]) -> str:
    wanted = runs[0].threshold.wanted_precision
    marks = [_line([(0, wanted), (1, wanted)], "guide"), *_series(runs, _coverage_marks)]
    return _plot("Coverage", "Rows kept, likeliest answers first", "Precision of the kept rows", marks)


def _series(runs: Sequence[Scores], marks: Callable[[Scores], Iterator[str]]) -> list[str]:
    *earlier, latest = ("".join(marks(scores)) for scores in runs)
    return [*(f'<g class="earlier">{each}</g>' for each in earlier), latest]


def _reliability_marks(scores: Scores) -> Iterator[str]:
    yield _line([(part.probability, part.accuracy) for part in scores.reliability], "data")
    for part in scores.reliability:
        hint = f"{part.rows:,} rows: probability {part.probability:.1%}, right {part.accuracy:.1%}"
        yield _dot(part.probability, part.accuracy, 3 + 8 * (part.rows / scores.rows) ** 0.5, hint)


def _coverage_marks(scores: Scores) -> Iterator[str]:
    threshold, last = scores.threshold, scores.coverage[-1]
    yield _line([(point.coverage, point.precision) for point in scores.coverage], "data")
    yield _dot(last.coverage, last.precision, 2, "No threshold")
    if threshold.precision and threshold.coverage:
        yield _dot(threshold.coverage, threshold.precision.value, 6, f"Threshold {threshold.probability}")


def _plot(title: str, across: str, up: str, marks: list[str]) -> str:
    parts = []
    for tick in (0, 0.25, 0.5, 0.75, 1):
        x, y = _place(tick, tick)
        parts += [
            _line([(0, tick), (1, tick)], "grid"),
            _line([(tick, 0), (tick, 1)], "grid"),
            f'<text x="{x}" y="{_TOP + _HEIGHT + 22}" text-anchor="middle">{tick:.0%}</text>',
            f'<text x="{_LEFT - 10}" y="{y + 4}" text-anchor="end">{tick:.0%}</text>',
        ]
    x, y = _place(0.5, 0.5)
    parts += [
        f'<text x="{x}" y="{_TOP + _HEIGHT + 42}" text-anchor="middle">{across}</text>',
        f'<text transform="translate(12 {y}) rotate(-90)" text-anchor="middle">{up}</text>',
    ]
    box = f"0 0 {_LEFT + _WIDTH + 24} {_TOP + _HEIGHT + 50}"
    return f'<svg viewBox="{box}" role="img" aria-label="{title} plot">{"".join(parts + marks)}</svg>'


def _place(x: float, y: float) -> tuple[float, float]:
    return round(_LEFT + x * _WIDTH, 1), round(_TOP + (1 - y) * _HEIGHT, 1)


def _line(points: Iterable[tuple[float, float]], style: str) -> str:
    path = " ".join("{},{}".format(*_place(*point)) for point in points)
    return f'<polyline class="{style}" points="{path}"/>'


def _dot(across: float, up: float, radius: float, hint: str) -> str:
    x, y = _place(across, up)
    return f'<circle cx="{x}" cy="{y}" r="{radius:.1f}"><title>{hint}</title></circle>'
