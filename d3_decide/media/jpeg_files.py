"""Opening a JPEG of any size. Pillow refuses the largest phone photos, by a limit that holds for the whole process."""

import io
from typing import BinaryIO

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MARKERS_WITH_A_LENGTH = {*range(0xC0, 0xD0), *range(0xDA, 0xF0), 0xFE} - {0xC8}
_START_OF_SCAN = 0xDA


def open_jpeg(file: BinaryIO) -> JpegImageFile:
    """Past its limit, Pillow reads a copy of the header that claims one pixel, then gets the file and its true size."""
    size_at = _skip_header(file)
    header_bytes = file.tell()
    file.seek(size_at)
    height, width = int.from_bytes(file.read(2)), int.from_bytes(file.read(2))
    file.seek(0)
    if not size_at or Image.MAX_IMAGE_PIXELS is None or width * height <= Image.MAX_IMAGE_PIXELS:
        return JpegImageFile(file)
    header = bytearray(file.read(header_bytes))
    header[size_at : size_at + 4] = b"\0\1\0\1"
    image = JpegImageFile(io.BytesIO(header))
    image.fp, image._size = file, (width, height)
    image.tile = [tile._replace(extents=tile.extents and (0, 0, width, height)) for tile in image.tile]
    return image


def _skip_header(file: BinaryIO) -> int:
    """Returns where the height and width are, or 0. Like Pillow, it passes over stray bytes between segments."""
    size_at, previous, marker = 0, b"", None
    while marker != _START_OF_SCAN and (byte := file.read(1)):
        marker, previous = byte[0] if previous == b"\xff" else None, byte
        if marker in _FRAME_MARKERS:
            size_at = file.tell() + 3
        if marker in _MARKERS_WITH_A_LENGTH:
            file.seek(max(0, int.from_bytes(file.read(2)) - 2), io.SEEK_CUR)
    return size_at
