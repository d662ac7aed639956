"""Notices a picture or a video that was sent as text, where the model reads only its base64."""

import re
from collections.abc import Iterable
from functools import cache

from d3_decide.messages import warn

# A data URL, or the bare base64 of a PNG, a JPEG or a GIF.
_ENCODED_MEDIUM = re.compile(
    r"(?i:data:(image|video)/[\w.+=;-]{1,80};base64,)|(?<![\w+/])(iVBORw0KGgo|/9j/|R0lGOD)[A-Za-z0-9+/]{40}"
)
NOTICE = (
    "A state or a question holds a picture or a video in base64, which the model reads as text. "
    "Pictures go in `images` (--image, --image-column), and videos in `videos` (--video)."
)
_warn_once = cache(warn)


def notice_media_in(texts: Iterable[str]) -> str | None:
    if not any(map(_ENCODED_MEDIUM.search, texts)):
        return None
    _warn_once(NOTICE)
    return NOTICE
