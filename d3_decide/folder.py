"""A converted model on disk. docs/model-folder.md describes the format."""

import json
import re
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from d3_decide.errors import ModelError
from d3_decide.metadata import GraphEntry, Metadata

METADATA_FILE = "d3-model.json"
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def read_metadata(folder: Path) -> Metadata:
    file = folder / METADATA_FILE
    try:
        return Metadata.parse(json.loads(file.read_bytes()), folder)
    except FileNotFoundError as error:
        raise ModelError(f"{folder} is not a converted model: it has no {METADATA_FILE}") from error
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{file} is unreadable ({error}); convert or fetch the model again") from error


def require_files(folder: Path, metadata: Metadata) -> None:
    """Each must have its recorded length and sampled checksum."""
    for name, entry in metadata.files.items():
        file, advice = folder / name, "convert or fetch the model again"
        if not file.is_file():
            raise ModelError(f"{file} is missing; {advice}")
        if (found := file.stat().st_size) != entry.bytes:
            raise ModelError(f"{file} has {found:,} bytes, not {entry.bytes:,}; {advice}")
        if _sample_checksum(file) != entry.sample_crc32:
            raise ModelError(f"{file} is damaged; {advice}")


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    metadata: Metadata

    @classmethod
    def open(cls, path: Path) -> Self:
        metadata = read_metadata(path)
        require_files(path, metadata)
        return cls(path.absolute(), metadata)

    def save(self) -> None:
        """Writes the metadata in one step, which makes the folder a model."""
        for name, entry in self.metadata.files.items():
            self.metadata.files[name] = replace(entry, sample_crc32=_sample_checksum(self.path / name))
        draft = self.path / f"{METADATA_FILE}.part"
        draft.write_text(json.dumps(self.metadata.document(), indent=1) + "\n", encoding="utf-8")
        draft.replace(self.path / METADATA_FILE)

    def amended(self, **changes: Any) -> Self:
        return replace(self, metadata=replace(self.metadata, **changes))

    def graphs(self, role: str, kind: str) -> list[GraphEntry]:
        return [graph for graph in self.metadata.graphs if (graph.role, graph.kind) == (role, kind)]

    @property
    def buckets(self) -> dict[int, Path]:
        return {graph.length: self.path / graph.file for graph in self.graphs("decoder", "fixed") if graph.length}

    @property
    def is_fixed(self) -> bool:
        """Whether it is an export with buckets only, and a vision graph of one size."""
        return self.metadata.format != "onnx"

    @property
    def has_block_decoders(self) -> bool:
        """Whether its any-length and CUDA decoders take state and question blocks, and not whole prompts."""
        return self.metadata.format_version > 1

    @cached_property
    def is_state_once(self) -> bool:
        if self.metadata.attention_mode or self.metadata.source.size:
            return self.has_block_decoders
        # Metadata without attention_mode is noncausal or causal, and only the decoder's mask tells which.
        graph = self.metadata.graphs[0]
        masks = rb"is_causal\x18\x01|causal_\d|MemoryData .* 0=%d 1=%d\b" % (graph.length or 0, graph.length or 0)
        return bool(re.search(masks, (self.path / graph.file).read_bytes()))

    @property
    def most_patches(self) -> int | None:
        return next((graph.patches for graph in self.graphs("vision", "fixed")), None)

    @property
    def modalities(self) -> list[str]:
        return ["text"] if self.media_refusal() else ["text", "image", "video"]

    def media_refusal(self) -> str | None:
        """Why this model cannot read images and video, if it cannot."""
        if "vision_positions" not in self.metadata.tables:
            return "this model reads text only, as it has no vision tower; convert it again without --skip-vision"
        if fault := self.metadata.check.vision_fault:
            return f"this model refuses images and video: {fault}"
        return None


def _sample_checksum(path: Path) -> int:
    """Of evenly spaced blocks, the last included. Quick enough for every load, it catches a copy padded with zeros."""
    last, checksum = max(0, path.stat().st_size - _SAMPLE_BYTES), 0
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(last * index // (_SAMPLES - 1))
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return checksum
