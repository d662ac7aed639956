"""The CPU backend of state-once models: a state block runs once, and its question blocks continue from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from d3_decide.runtime.backend import Embeddings, EncodedState, Prompt, StateBlock
from d3_decide.runtime.packed import GROUP_TOKENS, LONG_RUN_TOKENS
from d3_decide.runtime.plan import NO_ROW, SHARE_TOKENS, split_into_segments, split_into_shards
from d3_decide.runtime.session import Session, Turn
from d3_decide.runtime.state_once import StateOnceBackend, compute_mean_activation, get_present_name, group_by_state
from d3_decide.runtime.streams import Streams, Task
from d3_decide.types import Doubles, Floats


@dataclass(frozen=True)
class _Run:
    """Its prompts all continue one encoded state, or else their state blocks run with them."""

    indices: list[int]
    returned_state: StateBlock | None = None  # its only state, if the run must encode that for later ones


class BlockBackend(StateOnceBackend[Session]):
    def __init__(self, session: Session, streams: Streams) -> None:
        super().__init__(session)
        self._streams = streams
        self.group_tokens = GROUP_TOKENS + 2 * streams.side_tokens

    def logits(self, prompts: Sequence[Prompt], embeddings: Embeddings, features: bool = False) -> Floats:
        rows: dict[int, Floats] = {}
        for runs in _plan_stages(prompts, self._streams.count):
            tasks = []
            for run in runs:
                run_prompts = [prompts[index] for index in run.indices]
                work = partial(self._execute_run, run_prompts, run.returned_state, embeddings, features)
                tasks.append(Task(self._session, _count_rows(run_prompts), work))
            for run, result in zip(runs, self._streams.run(tasks), strict=True):
                rows |= zip(run.indices, result, strict=True)
        return np.stack([rows[index] for index in range(len(prompts))])

    @cached_property
    def _empty_past(self) -> dict[str, Floats]:
        return {name: np.zeros(shape, np.float32) for name, shape in self.get_past_shapes(0).items()}

    def _execute_run(
        self,
        prompts: list[Prompt],
        returned_state: StateBlock | None,
        embeddings: Embeddings,
        features: bool,
        turn: Turn,
    ) -> Floats:
        inputs = _build_inputs(prompts, embeddings, returned_state)
        encoded = prompts[0].state and prompts[0].state.encoded
        inputs |= encoded.past if encoded else self._empty_past
        extras = ["states", "last_state"] if features or returned_state else []
        extras += map(get_present_name, self._empty_past) if returned_state else ()
        is_long = len(inputs["positions"][0]) > LONG_RUN_TOKENS // 2
        logits, *outputs = self._session.outputs(inputs, extras, release_memory=is_long, turn=turn)
        if not extras:
            return logits
        (activations,), (last_activations,), *present = outputs

        def sum_rows(start: int, end: int) -> Doubles:
            total: Doubles = activations[start:end].sum(0, np.float64)
            return total

        state_sums = {start: sum_rows(start + 1, end) for start, end in np.unique(inputs["questions"][:, 2:], axis=0)}
        if returned_state:
            returned_state.encoded = EncodedState(dict(zip(self._empty_past, present, strict=True)), state_sums[0])
        if not features:
            return logits
        means = [
            compute_mean_activation(
                prompt, encoded.activation_sum if encoded else state_sums[state_start], sum_rows(start, end)
            )
            for prompt, (start, end, state_start, _) in zip(prompts, inputs["questions"], strict=True)
        ]
        return np.hstack([logits, np.stack(means), last_activations])


def _plan_stages(prompts: Sequence[Prompt], worker_count: int) -> tuple[list[_Run], list[_Run]]:
    """The runs that hold state blocks, then those that continue an encoded state.

    Questions run with their state where they fit in a shard, which reads the weights once and not twice.
    """
    first_stage, second_stage, transient = [], [], []

    def split_into_runs(groups: list[list[int]], lengths: list[int]) -> list[_Run]:
        shards = split_into_shards(lengths, worker_count) if groups else []
        return [_Run([index for group in groups[shard] for index in group]) for shard in shards]

    for state, indices in group_by_state(prompts).items():
        fits = sum(len(prompts[index].tokens) for index in indices) <= SHARE_TOKENS
        count = 0 if state.encoded else len(indices) if fits else 1
        with_state, deferred = indices[:count], indices[count:]
        if with_state and (deferred or state.should_cache):
            first_stage.append(_Run(with_state, state))
        elif with_state:
            transient.append(with_state)
        second_stage += split_into_runs(
            [[index] for index in deferred], [len(prompts[index].tokens) for index in deferred]
        )
    first_stage += split_into_runs(transient, [_count_rows([prompts[index] for index in group]) for group in transient])
    return first_stage, second_stage


def _count_rows(prompts: Sequence[Prompt]) -> int:
    states = (state.prompt for state in group_by_state(prompts) if not state.encoded)
    return sum(len(block.tokens) for block in (*states, *prompts))


def _build_inputs(
    prompts: Sequence[Prompt], embeddings: Embeddings, returned_state: StateBlock | None
) -> dict[str, Any]:
    """The decoder's inputs but for the past, as docs/model-folder.md describes them."""
    blocks: list[Prompt] = []
    bounds: list[tuple[int, ...]] = []

    def append_block(block: Prompt, state_bounds: tuple[int, ...]) -> tuple[int, ...]:
        start = bounds[-1][1] if bounds else 0
        blocks.append(block)
        bounds.append((start, start + len(block.tokens), *state_bounds))
        return bounds[-1]

    questions = []
    for state, indices in group_by_state(prompts).items():
        state_bounds = (0, 0) if state.encoded else append_block(state.prompt, (0, 0))[:2]
        questions += [append_block(prompts[index], state_bounds) for index in indices]
    parent_rows = {start: state_end - 1 if state_end else NO_ROW for start, _, _, state_end in bounds}
    segments = split_into_segments(parent_rows, bounds[-1][1])
    present_length = len(returned_state.prompt.tokens) if returned_state else 0
    return {
        "embeddings": embeddings.rows(np.concatenate([block.tokens for block in blocks]))[None],
        "positions": np.concatenate([block.positions for block in blocks])[None],
        "segments": segments,
        "blocks": np.array(bounds, np.int64),
        "questions": np.array(questions, np.int64),
        "present_rows": np.arange(present_length, dtype=np.int64),
        "present_segment": np.array(np.count_nonzero(segments[:, 1] <= present_length), np.int64),
    }
