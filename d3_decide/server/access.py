"""Who may use the server: the key's holders or, without a key, anyone but a web page from elsewhere."""

import hmac
import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException


def require_key(headers: Headers, api_key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode()):
        message = "the API key is missing or wrong; send it as 'Authorization: Bearer <key>'"
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def require_own_origin(headers: Headers, allowed_hosts: Collection[str]) -> None:
    host = headers.get("host", "").lower()
    name = re.sub(r":\d*$", "", host)
    # Another site can point its own name at this machine, but never an address or localhost.
    if name != "localhost" and name not in allowed_hosts and not _is_address(name):
        raise HTTPException(403, "a server without a key does not answer to this host name; see --allow-host")
    origin = headers.get("origin")
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        raise HTTPException(403, "a server without a key does not answer pages of another origin")


def require_non_simple(headers: Headers) -> None:
    """Browsers let any page post a form or plain text unasked, so from a browser those are refused."""
    from_browser = "origin" in headers or "sec-fetch-site" in headers
    is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    if from_browser and not is_json and not headers.get("authorization", "").lower().startswith("bearer "):
        raise HTTPException(403, "a browser must send 'Content-Type: application/json' or a bearer token")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
    except ValueError:
        return False
    return True
