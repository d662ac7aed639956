"""Runs each prompt in the smallest fixed-length graph that holds it."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from d3_decide.runtime.backend import Backend, Embeddings, Prompt, Runner
from d3_decide.runtime.session import Turn
from d3_decide.runtime.streams import Streams, Task
from d3_decide.types import Floats


def build_padded_inputs(prompt: Prompt, embeddings: Embeddings, length: int) -> dict[str, Floats]:
    """Pads the whole prompt on the right."""
    whole, padding = prompt.join_blocks(), (0, length - prompt.length)
    return {
        "embeddings": embeddings.rows(np.pad(whole.tokens, padding))[None],
        "positions": np.pad(whole.positions, (padding, (0, 0)))[None],
        "mask": (np.arange(length) < prompt.length).astype(np.float32)[None],
        "state_mask": (np.arange(length) < prompt.state_length).astype(np.float32)[None],
    }


class BucketBackend:
    def __init__(
        self, sessions: Mapping[int, Runner], input_names: Sequence[str], overflow: Backend | None, streams: Streams
    ) -> None:
        """`overflow` takes the prompts that no bucket holds. Without it, the caller must refuse those."""
        self._sessions, self._input_names, self._overflow, self._streams = sessions, input_names, overflow, streams
        self.group_tokens = (streams.count - 1) * min(sessions) + 1  # a prompt for each stream

    @property
    def provider(self) -> str:
        return self._sessions[min(self._sessions)].provider

    def bucket_for(self, tokens: int) -> int | None:
        return min((length for length in self._sessions if length >= tokens), default=None)

    def logits(self, prompts: Sequence[Prompt], embeddings: Embeddings, features: bool = False) -> Floats:
        if features and self._overflow:  # no bucket gives them
            return self._overflow.logits(prompts, embeddings, features)
        tasks = {
            index: Task(self._sessions[length], length, partial(self._run, prompt, embeddings, length))
            for index, prompt in enumerate(prompts)
            if (length := self.bucket_for(prompt.length))
        }
        rows = {index: result[0] for index, result in zip(tasks, self._streams.run(list(tasks.values())), strict=True)}
        if too_long := [index for index in range(len(prompts)) if index not in tasks]:
            assert self._overflow
            rows |= zip(
                too_long, self._overflow.logits([prompts[index] for index in too_long], embeddings), strict=True
            )
        return np.stack([rows[index] for index in range(len(prompts))])

    def _run(self, prompt: Prompt, embeddings: Embeddings, length: int, turn: Turn) -> Floats:
        padded = build_padded_inputs(prompt, embeddings, length)
        inputs = {name: values for name, values in padded.items() if name in self._input_names}
        # Each bucket's session has an arena of its own, and they would add up.
        return self._sessions[length].run(inputs, release_memory=True, turn=turn)
