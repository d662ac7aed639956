"""Lays prompts out for the any-length decoder, so that a prefix which several share is computed once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap

import numpy as np

from d3_decide.runtime.backend import Prompt
from d3_decide.types import Floats, Integers

RUN_ROWS = 4096  # a run takes prompts until it has this many rows beyond its first prompt's
RUN_TOKENS = 20_000  # every token of a run has a row in memory between layers
RUN_PROMPTS = 64  # each segment's recurrent state is kept until its layer ends
SHARE_TOKENS = 600  # a stream's run, when there is work to share out
PACK_TOKENS = 700  # with more rows, the products slow down
SEGMENT_ROWS = 128  # a segment's activations stay in the processor's cache
_PREFIXES_IN_A_SHARE = 4
NO_ROW = -1


@dataclass(frozen=True)
class Run:
    """The decoder's inputs, as docs/model-folder.md describes them."""

    order: list[int]  # which prompt each row of the logits belongs to
    tokens: Integers
    positions: Floats
    segments: Integers
    pack_rows: list[Integers]
    pack_segments: list[Integers]
    pack_prompts: list[Integers]


@dataclass(frozen=True)
class _Branch:
    number: int
    prompt: Prompt
    shared: int  # leading tokens in common with the branch before it


def plan_runs(prompts: Sequence[Prompt], streams: int = 1, side_tokens: int = 0) -> Iterator[Run]:
    """Prompts of up to `side_tokens` are shared out evenly among the streams. Longer ones run one at a time."""
    # Sorting puts each prompt next to the one that it shares most with.
    numbers = sorted(range(len(prompts)), key=lambda number: prompts[number].tokens.tobytes())
    short = [number for number in numbers if len(prompts[number].tokens) <= side_tokens]
    yield from _runs(prompts, [number for number in numbers if len(prompts[number].tokens) > side_tokens])
    for share in _shares([prompts[number].tokens for number in short], streams, side_tokens) if short else ():
        yield from _runs(prompts, short[share])


def _shares(prompts: Sequence[Integers], streams: int, side_tokens: int) -> list[slice]:
    lengths = [len(tokens) for tokens in prompts]
    # Each share computes its prefix again, which must stay a small part of its work.
    prefix = sum(starmap(_common_length, pairwise(prompts))) // len(prompts)
    shares = split_into_shards(lengths, streams, max(SHARE_TOKENS, _PREFIXES_IN_A_SHARE * prefix))
    return shares if any(sum(lengths[share]) <= side_tokens for share in shares) else [slice(None)]


def split_into_shards(lengths: Sequence[int], worker_count: int, shard_tokens: int = SHARE_TOKENS) -> list[slice]:
    """Consecutive items in shards of about equal tokens, as many for each worker."""
    rounds = math.ceil(sum(lengths) / worker_count / shard_tokens)
    count = worker_count * max(1, min(rounds, len(lengths) // worker_count))
    middles = np.cumsum(lengths) - np.divide(lengths, 2)
    starts = np.unique(middles * count // sum(lengths), return_index=True)[1].tolist()
    return list(starmap(slice, pairwise([*starts, len(lengths)])))


def _runs(prompts: Sequence[Prompt], numbers: Sequence[int]) -> Iterator[Run]:
    branches: list[_Branch] = []
    extra_rows = tokens = 0
    for number in numbers:
        prompt = prompts[number]
        if branches:
            shared = _common_length(branches[-1].prompt.tokens, prompt.tokens)
            extra_rows += len(prompt.tokens) - shared
            tokens += len(prompt.tokens)
            if extra_rows <= RUN_ROWS and tokens <= RUN_TOKENS and len(branches) < RUN_PROMPTS:
                branches.append(_Branch(number, prompt, shared))
                continue
            yield _run(branches)
        branches, extra_rows, tokens = [_Branch(number, prompt, 0)], 0, len(prompt.tokens)
    if branches:
        yield _run(branches)


def _common_length(first: Integers, second: Integers) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _run(branches: Sequence[_Branch]) -> Run:
    paths: list[Integers] = []  # the row of each token of each prompt
    follows: dict[int, int] = {}  # a branch's first row -> the row that it continues
    rows = 0
    for branch in branches:
        inherited = paths[-1][: branch.shared] if paths else np.empty(0, np.int64)
        own = np.arange(rows, rows + len(branch.prompt.tokens) - branch.shared, dtype=np.int64)
        if len(own):
            follows[rows] = int(inherited[-1]) if branch.shared else NO_ROW
        paths.append(np.concatenate([inherited, own]))
        rows += len(own)

    packs = list(_packs(paths))
    bounds = [np.cumsum([0, *map(len, pack)]).tolist() for pack in packs]
    return Run(
        order=[branch.number for branch in branches],
        tokens=np.concatenate([branch.prompt.tokens[branch.shared :] for branch in branches]),
        positions=np.concatenate([branch.prompt.positions[branch.shared :] for branch in branches]),
        segments=split_into_segments(follows, rows),
        pack_rows=[np.concatenate(pack) for pack in packs],
        pack_segments=[split_into_segments(dict.fromkeys(starts, NO_ROW), end) for *starts, end in bounds],
        pack_prompts=[np.array(list(pairwise(cuts)), np.int64) for cuts in bounds],
    )


def _packs(paths: Sequence[Integers]) -> Iterator[list[Integers]]:
    pack: list[Integers] = []
    for path in paths:
        if pack and sum(map(len, pack)) + len(path) > PACK_TOKENS:
            yield pack
            pack = []
        pack.append(path)
    yield pack


def split_into_segments(follows: dict[int, int], rows: int) -> Integers:
    """(start, end, parent) for each stretch of rows. A parent counts from 1, and 0 means none."""
    cuts = sorted({*follows, *(row + 1 for row in follows.values()), rows})
    segments: list[tuple[int, int, int]] = []
    ending_at = {NO_ROW: 0}
    for first, last in pairwise(cuts):
        pieces = -(-(last - first) // SEGMENT_ROWS)
        for start, end in pairwise(first + (last - first) * piece // pieces for piece in range(pieces + 1)):
            segments.append((start, end, ending_at[follows.get(start, start - 1)]))
            ending_at[end - 1] = len(segments)
    return np.array(segments, np.int64)
