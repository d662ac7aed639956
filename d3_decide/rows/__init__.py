"""The one reader of users' files of rows: tables, JSON Lines, plain lines and folders."""

from d3_decide.rows.names import find_name, folded
from d3_decide.rows.reader import FORMATS, Rows, open_rows
from d3_decide.rows.row import Row

__all__ = ["FORMATS", "Row", "Rows", "find_name", "folded", "open_rows"]
