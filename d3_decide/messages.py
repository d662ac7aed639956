"""What the library tells people. It goes to the logger `d3_decide`, or to stderr while logging is not set up."""

import logging
import sys
import time
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Self

STAND_IN = "stand-in: its answers mean nothing"  # CSV files hold these words, and are read back by them
log = logging.getLogger("d3_decide")
_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling of Persian, Indic scripts and emoji
_is_muted = ContextVar("is_muted", default=False)
_TERMINAL_EVERY_S, _LOG_EVERY_S = 0.2, 10.0


def say(text: str, level: int = logging.INFO) -> None:
    if _is_muted.get():
        return
    if log.hasHandlers():
        log.log(level, text, stacklevel=2)
    elif _is_wanted(level) and sys.stderr:  # None under pythonw
        print(text, file=sys.stderr, flush=True)


warn = partial(say, level=logging.WARNING)


@contextmanager
def muted() -> Iterator[None]:
    """For this thread alone."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


def stand_in_notice(name: str = "This model") -> str:
    return f"{name} is a {STAND_IN}."


def printable(text: str) -> str:
    """One line that a terminal only displays: controls, line breaks and direction overrides become escapes."""
    return text if text.isprintable() else "".join(char if _is_harmless(char) else ascii(char)[1:-1] for char in text)


def _is_harmless(char: str) -> bool:
    return char in _JOINERS or unicodedata.category(char) not in {"Cc", "Cf", "Cs", "Zl", "Zp"}


def _is_wanted(level: int) -> bool:
    """Python's default level hides INFO, but a download of gigabytes should show until someone decides otherwise."""
    return log.isEnabledFor(level if log.level or log.hasHandlers() else max(level, logging.WARNING))


class Progress:
    """Amount done, rate and time left: one line that is rewritten on a terminal, and a message at times elsewhere."""

    def __init__(self, total: float | None, unit: str, done: float = 0) -> None:
        self._total, self._unit, self._done_before, self._width = total, unit, done, 0
        self._started = self._shown_at = time.perf_counter()
        is_on_stderr = any(getattr(handler, "stream", None) is sys.stderr for handler in log.handlers)
        may_print = (is_on_stderr or not log.hasHandlers()) and _is_wanted(logging.INFO)
        self._is_terminal = may_print and bool(sys.stderr and sys.stderr.isatty())

    def show(self, done: float, remark: str = "") -> None:
        if (now := time.perf_counter()) - self._shown_at >= (_TERMINAL_EVERY_S if self._is_terminal else _LOG_EVERY_S):
            self._shown_at = now
            (self._rewrite if self._is_terminal else say)(self.describe(done, now - self._started) + remark)

    def describe(self, done: float, seconds: float) -> str:
        rate = max(0, done - self._done_before) / seconds  # a damaged download starts again
        speed = f"{rate:{',.1f' if rate >= 1 else '.2g'}} {self._unit}/s"
        if not self._total or rate <= 0:
            return f"{done:,.0f} {self._unit}, {speed}"
        left = timedelta(seconds=round(max(0, self._total - done) / rate))
        return f"{done:,.0f} of {self._total:,.0f} {self._unit}, {speed}, {left} left"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._width:
            self._rewrite("")

    def _rewrite(self, line: str) -> None:
        padded, self._width = line.ljust(self._width), len(line)
        print(f"{padded}\r", end="", file=sys.stderr, flush=True)  # in one write, which Ctrl-C cannot split
