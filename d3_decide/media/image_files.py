"""Opening an image file with Pillow, and decoding all of it or none."""

import io
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image, ImageFile, JpegImagePlugin, UnidentifiedImageError

from d3_decide.errors import PIP, D3Error, RequestError, missing_extra
from d3_decide.media import signatures
from d3_decide.media.jpeg_files import open_jpeg
from d3_decide.media.png_files import PngFile
from d3_decide.media.sources import damaged
from d3_decide.media.tiff_pages import RAW_REFUSAL

# Pillow hands EPS to Ghostscript, and an IPTC file can wrap an EPS. The rest need a decoder that Pillow may lack.
_UNDECODABLE = {"EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
_JPEG_END = b"\xff\xd9"
_HALVE_ABOVE_PIXELS = 100_000_000


def is_picture(path: Path) -> bool:
    """Judged by the header, not the name. An unreadable picture counts, so that the user is later told its fault."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return signatures.starts_a_picture(file.read(32)) or _pillow_decodes(file)
    except OSError:
        return True


def _pillow_decodes(file: BinaryIO) -> bool:
    try:
        return Image.open(file).format not in _UNDECODABLE
    except Exception as error:  # text can start as a picture does: "P1 is down"
        return isinstance(error, Image.DecompressionBombError)


@contextmanager
def reporting_damage() -> Iterator[None]:
    """Report Pillow's errors, which can be of nearly any type, as a damaged file. Our own bugs pass through."""
    try:
        yield
    except D3Error, MemoryError:
        raise
    except Image.DecompressionBombError as error:
        raise RequestError(f"it has too many pixels. {error}") from None
    except Exception as error:
        *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
        is_misuse = isinstance(error, TypeError | AttributeError | NameError | ImportError)
        if is_misuse and raiser.f_globals.get("__package__") != "PIL":
            raise
        raise damaged(error) from error


@reporting_damage()
def read_header(file: BinaryIO, frame: int, vendor_quirks: bool) -> Image.Image:
    start = file.read(512)
    file.seek(0)
    if signatures.JPEG.match(start):
        return open_jpeg(file)
    if signatures.CAMERA_RAW.match(start) and not vendor_quirks:
        raise RequestError(RAW_REFUSAL)
    image = PngFile(file) if signatures.PNG.match(start) else _open_any_format(file, start)
    if frame:
        image.info.clear()  # or a page without a profile or a density keeps the first one's
        image.seek(frame)
    Image._decompression_bomb_check(image.size)
    _scale_colour_key(image)
    return image


def _open_any_format(file: BinaryIO, start: bytes) -> ImageFile.ImageFile:
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        if not (signatures.HEIF.match(start) and find_spec("pillow_heif")):
            raise RequestError(_why_unknown(start)) from None
    from pillow_heif import HeifImageFile  # not registered, as that would change Pillow for the whole process

    file.seek(0)
    return HeifImageFile(file)  # type: ignore[no-untyped-call]


def _why_unknown(start: bytes) -> str:
    if signatures.HEIF.match(start):
        return f"{missing_extra('documents', 'reading HEIC')}, or: {PIP} install pillow-heif"
    if signatures.AVIF.match(start):
        return "this AVIF file is damaged, or the installed Pillow cannot open AVIF"
    if start[4:8] == b"ftyp" or start.startswith(b"\x1aE\xdf\xa3"):
        return "it looks like a video, not an image"
    if signatures.starts_a_pdf(start):
        return "a PDF is read only from its path, never from bytes or a data URL; send its pages as PNG"
    if b"<svg" in start:
        return "SVG files are not read; export it as PNG"
    return "it is not an image in a format that Pillow knows, or its header is damaged"


def _scale_colour_key(image: ImageFile.ImageFile) -> None:
    """Pillow brings a PNG's samples to 8 bits, and leaves its transparent colour at the file's depth."""
    if image.format != "PNG" or "transparency" not in image.info or not image.tile:
        return
    key, stored = image.info["transparency"], image.tile[0][3]
    if stored == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in key)
    elif stored == "L;2" and key < 4:
        image.info["transparency"] = key * 85
    elif stored == "L;4" and key < 16:
        image.info["transparency"] = key * 17


def refuse_undecodable(image: Image.Image) -> None:
    if image.format in _UNDECODABLE and getattr(image, "_im", None) is None:
        raise RequestError(f"{image.format} files are not read, as that takes another program; export it as PNG")


def halve_huge_jpeg(image: Image.Image) -> bool:
    """Decode at half size, in a quarter of the memory. An odd side would shift the picture."""
    can_halve = image.width * image.height > _HALVE_ABOVE_PIXELS and image.width % 2 == image.height % 2 == 0
    return can_halve and image.draft(None, (image.width // 2, image.height // 2)) is not None


@reporting_damage()
def load_whole(image: Any) -> None:
    """Decode, and raise on a short or broken file even if the host program has told Pillow to fill in the rest."""
    pending = bool(getattr(image, "tile", None))
    if pending and image.fp is None:
        raise RequestError("its file was closed before the pixels were read; call load() while it is open")
    if pending and isinstance(image, JpegImagePlugin.JpegImageFile) and _ends_in_zeros(image):
        raise RequestError("it is damaged: the picture breaks off, and zeros fill the rest of the file")
    has_own_loader = image.format in ("AVIF", "WEBP") or getattr(image, "use_load_libtiff", False)
    if ImageFile.LOAD_TRUNCATED_IMAGES and (heif := getattr(image, "_heif_file", None)):
        heif[image.tell()].load()  # the plugin's own loader would leave the picture black
    elif ImageFile.LOAD_TRUNCATED_IMAGES and pending and not has_own_loader:
        _decode_tiles(image)
    with ExitStack() as undo:
        if pending and image.format == "TIFF":
            undo.callback(setattr, image, "filename", image.filename)
            image.filename = ""  # or Pillow maps the file into memory, which scrambles a TIFF that is stored sideways
        image.load()


def _decode_tiles(image: Any) -> None:
    """Run Pillow's decoders ourselves: under LOAD_TRUNCATED_IMAGES, `load` ignores what they report."""
    image.load_prepare()
    is_jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)  # whose load_read would make up a missing end marker
    read = image.fp.read if is_jpeg else getattr(image, "load_read", image.fp.read)
    for codec, box, offset, arguments in image.tile:
        getattr(image, "load_seek", image.fp.seek)(offset)
        decoder, data = Image._getdecoder(image.mode, codec, arguments, image.decoderconfig), b""
        decoder.setimage(image.im, box)
        decoder.setfd(image.fp)
        used, error = (-1, decoder.decode(b"")[1]) if decoder.pulls_fd else (0, 0)  # `used` is -1 once it has stopped
        while used >= 0 and (more := read(image.decodermaxblock)):
            used, error = decoder.decode(data := data[used:] + more)
        decoder.cleanup()
        if used >= 0 or error < 0:
            raise OSError("image file is truncated or broken")
    image.tile, image.readonly = [], 0
    image.load_end()
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.fp = None


def _ends_in_zeros(jpeg: Any) -> bool:
    """A broken download can leave zeros in place of the data and its end marker. libjpeg would draw them."""
    jpeg.fp.seek(-16, io.SEEK_END)
    if any(jpeg.fp.read()):
        return False
    jpeg.fp.seek(0)
    in_thumbnails = sum(segment.count(_JPEG_END) for _, segment in jpeg.applist)
    return bool(jpeg.fp.read().count(_JPEG_END) <= in_thumbnails)
