"""Trains a small noncausal model with d3's structure, delta-rule layers included, on Banking77.

1,200 messages cannot teach it English, so it borrows SmolLM2's vocabulary and, narrowed and frozen, its embeddings.
Nor is the answer alone enough of a signal in a few minutes, so each step towards the answer has a loss of its own:
name the message's intent, name each option's intent and code, and attend from the last token to the option that fits.
"""

import json
import random
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, rms_norm
from transformers import Qwen3_5TextConfig, Qwen3_5TextModel
from transformers.utils import logging

from banking77 import Asked, Banking77, Message
from d3_export import safetensors, stand_in
from d3_export.config import CODE_COUNT, FULL, LINEAR
from d3_reference import Reference
from d3_reference.prompts import options_of, render
from trained_stand_in import original_model, write_untrained, write_weights

LEAST_ACCURACY = 0.8  # on held-out messages, among ten options
WIDTH, HEAD = 256, 64
GEOMETRY = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "layer_types": [LINEAR, LINEAR, FULL, LINEAR, LINEAR, FULL, FULL, FULL],
    "head_dim": HEAD,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": HEAD,
    "linear_value_head_dim": HEAD,
    "rope_parameters": stand_in.tiny_config()["text_config"]["rope_parameters"]
    | {"rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
}
MATCHING_LAYER = 5  # intents are known by its input, and its first head finds the option that fits
ABRIDGED_STEPS, WHOLE_STEPS = 360, 200
LEARNING_RATE = 3e-3
SMOOTHING = 0.05  # keeps probabilities away from 0 and 1, where they would show no drift
UNLABELLED = -100  # cross_entropy skips it


@dataclass(frozen=True)
class Example:
    ids: list[int]
    intent: int
    message: range  # its tokens
    names: list[tuple[int, int, int]]  # the token after each named intent, that intent, and its option's index if any
    options: int
    right: int


def write_hybrid(folder: Path, banking77: Path) -> None:
    data, original = Banking77(banking77), original_model("trained")
    embeddings = _narrowed(safetensors.read_header(original / "model.safetensors")["model.embed_tokens.weight"].read())
    config = stand_in.tiny_config(**GEOMETRY, vocab_size=len(embeddings))
    write_untrained(folder, original, config, "noncausal_full_attention")
    torch.manual_seed(0)
    learner = Learner(Qwen3_5TextConfig(**config["text_config"], initializer_range=0.03), embeddings, len(data.intents))
    _train(learner, Lessons(data, folder).batches())
    weights, readout = learner.decoder.state_dict(), learner.readout.weight.detach().numpy()
    write_weights(folder, "banking77-hybrid-stand-in", "BF16", lambda name: weights[name].numpy(), readout)
    _examine(folder, data)


