"""What a fit reads of a prompt is what transformers has there, from the CPU's kernel set and from CUDA's."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from d3_decide.folder import ModelFolder
from d3_decide.inference.model import LoadedModel
from d3_decide.inference.questions import RECORD
from verify.checks import Check, verdict
from verify.gates.cuda import placement_of
from verify.models import TINY_VOCABULARY
from verify.workbench import Workbench

TOLERANCE = 1e-4  # of the largest value
QUESTIONS = {
    "late": {"type": "noul", "instructions": "Is it late?"},
    "team": {"type": "choice", "criteria": {"billing": "Charges " * 40, "returns": None}},
}


def run(bench: Workbench) -> Iterator[Check]:
    picture = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    requests = [{"state": "Late again. " * 90}, {"state": "x"}, {"state": "Broken.", "images": [picture]}]
    recording = {name: question | {"x_fit": RECORD} for name, question in QUESTIONS.items()}
    for name in TINY_VOCABULARY:
        expected = np.array([row for request in requests for row in _in_reference(bench.reference(name), request)])
        folder = ModelFolder.open(bench.converted(bench.checkpoint(name)))
        for kernels, placement in (("CPU", None), ("CUDA", placement_of(bench))):
            with closing(LoadedModel(folder, placement=placement)) as model:
                prepared = [model.prepare(request | {"questions": recording}) for request in requests]
                # By the third call, a state-once model has every state in its cache.
                responses = [response for _ in range(3) for response in model.run(prepared)[0]]
            found = np.array([answer[RECORD][1] for response in responses for answer in response["answers"].values()])
            gap = np.abs(found.reshape(3, *expected.shape) - expected).max() / np.abs(expected).max()
            yield verdict(f"{name}, {kernels} kernels", gap <= TOLERANCE, f"gap {gap:.1e} of {TOLERANCE:.0e}")


def _in_reference(reference: Any, request: dict[str, Any]) -> Iterator[Any]:
    network, seen = reference.model.language_model, []
    with (
        network.layers[-1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 1:].mean(0))),
        network.norm.register_forward_hook(lambda _, inputs, output: seen.append(output[0, -1])),
    ):
        for prompt in reference.prompts(**request, questions=QUESTIONS).values():
            reference.logits([prompt])
            yield np.concatenate(seen[-2:])
