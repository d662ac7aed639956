"""The checkpoints that the store fetched into the Hugging Face cache, found and removed without huggingface_hub.

`d3 list` and `d3 rm` must work without that package, and it removes whole revisions, with files that we did not fetch.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from d3_decide.store import checkpoint, published
from d3_decide.store.local.traces import require_real_folder


@dataclass(frozen=True)
class HubCopy:
    size: str
    snapshot: Path
    files: list[Path]  # only those that the store fetches
    is_complete: bool

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files if file.is_file())


def cache() -> Path:
    """Where huggingface_hub keeps downloads, by its documented variables."""
    hf_home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    chosen = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(hf_home, "hub")
    return Path(os.path.expandvars(Path(chosen).expanduser())).absolute()


def find() -> dict[str, HubCopy]:
    """By size, the pinned revisions of which anything is cached."""
    copies = {}
    for size, pin in published.pins().items():
        snapshot = cache() / f"models--{pin.repo_id.replace('/', '--')}" / "snapshots" / pin.revision
        names = sorted({*pin.files, *checkpoint.LICENCE_FILES})
        if files := [snapshot / name for name in names if os.path.lexists(snapshot / name)]:
            copies[size] = HubCopy(size, snapshot, files, all((snapshot / name).is_file() for name in pin.files))
    return copies


def removable(copy: HubCopy) -> list[Path]:
    """Its files, after the blobs that they link to and nothing else in the repository does."""
    repository = copy.snapshot.parents[1]
    for folder in (repository, repository / "blobs", copy.snapshot.parent, copy.snapshot):
        require_real_folder(folder)
    others = set(copy.snapshot.parent.rglob("*")) - set(copy.files)
    blobs = _targets(set(copy.files)) - _targets(others)
    own = Path(os.path.normpath(repository / "blobs"))
    return [*sorted(blob for blob in blobs if blob.parent == own and os.path.lexists(blob)), *copy.files]


def remove_empty_folders(copy: HubCopy) -> None:
    repository = copy.snapshot.parents[1]
    with suppress(OSError):  # `hf cache` takes a repository without `snapshots` for a damaged one, so both go or stay
        copy.snapshot.rmdir()
        with suppress(OSError):
            (repository / "blobs").rmdir()
        if list(repository.iterdir()) == [copy.snapshot.parent]:
            copy.snapshot.parent.rmdir()
            repository.rmdir()


def _targets(paths: set[Path]) -> set[Path]:
    """One step only: a blob may itself link to a file that several repositories share."""
    return {Path(os.path.normpath(path.parent / path.readlink())) for path in paths if path.is_symlink()}
