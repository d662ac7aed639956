"""Random GGUF files with a checkpoint's text geometry, its order of layer kinds included.

They differ from it in two ways, both in llama.cpp's favour: attention is causal, and the vocabulary is only as large as
d3's readout, so that no time goes on logits that a decision does not need.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from d3_export.config import CODE_COUNT, FULL, TextConfig, text_config

_TYPES = {
    "bf16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_VOCABULARY = CODE_COUNT + 1
_TAPS = 4


def cached_gguf(checkpoint: Path, precision: str, cache: Path) -> Path:
    text = text_config(json.loads((checkpoint / "config.json").read_bytes()))
    path = cache / f"random-{hashlib.sha256(repr(text).encode()).hexdigest()[:12]}-{precision}.gguf"
    if not path.exists():
        _write(text, precision, partial := path.with_suffix(".partial"))
        partial.replace(path)
    return path


def _write(text: TextConfig, precision: str, path: Path) -> None:
    matrix_type, file_type = _TYPES[precision]
    writer = gguf.GGUFWriter(path, "qwen35")
    writer.add_file_type(file_type)
    _add_geometry(writer, text)
    generator, matrices = np.random.default_rng(0), {}
    for name, shape in _tensors(text):
        if len(shape) == 1 or "conv1d" in name:
            sign = -1 if name.endswith("ssm_a") else 1  # it holds -exp(A_log)
            writer.add_tensor(name, sign * generator.uniform(0.1, 1, shape).astype(np.float32))
            continue
        if shape not in matrices:  # the file holds a copy for each layer, so the traffic from memory is real
            values = generator.standard_normal(shape, np.float32) * np.float32(shape[1] ** -0.5)
            matrices[shape] = gguf.quantize(values, matrix_type)
        writer.add_tensor(name, matrices[shape], raw_dtype=matrix_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_geometry(writer: gguf.GGUFWriter, text: TextConfig) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(_VOCABULARY)
    writer.add_context_length(262_144)
    writer.add_block_count(len(text.layer_types))
    writer.add_array("qwen35.attention.recurrent_layers", [kind != FULL for kind in text.layer_types])
    writer.add_embedding_length(text.hidden_size)
    writer.add_feed_forward_length(text.intermediate_size)
    writer.add_head_count(text.num_attention_heads)
    writer.add_head_count_kv(text.num_key_value_heads)
    writer.add_key_length(text.head_dim)
    writer.add_value_length(text.head_dim)
    writer.add_layer_norm_rms_eps(text.rms_norm_eps)
    writer.add_rope_freq_base(text.rope_theta)
    writer.add_rope_dimension_count(text.rotary_dim)
    writer.add_rope_dimension_sections([*text.mrope_section, 0])
    writer.add_ssm_conv_kernel(_TAPS)
    writer.add_ssm_inner_size(text.linear_num_value_heads * text.linear_value_head_dim)
    writer.add_ssm_state_size(text.linear_key_head_dim)
    writer.add_ssm_time_step_rank(text.linear_num_value_heads)
    writer.add_ssm_group_count(text.linear_num_key_heads)


def _tensors(text: TextConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, inner, heads = text.hidden_size, text.intermediate_size, text.linear_num_value_heads
    queries, keys = text.num_attention_heads * text.head_dim, text.num_key_value_heads * text.head_dim
    values = heads * text.linear_value_head_dim
    channels = 2 * text.linear_num_key_heads * text.linear_key_head_dim + values
    common = {
        "attn_norm.weight": (width,),
        "post_attention_norm.weight": (width,),
        "ffn_gate.weight": (inner, width),
        "ffn_up.weight": (inner, width),
        "ffn_down.weight": (width, inner),
    }
    full = {
        "attn_q.weight": (2 * queries, width),
        "attn_k.weight": (keys, width),
        "attn_v.weight": (keys, width),
        "attn_output.weight": (width, queries),
        "attn_q_norm.weight": (text.head_dim,),
        "attn_k_norm.weight": (text.head_dim,),
    }
    linear = {
        "attn_qkv.weight": (channels, width),
        "attn_gate.weight": (values, width),
        "ssm_alpha.weight": (heads, width),
        "ssm_beta.weight": (heads, width),
        "ssm_conv1d.weight": (channels, _TAPS),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_norm.weight": (text.linear_value_head_dim,),
        "ssm_out.weight": (width, values),
    }
    yield "token_embd.weight", (_VOCABULARY, width)
    yield "output_norm.weight", (width,)
    for index, kind in enumerate(text.layer_types):
        for name, shape in (common | (full if kind == FULL else linear)).items():
            yield f"blk.{index}.{name}", shape
