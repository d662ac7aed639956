"""Ways to break one term of the network in the reference. Each takes the reference and a stack that undoes it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from d3_export.config import AttentionMode
from d3_reference import Reference, model

Mutation = Callable[[Reference, ExitStack], None]
Change = Callable[[Any], Any]


def _tensors(reference: Reference) -> dict[str, torch.Tensor]:
    return dict(reference.model.named_parameters()) | {"readout": reference.readout}


def tensor(ending: str, change: Change) -> Mutation:
    def mutate(reference: Reference, undo: ExitStack) -> None:
        for name, values in _tensors(reference).items():
            if f".{name}".endswith(f".{ending}"):
                undo.callback(setattr, values, "data", values.data)
                values.data = change(values.data.clone())

    return mutate


def attribute(kind: type, name: str, change: Change) -> Mutation:
    def mutate(reference: Reference, undo: ExitStack) -> None:
        for owner in (reference, *reference.model.modules()):
            if isinstance(owner, kind):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, change(getattr(owner, name)))

    return mutate


def function(name: str, wrapper: Callable[..., Any]) -> Mutation:
    """The wrapper is called in place of transformers' function, with that function as its first argument."""

    def mutate(_: Reference, undo: ExitStack) -> None:
        undo.enter_context(mock.patch.object(qwen, name, partial(wrapper, getattr(qwen, name))))

    return mutate


def _delta_rule(**changes: Change) -> Mutation:
    """Changes the rule's inputs. `q` and `k` come after their L2 norm; `raw_q` and `raw_k` go around it."""

    def wrapper(rule: Callable[..., Any], q: Any, k: Any, v: Any, *, g: Any, beta: Any, **_: Any) -> Any:
        terms = {"q": qwen.l2norm(q), "k": qwen.l2norm(k), "v": v, "g": g, "beta": beta}
        given = terms | {"raw_q": q, "raw_k": k}
        terms |= {name.removeprefix("raw_"): change(given[name]) for name, change in changes.items()}
        return rule(*terms.values(), use_qk_l2norm_in_kernel=False)

    return function("torch_chunk_gated_delta_rule", wrapper)


def other_rotary_pairs(_: Any, x: torch.Tensor) -> torch.Tensor:
    return torch.stack((-x[..., 1::2], x[..., 0::2]), dim=-1).flatten(-2)


def _structural(config: Any) -> dict[str, Mutation]:
    heads, width = config.num_attention_heads, config.head_dim
    repeats = config.linear_num_value_heads // config.linear_num_key_heads

    def tiled(x: torch.Tensor) -> torch.Tensor:
        return x[:, :, ::repeats].repeat(1, 1, repeats, 1)

    def without_gate(weight: torch.Tensor) -> torch.Tensor:
        weight.view(heads, 2, width, -1)[:, 1] = 0
        return weight

    def gates_after_all_queries(weight: torch.Tensor) -> torch.Tensor:
        return weight.view(2, heads, width, -1).transpose(0, 1).reshape(weight.shape)

    def wrong_key_head(rotate: Callable[..., Any], *arguments: Any) -> Any:
        q, k = rotate(*arguments)
        return q, k.roll(1, dims=1)

    offset_norms = ("input_layernorm", "post_attention_layernorm", "q_norm", "k_norm")
    return {
        **{f"{norm} without 1 + w": tensor(f"{norm}.weight", lambda w: w - 1) for norm in offset_norms},
        "gated norm with 1 + w": tensor("linear_attn.norm.weight", lambda w: w + 1),
        "norm epsilon 1e-5": attribute(qwen.Qwen3_5RMSNorm, "eps", lambda _: 1e-5),
        "gated norm epsilon 1e-5": attribute(qwen.Qwen3_5RMSNormGated, "variance_epsilon", lambda _: 1e-5),
        "gated norm's gate is a sigmoid": attribute(qwen.Qwen3_5RMSNormGated, "activation", lambda _: "sigmoid"),
        "MLP's gate is a GELU": attribute(qwen.Qwen3_5MLP, "act_fn", lambda _: torch.nn.GELU()),
        "convolution taps reversed": tensor("conv1d.weight", lambda w: w.flip(-1)),
        "convolution without its oldest tap": tensor("conv1d.weight", lambda w: w * torch.tensor([0, 1, 1, 1])),
        "convolution without SiLU": attribute(qwen.Qwen3_5GatedDeltaNet, "activation", lambda _: None),
        "q without L2 norm": _delta_rule(raw_q=torch.clone),
        "k without L2 norm": _delta_rule(raw_k=lambda k: k / k.norm(dim=-1).max()),  # bounded, or the state overflows
        "q without its scale": _delta_rule(q=lambda q: q * q.shape[-1] ** 0.5),
        "no decay": _delta_rule(g=torch.zeros_like),
        "beta is 1": _delta_rule(beta=torch.ones_like),
        "no delta correction": _delta_rule(beta=lambda beta: beta * 2**-20, v=lambda v: v * 2**20),
        "linear heads tiled, not repeated": _delta_rule(q=tiled, k=tiled),
        "queries meet the wrong key head": function("apply_rotary_pos_emb", wrong_key_head),
        "no attention gate": tensor("q_proj.weight", without_gate),
        "attention gates laid out after all queries": tensor("q_proj.weight", gates_after_all_queries),
        "attention scale 5% off": attribute(qwen.Qwen3_5Attention, "scaling", lambda scale: scale * 1.05),
        "no rotation": attribute(qwen.Qwen3_5TextRotaryEmbedding, "inv_freq", torch.zeros_like),
        "rotation backwards": attribute(qwen.Qwen3_5TextRotaryEmbedding, "inv_freq", torch.neg),
        "another rotary base": attribute(qwen.Qwen3_5TextRotaryEmbedding, "inv_freq", lambda rate: rate ** (6 / 7)),
        "rotary pairs are neighbours": function("rotate_half", other_rotary_pairs),
        "no temperature": attribute(Reference, "temperature", lambda _: 1.0),
    }


def list_mask_mutations(own_mode: str) -> Iterator[tuple[str, Mutation]]:
    for mode in AttentionMode:
        if mode != own_mode:
            yield f"the mask of {mode}", attribute(Reference, "attention_mode", lambda _, mode=mode: mode)
    if own_mode.startswith("prefix_"):
        yield from ((f"the split is off by {offset}", partial(_shift_split, offset)) for offset in (-1, 1))


def _shift_split(offset: int, _: Reference, undo: ExitStack) -> None:
    build = model.build_prefix_mask
    undo.enter_context(
        mock.patch.object(model, build.__name__, lambda mode, real, splits: build(mode, real, splits + offset))
    )


def tensor_mutations(names: Iterable[str]) -> Iterator[tuple[str, Mutation]]:
    for name in names:
        yield f"{name} zeroed", tensor(name, torch.zeros_like)
        yield f"{name} shifted by a row", tensor(name, lambda values: values.roll(1, dims=0))


def mutations(reference: Reference) -> Iterator[tuple[str, Mutation]]:
    yield from tensor_mutations(name for name in _tensors(reference) if not name.startswith("visual."))
    yield from _structural(reference.model.config.text_config).items()
    yield from list_mask_mutations(reference.attention_mode)


# Goes through the same patches and changes nothing, so it must not be caught.
HARMLESS = _delta_rule()
