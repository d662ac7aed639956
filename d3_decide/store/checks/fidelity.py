"""What a model in fp32 tells its int8 conversion: the inputs to calibrate on, and the answers to stay near."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

from d3_decide.errors import D3Error
from d3_decide.folder import ModelFolder
from d3_decide.inference.model import LoadedModel
from d3_decide.messages import Progress
from d3_decide.metadata import DriftRecord
from d3_decide.store.checks import drift
from d3_decide.store.checks.drift import Probabilities
from d3_decide.store.samples.for_calibration import calibration_requests
from d3_decide.store.samples.for_checking import sample_requests
from d3_decide.types import Request

MOST_MEAN_DRIFT = 0.02


@dataclass(frozen=True)
class Fidelity:
    record: DriftRecord
    too_far: dict[str, float]  # the means that are past the limit, on "text" and on "pictures"

    def faults(self, *kinds: str) -> list[str]:
        means = ((kind, self.too_far[kind]) for kind in kinds if kind in self.too_far)
        return [f"the mean drift on {kind} is {mean:.4f}, past {MOST_MEAN_DRIFT}" for kind, mean in means]

    @property
    def excess(self) -> float:
        return sum(mean - MOST_MEAN_DRIFT for mean in self.too_far.values())


@dataclass(frozen=True)
class Baseline:
    prompts: Sequence[Mapping[str, Any]]
    pictures: Sequence[Mapping[str, Any]]
    answered: list[tuple[Request, Probabilities]]

    @classmethod
    def of(cls, fp32: ModelFolder, *, with_images: bool) -> Self:
        requests = list(sample_requests(with_images=with_images and not fp32.media_refusal()).values())
        with closing(LoadedModel(fp32)) as model:
            answered = [pair for pair in zip(requests, _ask(model, requests), strict=True) if any(pair[1].values())]
            # A broken tower's rows would spoil the decoder's calibration too.
            tower_works = any("images" in request for request, _ in answered)
            return cls(*model.graph_inputs(calibration_requests(with_images=tower_works)), answered)

    def compare(self, folder: ModelFolder, *, with_images: bool) -> Fidelity | None:
        """None if fp32 answered no question, as under a short length limit."""
        asked = [pair for pair in self.answered if with_images or "images" not in pair[0]]
        if not asked:
            return None
        with closing(LoadedModel(folder)) as model:
            answers = _ask(model, [request for request, _ in asked])

        def measure(*kinds: bool) -> drift.Drift:
            chosen = [index for index, (request, _) in enumerate(asked) if ("images" in request) in kinds]
            return drift.between((answers[index] for index in chosen), (asked[index][1] for index in chosen))

        whole, means = measure(False, True), {"text": measure(False).mean, "pictures": measure(True).mean}
        # Random weights have no answers worth keeping, and must stay as fast as real ones for the benchmarks.
        is_random = folder.metadata.stand_in and folder.metadata.model_name.endswith("-random")
        too_far = {kind: mean for kind, mean in means.items() if mean > MOST_MEAN_DRIFT and not is_random}
        return Fidelity(DriftRecord(whole.questions, whole.mean, whole.worst, whole.flipped), too_far)


def _ask(model: LoadedModel, requests: Sequence[Request]) -> list[Probabilities]:
    answers = []
    with Progress(len(requests), "requests") as progress:
        for request in requests:
            try:
                answers.append(drift.probabilities(model.respond(request)))
            except D3Error:
                if "images" not in request:  # a tower that fails still leaves a model for text
                    raise
                answers.append({name: {} for name in request["questions"]})
            progress.show(len(answers))
    return answers
