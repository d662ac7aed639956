"""Measure how `d3 serve` answers a short request behind heavy ones, idle connections and stalled uploads.

Figures go to stdout as JSON. It runs on Linux and macOS, where a process's open files can be limited.
"""

import argparse
import base64
import io
import json
import resource
import select
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "export")]

from d3_decide.server.body import MAX_BODY_BYTES
from verify.bench_server import HOST, QUESTION, REQUESTS, Server

OPEN_FILES, IDLE_CONNECTIONS, STALLED_UPLOADS = 1024, 1100, 8


def pictures(side: int) -> dict[str, Any]:
    files = [io.BytesIO() for _ in range(4)]
    for number, file in enumerate(files):
        Image.new("RGB", (side, side), (60 * number, side % 251, 120)).save(file, "PNG", compress_level=1)
    return {"images": ["data:image/png;base64," + base64.b64encode(file.getvalue()).decode() for file in files]}


HEAVY: dict[str, Callable[[], dict[str, Any]]] = {
    "four 36-megapixel PNGs": lambda: pictures(6_000),
    "four 100-megapixel PNGs": lambda: pictures(10_000),
    "12,000 tokens": lambda: {"state": "7" * 11_900},
}


def short_ms(server: Server) -> float:
    started = time.perf_counter()
    with server.connect() as connection:
        connection.request("POST", "/v1/systemone", json.dumps(REQUESTS[0]).encode())
        if (status := connection.getresponse().status) != 200:
            raise SystemExit(f"a short request got {status}")
    return round(1000 * (time.perf_counter() - started), 1)


def probe(server: Server, seconds: float, is_over: Callable[[], bool] = bool) -> dict[str, Any]:
    times, memory, started = [], [], time.monotonic()
    while not times or (time.monotonic() < started + seconds and not is_over()):
        times.append(short_ms(server))
        memory.append(round(psutil.Process(server.process.pid).memory_info().rss / 1e6))
        if (status := server.health()) != 200:
            raise SystemExit(f"/health got {status}")
        time.sleep(0.1)
    figures = {"requests": len(times), "median_ms": statistics.median(times), "slowest_ms": sorted(times)[-4:]}
    return figures | {"seconds": round(time.monotonic() - started, 1), "mb": [memory[0], max(memory), memory[-1]]}


def behind(server: Server, heavy: dict[str, Any], seconds: float) -> dict[str, Any]:
    with server.connect() as connection:
        connection.request("POST", "/v1/systemone", json.dumps(heavy | {"questions": {"q": QUESTION}}).encode())

        def is_answered() -> bool:
            return bool(select.select([connection.sock], [], [], 0)[0])

        figures = probe(server, seconds, is_answered)
        figures["heavy"] = connection.getresponse().status if is_answered() else "left"
    left, process = time.monotonic(), psutil.Process(server.process.pid)
    while process.cpu_percent(0.2) > 10:
        pass
    return figures | {"idle_after_s": round(time.monotonic() - left, 1)}


def among(server: Server, count: int, sent: bytes) -> dict[str, Any]:
    with ExitStack() as stack:
        for _ in range(count):
            with suppress(ConnectionError):
                stack.enter_context(socket.create_connection((HOST, server.port))).sendall(sent)
        return probe(server, 12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `d3 serve`.")
    parser.add_argument("--seconds", type=float, default=30, help="when a heavy request's client leaves")
    args, serve_arguments = parser.parse_known_args()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, most))
    with tempfile.NamedTemporaryFile() as log:
        server = Server(serve_arguments, log.name)
        resource.setrlimit(resource.RLIMIT_NOFILE, (4 * OPEN_FILES, most))
        try:
            server.wait_until_ready()
            short_ms(server)
            figures, logged = {"idle": probe(server, 3)}, Path(log.name).stat().st_size
            figures |= {name: behind(server, make(), args.seconds) for name, make in HEAVY.items()}
            figures["idle connections"] = among(server, IDLE_CONNECTIONS, b"")
            head = f"POST /v1/systemone HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {MAX_BODY_BYTES}\r\n\r\n"
            figures["stalled uploads"] = among(server, STALLED_UPLOADS, head.encode() + b" " * (MAX_BODY_BYTES - 1))
            print(json.dumps(figures | {"log": Path(log.name).read_bytes()[logged:][:2000].decode()}, indent=1))
        finally:
            server.process.kill()


if __name__ == "__main__":
    main()
