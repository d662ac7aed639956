"""Requests with images and videos get the reference's probabilities, and the tower gives the reference's rows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from d3_export.convert import USUAL_BUCKETS
from verify.cases import Request
from verify.checks import SMALL_TOLERANCE, Check, probabilities_of, verdict, within
from verify.gates.buckets import answers_in_buckets
from verify.media_cases import vision_cases
from verify.workbench import Workbench, engine_answers, golden, open_reference, reference_answers

if TYPE_CHECKING:
    from d3_reference import Reference

MODELS = ("grouped", "grouped-causal", "real-heads", "prefix-bidir", "prefix-causal")
ROW_TOLERANCE = 1e-5  # as a share of the rows' typical size


def run(bench: Workbench) -> Iterator[Check]:
    cases = vision_cases()
    for model in MODELS:
        with bench.engine(model) as engine:
            ways = {model: engine_answers(engine, cases)}
            ways[f"{model}, from the cache"] = engine_answers(engine, cases)
        with bench.engine(model) as engine:
            together = map(probabilities_of, engine.system_one_many(cases.values()))
            ways[f"{model}, system_one_many"] = dict(zip(cases, together, strict=True))
        name = f"{model}, buckets"
        ways[name], choice = answers_in_buckets(bench, name, model, cases, USUAL_BUCKETS[0])
        yield choice
        yield from bench.against_both(f"vision {model}", ways, model, cases)

    for model in MODELS:
        reference = bench.reference(model)
        requests = [cases["1,200 patches"], cases["image and video"]]
        gap = max(row_gap(tower_rows(bench, model, request), reference, request) for request in requests)
        yield verdict(f"{model}, the tower's rows", gap <= ROW_TOLERANCE, f"gap {gap:.1e} of {ROW_TOLERANCE:.0e}")
    once = open_reference(bench.checkpoint(MODELS[0]), encode_once=True).system_one_many(cases.values())
    answers = dict(zip(cases, once, strict=True))
    yield within("the reference with encode_once", answers, golden(f"vision {MODELS[0]}"), SMALL_TOLERANCE)


def make_golden(bench: Workbench) -> dict[str, Any]:
    return {f"vision {model}": reference_answers(bench.reference(model), vision_cases()) for model in MODELS}


def tower_rows(bench: Workbench, model: str, request: Request) -> np.ndarray:
    with bench.loaded(model) as loaded:
        rows, (order,) = loaded._vision.encode([loaded.prepare(request).pictures])
    return rows[order]


def row_gap(rows: np.ndarray, reference: Reference, request: Request) -> float:
    """The root mean square of the difference, over that of the rows."""
    media = next(iter(reference.prompts(**request).values())).media
    gap = np.linalg.norm(rows - reference.tower_rows(media).numpy()) / np.linalg.norm(rows)
    return float(np.nan_to_num(gap, nan=np.inf))
