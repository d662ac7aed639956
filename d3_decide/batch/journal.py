"""The small file beside an output that says how far its run came, and what the results depend on."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from d3_decide.batch.records import FORMAT_VERSION
from d3_decide.errors import RequestError
from d3_decide.store.local.files import write_whole

WAY_OUT = "choose another output, or add --overwrite to replace it"


@dataclass(frozen=True)
class Mark:
    """How far a run had come at the end of a group."""

    rows: int = 0
    failed: int = 0
    empty: int = 0
    size: int = 0
    input_sha256: str = hashlib.sha256().hexdigest()
    output_sha256: str = hashlib.sha256().hexdigest()


@dataclass(frozen=True)
class Journal:
    identity: dict[str, str]  # digests; each key ends the sentence "... holds results for"
    mark: Mark
    running: bool
    format_version: int = 1  # of the output's rows

    @classmethod
    def of(cls, output: Path) -> Self:
        try:
            saved = json.loads(journal_path(output).read_bytes())
            if (version := saved.get("format_version", 1)) <= FORMAT_VERSION:
                return cls(dict(saved["identity"]), Mark(**saved["mark"]), saved["running"], version)
        except FileNotFoundError, ValueError, KeyError, TypeError, AttributeError:
            raise RequestError(
                f"{journal_path(output)} is missing or damaged, so {output} cannot be resumed; {WAY_OUT}"
            ) from None
        raise RequestError(f"a newer d3-decide wrote {output}; upgrade to resume it, {WAY_OUT}")

    def require_same(self, saved: Journal, output: Path, opening: bytes) -> hashlib._Hash:
        """Refuses an output that is for something else, or was edited. Returns the hash of its counted bytes."""
        for name, expected in self.identity.items():
            if saved.identity.get(name) != expected:
                raise RequestError(f"{output} holds results for {name}; {WAY_OUT}")
        written, left = hashlib.sha256(), saved.mark.size
        with output.open("rb") as file:
            while block := file.read(min(left, 2**20)):
                written.update(block)
                left -= len(block)
            beyond = file.read(len(opening))
        # Only a run that was cut off leaves uncounted bytes.
        is_ours = not beyond or (saved.running and (saved.mark.size > 0 or opening.startswith(beyond)))
        if written.hexdigest() != saved.mark.output_sha256 or not is_ours:
            raise RequestError(f"{output} has changed since d3 batch wrote it; {WAY_OUT}")
        return written

    def save_beside(self, output: Path) -> None:
        write_whole(journal_path(output), json.dumps(asdict(self)).encode())


def journal_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.d3-resume")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
