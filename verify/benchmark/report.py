"""From the timings to the figures that are published: speed-ups, shares of the matrix peak, requests an hour."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from verify.benchmark.arithmetic import Work, seconds_at_peak
from verify.benchmark.contenders import Entry
from verify.benchmark.speed import Timings, typical
from verify.benchmark.tables import MISSING, cell, gigabytes, table

_PEERS = ("transformers", "llama.cpp")  # OpenVINO runs our own export


@dataclass(frozen=True)
class Standing:
    """One of our precisions on one workload."""

    seconds: float
    requests_an_hour: float
    peer: str | None  # transformers fp32 for fp32; for the others, whichever peer was fastest
    speed_up: float | None
    share_of_peak: float | None


Standings = dict[str, dict[str, Standing]]  # by contender, then by workload


def standings(entries: Sequence[Entry], works: dict[str, Work], timings: Timings, peaks: dict[str, float]) -> Standings:
    def standing(entry: Entry, workload: str) -> Standing:
        times = {name: typical(rounds) for name, rounds in timings.rounds[workload].items()}
        peers = [other.name for other in entries if other.library.startswith(_PEERS) and other.name in times]
        if entry.precision == "fp32":
            peers = [name for name in peers if name == "transformers fp32"]
        seconds, work, peer = times[entry.name], works[workload], min(peers, key=times.__getitem__, default=None)
        share = seconds_at_peak(work.operations, entry.precision, peaks) / seconds if entry.precision in peaks else None
        return Standing(seconds, 3600 * work.requests / seconds, peer, times[peer] / seconds if peer else None, share)

    ours = [entry for entry in entries if entry.is_ours]
    return {
        entry.name: {name: standing(entry, name) for name in works if entry.name in timings.rounds[name]}
        for entry in ours
    }


def geometric_mean(rows: dict[str, Standing]) -> float | None:
    speed_ups = [row.speed_up for row in rows.values() if row.speed_up]
    return statistics.geometric_mean(speed_ups) if speed_ups else None


def sections(
    entries: Sequence[Entry], works: dict[str, Work], timings: Timings, peaks: dict[str, float], ours: Standings
) -> Iterator[str]:
    names = [entry.name for entry in entries]
    if len(timings.groups) > 1:
        yield f"To fit in memory, the contenders ran in groups: {'; then '.join(map(', '.join, timings.groups))}."
    rows = [
        [workload, f"{sum(works[workload].prompt_lengths):,}"]
        + [f"{1000 * typical(rounds[name]):,.1f}" if name in rounds else MISSING for name in names]
        for workload, rounds in timings.rounds.items()
    ]
    yield table(["Milliseconds", "Tokens", *names], rows)
    for name, by_workload in ours.items():
        yield _standings_table(name, by_workload, works)
    if peaks:
        yield "Matrix peaks: " + ", ".join(f"{name} {peak / 1e9:,.0f} GOP/s" for name, peak in peaks.items()) + "."
    starts = {name: timings.starts[name] for name in names if name in timings.starts}
    rows = [
        ["Load, imports included", *(f"{start.load_s:.2f} s" for start in starts.values())],
        ["New process to first answer", *(f"{start.first_answer_s:.2f} s" for start in starts.values())],
        ["Peak memory, short text", *(gigabytes(start.peak_bytes) for start in starts.values())],
    ]
    yield table(["", *starts], rows)


def _standings_table(name: str, by_workload: dict[str, Standing], works: dict[str, Work]) -> str:
    rows = [
        [
            workload,
            cell(row.speed_up, "{:.2f}x"),
            row.peer or MISSING,
            f"{sum(works[workload].operations.values()) / 1e9:,.0f}",
            cell(row.share_of_peak, "{:.0%}"),
            f"{row.requests_an_hour:,.0f}",
        ]
        for workload, row in by_workload.items()
    ]
    rows.append(["Geometric mean", cell(geometric_mean(by_workload), "{:.2f}x"), "", "", "", ""])
    return table([name, "Speed-up", "Against", "GOP", "Share of peak", "Requests an hour"], rows)
