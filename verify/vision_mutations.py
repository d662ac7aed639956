"""Ways to break one term of the vision tower, of the pixels that it is given, or of the positions of its rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from d3_reference import Reference
from verify.mutations import Change, Mutation, attribute, function, other_rotary_pairs, tensor, tensor_mutations

# They move a probability by less than rounding does, so they are looked for in the tower's rows.
FAINT = {
    "the blocks' GELU is exact": attribute(qwen.Qwen3_5VisionMLP, "act_fn", lambda _: torch.nn.GELU()),
    "the merger's GELU uses tanh": attribute(qwen.Qwen3_5VisionPatchMerger, "act_fn", lambda _: torch.nn.GELU("tanh")),
}


def _pixels(change: Change) -> Mutation:
    """The change sees [blocks, row in block, column in block, channel, frame, y, x]."""

    def hook(_: Any, given: tuple[torch.Tensor]) -> torch.Tensor:
        return change(given[0].view(-1, 2, 2, 3, 2, 16, 16)).reshape(given[0].shape)

    def mutate(reference: Reference, undo: ExitStack) -> None:
        undo.enter_context(reference.model.visual.patch_embed.register_forward_pre_hook(hook))

    return mutate


def _positions(change: Change) -> Mutation:
    """The change sees [time, row and column; prompts; tokens]."""

    def mutate(reference: Reference, undo: ExitStack) -> None:
        right = reference.positions
        undo.enter_context(mock.patch.object(reference, "positions", lambda *given: change(right(*given))))

    return mutate


def _no_step_back(positions: torch.Tensor) -> torch.Tensor:
    """Each picture starts at its token's index, as if the one before had advanced the count by all its tokens."""
    time, index = positions[0], torch.arange(positions.shape[-1])
    starts = torch.where(time != time.roll(1, dims=-1), index, 0).cummax(dim=-1).values
    return positions - time + starts


def _nearest(right: Callable[..., Any], *given: Any, **options: Any) -> Any:
    indices, weights = right(*given, **options)
    return indices, torch.nn.functional.one_hot(weights.argmax(dim=1), 4).float()


def _neighbour_pairs(_: Any, q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
    return tuple(x * cos[:, None] + other_rotary_pairs(None, x) * sin[:, None] for x in (q, k))


def _one_sequence(right: Callable[..., Any], *given: Any, **options: Any) -> Any:
    bounds, longest = right(*given, **options)
    return bounds[[0, -1]], longest


def vision_mutations(reference: Reference) -> Iterator[tuple[str, Mutation]]:
    yield from tensor_mutations(name for name, _ in reference.model.visual.named_parameters(prefix="visual"))
    tower, rotary = qwen.Qwen3_5VisionModel, qwen.Qwen3_5VisionRotaryEmbedding
    interpolation = "get_vision_interpolation_indices_and_weights"
    yield from {
        "position table transposed": tensor(
            "pos_embed.weight", lambda w: w.view(48, 48, -1).transpose(0, 1).flatten(0, 1)
        ),
        "position table's corners not aligned": attribute(tower, "interpolation_align_corners", lambda _: False),
        "position table sampled bicubically": attribute(tower, "interpolation_mode", lambda _: "bicubic"),
        "position table sampled at the nearest entry": function(interpolation, _nearest),
        "position table in row order, not by blocks": function(
            interpolation, lambda right, *given, **options: right(*given, **options | {"spatial_merge_size": 1})
        ),
        "no patch rotation": attribute(rotary, "inv_freq", torch.zeros_like),
        "patch rotation backwards": attribute(rotary, "inv_freq", torch.neg),
        "another base for patch rotation": attribute(rotary, "inv_freq", lambda rate: rate**1.25),
        "patch rotation swaps rows and columns": function(
            "get_vision_position_ids", lambda right, *given, **options: right(*given, **options).flip(-1)
        ),
        "patch rotary pairs are neighbours": function("apply_rotary_pos_emb_vision", _neighbour_pairs),
        "tower's attention scale 20% off": attribute(qwen.Qwen3_5VisionAttention, "scaling", lambda scale: scale * 1.2),
        "attention across pairs of frames": function("get_vision_attention_seqlens", _one_sequence),
        "the blocks' GELU is a SiLU": attribute(qwen.Qwen3_5VisionMLP, "act_fn", lambda _: torch.nn.SiLU()),
        "the merger's GELU is a SiLU": attribute(qwen.Qwen3_5VisionPatchMerger, "act_fn", lambda _: torch.nn.SiLU()),
        "blocks of patches in reverse": _pixels(lambda x: x.flip(0)),
        "a block's patches by column": _pixels(lambda x: x.transpose(1, 2)),
        "a patch's pixels by column": _pixels(lambda x: x.transpose(5, 6)),
        "blue, green, red": _pixels(lambda x: x.flip(3)),
        "frame slots swapped": _pixels(lambda x: x.flip(4)),
        "the first frame in both slots": _pixels(lambda x: x[:, :, :, :, [0, 0]]),
        "frames laid out before channels": _pixels(lambda x: x.transpose(3, 4)),
        "pixels from 0 to 1": _pixels(lambda x: (x + 1) / 2),
        "M-RoPE swaps rows and columns": _positions(lambda p: p[[0, 2, 1]]),
        "M-RoPE swaps time and rows": _positions(lambda p: p[[1, 0, 2]]),
        "M-RoPE without rows": _positions(lambda p: p[[0, 0, 2]]),
        "M-RoPE without columns": _positions(lambda p: p[[0, 1, 0]]),
        "pad tokens placed like text": _positions(lambda p: torch.arange(p.shape[-1]).expand_as(p)),
        "a picture advances the count by its tokens": _positions(_no_step_back),
    }.items()
