"""Opens a file, a folder or stdin as rows."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Self

from d3_decide.errors import RequestError
from d3_decide.messages import warn
from d3_decide.rows.folders import find_pictures, read_texts
from d3_decide.rows.header import SAMPLE_LINES
from d3_decide.rows.json_rows import json_entry, read_array
from d3_decide.rows.names import find_name, folded
from d3_decide.rows.row import Entry, Row
from d3_decide.rows.table import SEPARATORS, read_table
from d3_decide.rows.text import TextSource

FORMATS = ("csv", "tsv", "jsonl", "lines", "xlsx", "parquet", "images", "text")
_BY_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".json": "jsonl", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_BINARY_BY_SUFFIX = {".xlsx": "xlsx", ".xlsm": "xlsx", ".parquet": "parquet", ".pq": "parquet"}
_OTHER_WORKBOOKS = {".xls", ".xlsb", ".ods", ".numbers"}
_ARRAY = re.compile(r"\[\s*(\{|\]|$)")


class Rows:
    """Can be iterated once. `base` is where relative image paths start."""

    def __init__(
        self,
        name: str,
        input_format: str,
        base: Path,
        columns: list[str],
        entries: Iterator[Entry],
        opened: TextSource | ExitStack | None = None,
    ) -> None:
        self.name, self.format, self.base, self.columns = name, input_format, base, columns
        self._entries, self._opened = entries, opened
        self._ahead: list[Entry] | None = None

    def first_rows(self) -> list[Row]:
        """A look ahead, to be taken before iterating. Iteration still gives these rows."""
        if self._ahead is None:
            self._ahead = list(islice(self._entries, SAMPLE_LINES))
        return [Row(number, *entry) for number, entry in enumerate(self._ahead, 1)]

    def first_readable(self) -> Row | None:
        return next((row for row in self.first_rows() if row.error is None), None)

    def column(self, name: str) -> str:
        """The column's name as the file spells it. JSON Lines has the keys of its first rows."""
        if self.columns:
            return find_name(name, self.columns, self.name, "column")
        first = self.first_rows()
        if not (keys := dict.fromkeys(key for row in first if not row.error for key in row.values)):
            raise RequestError(f"{self.name} has no rows" + (f"; {first[0].error}" if first and first[0].error else ""))
        return find_name(name, keys, self.name, "column")

    def __iter__(self) -> Iterator[Row]:
        for number, entry in enumerate(chain(self._ahead or (), self._entries), 1):
            yield Row(number, *entry)

    def close(self) -> None:
        if self._opened:
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_rows(
    source: Path | str,
    *,
    input_format: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    wanted_columns: Sequence[str] = (),
) -> Rows:
    """`source` is a path, or "-" for stdin. `wanted_columns` help to find a table's header."""
    path = None if str(source) == "-" else Path(source)
    suffix, wanted = path.suffix.lower() if path else "", set(map(folded, wanted_columns))
    if not (path and path.is_dir()):
        input_format = input_format or _BINARY_BY_SUFFIX.get(suffix)
    if sheet is not None and input_format != "xlsx":
        raise RequestError(f"--sheet is for a workbook, and {source} is none")
    if path and path.is_dir() and input_format == "text":
        return Rows(str(path), "text", path, ["file", "text"], read_texts(path, encoding))
    if path and path.is_dir() and input_format in (None, "images"):
        images = find_pictures(path)
        entries: Iterator[Entry] = ((number, {"image": image}, None) for number, image in enumerate(images, 1))
        return Rows(str(path), "images", path, ["image"], entries)
    if input_format in ("images", "text"):
        raise RequestError(f"{source} is not a folder of {'images' if input_format == 'images' else 'text files'}")
    if input_format in ("xlsx", "parquet"):
        return _open_binary(path, input_format, sheet, wanted)
    if suffix in _OTHER_WORKBOOKS:
        raise RequestError(f"{path} is a workbook; save it as xlsx, or save its sheet as CSV UTF-8")
    text = TextSource(path, encoding)
    try:
        return _open_text(text, path, input_format, wanted)
    except BaseException:
        text.close()
        raise


def _open_binary(path: Path | None, input_format: str, sheet: str | None, wanted: set[str]) -> Rows:
    from d3_decide.rows.parquet import read_parquet
    from d3_decide.rows.workbook import read_workbook

    if path is None:
        raise RequestError(f"{input_format} cannot be read from a pipe; give the file's path")
    with ExitStack() as opened:
        table = read_workbook(path, sheet, wanted, opened) if input_format == "xlsx" else read_parquet(path, opened)
        return Rows(str(path), input_format, path.parent, *table, opened.pop_all())


def _open_text(text: TextSource, path: Path | None, input_format: str | None, wanted: set[str]) -> Rows:
    base = path.parent if path and path.is_file() else Path()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix if path else ""
    input_format = input_format or _BY_SUFFIX.get(suffix)
    if input_format is None and suffix != ".txt" and (not path or path.exists()):
        raise RequestError(f"cannot tell the format of {text.name}; give --input-format csv, tsv, jsonl or lines")
    opening, pieces = _first_line(text.pieces())
    lines = text.lines(pieces)
    if input_format is None:
        head = list(islice(lines, SAMPLE_LINES))
        input_format, lines = _format_of_txt(text.name, opening, head, wanted), chain(head, lines)
    if input_format == "jsonl":
        if suffix == ".json" and opening == "{":
            raise RequestError(f"{text.name} holds one JSON object; rows are an array of objects, or one on each line")
        is_array = _ARRAY.match(opening)
        columns, entries = list[str](), read_array(pieces, text.name) if is_array else _by_line(lines, json_entry)
    elif input_format == "lines":
        columns, entries = ["text"], _by_line(lines, lambda number, line: (number, {"text": line}, None))
    else:
        columns, entries = read_table(lines, text.name, "\t" if input_format == "tsv" else SEPARATORS, wanted)
    return Rows(text.name, input_format, base, columns, entries, text)


def _first_line(pieces: Iterator[str]) -> tuple[str, Iterator[str]]:
    """The first that is not blank, trimmed; and all the lines again."""
    for blanks, piece in enumerate(pieces):
        if opening := piece.strip():
            return opening, chain(repeat("\n", blanks), [piece], pieces)
    return "", pieces


def _format_of_txt(name: str, opening: str, head: list[str], wanted: set[str]) -> str:
    for line in (opening, *(line for line in head if "\t" in line)):  # below a title, commas would match prose
        cells = re.split("\t" if "\t" in line else "[,;|]", line.strip())
        if cells[1:] and any(folded(cell.strip(' "')) in wanted for cell in cells):
            return "tsv" if "\t" in line else "csv"
    if 2 * sum("\t" in line.strip() for line in head) > sum(not line.isspace() for line in head):
        advice = "give --input-format tsv if it is a table, or --input-format lines if not"
        warn(f"{name}: took each whole line as a text, though most hold tabs; {advice}")
    return "lines"


def _by_line(lines: Iterable[str], read: Callable[[int, str], Entry]) -> Iterator[Entry]:
    return (read(number, line.rstrip("\r\n")) for number, line in enumerate(lines, 1) if line.strip())
