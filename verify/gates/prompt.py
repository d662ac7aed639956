"""Seeded requests get the reference's token ids, with the real vocabulary."""

from collections.abc import Iterator
from typing import Any

from verify.cases import awkward_requests
from verify.checks import Check, all_equal, block_digests
from verify.workbench import Workbench, golden


def run(bench: Workbench) -> Iterator[Check]:
    requests = awkward_requests()
    with bench.engine("qwen") as engine:
        ids = [engine.token_ids(**request) for request in requests]
    blocks = block_digests(ids)
    yield all_equal("golden", blocks, golden("prompt"), range(len(blocks)), "blocks of 100 requests")
    yield all_equal("live", ids, _expected(bench), requests, "requests")
    with bench.loaded("qwen-prefix-bidir") as model:
        splits = [model.prepare(request).state_tokens for request in requests]
    prompts = (bench.reference("qwen").prompts(**request) for request in requests)
    yield all_equal(
        "state blocks, live", splits, [next(iter(own.values())).state_length for own in prompts], requests, "splits"
    )


def make_golden(bench: Workbench) -> dict[str, Any]:
    return {"prompt": block_digests(_expected(bench))}


def _expected(bench: Workbench) -> list[dict[str, list[int]]]:
    return [bench.reference("qwen").token_ids(**request) for request in awkward_requests()]
