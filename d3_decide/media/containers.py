"""Opening a video container so that it can reach nothing but its own bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NoReturn

import av
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video import VideoStream

from d3_decide.errors import RequestError
from d3_decide.limits import MAX_FRAME_PIXELS
from d3_decide.media.sources import Source, damaged

# Frames can be larger than the header says. FFmpeg counts their padding too, so its limit is set above ours.
DECODER_OPTIONS = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif",  # no playlists, scripts or manifests
    "protocol_whitelist": "none",
    **DECODER_OPTIONS,
}


def _refuse_nested_open(*_: Any) -> NoReturn:
    raise RequestError("it refers to another file or address, which is never opened")


@contextmanager
def video_stream(source: Source) -> Iterator[tuple[InputContainer, VideoStream]]:
    with source.open() as file:
        try:
            container = av.open(file, "r", options=_OPTIONS, io_open=_refuse_nested_open)
        except (av.FFmpegError, OSError) as error:
            raise RequestError(
                "it is damaged, or not an MP4, MOV, WebM, MKV, AVI, MPEG, FLV, WMV, Ogg or GIF video "
                "(playlists are never followed)"
            ) from error
        with container:
            streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
            if not streams:
                raise RequestError("it has no video stream")
            if streams[0].codec_context is None:
                raise RequestError("PyAV has no decoder for its codec; save it as H.264")
            for other in container.streams:
                if other.index != streams[0].index:
                    other.discard = Discard.all
            try:
                yield container, streams[0]
            except MemoryError:
                raise
            except (av.FFmpegError, OSError) as error:
                raise damaged(error) from error


def is_cut_short(source: Source, stream: VideoStream) -> bool:
    """Whether the container promises bytes past the end of the file. FFmpeg just stops there."""
    if "mov" in stream.container.format.name:
        return any(entry.pos + entry.size > source.size for entry in stream.index_entries)
    with source.open() as file:
        magic = file.read(4)
        if magic == b"RIFF":
            length = int.from_bytes(file.read(4), "little")
            return length != 0xFFFFFFFF and length > source.size
        if magic == b"\x1aE\xdf\xa3":
            file.seek(_ebml_length(file), 1)
            return file.read(4) == b"\x18S\x80g" and _ebml_length(file) + file.tell() > source.size
    return False


def _ebml_length(file: BinaryIO) -> int:
    """A Matroska element's length; 0 where a live recording left it open."""
    first = file.read(1)
    width = 9 - first[0].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(first + file.read(width - 1)) & unknown
    return 0 if length == unknown else length
