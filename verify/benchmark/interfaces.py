"""Ways to reach a loaded engine other than the library: `d3 batch`, and clients of the server."""

import csv
import http.client
import json
import socket
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from d3_decide import D3Engine, cli
from verify.benchmark.workloads import Requests

CLIENTS = 8


def batch_arguments(folder: Path, texts: Sequence[str], questions: dict[str, Any], output: str) -> list[str]:
    with (folder / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    (folder / "questions.json").write_text(json.dumps(questions), encoding="utf-8")
    files = [str(folder / "in.csv"), "--questions", str(folder / "questions.json"), "-o", str(folder / output)]
    return ["batch", *files, "--state-column", "text"]


def run_command(engine: D3Engine, arguments: list[str]) -> None:
    """The whole command but for loading the model, which the library's side does not pay either."""
    with patch("d3_decide.batch.run.D3Engine", return_value=engine), patch.object(D3Engine, "close"):
        assert cli.main(arguments) == 0


def through_batch(engine: D3Engine) -> Callable[[Requests], None]:
    def answer(requests: Requests) -> None:
        with tempfile.TemporaryDirectory() as folder:
            texts, questions = [request["state"] for request in requests], requests[0]["questions"]
            run_command(engine, batch_arguments(Path(folder), texts, questions, "out.csv"))

    return answer


def through_http(engine: D3Engine) -> Callable[[Requests], None]:
    """The clients are in this process, so their own work counts against the server."""
    import uvicorn

    from d3_decide.server import create_app

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # as on a socket that uvicorn opens itself
    server = uvicorn.Server(uvicorn.Config(create_app(engine), log_level="error"))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()

    def client(requests: Requests, first: int) -> None:
        with closing(http.client.HTTPConnection(*listener.getsockname())) as connection:
            for request in requests[first::CLIENTS]:
                connection.request("POST", "/v1/systemone", json.dumps(request), {"Content-Type": "application/json"})
                reply = connection.getresponse()
                assert (reply.status, "answers" in json.load(reply)) == (200, True)

    def answer(requests: Requests) -> None:
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(partial(client, requests), range(CLIENTS)))

    return answer
