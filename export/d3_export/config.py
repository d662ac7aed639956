"""The two config files of a checkpoint, as typed values. Whatever the graphs would run wrongly is refused by name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from d3_export.errors import ExportError

CODE_COUNT = 255
LINEAR, FULL = "linear_attention", "full_attention"
PATCH_SHAPE = (3, 2, 16, 16)  # channels, frames, y, x
MERGED_PATCHES = 4
_REQUIRED: Any = object()


class AttentionMode(StrEnum):
    """The full-attention layers' mask. In all but NONCAUSAL, a prompt's state block never sees its question block."""

    NONCAUSAL = "noncausal_full_attention"
    PREFIX_BIDIR = "prefix_bidir"
    PREFIX_CAUSAL = "prefix_causal"
    CAUSAL = "causal"

    @property
    def is_state_once(self) -> bool:
        return self != self.NONCAUSAL

    @property
    def is_state_causal(self) -> bool:
        return self in (self.PREFIX_CAUSAL, self.CAUSAL)

    @property
    def is_question_causal(self) -> bool:
        return self == self.CAUSAL


@dataclass(frozen=True)
class TextConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layer_types: tuple[str, ...]
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    rms_norm_eps: float
    rope_theta: float
    rotary_dim: int
    mrope_section: tuple[int, ...]


@dataclass(frozen=True)
class VisionConfig:
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_position_embeddings: int
    out_hidden_size: int


@dataclass(frozen=True)
class DecisionConfig:
    codes: tuple[str, ...]
    token_ids: tuple[int, ...]
    temperature: float
    max_length: int | None
    attention_mode: AttentionMode


@dataclass(frozen=True)
class _Section:
    where: str
    values: Mapping[str, Any]

    def refuse(self, key: str, needed: str) -> ExportError:
        found = f"is {self.values[key]!r:.80}" if key in self.values else "is missing"
        return ExportError(f"unsupported checkpoint: {self.where}{key} {found}; it must be {needed}")

    def one_of(self, key: str, *allowed: Any, default: Any = _REQUIRED) -> Any:
        value = self.values.get(key, default)
        if value not in allowed:
            raise self.refuse(key, " or ".join("absent" if item is None else repr(item) for item in allowed))
        return value

    def count(self, key: str, multiple_of: int = 1) -> int:
        value = self.values.get(key)
        if type(value) is not int or value < 1 or value % multiple_of:
            raise self.refuse(key, f"a positive multiple of {multiple_of}" if multiple_of > 1 else "a positive integer")
        return value

    def positive(self, key: str, default: Any = _REQUIRED) -> float:
        value = self.values.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.refuse(key, "a positive, finite number")
        return float(value)

    def items(self, key: str, kind: type, length: int) -> tuple[Any, ...]:
        value = self.values.get(key)
        if not isinstance(value, list) or len(value) != length or any(type(item) is not kind for item in value):
            raise self.refuse(key, f"a list of {length} values of type {kind.__name__}")
        return tuple(value)

    def section(self, key: str) -> _Section:
        if not isinstance(self.values.get(key), dict):
            raise self.refuse(key, "an object")
        return _Section(f"{self.where}{key}.", self.values[key])


def text_config(config: Mapping[str, Any]) -> TextConfig:
    root = _Section("config.json: ", config)
    root.one_of("model_type", "qwen3_5")
    text = root.section("text_config")
    for section in (root, text):
        section.one_of("quantization_config", None, default=None)
    text.one_of("hidden_act", "silu", "swish", default="silu")
    text.one_of("output_gate_type", "silu", "swish", default="silu")
    text.one_of("attention_bias", False, default=False)
    text.one_of("attn_output_gate", True, default=True)
    text.one_of("linear_conv_kernel_dim", 4)
    text.one_of("rope_scaling", None, default=None)
    text.one_of("num_experts", None, 0, default=None)
    layer_types = text.items("layer_types", str, text.count("num_hidden_layers"))
    if not set(layer_types) <= {LINEAR, FULL}:
        raise text.refuse("layer_types", f"made of {LINEAR!r} and {FULL!r}")

    rope = text.section("rope_parameters")
    rope.one_of("rope_type", "default", default="default")
    rope.one_of("mrope_interleaved", True, default=True)
    head_dim = text.count("head_dim", multiple_of=8)
    rotated_share = rope.positive("partial_rotary_factor", text.values.get("partial_rotary_factor", 0.25))
    rotary_dim = int(head_dim * rotated_share)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise rope.refuse("partial_rotary_factor", "a share of head_dim that gives an even count")

    key_value_heads, linear_key_heads = text.count("num_key_value_heads"), text.count("linear_num_key_heads")
    return TextConfig(
        vocab_size=text.count("vocab_size"),
        hidden_size=text.count("hidden_size"),
        intermediate_size=text.count("intermediate_size"),
        layer_types=layer_types,
        num_attention_heads=text.count("num_attention_heads", multiple_of=key_value_heads),
        num_key_value_heads=key_value_heads,
        head_dim=head_dim,
        linear_num_key_heads=linear_key_heads,
        linear_num_value_heads=text.count("linear_num_value_heads", multiple_of=linear_key_heads),
        linear_key_head_dim=text.count("linear_key_head_dim"),
        linear_value_head_dim=text.count("linear_value_head_dim"),
        rms_norm_eps=text.positive("rms_norm_eps"),
        rope_theta=rope.positive("rope_theta"),
        rotary_dim=rotary_dim,
        mrope_section=rope.items("mrope_section", int, 3),
    )


def vision_config(config: Mapping[str, Any]) -> VisionConfig:
    root = _Section("config.json: ", config)
    vision = root.section("vision_config")
    vision.one_of("in_channels", 3)
    vision.one_of("temporal_patch_size", 2)
    vision.one_of("patch_size", 16)
    vision.one_of("spatial_merge_size", 2)
    vision.one_of("hidden_act", "gelu_pytorch_tanh")
    vision.one_of("deepstack_visual_indexes", [], None, default=None)
    if vision.values.get("rope_parameters") is not None:
        rope = vision.section("rope_parameters")
        rope.one_of("rope_theta", 10000, default=10000)
        rope.one_of("rope_type", "axial", "default", default="axial")
    positions = vision.count("num_position_embeddings")
    if math.isqrt(positions) ** 2 != positions:
        raise vision.refuse("num_position_embeddings", "a square number")
    heads = vision.count("num_heads")
    return VisionConfig(
        depth=vision.count("depth"),
        hidden_size=vision.count("hidden_size", multiple_of=4 * heads),
        intermediate_size=vision.count("intermediate_size"),
        num_heads=heads,
        num_position_embeddings=positions,
        out_hidden_size=vision.one_of("out_hidden_size", root.section("text_config").count("hidden_size")),
    )


def check_preprocessor(file: str, config: Mapping[str, Any]) -> None:
    """The file's size limits are not checked: the vendor's runtime overrides them."""
    root = _Section(f"{file}: ", config)
    usual = {
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    for key, value in (usual | {"do_resize": True, "do_rescale": True, "do_normalize": True, "resample": 3}).items():
        root.one_of(key, value, default=value)


def decision_config(config: Mapping[str, Any]) -> DecisionConfig:
    root = _Section("decision_config.json: ", config)
    root.one_of("format_version", 1)
    root.one_of("format_id", "d3-code-readout-v1")
    root.one_of("prompt", "d3", default="d3")
    root.one_of("pooling", "last", default="last")
    root.one_of("readout_dtype", "float32", "bfloat16", default="float32")
    root.one_of("prompt_layout", None, default=None)
    root.one_of("temperature_by_questions", None, default=None)
    mode = AttentionMode(root.one_of("attention_mode", *map(str, AttentionMode), default="causal"))
    max_length = config.get("max_length")
    if max_length is not None and (type(max_length) is not int or max_length < 16):
        raise root.refuse("max_length", "null or an integer of 16 or more")
    codes, token_ids = root.items("codes", str, CODE_COUNT), root.items("token_ids", int, CODE_COUNT)
    for key, values in (("codes", codes), ("token_ids", token_ids)):
        if len(set(values)) != CODE_COUNT:
            raise root.refuse(key, "free of duplicates")
    return DecisionConfig(codes, token_ids, root.positive("temperature", 1.0), max_length, mode)
