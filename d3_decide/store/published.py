"""What is published about the Decision 3.0 checkpoints: pinned files, and test vectors with their answers."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from d3_decide.types import Request

SIZES = ("edge", "lite", "nano", "mini", "flash", "d3.1-nano")
TINY, TINY_STATE_ONCE = TINY_MODELS = ("tiny", "d3.1-tiny")  # stand-ins that are generated on first use
MODEL_NAMES = (*SIZES, *TINY_MODELS)
DATA = Path(__file__).parent / "data"
BYTES_PER_WEIGHT = {"fp32": 4.0, "fp16": 2.05, "int8": 1.35}  # with a margin for scales and what stays in fp32


@dataclass(frozen=True)
class ExpectedFile:
    sha256: str
    bytes: int | None  # None where the length is not on record


@dataclass(frozen=True)
class Pin:
    size: str
    repo_id: str
    revision: str
    files: dict[str, ExpectedFile]
    parameters: int
    embedding_parameters: int
    model_name: str

    def estimate_file_bytes(self, name: str) -> int:
        """A file whose length is not on record is small, unless it is the whole bf16 backbone."""
        return self.files[name].bytes or (2 * self.parameters if name == "model.safetensors" else 0)

    def converted_bytes(self, precision: str) -> int:
        """An estimate. The embeddings stay bf16."""
        others = self.parameters - self.embedding_parameters
        return round(BYTES_PER_WEIGHT[precision] * others) + 2 * self.embedding_parameters


@dataclass(frozen=True)
class Vector:
    name: str
    tolerance: float  # of each probability in fp32
    request: Request
    token_ids: dict[str, list[int]]  # by question; the same for every size, and empty if none were recorded
    probabilities: dict[str, dict[str, dict[str, float]]]  # by size, question and option


def pins() -> dict[str, Pin]:
    return {
        size: Pin(
            size,
            entry["repo_id"],
            entry["revision"],
            {name: ExpectedFile(**file) for name, file in entry["files"].items()},
            entry["parameters"],
            entry["embedding_parameters"],
            entry["model_name"],
        )
        for size, entry in _read("pins.json").items()
    }


def vectors() -> list[Vector]:
    return [
        Vector(name, entry["tolerance"], entry["request"], entry.get("token_ids", {}), entry["probabilities"])
        for name, entry in _read("vectors.json").items()
    ]


def _read(name: str) -> Any:
    return json.loads((DATA / name).read_text(encoding="utf-8"))
