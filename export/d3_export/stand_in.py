"""Checkpoints in the vendor's layout with seeded random weights. Their answers mean nothing."""

import hashlib
import json
import math
import string
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from d3_export import safetensors
from d3_export.checkpoint import INDEX_FILE, MANIFEST_FILE
from d3_export.config import CODE_COUNT, FULL, LINEAR, AttentionMode, text_config, vision_config
from d3_export.layout import EMBEDDING, VISION_POSITIONS, text_shapes, vision_shapes
from d3_export.safetensors import Floats, Shape
from d3_export.tokenizer_file import MEDIA_CONTROL_TOKENS, TEXT_CONTROL_TOKENS, tokenizer_json

_TINY_ADDED_TOKENS = ("<|endoftext|>", *TEXT_CONTROL_TOKENS, *MEDIA_CONTROL_TOKENS)
_TINY_CODES = [*string.ascii_uppercase, *map("".join, product(string.ascii_uppercase, repeat=2))][:CODE_COUNT]
_BLOCK_VALUES = 1 << 22


def tiny_tokenizer() -> dict[str, Any]:
    """Bytes, the answer codes, and pairs of letters, which keep prompts near their real length."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [*map(chr, printable), *map(chr, range(256, 512 - len(printable)))]
    space, letters = "\u0120", string.ascii_lowercase
    pairs = list(product(letters, letters))
    merges = [
        *((code[0], code[1]) for code in _TINY_CODES if len(code) == 2),
        *pairs,
        *((space, "".join(pair)) for pair in pairs),
    ]
    vocab = {token: number for number, token in enumerate([*alphabet, *map("".join, merges)])}
    return tokenizer_json(vocab, merges, {token: len(vocab) + n for n, token in enumerate(_TINY_ADDED_TOKENS)})


def tiny_config(**text_overrides: Any) -> dict[str, Any]:
    added = {token["content"]: token["id"] for token in tiny_tokenizer()["added_tokens"]}
    text: dict[str, Any] = {
        "model_type": "qwen3_5_text",
        "vocab_size": 1920,
        "hidden_size": 64,
        "intermediate_size": 128,
        "hidden_act": "silu",
        "layer_types": [LINEAR, FULL, LINEAR, FULL],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000,
            "partial_rotary_factor": 0.5,
            "mrope_interleaved": True,
            "mrope_section": [3, 3, 2],
        },
    } | text_overrides
    return {
        "architectures": ["Qwen3_5Model"],
        "model_type": "qwen3_5",
        "dtype": "bfloat16",
        "image_token_id": added["<|image_pad|>"],
        "video_token_id": added["<|video_pad|>"],
        "vision_start_token_id": added["<|vision_start|>"],
        "vision_end_token_id": added["<|vision_end|>"],
        "text_config": text | {"num_hidden_layers": len(text["layer_types"])},
        "vision_config": {
            "model_type": "qwen3_5_vision",
            "depth": 2,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_heads": 2,
            "hidden_act": "gelu_pytorch_tanh",
            "in_channels": 3,
            "patch_size": 16,
            "temporal_patch_size": 2,
            "spatial_merge_size": 2,
            "num_position_embeddings": 2304,
            "deepstack_visual_indexes": [],
            "out_hidden_size": text["hidden_size"],
        },
    }


def write_tiny(folder: Path, *, is_state_once: bool = False) -> None:
    if is_state_once:
        write_random(folder, tiny_config(), name="d3.1-tiny", attention_mode=AttentionMode.PREFIX_BIDIR)
    else:
        write_random(folder, tiny_config(), name="d3-tiny")


def write_random(
    folder: Path,
    config: Mapping[str, Any],
    *,
    name: str,
    seed: int = 0,
    attention_mode: str = AttentionMode.NONCAUSAL,
    tokenizer: Mapping[str, Any] | None = None,
    codes: Sequence[str] | None = None,
    shards: int = 1,
    tensor_prefix: str = "",
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer, codes = tokenizer or tiny_tokenizer(), codes or _TINY_CODES
    text = text_config(config)
    shapes = {
        tensor_prefix + key: shape for key, shape in (text_shapes(text) | vision_shapes(vision_config(config))).items()
    }

    def write_tensors(file: str, held: Mapping[str, Shape], dtype: str) -> None:
        safetensors.write(
            folder / file, held, dtype, lambda tensor: _draw(tensor.removeprefix(tensor_prefix), held[tensor], seed)
        )

    write_tensors("readout.safetensors", {"weight": (CODE_COUNT, text.hidden_size)}, "F32")
    if shards == 1:
        write_tensors("model.safetensors", shapes, "BF16")
    else:
        files = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
        weight_map = {tensor: files[index * shards // len(shapes)] for index, tensor in enumerate(shapes)}
        for file in files:
            write_tensors(file, {tensor: shapes[tensor] for tensor in shapes if weight_map[tensor] == file}, "BF16")
        _write_json(folder / INDEX_FILE, {"metadata": {}, "weight_map": weight_map})

    decision = {
        "format_version": 1,
        "format_id": "d3-code-readout-v1",
        "attention_mode": attention_mode,
        "codes": codes,
        "token_ids": [tokenizer["model"]["vocab"][code] for code in codes],
    }
    _write_json(folder / "config.json", config)
    _write_json(folder / "decision_config.json", decision)
    _write_json(folder / "tokenizer.json", tokenizer)
    _write_json(folder / "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer", "pad_token": "<|endoftext|>"})
    write_manifest(folder, f"{name}-random")


def write_manifest(folder: Path, model_name: str) -> None:
    """Lists the folder's files, and flags it as a stand-in."""
    digests, sizes = {}, {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and path.name != MANIFEST_FILE:
            with path.open("rb") as file:
                digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
            sizes[path.name] = path.stat().st_size
    manifest = {"schema": "d3-package-manifest/1", "model_name": model_name, "stand_in": True}
    _write_json(folder / MANIFEST_FILE, manifest | {"files_sha256": digests, "files_bytes": sizes})


def _write_json(path: Path, value: Any) -> None:
    path.write_bytes(json.dumps(value, ensure_ascii=False).encode())


def _draw(name: str, shape: Shape, seed: int) -> Iterator[Floats]:
    mean, deviation = _distribution(name, shape)
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    count = math.prod(shape)
    for start in range(0, count, _BLOCK_VALUES):
        uniform = generator.random(min(_BLOCK_VALUES, count - start), np.float32)  # far quicker than normal draws
        yield (uniform - np.float32(0.5)) * np.float32(deviation * math.sqrt(12)) + np.float32(mean)


def _distribution(name: str, shape: Shape) -> tuple[float, float]:
    """Mean and deviation, chosen so that every term of the network moves the answer."""
    if name == EMBEDDING:
        return 0, 0.05  # small, as trained ones are, so that the first norm's epsilon shows
    if name == VISION_POSITIONS:
        return 0, 1
    if name.endswith("A_log"):
        return -2, 1.2  # states that last from a few tokens to hundreds
    if name.endswith("dt_bias"):
        return -1, 0.7
    if name.endswith(".bias"):
        return 0, 0.2
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        return 0.3, 0.2  # attention well away from uniform
    if len(shape) == 1:
        stored_without_offset = name.startswith("visual.") or "linear_attn" in name
        return (1 if stored_without_offset else 0), 0.2
    return 0, 1 / math.sqrt(math.prod(shape[1:]))
