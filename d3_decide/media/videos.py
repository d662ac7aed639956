"""A request's videos: files or given frames, sampled and paired."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from PIL import Image

from d3_decide.errors import RequestError, missing_extra
from d3_decide.limits import MAX_FRAME_PIXELS, MAX_VIDEO_FRAMES, MAX_VIDEO_TOKENS, MAX_VIDEOS, VIDEO_PIXELS_A_PIXEL
from d3_decide.media.images import Still
from d3_decide.media.picture import Medium, Picture, picture_of, resized
from d3_decide.media.sizes import (
    SAMPLES_PER_SECOND,
    Size,
    check_pixels,
    frame_size,
    is_thumbnail,
    sampled_frames,
    working_size,
)
from d3_decide.media.sources import SOURCE_TYPES, Source, blamed_on
from d3_decide.messages import warn


def open_videos(videos: Sequence[Any], *, vendor_quirks: bool) -> list[Medium]:
    """Read and check each video's header, and their tokens together. No sampled frame is decoded yet."""
    if len(videos) > MAX_VIDEOS:
        raise RequestError(f"the request has {len(videos)} videos; the limit is {MAX_VIDEOS}")
    media: list[Medium] = []
    for index, value in enumerate(videos):
        media.append(_Video(f"videos[{index}]", value, vendor_quirks))
        if (tokens := sum(medium.tokens for medium in media)) > MAX_VIDEO_TOKENS:
            raise RequestError(
                f"videos[{index}]: the videos up to this one take {tokens:,} tokens; the limit is {MAX_VIDEO_TOKENS:,}"
            )
    return media


class _Clip(Protocol):
    size: Size
    rate: float
    sampled: list[int]
    pixels: int  # of the frames that must be decoded

    def read(self) -> dict[int, Image.Image | None]:
        """The sampled frames by index, upright, RGB and at their working size; None for one that is damaged."""


class _Video:
    def __init__(self, label: str, value: Any, vendor_quirks: bool) -> None:
        self.label = label
        with blamed_on(label):
            self._clip = _open_clip(value, vendor_quirks)
            count = len(self._clip.sampled)
            self.size = frame_size(*self._clip.size, count)
            self.tokens = self.size.tokens * ((count + 1) // 2)
            self.pixels = self._clip.pixels // VIDEO_PIXELS_A_PIXEL

    def decode(self) -> list[Picture]:
        with blamed_on(self.label):
            sampled = self._clip.read()
            frames = {index: frame for index, frame in sampled.items() if frame is not None}
            if not frames:
                raise RequestError("none of its sampled frames can be decoded")
            if len(frames) < len(sampled):
                warn(f"{self.label}: left out {len(sampled) - len(frames)} of {len(sampled)} frames as undecodable")
            indices = sorted(frames)
            indices += indices[-1:] * (len(indices) % 2)
            size = Size(*frames[indices[0]].size)
            if is_thumbnail(*self._clip.size):
                size = frame_size(*size, len(indices))
            rate = self._clip.rate
            return [
                picture_of(resized(frames[a], size), resized(frames[b], size), (a / rate + b / rate) / 2)
                for a, b in zip(indices[::2], indices[1::2], strict=True)
            ]


def _open_clip(value: Any, vendor_quirks: bool) -> _Clip:
    if isinstance(value, SOURCE_TYPES):
        source = Source(value)
        try:
            from d3_decide.media.video_files import VideoFile
        except ModuleNotFoundError as error:
            raise RequestError(str(missing_extra("video", "Reading a video file"))) from error
        return VideoFile(source, vendor_quirks)
    if isinstance(value, np.ndarray) and value.ndim != 4:
        raise RequestError(f"an array of frames must be [frames, height, width, 3], not {list(value.shape)}")
    if isinstance(value, np.ndarray | list | tuple):
        return _GivenFrames(value, vendor_quirks)
    kinds = "a path, bytes, a data URL, a uint8 array or a list of frames"
    raise RequestError(f"a video must be {kinds}, not {type(value).__name__}")


class _GivenFrames:
    def __init__(self, frames: np.ndarray | Sequence[Any], vendor_quirks: bool) -> None:
        if not 0 < len(frames) <= MAX_VIDEO_FRAMES:
            raise RequestError(f"it has {len(frames):,} frames; it must have 1 to {MAX_VIDEO_FRAMES:,}")
        self.rate: float = SAMPLES_PER_SECOND
        self.sampled = sampled_frames(len(frames), self.rate)
        self._stills: dict[int, Still] = {}
        for index, frame in enumerate(frames):
            with blamed_on(f"frame {index}"):
                if not isinstance(frame, Image.Image | np.ndarray):
                    raise RequestError(f"it must be a PIL image or a uint8 array, not {type(frame).__name__}")
                still = Still(frame, vendor_quirks)
                if index in self.sampled:
                    self._stills[index] = still
                _require_same(still.size, self._stills[0].size)
        self.size, self.pixels = self._stills[0].size, 0
        check_pixels(*self._stills[0].stored_size, MAX_FRAME_PIXELS)

    def read(self) -> dict[int, Image.Image | None]:
        frames: dict[int, Image.Image] = {}
        for index, still in self._stills.items():
            with blamed_on(f"frame {index}"):
                frames[index] = still.render(working_size)
                if frames[index].size != frames[0].size:
                    raise RequestError("its EXIF orientation gives it another shape than frame 0")
        return dict(frames)


def _require_same(size: Size, first: Size) -> None:
    if size != first:
        raise RequestError(f"it is {size.width}x{size.height}, but frame 0 is {first.width}x{first.height}")
