"""A request's images."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from d3_decide.errors import RequestError
from d3_decide.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGES
from d3_decide.media import pdf_files
from d3_decide.media.appearance import SIDEWAYS, exif_orientation, in_srgb, opaque, pixel_shape, turned
from d3_decide.media.image_files import halve_huge_jpeg, load_whole, read_header, refuse_undecodable, reporting_damage
from d3_decide.media.picture import Medium, Picture, picture_of, resized
from d3_decide.media.sizes import Size, check_pixels, image_budget, image_size
from d3_decide.media.sources import SOURCE_TYPES, Source, blamed_on
from d3_decide.media.tiff_pages import page_frames, refuse_raw_preview

_SHARED_IMAGE_LOCK = threading.Lock()


def open_images(images: Sequence[Any], *, max_pixels: int | None, vendor_quirks: bool) -> list[Medium]:
    """Read and check each image's header. Nothing is decoded yet. Each page of a file is a medium of its own."""
    budget = image_budget(max_pixels)
    return [
        _Image(f"{label}, page {page}" if len(frames) > 1 else label, value, frame, budget, vendor_quirks)
        for label, value, frames in _with_pages(images, vendor_quirks)
        for page, frame in enumerate(frames, 1)
    ]


def count_pages(files: Sequence[bytes], *, vendor_quirks: bool) -> list[int]:
    """How many images the model sees for each file."""
    return [len(frames) for _, _, frames in _with_pages(files, vendor_quirks)]


def _with_pages(images: Sequence[Any], vendor_quirks: bool) -> Iterator[tuple[str, Any, list[int]]]:
    """Each image's label, its Source or the value as given, and the frame numbers of its pages."""
    if len(images) > MAX_IMAGES:
        raise RequestError(f"the request has {len(images)} images; the limit is {MAX_IMAGES}")
    count = 0
    for index, given in enumerate(images):
        with blamed_on(label := f"images[{index}]"):
            value = Source(given) if isinstance(given, SOURCE_TYPES) else given
            frames = _page_frames(value, vendor_quirks)
            if (count := count + len(frames)) > MAX_IMAGES:
                raise RequestError(f"counting pages, the images up to this one are {count}; the limit is {MAX_IMAGES}")
        yield label, value, frames


def _page_frames(value: Any, vendor_quirks: bool) -> list[int]:
    if isinstance(value, Source) and value.is_pdf:
        return list(range(pdf_files.page_count(value)))
    if vendor_quirks or not isinstance(value, Source):
        return [0]
    with value.open() as file, reporting_damage():
        return page_frames(file)


class _Image:
    def __init__(self, label: str, value: Any, frame: int, budget: int, vendor_quirks: bool) -> None:
        self.label = label
        self._fit = partial(image_size, budget=budget)
        with blamed_on(label):
            self._still = Still(value, vendor_quirks, frame)
            check_pixels(*self._still.stored_size, MAX_IMAGE_PIXELS)
            self.pixels = math.prod(self._still.stored_size)
            self.size = self._fit(*self._still.size)
            self.tokens = self.size.tokens  # the same whichever way up it is

    def decode(self) -> list[Picture]:
        with blamed_on(self.label):
            image = self._still.render(self._fit)
            return [picture_of(image, image)]


class Still:
    """An image, a page or a frame: a Source, a PIL image or an array."""

    def __init__(self, value: Any, vendor_quirks: bool, frame: int = 0) -> None:
        self._value, self._vendor_quirks, self._frame = value, vendor_quirks, frame
        self.stored_size: Size
        self._stretch: tuple[float, float] = 1, 1
        if isinstance(value, np.ndarray):
            self.stored_size = _array_size(value)
            return
        if not isinstance(value, Source | Image.Image):
            kinds = "a path, bytes, a data URL, a PIL image or a uint8 array"
            raise RequestError(f"an image must be {kinds}, not {type(value).__name__}")
        if isinstance(value, Source) and value.size > MAX_IMAGE_BYTES:
            raise RequestError(f"the file has {value.size:,} bytes; the limit is {MAX_IMAGE_BYTES:,}")
        if isinstance(value, Source) and value.is_pdf:
            self.stored_size = pdf_files.page_size(value, frame)
            return
        with self._opened() as image:
            refuse_undecodable(image)
            self.stored_size = Size(*image.size)
            if not vendor_quirks:
                refuse_raw_preview(getattr(image, "tag_v2", {}))
                self._stretch = pixel_shape(image)

    @property
    def size(self) -> Size:
        """With square pixels, and not yet upright."""
        return self._stretched(*self.stored_size)

    def render(self, fit: Callable[[int, int], Size]) -> Image.Image:
        """Decode to RGB at the size that `fit` gives for the width and height that a viewer shows."""
        with self._opened() as image:
            is_ours = image is not self._value
            halved = is_ours and not self._vendor_quirks and halve_huge_jpeg(image)
            # Threads may share a caller's image, whose pixels and EXIF Pillow reads on first use.
            with nullcontext() if is_ours else _SHARED_IMAGE_LOCK:
                load_whole(image)
                orientation = 1 if self._vendor_quirks else exif_orientation(image)
            if self._vendor_quirks:
                return resized(image.convert("RGB"), fit(*image.size))
            width, height = self.size if halved else self._stretched(*image.size)
            size = fit(height, width) if orientation in SIDEWAYS else fit(width, height)
            return in_srgb(turned(opaque(image), orientation), size, image.info.get("icc_profile"))

    def _stretched(self, width: int, height: int) -> Size:
        return Size(round(width * self._stretch[0]), round(height * self._stretch[1]))

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        if isinstance(self._value, Source) and self._value.is_pdf:
            yield pdf_files.draw_page(self._value, self._frame)
        elif isinstance(self._value, Source):
            with self._value.open() as file:
                yield read_header(file, self._frame, self._vendor_quirks)
        elif isinstance(self._value, np.ndarray):
            yield Image.fromarray(self._value[..., 0] if self._value.shape[2:] == (1,) else self._value)
        else:
            yield self._value


def _array_size(array: np.ndarray) -> Size:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise RequestError(
            "an array must be uint8 and [height, width] or [height, width, 1, 3 or 4 channels], "
            f"not {array.dtype} {list(array.shape)}"
        )
    return Size(array.shape[1], array.shape[0])
