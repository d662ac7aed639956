"""Putting a picture with transparency on a background that hides none of it."""

from collections.abc import Container

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

_GREYS = (96, 176, 0)  # backgrounds to try, in order of preference, when white would hide the artwork
_FAINT = 32  # levels; a smaller difference from the background is hard to see
_CELLS = 256  # along the longer side; the picture is judged on this grid
_HIDDEN_SHARE = 0.01  # of the artwork's outline, which white may hide
_MOSTLY_OPAQUE_SHARE = 0.75  # such a picture, like a screenshot with round corners, always goes on white


def flattened(image: Image.Image) -> Image.Image:
    """An LA or RGBA image as L or RGB: on white, unless that would hide the artwork."""
    on_white = _laid_on(255, image)
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return on_white
    shows_on_white, shows_on_black = _shows_on(255, image), _shows_on(0, image)
    if not shows_on_white.any():
        return _laid_on(0, image) if shows_on_black.any() else on_white
    outline = (shows_on_white | shows_on_black) & _with_neighbours(_cells(alpha, range(_FAINT)))

    def hidden(shows: NDArray[np.bool_]) -> int:
        return int((outline & ~_with_neighbours(shows)).sum())  # a pale fringe around dark artwork is no loss

    is_mostly_opaque = np.mean(~_cells(alpha, range(255))) >= _MOSTLY_OPAQUE_SHARE
    if is_mostly_opaque or hidden(shows_on_white) <= _HIDDEN_SHARE * outline.sum():
        return on_white
    return _laid_on(min((255, *_GREYS), key=lambda background: hidden(_shows_on(background, image))), image)


def _laid_on(background: int, image: Image.Image) -> Image.Image:
    mode = image.mode.removesuffix("A")
    page = Image.new(mode, image.size, (background,) * len(mode))
    page.paste(image, mask=image)
    return page


def _shows_on(background: int, image: Image.Image) -> NDArray[np.bool_]:
    return _cells(_laid_on(background, image), [level for level in range(256) if abs(level - background) >= _FAINT])


def _cells(image: Image.Image, levels: Container[int]) -> NDArray[np.bool_]:
    """The cells of the grid in which some channel takes one of these levels."""
    marked = image.point([255 * (level in levels) for level in range(256)] * len(image.mode))
    shares = np.asarray(marked.reduce(max(1, max(image.size) // _CELLS)))
    cells: NDArray[np.bool_] = np.atleast_3d(shares).max(axis=2) > 0
    return cells


def _with_neighbours(cells: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return np.asarray(Image.fromarray(cells.astype(np.uint8)).filter(ImageFilter.MaxFilter(3))) > 0
