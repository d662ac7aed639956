import asyncio
import base64
import http.client
import io
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import AsyncExitStack, closing, contextmanager

import pytest
import uvicorn
from PIL import Image
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Mount

from d3_decide.cli import main
from d3_decide.errors import RequestError
from d3_decide.runtime.session import Session
from d3_decide.server import create_app
from d3_decide.server.body import Uploads, decode_body, zstd
from d3_decide.server.work import Spent, WorkQueue

SHORT = {"state": "Late again.", "questions": {"q": {"type": "noul"}}}
LONG = {"state": "x", "questions": {f"q{n}": {"type": "noul", "instructions": f"{n} why? " * 40} for n in range(40)}}
JSON = {"Content-Type": "application/json"}
FORM = {"Content-Type": "multipart/form-data; boundary=b"}


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.005)
    pytest.fail("the condition never held")


@contextmanager
def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def send(port, body=SHORT, headers=JSON, path="/v1/systemone"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("POST" if body else "GET", path, json.dumps(body) if isinstance(body, dict) else body, headers)
    return connection


def finish(connection):
    with closing(connection):
        response = connection.getresponse()
        assert response.headers["x-typesafe-request-id"]
        return response.status, json.load(response)


def call(*arguments, **options):
    return finish(send(*arguments, **options))


def queued(port):
    return call(port, None, path="/health")[1]["queued"]


@pytest.fixture(scope="module")
def port(engine):
    with serving(create_app(engine, max_body_bytes=100_000)) as port:
        yield port


@pytest.fixture
def held(engine, monkeypatch):
    """The question ids of each run of the model, and the event that lets runs proceed."""
    runs, go, run = [], threading.Event(), engine._model.run

    def held_run(requests, *timing):
        runs.append([name for request in requests for name in request.questions])
        assert go.wait(30)
        return run(requests, *timing)

    monkeypatch.setattr(engine._model, "run", held_run)
    yield runs, go
    go.set()


def test_a_full_queue_refuses_and_abandoned_work_is_dropped(engine, held):
    runs, go = held
    with serving(create_app(engine, queue_size=2)) as port:
        running = send(port, LONG)
        until(lambda: runs)
        waiting = send(port, LONG)
        until(lambda: queued(port) == 2)
        assert call(port, LONG)[0] == call(port, SHORT | {"state": "1" * 3000})[0] == 429
        running.close()
        waiting.close()
        until(lambda: queued(port) == 0)
        go.set()
        assert call(port)[0] == 200
    assert len(runs[0]) < 40
    assert runs[1:] == [["q"]]


def test_a_run_stops_when_its_main_client_leaves_and_the_others_are_answered(engine, held, monkeypatch):
    (runs, go), begun, run = held, threading.Event(), Session.run

    def endless(session, inputs, *, turn, **options):
        if inputs["embeddings"].shape[1] > 3000:
            begun.set()
            until(lambda: turn.options.terminate)
        return run(session, inputs, turn=turn, **options)

    def lined_up(queue, job, lane):
        line_up(queue, job, lane)
        if job.slices:
            prepared.add(job)

    prepared, line_up = set(), WorkQueue._line_up
    monkeypatch.setattr(WorkQueue, "_line_up", lined_up)
    monkeypatch.setattr(Session, "run", endless)
    with serving(create_app(engine)) as port:
        first = send(port, heavy := SHORT | {"state": "2" * 1100})
        until(lambda: runs)
        staying = send(port, heavy)
        until(lambda: queued(port) == 2)
        with closing(send(port, {"state": "1" * 3000, "questions": {"long": {"type": "noul"}}})):
            until(lambda: len(prepared) == 3)
            go.set()
            assert begun.wait(30)
        assert finish(staying) == finish(first)
    assert runs == [["q"], ["q", "long"], ["q"]]


def test_a_request_runs_between_the_slices_of_another_whose_answers_stay_the_same(engine, held):
    runs, go = held
    queue = WorkQueue(engine, 4)
    long = queue.submit(LONG, Spent(), is_light=False)
    until(lambda: runs)
    queue.submit(SHORT | {"state": "2" * 1100}, Spent(), is_light=False)
    until(lambda: queue._heavy.waiting)
    go.set()
    sliced = long.result(30)
    assert runs[1][0] == "q"
    whole = engine.system_one(**LONG)
    assert sliced["usage"] == whole["usage"]
    assert list(sliced["answers"]) == list(whole["answers"])
    for name, answer in whole["answers"].items():
        assert sliced["answers"][name]["noul"] == pytest.approx(answer["noul"], abs=1e-4)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
def test_sigterm_finishes_accepted_work(tiny_folder):
    script = (
        "import sys; from d3_decide.cli import main; from d3_decide.inference.model import LoadedModel as M;"
        "run = M.run; M.run = lambda *a: (print(flush=True), sys.stdin.read(), run(*a))[-1]; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "serve", "--model-dir", tiny_folder, "--port", "0"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | {"DECISION_API_KEY": ""}, **pipes) as process:
        try:
            port = int(next(line for line in process.stderr if line.startswith(b"Serving")).split(b":")[-1])
            assert call(port, b"--b\r\nprivate words\r\n", FORM)[0] == 422
            idle, accepted = send(port, None, path="/health"), send(port)
            idle.getresponse().read()
            process.stdout.readline()
            process.send_signal(signal.SIGTERM)
            assert idle.sock.recv(1) == b""  # the shutdown has begun
            idle.close()
            process.stdin.close()
            assert finish(accepted)[0] == 200
            assert process.wait(30) == 0
            assert process.stderr.read() == b"Finishing the requests under way; Ctrl-C quits at once.\n"
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b" " * 100_001, {}, 413),
        (zstd.compress(b" " * 1_000_000), {"Content-Encoding": "zstd"}, 413),
        (zstd.compress(json.dumps(SHORT).encode()), {"Content-Encoding": "zstd"}, 200),
        (SHORT, {"Content-Encoding": "zstd"}, 422),
        (SHORT, {"Content-Encoding": "br"}, 415),
        (SHORT, {"Content-Type": "multipart/form-data; boundary=b"}, 422),
        (b"[" * 20_000 + b"]" * 20_000, {}, 422),
        (b"\xff", {}, 422),
        (b"x", {"Content-Type": "multipart/form-data; boundary*=a; boundary*0=b"}, 422),
        (b"--b\r\nContent-Disposition: form-data; name*=a; name*0=b\r\n\r\n{}\r\n--b--", FORM, 422),
        (b"--b\r\nContent-Disposition: form-data; name=\xff\r\n\r\n{}\r\n--b--", FORM, 422),
        (SHORT | {"state": "\ud83d"}, {}, 422),
        (SHORT | {"questions": {"\ud83d": {"type": "noul"}}}, {}, 422),
        (SHORT | {"questions": {"good": {"type": "noul"}, "bad": {"type": "box"}}}, {}, 422),
        (SHORT | {"assets": {}}, {}, 422),
        (SHORT, {"Host": "elsewhere.example"}, 403),
        (SHORT, JSON | {"Origin": "http://elsewhere.example"}, 403),
        (SHORT, {"Host": "localhost", "Origin": "http://localhost", "Content-Type": "text/plain"}, 403),
        (SHORT, JSON | {"Host": "localhost", "Origin": "http://localhost"}, 200),
    ],
    ids=lambda value: str(value) if isinstance(value, int) else "",
)
def test_limits_and_origins(port, body, headers, status):
    assert call(port, body, headers)[0] == status


