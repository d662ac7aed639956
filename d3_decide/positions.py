"""Where each token and each patch is, for the rotary embeddings and the vision tower's learned table."""

import math
from collections.abc import Sequence

import numpy as np

from d3_decide.types import Floats, Integers

Grid = tuple[int, int]  # rows and columns of patches
MERGE = 2  # a token stands for a square of this many patches a side
_VISION_ROTARY_BASE = 10000.0


def prompt_positions(length: int, pictures: Sequence[tuple[int, Grid]] = ()) -> Floats:
    """[length, 3]: (time, row, column). `pictures` has the index of each picture's first token, and its grid."""
    positions = np.empty((length, 3), np.float32)
    done = counter = 0
    for start, grid in (*pictures, (length, (0, 0))):
        positions[done:start] = np.arange(counter, counter + start - done)[:, None]
        counter += start - done
        rows, columns = (side // MERGE for side in grid)
        done = start + rows * columns
        positions[start:done] = counter + np.indices((1, rows, columns)).reshape(3, -1).T
        counter += max(rows, columns)
    return positions


def patch_places(grid: Grid) -> Integers:
    """[2, patches]: each patch's row and column, in the order in which the tower reads them."""
    blocks = np.indices(grid, np.int64).reshape(2, grid[0] // MERGE, MERGE, grid[1] // MERGE, MERGE)
    return blocks.transpose(0, 1, 3, 2, 4).reshape(2, -1)


def patch_angles(grid: Grid, head_size: int) -> Floats:
    """[patches, head_size / 2]: the first half turns with the row, the second with the column."""
    frequencies = (_VISION_ROTARY_BASE ** (-4 * np.arange(head_size // 4) / head_size)).astype(np.float32)
    angles: Floats = patch_places(grid).T.astype(np.float32)[:, :, None] * frequencies
    return angles.reshape(-1, head_size // 2)


def patch_embeddings(grid: Grid, table: Floats) -> Floats:
    """[patches, width]: the square table sampled bilinearly, with its corners on the grid's corners."""
    side = math.isqrt(len(table))
    sampled = table.reshape(side, side, -1)
    for axis, count in enumerate(grid):
        places = np.linspace(0, side - 1, count)
        below = places.astype(np.int64)
        share = np.expand_dims((places - below).astype(np.float32), (1 - axis, 2))
        lower, sampled = sampled.take(below, axis), sampled.take(np.minimum(below + 1, side - 1), axis)
        sampled -= lower
        sampled *= share
        sampled += lower
    rows, columns = patch_places(grid)
    in_order: Floats = sampled[rows, columns]
    return in_order
