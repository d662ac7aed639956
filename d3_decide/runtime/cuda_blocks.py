"""The CUDA backend of state-once models: one run encodes a batch of states, and later runs answer their questions."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from d3_decide.runtime.backend import Embeddings, EncodedState, Prompt, StateBlock
from d3_decide.runtime.batches import BATCH_TOKENS, REPLAY_TOKENS, batch_inputs, plan_batches, round_up
from d3_decide.runtime.cuda import CudaSession, DeviceTensor
from d3_decide.runtime.state_once import StateOnceBackend, compute_mean_activation, get_present_name, group_by_state
from d3_decide.stopping import check_stop
from d3_decide.types import Floats

_MAX_STATES = 32  # in a batch; each has about 20 MB of recurrent state
_MAX_REPLAYED_STATES = 4  # a capture holds its buffers for good
_MAX_QUESTIONS = 128  # in a batch
_MAX_KEY_ROWS = 131_072  # in a batch, where each question has a copy of its state's keys
_MIN_STATE_CAPACITY = 128  # tokens
_CONVOLUTION_TAIL = np.arange(-3, 0)


class CudaBlockBackend(StateOnceBackend[CudaSession]):
    group_tokens = BATCH_TOKENS

    def __init__(self, session: CudaSession, shortest: int = 1) -> None:
        super().__init__(session)
        self._shortest = shortest

    def count_state_bytes(self, token_count: int) -> int:
        return super().count_state_bytes(_compute_capacity(token_count))

    def logits(self, prompts: Sequence[Prompt], embeddings: Embeddings, features: bool = False) -> Floats:
        groups = group_by_state(prompts)
        rows: dict[int, Floats] = {}
        # A tensor on the GPU cannot be sliced from here, so a cached state has a batch of its own.
        can_cache = len(groups) <= _MAX_REPLAYED_STATES  # more are faster in one batch
        cached = [state for state in groups if state.encoded or (state.should_cache and can_cache)]
        batches = [[state] for state in cached]
        if transient := [state for state in groups if state not in cached]:
            lengths = [max(self._shortest, len(state.prompt.tokens)) for state in transient]
            batches += [[transient[index] for index in batch] for batch in plan_batches(lengths, _MAX_STATES)]
        for states in batches:
            encoded = [states[0].encoded] if states[0].encoded else self._encode_states(states, embeddings)
            if states[0] in cached:
                states[0].encoded = encoded[0]
            indices = [index for state in states for index in groups[state]]
            answered = self._answer_questions(
                [prompts[index] for index in indices], states, encoded, embeddings, features
            )
            rows |= zip(indices, answered, strict=True)
            del encoded  # before the next batch allocates its own
        return np.stack([rows[index] for index in range(len(prompts))])

    @cached_property
    def _empty_past(self) -> dict[str, DeviceTensor]:
        shapes = self.get_past_shapes(1)
        return {name: self._session.upload_array(np.zeros(shape, np.float32)) for name, shape in shapes.items()}

    def _encode_states(self, states: list[StateBlock], embeddings: Embeddings) -> list[EncodedState]:
        """They share one past, in which they lie in this order."""
        blocks = [state.prompt for state in states]
        extras = ["mean_state", *map(get_present_name, self._empty_past)]
        _, means, *present = self._run_blocks(blocks, [0] * len(blocks), self._empty_past, embeddings, extras)
        past = dict(zip(self._empty_past, present, strict=True))
        sums = (
            mean[0].astype(np.float64) * (len(block.tokens) - 1) for block, mean in zip(blocks, means, strict=False)
        )
        return [EncodedState(past, activation_sum) for activation_sum in sums]

    def _answer_questions(
        self,
        prompts: list[Prompt],
        states: list[StateBlock],
        encoded: list[EncodedState],
        embeddings: Embeddings,
        features: bool,
    ) -> list[Floats]:
        rows, extras = {}, ["mean_state", "last_state"] * features
        state_indices = [states.index(prompt.state) for prompt in prompts if prompt.state]
        max_batch_size = min(_MAX_QUESTIONS, _MAX_KEY_ROWS // max(prompt.length for prompt in prompts))
        for batch in plan_batches([max(self._shortest, len(prompt.tokens)) for prompt in prompts], max_batch_size):
            blocks, parents = [prompts[index] for index in batch], [state_indices[index] for index in batch]
            logits, *activations = self._run_blocks(blocks, parents, encoded[0].past, embeddings, extras)
            for slot, (index, block, parent) in enumerate(zip(batch, blocks, parents, strict=True)):
                rows[index] = logits[slot]
                if features:
                    mean, last = (values[slot, 0] for values in activations)
                    question_sum = mean.astype(np.float64) * len(block.tokens)
                    mean = compute_mean_activation(block, encoded[parent].activation_sum, question_sum)
                    rows[index] = np.concatenate([logits[slot], mean, last])
        return [rows[index] for index in range(len(prompts))]

    def _run_blocks(
        self,
        blocks: list[Prompt],
        state_indices: list[int],
        past: Mapping[str, DeviceTensor],
        embeddings: Embeddings,
        extras: list[str],
    ) -> list[Any]:
        """docs/model-folder.md describes the inputs."""
        check_stop()
        inputs = batch_inputs(blocks, embeddings, self._shortest)
        (batch_size, length), lengths = inputs["tokens"].shape, inputs["lengths"][:, None]
        state_count = next(iter(past.values())).shape[1]
        capacity = past["past/attention"].shape[2] if "past/attention" in past else 1
        batch_padding = (0, batch_size - len(blocks))
        parents = np.pad(state_indices, batch_padding)[:, None]
        past_lengths = np.pad([block.state_length for block in blocks], batch_padding)[:, None]
        starts, columns = np.arange(batch_size)[:, None] * length, np.arange(capacity + length)
        block_rows = state_count * capacity + starts + np.minimum(columns - past_lengths, length - 1)
        # A run of question blocks returns the smallest present, which nothing reads.
        present_count, present_tokens = (1, 1) if blocks[0].state else (batch_size, _compute_capacity(lengths.max()))
        inputs |= {
            "lengths": (past_lengths + lengths)[:, 0],
            "padded_lengths": past_lengths[:, 0] + length,
            "padding": (np.arange(length) >= lengths).astype(np.float32)[:, :, None],
            "state_indices": parents[:, 0],
            "key_rows": np.where(columns < past_lengths, parents * capacity + columns, block_rows),
            "present_blocks": np.arange(present_count)[None],
            "present_rows": (starts + np.minimum(np.arange(present_tokens), length - 1))[None, :present_count],
            "present_tails": (starts + np.maximum(lengths + _CONVOLUTION_TAIL, 0))[None, :present_count],
        }
        replay = max(batch_size * length, state_count * capacity) <= REPLAY_TOKENS
        replay &= max(state_count, present_count) <= _MAX_REPLAYED_STATES
        available = {**inputs, **past}
        feed = {each.name: available[each.name] for each in self._session.load().get_inputs()}
        return self._session.outputs(feed, extras, replay=replay)


def _compute_capacity(token_count: int) -> int:
    """A power of two where runs are replayed, so that few shapes are captured."""
    return round_up(int(token_count), 1, _MIN_STATE_CAPACITY) if token_count <= REPLAY_TOKENS else int(token_count)
