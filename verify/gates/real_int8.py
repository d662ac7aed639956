"""On real weights, the int8 model that users get is near fp32, and about as near as bf16 is."""

from collections.abc import Iterator

from d3_decide import D3Engine
from d3_decide.store.samples.for_checking import sample_requests
from verify.checks import LOW_PRECISION_TOLERANCE, Check, probabilities_of, require, verdict
from verify.gates.int8_drift import MESSAGES, Figures, distance
from verify.gates.int8_trained import MOST_TIMES_BF16
from verify.gates.real_weights import checkpoint_of
from verify.workbench import Workbench, open_reference


def run(bench: Workbench, messages: int = MESSAGES) -> Iterator[Check]:
    require("torch", "transformers")
    checkpoint = checkpoint_of(bench)
    requests = [
        request | {"questions": {question["type"]: question}}
        for request in sample_requests(with_images=False).values()
        for question in request["questions"].values()
    ][:messages]
    with D3Engine(bench.real_size, precision="int8") as engine:
        int8 = list(map(probabilities_of, engine.system_one_many(requests)))
    fp32, bf16 = (
        open_reference(checkpoint, dtype=dtype, batch_size=1).system_one_many(requests)
        for dtype in ("float32", "bfloat16")
    )
    found = Figures(distance(int8, fp32), distance(bf16, fp32))
    yield Check("kept in float", "measured", ", ".join(engine.folder.metadata.float_projections) or "nothing")
    yield verdict("drift", found.int8.drift.worst <= LOW_PRECISION_TOLERANCE, str(found))
    if not engine.is_stand_in:  # random weights give calibration nothing to work with
        detail = f"{found.times_bf16:.2f} times, of {MOST_TIMES_BF16}"
        yield verdict("error beside bf16's", found.times_bf16 <= MOST_TIMES_BF16, detail)
