"""Fetching a converted model from Release assets, with the standard library alone."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Self
from urllib.parse import quote

from d3_decide.errors import ModelError, RequestError
from d3_decide.folder import ModelFolder
from d3_decide.messages import Progress, say
from d3_decide.store import digests
from d3_decide.store.local import staging
from d3_decide.store.local.places import readable_size, require_space
from d3_decide.store.remote import transfer
from d3_decide.store.remote.manifest import MAX_BYTES, Manifest, Part, manifest_asset

GITHUB = "https://github.com"
REPO_VARIABLE = "D3_ONNX_REPO"
_MB = 1e6


@dataclass(frozen=True)
class Release:
    url: str  # of the folder that holds the assets

    @classmethod
    def chosen(cls, repo: str | None = None, tag: str | None = None, base_url: str | None = None) -> Self | None:
        """The one that these options or the environment name, if any. A refusal never quotes what may hold a token."""
        if base_url is not None:
            if not re.fullmatch(r"https?://[^/?#@\s]+(/[^?#\s]*)?", base_url):
                raise RequestError("--base-url must be an http or https address with no user, password or query")
            return cls(quote(base_url.rstrip("/"), safe="/:%[]@+=,"))
        if repo is None and not (repo := os.environ.get(REPO_VARIABLE)):
            return None
        if not re.fullmatch(r"[\w-]+/(?!\.+$)[\w.-]+", repo, re.ASCII):
            raise RequestError(f"--repo and {REPO_VARIABLE} take a GitHub repository as OWNER/NAME")
        place = "latest/download" if tag in (None, "latest") else f"download/{quote(str(tag))}"
        return cls(f"{GITHUB}/{repo}/releases/{place}")

    def manifest(self, name: str) -> Manifest:
        asset = manifest_asset(name)
        try:
            return Manifest.parse(
                b"".join(transfer.stream(f"{self.url}/{asset}", limit=MAX_BYTES, is_exact=False)), name
            )
        except transfer.NotFound:
            raise ModelError(
                f"{self.url} has no {asset}: the Release does not exist, is private, or lacks {name}. "
                f"Without --repo, --base-url and {REPO_VARIABLE}, a size comes from Hugging Face."
            ) from None

    def fetch(self, manifest: Manifest, out: Path) -> ModelFolder:
        """Into `out`, whose lock the caller holds. A model that is there stays until the new one is complete."""
        staging.require_usable(out)
        present = staging.replaceable(out, manifest.parts)
        intact = {file for file in present if not digests.fault(out / file, manifest.metadata.files[file])}
        sizes = {file: manifest.size(file) for file in manifest.parts if file not in intact}
        with staging.resumable_workspace(out, sizes) as workspace:
            arrived = sum(path.stat().st_size for path in workspace.iterdir())
            remaining = sum(sizes.values()) - arrived
            if sizes:
                resumed = f"; {readable_size(arrived)} arrived earlier" if arrived else ""
                say(f"Downloading {manifest.name} ({readable_size(remaining)}{resumed}) from {self.url} to {out}.")
            else:
                say(f"{out} already holds every file of {manifest.name}, intact.")
            require_space({out: remaining})
            done = 0
            with Progress(sum(sizes.values()) / _MB, "MB", arrived / _MB) as progress:
                for file, size in sizes.items():
                    self._fetch_file(manifest, workspace / file, progress, done)
                    done += size
            source = replace(manifest.metadata.source, kind="release", url=self.url, name=manifest.name)
            return staging.install(ModelFolder(workspace, manifest.metadata).amended(source=source), out, kept=intact)

    def _fetch_file(self, manifest: Manifest, path: Path, progress: Progress, done: int) -> None:
        """Parts are appended to one file, so joining them takes no more disk."""
        parts, expected, start = manifest.parts[path.name], manifest.metadata.files[path.name], 0
        with path.open("a+b") as file:
            for part in parts:
                self._fetch_part(part, file, start, lambda: progress.show((done + file.tell()) / _MB))
                start += part.bytes
        is_one_verified_part = [part.sha256 for part in parts] == [expected.sha256]
        if not is_one_verified_part and (fault := digests.fault(path, expected)):
            path.unlink()
            raise ModelError(f"{path.name}, joined from its parts, {fault}. The Release is inconsistent.")

    def _fetch_part(self, part: Part, file: BinaryIO, start: int, report: Callable[[], None]) -> None:
        url = f"{self.url}/{part.asset}"
        for _ in range(2):  # the first try may build on bad bytes that an earlier run left
            digest, end = hashlib.sha256(), start + part.bytes
            file.seek(start)
            while chunk := file.read(min(1 << 20, end - file.tell())):
                digest.update(chunk)
            if file.tell() < end:
                for chunk in transfer.stream(url, start=file.tell() - start, limit=part.bytes):
                    file.write(chunk)
                    digest.update(chunk)
                    report()
            if digest.hexdigest() == part.sha256:
                return
            file.truncate(start)
        raise ModelError(f"{url} has SHA-256 {digest.hexdigest()}, not {part.sha256}. It was discarded.")
