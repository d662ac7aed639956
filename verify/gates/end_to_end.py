"""The public ways in, on the tiny stand-in: each gives the reference's probabilities, in the vendor's response."""

import json
import math
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from verify.cases import README_REQUEST, end_to_end_cases
from verify.checks import Check, Probabilities, all_equal, probabilities_of
from verify.workbench import ROOT, Workbench, engine_answers, golden, reference_answers


def run(bench: Workbench) -> Iterator[Check]:
    cases = end_to_end_cases()
    with bench.engine("tiny") as engine, ThreadPoolExecutor(4) as pool:
        responses = {
            "system_one": [engine.system_one(**request) for request in cases.values()],
            "system_one_many": list(engine.system_one_many(cases.values())),
            "four threads": list(pool.map(lambda request: engine.system_one(**request), cases.values())),
        }
    ways = {way: dict(zip(cases, map(probabilities_of, got), strict=True)) for way, got in responses.items()}
    ways["d3 ask"] = {"readme": probabilities_of(_ask_on_the_command_line(bench))}
    yield from bench.against_both("end to end", ways, "tiny", cases)

    with bench.engine("tiny", permutation_average=True) as engine:
        averaged = {"permutation_average": engine_answers(engine, cases)}
    yield from bench.against_both("end to end, averaged", averaged, "tiny", cases, permutation_average=True)

    counts = golden("end to end, tokens")
    for way, got in responses.items():
        expected = [_response(request["questions"], ways[way][name], counts[name]) for name, request in cases.items()]
        yield all_equal(f"{way}, other fields", [*map(_flat, got)], [*map(_flat, expected)], [*cases], "responses")


def make_golden(bench: Workbench) -> dict[str, Any]:
    reference, cases = bench.reference("tiny"), end_to_end_cases()
    counts = {name: sum(map(len, reference.token_ids(**request).values())) for name, request in cases.items()}
    return {
        "end to end": reference_answers(reference, cases),
        "end to end, averaged": reference_answers(reference, cases, permutation_average=True),
        "end to end, tokens": counts,
    }


def _ask_on_the_command_line(bench: Workbench) -> Any:
    request = bench.scratch / "request.json"
    request.write_bytes(json.dumps(README_REQUEST).encode())
    folder = bench.converted(bench.checkpoint("tiny"))
    command = [sys.executable, "-m", "d3_decide", "ask", "--model-dir", folder, "--json", request]
    done = subprocess.run(command, capture_output=True, cwd=ROOT)
    if done.returncode:
        raise RuntimeError(f"d3 ask exited with {done.returncode}: {done.stderr!r}")
    return json.loads(done.stdout)


def _flat(response: Any) -> str:
    """JSON keeps the order of keys, which dict equality would not; rounding hides the order of sums."""
    return json.dumps(json.loads(json.dumps(response), parse_float=lambda text: round(float(text), 9)))


def _response(questions: Mapping[str, Any], probabilities: Probabilities, tokens: int) -> dict[str, Any]:
    """The response that the vendor would build from these probabilities."""
    answers = {name: _answer(question, probabilities[name]) for name, question in questions.items()}
    return {"model": "d3-tiny-random", "answers": answers, "usage": {"input_tokens": tokens, "output_tokens": 0}}


def _answer(question: Mapping[str, Any], p: dict[str, float]) -> dict[str, Any]:
    if question["type"] == "noul":
        return {"type": "noul", "noul": p["true"]}
    entropy = -sum(value * math.log(value) for value in p.values() if value)
    spread = {"probabilities": p, "confidence": 1 - entropy / math.log(len(p)) if len(p) > 1 else 1.0}
    if question["type"] == "choice":
        return {"type": "choice", "choice": max(p, key=p.__getitem__), **spread}
    legend = {
        key: level
        if isinstance(level, str)
        else json.dumps(level, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        for key, level in zip(p, question["criteria"], strict=True)
    }
    return {"type": "score", "score": sum(int(key) * value for key, value in p.items()), **spread, "legend": legend}
