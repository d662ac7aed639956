"""The schema of d3-model.json, with the file's own keys. docs/model-folder.md says what they mean."""

import math
import re
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Self, get_args, get_origin

from d3_decide.errors import ModelError
from d3_decide.types import Precision

FORMAT_VERSION = 2  # adds the state-once decoders; a noncausal model is still written as version 1
AttentionMode = Literal["noncausal_full_attention", "prefix_bidir", "prefix_causal", "causal"]
_NULL_WHEN_UNSET = ("max_length", "vision_head_size")


class NewerFormat(ModelError):
    """A later release wrote it."""


@dataclass(frozen=True)
class FileEntry:
    sha256: str
    bytes: int
    sample_crc32: int | None = None  # set as the folder is saved


@dataclass(frozen=True)
class GraphEntry:
    file: str
    role: str
    kind: str
    inputs: list[str]
    outputs: list[str]
    length: int | None = None
    patches: int | None = None


@dataclass(frozen=True)
class TableEntry:
    file: str
    offset: int
    dtype: Literal["BF16", "F16", "F32"]
    shape: list[int]


@dataclass(frozen=True)
class Source:
    kind: str | None = None
    size: str | None = None  # the size whose pinned weights these are
    repo_id: str | None = None
    revision: str | None = None
    path: str | None = None
    fingerprint: str | None = None
    url: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class DriftRecord:
    questions: int
    mean: float
    worst: float
    flipped: int

    def __str__(self) -> str:
        figures = f"mean {self.mean:.4f}, worst {self.worst:.4f}"
        return f"{figures}, and {self.flipped} of {self.questions} built-in questions flipped"


@dataclass(frozen=True)
class Check:
    outcome: Literal["passed", "unchecked"] = "unchecked"
    largest_gaps: dict[str, float] | None = None  # by test vector
    vision_fault: str | None = None
    export_gap: float | None = None
    drift: DriftRecord | None = None  # from fp32


@dataclass(frozen=True)
class Metadata:
    format_version: int
    model_name: str
    stand_in: bool
    precision: Precision
    float_projections: list[str]
    temperature: float
    max_length: int | None
    vision_head_size: int | None
    graphs: list[GraphEntry]
    tables: dict[str, TableEntry]
    files: dict[str, FileEntry]
    codes: dict[str, int]
    control_tokens: dict[str, int]
    longest_token_bytes: int
    format: str = "onnx"
    calibration_tokens: int | None = None  # in int8; absent if it was converted before there was calibration
    checkpoint_sha256: str | None = None  # absent if it was converted before there were fits
    attention_mode: AttentionMode | None = None  # absent if it was converted before there were state-once decoders
    source: Source = Source()
    check: Check = Check()

    @classmethod
    def parse(cls, document: Any, owner: object = "the model") -> Self:
        """From JSON that may be damaged or hostile. A ValueError names the fault; unknown keys are ignored."""
        version = typed(int, typed(dict, document, "the metadata").get("format_version"), "format_version")
        if version > FORMAT_VERSION:
            raise NewerFormat(
                f"{owner} has format version {version}, and this d3-decide reads versions up to {FORMAT_VERSION}; "
                "upgrade d3-decide"
            )
        metadata: Self = typed(cls, document, "metadata")
        for name, file in metadata.files.items():
            require(Path(name).name == name, f"{name!r} is not allowed as a file's name")
            require_size_and_digest(name, file.bytes, file.sha256)
        for name in [graph.file for graph in metadata.graphs] + [table.file for table in metadata.tables.values()]:
            require(name in metadata.files, f"it uses {name!r}, which is not among its files")
        sizes = [graph.length or graph.patches for graph in metadata.graphs if graph.kind == "fixed"]
        require(all(sizes), "a fixed graph has no length")
        require(metadata.graphs and "embeddings" in metadata.tables, "it lacks its graphs or its embeddings")
        is_state_once = metadata.attention_mode not in (None, "noncausal_full_attention")
        require(is_state_once == (version > 1), f"attention_mode {metadata.attention_mode} is not of version {version}")
        for name in ("temperature", "longest_token_bytes"):
            require(getattr(metadata, name) > 0, f"{name} should be above 0")
        for name, table in metadata.tables.items():
            end = table.offset + math.prod(table.shape) * (4 if table.dtype == "F32" else 2)
            fits = 0 <= table.offset < end <= metadata.files[table.file].bytes
            require(fits and len(table.shape) == 2 and min(table.shape) > 0, f"{name} is no matrix within its file")
        return metadata

    def document(self) -> dict[str, Any]:
        return asdict(
            self, dict_factory=lambda items: {k: v for k, v in items if v is not None or k in _NULL_WHEN_UNSET}
        )


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def require_size_and_digest(name: str, size: object, sha256: str) -> None:
    require(type(size) is int and 0 <= size < 1 << 50, f"{name} has an impossible size")
    require(re.fullmatch("[0-9a-f]{64}", sha256), f"{name} has a malformed digest")


def typed(kind: Any, value: Any, key: str) -> Any:
    """`value` as the annotation `kind` describes it."""
    if kind in (int, float, str, bool, list, dict):
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise ValueError(f"{key} should be of type {kind.__name__}")
        return value
    origin, members = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else typed(members[0], value, key)
    if origin is list:
        return [typed(members[0], item, key) for item in typed(list, value, key)]
    if origin is dict:
        return {name: typed(members[1], item, f"{key}.{name}") for name, item in typed(dict, value, key).items()}
    if not (is_dataclass(kind) and callable(kind)):
        require(value in members, f"{key} should be one of {', '.join(members)}")
        return value
    given = typed(dict, value, key)
    for each in fields(kind):
        require(each.name in given or each.default is not MISSING, f"{key} lacks {each.name}")
    return kind(**{f.name: typed(f.type, given[f.name], f"{key}.{f.name}") for f in fields(kind) if f.name in given})
