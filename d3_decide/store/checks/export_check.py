"""Comparing an export with the default engine, on requests that are made to fit its lengths and its vision graph."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from d3_decide.errors import ModelError, RequestError
from d3_decide.folder import ModelFolder
from d3_decide.inference.model import LoadedModel
from d3_decide.limits import MAX_PROMPT_TOKENS
from d3_decide.media.sizes import BLOCK, FEWEST_IMAGE_PIXELS, PATCH
from d3_decide.settings import Settings
from d3_decide.store.checks import drift
from d3_decide.types import Request, Response

_STATE = "My order of 3 blue lamps came late, one was broken, and the card was charged twice. Who can fix this today?"
_OPTIONS = ("billing", "returns", "shipping", "sales", "repairs", "legal")
_IMAGE_MARKS = 2  # its start and end tokens


@dataclass(frozen=True)
class Trial:
    name: str
    length: int  # of the bucket that must answer
    request: Request
    expected: Response
    max_image_pixels: int | None = None


def ask_default(default: ModelFolder, lengths: Sequence[int], patches: int) -> list[Trial]:
    """Text that nearly fills each bucket, and an image in the largest."""
    with closing(LoadedModel(default)) as model:
        shortest = _tokens(model, _request(0))
        has_vision = "image" in model.modalities
        least = shortest + (_IMAGE_MARKS + 1 if has_vision else 0)
        if min(lengths) < least:
            raise RequestError(f"a length of {min(lengths)} is too short for this model's prompts; use {least} or more")
        requests = {length: _filling(model, length) for length in sorted(lengths)}
        trials = [Trial(f"text in {n} tokens", n, request, model.respond(request)) for n, request in requests.items()]
    if has_vision:
        # One token fewer than the graph takes, so that its mask is tried too.
        room = min(max(lengths) - shortest - _IMAGE_MARKS, max(1, patches * PATCH**2 // BLOCK**2 - 1))
        image = _image(min(room, FEWEST_IMAGE_PIXELS // BLOCK**2))
        request, pixels = _request(0), image.shape[0] * image.shape[1]
        request["images"] = [image]
        with closing(LoadedModel(default, Settings(max_image_pixels=pixels))) as model:
            trials.append(Trial("an image", max(lengths), request, model.respond(request), pixels))
    return trials


def compare(export: ModelFolder, trials: Sequence[Trial]) -> float:
    """The largest gap in any probability. Raises if that is past the precision's tolerance."""
    allowed = drift.tolerance(export.metadata.precision)
    pixels = trials[-1].max_image_pixels
    gaps = []
    for length in dict.fromkeys(trial.length for trial in trials):
        with closing(LoadedModel(export, Settings(seq_len=length, max_image_pixels=pixels))) as model:
            for trial in trials:
                if trial.length != length or (trial.request.get("images") and export.media_refusal()):
                    continue
                measured = drift.measure([model.respond(trial.request)], [trial.expected])
                if not measured.questions:
                    raise ModelError(f"the default engine gave no answer for {trial.name}. Nothing was saved.")
                if not measured.worst <= allowed:
                    advice = "Please report this." if export.metadata.precision == "fp32" else "Use fp32."
                    raise ModelError(
                        f"for {trial.name}, the export's probabilities differ from the default engine's by "
                        f"{measured.worst:.2g}, past {allowed}. Nothing was saved. {advice}"
                    )
                gaps.append(measured.worst)
    return max(gaps)


def _request(words: int) -> Request:
    question = {"type": "choice", "instructions": "Who?", "criteria": dict.fromkeys(_OPTIONS[: 2 + words // 4])}
    return Request(state=" ".join(islice(cycle(_STATE.split()), words)), questions={"team": question})


def _tokens(model: LoadedModel, request: Request) -> int:
    """Past the model's own limit, more than any length."""
    return model.prepare(request).tokens or MAX_PROMPT_TOKENS


def _filling(model: LoadedModel, length: int) -> Request:
    """It leaves some padding, where it can, so that the mask matters."""
    fitting = bisect_right(range(length), length - 2, key=lambda words: _tokens(model, _request(words)))
    return _request(max(0, fitting - 1))


def _image(most_tokens: int) -> np.ndarray:
    """Seeded squares of colour."""
    rows = max(1, math.isqrt(most_tokens) - 1)
    squares = np.random.default_rng(0).integers(0, 256, (rows * 4, most_tokens // rows * 4, 3), np.uint8)
    return squares.repeat(BLOCK // 4, axis=0).repeat(BLOCK // 4, axis=1)
