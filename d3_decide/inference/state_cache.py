"""Keeps encoded states between requests, so that a later question about one costs only its own tokens."""

from collections.abc import Callable, Mapping, Sequence

from d3_decide.inference.prepare import Prepared
from d3_decide.runtime.backend import EncodedState, StateBlock
from d3_decide.runtime.lru_cache import LruCache

_LONG_STATE_TOKENS = 512  # fills a run by itself, so that caching it forgoes no batching


class StateCache:
    def __init__(self, capacity_bytes: int, count_state_bytes: Callable[[int], int]) -> None:
        self._count_state_bytes = count_state_bytes
        self._states = LruCache[EncodedState](capacity_bytes)
        # The keys that a cache of every state would hold. One that recurs later than that would never be a hit.
        self._seen_keys = LruCache[bool](capacity_bytes)

    def look_up_states(self, requests: Sequence[Prepared], is_batch: bool) -> dict[bytes, StateBlock]:
        """The distinct state blocks, by `Prepared.state_key`.

        Caching a state costs a copy and a run of its own. So a batch's states, and short ones that run with others,
        are cached only when they recur.
        """
        states: dict[bytes, StateBlock] = {}
        for request in requests:
            if request.state is None:
                continue
            key, length = request.state_key, request.state_tokens
            state = states.setdefault(key, StateBlock(request.state, self._states.get_value(key)))
            if not state.encoded and (size := self._count_state_bytes(length)) <= self._states.capacity:
                is_cheap = not is_batch and (len(requests) == 1 or length >= _LONG_STATE_TOKENS)
                state.should_cache = is_cheap or bool(self._seen_keys.get_value(key))
                self._seen_keys.put_value(key, True, size)
        return states

    def store_states(self, states: Mapping[bytes, StateBlock]) -> None:
        for key, state in states.items():
            if state.should_cache and state.encoded:
                self._states.put_value(key, state.encoded, self._count_state_bytes(len(state.prompt.tokens)))
