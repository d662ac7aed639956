"""Where the store keeps things, and whether there is room."""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from d3_decide.errors import ModelError


def home() -> Path:
    """D3_HOME, or else a folder in the user's cache."""
    if chosen := os.environ.get("D3_HOME"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        cache = os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local"
    elif sys.platform == "darwin":
        cache = Path.home() / "Library" / "Caches"
    else:
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache) / "d3-decide"


def stored(name: str) -> Path:
    return home() / "models" / name


def folder_variable(size: str) -> str:
    return f"D3_{re.sub('[.-]', '_', size.upper())}_MODEL_DIR"


def variant(name: str, precision: str | None) -> str:
    """The folder name of a model in a precision: `lite`, `lite-int8`."""
    return name if precision in (None, "fp32") else f"{name}-{precision}"


def readable_size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def require_space(needs: Mapping[Path, int]) -> None:
    """Refuse unless these bytes fit under these folders, which need not exist and may share a disk."""
    existing = {path: next(p for p in (path, *path.parents) if p.exists()) for path in needs}
    disks = {path: existing[path].stat().st_dev for path in needs if needs[path]}
    for path, disk in disks.items():
        sharing = [other for other in disks if disks[other] == disk]
        needed, free = sum(needs[other] for other in sharing), shutil.disk_usage(existing[path]).free
        if needed > free:
            raise ModelError(
                f"not enough disk space for {' and '.join(map(str, sharing))}: {readable_size(needed)} needed, "
                f"{readable_size(free)} free. D3_HOME moves converted models and HF_HOME moves downloads."
            )