class Lessons:
    def __init__(self, data: Banking77, checkpoint: Path) -> None:
        self.data, self.rng = data, random.Random(0)
        self.tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        self.codes = json.loads((checkpoint / "decision_config.json").read_bytes())["codes"]

    def batches(self) -> Iterator[list[Example]]:
        """First prompts with fewer options and without their fixed text, which cost half as much."""
        for steps, size, whole in ((ABRIDGED_STEPS, 32, False), (WHOLE_STEPS, 16, True)):
            for _ in range(steps // 4):
                pool = sorted((self._example(whole) for _ in range(4 * size)), key=lambda example: len(example.ids))
                yield from self.rng.sample([pool[start : start + size] for start in range(0, len(pool), size)], 4)

    def _example(self, whole: bool) -> Example:
        data, rng = self.data, self.rng
        message = rng.choice(data.training)
        options = rng.choice([rng.randint(2, 10), 10 if whole else 3])
        choice = data.choice(message.intent, options, rng)
        asked = rng.choice([choice, choice, data.yes_or_no(message.intent, rng), data.score(message.intent, rng)])
        state = self._varied(message)
        prompt = render(state, asked.question, self.codes)
        if not whole:
            prompt = prompt[prompt.index("State:") : prompt.rindex("Reply with")] + prompt[prompt.index("</think>") :]
        encoding = self.tokenizer.encode(prompt)
        start = prompt.index("State:\n") + len("State:\n")
        names = []
        for index, name in enumerate(asked.named):
            marked = f": {name}\n" if asked is choice else f"{name}?"
            after = encoding.char_to_token(prompt.rindex(marked) + len(marked) - 1)
            names.append((after, data.intents.index(name), index if asked is choice else UNLABELLED))
        tokens = range(encoding.char_to_token(start), encoding.char_to_token(start + len(state) - 1) + 1)
        count = len(options_of(asked.question))
        return Example(encoding.ids, data.intents.index(message.intent), tokens, names, count, asked.right)

    def _varied(self, message: Message) -> str:
        """Words are dropped and strange ones put in, or the model would learn its few messages by heart."""
        rng = self.rng
        words = [word for word in message.text.split()[:30] if rng.random() > 0.15]
        if not words or rng.random() < 0.08:
            words = message.intent.split()
        for _ in range(rng.randrange(3)):
            words.insert(rng.randint(0, len(words)), rng.choice(rng.choice(self.data.training).text.split()))
        return " ".join(words)


class Learner(nn.Module):
    def __init__(self, config: Qwen3_5TextConfig, embeddings: Tensor, intents: int) -> None:
        super().__init__()
        self.decoder = Qwen3_5TextModel(config)
        self.decoder.embed_tokens = nn.Embedding.from_pretrained(embeddings)
        self.readout = nn.Linear(WIDTH, CODE_COUNT, bias=False)
        self.intent_head, self.code_head = nn.Linear(WIDTH, intents), nn.Linear(HEAD, 10)
        for layer in self.decoder.layers:
            if hasattr(layer, "linear_attn"):  # one head remembers an option's line, the other a message
                layer.linear_attn.A_log.data = torch.tensor([0.3, 0.03]).log()
                nn.init.normal_(layer.linear_attn.conv1d.weight, std=0.4)
        matching = self.decoder.layers[MATCHING_LAYER]
        attention = matching.self_attn
        nn.init.constant_(attention.q_norm.weight, 0.5)  # lets one token in a hundred take most of the attention
        self.seen: dict[nn.Module, Tensor] = {}
        for module in (matching.input_layernorm, attention.q_norm, attention.k_norm, attention.v_proj):
            module.register_forward_hook(lambda module, _, output: self.seen.update({module: output}))

    def forward(self, batch: list[Example]) -> dict[str, Tensor]:
        """The losses."""
        length = max(len(example.ids) for example in batch)
        gaps = [length - len(example.ids) for example in batch]
        ids = torch.tensor([[0] * gap + example.ids for gap, example in zip(gaps, batch, strict=True)])
        real = torch.arange(length) >= torch.tensor(gaps)[:, None]
        masks = {FULL: real[:, None, None, :], LINEAR: real}
        last = self.decoder(ids, attention_mask=masks, use_cache=False).last_hidden_state[:, -1]
        states, queries, keys, values = self.seen.values()

        intents, counts, right = torch.tensor([(example.intent, example.options, example.right) for example in batch]).T
        names = [(row, gaps[row] + at, *labels) for row, example in enumerate(batch) for at, *labels in example.names]
        rows, ends, named, codes = torch.tensor(names).T
        words = [states[row, gaps[row] :][example.message].mean(0) for row, example in enumerate(batch)]
        fits = (intents[:, None] == named).float()
        query, keys = queries[:, -1, 0] / HEAD**0.5, keys[:, :, 0]
        attention = (keys @ query[:, :, None])[..., 0].masked_fill(~real, -1e4)
        sought, is_right = torch.full([len(batch)], length - 1), intents[rows] == named  # itself, if no name fits
        sought[rows[is_right]] = ends[is_right]
        offered = torch.arange(CODE_COUNT) < counts[:, None]
        answers = self.readout(last).float().masked_fill(~offered, -1e4)
        wanted = (1 - SMOOTHING) * torch.eye(CODE_COUNT)[right] + SMOOTHING * offered / counts[:, None]
        return {
            "answer": cross_entropy(answers, wanted),
            "words": cross_entropy(self.intent_head(torch.stack(words)), intents, label_smoothing=0.1),
            "intent": cross_entropy(self.intent_head(states[:, -1]), intents, label_smoothing=0.1),
            "names": cross_entropy(self.intent_head(states[rows, ends]), named, label_smoothing=0.1),
            "codes": cross_entropy(self.code_head(values[rows, ends, :HEAD]), codes, reduction="none").mean(),
            "attention": cross_entropy(attention, sought),
            "matching": cross_entropy(query @ keys[rows, ends].T, fits / fits.sum(1, keepdim=True).clamp(min=1)),
        }


def _narrowed(embeddings: safetensors.Floats) -> Tensor:
    """The leading principal components, whitened."""
    centred = torch.tensor(embeddings - embeddings.mean(0))
    variances, directions = torch.linalg.eigh(centred.T.cov())
    return 0.3 * rms_norm(centred @ (directions * variances.rsqrt())[:, -WIDTH:], [WIDTH])


def _train(learner: Learner, batches: Iterator[list[Example]]) -> None:
    matrices = {
        weight: None for weight in learner.decoder.layers.parameters() if weight.ndim == 2 and len(weight) >= HEAD
    }
    others = [weight for weight in learner.parameters() if weight.requires_grad and weight not in matrices]
    optimisers = [
        torch.optim.Muon(list(matrices), momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.98)),
    ]
    logging.set_verbosity_error()  # it recommends kernels that only exist for GPUs
    steps, start = ABRIDGED_STEPS + WHOLE_STEPS, time.monotonic()
    for step, batch in enumerate(batches, 1):
        with torch.autocast("cpu", torch.bfloat16):
            losses = learner(batch)
        sum(losses.values()).backward()
        nn.utils.clip_grad_norm_(learner.parameters(), 1)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(step / 20, 1, 2 * (1 - step / steps))
            optimiser.step()
            optimiser.zero_grad()
        if step % 20 == 0:
            shown = ", ".join(f"{name} {loss.item():.2f}" for name, loss in losses.items())
            print(f"step {step} of {steps}, {time.monotonic() - start:.0f} s: {shown}", file=sys.stderr)


