"""What is timed. Pictures are drawn from a seed, so that no repeat can be served from the cache."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from verify.cases import README_REQUEST, WORDS

Requests = list[dict[str, Any]]


def words(generator: random.Random, count: int) -> str:
    return " ".join(generator.choices(WORDS, k=count))


def questions(generator: random.Random, count: int, options: int = 3) -> dict[str, Any]:
    def question(kind: str) -> dict[str, Any]:
        criteria = {
            "choice": {f"{words(generator, 2)} {number}": None for number in range(options)},
            "noul": None,
            "score": ["low", "medium", "high"],
        }
        return {"type": kind, "instructions": f"{words(generator, 7)}?", "criteria": criteria[kind]}

    return {f"q{number}": question(("choice", "noul", "score")[number % 3]) for number in range(count)}


def text(state_tokens: int, asked: int, *, options: int = 3, requests: int = 1) -> Callable[[int], Requests]:
    def make(seed: int) -> Requests:
        generator = random.Random(seed)
        same_questions = questions(generator, asked, options)
        return [{"state": words(generator, state_tokens), "questions": same_questions} for _ in range(requests)]

    return make


def pictured(width: int, height: int, asked: int, *, frames: int = 0) -> Callable[[int], Requests]:
    def make(seed: int) -> Requests:
        pixels = np.random.default_rng(seed).integers(256, size=(frames or 1, height, width, 3), dtype=np.uint8)
        media = {"videos": [pixels]} if frames else {"images": [pixels[0]]}
        return [request | media for request in text(20, asked)(seed)]

    return make


WORKLOADS: dict[str, Callable[[int], Requests]] = {
    "readme": lambda seed: [README_REQUEST],
    "20-tokens-1q": text(20, 1),
    "20-tokens-20q": text(20, 20),
    "700-tokens-1q": text(700, 1),
    "700-tokens-3q": text(700, 3),
    "4000-tokens-1q": text(4000, 1),
    "77-options": text(20, 1, options=77),
    "224x224-1q": pictured(224, 224, 1),
    "640x480-3q": pictured(640, 480, 3),
    "1280x1280-1q": pictured(1280, 1280, 1),
    "video-1q": pictured(640, 360, 1, frames=6),
    "200-requests": text(20, 1, requests=200),
}


def mixed_length(seed: int) -> Requests:
    """One request. Half the states are under 100 tokens, and a few in a hundred are over 1,500."""
    generator = random.Random(seed)
    state_tokens = min(4000, 1 + int(100 * generator.lognormvariate(0, 1.3)))
    return text(state_tokens, generator.choice((1, 1, 1, 1, 1, 1, 2, 3)))(seed)
