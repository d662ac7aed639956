"""Heavy requests, idle connections and stalled uploads beside light requests; and what an operator sees."""

import base64
import io
import json
import logging
import socket
import threading
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from test_server import SHORT, call, finish, queued, send, serving, until

from d3_decide import D3Engine
from d3_decide.media import images
from d3_decide.runtime.session import Session
from d3_decide.server import Server, body, connections, create_app, work

UPLOAD = b"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Length: 640000\r\n\r\n"


def with_pictures(*sides):
    files = [io.BytesIO() for _ in sides]
    for side, file in zip(sides, files, strict=True):
        Image.new("L", (side, side), side % 256).save(file, "PNG")
    return SHORT | {"images": ["data:image/png;base64," + base64.b64encode(file.getvalue()).decode() for file in files]}


@pytest.fixture
def hold(monkeypatch):
    """Makes a method's heavy calls wait for `go`. Returns the list of those that have begun."""
    go = threading.Event()

    def hold(owner, name, is_heavy):
        method, begun = getattr(owner, name), []

        def held(self, *arguments, **options):
            if is_heavy(self, *arguments):
                begun.append(self)
                assert go.wait(60)
            return method(self, *arguments, **options)

        monkeypatch.setattr(owner, name, held)
        return begun, go

    yield hold
    go.set()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("heavy", "owner", "method", "is_heavy"),
    [
        (with_pictures(1500), images._Image, "decode", lambda image: image.pixels > 10**6),
        (with_pictures(640, 641), Session, "run", lambda _, inputs: len(inputs.get("patches", [[]])[0]) > 1000),
        (SHORT | {"state": "1" * 3000}, Session, "run", lambda _, inputs: len(inputs.get("positions", [[]])[0]) > 2000),
    ],
    ids=["decoding", "tower", "decoder"],
)
def test_light_requests_pass_a_heavy_one_at_every_step(tiny_folder, hold, threads, heavy, owner, method, is_heavy):
    begun, go = hold(owner, method, is_heavy)
    several = SHORT | {"questions": {name: {"type": "noul", "instructions": name} for name in "abc"}}
    with serving(
        create_app(D3Engine(tiny_folder, intra_op_threads=threads, max_image_pixels=500_000), queue_size=1)
    ) as port:
        waiting = send(port, heavy)
        until(lambda: begun)
        statuses = [call(port, light)[0] for light in (SHORT, several, with_pictures(64) | {"ignored": " " * 200_000})]
        go.set()
        assert [*statuses, finish(waiting)[0]] == [200] * 4


def test_decoding_stops_when_the_client_leaves(engine, hold):
    begun, go = hold(images._Image, "decode", lambda image: True)
    with serving(create_app(engine)) as port:
        with closing(send(port, with_pictures(1500, 1500, 1500))):
            until(lambda: begun)
        until(lambda: queued(port) == 0)
        go.set()
        assert call(port, SHORT | {"state": "word " * 4000})[0] == 200  # long, so it follows the decoding
    assert len(begun) == 1


def test_pixels_past_the_budget_are_refused_before_any_is_decoded(engine, hold, monkeypatch):
    begun, go = hold(images._Image, "decode", lambda image: True)
    go.set()
    monkeypatch.setattr(work, "MAX_PIXELS", 4_000_000)
    with serving(create_app(engine)) as port:
        status, reply = call(port, with_pictures(1500, 1500))
    assert status == 422 and "4,500,000 pixels" in reply["detail"][0]["msg"] and not begun


def test_decoded_pictures_do_not_pile_up(tiny_folder, hold, monkeypatch):
    engine = D3Engine(tiny_folder, max_image_pixels=300_000)
    running, go = hold(Session, "run", lambda _, inputs: "patches" in inputs)
    decoded, _ = hold(images._Image, "decode", lambda image: decoded.append(image))
    monkeypatch.setattr(work, "_MOST_PATCHES_HELD", 100)
    with serving(create_app(engine)) as port:
        sent = [send(port, with_pictures(side)) for side in (1500, 1501, 1502)]
        until(lambda: running and queued(port) == 3)
        assert call(port)[0] == 200 and len(decoded) == 1
        go.set()
        assert [finish(each)[0] for each in sent] == [200] * 3


@contextmanager
def capped(app):
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as sockets:
        server, port = Server(app, "error"), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()

        def connect(sent=b""):
            (opened := sockets.enter_context(socket.create_connection(("127.0.0.1", port), 30))).sendall(sent)
            return opened

        try:
            yield port, connect
        finally:
            sockets.close()
            server.should_exit = True
            thread.join()


