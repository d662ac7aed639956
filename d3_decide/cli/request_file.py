"""Reads requests from a JSON file or from stdin."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from d3_decide.errors import RequestError
from d3_decide.inference.json_values import lossless_decoder
from d3_decide.rows.media_paths import with_media_under

STDIN = "-"
MAX_FILE_BYTES = 32 * 2**20
MAX_REQUESTS = 100_000
_BLANKS = re.compile(r"[ \t\r\n]*")


def read_request(path: str) -> dict[str, Any]:
    source, values = _read_values(path)
    if len(values) > 1 or not isinstance(request := values[0][1], dict):
        raise RequestError(f"{source} must hold one JSON object with 'state' and 'questions'")
    return _with_its_media(path, request)


def read_requests(path: str) -> dict[str, dict[str, Any]]:
    """One request, an array of them, or JSON Lines. Each is keyed by its place, worded for a message."""
    source, values = _read_values(path)
    if len(values) == 1 and isinstance(array := values[0][1], list):
        placed = {f"{source}, request {number}": value for number, value in enumerate(array, 1)}
    elif len({line for line, _ in values}) < len(values):
        placed = {f"{source}, request {number}": value for number, (_, value) in enumerate(values, 1)}
    else:
        placed = {f"{source}, line {line}": value for line, value in values}
    if not 0 < len(placed) <= MAX_REQUESTS:
        raise RequestError(f"{source} holds {len(placed):,} requests; a file takes 1 to {MAX_REQUESTS:,}")
    for place, value in placed.items():
        if not isinstance(value, dict):
            raise RequestError(f"{place} is not a JSON object with 'state' and 'questions'")
    return {place: _with_its_media(path, request) for place, request in placed.items()}


def _with_its_media(path: str, request: dict[str, Any]) -> dict[str, Any]:
    # Stdin and other pipes have no folder of their own.
    return with_media_under(Path(path).parent, request) if path != STDIN and Path(path).is_file() else request


def _read_values(path: str) -> tuple[str, list[tuple[int, Any]]]:
    """The file's name for messages, and its JSON values, one or more, each with the line that it starts on."""
    source = "stdin" if path == STDIN else path
    data = _read_bytes(path, source)
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")  # as json.loads does
    except UnicodeDecodeError as error:
        raise RequestError(f"{source} is not UTF-8 or UTF-16 text (byte {error.start:,}); save it as UTF-8") from None
    values: list[tuple[int, Any]] = []
    line, start, end = 1, 0, 0
    try:
        with lossless_decoder(source) as decoder:
            while (blanks := _BLANKS.match(text, end)) and blanks.end() < len(text):
                line, start = line + text.count("\n", start, blanks.end()), blanks.end()
                if len(values) == MAX_REQUESTS:
                    raise RequestError(f"{source} is over the limit of {MAX_REQUESTS:,} requests for a file")
                value, end = decoder.raw_decode(text, start)
                values.append((line, value))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        if values and line != error.lineno:
            place += f", in the request that starts on line {line}"
        raise RequestError(f"{source} is not valid JSON at {place}: {_explain(error)}") from None
    if not values:
        raise RequestError(f"{source} is empty; expected a JSON request with 'state' and 'questions'")
    return source, values


def _read_bytes(path: str, source: str) -> bytes:
    try:
        if path == STDIN:
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1) if sys.stdin else b""
        else:
            with Path(path).open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RequestError(f"cannot read the request file {source}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise RequestError(f"{source} is over the limit of {MAX_FILE_BYTES // 2**20} MiB for a request file")
    return data


def _explain(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 20]
    return f"{error.msg.removesuffix(' at')} (found {repr(found) if found else 'the end of the file'})"
