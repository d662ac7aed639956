"""Other people's clients and checkers against a real `d3 serve --model tiny` on loopback."""

import asyncio
import base64
import http.client
import io
import json
import os
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
from PIL import Image

from d3_decide import D3Engine
from d3_decide.limits import MAX_DEPTH

for package in ("jevcompat", "schemathesis", "uvicorn"):
    pytest.importorskip(package)
psutil = pytest.importorskip("psutil")
sdk = pytest.importorskip("typesafe_sdk")

HOST, KEY, ROUTE = "127.0.0.1", "conformance-key", "/v1/systemone"
HANG_SECONDS = 120
NOUL = {"type": "noul", "instructions": "Is this a complaint?"}
QUESTIONS = {
    "complaint": NOUL,
    "team": {"type": "choice", "instructions": "Who takes it?", "criteria": {"shipping": "Parcels", "billing": None}},
    "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["low", "medium", "high"]},
}


def call(port, body=None, route=ROUTE):
    with closing(send(port, body, route)) as connection:
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read().decode("utf-8"))


def send(port, body, route=ROUTE):
    connection = http.client.HTTPConnection(HOST, port, timeout=HANG_SECONDS)
    text = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", route, text, {"Content-Type": "application/json"})
    return connection


@contextmanager
def serving(home, key):
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "d3_decide", "serve", "--model", "tiny", "--port", str(port)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("D3_")}
    log = home / f"{port}.log"
    with log.open("wb") as output:
        environment |= {"D3_HOME": str(home), "DECISION_API_KEY": key}
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + HANG_SECONDS
        while not is_ready(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_bytes()
            time.sleep(0.05)
        yield port
    finally:
        process.kill()
        process.wait()


def is_ready(port):
    try:
        return call(port, route="/health")[0] == 200
    except ConnectionError:
        return False


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("conformance")


@pytest.fixture(scope="module")
def port(home):
    with serving(home, "") as port:
        yield port


@pytest.fixture(scope="module")
def keyed_port(home):
    with serving(home, KEY) as port:
        yield port


@pytest.fixture(scope="module")
def library(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("D3_HOME", str(home))
        engine = D3Engine("tiny")
    with engine:
        yield engine


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, port):
    """The SDK's default address is a hosted service, and a proxy would take requests off this machine."""
    monkeypatch.setenv("TYPESAFE_BASE_URL", f"http://{HOST}:{port}")
    monkeypatch.setenv("TYPESAFE_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", HOST)


def run_tool(name, *arguments, folder):
    command = [Path(sysconfig.get_path("scripts"), name), *arguments]
    environment = os.environ | {"PYTHONUTF8": "1"}
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", timeout=HANG_SECONDS
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def png(colour):
    Image.new("RGB", (64, 48), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def probabilities(answers):
    return [p for a in answers.values() for p in ([a["noul"]] if a["type"] == "noul" else a["probabilities"].values())]


def assert_same(answers, expected):
    assert list(answers) == list(expected["answers"])
    assert probabilities(answers) == pytest.approx(probabilities(expected["answers"]), abs=1e-5)


@pytest.mark.parametrize(("server", "options", "shoulds"), [("port", [], 12), ("keyed_port", ["--key", KEY], 14)])
def test_jevcompat_passes_every_must_and_should(request, tmp_path, server, options, shoulds):
    url = f"http://{HOST}:{request.getfixturevalue(server)}"
    output = run_tool("jevcompat", "test", url, "--json", "report.json", *options, folder=tmp_path)
    summary = json.loads((tmp_path / "report.json").read_bytes())["summary"]
    assert (summary["MUST"]["passed"], summary["MUST"]["failed"]) == (32, 0), output
    assert summary["SHOULD"]["failed"] == 0 and summary["SHOULD"]["passed"] >= shoulds, output


def client_options(port, key=KEY):
    return {"base_url": f"http://{HOST}:{port}", "api_key": key, "timeout": HANG_SECONDS}


def ask_sync(port, **request):
    with sdk.TypeSafeClient(**client_options(port)) as client:
        return client.system_one(**request)


def ask_async(port, **request):
    async def ask():
        async with sdk.AsyncTypeSafeClient(**client_options(port)) as client:
            return await client.system_one(**request)

    return asyncio.run(ask())


@pytest.mark.parametrize("ask", [ask_sync, ask_async])
@pytest.mark.parametrize("colours", [[], ["red", "blue"]], ids=["text", "images"])
@pytest.mark.parametrize("text", ["Late again.", "Late again. " * 100], ids=["short", "zstd"])
def test_the_sdk_gets_the_librarys_answers(keyed_port, library, ask, colours, text):
    state = {"text": text} | {colour: sdk.Image(png(colour)) for colour in colours}
    response = ask(keyed_port, state=state, questions=QUESTIONS)

    state |= {colour: f"[image {position}]" for position, colour in enumerate(colours, 1)}
    expected = library.system_one(state=state, questions=QUESTIONS, images=[png(colour) for colour in colours])
    assert_same({name: answer.model_dump() for name, answer in response.answers.items()}, expected)
    assert response.usage.input_tokens == expected["usage"]["input_tokens"]
    assert response.request_id
    sent = response.raw_http_response.request.headers
    assert sent["content-type"].startswith("multipart/form-data" if colours else "application/json")
    if len(text) >= 1024:
        assert sent["content-encoding"] == "zstd"


def test_the_sdk_lists_the_model_and_understands_a_wrong_key(keyed_port, library):
    with sdk.TypeSafeClient(**client_options(keyed_port)) as client:
        assert library.model_name in [model.name for model in client.models.list().models]
    wrong = sdk.TypeSafeClient(**client_options(keyed_port, "wrong"))
    with wrong, pytest.raises(sdk.TypeSafeAuthenticationError):
        wrong.system_one(state="Late again.", questions=QUESTIONS)


def test_requests_generated_from_the_openapi_document_get_no_5xx(port, tmp_path):
    schema = call(port, route="/openapi.json")[1]
    assert "requestBody" in schema["paths"][ROUTE]["post"]  # or there would be nothing to generate
    options = "--seed 1 --max-examples 40 --phases examples,fuzzing --checks not_a_server_error"
    options += " --generation-database none --suppress-health-check all --request-timeout 60"
    run_tool("schemathesis", "run", f"http://{HOST}:{port}/openapi.json", *options.split(), folder=tmp_path)
    assert call(port, {"state": "Late again.", "questions": QUESTIONS})[0] == 200


@pytest.mark.parametrize("marker", ["<|image_pad|>", "<|vision_start|><|video_pad|>", "<|endoftext|>", "<|im_end|>"])
@pytest.mark.parametrize("with_image", [False, True])
def test_quoted_markers_are_ordinary_text(port, library, marker, with_image):
    images = ["data:image/png;base64," + base64.b64encode(png("red")).decode()] if with_image else []
    request = {"state": f"It printed {marker}", "questions": {"q": NOUL | {"instructions": marker}}, "images": images}
    status, body = call(port, request)
    assert status == 200
    assert_same(body["answers"], library.system_one(**request))


def assert_refused(port, request, cause):
    status, body = call(port, request)
    assert status == 422
    assert cause in json.dumps(body, ensure_ascii=False).encode().decode()  # fails on an echoed half emoji
    assert call(port, {"state": "Late again.", "questions": QUESTIONS})[0] == 200


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"state": "cut \ud83d"}, "state"),
        ({"state": {"\ud83d": 1}}, "state"),
        ({"questions": {"\ud83d": NOUL}}, "question"),
        ({"questions": {"q": NOUL | {"instructions": "\ud83d"}}}, "instructions"),
        ({"questions": {"q": NOUL | {"type": "choice", "criteria": {"\ud83d": None, "b": None}}}}, "criteria"),
        ({"questions": {"q": NOUL | {"type": "score", "criteria": ["low", "\ud83d"]}}}, "criteria"),
        ({"questions": {"q": NOUL | {"type": "\ud83d"}}}, "type"),
        ({"images": ["data:image/png;base64,\ud83d"]}, "image"),
    ],
)
def test_half_an_emoji_is_refused_by_field(port, change, field):
    assert_refused(port, {"state": "Late again.", "questions": QUESTIONS} | change, field)


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 900, 5_000, 20_000])
@pytest.mark.parametrize("field", ["state", "instructions"])
def test_deep_nesting_is_refused(port, depth, field):
    request = json.dumps({"state": "STATE", "questions": {"q": NOUL | {"instructions": "INSTRUCTIONS"}}})
    assert_refused(port, request.replace(f'"{field.upper()}"', "[" * depth + "]" * depth), str(MAX_DEPTH))


def test_clients_that_left_do_not_keep_the_server_busy(port):
    """Even one of these requests outlasts the wait, unless the server stops between its questions."""
    (server,) = (child for child in psutil.Process().children() if str(port) in child.cmdline())
    questions = {f"q{number}": NOUL | {"instructions": f"Is it number {number}?"} for number in range(140)}
    with ExitStack() as clients:
        for _ in range(16):
            clients.enter_context(closing(send(port, {"state": "Late again. " * 800, "questions": questions})))
            assert is_ready(port)
        assert server.cpu_percent(interval=0.5) > 0
        assert is_ready(port)
    assert any(server.cpu_percent(interval=0.5) < 5 for _ in range(20))
    assert call(port, {"state": "Late again.", "questions": QUESTIONS})[0] == 200