def rest_of(opened):
    with suppress(ConnectionError):
        return b"".join(iter(lambda: opened.recv(4096), b""))
    return b""


@pytest.mark.parametrize("sent", [b"", UPLOAD])
def test_past_the_cap_the_quietest_connection_goes_but_none_that_awaits_its_answer(engine, hold, monkeypatch, sent):
    begun, go = hold(Session, "run", lambda *_: True)
    monkeypatch.setattr(connections, "MOST_CONNECTIONS", 5)
    monkeypatch.setattr(connections, "FIRST_REQUEST_SECONDS", 600)
    monkeypatch.setattr(body, "STALL_SECONDS", 600)
    with capped(create_app(engine)) as (port, connect):

        def quiet():
            """Until the server has read an upload's head, it counts as idle, and would go before an older one."""
            opened = connect(sent.replace(b"Host:", b"Expect: 100-continue\r\nHost:"))
            assert not sent or opened.recv(100).startswith(b"HTTP/1.1 100")
            return opened

        waiting = send(port)
        until(lambda: begun)
        first = quiet()
        for _ in range(20):
            assert queued(port) == 1
            quiet()
        assert rest_of(first) == b""
        go.set()
        assert finish(waiting)[0] == call(port)[0] == 200


def test_idle_connections_do_not_push_out_an_upload(engine, monkeypatch):
    monkeypatch.setattr(connections, "MOST_CONNECTIONS", 5)
    with capped(create_app(engine)) as (port, connect):
        upload = connect(UPLOAD)
        for _ in range(20):
            assert queued(port) == 0
            connect()
        upload.sendall(json.dumps(SHORT).encode().ljust(640_000))
        assert upload.recv(12) == b"HTTP/1.1 200"


def test_silent_connections_and_stalled_uploads_are_closed(engine, monkeypatch):
    monkeypatch.setattr(connections, "FIRST_REQUEST_SECONDS", 0.5)
    monkeypatch.setattr(body, "STALL_SECONDS", 0.5)
    with capped(create_app(engine)) as (_, connect):
        silent, half_a_head, stalled = connect(), connect(UPLOAD[:30]), connect(UPLOAD + b"{")
        assert rest_of(silent) == rest_of(half_a_head) == b"" and rest_of(stalled).startswith(b"HTTP/1.1 408")


def test_small_bodies_have_room_beside_stalled_uploads(engine, monkeypatch):
    uploads = body.Uploads(640_000)
    monkeypatch.setattr("d3_decide.server.app.Uploads", lambda _: uploads)
    monkeypatch.setattr(body, "STALL_SECONDS", 600)
    with capped(create_app(engine, max_body_bytes=640_000)) as (port, connect):
        for _ in range(8):
            connect(UPLOAD + b" " * 639_999)
        until(lambda: uploads._room == 8 * (uploads.small_bytes + 1))
        uploads._room = 0  # as further uploads would leave it
        assert [call(port, SHORT | {"ignored": " " * size})[0] for size in (11_000, 9_000)] == [429, 200]


def test_metrics_and_the_access_log_count_requests_and_quote_nothing(engine):
    lines, logger = [], logging.getLogger("d3_decide.access")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler := logging.Handler())
    handler.emit = lambda record: lines.append(record.getMessage())
    key = {"Authorization": "Bearer k"}
    try:
        with serving(create_app(engine, api_key="k", access_log=True)) as port:
            with closing(send(port, SHORT | {"state": "secret"}, key, "/v1/systemone?secret")) as asked:
                reply = asked.getresponse()
                request_id, size = reply.headers["x-typesafe-request-id"], len(reply.read())
            assert [call(port, None, path=path)[0] for path in ("/metrics", "/secret")] == [401, 404]
            with closing(send(port, None, key, "/metrics")) as scraped:
                text = scraped.getresponse().read().decode()
    finally:
        logger.removeHandler(handler)
    found = {(s.name, *s.labels.values()): s.value for f in text_string_to_metric_families(text) for s in f.samples}
    tokens = engine.system_one(**SHORT | {"state": "secret"})["usage"]["input_tokens"]
    assert found["d3_requests_total", "/v1/systemone", "200"] == found["d3_requests_total", "other", "404"] == 1
    assert (found["d3_input_tokens_total",], found["d3_queue_depth",]) == (tokens, 0)
    assert found["d3_queued_seconds_count",] == found["d3_run_seconds_count",] == 1
    assert f"id={request_id} route=/v1/systemone status=200 bytes_in=" in lines[0] and len(lines) == 4
    assert f"bytes_out={size} tokens={tokens} " in lines[0] and "secret" not in text + "".join(lines)
