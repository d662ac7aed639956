"""What the CPU and CUDA backends of state-once models share."""

import math
from collections.abc import Sequence
from itertools import batched

import numpy as np

from d3_decide.runtime.backend import Backend, Embeddings, Prompt, StateBlock
from d3_decide.runtime.session import Session
from d3_decide.types import Doubles, Floats

PAST, PRESENT = "past/", "present/"
_JOINED_PROMPTS = 64  # bounds memory, as each repeats its state's tokens


class StateOnceBackend[SessionType: Session]:
    def __init__(self, session: SessionType) -> None:
        self._session = session

    @property
    def provider(self) -> str:
        return self._session.provider

    def count_state_bytes(self, token_count: int) -> int:
        return 4 * sum(map(math.prod, self.get_past_shapes(token_count).values()))

    def get_past_shapes(self, token_count: int) -> dict[str, list[int]]:
        """For one state, by input name."""
        sizes = {"past_states": 1, "past_tokens": token_count}
        inputs = (each for each in self._session.load().get_inputs() if each.name.startswith(PAST))
        return {each.name: [sizes.get(size, size) for size in each.shape] for each in inputs}


class WholePromptBackend:
    """For a causal model of format version 1, whose decoders take whole prompts."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.group_tokens = backend, backend.group_tokens

    @property
    def provider(self) -> str:
        return self._backend.provider

    def logits(self, prompts: Sequence[Prompt], embeddings: Embeddings, features: bool = False) -> Floats:
        batches = ([*map(Prompt.join_blocks, batch)] for batch in batched(prompts, _JOINED_PROMPTS, strict=False))
        return np.concatenate([self._backend.logits(batch, embeddings, features) for batch in batches])


def group_by_state(prompts: Sequence[Prompt]) -> dict[StateBlock, list[int]]:
    """The indices of each state's prompts."""
    groups: dict[StateBlock, list[int]] = {}
    for index, prompt in enumerate(prompts):
        assert prompt.state
        groups.setdefault(prompt.state, []).append(index)
    return groups


def get_present_name(past_name: str) -> str:
    return PRESENT + past_name.removeprefix(PAST)


def compute_mean_activation(prompt: Prompt, state_sum: Doubles, question_sum: Doubles) -> Floats:
    """Over the whole prompt but its first token."""
    return ((state_sum + question_sum) / (prompt.length - 1)).astype(np.float32)
