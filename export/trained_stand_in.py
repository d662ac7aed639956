"""Rewrites a SmolLM2 model as a causal, all-full-attention d3 checkpoint with the same outputs.

It shows how rounding acts on trained weights. It has no delta-rule layers and picks options poorly.
"""

import json
import math
import string
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

from d3_export import safetensors, stand_in
from d3_export.config import CODE_COUNT, FULL, text_config, vision_config
from d3_export.layout import text_shapes, vision_shapes
from d3_export.safetensors import Floats
from d3_export.tokenizer_file import MEDIA_CONTROL_TOKENS, TEXT_CONTROL_TOKENS, tokenizer_json

ORIGINALS = {"trained": "SmolLM2-135M", "trained-360m": "SmolLM2-360M"}
# The original has no head norms. q and k this small leave only epsilon under the root, which makes the norms linear.
SHRINK = 2.0**-24


def original_model(name: str) -> Path:
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(snapshot_download(f"HuggingFaceTB/{ORIGINALS[name]}-Instruct", allow_patterns=files))


def write_trained(model: str, folder: Path) -> None:
    original = original_model(model)
    geometry = _geometry(json.loads((original / "config.json").read_bytes()))
    code_ids = write_untrained(folder, original, stand_in.tiny_config(**geometry) | {"dtype": "float32"}, "causal")
    source = safetensors.read_header(original / "model.safetensors")

    def weight(name: str) -> Floats:
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            return np.full(geometry["head_dim"], math.sqrt(geometry["rms_norm_eps"]) / SHRINK - 1, np.float32)
        return _rewrite(name, source[f"model.{name}"].read(), geometry["num_attention_heads"])

    readout = source["model.embed_tokens.weight"].read()[code_ids]  # tied to the output
    write_weights(folder, f"{ORIGINALS[model].lower()}-stand-in", "F32", weight, readout)


def write_untrained(folder: Path, original: Path, config: dict[str, Any], attention_mode: str) -> list[int]:
    """A random checkpoint with the original's vocabulary. Returns the token ids of its codes."""
    tokenizer = _tokenizer(json.loads((original / "tokenizer.json").read_bytes()))
    vocabulary = tokenizer["model"]["vocab"]
    letters = string.ascii_uppercase
    codes = [code for code in (*letters, *map("".join, product(letters, letters))) if code in vocabulary][:CODE_COUNT]
    keys = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = config | {key: vocabulary[token] for key, token in zip(keys, MEDIA_CONTROL_TOKENS, strict=True)}
    stand_in.write_random(folder, config, name="", attention_mode=attention_mode, tokenizer=tokenizer, codes=codes)
    return [vocabulary[code] for code in codes]


def write_weights(folder: Path, model_name: str, dtype: str, weight: Callable[[str], Floats], readout: Floats) -> None:
    """Replaces the decoder and the readout of an untrained checkpoint. Its vision tower stays random."""
    config = json.loads((folder / "config.json").read_bytes())
    tower = vision_shapes(vision_config(config))
    random = safetensors.read_header(folder / "model.safetensors")
    vision = {name: random[name].read() for name in tower}

    def values(name: str) -> list[Floats]:
        return [vision[name] if name in vision else weight(name.removeprefix("language_model."))]

    safetensors.write(folder / "model.safetensors", text_shapes(text_config(config)) | tower, dtype, values)
    safetensors.write(folder / "readout.safetensors", {"weight": readout.shape}, "F32", lambda _: [readout])
    stand_in.write_manifest(folder, model_name)


def _rewrite(name: str, weight: Floats, heads: int) -> Floats:
    if name.endswith("norm.weight"):
        return weight - 1
    if name.endswith("q_proj.weight"):  # a gate of zeros halves each head's output; o_proj doubles it again
        queries = weight.reshape(heads, -1, weight.shape[1]) * SHRINK
        return np.concatenate([queries, np.zeros_like(queries)], axis=1)
    if name.endswith("o_proj.weight"):
        return weight * 2
    return weight * SHRINK if name.endswith("k_proj.weight") else weight


def _tokenizer(original: dict[str, Any]) -> dict[str, Any]:
    """The control tokens that the original lacks take over ids of ones that no prompt uses."""
    vocabulary = dict(original["model"]["vocab"])
    controls = ("<|endoftext|>", *TEXT_CONTROL_TOKENS, *MEDIA_CONTROL_TOKENS)
    spare = (token["content"] for token in original["added_tokens"] if token["content"] not in controls)
    for token in controls:
        if token not in vocabulary:
            vocabulary[token] = vocabulary.pop(next(spare))
    return tokenizer_json(vocabulary, original["model"]["merges"], {token: vocabulary[token] for token in controls})


def _geometry(original: dict[str, Any]) -> dict[str, Any]:
    kept = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads rms_norm_eps"
    rope = {"rope_theta": original["rope_theta"], "partial_rotary_factor": 1.0, "mrope_section": [11, 11, 10]}
    return {key: original[key] for key in kept.split()} | {
        "layer_types": [FULL] * original["num_hidden_layers"],
        "head_dim": original["hidden_size"] // original["num_attention_heads"],
        "partial_rotary_factor": 1.0,
        "rope_parameters": stand_in.tiny_config()["text_config"]["rope_parameters"] | rope,
    }
