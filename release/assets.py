"""Turning converted folders into the assets of a Release."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from d3_decide.errors import ModelError
from d3_decide.folder import ModelFolder
from d3_decide.messages import say, warn
from d3_decide.store import digests
from d3_decide.store.checkpoint import LICENCE_FILES
from d3_decide.store.local import origin
from d3_decide.store.local.places import require_space
from d3_decide.store.remote.manifest import Manifest, Part, manifest_asset, part_assets, require_true_name

PART_BYTES = 2_000_000_000  # under 1.9 GiB; GitHub takes files under 2 GiB
MAX_ASSETS = 1000  # in one GitHub Release
CHECKSUMS = "SHA256SUMS"


def write(folders: Mapping[str, ModelFolder], out: Path, part_bytes: int = PART_BYTES) -> list[Path]:
    """Fills the new or empty folder `out` with these models, by name. A failure leaves no assets."""
    if out.exists() and any(out.iterdir()):
        raise ModelError(f"{out} is not empty; old assets must not be uploaded with the new, so use another folder")
    for name, folder in folders.items():
        if folder.is_fixed:
            raise ModelError(
                f"{folder.path} is an {folder.metadata.format} export, and a Release holds the format onnx only; "
                "the folder is self-contained, so ship it as it is"
            )
        require_true_name(name, folder.metadata)
        _check_licences(folder)
    sizes = [entry.bytes for folder in folders.values() for entry in folder.metadata.files.values()]
    if (count := sum(_part_count(size, part_bytes) for size in sizes) + len(folders) + 1) > MAX_ASSETS:
        raise ModelError(f"that makes {count:,} assets, and a Release holds {MAX_ASSETS:,}; use larger parts")
    require_space({out: sum(sizes)})
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        sums: dict[str, str] = {}
        for name, folder in folders.items():
            say(f"Packing {folder.path} as {name}.")
            sums |= _write_model(name, folder, out, part_bytes)
        (out / CHECKSUMS).write_bytes("".join(f"{digest}  {asset}\n" for asset, digest in sums.items()).encode())
    except BaseException:
        with suppress(OSError):
            for pattern in ("d3-*__*", manifest_asset("*"), CHECKSUMS):
                for asset in out.glob(pattern):
                    asset.unlink()
            if is_new:
                out.rmdir()
        raise
    return [out / asset for asset in (*sums, CHECKSUMS)]


def _check_licences(folder: ModelFolder) -> None:
    missing = " or ".join(file for file in LICENCE_FILES if file not in folder.metadata.files)
    if missing and folder.metadata.source.size:
        raise ModelError(f"{folder.path} has no {missing}; published weights need both. Convert it from the Hub.")
    if missing and not folder.metadata.stand_in:
        warn(f"{folder.path} has no {missing}. To ship them, put them in the checkpoint and convert it again.")


def _write_model(name: str, folder: ModelFolder, out: Path, part_bytes: int) -> dict[str, str]:
    """Returns each asset's digest."""
    manifest = Manifest(name, origin.public(folder, "release").metadata, {})
    for file, expected in folder.metadata.files.items():
        if fault := digests.fault(folder.path / file, expected):
            raise ModelError(f"{folder.path / file} {fault}; convert the model again")
        manifest.parts[file] = _cut(name, folder.path / file, out, part_bytes)
    body = manifest.encode()
    Manifest.parse(body, name)  # what a user's download would refuse is refused now
    (out / manifest_asset(name)).write_bytes(body)
    sums = {part.asset: part.sha256 for parts in manifest.parts.values() for part in parts}
    return sums | {manifest_asset(name): hashlib.sha256(body).hexdigest()}


def _cut(name: str, path: Path, out: Path, part_bytes: int) -> list[Part]:
    parts = []
    with path.open("rb") as file:
        for asset in part_assets(name, path.name, _part_count(path.stat().st_size, part_bytes)):
            digest = hashlib.sha256()
            with (out / asset).open("wb") as part:
                while chunk := file.read(min(1 << 20, part_bytes - part.tell())):
                    part.write(chunk)
                    digest.update(chunk)
                parts.append(Part(asset, part.tell(), digest.hexdigest()))
    return parts


def _part_count(size: int, part_bytes: int) -> int:
    return max(1, -(-size // part_bytes))
