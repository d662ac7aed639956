"""Writing a file so that a failure leaves the earlier one whole."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from d3_decide.errors import RequestError


def require_folder_of(path: Path) -> None:
    if not path.parent.is_dir():
        raise RequestError(f"cannot write {path}: there is no folder {path.parent}")


def write_whole(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():  # a device or a pipe has nothing to keep
        path.write_bytes(data)
        return
    path = path.resolve()  # a link stays a link
    draft = path.with_name(f".d3-{uuid.uuid4().hex[:12]}.part")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # the file may be new, or its disk may have no modes
                shutil.copymode(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
