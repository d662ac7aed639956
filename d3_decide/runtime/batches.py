"""Groups prompts into padded batches for a GPU, and picks the shapes that are worth capturing."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d3_decide.runtime.backend import Embeddings, Prompt

BATCH_TOKENS = 16_384  # bounds activation memory; one longer prompt runs alone
REPLAY_TOKENS = 4_096  # a larger batch gains nothing from replay
_MOST_PADDING = 2_048  # tokens that cost about as much as one more run


def plan_batches(lengths: Sequence[int], max_batch_size: int = BATCH_TOKENS) -> Iterator[list[int]]:
    """Prompt numbers, longest first."""
    batch: list[int] = []
    padding = 0
    for number in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        longest = lengths[batch[0] if batch else number]
        padding += longest - lengths[number]
        if batch and (padding > _MOST_PADDING or len(batch) >= min(max_batch_size, BATCH_TOKENS // longest)):
            yield batch
            batch, padding = [], 0
        batch.append(number)
    yield batch


def round_up(count: int, steps: int, least_step: int = 1) -> int:
    """Rounds up, so that only `steps` sizes occur between one power of two and the next."""
    step = max(least_step, (1 << (count - 1).bit_length()) // (2 * steps))
    return -(-count // step) * step


def batch_inputs(prompts: Sequence[Prompt], embeddings: Embeddings, shortest: int = 1) -> dict[str, NDArray[Any]]:
    """The CUDA decoder's inputs. A batch that is small enough to replay is padded to a bucket's shape."""
    exact = len(prompts), max(shortest, *(len(prompt.tokens) for prompt in prompts))
    bucket = round_up(exact[0], 2), round_up(exact[1], 4, least_step=32)
    batch, length = bucket if bucket[0] * bucket[1] <= REPLAY_TOKENS else exact
    tokens = np.zeros((batch, length), np.int64)
    positions = np.zeros((batch, length, 3), np.float32)
    lengths = np.ones(batch, np.int64)  # spare places get a prompt of one token, as attention needs a key
    for place, prompt in enumerate(prompts):
        count = lengths[place] = len(prompt.tokens)
        tokens[place, :count], positions[place, :count] = prompt.tokens, prompt.positions
    media = np.zeros((1, embeddings.media.shape[1]), np.float32)
    if (is_media := tokens < 0).any():
        used, renumbered = np.unique(~tokens[is_media], return_inverse=True)
        tokens[is_media] = ~renumbered
        media = np.zeros((round_up(len(used), 1), media.shape[1]), np.float32)
        media[: len(used)] = embeddings.media[used]
    last = np.arange(batch, dtype=np.int64) * length + lengths - 1
    return {"tokens": tokens, "media": media, "positions": positions, "lengths": lengths, "last": last[:, None]}
