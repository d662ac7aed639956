"""The link between a source (a size, "tiny" or a checkpoint folder) and its conversions, in both directions."""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from d3_decide.errors import ModelError
from d3_decide.folder import ModelFolder
from d3_decide.metadata import Source
from d3_decide.store import checkpoint, published
from d3_decide.store.local.places import stored, variant
from d3_decide.store.published import TINY, TINY_STATE_ONCE, Pin


def place(source: str | Path, precision: str | None) -> Path:
    """Where first use converts it to."""
    if isinstance(source, str):
        return stored(variant(source, precision))
    # A changed checkpoint gets a new folder, so that a running engine never mixes old files with new.
    path = hashlib.sha256(os.fsencode(source)).hexdigest()[:8]
    return stored(f"{variant(f'{source.name[:40]}-{path}', precision)}@{checkpoint.fingerprint(source)}")


def record(source: str | Path, pin: Pin | None) -> Source:
    if isinstance(source, Path):
        return Source("folder", pin.size if pin else None, path=str(source), fingerprint=checkpoint.fingerprint(source))
    return Source("hub", pin.size, pin.repo_id, pin.revision) if pin else Source("generated")


def public(folder: ModelFolder, kind: str) -> ModelFolder:
    """For a model that leaves this machine: without what may name a folder or a server here."""
    source, check = folder.metadata.source, folder.metadata.check
    if check.vision_fault:  # it may quote an error, with a path
        check = replace(check, vision_fault="its image self-check failed when it was converted")
    revision = source.revision or pin.revision if (pin := published.pins().get(source.size or "")) else None
    return folder.amended(source=Source(kind, source.size, revision=revision), check=check)


def pin_of(source: Source) -> Pin | None:
    """None also for a size at another revision than the pinned one."""
    pin = published.pins().get(source.size or "")
    return pin if pin and source.revision in (None, pin.revision) else None


def get_tiny_name(model_directory: ModelFolder) -> str:
    return TINY_STATE_ONCE if model_directory.is_state_once else TINY


def of(folder: ModelFolder, failure: str, advice: str) -> str | Path:
    """The source that would give this model again. If there is none, the error has `failure`, why, and `advice`."""
    recorded = folder.metadata.source
    if recorded.kind == "generated":
        return get_tiny_name(folder)
    pin = pin_of(recorded)
    if recorded.path and (path := Path(recorded.path)).is_dir() and recorded == record(path, pin):
        return path
    if pin:
        return pin.size
    reason = {
        "folder": f"its checkpoint {recorded.path} is gone or has changed",
        "hub": "it is of a revision that this d3-decide does not fetch",
    }.get(recorded.kind or "", "it does not record what it was made from")
    raise ModelError(f"{folder.path} holds an {folder.metadata.precision} model, and {failure}: {reason}. {advice}")


def stored_fp32(source: str | Path, pin: Pin | None, *, vision: bool) -> ModelFolder | None:
    """An intact fp32 conversion of these weights, if the store has one."""
    for candidate in (source, *([pin.size] if pin else [])):
        with suppress(ModelError):
            folder = ModelFolder.open(place(candidate, "fp32"))
            is_same = folder.metadata.source == record(candidate, pin) and folder.metadata.precision == "fp32"
            if is_same and not (vision and folder.media_refusal()):
                return folder
    return None
