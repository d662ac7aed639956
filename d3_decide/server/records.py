"""What an operator sees: Prometheus metrics and the access log. Neither holds anything that a client wrote."""

import logging
import time
from collections.abc import Collection
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from d3_decide.server.replies import REQUEST_ID
from d3_decide.server.work import Spent, WorkQueue

SPENT = "d3.spent"  # its key in a request's scope
access_log = logging.getLogger("d3_decide.access")
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, queue: WorkQueue) -> None:
        self.registry = registry = CollectorRegistry()  # its own, as a process may hold several applications
        self.requests = Counter("d3_requests", "Requests that have ended", ["route", "status"], registry=registry)
        self.tokens = Counter("d3_input_tokens", "Tokens that the model has read", registry=registry)
        self.queued = Histogram("d3_queued_seconds", "A request's time waiting", buckets=_SECONDS, registry=registry)
        self.run = Histogram("d3_run_seconds", "A request's time at work", buckets=_SECONDS, registry=registry)
        Gauge("d3_queue_depth", "Requests waiting or running", registry=registry).set_function(lambda: queue.accepted)
        ProcessCollector(registry=registry)


class Recording:
    """Middleware."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str], logs: bool) -> None:
        self._app, self._metrics, self._routes, self._logs = app, metrics, routes, logs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        spent = scope[SPENT] = Spent()
        started, sizes = time.perf_counter(), [0, 0]
        status, request_id = 500, "-"

        async def counted_receive() -> Message:
            message = await receive()
            sizes[0] += len(message.get("body", b""))
            return message

        async def counted_send(message: Message) -> None:
            nonlocal status, request_id
            if message["type"] == "http.response.start":
                status, request_id = message["status"], Headers(raw=message["headers"]).get(REQUEST_ID, "-")
            sizes[1] += len(message.get("body", b""))
            await send(message)

        try:
            return await self._app(scope, counted_receive, counted_send)
        finally:
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            route = path if path in self._routes else "other"
            self._count(route, status, spent)
            if self._logs:
                access_log.info(
                    f"{datetime.now(UTC).isoformat(timespec='milliseconds')} id={request_id} route={route} "
                    f"status={status} bytes_in={sizes[0]} bytes_out={sizes[1]} tokens={spent.tokens} "
                    f"queued_s={spent.queued_s:.3f} run_s={spent.run_s:.3f} total_s={time.perf_counter() - started:.3f}"
                )

    def _count(self, route: str, status: int, spent: Spent) -> None:
        self._metrics.requests.labels(route, status).inc()
        self._metrics.tokens.inc(spent.tokens)
        if spent.queued_s:
            self._metrics.queued.observe(spent.queued_s)
            self._metrics.run.observe(spent.run_s)
