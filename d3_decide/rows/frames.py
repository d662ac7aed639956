"""Tables in memory: a pandas or polars frame, or a list of dicts."""

from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from d3_decide.errors import RequestError, missing_extra
from d3_decide.inference.everyday import everyday
from d3_decide.rows.names import distinct
from d3_decide.rows.reader import Rows

_NAME = "the table"


def table_rows(table: Any) -> Rows:
    if isinstance(table, list | tuple):
        for number, row in enumerate(table, 1):
            if not isinstance(row, Mapping):
                raise RequestError(f"row {number} of {_NAME} is a {type(row).__name__}; each must be a dict of cells")
        columns = list(dict.fromkeys(str(name) for row in table for name in row))
        records = (dict.fromkeys(columns) | {str(name): cell for name, cell in row.items()} for row in table)
    else:
        frame = _frame(table)
        columns = distinct(list(map(str, frame.columns)))
        narrow = [name for name, kind in zip(columns, frame.schema.dtypes(), strict=True) if str(kind) == "Float32"]
        records = (_narrowed(dict(zip(columns, cells, strict=True)), narrow) for cells in frame.iter_rows())
    entries = ((n, {name: _cell(cell) for name, cell in record.items()}, None) for n, record in enumerate(records, 1))
    return Rows(_NAME, "table", Path(), columns, entries)


def with_columns(table: Any, columns: Mapping[str, Sequence[Any]], kinds: Mapping[str, type]) -> Any:
    """A new table of the same kind, with the same index."""
    if isinstance(table, list | tuple):
        return [{**row, **{name: cells[place] for name, cells in columns.items()}} for place, row in enumerate(table)]
    import narwhals

    frame = _frame(table)
    dtypes: dict[type, Any] = {float: narwhals.Float64}
    if not frame.implementation.is_pandas_like():  # pandas would turn None into "None" or False
        dtypes |= {str: narwhals.String, bool: narwhals.Boolean}
    types = {name: dtypes.get(kind) for name, kind in kinds.items()}
    added = (narwhals.new_series(name, columns[name], types[name], backend=frame.implementation) for name in columns)
    return frame.with_columns(*added).to_native()


def _narrowed(record: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """A frame gives float32's 0.1 as 0.10000000149011612."""
    return record | {name: np.float32(record[name]) for name in names if isinstance(record[name], float)}


def _cell(value: Any) -> Any:
    return value if isinstance(value, str | Enum) else everyday(value)  # as a label, a member counts by its name


def _frame(table: Any) -> Any:
    kinds = f"a table is a pandas or polars DataFrame, or a list of dicts, not {type(table).__name__}"
    if not hasattr(table, "shape"):
        raise RequestError(kinds)
    try:
        import narwhals
    except ModuleNotFoundError as error:
        raise missing_extra("tables", "Reading a DataFrame") from error
    try:
        return narwhals.from_native(table, eager_only=True)
    except TypeError:
        raise RequestError(kinds) from None
    except narwhals.exceptions.DuplicateError:
        raise RequestError(f"{_NAME} has two columns of one name; rename one") from None
