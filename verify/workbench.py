"""What the gates work with: the options, and checkpoints, engines and references that are made once a run."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import closing, redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from d3_decide import D3Engine, export_model
from d3_decide.folder import METADATA_FILE, ModelFolder
from d3_decide.inference.model import LoadedModel
from d3_decide.metadata import Metadata
from d3_export.convert import USUAL_BUCKETS, convert
from verify.cases import Cases
from verify.checks import SMALL_TOLERANCE, Answers, CannotRun, Check, probabilities_of, require, within
from verify.models import write_small

if TYPE_CHECKING:
    from d3_reference import Reference

ROOT = Path(__file__).resolve().parents[1]
GOLDEN_FILE = ROOT / "artifacts" / "golden.json"


@dataclass
class Workbench:
    scratch: Path
    data: Path | None = None
    other_python: Path | None = None
    real_size: str | None = None
    device: str = "cpu"
    runtimes: Path | None = None
    _references: dict[str, Reference] = field(default_factory=dict)

    def checkpoint(self, name: str) -> Path:
        path = self.scratch / "checkpoints" / name
        if not path.exists():
            write_small(name, path)
        return path

    def converted(self, checkpoint: Path, precision: str = "fp32") -> Path:
        """Never taken from an earlier run, as the converter is under test too."""
        path = self.scratch / "converted" / precision / checkpoint.name
        if not (path / METADATA_FILE).exists():
            path.mkdir(parents=True, exist_ok=True)
            written = convert(checkpoint, path, precision=precision, seq_lens=USUAL_BUCKETS)
            ModelFolder(path, Metadata.parse(written)).save()
        return path

    def engine(self, model: str | Path, **options: Any) -> D3Engine:
        """A new engine on a small stand-in, given by name, or on any checkpoint folder."""
        folder = self.converted(self.checkpoint(model) if isinstance(model, str) else model)
        return quiet_engine(folder, **options)

    def exported(self, checkpoint: Path, format: str, lengths: Sequence[int]) -> Path:
        with redirect_stderr(io.StringIO()):
            return export_model(checkpoint, self.scratch / format / checkpoint.name, format=format, seq_len=lengths)

    def loaded(self, name: str) -> closing[LoadedModel]:
        """What an engine holds, for gates that look at the steps before the answer."""
        return closing(LoadedModel(ModelFolder.open(self.converted(self.checkpoint(name)))))

    def reference(self, name: str) -> Reference:
        if name not in self._references:
            self._references[name] = open_reference(self.checkpoint(name))
        return self._references[name]

    def data_file(self, name: str) -> Path:
        if self.data is None:
            raise CannotRun(f"needs --data, a folder that holds {name}")
        return self.data / name

    def against_both(
        self, label: str, ways: dict[str, Answers], model: str, cases: Cases, **options: Any
    ) -> Iterator[Check]:
        """Compares each way of answering with the golden answers under `label`, then with the reference's."""
        for way, answers in ways.items():
            yield within(f"{way}, golden", answers, golden(label), SMALL_TOLERANCE)
        try:
            live = reference_answers(self.reference(model), cases, **options)
        except CannotRun as reason:
            yield Check(f"{label}, live", "skipped", str(reason))
            return
        for way, answers in ways.items():
            yield within(f"{way}, live", answers, live, SMALL_TOLERANCE)


def quiet_engine(folder: Path, **options: Any) -> D3Engine:
    with redirect_stderr(io.StringIO()):  # every load would repeat that this is a stand-in
        return D3Engine(folder, **options)


def open_reference(checkpoint: Path, **options: Any) -> Reference:
    require("torch", "transformers")
    from transformers.utils import logging

    from d3_reference import Reference

    logging.set_verbosity_error()  # it recommends kernels that only exist for GPUs
    return Reference(checkpoint, **options)


def golden(label: str) -> Any:
    return json.loads(GOLDEN_FILE.read_bytes())[label]


def engine_answers(engine: D3Engine, cases: Cases) -> Answers:
    return {name: probabilities_of(engine.system_one(**request)) for name, request in cases.items()}


def reference_answers(reference: Reference, cases: Cases, **options: Any) -> Answers:
    return {name: reference.system_one(**request, **options) for name, request in cases.items()}
