"""The vendor's rules for the size of a picture and the choice of frames."""

import math
from typing import NamedTuple

import numpy as np

from d3_decide.errors import RequestError
from d3_decide.limits import MAX_ASPECT_RATIO

PATCH = 16
BLOCK = 2 * PATCH  # the side of the square that becomes one token
MOST_IMAGE_PIXELS = 1_638_400
FEWEST_IMAGE_PIXELS = 65_536
MOST_FRAME_PIXELS = 200_704
FEWEST_VIDEO_PIXELS = 4_096  # over all frames
SAMPLES_PER_SECOND = 2
FEWEST_SAMPLES = 4
MOST_SAMPLES = 32


class Size(NamedTuple):
    width: int
    height: int

    @property
    def tokens(self) -> int:
        return self.width * self.height // BLOCK**2


def check_pixels(width: int, height: int, limit: int) -> None:
    if width < 1 or height < 1:
        raise RequestError(f"a picture of {width}x{height} has no pixels")
    if width * height > limit:
        raise RequestError(f"{width}x{height} is over the limit of {limit:,} pixels")


def check_patches(label: str, size: Size, most_patches: int) -> None:
    """For an export whose vision graph has a fixed size."""
    if (pixels := size.width * size.height) > (limit := most_patches * PATCH**2):
        shrink = f"pass max_image_pixels={limit} (--max-pixels {limit}) to shrink it"
        raise RequestError(
            f"{label}: it would be read at {size.width}x{size.height}, over this export's limit of {limit:,} pixels; "
            f"{shrink if label.startswith('images') else 'use smaller frames'}, "
            f"or export again with --max-pixels {pixels}"
        )


def image_budget(max_pixels: int | None) -> int:
    if max_pixels is None:
        return MOST_IMAGE_PIXELS
    if not isinstance(max_pixels, int | np.integer) or max_pixels < BLOCK**2:
        raise RequestError(f"max_image_pixels must be a whole number of at least {BLOCK**2}, not {max_pixels!r}")
    return min(int(max_pixels), MOST_IMAGE_PIXELS)


def image_size(width: int, height: int, budget: int = MOST_IMAGE_PIXELS) -> Size:
    return _fit(width, height, budget, min(FEWEST_IMAGE_PIXELS, budget), frames=1)


def frame_size(width: int, height: int, frames: int) -> Size:
    if min(width, height) < BLOCK:
        scale = BLOCK / min(width, height)
        width, height = int(width * scale), int(height * scale)
    return _fit(width, height, MOST_FRAME_PIXELS, FEWEST_VIDEO_PIXELS, frames + frames % 2)


def is_thumbnail(width: int, height: int) -> bool:
    """Only frames this small have a final size that depends on how many there are."""
    return width * height < FEWEST_VIDEO_PIXELS


def working_size(width: int, height: int) -> Size:
    """The size at which to keep a frame until all are read: its final one, where that is known."""
    return Size(width, height) if is_thumbnail(width, height) else frame_size(width, height, MOST_SAMPLES)


def _fit(width: int, height: int, most: int, fewest: int, frames: int) -> Size:
    sides = width, height
    if max(sides) > MAX_ASPECT_RATIO * min(sides):
        raise RequestError(f"the aspect ratio of {width}x{height} is over the limit of {MAX_ASPECT_RATIO} to 1")
    blocks = [round(side / BLOCK) for side in sides]
    pixels = math.prod(blocks) * BLOCK**2
    if pixels > most:
        shrink = math.sqrt(width * height / most)
        blocks = [max(1, math.floor(side / shrink / BLOCK)) for side in sides]
    elif frames * pixels < fewest:
        grow = math.sqrt(fewest / (frames * width * height))
        blocks = [math.ceil(side * grow / BLOCK) for side in sides]
    return Size(blocks[0] * BLOCK, blocks[1] * BLOCK)


def sampled_frames(total: int, rate: float) -> list[int]:
    count = min(max(int(total / rate * SAMPLES_PER_SECOND), FEWEST_SAMPLES), MOST_SAMPLES, total)
    return [int(index) for index in np.linspace(0, total - 1, count).round()]
