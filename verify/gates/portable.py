"""The portable graphs are standard ONNX, and other runtimes give the reference's probabilities with them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

from d3_decide.inspection.reading import checker_fault
from verify.cases import Cases
from verify.checks import FULL_SIZE_TOLERANCE, Answers, CannotRun, Check, verdict, within
from verify.media_cases import vision_cases
from verify.runtimes import OLD_ONNXRUNTIME, OPENVINO, WEB, running_in
from verify.workbench import Workbench, engine_answers, quiet_engine, reference_answers

HIGHEST_OPSET = 18


def run(bench: Workbench) -> Iterator[Check]:
    folder = bench.exported(bench.checkpoint("tiny"), "onnx-portable", [448])
    yield from standard_graphs("tiny", folder)
    text, image = (vision_cases()[name] for name in ("no media", "1 image"))
    cases = {"text": text, "image": text | {"images": image["images"]}}
    expected = reference_answers(bench.reference("tiny"), cases)
    yield from in_runtimes(bench, "tiny", folder, cases, expected, (OLD_ONNXRUNTIME, OPENVINO, WEB))


def standard_graphs(name: str, folder: Path) -> Iterator[Check]:
    for path in sorted(folder.glob("*.onnx")):
        model = onnx.load(path, load_external_data=False)
        opsets = {opset.domain: opset.version for opset in model.opset_import}
        domains = {*opsets, *(node.domain for node in model.graph.node)}
        fault = checker_fault(path)
        is_standard = domains == {""} and opsets[""] <= HIGHEST_OPSET and not model.functions
        yield verdict(f"{name}, {path.name}", is_standard and not fault, fault or f"full checker; opsets {opsets}")


def in_runtimes(
    bench: Workbench, name: str, folder: Path, cases: Cases, expected: Answers, runtimes: Sequence[str]
) -> Iterator[Check]:
    for runtime in runtimes:
        try:
            with running_in(runtime, bench.runtimes), quiet_engine(folder) as engine:
                yield within(f"{name}, {runtime}", engine_answers(engine, cases), expected, FULL_SIZE_TOLERANCE)
        except CannotRun as reason:
            yield Check(f"{name}, {runtime}", "skipped", str(reason))
