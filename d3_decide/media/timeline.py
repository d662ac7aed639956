"""A video's packets, listed without decoding them, and the ones that given frames depend on."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import Any

import av
from av.container import InputContainer
from av.video import VideoStream

from d3_decide.errors import RequestError
from d3_decide.limits import MAX_VIDEO_FRAMES

# With these, a packet is one frame and carries the time at which it is shown.
_TIMED_CONTAINERS = {"mov", "matroska", "mpegts", "flv"}
_TIMED_CODECS = {"h264", "hevc", "vp9", "av1", "mpeg4", "mpeg2video", "prores", "mjpeg", "dnxhd", "ffv1"}
_CLOCK_JUMP_SECONDS = 60  # in an MPEG stream, a longer gap is a join between recordings


def packets(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet[Any]]:
    return (packet for packet in container.demux(stream) if packet.size)


def check_frame_count(count: int) -> None:
    if count > MAX_VIDEO_FRAMES:
        raise RequestError(f"it has more frames than the limit of {MAX_VIDEO_FRAMES:,}")


class Timeline:
    """A packet's position is its place in the file; a frame's index is its place in playing order."""

    def __init__(self, container: InputContainer, stream: VideoStream) -> None:
        self.times: list[int] = []  # by position, in the stream's time base
        self._keyframes: list[int] = []
        self._shown: list[int] = []  # positions by index; an edit list hides some packets
        decode_times: list[int] = []
        regular, last_decoded, end, last_shown = True, None, 0, (-math.inf, 0)
        for position, packet in enumerate(packets(container, stream)):
            check_frame_count(position + 1)
            self.times.append(packet.pts or 0)
            if packet.is_keyframe:
                self._keyframes.append(position)
            if not packet.is_discard:
                self._shown.append(position)
                end = max(end, self.times[-1] + (packet.duration or 0))
                last_shown = max(last_shown, (self.times[-1], packet.duration or 0))
            if packet.dts is not None:
                decode_times.append(packet.dts)
            steps_back = packet.dts is not None and last_decoded is not None and packet.dts < last_decoded
            if packet.pts is None or steps_back or packet.has_sidedata("new_extradata"):
                regular = False
            last_decoded = packet.dts
        self._shown.sort(key=self.times.__getitem__)
        self.frames = len(self._shown)
        start = self.times[self._shown[0]] if self._shown else end
        self.seconds = float((end - start) * (stream.time_base or 0)) if regular else 0.0
        # AVI and WMV time a packet only by when it is decoded.
        ticks = decode_times if container.format.name in ("avi", "asf") else [self.times[at] for at in self._shown]
        is_timed = regular or container.format.name in ("avi", "asf")
        self.shown_at, self.end = _clock(stream, ticks, last_shown[1]) if is_timed and len(ticks) > 1 else ([], 0.0)
        self.can_skip = (
            regular
            and container.format.name.split(",")[0] in _TIMED_CONTAINERS
            and stream.codec_context.codec.canonical_name in _TIMED_CODECS
            and len(set(self.times)) == len(self.times)
            and self._keyframes[:1] == [0]
            and self.times[0] <= start
        )

    def positions(self, indices: list[int]) -> dict[int, int]:
        """The index of each wanted frame, by its position."""
        return {self._shown[index]: index for index in indices if index < self.frames}

    def runs(self, indices: list[int]) -> list[range]:
        """The stretches of packets to decode for these frames. Each starts at a keyframe."""
        runs: list[range] = []
        spans = sorted((self._keyframe_for(position), position + 1) for position in self.positions(indices))
        for start, stop in spans:
            if runs and start <= runs[-1].stop:
                runs[-1] = range(runs[-1].start, max(runs[-1].stop, stop))
            else:
                runs.append(range(start, stop))
        return runs

    def _keyframe_for(self, position: int) -> int:
        which = bisect_right(self._keyframes, position) - 1
        # In an open group of pictures, a frame shown before its keyframe also needs the group before.
        while which and self.times[self._keyframes[which]] > self.times[position]:
            which -= 1
        return self._keyframes[which]


def _clock(stream: VideoStream, ticks: list[int], last_duration: int) -> tuple[list[float], float]:
    """The second at which each frame appears, and at which the last one goes. No times if the clock jumps."""
    tick, container = float(stream.time_base or 0), stream.container.format.name
    gaps = [later - earlier for earlier, later in pairwise(ticks)]
    if min(gaps) < 0 or (container.startswith("mpeg") and max(gaps) * tick > _CLOCK_JUMP_SECONDS):
        return [], 0.0
    end = ticks[-1] + (last_duration or median(gaps))
    # Where frames are reordered, an MP4 packet's duration can be another frame's.
    if "mov" in container and ticks[0] + (stream.duration or 0) > ticks[-1]:
        end = ticks[0] + (stream.duration or 0)
    return [each * tick for each in ticks], end * tick
