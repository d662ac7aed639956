"""What is installed, and in what state. Nothing here converts or uses the network."""

import os
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Literal, get_args

from d3_decide.errors import ModelError
from d3_decide.folder import METADATA_FILE, read_metadata, require_files
from d3_decide.metadata import Metadata, NewerFormat
from d3_decide.store import checkpoint
from d3_decide.store.local import staging, traces
from d3_decide.store.local.places import folder_variable, home, stored, variant
from d3_decide.store.published import MODEL_NAMES, SIZES
from d3_decide.types import Precision

State = Literal["ready", "damaged", "half-made", "mid-swap", "orphaned", "newer", "unreadable", "foreign"]
LEFTOVER_STATES = ("damaged", "half-made", "orphaned")
VARIANTS = {variant(size, precision): (size, precision) for size in MODEL_NAMES for precision in get_args(Precision)}


@dataclass(frozen=True)
class Entry:
    path: Path
    state: State
    problem: str | None = None
    metadata: Metadata | None = None

    @property
    def name(self) -> str:
        """What the commands call it: its name in the store, or else its path."""
        return self.path.name if is_stored(self.path) else str(self.path)


def entries() -> list[Entry]:
    """The store's folders, then the converted ones elsewhere that a size's name would be given."""
    root = home() / "models"
    paths = sorted(path for path in root.iterdir() if path.is_dir()) if root.is_dir() else []
    elsewhere = [Path("models", name) for name in VARIANTS]
    elsewhere += [Path(folder) for size in MODEL_NAMES if (folder := os.environ.get(folder_variable(size)))]
    for path in (path.expanduser().absolute() for path in elsewhere):
        if ((path / METADATA_FILE).exists() or staging.is_mid_swap(path)) and not any(map(path.samefile, paths)):
            paths.append(path)
    return [examine(path) for path in paths]


def stored_folder(name: str) -> Path | None:
    is_name = name not in ("", "..") and Path(name).name == name
    return stored(name) if is_name and os.path.lexists(stored(name)) else None


def is_stored(path: Path) -> bool:
    return path.parent.resolve() == (home() / "models").resolve()


def examine(path: Path) -> Entry:
    try:
        return _with_metadata(path) if os.path.lexists(path / METADATA_FILE) else _without_metadata(path)
    except OSError as error:
        return Entry(path, "unreadable", str(error))


def repair(entry: Entry) -> str:
    return f"Run `d3 rm {quote(entry.name)}`, then fetch or convert the model again."


def advice(entry: Entry) -> str | None:
    metadata = entry.metadata if entry.state == "ready" else None  # an orphan could not be converted again
    if metadata and metadata.precision == "int8" and metadata.calibration_tokens is None:
        return f"it is not calibrated, and converting again would improve it. {repair(entry)}"
    return None


def disk_bytes(path: Path) -> int:
    """Of a file, or of everything under a folder. No link is followed."""
    try:
        return (
            sum(map(disk_bytes, path.iterdir())) if path.is_dir() and not traces.is_link(path) else path.lstat().st_size
        )
    except OSError:  # another process is at work in it
        return 0


def published_size(metadata: Metadata) -> str | None:
    """The size whose pinned weights these are."""
    size = metadata.source.size
    return size if size in SIZES and not metadata.stand_in else None


def _with_metadata(path: Path) -> Entry:
    metadata = None
    try:
        metadata = read_metadata(path)
        require_files(path, metadata)
    except NewerFormat as error:
        return Entry(path, "newer", str(error))
    except ModelError as error:
        return Entry(path, "unreadable" if isinstance(error.__cause__, OSError) else "damaged", str(error), metadata)
    source = metadata.source
    if is_stored(path) and source.path and path.name.endswith(f"@{source.fingerprint}"):
        made_from = Path(source.path)
        if not made_from.is_dir() or checkpoint.fingerprint(made_from) != source.fingerprint:
            return Entry(path, "orphaned", f"its checkpoint {made_from} is gone or has changed", metadata)
    return Entry(path, "ready", metadata=metadata)


def _without_metadata(path: Path) -> Entry:
    if staging.is_mid_swap(path):
        return Entry(path, "mid-swap", "it is being replaced; if that was stopped, its next use puts it back")
    names = {child.name for child in path.iterdir()}
    is_unfinished = traces.unfinished(path) or (is_stored(path) and (not names or names >= traces.MODEL_SIGNS))
    if is_unfinished:
        return Entry(path, "half-made", "it is still being made, or that work was stopped")
    return Entry(path, "foreign", f"{path} is not a converted model: it has no {METADATA_FILE}")
