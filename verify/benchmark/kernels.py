"""Where a request's time goes, from ONNX Runtime's profiler."""

import json
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from d3_decide.runtime import streams
from d3_decide.runtime.session import ort
from verify.benchmark.contenders import Entry, load
from verify.benchmark.tables import table
from verify.benchmark.workloads import WORKLOADS

_CONTAINERS = ("Loop", "If", "Scan")  # their time holds that of the nodes inside, which have events of their own
_KINDS = ("MatMul", "Attention", "Delta rule", "Other kernels")


@dataclass(frozen=True)
class Profile:
    seconds: float  # of the whole call, the profiler's own work included
    operator_seconds: dict[str, float]


def profile(entry: Entry, workload: str) -> Profile:
    """Of the second round, on a new engine: a session's profiler cannot be started again.

    Runs go one at a time, as the kernels of runs side by side would add up to more than the time that passed.
    """
    sessions = []

    class ProfiledSession(ort.InferenceSession):
        def __init__(self, path: Path, options: Any, **keywords: Any) -> None:
            options.enable_profiling, options.profile_file_prefix = True, str(Path(scratch, str(len(sessions))))
            super().__init__(path, options, **keywords)
            self.runs = 0
            sessions.append(self)

        def run(self, *arguments: Any) -> Any:
            self.runs += 1
            return super().run(*arguments)

    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(ort, "InferenceSession", ProfiledSession),
        mock.patch.object(streams, "SIDE_TOKENS", 0),
    ):
        answer, requests = load(entry), WORKLOADS[workload](1)
        answer(WORKLOADS[workload](0))
        for session in sessions:
            session.runs = 0
        started = time.perf_counter()
        answer(requests)
        seconds = time.perf_counter() - started
        operators: Counter[str] = Counter()
        while sessions:
            session = sessions.pop()
            operators.update(operator_seconds(json.loads(Path(session.end_profiling()).read_bytes()), session.runs))
    return Profile(seconds, dict(operators.most_common()))


def operator_seconds(events: list[dict[str, Any]], last_runs: int) -> Counter[str]:
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")
    seconds: Counter[str] = Counter()
    for event in events if last_runs else ():
        is_kernel = event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _CONTAINERS
        if is_kernel and event["ts"] >= starts[-last_runs]:
            if "/mix/" in event["name"]:  # a product, but one that only int8 needs
                event["args"]["op_name"] = "Rotation"
            elif "/scores/" in event["name"]:
                event["args"]["op_name"] = "ScoredAttention"
            seconds[event["args"]["op_name"]] += event["dur"] / 1e6
    return seconds


def profile_table(name: str, profiles: dict[str, Profile]) -> str:
    rows = []
    for workload, found in profiles.items():
        shares = {operator: seconds / found.seconds for operator, seconds in found.operator_seconds.items()}
        by_kind = [sum(share for operator, share in shares.items() if _kind(operator) == kind) for kind in _KINDS]
        between = 1 - sum(by_kind)
        others = [f"{operator} {share:.1%}" for operator, share in shares.items() if _kind(operator) == _KINDS[-1]]
        figures = (f"{share:.1%}" for share in (*by_kind, between, by_kind[-1] + between))
        rows.append([workload, f"{1000 * found.seconds:,.0f}", *figures, ", ".join(others[:4])])
    return table([name, "ms", *_KINDS, "Between kernels", "Outside the first three", "Largest others"], rows)


def _kind(operator: str) -> str:
    if operator == "LinearAttention":
        return "Delta rule"
    if "MatMul" in operator or "Gemm" in operator:
        return "MatMul"
    return "Attention" if "Attention" in operator else "Other kernels"
