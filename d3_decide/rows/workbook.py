"""Reads a sheet of an xlsx workbook, under the same rules for titles and headers as CSV."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from d3_decide.errors import D3Error, RequestError, missing_extra
from d3_decide.messages import warn
from d3_decide.rows.cell_formats import shown
from d3_decide.rows.names import find_name, listed
from d3_decide.rows.row import Entry
from d3_decide.rows.table import read_cells

MAX_UNPACKED_BYTES = 1 << 30
_UNSAVED = "is a formula with no saved value; open and save the workbook, or store it as text"
_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")  # how a workbook spells a carriage return, for one
_NEVER_CALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"')  # such a writer saves 0 as each formula's value


def read_workbook(
    path: Path, name: str | None, wanted: set[str], opened: ExitStack
) -> tuple[list[str], Iterator[Entry]]:
    try:
        import openpyxl
    except ModuleNotFoundError as error:
        raise missing_extra("tables", "Reading a workbook") from error
    with _reading(path):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise RequestError(f"{path} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB; save its sheet as CSV")
            zero_is_unsaved = _NEVER_CALCULATED.search(archive.read("xl/workbook.xml"))
        # One view has the formulas' saved values, and the other tells which cells are formulas.
        files = [opened.enter_context(path.open("rb")) for _ in range(2)]
        values, formulas = (
            opened.enter_context(
                closing(openpyxl.load_workbook(file, True, data_only=file is files[0], keep_links=False))
            )
            for file in files
        )
        for sheet in (*values.worksheets, *formulas.worksheets):
            sheet.reset_dimensions()  # some writers state too small a range
        title = _sheet_title(path, values.worksheets, name)
    unsaved: dict[int, str] = {}

    def rows() -> Iterator[list[str]]:
        pairs = zip(values[title].rows, formulas[title].rows, strict=True)
        while True:
            with _reading(path):
                if not (pair := next(pairs, None)):
                    return
                cells = []
                for cell, typed in zip(*pair, strict=True):
                    is_unsaved = cell.data_type == "n" and (cell.value is None or (zero_is_unsaved and cell.value == 0))
                    if typed.data_type == "f" and is_unsaved:
                        unsaved[cell.row] = f"{cell.coordinate} {_UNSAVED}"
                        cell = typed
                    cells.append(
                        _CONTROL.sub(lambda code: chr(int(code[1], 16)), shown(cell.value, cell.number_format or ""))
                    )
            yield cells

    columns, entries = read_cells(rows(), str(path), wanted)
    if unsaved and any(name.startswith("=") for name in columns):
        raise RequestError(f"{path}: {unsaved[min(unsaved)]}")
    return columns, ((line, cells, unsaved.pop(line, error)) for line, cells, error in entries)


def _sheet_title(path: Path, sheets: list[Any], name: str | None) -> str:
    if name is not None:
        return find_name(name, [sheet.title for sheet in sheets], str(path), "sheet")
    filled = [sheet for sheet in sheets if any(cell is not None for row in sheet.values for cell in row)]
    visible = [str(sheet.title) for sheet in filled if sheet.sheet_state == "visible"]
    if len(visible) != 1:
        if not filled:
            raise RequestError(f"{path} has no sheet with cells that can be read; save it as an Excel Workbook (.xlsx)")
        raise RequestError(f"{path} has the sheets {listed([sheet.title for sheet in filled])}; name one with --sheet")
    if hidden := [sheet.title for sheet in filled if sheet.title not in visible]:
        warn(f"{path}: left out the hidden sheets {listed(hidden)}")
    return visible[0]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it would not save again
            yield
    except D3Error:
        raise
    except Exception as error:  # openpyxl's errors can be of nearly any type
        cause = getattr(error, "strerror", None) or "it is locked, damaged or no xlsx; save it as one, with no password"
        raise RequestError(f"cannot read {path}: {cause}") from error
