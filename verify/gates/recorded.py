"""Requests get the token ids and counts that the vendor's runtime recorded."""

import json
from collections.abc import Iterator
from typing import Any

from verify.cases import Request
from verify.checks import Check, all_equal
from verify.media_cases import picture
from verify.workbench import Workbench


def run(bench: Workbench) -> Iterator[Check]:
    cases = json.loads(bench.data_file("d3/token-ids.json").read_bytes())["cases"]
    names = [case["name"] for case in cases]
    requests = [_request(case) for case in cases]
    expected = [{name: prompt["input_ids"] for name, prompt in case["expected"].items()} for case in cases]
    with bench.engine("qwen") as engine:
        ids = [engine.token_ids(**request) for request in requests]
        counts = [engine.system_one(**request)["usage"]["input_tokens"] for request in requests]
    yield all_equal("token ids", ids, expected, names, "requests")
    yield all_equal("input_tokens", counts, [case["input_tokens"] for case in cases], names, "requests")
    with bench.loaded("qwen") as model:
        grids = [[[1, *item.grid] for item in model.prepare(request).pictures] for request in requests]
    recorded_grids = [[image["grid_thw"] for image in case.get("images") or ()] for case in cases]
    yield all_equal("grids", grids, recorded_grids, names, "requests")
    references = [bench.reference("qwen").token_ids(**request) for request in requests]
    yield all_equal("the reference's token ids", references, expected, names, "requests")
    yield from _compare_state_blocks(bench)


def _compare_state_blocks(bench: Workbench) -> Iterator[Check]:
    record = json.loads(bench.data_file("d3/state-blocks.json").read_bytes())
    fields = ("state_block_ids", "question_block_opening_ids", "input_tokens")
    actual, expected = [], []
    with bench.loaded("qwen-prefix-bidir") as model:
        for case in record["cases"]:
            request = {"state": case["state"], "questions": record["questions"]}
            prepared, opening_length = model.prepare(request), len(case[fields[1]])
            (opening,) = {tuple(prompt.tokens[:opening_length].tolist()) for prompt in prepared.prompts()}
            actual.append([prepared.state.tokens.tolist(), [*opening], model.respond(request)["usage"]["input_tokens"]])
            expected.append([case[field] for field in fields])
    yield all_equal("state blocks", actual, expected, [case["name"] for case in record["cases"]], "states")


def _request(case: dict[str, Any]) -> Request:
    """Only the images' sizes are on record, and only they bear on the token ids."""
    images = [picture(**image["stand_in_size"], seed=0) for image in case.get("images") or ()]
    return {"state": case["state"], "questions": case["questions"], "images": images}
