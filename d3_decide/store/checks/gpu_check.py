"""A model's first use on a GPU asks the test vectors there and on the CPU, and compares the answers."""

import hashlib
import json
from contextlib import closing, suppress

from d3_decide.errors import DeviceError
from d3_decide.folder import ModelFolder
from d3_decide.inference.model import LoadedModel
from d3_decide.messages import say
from d3_decide.runtime.devices import fall_back, gpu_identity
from d3_decide.runtime.session import Placement, ort
from d3_decide.settings import Settings
from d3_decide.store import published
from d3_decide.store.checks import drift
from d3_decide.store.local.places import home


def load_on_gpu(folder: ModelFolder, settings: Settings, placement: Placement) -> LoadedModel:
    """Under device="auto", a model that is too large for the GPU or fails its check there runs on the CPU."""
    try:
        check_once(folder, placement)
        return LoadedModel(folder, settings, placement)
    except DeviceError as error:
        fault = str(error)
    return LoadedModel(folder, settings, fall_back(settings, placement.threads, fault))


def check_once(folder: ModelFolder, placement: Placement) -> None:
    """A pass is remembered for these files, this kind of GPU and driver, this onnxruntime and its options."""
    kind, number = placement.buffers
    gpu = gpu_identity(number) if kind == "cuda" else None
    setup = json.dumps([folder.metadata.document()["files"], gpu, ort.__version__, placement.providers], default=str)
    stamp = home() / "gpu-checks" / hashlib.sha256(setup.encode()).hexdigest()[:32]
    if stamp.exists():
        return
    say("First use of this model on a GPU: comparing its answers with the CPU's.")
    plain = Settings(intra_op_threads=placement.threads, state_cache_bytes=0)
    requests = [v.request for v in published.vectors() if not (v.request.get("images") and folder.media_refusal())]
    answers = []
    for where in (placement, None):
        with closing(LoadedModel(folder, plain, where)) as model:
            answers.append(model.run([model.prepare(request) for request in requests])[0])
            if where:  # then each alone, twice, as the second run is a replay
                answers[0] += [model.respond(request) for request in requests * 2]
    worst = drift.measure(answers[0], answers[1] * 3).worst
    is_fp32 = folder.metadata.precision == "fp32"
    if worst > (allowed := drift.tolerance(folder.metadata.precision)):
        remedy = "Use device='cpu', and please report this" if is_fp32 else "Use precision='fp32'"
        raise DeviceError(f"the GPU's probabilities differ from the CPU's by {worst:.2g}, past {allowed}. {remedy}.")
    with suppress(OSError):  # with a read-only home, it is checked on every load
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.touch()
