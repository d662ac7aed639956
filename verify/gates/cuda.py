"""The CUDA kernel set gives the reference's probabilities: on a GPU under --device cuda, else on the CPU provider."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from d3_decide.folder import ModelFolder
from d3_decide.inference.model import LoadedModel
from d3_decide.runtime.devices import choose_placement
from d3_decide.runtime.session import CPU, CUDA, Placement, ort
from d3_decide.settings import Settings
from verify.cases import Cases, decoder_cases
from verify.checks import (
    FULL_SIZE_TOLERANCE,
    LOW_PRECISION_TOLERANCE,
    SMALL_TOLERANCE,
    Answers,
    Check,
    probabilities_of,
    verdict,
    within,
)
from verify.gates.vision import MODELS as VISION_MODELS
from verify.media_cases import vision_cases
from verify.models import TINY_VOCABULARY
from verify.workbench import Workbench, golden


def run(bench: Workbench) -> Iterator[Check]:
    tolerance = FULL_SIZE_TOLERANCE if bench.device == "cuda" else SMALL_TOLERANCE
    for gate, models, cases in (
        ("decoder", TINY_VOCABULARY, decoder_cases()),
        ("vision", VISION_MODELS, vision_cases()),
    ):
        for model in models:
            name = f"{gate} {model}"
            yield from compare(bench, name, bench.checkpoint(model), cases, golden(name), tolerance)


def placement_of(bench: Workbench) -> Placement:
    if bench.device == "cuda":
        return choose_placement(Settings(device="cuda"))
    return Placement([(CPU, {})], 2, uses_cuda_kernels=True)


def compare(
    bench: Workbench, name: str, checkpoint: Path, cases: Cases, expected: Answers, tolerance: float
) -> Iterator[Check]:
    on_gpu, placement = bench.device == "cuda", placement_of(bench)
    limits = {"fp32": tolerance} | ({"fp16": LOW_PRECISION_TOLERANCE} if on_gpu else {})
    for precision, limit in limits.items():
        folder = ModelFolder.open(bench.converted(checkpoint, precision))
        with closing(LoadedModel(folder, placement=placement)) as model, ThreadPoolExecutor(4) as pool:
            # On a GPU the first round captures its shapes, and the second replays them from several threads.
            for way, apply in (("in turn", map), ("from threads", pool.map))[: 1 + on_gpu]:
                answers = dict(zip(cases, map(probabilities_of, apply(model.respond, cases.values())), strict=True))
                yield within(f"{name}, {precision}, {way}", answers, expected, limit)
        if on_gpu:
            left = _nodes_left_on_the_cpu(folder, placement)
            yield verdict(f"{name}, {precision}, nodes on the CPU", not left, ", ".join(left) or "none")


def _nodes_left_on_the_cpu(folder: ModelFolder, placement: Placement) -> list[str]:
    options, left = ort.SessionOptions(), []
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for graph in (*folder.graphs("decoder", "cuda"), *folder.graphs("vision", "cuda")):
        session = ort.InferenceSession(folder.path / graph.file, options, providers=placement.providers)
        parts = session.get_provider_graph_assignment_info()
        left += [node.name for part in parts if part.ep_name != CUDA for node in part.get_nodes()]
    return left
