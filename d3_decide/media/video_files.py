"""Decoding the sampled frames of a video file, with PyAV."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

import av
import numpy as np
from av.video import VideoFrame, VideoStream
from av.video.frame import PictureType
from PIL import Image

from d3_decide.errors import RequestError
from d3_decide.limits import MAX_DECODED_PIXELS, MAX_FRAME_PIXELS
from d3_decide.media.appearance import SIDEWAYS, opaque, turned
from d3_decide.media.containers import DECODER_OPTIONS, is_cut_short, video_stream
from d3_decide.media.picture import resized
from d3_decide.media.sampling import frames_on_screen, is_variable, resampling_rate
from d3_decide.media.sizes import Size, check_pixels, sampled_frames, working_size
from d3_decide.media.sources import Source
from d3_decide.media.timeline import Timeline, check_frame_count, packets
from d3_decide.stopping import check_stop

Frames = dict[int, Image.Image | None]
_MOST_THREADS = 4  # each holds frames of its own
_UNKNOWN_RATE = 24.0
# EXIF orientations by what a display matrix does: swap the axes, then mirror left to right, then top to bottom.
_ORIENTATIONS = {
    (False, False, False): 1,
    (False, True, False): 2,
    (False, True, True): 3,
    (False, False, True): 4,
    (True, False, False): 5,
    (True, True, False): 6,
    (True, True, True): 7,
    (True, False, True): 8,
}


class VideoFile:
    def __init__(self, source: Source, vendor_quirks: bool) -> None:
        self._source, self._vendor_quirks = source, vendor_quirks
        with video_stream(source) as (container, stream):
            width, height = stream.codec_context.width, stream.codec_context.height
            if not width or not height:
                raise RequestError(f"its frames are damaged, or over the limit of {MAX_FRAME_PIXELS:,} pixels")
            check_pixels(width, height, MAX_FRAME_PIXELS)
            check_frame_count(stream.frames)
            if not vendor_quirks and is_cut_short(source, stream):
                raise RequestError("the file is truncated: it ends before its container says it does")
            self._frame_pixels = width * height
            stretch = 1 if vendor_quirks else stream.sample_aspect_ratio or 1
            self.size = Size(max(1, round(width * stretch)), height)
            self._timeline = Timeline(container, stream)
            stated = _stated_frames(stream, container.duration) if vendor_quirks else 0
            self._trust_header = stated > 0
            self._total = stated if self._trust_header else self._timeline.frames
            if not self._timeline.frames:
                raise RequestError("it has no frames")
            self._constant_rate = self._frame_rate(stream)
            self._resampling_rate = resampling_rate(float(stream.guessed_rate or 0))
        self._by_time = not vendor_quirks and is_variable(self._timeline.shown_at, self._timeline.end)
        self._sample(self._total, self._timeline.shown_at)
        if self._timeline.can_skip:
            self._check_work(sum(map(len, self._timeline.runs(self._needed))))
        else:
            self._check_work(len(self._timeline.times))

    def _sample(self, total: int, times: list[float]) -> None:
        """Choose the samples, numbered as frames at `self.rate`, and the file's frame that each one shows."""
        if self._by_time and is_variable(times, self._timeline.end):
            self.rate = self._resampling_rate
            self._frame_of_sample = frames_on_screen(times, self._timeline.end, self.rate)
        else:
            self.rate = self._constant_rate
            self._frame_of_sample = {index: index for index in sampled_frames(total, self.rate)}
        self.sampled, self._needed = list(self._frame_of_sample), sorted(set(self._frame_of_sample.values()))

    def _frame_rate(self, stream: VideoStream) -> float:
        rate = float(stream.average_rate or stream.guessed_rate or 0)
        if not self._vendor_quirks and self._timeline.seconds and stream.frames != self._total > 1:
            # Screen and browser recordings state a nominal rate, or their clock's.
            mean = self._total / self._timeline.seconds
            if abs(rate - mean) > 0.1 * mean:
                rate = mean
        return rate if 0.1 <= rate <= 1000 else _UNKNOWN_RATE

    def _check_work(self, frames: int) -> None:
        self.pixels = frames * self._frame_pixels
        if self.pixels > MAX_DECODED_PIXELS:
            raise RequestError(
                f"sampling it means decoding {frames:,} frames, over the limit of {MAX_DECODED_PIXELS:,} pixels; "
                "shorten it, or save it as H.264 in MP4 with regular keyframes"
            )

    def read(self) -> Frames:
        frames = self._read_needed()
        return {sample: frames[index] for sample, index in self._frame_of_sample.items()}

    def _read_needed(self) -> Frames:
        if self._timeline.can_skip and (frames := self._read_skipping()) is not None:
            return frames
        self._check_work(len(self._timeline.times))
        frames, times = self._read_in_order()
        if 0 < len(times) < self._total and not self._trust_header:  # some packets gave no frame
            known = sorted(time for time in times if time is not None)
            self._sample(len(times), known if len(known) == len(times) else [])
            frames, _ = self._read_in_order()
        return frames

    def _read_skipping(self) -> Frames | None:
        """Decode only what the sampled frames need. None if the stream is not what its packets suggested.

        Packets are passed over rather than sought past: reading them is cheap, and a seek can land anywhere.
        """
        times = self._timeline.times
        wanted = {times[position]: index for position, index in self._timeline.positions(self._needed).items()}
        frames: Frames = dict.fromkeys(self._needed)
        with video_stream(self._source) as (container, stream):
            decoder = _Decoder(stream, self.size, self._vendor_quirks)
            remaining, position = packets(container, stream), 0
            for run in self._timeline.runs(self._needed):
                stretch = islice(remaining, run.start - position, run.stop - position)
                position, previous = run.stop, None
                for frame in decoder.frames(stretch, only=wanted):
                    if frame.pts is None or frame.interlaced_frame or (previous is not None and frame.pts <= previous):
                        return None
                    if previous is None and run.start and frame.pict_type != PictureType.I and not decoder.failed:
                        return None  # marked as a keyframe, but it does not hold a whole picture
                    previous = frame.pts
                    if frame.pts in wanted:
                        frames[wanted[frame.pts]] = decoder.render(frame)
        return frames if decoder.failed or all(frames[index] is not None for index in wanted.values()) else None

    def _read_in_order(self) -> tuple[Frames, list[float | None]]:
        """The needed frames, and the time of every frame that the file turned out to hold."""
        frames: Frames = dict.fromkeys(self._needed)
        times: list[float | None] = []
        with video_stream(self._source) as (container, stream):
            decoder, tick = _Decoder(stream, self.size, self._vendor_quirks), float(stream.time_base or 0)
            for frame in decoder.frames(packets(container, stream)):
                if len(times) in frames:
                    frames[len(times)] = decoder.render(frame)
                times.append(None if frame.pts is None else frame.pts * tick)
        return frames, times


