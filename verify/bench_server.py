"""Measure `d3 serve` on loopback: the time HTTP adds, eight clients' throughput, and its conduct under overload.

Figures go to stdout as JSON. The exit status is 1 if a part misses its target.
"""

import argparse
import http.client
import json
import multiprocessing
import os
import socket
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "export")]

from d3_decide import D3Engine, Request, cli
from d3_decide.cli.options import add_engine_options, open_engine, positive_integer
from verify.benchmark.interfaces import CLIENTS

HOST = "127.0.0.1"
PATIENCE_SECONDS = 120
OVERLOAD_FACTOR = 10
MOST_CONNECTIONS, MOST_REQUESTS = 400, 50_000
TOLERANCE = 1e-5
QUESTION = {"type": "noul", "instructions": "Is this a complaint?"}
REQUESTS = [
    Request(state=f"Order {4100 + 37 * number} came {number + 2} days late.", questions={"q": QUESTION})
    for number in range(32)
]


def serve(arguments: list[str], engine_seconds: Any, log: str | None) -> None:
    """The real command, with a stopwatch on the two calls that do the engine's work."""
    from d3_decide.inference.model import LoadedModel
    from d3_decide.inference.prepare import Preparer

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = method(*args, **options)
            engine_seconds.value += time.perf_counter() - started
            return result

        return call

    Preparer.prepare, LoadedModel.run = timed(Preparer.prepare), timed(LoadedModel.run)
    os.environ.pop("DECISION_API_KEY", None)
    if log:
        os.dup2(os.open(log, os.O_WRONLY), sys.stderr.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    cli.main(["serve", *arguments])


class Server:
    def __init__(self, engine_arguments: list[str], log: str | None = None) -> None:
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        context = multiprocessing.get_context("spawn")
        self.engine_seconds = context.RawValue("d")
        arguments = [*engine_arguments, "--host", HOST, "--port", str(self.port)]
        self.process = context.Process(target=serve, args=(arguments, self.engine_seconds, log), daemon=True)
        self.process.start()

    @contextmanager
    def connect(self) -> Iterator[http.client.HTTPConnection]:
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE_SECONDS)) as connection:
            yield connection

    def health(self) -> int:
        with self.connect() as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.process.is_alive() and time.monotonic() < deadline:
            with suppress(ConnectionError):
                if self.health() == 200:
                    return
            time.sleep(0.1)
        raise SystemExit("the server did not start")


def ask(connection: http.client.HTTPConnection, number: int, expected: list[float]) -> str:
    """Right, wrong or a status. The id is this request's alone, and the states have different answers."""
    name, index = f"request-{number}", number % len(REQUESTS)
    body = json.dumps({"state": REQUESTS[index]["state"], "questions": {name: QUESTION}}).encode()
    connection.request("POST", "/v1/systemone", body, {"Content-Type": "application/json"})
    reply = connection.getresponse()
    content = json.loads(reply.read())
    if reply.status != 200:
        return str(reply.status)
    answers = content["answers"]
    return "right" if list(answers) == [name] and abs(answers[name]["noul"] - expected[index]) < TOLERANCE else "wrong"


def in_process(engine: D3Engine) -> list[float]:
    return [response["answers"]["q"]["noul"] for response in engine.system_one_many(REQUESTS)]


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def added_time(server: Server, engine: D3Engine, expected: list[float], args: argparse.Namespace) -> dict[str, Any]:
    """Each round trip less that same request's time in the engine, so the machine's drift cancels."""
    trips, added, outcomes = [], [], Counter[str]()
    with server.connect() as connection:
        for number in range(50):
            server.engine_seconds.value = 0
            started = time.perf_counter()
            outcomes[ask(connection, number, expected)] += 1
            trips.append(1000 * (time.perf_counter() - started))
            added.append(trips[-1] - 1000 * server.engine_seconds.value)
    return {
        "outcomes": outcomes,
        "round_trip_ms": statistics.median(trips),
        "added_ms": statistics.median(added),
        "added_p90_ms": statistics.quantiles(added, n=10)[-1],
        "met": statistics.median(added) < 3 and set(outcomes) == {"right"},
    }


