"""Finds a table's separator and header in its first lines."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import tee

from d3_decide.rows.names import folded
from d3_decide.rows.records import Dialect, Record

SAMPLE_LINES = 200


@dataclass(frozen=True)
class Layout:
    separator: str
    sample: list[Record]
    header: Record
    found: int  # how many of the wanted columns the header has

    @property
    def merit(self) -> tuple[int, float, int]:
        fitting = sum(len(record.cells) == len(self.header.cells) for record in self.sample) / len(self.sample)
        return self.found, fitting if self.header.width > 1 else 0, -self.header.line


def find_layout(lines: Iterator[str], separators: str, wanted: set[str]) -> tuple[Layout | None, Iterator[str]]:
    """Also gives the lines back, from the first."""
    lines, *copies = tee(lines, len(separators) + 1)
    samples = {separator: _sample(copy, separator) for separator, copy in zip(separators, copies, strict=True)}
    layouts = [layout_of(separator, sample, wanted) for separator, sample in samples.items() if sample]
    quoted = [record for sample in samples.values() for record in sample if record.cells and record.lines[1:]]

    def rank(layout: Layout) -> tuple[bool, tuple[int, float, int]]:
        """What is pasted into a quoted cell can look like a table of its own."""
        return not any(0 < layout.header.line - record.line < len(record.lines) for record in quoted), layout.merit

    return max(layouts, key=rank, default=None), lines


def _sample(lines: Iterator[str], separator: str) -> list[Record]:
    sample: list[Record] = []
    for record in Dialect(separator).records(lines):
        if sample and record.line > SAMPLE_LINES:
            break
        sample.append(record)
    return sample


def layout_of(separator: str, sample: list[Record], wanted: set[str]) -> Layout:
    length, _ = Counter(len(record.cells) for record in sample).most_common(1)[0]
    # A title is narrower than the table. In a tie the wider wins, for a short table under a long title.
    widths = Counter(record.width for record in sample)
    width = max(max(widths, key=lambda width: (widths[width], width)), min(2, length))

    def rank(record: Record) -> tuple[int, bool, bool]:
        found = len(wanted.intersection(map(folded, record.cells)))
        return found, found > 0 and not record.is_prose, record.width >= width

    first, header = sample[0], max(sample, key=rank)
    if not (found := rank(header)[0]) and not (first.cells and _heads_a_table(header, sample)):
        header = first
    return Layout(separator, sample, header, found)


def _heads_a_table(header: Record, sample: list[Record]) -> bool:
    """Tells a header under a title from a first row that is wider than its header."""
    first = sample[0]
    if len(first.cells) == len(header.cells):  # a spreadsheet pads its title, and a header's unnamed columns
        return first.width < 2 or first.line + 1 < header.line or not _looks_like_data(header, sample)
    fits = [len(record.cells) == len(header.cells) for record in sample if record.line > header.line]
    return sum(fits) >= 0.9 * len(fits) > 0 and not header.is_prose


def _looks_like_data(record: Record, sample: list[Record]) -> bool:
    """It starts with a number, as an id does, or has a cell that comes again further down its column."""
    cells = {(place, cell) for place, cell in enumerate(record.cells) if cell.strip()}
    below = (other for other in sample if other.line > record.line and other.cells != record.cells)
    return record.cells[0].strip().isdecimal() or any(cells.intersection(enumerate(other.cells)) for other in below)
