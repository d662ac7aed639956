"""Which of a TIFF's directories are its pages, and which TIFFs are a camera's raw file."""

from collections.abc import Mapping
from typing import Any, BinaryIO

from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from d3_decide.errors import RequestError
from d3_decide.limits import MAX_IMAGES
from d3_decide.media import signatures

Directory = Mapping[int, Any]

RAW_REFUSAL = "it is a camera's raw file, of which only a preview could be read; export it as JPEG or PNG"
_MOST_DIRECTORIES = 4 * MAX_IMAGES  # a page can bring thumbnails and masks
_REDUCED_OR_MASK = 0b101  # bits of NewSubfileType
_REDUCED = 2  # a value of the older SubfileType
_SENSOR_COLOURS = (32803, 34892)  # a colour filter array, and linear raw
_SENSOR_COMPRESSIONS = (32767, 32769, 32770, 32772, 34713, 65000, 65535)  # the camera makers' own


def page_frames(file: BinaryIO) -> list[int]:
    """Pillow's frame number of each page. A file that is not a TIFF has one page."""
    header = file.read(16)
    if not signatures.TIFF.match(header) or signatures.CAMERA_RAW.match(header):
        return [0]
    header = header if header[2:3] == b"+" else header[:8]  # BigTIFF's is longer
    pages: list[int] = []
    offsets: list[int] = []
    offset = ImageFileDirectory_v2(header).next
    while offset and offset not in offsets:
        directory = _directory(file, header, offset)
        children = [_directory(file, header, child) for child in _child_offsets(directory)]
        if any(map(is_raw, (directory, *children))):
            raise RequestError(RAW_REFUSAL)
        if _is_page(directory):
            pages.append(len(offsets))
        elif any(map(_is_page, children)):
            raise RequestError("only its thumbnail could be read, as the picture is in a sub-directory; save it as PNG")
        offsets.append(offset)
        if len(pages) > MAX_IMAGES or len(offsets) > _MOST_DIRECTORIES:
            raise RequestError(f"it has more pages than the limit of {MAX_IMAGES} images")
        offset = directory.next
    return pages or [0]


def is_raw(directory: Directory) -> bool:
    return (
        Tag.DNGVersion in directory
        or directory.get(Tag.PhotometricInterpretation) in _SENSOR_COLOURS
        or directory.get(Tag.Compression) in _SENSOR_COMPRESSIONS
    )


def refuse_raw_preview(directory: Directory) -> None:
    if Tag.DNGVersion in directory or (Tag.SubIFDs in directory and not _is_page(directory)):
        raise RequestError(RAW_REFUSAL)


def _directory(file: BinaryIO, header: bytes, offset: int) -> ImageFileDirectory_v2:
    directory = ImageFileDirectory_v2(header)
    if offset < file.seek(0, 2):
        file.seek(offset)
        directory.load(file)
    if not directory:
        raise RequestError("it is damaged: a page that it lists is missing")
    return directory


def _child_offsets(directory: Directory) -> list[int]:
    offsets = directory.get(Tag.SubIFDs, ())
    listed = offsets[:8] if isinstance(offsets, tuple) else [offsets]  # the full picture is among the first
    return [offset for offset in listed if isinstance(offset, int) and offset > 0]


def _is_page(directory: Directory) -> bool:
    kind = directory.get(Tag.NewSubfileType)
    is_exif_thumbnail = Tag.JpegIFOffset in directory and Tag.ImageWidth not in directory
    is_reduced = (isinstance(kind, int) and kind & _REDUCED_OR_MASK) or directory.get(Tag.SubfileType) == _REDUCED
    return not is_exif_thumbnail and not is_reduced
