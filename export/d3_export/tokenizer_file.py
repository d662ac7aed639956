"""Writes the tokenizer that the vendor really runs, which is not the checkpoint's tokenizer.json as it stands."""

from collections.abc import Iterable, Mapping
from typing import Any

from d3_export.checkpoint import Checkpoint
from d3_export.errors import ExportError

# The vendor's loader splits with Qwen2's pattern, which lacks the \p{M} of the pattern in the file.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEXT_CONTROL_TOKENS = ("<|im_start|>", "<|im_end|>", "<think>", "</think>")
MEDIA_CONTROL_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def tokenizer_json(vocab: Mapping[str, int], merges: Iterable[Any], added: Mapping[str, int]) -> dict[str, Any]:
    # Every added token is marked special, so that one switch keeps them all out of users' text.
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    split = {"type": "Split", "pattern": {"Regex": SPLIT_PATTERN}, "behavior": "Isolated", "invert": False}
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": added[token], "content": token, **flags} for token in sorted(added, key=added.__getitem__)
        ],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL]},
        "post_processor": None,
        "decoder": _BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": None,
            "continuing_subword_prefix": "",
            "end_of_word_suffix": "",
            "fuse_unk": False,
            "byte_fallback": False,
            "ignore_merges": False,
            "vocab": vocab,
            "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        },
    }


def vendor_tokenizer(checkpoint: Checkpoint, control_tokens: Iterable[str]) -> dict[str, Any]:
    stock = checkpoint.json("tokenizer.json")
    listed = checkpoint.json("tokenizer_config.json").get("added_tokens_decoder", {})
    try:
        added = {token["content"]: int(token["id"]) for token in stock["added_tokens"]}
        added |= {token["content"]: int(number) for number, token in listed.items()}
        vocab = dict(stock["model"]["vocab"])
        tokenizer = tokenizer_json(vocab, stock["model"]["merges"], added)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ExportError(f"unsupported checkpoint: tokenizer.json is not a BPE tokenizer ({error!r})") from error
    for token in control_tokens:
        if token not in added:
            raise ExportError(f"unsupported checkpoint: the tokenizer has no {token} token")
    if max(*vocab.values(), *added.values()) >= checkpoint.text.vocab_size:
        raise ExportError("unsupported checkpoint: the tokenizer has more tokens than config.json's vocab_size")
    for code, token_id in zip(checkpoint.decision.codes, checkpoint.decision.token_ids, strict=True):
        if vocab.get(code) != token_id:
            raise ExportError(f"unsupported checkpoint: decision_config.json: code {code!r} is not token {token_id}")
    return tokenizer
