"""Checking an installed model again: every file's digest, then the test vectors."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

from d3_decide.errors import ModelError
from d3_decide.folder import ModelFolder
from d3_decide.inference.model import LoadedModel
from d3_decide.messages import STAND_IN
from d3_decide.metadata import DriftRecord
from d3_decide.runtime.int8 import activation_bits
from d3_decide.settings import Settings
from d3_decide.store import digests
from d3_decide.store.checks import drift, self_check
from d3_decide.store.local import inventory, origin
from d3_decide.store.local.inventory import Entry


@dataclass
class Audit:
    name: str
    path: str
    model: str
    stand_in: bool
    precision: str
    outcome: Literal["passed", "unchecked", "failed"] = "failed"
    files: int = 0
    file_faults: list[str] = field(default_factory=list)
    vector_faults: list[str] = field(default_factory=list)
    largest_gaps: dict[str, float] = field(default_factory=dict)  # by vector
    unchecked_because: str | None = None
    media_refusal: str | None = None
    int8_activation_bits: int | None = None
    drift: DriftRecord | None = None  # as measured when it was converted
    advice: str | None = None


def run(entry: Entry, settings: Settings) -> Audit:
    if (metadata := entry.metadata) is None:
        repair = f"\n{inventory.repair(entry)}" if entry.state in inventory.LEFTOVER_STATES else ""
        raise ModelError(f"cannot check {entry.name}: {entry.problem}{repair}")
    audit = Audit(entry.name, str(entry.path), metadata.model_name, metadata.stand_in, metadata.precision)
    audit.drift, audit.advice = metadata.check.drift, inventory.advice(entry)
    audit.files = len(metadata.files)
    faults = {name: digests.fault(entry.path / name, expected) for name, expected in metadata.files.items()}
    audit.file_faults = [f"{name} {fault}" for name, fault in faults.items() if fault]
    if audit.file_faults:
        return audit
    folder = ModelFolder.open(entry.path)
    audit.media_refusal = folder.media_refusal()
    audit.int8_activation_bits = activation_bits(folder)
    audit.unchecked_because = _why_unchecked(folder)
    if not audit.unchecked_because and metadata.source.size:
        outcome = self_check.run(folder, metadata.source.size, settings=settings)
        audit.vector_faults, audit.largest_gaps = outcome.text_faults + outcome.image_faults, outcome.largest_gaps
        if not outcome.answers:
            audit.unchecked_because = "no test vector fits the export's lengths"
    else:
        audit.vector_faults = _unanswered(folder, settings)
    if not audit.vector_faults:
        audit.outcome = "unchecked" if audit.unchecked_because else "passed"
    return audit


def _why_unchecked(folder: ModelFolder) -> str | None:
    if folder.metadata.stand_in:
        return f"it is a {STAND_IN}"
    if not inventory.published_size(folder.metadata):
        return "it is a fine-tune, and no answers are published for its weights"
    if not origin.pin_of(folder.metadata.source):
        return "it is of another revision than the published answers"
    return None


def _unanswered(folder: ModelFolder, settings: Settings) -> list[str]:
    """With nothing to compare the answers with, it can still be shown that the model loads and gives some."""
    with closing(LoadedModel(folder, settings)) as model:
        return [
            f"{vector.name}, {question}: got no answer"
            for vector in self_check.askable(folder, model)
            if "image" in model.modalities or not vector.request.get("images")
            for question, answer in drift.probabilities(model.respond(vector.request)).items()
            if not answer
        ]
