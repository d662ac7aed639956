"""The routes."""

import asyncio
import traceback
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

from prometheus_client import generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from d3_decide import types
from d3_decide.engine import D3Engine
from d3_decide.errors import RequestError
from d3_decide.messages import STAND_IN, log
from d3_decide.server import openapi
from d3_decide.server.access import require_key, require_non_simple, require_own_origin
from d3_decide.server.body import MAX_BODY_BYTES, Uploads, decode_body
from d3_decide.server.records import SPENT, Metrics, Recording
from d3_decide.server.replies import answers_reply, common_headers, error_reply, invalid_reply, reply
from d3_decide.server.slices import RefusedQuestionsError
from d3_decide.server.stored_fits import StoredFits
from d3_decide.server.wire import engine_request
from d3_decide.server.work import Spent, WorkQueue, seems_light

_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src data: blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}  # Windows' registry may have others
_METRICS_TYPE = "text/plain; version=0.0.4"


def create_app(
    engine: D3Engine,
    *,
    api_key: str | None = None,
    queue_size: int = 32,
    max_body_bytes: int = MAX_BODY_BYTES,
    allowed_hosts: Collection[str] = (),
    entropy_confidence: bool = False,
    questions: Mapping[str, Any] | None = None,
    access_log: bool = False,
) -> Starlette:
    """An ASGI application, to run or to mount. The engine stays the caller's to close. See docs/serving.md."""
    stored = StoredFits(questions or {}, engine)
    queue = WorkQueue(engine, queue_size)
    metrics = Metrics(queue)
    uploads = Uploads(max_body_bytes)
    decoder = ThreadPoolExecutor(1, "d3-decoder")  # one at a time: decoding takes several times the body's size
    host_names = {name.lower() for name in allowed_hosts}
    started_on = datetime.now(UTC).date().isoformat()
    facts = {"max_input_tokens": engine.max_tokens, "modalities": engine.modalities, "stand_in": engine.is_stand_in}

    def admit(request: Request) -> None:
        if api_key:
            require_key(request.headers, api_key)
            return
        require_own_origin(request.headers, host_names)
        if request.method == "POST":
            require_non_simple(request.headers)

    async def submit(request: Request) -> Future[types.Response]:
        async with uploads.receive(request) as body:

            def decode(limit: int) -> tuple[types.Request, Spent, bool]:
                document, parts = decode_body(bytes(body), request.headers, limit)
                asked = stored.apply(engine_request(document, parts, vendor_quirks=engine.settings.vendor_quirks))
                return asked, request.scope[SPENT], seems_light(document, asked)

            if len(body) <= uploads.small_bytes:  # decoded here, so that it waits for no large one
                try:
                    return queue.submit(*decode(uploads.small_bytes))
                except HTTPException as error:
                    if error.status_code != 413:  # it is large once decompressed
                        raise
            return queue.submit(*await asyncio.wrap_future(decoder.submit(decode, max_body_bytes)))

    async def system_one(request: Request) -> Response:
        admit(request)
        try:
            response = await _while_connected(request, await submit(request))
            return answers_reply(response, entropy_confidence)
        except RefusedQuestionsError as error:
            return invalid_reply([(("questions", name), message) for name, message in error.messages.items()])
        except RequestError as error:
            return invalid_reply([((), str(error))])
        except ClientDisconnect:
            return error_reply(499, "the client left")
        except HTTPException:
            raise
        except Exception as error:
            # An exception's message may quote the request, so only its type and place are logged.
            log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            return error_reply(500, f"the server failed to answer ({type(error).__name__})")

    async def models(request: Request) -> Response:
        admit(request)
        description = f"A {STAND_IN}" if engine.is_stand_in else "A Decision 3.0 model"
        model = {"name": engine.model_name, "description": description, "release_date": started_on}
        return reply({"models": [model | facts]})

    async def health(request: Request) -> Response:
        status = {"status": "ready", "model": engine.model_name, "authentication": bool(api_key)}
        return reply({**status, **facts, "queued": queue.accepted})

    async def schema(request: Request) -> Response:
        return reply(openapi.document(bool(api_key), request.scope.get("root_path", "")))

    async def exposition(request: Request) -> Response:
        if api_key:
            require_key(request.headers, api_key)
        return Response(generate_latest(metrics.registry), headers=common_headers(), media_type=_METRICS_TYPE)

    routes = [
        Route("/v1/systemone", system_one, methods=["POST"]),
        Route("/v1/models", models),
        Route("/health", health),
        Route("/metrics", exposition),
        Route("/openapi.json", schema),
        *_playground(),
    ]
    recording = Middleware(Recording, metrics, {route.path for route in routes}, access_log)
    app = Starlette(routes=routes, middleware=[recording], exception_handlers={HTTPException: _refusal})
    app.router.redirect_slashes = False
    return app


def _playground() -> Iterator[Route]:
    for file in files("d3_decide.server").joinpath("static").iterdir():
        if media_type := _PAGE_TYPES.get(file.name.rpartition(".")[2]):

            async def page(_: Request, content: bytes = file.read_bytes(), media_type: str = media_type) -> Response:
                own = {"content-security-policy": _PAGE_POLICY, "cache-control": "no-cache"}
                return Response(content, headers=common_headers() | own, media_type=media_type)

            yield Route("/" if file.name == "index.html" else f"/static/{file.name}", page)


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return error_reply(error.status_code, error.detail, error.headers)


async def _while_connected(request: Request, work: Future[types.Response]) -> types.Response:
    answered = asyncio.wrap_future(work)
    left = asyncio.ensure_future(request.receive())  # after the body, the only message is a disconnect
    left.add_done_callback(lambda _: answered.cancel())
    try:
        await asyncio.wait([answered])
        if answered.cancelled():
            raise ClientDisconnect
        return answered.result()
    finally:
        left.cancel()
        work.cancel()
