"""The name and shape of every tensor in a checkpoint."""

from d3_export.config import FULL, MERGED_PATCHES, PATCH_SHAPE, TextConfig, VisionConfig
from d3_export.safetensors import Shape

EMBEDDING = "language_model.embed_tokens.weight"
VISION_POSITIONS = "visual.pos_embed.weight"


def text_shapes(config: TextConfig) -> dict[str, Shape]:
    width, mlp_width, head = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    value_heads = config.linear_num_value_heads
    values = value_heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    full: dict[str, Shape] = {
        "self_attn.q_proj.weight": (2 * queries, width),
        "self_attn.k_proj.weight": (keys, width),
        "self_attn.v_proj.weight": (keys, width),
        "self_attn.o_proj.weight": (width, queries),
        "self_attn.q_norm.weight": (head,),
        "self_attn.k_norm.weight": (head,),
    }
    linear: dict[str, Shape] = {
        "linear_attn.in_proj_qkv.weight": (channels, width),
        "linear_attn.in_proj_z.weight": (values, width),
        "linear_attn.in_proj_a.weight": (value_heads, width),
        "linear_attn.in_proj_b.weight": (value_heads, width),
        "linear_attn.conv1d.weight": (channels, 1, 4),
        "linear_attn.A_log": (value_heads,),
        "linear_attn.dt_bias": (value_heads,),
        "linear_attn.norm.weight": (config.linear_value_head_dim,),
        "linear_attn.out_proj.weight": (width, values),
    }
    common: dict[str, Shape] = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "mlp.gate_proj.weight": (mlp_width, width),
        "mlp.up_proj.weight": (mlp_width, width),
        "mlp.down_proj.weight": (width, mlp_width),
    }
    shapes: dict[str, Shape] = {EMBEDDING: (config.vocab_size, width), "language_model.norm.weight": (width,)}
    for index, kind in enumerate(config.layer_types):
        for name, shape in ((full if kind == FULL else linear) | common).items():
            shapes[f"language_model.layers.{index}.{name}"] = shape
    return shapes


def vision_shapes(config: VisionConfig) -> dict[str, Shape]:
    width, mlp_width = config.hidden_size, config.intermediate_size
    merged = MERGED_PATCHES * width
    block: dict[str, Shape] = {
        "norm1": (width,),
        "norm2": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "mlp.linear_fc1": (mlp_width, width),
        "mlp.linear_fc2": (width, mlp_width),
    }
    modules: dict[str, Shape] = {
        "patch_embed.proj": (width, *PATCH_SHAPE),
        **{f"blocks.{index}.{name}": shape for index in range(config.depth) for name, shape in block.items()},
        "merger.norm": (width,),
        "merger.linear_fc1": (merged, merged),
        "merger.linear_fc2": (config.out_hidden_size, merged),
    }
    shapes: dict[str, Shape] = {VISION_POSITIONS: (config.num_position_embeddings, width)}
    for name, shape in modules.items():
        shapes |= {f"visual.{name}.weight": shape, f"visual.{name}.bias": shape[:1]}
    return shapes
