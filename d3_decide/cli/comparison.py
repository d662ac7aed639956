"""`d3 check --precision`: asks the same requests of two precisions, and compares their answers and speed."""

import argparse
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from d3_decide import D3Engine, store
from d3_decide.cli.media import require_readable_media
from d3_decide.cli.options import chosen_model, open_engine
from d3_decide.cli.program import SUCCESS
from d3_decide.cli.request_file import read_requests
from d3_decide.cli.terminal import show, write_error
from d3_decide.errors import ModelError, RequestError, naming
from d3_decide.folder import ModelFolder
from d3_decide.inference.questions import require_a_valid_question
from d3_decide.messages import stand_in_notice
from d3_decide.runtime.devices import choose_placement
from d3_decide.runtime.int8 import activation_bits
from d3_decide.settings import Settings
from d3_decide.store.checks import drift
from d3_decide.store.samples.for_checking import sample_requests
from d3_decide.types import Request, Response

MOST_TIMED = 32  # requests


@dataclass(frozen=True)
class Trial:
    responses: list[Response]
    timed: int
    seconds_per_request: float
    provider: str


def run(args: argparse.Namespace) -> int:
    own = cast(dict[str, Request], read_requests(args.file)) if args.file is not None else {}
    for place, request in own.items():  # before a download of gigabytes, not after
        with naming(place):
            require_a_valid_question(request)
            require_readable_media(args, request)
    folders = _fp32_and_lower(args)
    requests = own or sample_requests(with_images=not any(folder.media_refusal() for folder in folders))
    trials = []
    for folder in folders:
        write_error(f"Asking {len(requests):,} requests in {folder.metadata.precision}.")
        # A remembered picture would leave the vision tower out of the timing.
        with open_engine(args, folder.path, precision=None, media_cache_bytes=0, state_cache_bytes=0) as engine:
            trials.append(run_trial(engine, requests))
    result = compare(folders[1], list(requests), *trials)
    show(result, _lines(result), as_json=args.json)
    return SUCCESS


def _fp32_and_lower(args: argparse.Namespace) -> tuple[ModelFolder, ModelFolder]:
    if args.device != "auto" or args.require_gpu:  # an unusable device is refused before any conversion
        choose_placement(Settings(device=args.device or "cpu", require_gpu=bool(args.require_gpu)), args.precision)
    # fp32 comes first, as converting to a lower precision can then use it for the self-check.
    fp32 = store.locate(args.baseline, "fp32") if args.baseline else store.locate_twin(chosen_model(args), "fp32")
    lower = store.locate_twin(chosen_model(args), args.precision)
    if fp32.metadata.model_name != lower.metadata.model_name:
        first, second = (f"{folder.path} holds {folder.metadata.model_name}" for folder in (fp32, lower))
        raise ModelError(f"{first}, but {second}; the two precisions must be of one model")
    return fp32, lower


def _lines(result: dict[str, Any]) -> list[str]:
    precision, drift, speed = result["precision"], result["drift"], result["speed"]
    fp32, lower = (
        f"{1000 * speed['seconds_per_request'][name]:,.1f} ms in {name} on {speed['providers'][name]}"
        for name in ("fp32", precision)
    )
    lines = [
        f"{result['model']}, {precision} against fp32: {result['questions']:,} questions "
        f"in {result['requests']:,} requests",
        f"  mean drift   {drift['mean']:.4f}",
        f"  worst drift  {drift['worst']:.4f}  ({drift['worst_request']}: {drift['worst_question']})",
        f"  flipped      {drift['flipped']:,} ({drift['flipped'] / result['questions']:.1%})",
        f"  speed-up     {speed['speed_up']:.2f}x  ({fp32}; {lower})",
        "A question's drift is its largest change in any probability. A flip is a new likeliest option.",
    ]
    if kept := result["float_projections"]:
        lines.append(f"Kept in fp32 to pass the self-check, at a cost in speed: {', '.join(kept)}.")
    lines += seven_bits(result["int8_activation_bits"])
    if result["left_out"]:
        lines.append(f"Left out, as fp32 did not answer them: {result['left_out']:,} questions.")
    if result["stand_in"]:
        lines.append(stand_in_notice())
    return lines


def seven_bits(activation_bits: int | None) -> list[str]:
    note = "On this processor int8 runs with 7-bit activations, as 8-bit sums would saturate; it drifts more here."
    return [note] * (activation_bits == 7)


def run_trial(engine: D3Engine, requests: Mapping[str, Request]) -> Trial:
    """Asks every request, which also warms the engine, then times an evenly spread sample of them."""
    responses = []
    for place, request in requests.items():
        with naming(place):
            responses.append(engine.system_one(**request))
    sample = list(requests.values())[:: math.ceil(len(requests) / MOST_TIMED)]
    started = time.perf_counter()
    for request in sample:
        engine.system_one(**request)
    seconds = time.perf_counter() - started
    provider = engine.providers_used["decoder"].removesuffix("ExecutionProvider")
    return Trial(responses, len(sample), seconds / len(sample), provider)


def compare(folder: ModelFolder, places: Sequence[str], fp32: Trial, lower: Trial) -> dict[str, Any]:
    measured = drift.measure(lower.responses, fp32.responses)
    if measured.worst_at is None:
        name, answer = next(iter(fp32.responses[0]["answers"].items()))
        raise RequestError(f"fp32 answered no question, starting with {places[0]}, {name!r}: {answer.get('message')}")
    trials: dict[str, Trial] = {"fp32": fp32, folder.metadata.precision: lower}
    seconds = {name: trial.seconds_per_request for name, trial in trials.items()}
    worst = {"worst": measured.worst, "worst_request": places[measured.worst_at[0]]}
    return {
        "model": folder.metadata.model_name,
        "stand_in": folder.metadata.stand_in,
        "precision": folder.metadata.precision,
        "float_projections": folder.metadata.float_projections,
        "requests": len(places),
        "questions": measured.questions,
        "left_out": sum(len(response["answers"]) for response in fp32.responses) - measured.questions,
        "drift": {"mean": measured.mean, **worst, "worst_question": measured.worst_at[1], "flipped": measured.flipped},
        "speed": {
            "speed_up": fp32.seconds_per_request / lower.seconds_per_request,
            "timed_requests": fp32.timed,
            "seconds_per_request": seconds,
            "providers": {name: trial.provider for name, trial in trials.items()},
        },
        "int8_activation_bits": activation_bits(folder),
    }
