"""The operations that d3-decide really does for a workload. Work that one stream would skip or share is not counted.

A multiply-add is two operations. Norms, activations, softmax and int8's rotations count as none.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from d3_decide.folder import ModelFolder
from d3_decide.inference.prepare import Prepared, Preparer
from d3_decide.inference.tokenizer import Tokenizer
from d3_decide.limits import MAX_PROMPT_TOKENS
from d3_decide.runtime.backend import Prompt
from d3_decide.runtime.packed import GROUP_TOKENS
from d3_decide.runtime.plan import plan_runs
from d3_decide.settings import Settings
from d3_export.config import FULL, MERGED_PATCHES, PATCH_SHAPE, decision_config, text_config, vision_config
from verify.benchmark.workloads import Requests

PRODUCTS = ("products", "vision products")  # the kinds that int8 runs in integers


@dataclass(frozen=True)
class Work:
    requests: int
    prompt_lengths: list[int]
    has_media: bool
    operations: dict[str, int]


class Arithmetic:
    def __init__(self, checkpoint: Path, folder: ModelFolder) -> None:
        self._config = json.loads((checkpoint / "config.json").read_bytes())
        self._text = text_config(self._config)
        decision = decision_config(json.loads((checkpoint / "decision_config.json").read_bytes()))
        self._mode = decision.attention_mode
        tokenizer = Tokenizer(folder, read_control_tokens=False)
        self._preparer = Preparer(tokenizer, folder, Settings(), MAX_PROMPT_TOKENS)

    def work(self, requests: Requests) -> Work:
        prepared = [self._preparer.prepare(request) for request in requests]
        pictures = [picture for request in prepared for picture in request.pictures]
        operations: Counter[str] = Counter()
        for request in (request for request in prepared if request.state):
            operations += self.count_block_operations(request)
        for prompts in _groups([request for request in prepared if not request.state]):
            for run in plan_runs(prompts):
                lengths = [len(prompts[number].tokens) for number in run.order]
                operations += self.decoder(len(run.tokens), sum(lengths), lengths, sum(n * n for n in lengths))
        for picture in pictures:
            operations += self.vision(len(picture.patches))
        lengths = [request.state_tokens + len(prompt.tokens) for request in prepared for prompt in request.prompts()]
        return Work(len(requests), lengths, bool(pictures), dict(operations))

    def count_block_operations(self, request: Prepared) -> Counter[str]:
        state, lengths = request.state_tokens, [len(prompt.tokens) for prompt in request.prompts()]
        pairs = state * (state + 1) // 2 if self._mode.is_state_causal else state * state
        pairs += sum(n * state + (n * (n + 1) // 2 if self._mode.is_question_causal else n * n) for n in lengths)
        return self.decoder(request.tokens, request.tokens, [state + length for length in lengths], pairs)

    def decoder(self, tree_rows: int, tokens: int, lengths: Sequence[int], pairs: int) -> Counter[str]:
        """One run: `tree_rows` rows up to the first full attention, then `tokens`, with `pairs` attention scores."""
        text, width = self._text, self._text.hidden_size
        queries, keys = text.num_attention_heads * text.head_dim, text.num_key_value_heads * text.head_dim
        linear_keys = text.linear_num_key_heads * text.linear_key_head_dim
        linear_values = text.linear_num_value_heads * text.linear_value_head_dim
        operations: Counter[str] = Counter()
        rows = tree_rows
        for index, kind in enumerate(text.layer_types):
            is_last = index == len(text.layer_types) - 1
            rows_in = tokens if is_last else rows
            rows = len(lengths) if is_last else tokens if kind == FULL else rows
            if kind == FULL:
                columns = 2 * queries * (rows if is_last else rows_in) + 2 * keys * rows_in + queries * rows
                operations["attention"] += 4 * queries * (sum(lengths) if is_last else pairs)
            else:
                columns = 2 * (linear_keys + linear_values + text.linear_num_value_heads) * rows_in
                columns += linear_values * rows
                # The state decays, is read by the key, is updated, and is read by the query.
                operations["delta rule"] += (1 + 2 + 2 + 2) * text.linear_key_head_dim * linear_values * rows_in
            operations["products"] += 2 * width * (columns + 3 * text.intermediate_size * rows)
        return operations

    def vision(self, patches: int) -> Counter[str]:
        vision = vision_config(self._config)
        width = vision.hidden_size
        blocks = vision.depth * (4 * width + 2 * vision.intermediate_size)
        merger = MERGED_PATCHES * width + vision.out_hidden_size
        products = 2 * patches * width * (math.prod(PATCH_SHAPE) + blocks + merger)
        return Counter({"vision products": products, "vision attention": 4 * vision.depth * patches**2 * width})


def seconds_at_peak(operations: dict[str, int], precision: str, peaks: dict[str, float]) -> float:
    """Attention and the delta rule run in fp32 at every precision."""
    return sum(count / peaks[precision if kind in PRODUCTS else "fp32"] for kind, count in operations.items())


def _groups(requests: Sequence[Prepared]) -> Iterator[list[Prompt]]:
    """The distinct prompts of each call that the engine makes to its backend."""
    prompts: dict[bytes, Prompt] = {}
    tokens = 0
    for request in requests:
        prompts |= {prompt.tokens.tobytes(): prompt for prompt in request.prompts()}
        if (tokens := tokens + request.tokens) >= GROUP_TOKENS:
            yield list(prompts.values())
            prompts, tokens = {}, 0
    yield list(prompts.values())
