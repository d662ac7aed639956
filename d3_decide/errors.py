"""The errors that this library raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

PIP = "pip" if find_spec("pip") else "uv pip"  # uv's environments have no pip of their own


class D3Error(Exception):
    """Base class. The message names the cause and is fit to show to a user."""


class RequestError(D3Error, ValueError):
    """A request or an option cannot be accepted. The engine stays usable."""


class UsageError(RequestError):
    """Options that are each valid do not make sense together."""


class TooManyPixels(RequestError):
    """A request's media would take more decoding than its caller allows."""


class ModelError(D3Error, RuntimeError):
    """A model cannot be found, fetched, converted or loaded."""


class DeviceError(D3Error, RuntimeError):
    """The device that was asked for cannot be used, or ran out of memory."""


@contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{place}: {error}") from error


def missing_extra(extra: str, purpose: str) -> D3Error:
    return D3Error(f"{purpose} needs the '{extra}' extra; in a clone of d3-decide, run: {PIP} install \".[{extra}]\"")
