"""What the readers hand to the engine."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from d3_decide.media.sizes import BLOCK, PATCH, Size


@dataclass(frozen=True)
class Picture:
    """One image, or one pair of video frames."""

    grid: tuple[int, int]  # rows and columns of patches
    patches: NDArray[np.uint8]  # [rows * columns, 1536], not normalised
    seconds: float | None  # a frame pair's time

    @cached_property
    def digest(self) -> bytes:
        """Of all that the vision tower reads."""
        digest = hashlib.sha256(repr(self.grid).encode())
        digest.update(np.ascontiguousarray(self.patches).data)
        return digest.digest()


class Medium(Protocol):
    """An image or a video whose header has been checked. It holds no open file."""

    label: str  # its place in the request, such as images[0]
    size: Size  # of each of its pictures, once resized
    tokens: int  # how many it takes in the prompt, if no frame is dropped
    pixels: int  # the measure of decoding it

    def decode(self) -> list[Picture]: ...


def resized(image: Image.Image, size: Size) -> Image.Image:
    # Width first, as torchvision does it: each pass rounds and clips, and Pillow swaps them for tall images.
    return image.resize((size.width, image.height), Image.Resampling.BICUBIC).resize(size, Image.Resampling.BICUBIC)


def picture_of(first: Image.Image, second: Image.Image, seconds: float | None = None) -> Picture:
    """Cut two resized RGB frames into patches: 2x2 blocks row by row, each patch as [channel, frame, y, x]."""
    width, height = first.size
    frames = np.stack([np.asarray(first), np.asarray(second)])
    blocks = frames.reshape(2, height // BLOCK, 2, PATCH, width // BLOCK, 2, PATCH, 3)
    patches = blocks.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(-1, 3 * 2 * PATCH * PATCH)
    return Picture((height // PATCH, width // PATCH), patches, seconds)
