"""Opening a PNG whatever the size of its metadata. Pillow's limit of 1 MiB can only be raised for the whole process."""

import zlib
from contextlib import suppress
from typing import Any

from PIL import ImageFile, PngImagePlugin

_MOST_INFLATED_BYTES = 16 << 20
_ORIENTATION_TEXTS = ("XML:com.adobe.xmp", "Raw profile type exif", "exif")


class PngFile(PngImagePlugin.PngImageFile):
    def __setattr__(self, name: str, value: Any) -> None:
        # Pillow makes its chunk reader and uses it within one call, so this is the only place to swap it.
        super().__setattr__(name, _Chunks(value.fp) if name == "png" and value else value)


class _Chunks(PngImagePlugin.PngStream):
    """Of the metadata, it unpacks only what changes the look: the colour profile, and texts with an orientation."""

    def call(self, cid: bytes, pos: int, length: int) -> bytes:
        if cid not in (b"iCCP", b"tEXt", b"zTXt", b"iTXt") or self.fp is None:
            return super().call(cid, pos, length)
        chunk = ImageFile._safe_read(self.fp, length)
        keyword, _, rest = chunk.partition(b"\0")
        name = "icc_profile" if cid == b"iCCP" else keyword.decode("latin-1")
        if (cid == b"iCCP" or name in _ORIENTATION_TEXTS) and name not in self.im_info:
            content = _content(cid, rest)
            self.im_info[name] = content if name in ("icc_profile", "exif") else content.decode("latin-1")
        return chunk


def _content(cid: bytes, rest: bytes) -> bytes:
    if cid == b"tEXt":
        return rest
    content = rest[2:].split(b"\0", 2)[-1] if cid == b"iTXt" else rest[1:]
    if cid == b"iTXt" and rest.startswith(b"\0"):  # not compressed
        return content
    with suppress(zlib.error):  # viewers ignore broken metadata
        return zlib.decompressobj().decompress(content, _MOST_INFLATED_BYTES)
    return b""
