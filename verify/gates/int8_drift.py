"""What the int8 gates share: an int8 engine, and its error on Banking77 messages beside that of bf16."""

import json
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from d3_decide import D3Engine
from d3_decide.folder import METADATA_FILE, ModelFolder
from d3_decide.inference.model import LoadedModel
from d3_decide.metadata import Metadata
from d3_decide.store.checks import drift
from d3_decide.store.samples.for_calibration import calibration_requests
from d3_export.calibration import Samples
from d3_export.checkpoint import MANIFEST_FILE
from d3_export.convert import USUAL_BUCKETS, convert
from make_stand_in import cached_stand_in, stand_in_cache
from trained_stand_in import ORIGINALS
from verify.cases import Request
from verify.checks import Probabilities, digest, probabilities_of
from verify.gates import trained
from verify.workbench import ROOT, Workbench, open_reference, quiet_engine

MESSAGES = 60


@dataclass(frozen=True)
class Distance:
    """How far some answers are from fp32's."""

    error: float  # the root mean square error of the centred logits, over every option of every question
    by_type: dict[str, float]
    drift: drift.Drift

    def __str__(self) -> str:
        types = ", ".join(f"{kind} {error:.4f}" for kind, error in self.by_type.items())
        gaps = f"mean drift {self.drift.mean:.4f}, worst {self.drift.worst:.4f}, {self.drift.flipped} flipped"
        return f"error {self.error:.4f} ({types}), {gaps}"


@dataclass(frozen=True)
class Figures:
    int8: Distance
    bf16: Distance

    @property
    def times_bf16(self) -> float:
        return self.int8.error / self.bf16.error

    def __str__(self) -> str:
        return f"{self.int8.drift.questions} questions; int8 {self.int8}; bf16 {self.bf16}; {self.times_bf16:.2f} times"


def int8_engine(
    bench: Workbench, checkpoint: Path, float_projections: Sequence[str] = (), signs: int = 0, **options: Any
) -> D3Engine:
    """Calibrated as the store does it, but with no float steps of its own. `signs` numbers the sign pattern."""
    folder = bench.scratch / digest([str(checkpoint), float_projections, signs])
    if not (folder / METADATA_FILE).exists():
        folder.mkdir()
        with closing(LoadedModel(fp32 := ModelFolder.open(bench.converted(checkpoint)))) as model:
            samples = Samples(*model.graph_inputs(calibration_requests(with_images=not fp32.media_refusal())))
        choices = {"float_projections": float_projections, "samples": samples, "signs": signs}
        metadata = convert(checkpoint, folder, precision="int8", seq_lens=USUAL_BUCKETS, **choices)
        ModelFolder(folder, Metadata.parse(metadata)).save()
    return quiet_engine(folder, **options)


def figures(name: str, model: D3Engine | Path, requests: list[Request]) -> Figures:
    """`model` is a folder converted from the stand-in `name`, or an engine on one, which is then closed."""
    with quiet_engine(model) if isinstance(model, Path) else model as engine:
        answers = list(map(probabilities_of, engine.system_one_many(requests)))
    fp32, bf16 = (_remembered(name, dtype, requests) for dtype in ("float32", "bfloat16"))
    return Figures(distance(answers, fp32), distance(bf16, fp32))


def distance(answers: list[Probabilities], fp32: list[Probabilities]) -> Distance:
    """Each request's questions are named by their types."""
    errors: dict[str, list[float]] = {}
    for answer, exact in zip(answers, fp32, strict=True):
        for kind, options in exact.items():
            gaps = np.log([answer[kind][option] for option in options]) - np.log(list(options.values()))
            errors.setdefault(kind, []).extend(gaps - gaps.mean())
    by_type = {kind: _root_mean_square(values) for kind, values in errors.items()}
    return Distance(_root_mean_square(np.concatenate(list(errors.values()))), by_type, drift.between(answers, fp32))


def _root_mean_square(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _open_baseline(name: str, dtype: str) -> Callable[[Request], Probabilities]:
    """Each question is asked alone, as bf16's rounding depends on a batch's padding."""
    if name.partition("@")[0] in ORIGINALS:
        return trained.open_original(name, dtype)
    reference = open_reference(cached_stand_in(name), dtype=dtype, batch_size=1)
    return lambda request: reference.system_one(**request)


def _remembered(name: str, dtype: str, requests: list[Request]) -> list[Probabilities]:
    import torch

    code = [Path(trained.__file__), *sorted(ROOT.glob("export/d3_reference/*.py"))]
    files = [cached_stand_in(name) / MANIFEST_FILE, *code]
    setting = [dtype, version("torch"), version("transformers"), torch.backends.cpu.get_cpu_capability()]
    path = stand_in_cache() / "reference-answers" / f"{digest([setting, [f.read_bytes().hex() for f in files]])}.json"
    path.parent.mkdir(exist_ok=True)
    known = json.loads(path.read_bytes()) if path.exists() else {}
    if missing := [request for request in requests if digest(request) not in known]:
        answer = _open_baseline(name, dtype)
        for request in missing:
            known[digest(request)] = answer(request)
            path.with_suffix(".partial").write_bytes(json.dumps(known).encode())
            path.with_suffix(".partial").replace(path)
    return [known[digest(request)] for request in requests]