def throughput(server: Server, engine: D3Engine, expected: list[float], args: argparse.Namespace) -> dict[str, Any]:
    outcomes = Counter[str]()

    def client(first: int) -> list[str]:
        with server.connect() as connection:
            return [ask(connection, number, expected) for number in range(first, len(REQUESTS), CLIENTS)]

    def over_http() -> None:
        with ThreadPoolExecutor(CLIENTS) as pool:
            outcomes.update(outcome for results in pool.map(client, range(CLIENTS)) for outcome in results)

    contenders = {"library": lambda: in_process(engine), "http": over_http}
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(args.rounds):
        for name in sorted(contenders, reverse=turn % 2 == 1):
            rates[name].append(len(REQUESTS) / seconds_of(contenders[name]))
    shares = [served / direct for served, direct in zip(rates["http"], rates["library"], strict=True)]
    return {
        "outcomes": outcomes,
        "per_second": {name: statistics.median(values) for name, values in rates.items()},
        "shares": shares,
        "share": statistics.median(shares),
        "met": statistics.median(shares) >= 0.95 and set(outcomes) == {"right"},
    }


def overload(server: Server, engine: D3Engine, expected: list[float], args: argparse.Namespace) -> dict[str, Any]:
    """Requests leave on a fixed schedule, whatever comes back."""
    rate = OVERLOAD_FACTOR * (args.capacity or len(REQUESTS) / seconds_of(lambda: in_process(engine)))
    count = min(MOST_REQUESTS, round(rate * args.seconds))
    process, started = psutil.Process(server.process.pid), time.monotonic()

    def one(number: int) -> str:
        if time.monotonic() > started + args.seconds + PATIENCE_SECONDS:
            return "not sent"
        try:
            with server.connect() as connection:
                return ask(connection, number, expected)
        except (OSError, http.client.HTTPException, ValueError) as error:
            return type(error).__name__

    pending, memory_mb, health = [], [], []
    with ThreadPoolExecutor(MOST_CONNECTIONS) as pool:
        for number in range(count):
            time.sleep(max(0, started + number / rate - time.monotonic()))
            pending.append(pool.submit(one, number))
            if number * 12 // count == len(memory_mb):
                memory_mb.append(process.memory_info().rss / 1e6)
                health.append(pool.submit(server.health))
        sending_seconds = time.monotonic() - started
    memory_mb.append(process.memory_info().rss / 1e6)
    outcomes, statuses = Counter(f.result() for f in pending), Counter(f.result() for f in health)
    levels_off = max(memory_mb[9:]) <= 1.05 * max(memory_mb[:6])
    return {
        "outcomes": outcomes,
        "seconds": sending_seconds,
        "offered_per_second": count / sending_seconds,
        "health": statuses,
        "resident_mb": [round(value, 1) for value in memory_mb],
        "met": set(outcomes) == {"right", "429"} and set(statuses) == {200} and levels_off,
    }


PARTS = {"added-time": added_time, "throughput": throughput, "overload": overload}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the engine, as in `d3 serve`.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=positive_integer, default=9, help="pairs of turns, for throughput")
    parser.add_argument("--seconds", type=positive_integer, default=120, help="how long the overload lasts")
    parser.add_argument("--capacity", type=float, help="requests a second that can be served; measured if left out")
    args, engine_arguments = parser.parse_known_args()
    add_engine_options(engine_parser := argparse.ArgumentParser())
    with open_engine(engine_parser.parse_args(engine_arguments)) as engine:
        server = Server(engine_arguments)
        try:
            expected = in_process(engine)
            server.wait_until_ready()
            figures = {part: PARTS[part](server, engine, expected, args) for part in args.parts}
        finally:
            server.process.kill()
    print(json.dumps({"distinct_answers": len({round(value, 4) for value in expected}), **figures}, indent=1))
    return 0 if all(part["met"] for part in figures.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
