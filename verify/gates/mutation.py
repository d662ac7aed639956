"""The decoder and vision gates can fail: any one broken term opens a gap far wider than their tolerance.

The terms are broken in the reference, which opens the same gap as breaking them in the product would.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from verify.cases import Request, decoder_cases
from verify.checks import SMALL_TOLERANCE, Check, require, verdict, worst_gap
from verify.gates.vision import ROW_TOLERANCE, row_gap, tower_rows
from verify.media_cases import image_and_video
from verify.workbench import Workbench, engine_answers, reference_answers

if TYPE_CHECKING:
    from d3_reference import Reference
    from verify.mutations import Mutation

MODELS = ("grouped", "grouped-causal")
PREFIX_MODELS = ("prefix-bidir", "prefix-causal")  # their other terms are those of MODELS
MARGIN = 10


def run(bench: Workbench) -> Iterator[Check]:
    require("torch", "transformers")
    from verify.mutations import list_mask_mutations, mutations
    from verify.vision_mutations import FAINT, vision_mutations

    for model in MODELS:
        reference = bench.reference(model)
        yield from _caught(model, reference, mutations(reference), _answer_gap(bench, model, decoder_cases()["readme"]))
    for model in PREFIX_MODELS:
        reference, gap = bench.reference(model), _answer_gap(bench, model, decoder_cases()["readme"])
        yield from _caught(model, reference, list_mask_mutations(reference.attention_mode), gap)
    model, request = MODELS[0], image_and_video()
    reference = bench.reference(model)
    yield from _caught("vision", reference, vision_mutations(reference), _answer_gap(bench, model, request))
    gap = partial(row_gap, tower_rows(bench, model, request), reference, request)
    yield from _caught("the tower's rows", reference, FAINT.items(), gap, ROW_TOLERANCE)


def _answer_gap(bench: Workbench, model: str, request: Request) -> Callable[[], float]:
    cases = {"request": request}
    with bench.engine(model) as engine:
        answers = engine_answers(engine, cases)
    return lambda: worst_gap(answers, reference_answers(bench.reference(model), cases))[0]


def _caught(
    label: str,
    reference: Reference,
    mutations: Iterable[tuple[str, Mutation]],
    measure: Callable[[], float],
    tolerance: float = SMALL_TOLERANCE,
) -> Iterator[Check]:
    from verify.mutations import HARMLESS

    gaps = {}
    for name, mutate in [*mutations, ("control", HARMLESS)]:
        with ExitStack() as undo:
            mutate(reference, undo)
            gaps[name] = measure()
    control = gaps.pop("control")  # it ran last, so it also shows that every mutation was undone
    yield verdict(f"{label}, nothing broken", control <= tolerance, f"gap {control:.1e}")
    missed = [name for name, gap in gaps.items() if gap <= MARGIN * tolerance]
    least = min(gaps, key=gaps.__getitem__)
    detail = f"{len(gaps) - len(missed)} of {len(gaps)} caught, least gap {gaps[least]:.1e} ({least})"
    yield verdict(label, not missed, detail + "".join(f"; missed: {name}" for name in missed))
