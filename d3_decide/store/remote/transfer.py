"""Reading a URL with the standard library: bounded, resumed and retried. No credential is ever sent."""

import ssl
import time
from collections.abc import Iterator
from http.client import HTTPException, HTTPResponse, IncompleteRead
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from d3_decide.errors import ModelError
from d3_decide.messages import say

PAUSES = (1.0, 2.0, 4.0, 8.0)  # seconds before each retry; counted afresh whenever new bytes arrive
TIMEOUT = 30.0
_CHUNK = 1 << 20


class NotFound(ModelError):
    """The server has no such file."""


class _SafeRedirects(HTTPRedirectHandler):
    def redirect_request(self, req: Request, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Request | None:
        if urlsplit(newurl).scheme not in ("https", req.type):
            fp.close()
            raise ModelError(f"{req.host} redirects to an address that is not HTTPS, which is refused")
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def stream(url: str, *, limit: int, start: int = 0, is_exact: bool = True) -> Iterator[bytes]:
    """The bytes from `start` on, never past `limit`. With `is_exact`, the file must be that long."""
    position, failures = start, 0
    while True:
        try:
            # Always from `url`: the signed address that it redirects to expires within minutes.
            with _open(url, position) as response:
                offset = _first_byte(response, url, position)
                while chunk := response.read1(_CHUNK):
                    offset += len(chunk)
                    if offset > limit:
                        raise ModelError(f"{url} is longer than the {limit:,} bytes allowed for it")
                    if offset > position:  # a server that ignores Range repeats what we have
                        yield chunk[position - offset :]
                        position, failures = offset, 0
                if response.length or (is_exact and position < limit):
                    raise IncompleteRead(b"")
                return
        except (OSError, HTTPException, ValueError) as error:
            reason = _reason(error)
            if isinstance(error, HTTPError):
                error.close()
                if error.code == 404:
                    raise NotFound(f"cannot download {url}: {reason}") from None
            if failures == len(PAUSES) or not _may_pass(error):
                raise ModelError(f"cannot download {url}: {reason}. What has arrived is kept; try again.") from None
            say(f"{url.rpartition('/')[2]}: {reason}. Trying again in {PAUSES[failures]:g} s.")
            time.sleep(PAUSES[failures])
            failures += 1


def _open(url: str, start: int) -> HTTPResponse:
    headers = {"User-Agent": "d3-decide"} | ({"Range": f"bytes={start}-"} if start else {})
    response: HTTPResponse = build_opener(_SafeRedirects).open(Request(url, headers=headers), timeout=TIMEOUT)
    return response


def _first_byte(response: HTTPResponse, url: str, asked: int) -> int:
    if response.status != 206:
        return 0
    if not response.headers.get("Content-Range", "").startswith(f"bytes {asked}-"):
        raise ModelError(f"cannot download {url}: the server sent another range than the one asked for")
    return asked


def _may_pass(error: Exception) -> bool:
    if isinstance(error, HTTPError):
        # GitHub's storage answers 400 or 403 to a signed address that is not valid yet, or no longer.
        return error.code in (400, 403, 408, 429) or error.code >= 500
    return not isinstance(getattr(error, "reason", error), ValueError)


def _reason(error: Exception) -> str:
    """It quotes nothing that the server wrote, which may hold a signed address."""
    if isinstance(error, HTTPError):
        return f"the server answered {error.code}"
    if isinstance(error, IncompleteRead):
        return "the transfer was cut short"
    cause = getattr(error, "reason", error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({cause.verify_message}); SSL_CERT_FILE names the roots to trust"
    return str(cause) if isinstance(cause, OSError) else f"the exchange was not valid HTTP ({type(error).__name__})"
