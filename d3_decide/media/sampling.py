"""Sampling a video of variable frame rate as if it had first been converted to a constant rate."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from d3_decide.media.sizes import sampled_frames

_CLOCK_TICK = 0.001  # seconds; Matroska and FLV round times to it
_RAGGED_FRAMES = 3  # cutting a stream without encoding it again leaves gaps among its last frames
_RAGGED_SECONDS = 0.25
_USUAL_RATE = 30.0


def is_variable(times: Sequence[float], end: float) -> bool:
    """Whether frames shown at these times, the last one until `end`, are unevenly spaced."""
    if len(times) < 2:
        return False
    body = np.array(times[:-_RAGGED_FRAMES] if len(times) > 3 * _RAGGED_FRAMES else times)
    even, step = np.linspace(body[0], body[-1], len(body), retstep=True)
    overrun = end - times[0] - len(times) * step
    is_even = np.abs(body - even).max() <= step / 3 + _CLOCK_TICK
    return not (is_even and -step - _CLOCK_TICK <= overrun <= _RAGGED_SECONDS)


def resampling_rate(nominal: float) -> float:
    """The constant rate to convert to. Screen and browser recordings may state their clock's rate as `nominal`."""
    return nominal if 1 <= nominal <= 240 else _USUAL_RATE


def frames_on_screen(times: Sequence[float], end: float, rate: float) -> dict[int, int]:
    """For each frame sampled at this constant rate, the index of the file's frame that is on screen then."""
    starts = [round((time - times[0]) * rate) for time in times]
    total = max(round((end - times[0]) * rate), starts[-1] + 1)
    return {sample: bisect_right(starts, sample) - 1 for sample in sampled_frames(total, rate)}
