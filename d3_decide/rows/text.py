"""Streams the text of a file or of stdin."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from d3_decide.errors import RequestError
from d3_decide.limits import MAX_CHARACTERS

MAX_LINE_CHARACTERS = 2**25
_GZIP = b"\x1f\x8b"
_READ_ERRORS = (OSError, EOFError, zlib.error)


def whole_text(path: Path | None, encoding: str | None = None) -> str:
    """A file, or stdin, as one text with plain line ends."""
    pieces, length = [], 0
    with closing(TextSource(path, encoding)) as source:
        for piece in source.pieces():
            if (length := length + len(piece)) > MAX_CHARACTERS:
                raise RequestError(f"{source.name} is over the limit of {MAX_CHARACTERS:,} characters")
            pieces.append(piece)
    return re.sub("\r\n?", "\n", "".join(pieces))


class TextSource:
    def __init__(self, path: Path | None, encoding: str | None) -> None:
        self.name = str(path or "stdin")
        self._path, self._encoding = path, encoding
        self._opened = ExitStack()
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise RequestError(f"there is no encoding named {encoding!r}; try cp1252 or utf-16") from None

    def pieces(self) -> Iterator[str]:
        """Lines with their ends as they were saved. One that is over the limit comes in parts."""
        number = 1
        try:
            data = self._bytes()
            start = data.peek(4)[:4]
            self._encoding = self._encoding or json.detect_encoding(start)
            text = io.TextIOWrapper(data, self._encoding, "surrogateescape", newline="")
            self._opened.callback(text.detach)  # or it would close stdin
            # Undecodable bytes are kept as surrogates, to tell their line. A NUL is the sign of a wrong encoding,
            # unless a byte-order mark says UTF-8, as in batch output.
            not_text = re.compile("[\udc80-\udcff]" if start.startswith(codecs.BOM_UTF8) else "[\0\udc80-\udcff]")
            while piece := text.readline(MAX_LINE_CHARACTERS + 1):
                if found := not_text.search(piece):
                    raise self._not_text(number, ", which holds a NUL" if found[0] == "\0" else "")
                yield piece.removeprefix("\ufeff") if number == 1 else piece
                number += len(piece) <= MAX_LINE_CHARACTERS
        except UnicodeError:
            raise self._not_text(number) from None
        except _READ_ERRORS as error:
            raise RequestError(f"cannot read {self.name}: {getattr(error, 'strerror', None) or error}") from None
        self.close()

    def lines(self, pieces: Iterable[str]) -> Iterator[str]:
        for number, line in enumerate(pieces, 1):
            if len(line) >= MAX_LINE_CHARACTERS + (number > 1):  # the first may have lost its mark
                raise RequestError(f"{self.name}, line {number}, is over {MAX_LINE_CHARACTERS:,} characters long")
            yield line

    def close(self) -> None:
        self._opened.close()

    def _bytes(self) -> Any:
        data: Any = self._opened.enter_context(self._path.open("rb")) if self._path else sys.stdin.buffer
        if not hasattr(data, "peek"):  # a host program has replaced stdin
            data = io.BufferedReader(data)
            self._opened.callback(data.detach)
        return self._opened.enter_context(gzip.GzipFile(fileobj=data)) if data.peek(2).startswith(_GZIP) else data

    def _not_text(self, line: int, detail: str = "") -> RequestError:
        encoding = str(self._encoding).upper().removesuffix("-SIG")
        return RequestError(
            f"{self.name} is not {encoding} text at line {line}{detail}; save it as UTF-8, or name its encoding, "
            "such as --encoding cp1252 for Excel's CSV in Western Europe and the Americas"
        )
