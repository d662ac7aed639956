"""From the bytes on the wire to a JSON document and its files."""

import asyncio
import io
import re
from collections.abc import AsyncIterator
from compression import zstd
from contextlib import asynccontextmanager
from email.parser import HeaderParser
from itertools import islice
from typing import Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request

from d3_decide.errors import RequestError
from d3_decide.inference.json_values import parse_json
from d3_decide.limits import MAX_IMAGES, MAX_VALUES

MAX_BODY_BYTES = 32 << 20
_BODIES_HELD = 8  # the uploads' bound, counted in bodies of the largest size
_SMALL_BYTES = 128 << 10
_UPLOAD_SECONDS = 120
STALL_SECONDS, _PROGRESS_BYTES = 10.0, 8192  # an upload that brings less in that time is dropped
_JSON_MARK = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[,\[{]', re.DOTALL)  # a string, a comma or an opening bracket
_MOST_MARKS = 3 * MAX_VALUES  # a JSON value has at most two marks, so no acceptable request comes near


class Uploads:
    """Bounds the bytes of all bodies not yet queued, but for the start of each: a small one always has room."""

    def __init__(self, body_limit: int) -> None:
        self._body_limit, self._room = body_limit, _BODIES_HELD * body_limit
        self.small_bytes = min(_SMALL_BYTES, body_limit // _BODIES_HELD**2)

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[bytearray]:
        """The body counts against the bound until the block ends."""
        _check_size(int(request.headers.get("content-length", 0)), self._body_limit)
        body = bytearray()
        try:
            await self._fill(body, request)
            yield body
        finally:
            self._room += self._counted(len(body))
            body.clear()  # an error's traceback may outlive the request

    def _counted(self, size: int) -> int:
        return max(0, size - self.small_bytes)

    async def _fill(self, body: bytearray, request: Request) -> None:
        now = asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS), asyncio.timeout(STALL_SECONDS) as stall:
                async for chunk in request.stream():
                    _check_size(size := len(body) + len(chunk), self._body_limit)
                    if (needed := self._counted(size) - self._counted(len(body))) > self._room:
                        raise HTTPException(429, "too much is being uploaded; try again shortly", {"Retry-After": "1"})
                    if size // _PROGRESS_BYTES > len(body) // _PROGRESS_BYTES:
                        stall.reschedule(now() + STALL_SECONDS)
                    self._room -= needed
                    body += chunk
        except TimeoutError:
            message = f"the body stalled for {STALL_SECONDS:g} seconds, or did not arrive within {_UPLOAD_SECONDS}"
            raise HTTPException(408, message, {"Connection": "close"}) from None


def decode_body(body: bytes, headers: Headers, limit: int) -> tuple[Any, dict[str, bytes]]:
    body = _decompressed(body, headers.get("content-encoding", "").strip().lower(), limit)
    content_type, options = _header_options(headers.get("content-type", ""))
    parts: dict[str, bytes] = {}
    if content_type.lower() == b"multipart/form-data":
        parts = _parts(body, options.get(b"boundary", b""))
        if "request" not in parts:
            raise RequestError("a multipart body needs a part named 'request' that holds the JSON")
        body = parts.pop("request")
    # Parsing millions of values would take a gigabyte and hold up every thread for seconds.
    if len(body) > _MOST_MARKS and any(islice(_JSON_MARK.finditer(body), _MOST_MARKS, None)):
        raise RequestError(f"the body holds more than the limit of {MAX_VALUES:,} JSON values")
    try:
        return parse_json(body.decode("utf-8-sig"), "the body"), parts
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"the body is not JSON in UTF-8: {error}") from None


def _header_options(value: str) -> tuple[bytes, dict[bytes, bytes]]:
    try:
        return parse_options_header(value)
    except TypeError, ValueError:  # from the standard library, for malformed name*0= parameters
        raise RequestError("a Content-Type or Content-Disposition header is malformed") from None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"the body, as sent or decompressed, is over the limit of {limit:,} bytes")


def _decompressed(body: bytes, encoding: str, limit: int) -> bytes:
    if encoding in ("", "identity"):
        return body
    if encoding != "zstd":
        raise HTTPException(415, "the only Content-Encoding supported is zstd")
    try:
        with zstd.ZstdFile(io.BytesIO(body)) as file:
            plain: bytes = file.read(limit + 1)
    except (zstd.ZstdError, EOFError) as error:
        raise RequestError(f"the body is not valid zstd: {error}") from None
    _check_size(len(plain), limit)
    return plain


def _parts(body: bytes, boundary: bytes) -> dict[str, bytes]:
    found: list[tuple[bytearray, bytearray]] = []  # the headers and content of each part
    ended: list[bool] = []

    def begin() -> None:
        if len(found) > MAX_IMAGES:
            raise RequestError(f"the body has more than the limit of {MAX_IMAGES} files")
        found.append((bytearray(), bytearray()))

    def header_name(data: bytes, start: int, end: int) -> None:
        found[-1][0].extend(data[start:end] + b": ")

    try:
        MultipartParser(
            boundary,
            {
                "on_part_begin": begin,
                "on_header_field": header_name,
                "on_header_value": lambda data, start, end: found[-1][0].extend(data[start:end]),
                "on_header_end": lambda: found[-1][0].extend(b"\r\n"),
                "on_part_data": lambda data, start, end: found[-1][1].extend(data[start:end]),
                "on_end": lambda: ended.append(True),
            },
        ).write(body)
    except FormParserError as error:
        raise RequestError(f"the multipart body is malformed: {error}") from None
    if not ended:
        raise RequestError("the multipart body ends before its closing boundary")
    parts: dict[str, bytes] = {}
    for headers, content in found:
        disposition = HeaderParser().parsestr(headers.decode("latin-1")).get("content-disposition", "")
        name = _header_options(disposition)[1].get(b"name", b"").decode(errors="replace")
        if not name or name in parts:
            raise RequestError("each part of a multipart body needs a name of its own")
        parts[name] = bytes(content)
    return parts
