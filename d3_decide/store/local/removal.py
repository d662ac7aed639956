"""Removing what the store made, and nothing else."""

from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from shutil import rmtree

from d3_decide.errors import ModelError
from d3_decide.folder import METADATA_FILE
from d3_decide.store import checkpoint
from d3_decide.store.local import hub_copies, inventory, staging, traces
from d3_decide.store.local.hub_copies import HubCopy
from d3_decide.store.local.inventory import LEFTOVER_STATES, Entry
from d3_decide.store.local.lock import locked
from d3_decide.store.local.places import stored
from d3_decide.store.local.traces import is_link, require_real_folder

# For a folder in the store whose own list of files is lost.
_FORMAT_FILES = (
    "weights.bin",
    "tokenizer.json",
    "decoder.onnx",
    "decoder_cuda.onnx",
    "decoder_L[0-9]*.onnx",
    "vision.onnx",
    "vision_cuda.onnx",
    "int8_probe.onnx",
    *checkpoint.LICENCE_FILES,
)


@dataclass(frozen=True)
class Removal:
    path: Path
    freed_bytes: int
    kept: list[str]  # names in the folder that stay
    shares_blobs: bool = False  # with other repositories in the Hub's cache, which frees those itself


def require_removable(path: Path) -> Entry:
    require_real_folder(path)
    entry = inventory.examine(path)
    if entry.state in ("foreign", "newer", "unreadable"):
        raise ModelError(f"{entry.problem}. Nothing was removed.")
    if entry.state == "damaged" and not (inventory.is_stored(path) or staging.owned(path)):
        raise ModelError(f"{entry.problem}, so the model's files cannot be told from others. Nothing was removed.")
    return entry


def remove(path: Path, *, dry_run: bool = False) -> Removal:
    with nullcontext() if dry_run else locked(path):
        if not path.exists():  # another process removed it meanwhile
            return Removal(path, 0, [])
        require_removable(path)
        return _remove(_settled(path, dry_run), dry_run)


def remove_leftovers(*, dry_run: bool = False) -> list[Removal]:
    """The store's damaged, half-made and orphaned folders, and stopped work beside a sound model.

    A model whose replacement was killed is put back.
    """
    removals = []
    for path in (entry.path for entry in inventory.entries() if has_leftovers(entry)):
        with nullcontext() if dry_run else locked(path):
            entry = _settled(path, dry_run)  # whoever held the lock may have finished it
            if entry.state in LEFTOVER_STATES:
                removals.append(_remove(entry, dry_run))
            elif entry.state == "ready":
                for work in traces.work_folders(path):
                    removals.append(Removal(work, _delete([work], dry_run), []))
    return removals


def has_leftovers(entry: Entry) -> bool:
    if not inventory.is_stored(entry.path) or is_link(entry.path):
        return False
    if entry.state in ("ready", "mid-swap"):
        return bool(traces.work_folders(entry.path))
    return entry.state in LEFTOVER_STATES


def remove_superseded(current: Path) -> None:
    """The conversions of earlier contents of the same checkpoint. What cannot go now is left for `d3 rm`."""
    family = current.name.rpartition("@")[0] + "@"
    for path in sorted(current.parent.iterdir()):
        if path.name.startswith(family) and path != current and not is_link(path):
            with suppress(OSError), locked(path):
                if (entry := _settled(path, dry_run=False)).state in LEFTOVER_STATES:
                    _remove(entry, dry_run=False)


def remove_hub_copy(copy: HubCopy, *, dry_run: bool = False) -> Removal:
    with ExitStack() as locks:
        for name in sorted(name for name, (size, _) in inventory.VARIANTS.items() if size == copy.size and not dry_run):
            locks.enter_context(locked(stored(name)))  # a conversion to any precision reads these files
        paths = hub_copies.removable(copy)
        kept = sorted(path.name for path in copy.snapshot.iterdir() if path not in paths)
        shares_blobs = any(path.is_symlink() for path in paths if path not in copy.files)
        freed = _delete(paths, dry_run)
        if not dry_run:
            hub_copies.remove_empty_folders(copy)
    return Removal(copy.snapshot, freed, kept, shares_blobs)


def _settled(path: Path, dry_run: bool) -> Entry:
    """With the earlier model back in its place, if its replacement was killed halfway."""
    if not dry_run and not any(map(is_link, traces.work_folders(path))):
        staging.put_back(path)
    return inventory.examine(path)


def _remove(entry: Entry, dry_run: bool) -> Removal:
    path = entry.path
    files = {path / name for name in staging.owned(path)}
    if not files and inventory.is_stored(path):
        names = {child.name for child in path.iterdir()}
        if names >= traces.MODEL_SIGNS or names & {METADATA_FILE, staging.JOURNAL}:
            files = {file for pattern in _FORMAT_FILES for file in path.glob(pattern)}
    metadata, journal = path / METADATA_FILE, path / staging.JOURNAL
    files = {file for file in files if file.is_symlink() or file.is_file()} - {metadata, journal}
    doomed = [metadata, *sorted(files), *traces.unfinished(path)]
    kept = sorted(child.name for child in path.iterdir() if child not in doomed)
    if dry_run:
        return Removal(path, _delete(doomed, dry_run), kept)
    freed = _delete(traces.work_folders(path), dry_run)  # first, or an earlier model in there could be put back
    # One rename unmakes the model and keeps its list of files, so a stopped removal can go on, even on a full disk.
    if metadata.is_file() and not journal.exists():
        metadata.replace(journal)
    freed += _delete([*(child for child in doomed if child != journal), journal], dry_run)
    with suppress(OSError):
        path.rmdir()
    return Removal(path, freed, kept)


def _delete(paths: list[Path], dry_run: bool) -> int:
    freed = sum(map(inventory.disk_bytes, paths))
    for path in () if dry_run else paths:
        if path.is_dir() and not is_link(path):
            rmtree(path)
        else:
            path.unlink(missing_ok=True)
    return freed
