"""In each state-once mode, an answer is the reference's, and depends on neither the state cache nor its neighbours."""

from collections.abc import Iterator
from contextlib import closing

from d3_decide.folder import ModelFolder
from d3_decide.inference.model import LoadedModel
from d3_decide.runtime.session import Placement
from d3_decide.settings import Settings
from verify.cases import Cases, state_once_cases
from verify.checks import FULL_SIZE_TOLERANCE, SMALL_TOLERANCE, Answers, Check, probabilities_of, within
from verify.gates.cuda import placement_of
from verify.gates.int8_drift import int8_engine
from verify.media_cases import vision_cases
from verify.models import TINY_VOCABULARY
from verify.workbench import Workbench, golden, reference_answers

MODELS = [name for name, model in TINY_VOCABULARY.items() if model.mode.is_state_once]
NEIGHBOR_TOLERANCES = {"fp32": 1e-6, "int8": 0.0}


def run(bench: Workbench) -> Iterator[Check]:
    cases, cuda_tolerance = _build_cases(), FULL_SIZE_TOLERANCE if bench.device == "cuda" else SMALL_TOLERANCE
    for name in MODELS:
        checkpoint, expected = bench.checkpoint(name), golden(f"state once {name}")
        fp32 = ModelFolder.open(bench.converted(checkpoint))
        with int8_engine(bench, checkpoint) as engine:
            directories = {"fp32": fp32, "int8": engine.folder}
        for precision, directory in directories.items():
            (_, uncached), *others = _answer_in_each_way(directory, None, cases).items()
            if precision == "fp32":
                yield from bench.against_both(f"state once {name}", {name: uncached}, name, cases)
            for way, answers in others:
                yield within(f"{name}, {precision}, {way}", answers, uncached, NEIGHBOR_TOLERANCES[precision])
        for way, answers in _answer_in_each_way(fp32, placement_of(bench), cases).items():
            yield within(f"{name}, CUDA kernels, {way}", answers, expected, cuda_tolerance)


def make_golden(bench: Workbench) -> dict[str, Answers]:
    return {f"state once {name}": reference_answers(bench.reference(name), _build_cases()) for name in MODELS}


def _build_cases() -> Cases:
    return state_once_cases() | {name: vision_cases()[name] for name in ("1 image", "video")}


def _answer_in_each_way(directory: ModelFolder, placement: Placement | None, cases: Cases) -> dict[str, Answers]:
    with closing(LoadedModel(directory, Settings(state_cache_bytes=0), placement)) as model:
        responses, _ = model.run([model.prepare(request) for request in cases.values()])
        ways = {"one call with no cache": dict(zip(cases, map(probabilities_of, responses), strict=True))}
    with closing(LoadedModel(directory, placement=placement)) as model:
        for way in ("cold cache", "warm cache"):
            ways[way] = {name: probabilities_of(model.respond(request)) for name, request in cases.items()}
        ways["each question alone"] = {
            name: {
                key: probabilities_of(model.respond(request | {"questions": {key: question}}))[key]
                for key, question in request["questions"].items()
            }
            for name, request in cases.items()
        }
    return ways