def test_media_are_bytes_and_never_paths(port, tmp_path):
    Image.new("RGB", (64, 64), "red").save(file := io.BytesIO(), "PNG")
    (path := tmp_path / "a.png").write_bytes(file.getvalue())
    for field in ("images", "videos"):
        status, body = call(port, SHORT | {field: [str(path)]})
        assert status == 422
        assert "data URL" in body["detail"][0]["msg"]
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    expected = call(port, SHORT | {"state": "<|image_pad|> [image 1]", "images": [url]})
    assert expected[0] == 200
    request = SHORT | {"state": "<|image_pad|> <a>", "assets": {"<a>": {"type": "image", "part": "asset-0"}}}
    parts = {b"request": json.dumps(request).encode(), b"asset-0": file.getvalue()}
    form = b"".join(b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n' % part for part in parts.items())
    status, body = call(port, form + b"--b--\r\n", {"Content-Type": "multipart/form-data; boundary=b"})
    assert (status, body["usage"]) == (200, expected[1]["usage"])
    assert body["answers"]["q"]["noul"] == pytest.approx(expected[1]["answers"]["q"]["noul"], abs=1e-4)


def test_uploads_share_a_bound_and_give_their_room_back():
    uploads = Uploads(10)

    async def full_body():
        return {"type": "http.request", "body": b"x" * 10}

    async def overfill():
        async with AsyncExitStack() as stack:
            for count in range(20):
                try:
                    await stack.enter_async_context(
                        uploads.receive(Request({"type": "http", "headers": []}, full_body))
                    )
                except HTTPException as error:
                    return count, error.status_code
        return None

    assert [asyncio.run(overfill()) for _ in range(2)] == [(8, 429)] * 2


def test_too_many_values_are_refused_without_waiting_in_the_queue(engine, held):
    runs, go = held
    with serving(create_app(engine)) as port:
        running = send(port)
        until(lambda: runs)
        status, body = call(port, SHORT | {"questions": {"q": {"type": "noul", "ignored": [0] * 600_001}}})
        go.set()
        assert (status, finish(running)[0]) == (422, 200)
        assert "JSON values" in body["detail"][0]["msg"]


def test_millions_of_values_are_refused_unparsed_but_text_is_not_counted():
    with pytest.raises(RequestError, match="JSON values"):
        decode_body(b"[" + b"[]," * 1_000_000, {}, 1 << 25)  # unfinished, so parsing would fail otherwise
    text = '",[{\\' * 700_000
    assert decode_body(json.dumps(text).encode(), {}, 1 << 25) == (text, {})


def test_a_video_and_both_confidences_match_the_library(engine, port):
    av = pytest.importorskip("av")
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 2, width=64, height=64)
        for colour in ("red", "green", "blue", "white"):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 64), colour))))
        container.mux(stream.encode())
    questions = {"q": {"type": "choice", "criteria": dict.fromkeys("abc")}}
    expected = engine.system_one(questions=questions, videos=[file.getvalue()])["answers"]["q"]
    request = {
        "questions": questions,
        "videos": ["data:video/mp4;base64," + base64.b64encode(file.getvalue()).decode()],
    }
    with serving(create_app(engine, entropy_confidence=True)) as entropy_port:
        usual, entropy = (call(each, request)[1]["answers"]["q"] for each in (port, entropy_port))
    assert usual["confidence"] == pytest.approx((3 * max(expected["probabilities"].values()) - 1) / 2, abs=1e-5)
    for value in (usual["x_entropy_confidence"], entropy["x_entropy_confidence"], entropy["confidence"]):
        assert value == pytest.approx(expected["confidence"], abs=1e-5)


def test_a_mounted_app_checks_its_key(engine):
    with serving(Starlette(routes=[Mount("/d3", create_app(engine, api_key="k"))])) as port:
        for key, status in (("k", 200), ("é", 401), ("", 401)):
            assert call(port, SHORT, {"Authorization": f"Bearer {key}"}, "/d3/v1/systemone")[0] == status
        assert call(port, None, path="/d3/openapi.json")[1]["servers"] == [{"url": "/d3"}]


def test_a_public_host_needs_a_key(monkeypatch, capsys):
    monkeypatch.delenv("DECISION_API_KEY", raising=False)
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("a socket was opened"))
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main(["serve", "--model", "tiny", "--host", "0.0.0.0"]))
    assert stopped.value.code == 2
    assert "DECISION_API_KEY" in capsys.readouterr().err
