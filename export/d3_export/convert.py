"""Writes a model folder. docs/model-folder.md describes the result."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from d3_export.calibration import NO_SAMPLES, Calibration, Samples
from d3_export.checkpoint import Checkpoint
from d3_export.formats import DEFAULT_FORMAT, DEFAULT_PATCHES, check_options
from d3_export.graph_files import GraphWriter, precision_named
from d3_export.kernels.int8 import Int8Products
from d3_export.tokenizer_file import MEDIA_CONTROL_TOKENS, TEXT_CONTROL_TOKENS, vendor_tokenizer
from d3_export.weights_file import TABLES_FILE, WEIGHTS_FILE, WeightsFile

USUAL_BUCKETS = (128, 256, 384, 512, 1024, 2048)
# What int8 leaves in fp32, in ever larger steps, when the answers drift too far.
DECODER_FLOAT_STEPS = ((), (".k_proj", ".o_proj", ".out_proj"), (".k_proj", ".o_proj", ".out_proj", ".down_proj"))
TOWER_FLOAT_STEPS = ((), ("patch_embed", "attn.proj", "merger"), ("visual.",))


def convert(
    checkpoint: Path,
    out: Path,
    *,
    format: str = DEFAULT_FORMAT,
    precision: str = "fp32",
    seq_lens: Sequence[int] = (),
    patches: int = DEFAULT_PATCHES,
    vision: bool = True,
    float_projections: Sequence[str] = (),
    samples: Samples = NO_SAMPLES,
    signs: int = 0,
) -> dict[str, Any]:
    """Fills the empty folder `out`, and returns the metadata: saving that is the caller's last step.

    `samples` calibrate int8. `signs` picks one of many equally good roundings, so that a gate can tell luck from merit.
    """
    check_options(precision, seq_lens, format)
    source = Checkpoint(checkpoint)
    tower = source.vision_tower() if vision else None
    tokenizer = _write_tokenizer(source, out, TEXT_CONTROL_TOKENS + (MEDIA_CONTROL_TOKENS if tower else ()))
    licences = [name for name in ("LICENSE", "NOTICE") if (checkpoint / name).is_file()]
    for name in licences:
        shutil.copyfile(checkpoint / name, out / name)

    lengths = sorted(set(seq_lens))
    first = TABLES_FILE if format == "ncnn" else WEIGHTS_FILE
    others: list[str] = []
    with (out / first).open("wb") as file:
        writer = GraphWriter(source, tower, out, WeightsFile(file))
        if format == "ncnn":
            from d3_export import ncnn

            writer.write_tables(writer.weights)
            writer.graphs, others = ncnn.write(source, tower, out, lengths[0], patches)
        elif format == "onnx-portable":
            others = [TABLES_FILE]
            with (out / TABLES_FILE).open("wb") as tables:
                writer.write_portable(lengths, patches, WeightsFile(tables))
        else:
            moment_of = Calibration(source, tower, samples).moment_of
            int8 = partial(Int8Products, float_projections=float_projections, moment_of=moment_of, signs=signs)
            writer.write_all(precision_named(precision, int8), lengths)

    files = dict.fromkeys([first, "tokenizer.json", *(graph["file"] for graph in writer.graphs), *others, *licences])
    return {
        "format_version": 2 if source.decision.attention_mode.is_state_once else 1,  # the lowest that describes it
        "format": format,
        "model_name": str(source.manifest.get("model_name") or checkpoint.resolve().name),
        "stand_in": bool(source.manifest.get("stand_in")),
        "checkpoint_sha256": hashlib.sha256("".join(map(_sha256, source.deciding_files())).encode()).hexdigest(),
        "precision": precision,
        "float_projections": list(float_projections),
        "attention_mode": source.decision.attention_mode.value,
        "temperature": source.decision.temperature,
        "max_length": source.decision.max_length,
        "vision_head_size": tower and tower.hidden_size // tower.num_heads,
        "graphs": writer.graphs,
        "tables": writer.tables,
        "files": {name: _describe(out / name) for name in files},
        "codes": dict(zip(source.decision.codes, source.decision.token_ids, strict=True)),
        **tokenizer,
        **({"calibration_tokens": samples.tokens} if precision == "int8" else {}),
    }


def _write_tokenizer(source: Checkpoint, out: Path, control_tokens: Sequence[str]) -> dict[str, Any]:
    tokenizer = vendor_tokenizer(source, control_tokens)
    (out / "tokenizer.json").write_bytes(json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":")).encode())
    return {
        "control_tokens": {token["content"]: token["id"] for token in tokenizer["added_tokens"]},
        "longest_token_bytes": max(map(len, tokenizer["model"]["vocab"])),
    }


def _describe(path: Path) -> dict[str, Any]:
    return {"bytes": path.stat().st_size, "sha256": _sha256(path)}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
