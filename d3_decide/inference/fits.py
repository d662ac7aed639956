"""A question's `x_fit`: a correction, and what it holds for. docs/fit.md describes the format."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, Literal

from d3_decide.errors import RequestError
from d3_decide.folder import ModelFolder
from d3_decide.inference.correction import Correction
from d3_decide.inference.json_values import BadJsonError, JsonChecker
from d3_decide.limits import MAX_FIT_CHARACTERS
from d3_decide.metadata import require, typed
from d3_decide.settings import Settings

FORMAT_VERSION = 1
_AGAIN = "run d3 fit again"


@dataclass(frozen=True)
class Binding:
    model: str
    checkpoint: str
    precision: str
    wording: str
    order: str
    permutation_average: bool
    vendor_quirks: bool
    max_image_pixels: int | None
    pictures: Literal["never", "sometimes", "always"]
    columns: list[str]
    as_object: bool  # or else the state was the one column's text


@dataclass(frozen=True)
class Fit:
    id: str
    binding: Binding
    correction: Correction

    def engine_fault(self, folder: ModelFolder, settings: Settings) -> str | None:
        own, model = self.binding, folder.metadata
        if fault := lack_of_features(folder):
            return fault
        if own.checkpoint != model.checkpoint_sha256:
            return f"x_fit is for another checkpoint ({own.model}) than this {model.model_name}; use that, or {_AGAIN}"
        if own.precision != model.precision:
            return f"x_fit is for precision {own.precision}, not {model.precision}; use that, or {_AGAIN}"
        for option in ("permutation_average", "vendor_quirks", *["max_image_pixels"] * (own.pictures != "never")):
            if (fitted := getattr(own, option)) != (now := getattr(settings, option)):
                return f"x_fit is for {option}={fitted}, not {now}; use that, or {_AGAIN}"
        if len(self.correction.centre) not in (0, 2 * model.tables["embeddings"].shape[1]):
            return f"x_fit is damaged: its numbers are for a model of another width; {_AGAIN}"
        return None

    def media_fault(self, has_media: bool) -> str | None:
        if self.binding.pictures != ("never" if has_media else "always"):
            return None
        return f"x_fit is for states {'without' if has_media else 'with'} pictures; {_AGAIN} on rows like this one"


def lack_of_features(folder: ModelFolder) -> str | None:
    if folder.is_fixed:
        return f"an export in {folder.metadata.format} takes no fit; use the converted model, or leave x_fit out"
    if not folder.metadata.checkpoint_sha256:
        return "an earlier release converted this model, so it takes no fit; d3 rm it, and convert or pull it again"
    return None


def wording_and_order(instructions: str, options: Iterable[str]) -> tuple[str, str]:
    texts = list(options)
    return _digest(json.dumps([instructions, sorted(texts)])), _digest(json.dumps(texts))


def write_fit(binding: Binding, correction: Correction) -> dict[str, Any]:
    numbers = base64.b64encode(correction.to_bytes()).decode()
    return {"version": FORMAT_VERSION, "id": _id(binding, numbers), **asdict(binding), "numbers": numbers}


def read_fit(given: Any, instructions: str, options: list[str], checker: JsonChecker) -> Fit:
    if not isinstance(given, Mapping) or not isinstance(numbers := given.get("numbers"), str):
        raise BadJsonError(f"x_fit is damaged: it has no numbers; {_AGAIN}")
    if len(numbers) > MAX_FIT_CHARACTERS:
        raise RequestError(f"x_fit is over the limit of {MAX_FIT_CHARACTERS:,} characters")
    rest = checker.check({key: value for key, value in given.items() if key != "numbers"}, "x_fit")
    if type(version := rest.get("version")) is int and version > FORMAT_VERSION:
        raise BadJsonError(f"x_fit has format version {version}, which a later d3-decide wrote; upgrade d3-decide")
    try:
        return _decoded(json.dumps(rest), numbers, wording_and_order(instructions, options), len(options))
    except BadJsonError:
        raise
    except ValueError as error:
        raise BadJsonError(f"x_fit is damaged: {error}; {_AGAIN}") from None


@lru_cache(maxsize=16)
def _decoded(rest: str, numbers: str, digests: tuple[str, str], options: int) -> Fit:
    binding: Binding = typed(Binding, fields := json.loads(rest), "x_fit")
    require(fields.get("version") == FORMAT_VERSION, "it has no format version")
    require(fields.get("id") == _id(binding, numbers), "its contents do not match its id")
    if digests != (binding.wording, binding.order):
        other = "order of the options" if digests[0] == binding.wording else "wording of the question or its options"
        raise BadJsonError(f"x_fit is for another {other}; put that back, or {_AGAIN}")
    return Fit(fields["id"], binding, Correction.from_bytes(base64.b64decode(numbers, validate=True), options))


def _id(binding: Binding, numbers: str) -> str:
    return _digest(json.dumps(asdict(binding)) + numbers)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
