"""Fetching a model ahead of its use, from a Release or else from Hugging Face."""

from contextlib import suppress
from pathlib import Path

from d3_decide.errors import ModelError, RequestError
from d3_decide.folder import ModelFolder
from d3_decide.messages import say
from d3_decide.store import digests, names, published
from d3_decide.store.local import origin, staging
from d3_decide.store.local.lock import locked
from d3_decide.store.lookup import prepare, system_errors
from d3_decide.store.published import MODEL_NAMES, SIZES
from d3_decide.store.remote.manifest import Selection
from d3_decide.store.remote.release import REPO_VARIABLE, Release


def pull(name: str, out: Path, release: Release | None, selection: Selection) -> ModelFolder:
    out = out.expanduser().resolve()
    with system_errors(name):
        if release:
            with locked(out):
                return release.fetch(release.manifest(name).narrowed(selection), out)
        size, precision = _convertible(name)
        if folder := _intact(out, size, precision, selection):
            say(f"{out} already holds {name}, intact.")
            return folder
        how = "made here" if size not in SIZES else "fetched from Hugging Face and converted here"
        say(f"No Release is named (--repo, --base-url or {REPO_VARIABLE}), so {name} is {how}.")
        return prepare(size, out, precision=precision, seq_lens=selection.seq_lens or None)


def contents(name: str, release: Release | None, selection: Selection) -> dict[str, int | None]:
    """The files that `pull` downloads, with their lengths where those are on record."""
    if release:
        manifest = release.manifest(name).narrowed(selection)
        return {file: manifest.size(file) for file in manifest.parts}
    size, _ = _convertible(name)
    say(f"No Release is named, so these are the files of {size} on Hugging Face." if size in SIZES else "No download.")
    pin = published.pins().get(size)
    return {file: expected.bytes for file, expected in pin.files.items()} if pin else {}


def _convertible(name: str) -> tuple[str, str]:
    size, precision = names.split(name)
    if size not in MODEL_NAMES:
        raise RequestError(
            f"{size} is not one of {', '.join(MODEL_NAMES)}; "
            f"any other model needs its Release: --repo, --base-url or {REPO_VARIABLE}"
        )
    return size, precision or "fp32"


def _intact(out: Path, size: str, precision: str, selection: Selection) -> ModelFolder | None:
    staging.recover(out)
    with suppress(ModelError):
        folder = ModelFolder.open(out)
        source, files = folder.metadata.source, folder.metadata.files
        held = origin.get_tiny_name(folder) if source.kind == "generated" else source.size
        has_graphs = not folder.is_fixed and folder.buckets.keys() >= set(selection.seq_lens)
        if (held, folder.metadata.precision) == (size, precision) and has_graphs:
            faults = (digests.fault(out / file, entry) for file, entry in files.items())
            return None if any(faults) else folder
    return None