class _Decoder:
    def __init__(self, stream: VideoStream, size: Size, vendor_quirks: bool) -> None:
        self._codec = stream.codec_context
        self._codec.options = dict(DECODER_OPTIONS)
        self._codec.thread_type = "AUTO"
        self._codec.thread_count = min(os.cpu_count() or 1, _MOST_THREADS)
        self._size, self._vendor_quirks = size, vendor_quirks
        self._orientation = 0
        self._pixels_left = MAX_DECODED_PIXELS
        self.failed = False

    def frames(self, run: Iterator[av.Packet[Any]], only: dict[int, int] | None = None) -> Iterator[VideoFrame]:
        """Decode a run of packets. Frames whose time is not in `only` may be left out."""
        # Only H.264 promises that no frame at all depends on one marked as unreferenced.
        needed = only if self._codec.name == "h264" else None
        for packet in run:
            check_stop()
            if needed is not None:
                self._codec.skip_frame = "DEFAULT" if packet.pts in needed else "NONREF"
            yield from self._decode(packet)
        yield from self._decode(None)
        self._codec.flush_buffers()

    def _decode(self, packet: av.Packet[Any] | None) -> list[VideoFrame]:
        try:
            frames = self._codec.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            self.failed = True
            return []
        for frame in frames:  # a stream can change size midway
            check_pixels(frame.width, frame.height, MAX_FRAME_PIXELS)
            self._pixels_left -= frame.width * frame.height
        if self._pixels_left < 0:
            raise RequestError(f"sampling it means decoding more than the limit of {MAX_DECODED_PIXELS:,} pixels")
        return frames

    def render(self, frame: VideoFrame) -> Image.Image | None:
        if frame.is_corrupt:
            self.failed = True
            return None
        self._orientation = self._orientation or _orientation(frame)
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        layout = "rgba" if has_alpha and not self._vendor_quirks else "rgb24"
        image = opaque(Image.fromarray(frame.to_ndarray(format=layout, interpolation="BICUBIC")))
        width, height = self._size[::-1] if self._orientation in SIDEWAYS else self._size
        return resized(turned(image, self._orientation), working_size(width, height))


def _stated_frames(stream: VideoStream, duration: int | None) -> int:
    """The frame count as OpenCV gives it. Without one in the header, it uses the file's duration, audio included."""
    rate = float(stream.average_rate or stream.guessed_rate or 0)
    return stream.frames or int((duration or 0) / av.time_base * rate + 0.5)


def _orientation(frame: VideoFrame) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return _ORIENTATIONS[(True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)]
