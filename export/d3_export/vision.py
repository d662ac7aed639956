"""The vision tower, written once against a kernel set. Activations are [1, patches, width]."""

import math
from dataclasses import replace

import numpy as np

from d3_export.checkpoint import Checkpoint
from d3_export.config import MERGED_PATCHES, PATCH_SHAPE, VisionConfig
from d3_export.graph import Value, tensor_type
from d3_export.kernels.base import Kernels
from d3_export.parameters import Heads, Linear, Norm

_EPSILON = 1e-6
_MID_GREY = 127.5


def build_vision(
    checkpoint: Checkpoint, config: VisionConfig, kernels: Kernels, patches: int | str = "patches"
) -> None:
    """One picture's patches in, a row of the decoder's width out for every four patches."""
    graph, products = kernels.graph, kernels.products
    width, patch_values = config.hidden_size, math.prod(PATCH_SHAPE)
    heads = Heads(config.num_heads, config.num_heads, width // config.num_heads)

    def linear(name: str) -> Linear:
        return Linear(checkpoint.parameter(f"visual.{name}.weight"), checkpoint.parameter(f"visual.{name}.bias"))

    def norm(name: str) -> Norm:
        module = linear(name)
        return Norm(module.weight, _EPSILON, module.bias)

    with graph.scope("input"):
        pixels = graph.cast(graph.input("patches", tensor_type(np.uint8, [1, patches, patch_values])), products.dtype)
        grey = graph.constant(_MID_GREY, products.dtype)
        pixels = graph.op("Div", graph.op("Sub", pixels, grey), grey)
        position_embeddings = graph.input("position_embeddings", tensor_type(np.float32, [1, patches, width]))
        rotation = kernels.rotation(graph.input("angles", tensor_type(np.float32, [1, patches, heads.size // 2])))
        embed = linear("patch_embed.proj")
        flat = embed.weight.derive("flat", lambda values: values.reshape(width, -1), (width, patch_values))
        x = products.add_product(products.narrow(position_embeddings), pixels, replace(embed, weight=flat))

    def block(x: Value, name: str) -> Value:
        with graph.scope("attention"):
            fused = linear(f"{name}.attn.qkv")
            parts = [fused.part(part, index, 3) for index, part in enumerate(("query", "key", "value"))]
            query, key, value = products.project(x, norm(f"{name}.norm1"), parts)
            query, key = (kernels.rotate(y, rotation, heads.queries, heads.size, heads.size) for y in (query, key))
            mixed = kernels.attend(query, key, value, heads)

        def update(x: Value, mixed: Value) -> Value:
            with graph.scope("attention"):
                x = products.add_product(x, mixed, linear(f"{name}.attn.proj"))
            with graph.scope("mlp"):
                (hidden,) = products.project(x, norm(f"{name}.norm2"), [linear(f"{name}.mlp.linear_fc1")])
                return products.add_product(x, kernels.gelu(hidden, exact=False), linear(f"{name}.mlp.linear_fc2"))

        return kernels.by_rows(update, x, mixed)

    for index in range(config.depth):
        with graph.scope(f"blocks.{index}"):
            x = block(x, f"blocks.{index}")

    with graph.scope("merger"):
        x = graph.reshape(products.normalise(x, norm("merger.norm")), 1, -1, MERGED_PATCHES * width)
        x = kernels.gelu(products.product(x, linear("merger.linear_fc1")), exact=True)
        x = graph.reshape(products.product(x, linear("merger.linear_fc2")), -1, config.out_hidden_size)
        rows = patches // MERGED_PATCHES if isinstance(patches, int) else "tokens"
        graph.output("features", products.widen(x), tensor_type(np.float32, [rows, config.out_hidden_size]))
