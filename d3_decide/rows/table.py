"""Reads CSV and TSV, and streams the cells as the text they are. docs/batch.md has the rules."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from d3_decide.errors import RequestError
from d3_decide.messages import warn
from d3_decide.rows.header import SAMPLE_LINES, Layout, find_layout, layout_of
from d3_decide.rows.names import distinct, listed
from d3_decide.rows.records import NO_SEPARATOR, Dialect, Record
from d3_decide.rows.row import Entry

SEPARATORS = ",;\t|"
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's own first line
_QUOTE_ADVICE = "put quotes around the whole cell, and double those inside it"


def read_table(lines: Iterator[str], name: str, separators: str, wanted: set[str]) -> tuple[list[str], Iterator[Entry]]:
    first = next(lines, "")
    if declared := _DECLARED_SEPARATOR.fullmatch(first):
        separators, first = declared[1], "\n"
    layout, lines = find_layout(chain([first], lines), separators, wanted)
    if layout is None:
        raise RequestError(f"{name} is empty; expected a header and rows")
    header = layout.header
    if not header.cells:
        raise RequestError(f"{name} has no readable header: {_bad_quote(header)}")
    below, columns = _below_header(layout), _columns(layout, name)
    padded = len(columns) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]) and header.cells[0][:1] != " "
    dialect = Dialect(layout.separator, padded)
    is_padding = below and all(len(record.cells) > 1 == record.width for record in below)
    if len(header.cells) == 1 and separators == SEPARATORS and not is_padding:
        dialect = Dialect(NO_SEPARATOR)
        cut = [record for record in below if record.width > 1]
        if not layout.found and cut and cut[0] is below[0] and (len(cut) == len(below) or not cut[0].is_prose):
            notice = f"took line {header.line} as the header of one column, though the next holds {layout.separator!r}"
            warn(f"{name}: {notice}; if it is a title, name a column with --state-column")
    quotes_all = "".join(header.lines).count('"') >= 2 * len(header.cells)
    table = _Table(name, dialect, columns, len(header.cells), quotes_all)
    start = header.line + len(header.lines)
    return columns, table.entries(dialect.records(islice(lines, start - 1, None), start))


def read_cells(rows: Iterator[list[str]], name: str, wanted: set[str]) -> tuple[list[str], Iterator[Entry]]:
    """For rows that are already cut into cells, as a sheet's are."""
    filled = (Record(line, cells, []) for line, cells in enumerate(rows, 1) if any(map(str.strip, cells)))
    if not (sample := list(islice(filled, SAMPLE_LINES))):
        raise RequestError(f"{name} is empty; expected a header and rows")
    width = max(record.width for record in sample)
    # Padded as a spreadsheet pads its CSV. A space that starts a cell is no sign of prose here.
    padded = [record._replace(cells=[*map(str.strip, record.cells), *[""] * width][:width]) for record in sample]
    layout = layout_of(",", padded, wanted)
    table = _Table(name, Dialect(","), _columns(layout, name), sys.maxsize, quotes_all=True)
    below = (record for record in chain(sample, filled) if record.line > layout.header.line)
    return table.columns, table.entries(record._replace(cells=[*record.cells, ""]) for record in below)


def _below_header(layout: Layout) -> list[Record]:
    return [record for record in layout.sample if record.line > layout.header.line]


def _columns(layout: Layout, name: str) -> list[str]:
    header = layout.header
    if header is not layout.sample[0]:
        warn(f"{name}: took line {header.line} as the header, and what is above as a title")
    used = min(len(header.cells), max(record.width for record in (header, *_below_header(layout))))
    return distinct([cell.strip() or f"column {place}" for place, cell in enumerate(header.cells[:used], 1)])


@dataclass(frozen=True)
class _Table:
    name: str
    dialect: Dialect
    columns: list[str]
    header_cells: int  # with any empty ones at its end
    quotes_all: bool  # its writer knows about quotes, so none is taken for a stray one

    def entries(self, records: Iterator[Record]) -> Iterator[Entry]:
        doubts: list[str] = []
        for record in records:
            line, cells, lines = record
            if cells and (self.quotes_all or not lines[1:]):
                yield self._entry(line, cells)
            elif cells and self.dialect.separator == "\t" and self.header_cells > 1:
                # A cell with a tab and a line break is likely several rows, whose labels the model must not see.
                joins = any("\t" in cell and ("\n" in cell or "\r" in cell) for cell in cells)
                yield self._entry(line, cells, _joined_rows(record) if joins else None)
            elif cells:
                if self._look_like_rows(lines):
                    doubts.append(f"{record.place} as one row")
                yield self._entry(line, cells)
            elif not self.quotes_all and self._look_like_rows(lines):
                if lines[1:]:
                    doubts.append(f"{record.place} as separate rows")
                for number, text in enumerate(lines, line):
                    if any(map(str.strip, cells := self.dialect.as_typed(text))):
                        yield self._entry(number, cells)
            else:
                yield self._entry(line, self.dialect.as_typed("".join(lines)), _bad_quote(record))
        if doubts:
            notice = f"double quotes leave it unclear where rows end; took {listed(doubts, str)}"
            warn(f"{self.name}: {notice}; if that is wrong, {_QUOTE_ADVICE}")

    def _look_like_rows(self, lines: list[str]) -> bool:
        """Most would have the header's cells, were their quotes plain characters. With tabs, two cells are enough."""
        typed = [Record(0, self.dialect.as_typed(line), []) for line in lines if not line.isspace()]
        if self.dialect.separator == "\t":
            return 2 * sum(len(row.cells) >= min(2, self.header_cells) for row in typed) > len(typed)
        return 2 * sum(len(row.cells) == self.header_cells and not row.is_prose for row in typed) > len(typed)

    def _entry(self, line: int, cells: list[str], error: str | None = None) -> Entry:
        count, separator = len(self.columns), self.dialect.separator
        if any(map(str.strip, cells[count:])):
            if len(cells) > self.header_cells:
                fault = f"has {len(cells)} cells, but the header has {self.header_cells}"
                advice = f"put double quotes around a cell that holds {separator!r}"
            else:
                fault = f"fills a column with no name that is empty in the first {SAMPLE_LINES} lines"
                advice = "name that column in the header"
            error = error or f"line {line} {fault}; {advice}"
            cells = [*cells[: count - 1], separator.join(cells[count - 1 :])]
        elif len(cells) == 1 and count > 2:  # a footer, or the rest of a broken cell
            error = error or f"line {line} has one cell, but the header has {count}"
        return line, dict(zip_longest(self.columns, cells[:count], fillvalue="")), error


def _bad_quote(record: Record) -> str:
    return f"a double quote is unpaired or misplaced in {record.place}; {_QUOTE_ADVICE}"


def _joined_rows(record: Record) -> str:
    return (
        f"{record.place} look like separate rows, but double quotes join them; if a quote is part of a text, "
        f"{_QUOTE_ADVICE}; if they are one row, put quotes around each name in the header"
    )
