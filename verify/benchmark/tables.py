"""Markdown tables."""

from collections.abc import Iterable, Sequence

MISSING = "-"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def cell(value: float | None, form: str) -> str:
    return MISSING if value is None else form.format(value)


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB"
