"""Telling what the store put in a folder from what anyone else did."""

import os
from pathlib import Path

from d3_decide.errors import ModelError
from d3_decide.folder import METADATA_FILE
from d3_decide.store.local import staging

MODEL_SIGNS = frozenset({"weights.bin", "decoder.onnx"})


def work_folders(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{staging.STAGING_PREFIX}*"))


def unfinished(folder: Path) -> list[Path]:
    """What a conversion, a download or a removal keeps in the folder until it ends."""
    records = (folder / f"{METADATA_FILE}.part", folder / staging.JOURNAL)
    return [*work_folders(folder), *filter(os.path.lexists, records)]


def is_link(path: Path) -> bool:
    """A symbolic link, or a junction on Windows."""
    return path.is_symlink() or path.resolve() != path.parent.resolve() / path.name


def require_real_folder(path: Path) -> None:
    if is_link(path):
        raise ModelError(f"{path} is a link to {path.resolve()}, and nothing is removed through a link")
