"""Putting a model's files into a folder, so that no failure leaves half a model or costs anyone else a file."""

import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from d3_decide.errors import ModelError
from d3_decide.folder import METADATA_FILE, ModelFolder
from d3_decide.store.local.lock import locked

STAGING_PREFIX = ".d3-staging-"
# Stands in for the metadata while files are swapped, so that a later run knows which ones are the store's.
JOURNAL = ".d3-replacing.json"
_DOWNLOAD = f"{STAGING_PREFIX}download"
# Holds the earlier model's files while they are swapped, so that they can be put back.
_EARLIER = f"{STAGING_PREFIX}earlier"


def require_usable(out: Path) -> None:
    """Refuse, before any long work, a destination that is something other than a model folder. The lock is held."""
    if not out.exists():
        return
    if not out.is_dir():
        raise ModelError(f"{out} is a file; a model needs a folder")
    put_back(out)
    visible = sorted(path.name for path in out.iterdir() if not path.name.startswith("."))
    if visible and not owned(out):
        raise ModelError(
            f"{out} holds files that are not a converted model's ({visible[0]}); use a new or empty folder"
        )


@contextmanager
def workspace(out: Path) -> Iterator[Path]:
    """An empty folder inside `out`, and so on its disk. The caller holds the lock."""
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    for abandoned in out.glob(f"{STAGING_PREFIX}*"):
        shutil.rmtree(abandoned)
    path = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=out))
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                out.rmdir()  # succeeds only if nothing was installed


@contextmanager
def resumable_workspace(out: Path, sizes: Mapping[str, int]) -> Iterator[Path]:
    """As `workspace`, but it outlives a failure, and starts with what an earlier run left of these files."""
    path = out / _DOWNLOAD
    path.mkdir(parents=True, exist_ok=True)
    for abandoned in set(out.glob(f"{STAGING_PREFIX}*")) - {path}:
        shutil.rmtree(abandoned)
    for file in path.iterdir():
        if file.is_symlink() or file.stat().st_size > sizes.get(file.name, -1):
            file.unlink()
    try:
        yield path
    finally:
        with suppress(OSError):  # each succeeds only if the folder is empty
            path.rmdir()
            out.rmdir()


def replaceable(out: Path, names: Collection[str]) -> set[str]:
    """Those of these files that an earlier model has in `out`. Refuses if one is there and is someone else's."""
    old = owned(out) if out.exists() else set()
    if clashes := sorted(name for name in set(names) - old if os.path.lexists(out / name)):
        raise ModelError(f"{out / clashes[0]} is not part of the earlier model and would be overwritten; move it away")
    return old & set(names)


def install(staged: ModelFolder, out: Path, kept: Collection[str] = ()) -> ModelFolder:
    """Move a finished model's files into `out` in place of an earlier model's, then save the metadata.

    The `kept` files are in `out` already, and belong to both models.
    """
    replaceable(out, staged.metadata.files)
    old, new = owned(out) - set(kept), set(staged.metadata.files) - set(kept)
    (staged.path / JOURNAL).write_text(json.dumps({"files": sorted({*old, *new, *kept})}), encoding="utf-8")
    for name in (*new, JOURNAL):
        with (staged.path / name).open("r+b") as file:
            os.fsync(file.fileno())  # or a power cut could leave metadata that vouches for zeros
    (staged.path / JOURNAL).replace(out / JOURNAL)
    folder = ModelFolder(out, staged.metadata)
    try:
        (out / _EARLIER).mkdir()
        for name in (METADATA_FILE, *old):
            with suppress(FileNotFoundError):
                (out / name).replace(out / _EARLIER / name)
        for name in new:
            (staged.path / name).replace(out / name)
        folder.save()
    except BaseException:
        put_back(out)
        raise
    _end_swap(out, set(folder.metadata.files))
    return folder


def recover(out: Path) -> None:
    """Wait for a swap that is under way in `out`, or undo one that was killed."""
    if is_mid_swap(out):
        with locked(out):
            put_back(out)


def is_mid_swap(out: Path) -> bool:
    return (out / _EARLIER / METADATA_FILE).exists() and not (out / METADATA_FILE).exists()


def put_back(out: Path) -> None:
    """Can itself be stopped and run again: the metadata moves last."""
    if is_mid_swap(out):
        for path in sorted((out / _EARLIER).iterdir(), key=lambda path: path.name == METADATA_FILE):
            path.replace(out / path.name)
        _end_swap(out, _listed(out / METADATA_FILE))


def _end_swap(out: Path, in_use: set[str]) -> None:
    shutil.rmtree(out / _EARLIER, ignore_errors=True)
    for name in (*(owned(out) - in_use), JOURNAL):
        (out / name).unlink(missing_ok=True)


def owned(out: Path) -> set[str]:
    """The files in `out` that an earlier conversion wrote."""
    return (_listed(out / METADATA_FILE) | _listed(out / JOURNAL)) & {path.name for path in out.iterdir()}


def _listed(record: Path) -> set[str]:
    try:
        return set(json.loads(record.read_bytes())["files"])
    except FileNotFoundError, ValueError, KeyError, TypeError:
        return set()
