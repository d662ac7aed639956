"""Lets a caller stop its work, from the decoding of media to the model's runs."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar

_should_stop: ContextVar[Callable[[], bool]] = ContextVar("should_stop", default=lambda: False)


@contextmanager
def stop_when(condition: Callable[[], bool]) -> Iterator[None]:
    """This thread's work raises CancelledError soon after `condition` comes true."""
    token = _should_stop.set(condition)
    try:
        yield
    finally:
        _should_stop.reset(token)


def check_stop() -> None:
    if _should_stop.get()():
        raise CancelledError
