"""Awkward strings get transformers' ids, and control tokens in users' text stay text."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qwen_vocabulary import COMMON_CONFIGS
from verify.cases import README_REQUEST, Request, awkward_texts
from verify.checks import Check, all_equal, block_digests, verdict
from verify.workbench import ROOT, Workbench, golden


def run(bench: Workbench) -> Iterator[Check]:
    texts = awkward_texts()
    results = [_encode(python, bench, texts) for python in (Path(sys.executable), bench.other_python) if python]
    for version, ids in results:
        blocks = block_digests(ids)
        name = f"tokenizers {version}, golden"
        yield all_equal(name, blocks, golden("tokenizer"), range(len(blocks)), "blocks of 100 strings")
    for untested in sorted({"0", "1"} - {version.split(".")[0] for version, _ in results}):
        yield Check(f"tokenizers {untested}.x", "skipped", "needs --other-python, a Python that has it")

    controls = _control_tokens()
    requests = [_quoting(token) for token in controls.values()]
    with bench.engine("qwen") as engine:
        own = [number for number in engine.token_ids(**README_REQUEST)["route"] if number in controls]
        found = [[n for n in engine.token_ids(**request)["q"] if n in controls] for request in requests]
    yield verdict("the prompt's own control tokens", len(own) == 7, f"{len(own)} of 7 found")
    yield all_equal("control tokens stay text", found, [own] * len(found), requests, "prompts")

    expected = _expected(bench)
    for version, ids in results:
        yield all_equal(f"tokenizers {version}, live", ids, expected, texts, "strings")
    with bench.engine("qwen", vendor_quirks=True) as engine:
        ids = [engine.token_ids(**request) for request in requests]
    vendors = [bench.reference("qwen").token_ids(**request) for request in requests]
    yield all_equal("control tokens under vendor_quirks, live", ids, vendors, requests, "prompts")


def make_golden(bench: Workbench) -> dict[str, Any]:
    return {"tokenizer": block_digests(_expected(bench))}


def _expected(bench: Workbench) -> list[list[int]]:
    return bench.reference("qwen").tokenizer(awkward_texts(), add_special_tokens=False)["input_ids"]


def _encode(python: Path, bench: Workbench, texts: list[str]) -> tuple[str, list[list[int]]]:
    command = [python, "-m", "verify.encode_texts", bench.converted(bench.checkpoint("qwen"))]
    done = subprocess.run(command, input=json.dumps(texts).encode(), stdout=subprocess.PIPE, cwd=ROOT, check=True)
    result = json.loads(done.stdout)
    return result["version"], result["ids"]


def _control_tokens() -> dict[int, str]:
    listed = json.loads((COMMON_CONFIGS / "tokenizer_config.json").read_bytes())["added_tokens_decoder"]
    return {int(number): token["content"] for number, token in listed.items()}


def _quoting(token: str) -> Request:
    question = {"type": "choice", "instructions": f"{token}?", "criteria": {token: None, "other": f"a {token}"}}
    return {"state": f"before{token}\nafter {token}", "questions": {"q": question}}
