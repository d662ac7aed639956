"""A lock between processes and threads that the system releases when its holder dies."""

import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO, Literal

from d3_decide.messages import say

LOCK_PREFIX = ".d3-lock-"
_PASSING_DENIALS = 20 if sys.platform == "win32" else 0  # Windows denies access to a file while it is being deleted

if sys.platform == "win32":
    import msvcrt

    _BUSY = PermissionError

    def _acquire(file: BinaryIO) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)

    def _release(file: BinaryIO) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
        file.close()
        with suppress(OSError):  # refused if the next holder has opened it
            Path(file.name).unlink()

else:
    import fcntl

    _BUSY = BlockingIOError

    def _acquire(file: BinaryIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _release(file: BinaryIO) -> None:
        with suppress(OSError):
            Path(file.name).unlink()  # while it is held, so that it is never the next holder's file
        fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def locked(target: Path, *, waiting_message: str | None = None) -> Iterator[None]:
    """Hold the lock of a file or folder, which need not exist yet, waiting for it if need be.

    The lock is a hidden file that goes with its release. One left by a killed holder goes with the next release.
    """
    path = _lock_file(target.resolve())
    for attempt in count():
        with _opened(path, "ab") as file:
            if _try_acquire(file):
                try:
                    yield
                finally:
                    _release(file)
                return
        if attempt == 0:
            say(waiting_message or f"Waiting for another process that is preparing {target.name}.")
        time.sleep(0.1)


def _lock_file(target: Path) -> Path:
    """Beside the target, where every user, container and machine that can reach the target finds it."""
    digest = hashlib.sha256(os.fsencode(target.name.casefold())).hexdigest()[:12]
    path = target.parent / f"{LOCK_PREFIX}{digest}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            _opened(path, "xb").close()
    except OSError:  # a folder can be writable where its parent is not, as a mounted volume often is
        return Path(tempfile.gettempdir(), path.name)
    return path


def _opened(path: Path, mode: Literal["ab", "xb"]) -> BinaryIO:
    for _ in range(_PASSING_DENIALS):
        with suppress(PermissionError):
            return path.open(mode)
        time.sleep(0.05)
    return path.open(mode)


def _try_acquire(file: BinaryIO) -> bool:
    try:
        _acquire(file)
        # The last holder may have removed the file since it was opened here.
        return os.path.samestat(os.fstat(file.fileno()), Path(file.name).stat())
    except _BUSY, FileNotFoundError:
        return False
