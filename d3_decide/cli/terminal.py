"""Writes text that may hold users' words to stdout and stderr."""

import errno
import json
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from d3_decide.messages import printable

_WIDEST_COLUMN = 60


class OutputClosed(Exception):
    """The reader of stdout has gone, as `head` does."""


def encodable(text: str) -> str:
    """The text, with escapes for what stdout's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # stdout may be closed, or a StringIO
    return text.encode(encoding, "backslashreplace").decode(encoding)


def write_result(text: str) -> None:
    try:
        print(encodable(text), flush=True)
    except OSError as error:
        # Python flushes again at exit, and would report the same fault with a traceback of its own.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno in (errno.EPIPE, errno.EINVAL):  # Windows reports a closed pipe as EINVAL
            raise OutputClosed from None
        raise


def show(result: Any, lines: Iterable[str], *, as_json: bool) -> None:
    """JSON is written in ASCII, which every code page can hold."""
    write_result(json.dumps(result, indent=2) if as_json else "\n".join(map(printable, lines)))


def write_error(text: str) -> None:
    if sys.stderr:  # None under pythonw
        print("\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


def quoted(*words: str) -> str:
    """A command, as this system's shell takes it."""
    from subprocess import list2cmdline  # late, as every command imports this module

    return printable(list2cmdline(words) if sys.platform == "win32" else shlex.join(words))


def table(rows: Iterable[Sequence[str]], indent: str = "  ", text_columns: int | None = None) -> Iterator[str]:
    """Aligned lines. The columns after the first `text_columns` hold numbers, and are aligned right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*cells, strict=True)]
    for row in cells:
        left = list(map(str.ljust, row[:text_columns], widths, strict=False))
        yield (
            indent + "  ".join([*left, *map(str.rjust, row[len(left) :], widths[len(left) :], strict=False)])
        ).rstrip()
