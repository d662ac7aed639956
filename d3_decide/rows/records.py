"""Cuts lines into cells by CSV's rules, and by those of text as it was typed."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from d3_decide.rows.text import MAX_LINE_CHARACTERS

NO_SEPARATOR = "\udcff"  # no text holds it


class Record(NamedTuple):
    line: int
    cells: list[str]  # none if its quotes break CSV's rules
    lines: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells at the end."""
        return max((place for place, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    @property
    def is_prose(self) -> bool:
        """A space follows a separator, as it does a comma in a sentence."""
        return any(cell.startswith(" ") for cell in self.cells[1:])

    @property
    def place(self) -> str:
        return f"lines {self.line} to {self.line + len(self.lines) - 1}" if self.lines[1:] else f"line {self.line}"


class Dialect:
    """`padded`: a space follows each separator."""

    def __init__(self, separator: str, padded: bool = False) -> None:
        self.separator, self.padded = separator, padded
        mark = re.escape(separator)
        phrase = "" if separator == "\t" else '(?:"[^"]*+")?'  # may hold a comma, as in: "Yes, sir" he said
        self._cell = re.compile(rf'{" *+" * padded}(?:"([^"]*+(?:""[^"]*+)*)"|({phrase}[^{mark}]*+))(?:({mark})|\Z)')

    def records(self, lines: Iterable[str], number: int = 1) -> Iterator[Record]:
        """Without the blank ones. `number` is that of the first line."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        taken: list[str] = []
        again: list[str] = []

        def feed() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line
                while again:
                    taken.append(again.pop())
                    yield taken[-1]

        reader = csv.reader(feed(), delimiter=self.separator, strict=True, skipinitialspace=self.padded)
        while True:
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                # A stray quote runs into the next quoted cell, which may have more lines to come.
                if len(taken) > 1 and "end of data" not in str(error) and self._ends_inside_quotes(taken[-1]):
                    again.append(taken.pop())
                yield Record(number, [], taken)
            else:
                if any(map(str.strip, cells)):
                    yield Record(number, cells, taken)
            number, taken = number + len(taken), []

    def as_typed(self, text: str) -> list[str]:
        """Quotes that do not enclose a whole cell are part of it."""
        cells = []
        for match in self._cell.finditer(text.rstrip("\r\n")):
            cells.append(match[2] if match[1] is None else match[1].replace('""', '"'))
            if not match[3]:
                break
        return cells

    def _ends_inside_quotes(self, line: str) -> bool:
        reader = csv.reader([line, ""], delimiter=self.separator, skipinitialspace=self.padded)
        return len(line) < MAX_LINE_CHARACTERS and bool(next(reader)) and reader.line_num > 1
