"""A Release's manifest: a model's metadata, and the assets that hold its files. See docs/dev/releases.md."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from typing import Self

from d3_decide.errors import ModelError, RequestError
from d3_decide.folder import METADATA_FILE
from d3_decide.metadata import Metadata, require, require_size_and_digest
from d3_decide.store import names
from d3_decide.store.published import SIZES, pins

FORMAT = 2
_EARLIER_PORT_FORMAT = 1
MAX_BYTES = 4 << 20


@dataclass(frozen=True)
class Part:
    asset: str
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Selection:
    """Which of a model's optional graphs to fetch. By default, all."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    seq_lens: Sequence[int] = ()


def manifest_asset(name: str) -> str:
    return f"manifest-{name}.json"


def part_assets(name: str, file: str, count: int) -> list[str]:
    asset = f"d3-{name}__{file}"
    return [asset] if count == 1 else [f"{asset}.part{index:03}" for index in range(count)]


def require_true_name(name: str, metadata: Metadata) -> None:
    """A size's name is kept for that size's published weights, and a suffix for its precision."""
    base, precision = names.split(name)
    held = metadata.model_name
    if metadata.precision != (precision or "fp32"):
        raise ModelError(f"{name} cannot name {held} in {metadata.precision}")
    if base not in SIZES:
        return
    if metadata.stand_in:
        raise ModelError(f"{held} is a stand-in, and cannot pass as the size {base}; it needs a name of its own")
    if (metadata.source.size, metadata.check.outcome) != (base, "passed"):
        raise ModelError(
            f"{held} has not passed the self-check as {pins()[base].model_name}; it needs a name of its own"
        )


@dataclass(frozen=True)
class Manifest:
    name: str
    metadata: Metadata
    parts: dict[str, list[Part]]  # by file

    @classmethod
    def parse(cls, body: bytes, name: str) -> Self:
        """Nothing in `body` is trusted."""
        asset = manifest_asset(name)
        try:
            document = json.loads(body)
            if document["format"] == _EARLIER_PORT_FORMAT:
                raise ModelError(f"{asset} is of a D3-ONNX-CPU Release, whose graphs d3-decide does not run")
            if document["format"] > FORMAT:
                raise ModelError(f"{asset} has a newer format version than this d3-decide reads; upgrade d3-decide")
            parts = {file: [Part(**part) for part in listed] for file, listed in document["parts"].items()}
            manifest = cls(document["name"], Metadata.parse(document["metadata"], asset), parts)
            manifest._validate(name)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ModelError(f"{asset} is not a valid manifest ({type(error).__name__}: {error})") from error
        return manifest

    def encode(self) -> bytes:
        document = {"format": FORMAT} | asdict(self) | {"metadata": self.metadata.document()}
        return json.dumps(document, indent=1).encode() + b"\n"

    def size(self, file: str) -> int:
        return sum(part.bytes for part in self.parts[file])

    def narrowed(self, selection: Selection) -> Self:
        """Without the graphs that were not chosen. What is left is still a whole model."""
        graphs = self.metadata.graphs
        optional = {g.file for g in graphs if g.kind in ("fixed", "cuda") or g.role == "vision"}
        buckets = {graph.file: graph.length for graph in graphs if graph.length}
        dropped = self._matching(selection.exclude)
        if needed := sorted(dropped - optional):
            raise RequestError(f"{needed[0]} cannot be left out; these can: {', '.join(sorted(optional)) or 'none'}")
        if selection.include:
            dropped |= optional - self._matching(selection.include)
        if selection.seq_lens:
            if absent := sorted(set(selection.seq_lens) - set(buckets.values())):
                raise RequestError(f"{self.name} has no bucket of {absent[0]} tokens, only {sorted(buckets.values())}")
            dropped -= buckets.keys()
            dropped |= {file for file, length in buckets.items() if length not in selection.seq_lens}
        tables = dict(self.metadata.tables)
        if any((g.role, g.kind) == ("vision", "any_length") and g.file in dropped for g in graphs):
            dropped |= {graph.file for graph in graphs if graph.role == "vision"}
            tables.pop("vision_positions", None)
        kept = [file for file in self.parts if file not in dropped]
        files = {file: self.metadata.files[file] for file in kept}
        metadata = replace(self.metadata, graphs=[g for g in graphs if g.file in kept], tables=tables, files=files)
        return replace(self, metadata=metadata, parts={file: self.parts[file] for file in kept})

    def _matching(self, patterns: Sequence[str]) -> set[str]:
        matched: set[str] = set()
        for pattern in patterns:
            if not (files := [file for file in self.parts if fnmatchcase(file, pattern)]):
                raise RequestError(f"no file of {self.name} matches {pattern!r}; it has {', '.join(self.parts)}")
            matched.update(files)
        return matched

    def _validate(self, name: str) -> None:
        metadata, files = self.metadata, self.metadata.files
        require(self.name == name, f"it describes {self.name!r}")
        require(metadata.model_name.isprintable(), "the model's name has control characters")
        require(files.keys() == self.parts.keys(), "its files and their parts differ")
        require(len({file.lower() for file in files}) == len(files), "two files differ only in case")
        for file, parts in self.parts.items():
            is_allowed = names.is_file_name(file) and not file.lower().startswith(METADATA_FILE)
            require(is_allowed, f"{file!r} is not allowed as a file's name")
            assets = [part.asset for part in parts]
            require(bool(parts) and assets == part_assets(name, file, len(parts)), f"{file} has misnamed parts")
            for part in parts:
                require_size_and_digest(file, part.bytes, part.sha256)
            require(self.size(file) == files[file].bytes, f"the parts of {file} do not add up to its size")
        require(("decoder", "any_length") in [(g.role, g.kind) for g in metadata.graphs], "it has no decoder")
        require_true_name(name, metadata)
