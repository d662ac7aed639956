"""Runs an application under uvicorn, with a cap on connections and no patience for silent ones."""

import asyncio
import logging
import socket
import sys
import time
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from d3_decide.messages import say

MOST_CONNECTIONS = 1000
FIRST_REQUEST_SECONDS = 10.0
_KEEP_ALIVE_SECONDS = 75  # the SDK reuses a connection that has been idle for up to 30
# asyncio accepts this many at a time, and a few such rounds pass before the cap can close any.
_ACCEPTED_AT_ONCE, _SPARE_FILES = 16, 128


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, log_level: str) -> None:
        settings: dict[str, Any] = {"loop": "asyncio", "ws": "none", "lifespan": "off", "access_log": False}
        settings |= {"timeout_keep_alive": _KEEP_ALIVE_SECONDS, "backlog": _ACCEPTED_AT_ONCE}
        super().__init__(uvicorn.Config(app, http=_Connection, log_level=log_level, **settings))
        logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)  # asyncio made the system's queue as short as its own rounds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            say("Finishing the requests under way; Ctrl-C quits at once.")
        await super().shutdown(sockets)


class _Connection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._heard_at = time.monotonic()
        self._timer = self.loop.call_later(FIRST_REQUEST_SECONDS, self._close_if_idle)
        if len(self.connections) > _cap():
            ours = [each for each in self.connections if isinstance(each, _Connection) and each is not self]
            quietest = min(ours, key=lambda each: (each._stage(), each._heard_at))
            self.connections.discard(quietest)
            quietest.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        super().data_received(data)

    def on_response_complete(self) -> None:
        # uvicorn's own timer stops at the first byte of a request that may never end.
        self._timer.cancel()
        self._timer = self.loop.call_later(_KEEP_ALIVE_SECONDS, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(None)  # told of a reset, uvicorn would leave its timer holding the connection

    def _stage(self) -> int:
        """0 with no request, 1 while a body arrives, and 2 while its answer is awaited."""
        return 0 if not self.cycle or self.cycle.response_complete else 1 if self.cycle.more_body else 2

    def _close_if_idle(self) -> None:
        if not self._stage():
            self.transport.abort()


def _cap() -> int:
    if sys.platform == "win32":
        return MOST_CONNECTIONS
    else:  # noqa: RET505 (mypy needs the branch)
        import resource

        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return min(MOST_CONNECTIONS, max(files // 4, files - _SPARE_FILES)) if files > 0 else MOST_CONNECTIONS


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """A second Ctrl-C cancels the requests under way, which is no fault to trace."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError | KeyboardInterrupt))
