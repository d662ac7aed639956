"""Comparing a file with the length and SHA-256 that are on record for it."""

import hashlib
from pathlib import Path

from d3_decide.metadata import FileEntry
from d3_decide.store.published import ExpectedFile


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def lfs_fault(path: Path) -> str | None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    with path.open("rb") as file:
        is_pointer = file.read(64).startswith(b"version https://git-lfs")
    return "is a Git LFS pointer, not the file itself (`git lfs pull` fetches it)" if is_pointer else None


def fault(path: Path, expected: ExpectedFile | FileEntry) -> str | None:
    """What is wrong with the file, worded to follow its name; None if it is intact."""
    if not path.is_file():
        return "is missing"
    if pointer := lfs_fault(path):
        return pointer
    length = path.stat().st_size
    if expected.bytes is not None and length < expected.bytes:
        return f"is cut short: {length:,} of {expected.bytes:,} bytes"
    if (digest := sha256(path)) != expected.sha256:
        return f"has SHA-256 {digest}, not {expected.sha256}"
    return None
