"""Comparing a model's token ids and answers with those published for its weights, or with their fp32 answers."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from d3_decide.errors import D3Error, RequestError
from d3_decide.folder import ModelFolder
from d3_decide.inference.model import LoadedModel
from d3_decide.metadata import Check
from d3_decide.settings import Settings
from d3_decide.store import published
from d3_decide.store.checks import drift
from d3_decide.store.checks.drift import Probabilities
from d3_decide.store.published import Vector


@dataclass
class Outcome:
    """Each fault shows both values. Images are asked only once the text has passed."""

    size: str
    text_faults: list[str] = field(default_factory=list)
    image_faults: list[str] = field(default_factory=list)
    largest_gaps: dict[str, float] = field(default_factory=dict)  # by vector
    answers: dict[str, Probabilities] = field(default_factory=dict)

    @property
    def model_name(self) -> str:
        return published.pins()[self.size].model_name

    def record(self) -> Check:
        """For an outcome without text faults."""
        fault = f"the image self-check of {self.model_name} failed: {'; '.join(self.image_faults)}"
        return Check("passed", self.largest_gaps, fault if self.image_faults else None)


def run(folder: ModelFolder, size: str, in_fp32: Outcome | None = None, settings: Settings | None = None) -> Outcome:
    """A lower precision is compared with `in_fp32`, the same weights' outcome in fp32, or else with the record."""
    outcome = Outcome(size)
    with closing(LoadedModel(folder, settings or Settings())) as model:
        vectors = askable(folder, model)
        text, pictured = ([v for v in vectors if bool(v.request.get("images")) is wanted] for wanted in (False, True))
        outcome.text_faults = [fault for vector in text for fault in _compare(model, vector, outcome, in_fp32)]
        if outcome.text_faults or "image" not in model.modalities:
            return outcome
        if in_fp32 and in_fp32.image_faults:
            outcome.image_faults = in_fp32.image_faults
            return outcome
        try:
            outcome.image_faults = [fault for v in pictured for fault in _compare(model, v, outcome, in_fp32)]
        except D3Error as error:
            outcome.image_faults = [str(error)]
    return outcome


def askable(folder: ModelFolder, model: LoadedModel) -> list[Vector]:
    """The test vectors; for an export of fixed sizes, only the questions that it has room for."""
    if not folder.is_fixed:
        return published.vectors()
    vectors = []
    for vector in published.vectors():
        with suppress(RequestError):
            if fitting := model.token_ids(vector.request):
                request = vector.request.copy()
                request["questions"] = {name: request["questions"][name] for name in fitting}
                token_ids = {name: ids for name, ids in vector.token_ids.items() if name in fitting}
                vectors.append(replace(vector, request=request, token_ids=token_ids))
    return vectors


def _compare(model: LoadedModel, vector: Vector, outcome: Outcome, in_fp32: Outcome | None) -> Iterator[str]:
    """Yields the mismatches, and notes the answers and the largest gap."""
    yield from _token_faults(vector, model.token_ids(vector.request))
    answers = outcome.answers[vector.name] = drift.probabilities(model.respond(vector.request))
    baseline, whose = vector.probabilities.get(outcome.size, {}), "published"
    if in_fp32 and not baseline:
        baseline, whose = in_fp32.answers[vector.name], "fp32 gives"
    tolerance = vector.tolerance if model.precision == "fp32" else drift.LOW_PRECISION_TOLERANCE
    for question, actual in answers.items():
        if not actual:
            yield f"{vector.name}, {question}: got no answer"
        elif expected := baseline.get(question):
            gaps = {option: abs(actual[option] - expected[option]) for option in actual}
            worst = max(gaps, key=gaps.__getitem__)
            outcome.largest_gaps[vector.name] = max(gaps[worst], outcome.largest_gaps.get(vector.name, 0.0))
            if not gaps[worst] <= tolerance:
                yield (
                    f"{vector.name}, {question}, option {worst}: got {actual[worst]:.6f}, "
                    f"{whose} {expected[worst]:.6f} (allowed gap {tolerance})"
                )


def _token_faults(vector: Vector, actual: Mapping[str, list[int]]) -> Iterator[str]:
    for question, expected in vector.token_ids.items():
        for position, (got, wanted) in enumerate(zip_longest(actual.get(question, []), expected)):
            if got != wanted:
                yield f"{vector.name}, {question}, token {position}: got id {got}, published {wanted}"
                break
