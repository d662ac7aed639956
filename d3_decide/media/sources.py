"""Paths, bytes and data URLs as files to read, and errors that name the medium."""

import base64
import io
import os
import re
import stat
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from d3_decide.errors import D3Error, RequestError, naming
from d3_decide.media.signatures import starts_a_pdf

SOURCE_TYPES = (str, os.PathLike, bytes, bytearray, memoryview)
_URL = re.compile(r"\s*([a-z][a-z0-9+.-]+://|blob:)", re.IGNORECASE)
_DATA_URL = re.compile(r"\s*data:", re.IGNORECASE)
_BASE64_HEADER = re.compile(r"\s*data:.{0,200}?;base64,", re.IGNORECASE)  # a list of codecs may hold commas


@contextmanager
def blamed_on(label: str) -> Iterator[None]:
    """Start errors with `label`. An unexpected one is a bug, not a fault in the file, and so not a RequestError."""
    try:
        with naming(label):
            yield
    except D3Error, CancelledError:
        raise
    except MemoryError as error:
        raise RequestError(f"{label}: there is not enough memory to decode it") from error
    except Exception as error:
        fault = f"{type(error).__name__}: {str(error)[:200]!a}"
        raise D3Error(
            f"{label}: d3-decide or a package that it uses failed while reading it ({fault}); "
            "run 'd3 doctor', and report this if it finds nothing"
        ) from error


def damaged(error: Exception) -> RequestError:
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return RequestError(f"it is damaged or cannot be decoded ({cause[:200]!a})")


def decode_data_url(text: str) -> bytes:
    header = _BASE64_HEADER.match(text)
    if not header:
        raise RequestError("a data URL must have the form data:<type>;base64,<data>")
    payload = "".join(text[header.end() :].split())
    try:
        return base64.b64decode(payload + "=" * (-len(payload) % 4), validate=True)
    except ValueError as error:
        raise RequestError(f"the data URL is not valid base64 ({error})") from error


class Source:
    """The bytes of one file, which can be opened more than once."""

    def __init__(self, value: Any) -> None:
        self._content: bytes | Path
        if isinstance(value, bytes | bytearray | memoryview):
            self._content = bytes(value)
        elif isinstance(value, str) and _DATA_URL.match(value):
            self._content = decode_data_url(value)
        elif isinstance(value, str) and _URL.match(value):
            raise RequestError("URLs are never fetched; download the file, then pass its path or its bytes")
        else:
            self._content = Path(os.path.expanduser(os.fsdecode(value)))  # noqa: PTH111 (Path raises on "~lock.png")
        if isinstance(self._content, bytes):
            self.size = len(self._content)
        else:
            with _path_errors(self._content):
                self._status = _regular_file(self._content)
                self._content = self._content.absolute()
            self.size = self._status.st_size
        if not self.size:
            raise RequestError("the file is empty")

    @cached_property
    def is_pdf(self) -> bool:
        """Never true of bytes or a data URL: those come from strangers, and must not reach the PDF library."""
        if isinstance(self._content, bytes):
            return False
        with self.open() as file:
            return starts_a_pdf(file.read(1024))

    def open(self) -> BinaryIO:
        if isinstance(self._content, bytes):
            return io.BytesIO(self._content)
        with _path_errors(self._content):
            now = _regular_file(self._content)
            if (now.st_size, now.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns):
                raise RequestError("the file changed while it was being read")
            # Opened by descriptor, the file has no name for a decoder to guess a format from.
            flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
            return os.fdopen(os.open(self._content, flags), "rb")


def _regular_file(path: Path) -> os.stat_result:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise RequestError(f"{_quoted(path)} is {kind}, not a file")
    return status


@contextmanager
def _path_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "not a valid path"
        hint = "; base64 needs a data:<type>;base64, prefix" if re.fullmatch(r"[\w+/\\=\s]{80,}", str(path)) else ""
        raise RequestError(f"cannot read {_quoted(path)}: {cause}{hint}") from error


def _quoted(path: Path) -> str:
    text = str(path)
    return repr(text if len(text) <= 200 else f"{text[:80]}...{text[-80:]}")
