"""Checkpoint folders: recognising one, checking it against its manifest, and matching its weights to a pin."""

import hashlib
import json
from pathlib import Path
from typing import Any

from d3_decide.errors import ModelError
from d3_decide.store import digests, published
from d3_decide.store.published import ExpectedFile, Pin

MANIFEST = "MODEL_MANIFEST.json"
LICENCE_FILES = ("LICENSE", "NOTICE")
_SETTINGS_FILES = (
    "config.json",
    "decision_config.json",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
)


def is_checkpoint(folder: Path) -> bool:
    return bool(weight_files(folder)) or (folder / MANIFEST).exists()


def fingerprint(folder: Path) -> str:
    """Changes when a file that conversion reads does. It reads no contents, so that every start can afford it."""
    stats = {name: (folder / name).stat() for name in used_files(folder)}
    stamps = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hashlib.sha256(json.dumps(stamps).encode()).hexdigest()[:12]


def listed_files(folder: Path) -> dict[str, ExpectedFile]:
    """The files in the folder's manifest."""
    try:
        manifest = _read_json(folder / MANIFEST)
        lengths = manifest.get("files_bytes", {})
        return {
            name: ExpectedFile(digest, int(lengths[name]) if name in lengths else None)
            for name, digest in manifest["files_sha256"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{folder / MANIFEST} is not a manifest with a valid files_sha256 table: {error!r}") from error


def verify(folder: Path, size: str | None = None) -> Pin | None:
    """Check the folder against its manifest, if it has one, and against the pin of `size`, if that is given.

    Returns the pin whose weights it holds, if any.
    """
    pin = _pin_of_weights(folder)
    if size is None:
        return pin if pin and not _is_recalibrated(folder) else None
    if pin is None or pin.size != size:
        fault = f"its weights are those of {pin.size}" if pin else "its weights are not the pinned ones"
    elif changed := settings_that_differ(folder, pin):
        fault = f"these files are missing or changed: {', '.join(changed)}"
    else:
        return pin
    name = published.pins()[size].model_name
    raise ModelError(f"{folder} is not the published {name}: {fault}. Leave the size out to convert it as it is.")


def _pin_of_weights(folder: Path) -> Pin | None:
    verified = _verify_manifest(folder) if (folder / MANIFEST).exists() else {}

    def matches(name: str, expected: ExpectedFile) -> bool:
        if name in verified:
            return verified[name].sha256 == expected.sha256
        return digests.fault(folder / name, expected) is None

    present = weight_files(folder)
    for pin in published.pins().values():
        weights = sorted(filter(_is_weights, pin.files), reverse=True)  # the small readout first
        if set(weights) == present and all(matches(name, pin.files[name]) for name in weights):
            return pin
    return None


def settings_that_differ(folder: Path, pin: Pin) -> list[str]:
    return [name for name in _SETTINGS_FILES if name in pin.files and digests.fault(folder / name, pin.files[name])]


def _verify_manifest(folder: Path) -> dict[str, ExpectedFile]:
    listed, present = listed_files(folder), used_files(folder)
    # A manifest also lists code and pictures, which are never read and need not be there.
    wanted = {
        name: expected
        for name, expected in listed.items()
        if name in present or name in _SETTINGS_FILES or _is_weights(name)
    }
    advice = f"Fetch it again; or, if you changed the checkpoint on purpose, delete its {MANIFEST}."
    if unlisted := sorted(weight_files(folder) - set(listed)):
        raise ModelError(
            f"{folder / unlisted[0]} is not in the checkpoint's manifest. Remove it, or delete {MANIFEST}."
        )
    for name, expected in wanted.items():
        if fault := digests.fault(folder / name, expected):
            raise ModelError(f"{folder / name} does not match the checkpoint's manifest: it {fault}. {advice}")
    return wanted


def _is_recalibrated(folder: Path) -> bool:
    """Every published size has temperature 1; at another, the published answers no longer apply."""
    try:
        return bool(_read_json(folder / "decision_config.json").get("temperature", 1) != 1)
    except OSError, ValueError, AttributeError:
        return False  # the converter says what is wrong with the file


def _is_weights(name: str) -> bool:
    return name.startswith(("model", "readout")) and name.endswith(".safetensors") and Path(name).name == name


def weight_files(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if _is_weights(path.name)}


def used_files(folder: Path) -> list[str]:
    names = {MANIFEST, *LICENCE_FILES, *_SETTINGS_FILES, *(path.name for path in folder.glob("*.safetensors"))}
    return sorted(name for name in names if (folder / name).is_file())


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
