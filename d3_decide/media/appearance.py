"""A decoded image as a viewer shows it: upright, 8-bit sRGB, opaque, with square pixels."""

import io
import itertools
from numbers import Real

import numpy as np
from PIL import ExifTags, Image, ImageCms

from d3_decide.media.picture import resized
from d3_decide.media.sizes import Size
from d3_decide.media.transparency import flattened

SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap the axes
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_VISIBLE_LEVELS = 10  # of 255; a profile that changes colours less, as sRGB's variants and gamma 2.2 do, is ignored
_DENSITY_KEYS = ("dpi", "resolution", "aspect", "jfif_density")


def exif_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture whose EXIF is broken as it is stored
        return 1


def turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def pixel_shape(image: Image.Image) -> tuple[float, float]:
    """How much to widen and to heighten an image whose density differs across and down, as a fax's does."""
    density = next((image.info[key] for key in _DENSITY_KEYS if key in image.info), None)
    match density:
        case (Real() as across, Real() as down) if float(down) and image.format not in ("PCX", "DCX"):
            tallness = float(across) / float(down)  # PCX is left out: its density is often a screen's size
        case _:
            return 1, 1
    # Closer densities come from rounding, and wilder ones from a field that was left unset.
    if not (tallness > 0 and 1.02 < max(tallness, 1 / tallness) < 4.5):
        return 1, 1
    tags = getattr(image, "tag_v2", {})
    is_turned = tags.get(ExifTags.Base.ImageWidth, image.width) != image.width  # Pillow itself turns a TIFF
    shape = max(1 / tallness, 1), max(tallness, 1)
    return shape[::-1] if is_turned or tags.get(ExifTags.Base.Orientation) in SIDEWAYS else shape


def opaque(image: Image.Image) -> Image.Image:
    """An L, RGB or CMYK image, still in its own colour space."""
    if image.mode.startswith(("I", "F")):
        return _eight_bit_grey(image)
    plain = "L" if image.mode in ("1", "L", "LA", "La") else "CMYK" if image.mode == "CMYK" else "RGB"
    if plain == "CMYK" or not image.has_transparency_data:
        return _in_mode(image, plain)
    return flattened(_in_mode(image, plain + "A"))


def in_srgb(image: Image.Image, size: Size, profile: bytes | None) -> Image.Image:
    """Resize an opaque image and bring it to RGB. The profile is applied after resizing, which is cheaper."""
    transform = _visible_transform(profile, image.mode) if profile else None
    if transform:
        return transform.apply(resized(image, size))
    return _in_mode(resized(image if image.mode == "L" else _in_mode(image, "RGB"), size), "RGB")


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    stored = np.asarray(image)
    values = stored.astype(np.float32)
    black, white = _grey_range(image, values)
    values -= black
    values *= 255 / (white - black)
    grey = np.nan_to_num(values, copy=False).clip(0, 255, out=values).round(out=values).astype(np.uint8)
    if "transparency" in image.info:
        alpha = (stored != image.info["transparency"]) * np.uint8(255)
        return flattened(Image.fromarray(np.dstack([grey, alpha])))
    return Image.fromarray(grey)


def _grey_range(image: Image.Image, values: np.ndarray) -> tuple[float, float]:
    """The values of black and white. Files of 32-bit and float samples do not state them."""
    if image.mode.startswith("I;16"):
        tags = getattr(image, "tag_v2", {})
        top = 4_095 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 65_535
        return (top, 0) if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 else (0, top)
    if image.mode == "I" and image.format == "PPM":
        return 0, 65_535
    finite = np.isfinite(values)
    low, high = float(values.min(where=finite, initial=np.inf)), float(values.max(where=finite, initial=-np.inf))
    if image.mode == "F" and low >= -0.5 and high <= 2:  # meant as 0 to 1; image filters overshoot that range
        return 0, 1
    if low >= 0 and high <= 65_535:
        return 0, 255 if high < 256 else 65_535
    return (low, high) if low < high else (0, abs(high))


def _visible_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # viewers ignore a profile that is broken or made for other channels
        return None
    samples = bytes(itertools.chain.from_iterable(itertools.product(range(0, 256, 51), repeat=len(mode))))
    chart = Image.frombytes(mode, (len(samples) // len(mode), 1), samples)
    change = np.asarray(transform.apply(chart), np.int16) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(change).max() > _VISIBLE_LEVELS else None
