"""Lists the pictures, or reads the texts, in a folder."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from d3_decide.errors import RequestError
from d3_decide.messages import warn
from d3_decide.rows.names import listed
from d3_decide.rows.row import Entry
from d3_decide.rows.text import whole_text

_SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_USERS_HIDDEN = re.compile(r"\.(?!d3-)")  # not our own, such as the lock beside an output


def find_pictures(folder: Path) -> list[str]:
    """In an order that is the same on every system. A damaged picture is listed too, so that its row fails."""
    from d3_decide.media.image_files import is_picture  # late, as it imports Pillow

    def group(path: Path) -> int | None:
        # Those found by their ending come first: a batch that 0.1.0 stopped has only those, and must resume.
        if path.suffix.lower() in _SUFFIXES:
            return 0
        return 1 if is_picture(path) else 2 if path.suffix.lower() == ".pdf" and reads_pdf else None

    reads_pdf = find_spec("pypdfium2")
    return _find(folder, group, "images", "picture" if reads_pdf else "picture, a PDF without the 'documents' extra")


def read_texts(folder: Path, encoding: str | None) -> Iterator[Entry]:
    def entry(number: int, name: str) -> Entry:
        try:
            return number, {"file": name, "text": whole_text(folder / name, encoding)}, None
        except RequestError as error:
            return number, {"file": name, "text": ""}, str(error)

    names = _find(folder, lambda path: 0 if _is_text(path, encoding) else None, "text files", "text, batch output")
    return (entry(*each) for each in enumerate(names, 1))


def _is_text(path: Path, encoding: str | None) -> bool:
    """An unreadable file counts, so that its row fails. Batch output in the folder does not."""
    if not path.is_file() or ".d3-" in path.name or Path(f"{path}.d3-resume").exists():
        return False
    with suppress(OSError, LookupError), path.open("rb") as file:
        start = file.read(1024)
        is_binary = "\0" in start.decode(encoding or json.detect_encoding(start), "ignore") or start[:2] == b"\0\0"
        return path.suffix.lower() == ".txt" or not (is_binary or start.startswith(b"%PDF-"))
    return True


def _find(folder: Path, group: Callable[[Path], int | None], wanted: str, not_wanted: str) -> list[str]:
    """By group, then by path. Files of no group are left out, with a warning."""
    groups: dict[int | None, list[Path]] = defaultdict(list)
    hidden: list[Path] = []
    walk = os.walk(folder, onerror=lambda error: groups[None].append(Path(error.filename)))
    for parent, folders, files in walk:
        hidden += (Path(parent, name) for name in (*folders, *files) if _USERS_HIDDEN.match(name))
        folders[:] = (name for name in folders if not name.startswith("."))
        groups[None] += (path for name in folders if (path := Path(parent, name)).is_symlink())
        for path in (Path(parent, name) for name in files if not name.startswith(".")):
            groups[group(path)].append(path)

    def names(*groups: list[Path]) -> list[str]:
        return [name for paths in groups for name in sorted(path.relative_to(folder).as_posix() for path in paths)]

    found, left_out = names(groups[0], groups[1], groups[2]), names(groups[None], hidden)
    notice = (
        f"left out {len(left_out):,} (no {not_wanted}, hidden, or a linked or unreadable folder): {listed(left_out)}"
    )
    if not found:
        advice = "; for text files, give --input-format text" * (wanted == "images")
        raise RequestError(f"{folder} holds no {wanted}" + (f"; {notice}{advice}" if left_out else ""))
    if left_out:
        warn(f"{folder}: {notice}")
    return found