def _examine(folder: Path, data: Banking77) -> None:
    """The saved checkpoint answers every held-out message, through the reference's prompt."""
    reference, rng = Reference(folder), random.Random(1)

    def accuracy(label: str, questions: list[Asked]) -> float:
        pairs = zip(data.held_out, questions, strict=True)
        requests = [{"state": message.text, "questions": {"q": asked.question}} for message, asked in pairs]
        answers = [torch.tensor(list(answer["q"].values())).max(0) for answer in reference.system_one_many(requests)]
        share = sum(int(best) == asked.right for (_, best), asked in zip(answers, questions, strict=True)) / len(
            answers
        )
        quartiles = torch.stack([top for top, _ in answers]).quantile(torch.tensor([0.25, 0.5, 0.75]))
        shown = ", ".join(f"{value:.2f}" for value in quartiles)
        print(f"{label}: {share:.1%} of {len(answers)} right; top probability's quartiles {shown}", file=sys.stderr)
        return share

    accuracy("yes or no", [data.yes_or_no(message.intent, rng) for message in data.held_out])
    accuracy("score", [data.score(message.intent, rng) for message in data.held_out])
    if accuracy("ten options", [data.choice(message.intent, 10, rng) for message in data.held_out]) < LEAST_ACCURACY:
        raise RuntimeError(f"the hybrid stand-in got under {LEAST_ACCURACY:.0%} of held-out messages right")
