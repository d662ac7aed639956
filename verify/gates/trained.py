"""The trained stand-in answers Banking77 messages as the model that it was made from does."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from banking77 import DATA_FILE, Banking77
from make_stand_in import cached_stand_in
from trained_stand_in import ORIGINALS, original_model
from verify.cases import Request
from verify.checks import FULL_SIZE_TOLERANCE, CannotRun, Check, Probabilities, require, within
from verify.workbench import Workbench, engine_answers

MESSAGES = 10


def run(bench: Workbench, name: str = "trained") -> Iterator[Check]:
    requests = Banking77(bench.data_file(DATA_FILE)).requests(MESSAGES)
    cases = {f"message {index}": request for index, request in enumerate(requests)}
    original = open_original(name, "float32")
    with bench.engine(cached_stand_in(name)) as engine:
        answers = engine_answers(engine, cases)
    expected = {case: original(request) for case, request in cases.items()}
    yield within("against the original model", answers, expected, FULL_SIZE_TOLERANCE)


def fetch_original(name: str) -> Path:
    require("torch", "transformers")
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        return original_model(name)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        raise CannotRun(f"cannot fetch {ORIGINALS[name]}-Instruct ({type(error).__name__})") from error


def open_original(name: str, dtype: str) -> Callable[[Request], Probabilities]:
    """SmolLM2 itself on the stand-in's token ids, a question at a time. `NAME@MODE` gives it a prefix mask."""
    base_name, _, mode = name.partition("@")
    source = fetch_original(base_name)
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    from d3_reference import load_tokenizer
    from d3_reference.model import build_prefix_mask, encode_and_split
    from d3_reference.prompts import options_of, render, render_state

    logging.disable_progress_bar()
    checkpoint = cached_stand_in(name)
    decision = json.loads((checkpoint / "decision_config.json").read_bytes())
    tokenizer = load_tokenizer(checkpoint)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=getattr(torch, dtype))
    # The readout is in fp32, as the vendor's is: logits rounded to bf16 would make the baseline easier to meet.
    readout = model.get_output_embeddings().weight[decision["token_ids"]].float()

    @torch.inference_mode()
    def answer(request: Request) -> Probabilities:
        answers = {}
        for key, question in request["questions"].items():
            text = render(request["state"], question, decision["codes"])
            ids, split = encode_and_split(tokenizer, text, len(render_state(request["state"])))
            mask = build_prefix_mask(mode, torch.ones(1, len(ids), dtype=bool), torch.tensor([split])) if mode else None
            hidden = model.model(torch.tensor([ids]), attention_mask=mask, use_cache=False).last_hidden_state[0, -1]
            options = options_of(question)
            logits = readout[: len(options)] @ hidden.float()
            answers[key] = dict(zip(options, logits.double().softmax(0).tolist(), strict=True))
        return answers

    return answer
