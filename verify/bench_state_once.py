"""Time a state-once model beside the same weights in the noncausal mode: in one run, in paired rounds.

Every round has a new state, so the state cache is on and serves only the rows that say so.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "export")]

from d3_decide import D3Engine
from d3_decide.cli.options import positive_integer
from d3_decide.folder import METADATA_FILE, ModelFolder
from d3_decide.metadata import Metadata
from d3_export.config import AttentionMode
from d3_export.convert import convert
from make_stand_in import NAMES, cached_stand_in
from verify.benchmark import machine
from verify.benchmark.interfaces import through_http
from verify.benchmark.workloads import WORKLOADS, Requests, text
from verify.cases import README_REQUEST, WORDS
from verify.workbench import quiet_engine


def build_readme_request(seed: int) -> Requests:
    return [README_REQUEST | {"state": README_REQUEST["state"].replace("yesterday", WORDS[seed % len(WORDS)])}]


COMPARED = WORKLOADS | {
    "readme": build_readme_request,
    "700-tokens-16q": text(700, 16),
    "20-requests": text(20, 1, requests=20),
}
FOLLOW_UP = "4000-tokens-follow-up"
DEFAULT_ROWS = (
    *(f"{name}{interface}" for name in ("readme", "700-tokens-16q") for interface in ("", ":http")),
    *("20-tokens-1q", "700-tokens-1q", "224x224-1q", "20-requests", FOLLOW_UP),
)
MAX_ROUNDS = 15  # `readme` then has a state of its own in each round of two rows


def open_engine(name: str, precision: str, arguments: argparse.Namespace) -> D3Engine:
    """int8 is not calibrated, so that neither mode takes a float step that the other does not."""
    directory = arguments.directory / f"{name}-{precision}"
    if not (directory / METADATA_FILE).exists():
        directory.mkdir(parents=True, exist_ok=True)
        ModelFolder(directory, Metadata.parse(convert(cached_stand_in(name), directory, precision=precision))).save()
    return quiet_engine(directory, device=arguments.device, intra_op_threads=arguments.threads)


def answer_in_python(engine: D3Engine, requests: Requests) -> None:
    responses = [engine.system_one(**requests[0])] if len(requests) == 1 else engine.system_one_many(requests)
    assert not any("error" in answer for response in responses for answer in response["answers"].values())


def measure_seconds(answer: Callable[[Requests], None], requests: Requests) -> float:
    started = time.perf_counter()
    answer(requests)
    return time.perf_counter() - started


def measure_pair(row: str, answerers: list[Callable[[Requests], None]], seed: int) -> list[float]:
    if row.startswith(FOLLOW_UP):
        (request,) = text(4000, 2)(seed)
        first, second = ([request | {"questions": {key: question}}] for key, question in request["questions"].items())
        return [measure_seconds(answerers[1], requests) for requests in (first, second)]
    requests, order = COMPARED[row.partition(":")[0]](seed), (-1) ** seed
    return [measure_seconds(answer, requests) for answer in answerers[::order]][::order]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("directory", type=Path, help="holds the converted models, which later runs reuse")
    add("--size", choices=NAMES, default="d3.1-nano", help="the stand-in to time")
    add("--precisions", nargs="+", default=["fp32", "int8"])
    add("--rows", nargs="+", default=DEFAULT_ROWS, help="workloads; NAME:http sends it to the server")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--threads", type=positive_integer)
    add("--seconds", type=float, default=40, help="repeat a row's round until it has had this long")
    arguments = parser.parse_args()
    print("; ".join(f"{name}: {value}" for name, value in machine.describe().items()))
    print(f"\nIn {FOLLOW_UP}, the baseline is the state-once model's first request about the state.\n")
    print("| Workload | Precision | Rounds | Baseline ms | State-once ms | Median ratio |\n|---|---|--:|--:|--:|--:|")
    seeds = count()
    for precision in arguments.precisions:
        modes = (AttentionMode.NONCAUSAL, AttentionMode.PREFIX_BIDIR)
        engines = [open_engine(f"{arguments.size}@{mode}", precision, arguments) for mode in modes]
        interfaces = {"": [partial(answer_in_python, each) for each in engines], "http": [*map(through_http, engines)]}
        for engine in engines:
            answer_in_python(engine, WORKLOADS["224x224-1q"](1000))
        for row in arguments.rows:
            interface, pairs = row.partition(":")[2], []
            while len(pairs) < MAX_ROUNDS and sum(map(sum, pairs)) < arguments.seconds:
                pairs.append(measure_pair(row, interfaces[interface], next(seeds)))
            baseline, state_once = (1000 * statistics.median(side) for side in zip(*pairs, strict=True))
            ratio = statistics.median(before / after for before, after in pairs)
            print(
                f"| {row} | {precision} | {len(pairs)} | {baseline:,.1f} | {state_once:,.1f} | {ratio:.2f} |",
                flush=True,
            )
        for engine in engines:
            engine.close()


if __name__ == "__main__":
    main()
