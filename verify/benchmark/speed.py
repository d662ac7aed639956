"""Times the contenders turn by turn, and their start from a new process."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from d3_decide.messages import say
from d3_decide.runtime.machine import usable_memory
from verify.benchmark.arithmetic import Work
from verify.benchmark.contenders import Contender, Entry, environment
from verify.benchmark.in_openvino import LONGEST_PROMPT
from verify.benchmark.llama import LlamaBench
from verify.benchmark.workloads import WORKLOADS

_MOST_ROUNDS = 41
FEWEST_ROUNDS = 3
_COLD_ASKS = 3
_SETTLE_S = 0.05  # a thread pool spins for a while after its work, and would slow the next contender
_PROCESS_BYTES = 1e9
_MEMORY_FOR_CHECKPOINT = {"fp32": 2, "fp16": 1, "bf16": 1, "q8_0": 0.5, "int8": 0.5}  # times its size in bf16
_MOST_OF_MEMORY = 0.85
_READ_PICTURES = ("d3", "transformers", "transformers-once")


@dataclass
class Start:
    load_s: float
    first_answer_s: float
    peak_bytes: int


@dataclass
class Timings:
    groups: list[list[str]] = field(default_factory=list)  # the contenders that were in memory together
    starts: dict[str, Start] = field(default_factory=dict)
    rounds: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by workload, then by contender


def typical(rounds: Sequence[float]) -> float:
    """The first round is a warm-up, unless that would leave too few."""
    return statistics.median(rounds[len(rounds) > FEWEST_ROUNDS :])


def race(
    entries: Sequence[Entry],
    works: dict[str, Work],
    checkpoint: Path,
    seconds: float,
    fewest: int,
    llama: LlamaBench | None,
) -> Timings:
    timings = Timings(rounds={workload: {} for workload in works})
    for group in _groups_that_fit(entries, checkpoint):
        timings.groups.append([entry.name for entry in group])
        with ExitStack() as stack:
            contenders = []
            for entry in group:
                if entry.library != "llama.cpp":
                    contender, timings.starts[entry.name] = _start(entry, stack)
                    contenders.append(contender)
            if any(work.has_media for work in works.values()):
                for contender in contenders:  # each brings in its vision tower at the first picture
                    if contender.entry.library in _READ_PICTURES:
                        contender.time(WORKLOADS["224x224-1q"](0))
            for workload, work in works.items():
                turns = {contender.entry.name: _turn(contender, workload) for contender in contenders}
                if llama:
                    turns |= {e.name: _llama_turn(llama, e, work) for e in group if e.library == "llama.cpp"}
                turns = {entry.name: turns[entry.name] for entry in group if _takes(entry, work)}
                timings.rounds[workload] |= (rounds := _take_turns(turns, seconds, fewest))
                say(f"{workload}: " + ", ".join(f"{name} {typical(times):.3f} s" for name, times in rounds.items()))
    return timings


def _turn(contender: Contender, workload: str) -> Callable[[int], float]:
    def turn(seed: int) -> float:
        requests = WORKLOADS[workload](seed)
        time.sleep(_SETTLE_S if contender.entry.device == "cpu" else 0)
        return contender.time(requests)

    return turn


def _llama_turn(llama: LlamaBench, entry: Entry, work: Work) -> Callable[[int], float]:
    return lambda seed: llama.time(entry, work.prompt_lengths)


def _takes(entry: Entry, work: Work) -> bool:
    if work.has_media:
        return entry.library in _READ_PICTURES
    if entry.library == "openvino":
        return max(work.prompt_lengths) <= LONGEST_PROMPT
    return work.requests > 1 or not entry.library.startswith("d3-")


def _take_turns(turns: dict[str, Callable[[int], float]], seconds: float, fewest: int) -> dict[str, list[float]]:
    """All get the same rounds: a shared machine's speed drifts, so only turns close in time compare."""
    rounds: dict[str, list[float]] = {name: [] for name in turns}
    deadline = time.perf_counter() + seconds
    for seed in range(1, _MOST_ROUNDS + 1):
        for name, turn in turns.items():
            rounds[name].append(turn(seed))
        if seed >= fewest and time.perf_counter() > deadline:
            break
    return rounds


def _start(entry: Entry, stack: ExitStack) -> tuple[Contender, Start]:
    _cache_files(entry.model)
    asked_s = statistics.median(_cold_ask(entry) for _ in range(_COLD_ASKS)) if entry.library == "d3" else None
    started = time.perf_counter()
    contender = stack.enter_context(Contender(entry))
    contender.time(WORKLOADS["readme"](0))
    return contender, Start(contender.load_s, asked_s or time.perf_counter() - started, contender.peak_bytes)


def _cold_ask(entry: Entry) -> float:
    """`d3 ask` on the README request, from the start of its process to its exit."""
    options = ["--model-dir", str(entry.model), "--device", entry.device, "--threads", str(entry.threads)]
    command, request = [sys.executable, "-m", "d3_decide", "ask", "-", *options], json.dumps(WORKLOADS["readme"](0)[0])
    started = time.perf_counter()
    result = subprocess.run(command, input=request, encoding="utf-8", capture_output=True, env=environment())
    if result.returncode:
        raise SystemExit(f"d3 ask failed: {result.stderr}")
    return time.perf_counter() - started


def _cache_files(folder: Path) -> None:
    block = bytearray(1 << 24)
    for path in filter(Path.is_file, folder.iterdir()):
        with path.open("rb") as file:
            while file.readinto(block):
                pass


def _groups_that_fit(entries: Sequence[Entry], checkpoint: Path) -> Iterator[list[Entry]]:
    """All together where memory allows. If not, those of like precision stay together, as they are compared."""
    checkpoint_bytes = sum(file.stat().st_size for file in checkpoint.glob("*.safetensors"))

    def needs(entry: Entry) -> float:
        return _PROCESS_BYTES + _MEMORY_FOR_CHECKPOINT[entry.precision] * checkpoint_bytes

    group: list[Entry] = []
    for entry in sorted(entries, key=needs, reverse=True):
        if group and sum(map(needs, [*group, entry])) > _MOST_OF_MEMORY * usable_memory():
            yield group
            group = []
        group.append(entry)
    yield group
