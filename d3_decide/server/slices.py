"""Cuts a request of many questions into parts, so that others can run between them."""

from collections import deque
from dataclasses import replace

from d3_decide.errors import RequestError
from d3_decide.inference.prepare import Asked, Prepared

SLICE_TOKENS = 1024
_MOST_PROMPT_TOKENS = 4096  # caps a slice, counting the state once a question, as most layers reread it


class RefusedQuestionsError(RequestError):
    def __init__(self, messages: dict[str, str]) -> None:
        super().__init__("some questions cannot be asked")
        self.messages = messages


def slices_of(prepared: Prepared) -> deque[Prepared]:
    if refused := {name: item["message"] for name, item in prepared.questions.items() if not isinstance(item, Asked)}:
        raise RefusedQuestionsError(refused)
    if prepared.work_tokens <= SLICE_TOKENS:
        return deque([prepared])
    rows = [prompt.tokens for prompt in prepared.prompts()]
    shared = min(map(len, rows))
    for row in rows[1:]:
        shared = int((row[:shared] == rows[0][:shared]).cumprod().sum())
    slices: deque[Prepared] = deque()
    room = 0
    for name, item in prepared.questions.items():
        assert isinstance(item, Asked)
        if room <= 0 or (prepared.repeats_state and slices[-1].work_tokens >= _MOST_PROMPT_TOKENS):
            slices.append(replace(prepared, questions={}))
            # A slice reads the shared state again unless that is cached, so it grows with the state.
            room = max(SLICE_TOKENS, 2 * (prepared.state_tokens + shared))
        slices[-1].questions[name] = item
        room -= sum(len(prompt.tokens) - shared for prompt in item.prompts)
    return slices
