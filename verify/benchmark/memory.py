"""Resident memory around one long request, and over many of mixed length. Each has a new process."""

from dataclasses import dataclass

import numpy as np

from verify.benchmark.contenders import Contender, Entry
from verify.benchmark.tables import gigabytes, table
from verify.benchmark.workloads import WORKLOADS, mixed_length, text

_STRETCHES = 10


@dataclass(frozen=True)
class Memory:
    idle_bytes: int  # after one short request
    long_seconds: float
    long_peak_bytes: int
    after_long_bytes: int
    mixed_bytes: list[int]  # after each request


def measure(entry: Entry, state_tokens: int, requests: int) -> Memory:
    with Contender(entry) as contender:
        contender.time(WORKLOADS["readme"](0))
        idle = contender.resident_bytes
        seconds = contender.time(text(state_tokens, 1)(0))
        peak, after = contender.peak_bytes, contender.resident_bytes
    mixed = []
    with Contender(entry) as contender:
        for seed in range(requests):
            contender.time(mixed_length(seed))
            mixed.append(contender.resident_bytes)
    return Memory(idle, seconds, peak, after, mixed)


def memory_table(found: dict[str, Memory], state_tokens: int, requests: int) -> str:
    results, long = found.values(), f"A state of {state_tokens:,} tokens"
    rows = [
        ["Idle", *(gigabytes(result.idle_bytes) for result in results)],
        [f"{long}: time", *(f"{result.long_seconds:.1f} s" for result in results)],
        [f"{long}: peak above idle", *(gigabytes(result.long_peak_bytes - result.idle_bytes) for result in results)],
        [f"{long}: kept above idle", *(gigabytes(result.after_long_bytes - result.idle_bytes) for result in results)],
    ]
    for stretch in np.array_split(np.arange(requests), min(_STRETCHES, requests)):
        most = (max(result.mixed_bytes[index] for index in stretch) for result in results)
        rows.append(
            [f"Mixed lengths: most after requests {stretch[0] + 1} to {stretch[-1] + 1}", *map(gigabytes, most)]
        )
    return table(["Resident memory", *found], rows)
