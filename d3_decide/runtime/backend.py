"""What the rest of the library knows of a way to run the decoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from d3_decide.runtime.session import Turn
from d3_decide.runtime.tables import Table
from d3_decide.types import Doubles, Floats, Integers


@dataclass(frozen=True)
class Prompt:
    tokens: Integers  # a token id, or ~n for row n of the media
    positions: Floats  # [tokens, 3]
    state: StateBlock | None = None  # with one, the fields above hold only the question block

    @property
    def state_length(self) -> int:
        return len(self.state.prompt.tokens) if self.state else 0

    @property
    def length(self) -> int:
        return self.state_length + len(self.tokens)

    def with_media(self, places: Integers, rows: Integers) -> Prompt:
        tokens = self.tokens.copy()
        tokens[places] = ~rows
        return replace(self, tokens=tokens)

    def join_blocks(self) -> Prompt:
        if self.state is None:
            return self
        state = self.state.prompt
        return Prompt(np.concatenate([state.tokens, self.tokens]), np.concatenate([state.positions, self.positions]))


@dataclass(frozen=True)
class EncodedState:
    """All that a question block needs of its state block."""

    past: Mapping[str, Any]  # the decoder's inputs, by name
    activation_sum: Doubles  # of the last layer's input, without the first token


@dataclass(eq=False)
class StateBlock:
    """One distinct state in a call to a state-once model."""

    prompt: Prompt
    encoded: EncodedState | None = None  # from the cache, or set by the backend
    should_cache: bool = False  # asks the backend to set `encoded`


@dataclass(frozen=True)
class Embeddings:
    """Those of a group of prompts. They are looked up a run at a time, which bounds memory."""

    table: Table
    media: Floats

    def rows(self, tokens: Integers) -> Floats:
        rows, is_media = self.table.rows(np.maximum(tokens, 0)), tokens < 0
        rows[is_media] = self.media[~tokens[is_media]]
        return rows


class Runner(Protocol):
    """One graph in some runtime, loaded at its first use."""

    def load(self) -> Any: ...

    @property
    def is_loaded(self) -> bool: ...

    @property
    def provider(self) -> str: ...

    def run(self, inputs: Mapping[str, Any], *, release_memory: bool = False, turn: Turn | None = None) -> Floats: ...


class Backend(Protocol):
    group_tokens: int  # how many tokens are worth gathering for one call

    @property
    def provider(self) -> str: ...

    def logits(self, prompts: Sequence[Prompt], embeddings: Embeddings, features: bool = False) -> Floats:
        """[prompts, 255], for distinct prompts. With `features`, a row goes on with the prompt's mean state before the
        last layer, its first token left out, and then with its last token's final state."""
