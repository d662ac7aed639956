"""Reads JSON Lines and JSON arrays, an object at a time."""

import json
import re
from collections.abc import Iterator
from itertools import count

from d3_decide.errors import RequestError
from d3_decide.inference.json_values import parse_json
from d3_decide.rows.row import Entry
from d3_decide.rows.text import MAX_LINE_CHARACTERS

UNREADABLE = "unreadable"  # the field that keeps the text of a row that is no object
_LEAST_READ = 2**16
_OPENING = re.compile(r"\s*\[\s*")
_AFTER_ITEM = re.compile(r"\s*(?:(\])|,\s*(?=\S))")


def json_entry(line: int, text: str, place: str = "") -> Entry:
    place = place or f"line {line}"
    try:
        if text.lstrip().startswith("{"):
            return line, parse_json(text, place), None
        fault = f"{place} is not a JSON object"
    except json.JSONDecodeError as error:
        fault = f"{place} is not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"
    except RequestError as error:
        fault = str(error)
    return line, {UNREADABLE: text}, fault


def read_array(pieces: Iterator[str], name: str) -> Iterator[Entry]:
    """Bad syntax refuses the file, since nothing tells where the next item starts."""
    window = _Window(pieces)
    while not (opening := _OPENING.match(window.text)) or opening.end() == len(window.text):
        if not window.grow():
            raise RequestError(f"{name} ends before its JSON array does")
    window.advance(opening.end())
    if window.text.startswith("]", window.start):
        window.advance(window.start + 1)
    else:
        for number in count(1):
            end, after = _find_item(window, name, number)
            yield json_entry(window.line, window.text[window.start : end], f"item {number}")
            window.advance(after.end())
            if after[1]:
                break
    if window.text[window.start :].strip() or any(map(str.strip, pieces)):
        raise RequestError(f"{name} goes on after its JSON array ends in line {window.line}; keep one array")


class _Window:
    """The text that has been read, of which all before `start` is done with."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self.text, self.start, self.line = "", 0, 1
        self._pieces = pieces

    def line_at(self, place: int) -> int:
        return self.line + self.text.count("\n", self.start, place)

    def advance(self, place: int) -> None:
        self.line, self.start = self.line_at(place), place

    def grow(self) -> bool:
        """At least doubles, so that a long item is scanned only a few times."""
        parts = [self.text[self.start :]]
        if len(parts[0]) > MAX_LINE_CHARACTERS:
            return False
        missing = max(len(parts[0]), _LEAST_READ)
        while missing > 0 and (piece := next(self._pieces, "")):
            parts.append(piece)
            missing -= len(piece)
        self.text, self.start = "".join(parts), 0
        return len(parts) > 1


def _find_item(window: _Window, name: str, number: int) -> tuple[int, re.Match[str]]:
    """Where the next item ends, and the comma or bracket after it."""
    scanner = json.JSONDecoder(parse_int=str)
    while True:
        try:
            _, end = scanner.raw_decode(window.text, window.start)
            if after := _AFTER_ITEM.match(window.text, end):
                return end, after
            line, fault = window.line_at(end), "Expecting ']', or ',' and another item"
        except json.JSONDecodeError as error:
            line, fault = window.line_at(error.pos), error.msg.removesuffix(" at")
        except RecursionError:
            raise RequestError(f"{name} is nested too deeply at line {window.line}") from None
        if not window.grow():
            limit = f"or an item is over {MAX_LINE_CHARACTERS:,} characters long"
            cause = f"{fault}, {limit}" if len(window.text) - window.start > MAX_LINE_CHARACTERS else fault
            raise RequestError(f"{name} is not valid JSON at line {line}, in item {number:,}: {cause}")
