"""A file names its images and videos by paths that start at its own folder."""

import os
from pathlib import Path
from typing import Any

MEDIA_FIELDS = ("images", "videos")


def with_media_under(folder: Path, request: dict[str, Any]) -> dict[str, Any]:
    """The request, with its relative media paths starting at `folder`."""
    lists = {field: request[field] for field in MEDIA_FIELDS if isinstance(request.get(field), list)}
    return request | {field: [under(folder, source) for source in sources] for field, sources in lists.items()}


def under(folder: Path, source: Any) -> Any:
    if not isinstance(source, str) or not source or source.lower().startswith(("data:", "~")) or "://" in source:
        return source
    as_on_windows = folder / source.replace("\\", "/")
    return as_on_windows if not os.path.lexists(folder / source) and os.path.lexists(as_on_windows) else folder / source
