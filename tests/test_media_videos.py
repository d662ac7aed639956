import base64
import io
import socket
import sys
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
from PIL import Image

from d3_decide.errors import RequestError
from d3_decide.media import open_videos
from d3_decide.media.sizes import frame_size, sampled_frames

av = pytest.importorskip("av")

SCENE = np.asarray(
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 100, 3), dtype=np.uint8)).resize((800, 64))
)
H264 = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:threads=1"}


def decoded(value, vendor_quirks=False):
    return open_videos([value], vendor_quirks=vendor_quirks)[0].decode()


def pixels(value, **options):
    return np.stack([picture.patches for picture in decoded(value, **options)])


def encoded(
    container="mp4", codec="libx264", options=H264, times=range(90), muxer=None, adjust=None, rate=30, frames=None
):
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=muxer or {}) as output:
        stream = output.add_stream(codec, rate, options=dict(options), width=96, height=64)
        stream.codec_context.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if adjust:
            adjust(stream)
        for index, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(frames[index] if frames else SCENE[:, 2 * index : 2 * index + 96].copy())
            frame.pts, frame.time_base = time, Fraction(1, rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


usual = cache(encoded)


def every_frame(data):
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_ndarray(format="rgb24", interpolation="BICUBIC") for frame in container.decode(video=0)]


def assert_same_as_decoding_in_order(data, rate=30, change=lambda frame: frame):
    frames = every_frame(data)
    picked = sampled_frames(len(frames), rate)
    assert np.array_equal(pixels(data), pixels([change(frames[index]) for index in picked]))


def test_the_vendors_rules():
    assert sampled_frames(90, 30) == [0, 18, 36, 53, 71, 89]
    assert [len(sampled_frames(total, 30)) for total in (1, 3, 10, 9000)] == [1, 3, 4, 32]
    assert frame_size(1280, 720, 6) == (576, 320)
    assert [frame_size(20, 20, count) for count in (1, 2, 3)] == [(64, 64), (64, 64), (32, 32)]
    assert [f"{picture.seconds:.1f}" for picture in decoded(usual())] == ["0.3", "1.5", "2.7"]


def test_given_frames_pair_up_and_repeat_the_last(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "d3_decide.media.video_files", raising=False)
    frames = np.arange(3, dtype=np.uint8)[:, None, None, None] + np.zeros((3, 64, 96, 3), np.uint8)
    for value in (frames, list(frames), [Image.fromarray(frame) for frame in frames]):
        [medium] = open_videos([value], vendor_quirks=False)
        pictures = medium.decode()
        assert medium.tokens == 12
        assert [(picture.grid, picture.seconds) for picture in pictures] == [((4, 6), 0.25), ((4, 6), 1.0)]
        assert [picture.patches[0, ::256].tolist() for picture in pictures] == [[0, 1] * 3, [2, 2] * 3]
    assert decoded(frames[:1, :20, :20])[0].grid == (4, 4)
    with pytest.raises(RequestError, match="needs the 'video' extra"):
        decoded(b"a file")


def test_every_source_gives_the_same_video(tmp_path):
    path = tmp_path / "clip: 1.m3u8" if sys.platform == "linux" else tmp_path / "clip.m3u8"
    path.write_bytes(usual())
    for value in (path, str(path), "data:video/mp4;base64," + base64.b64encode(usual()).decode()):
        assert np.array_equal(pixels(value), pixels(usual()))


KINDS = {
    "H.264": {},
    "open groups": {"options": {"x264-params": "keyint=8:bframes=3:b-adapt=0:open-gop=1:scenecut=0"}},
    "gradual refresh": {"options": {"x264-params": "keyint=10:intra-refresh=1:bframes=0"}},
    "interlaced": {"options": {"x264-params": "keyint=12:interlaced=1"}},
    "fragments": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "first fragment in the header": {"muxer": {"movflags": "frag_keyframe"}},
    "edit list": {"times": range(-7, 83)},
    "HEVC": {"codec": "libx265", "options": {"preset": "ultrafast", "x265-params": "keyint=8:log-level=none"}},
    "Matroska": {"container": "matroska"},
    "VP9": {"container": "webm", "codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8"}},
    "live VP8": {"container": "webm", "codec": "libvpx", "options": {"g": "12"}, "muxer": {"live": "1"}},
    "transport stream": {"container": "mpegts"},
    "MPEG-2": {"container": "mpegts", "codec": "mpeg2video", "options": {"bf": "2"}},
    "program stream": {"container": "mpeg", "codec": "mpeg2video", "options": {"bf": "2"}},
    "AVI": {"container": "avi"},
    "MPEG-4": {"codec": "mpeg4", "options": {"bf": "2"}},
    "Motion JPEG": {"container": "mov", "codec": "mjpeg", "options": {}},
    "FLV": {"container": "flv"},
    "WMV": {"container": "asf", "codec": "wmv2", "options": {}},
    "GIF": {"container": "gif", "codec": "gif", "options": {}, "rate": 25},
    "one frame": {"times": [0]},
}


@pytest.mark.parametrize("kind", KINDS)
def test_sampled_frames_are_those_of_sequential_decoding(kind):
    assert_same_as_decoding_in_order(encoded(**KINDS[kind]), KINDS[kind].get("rate", 30))


def test_a_stream_that_starts_between_keyframes():
    data = usual("mpegts")
    assert_same_as_decoding_in_order(data[188 * 12 :])


HELD = [*range(60), 60, *range(540, 600)]  # one screen stays for 16 of 20 seconds
# A program stream stores only some frames' times.
RECORDINGS = {name: kind for name, kind in KINDS.items() if "times" not in kind and name != "program stream"} | {
    "AVI": {"container": "avi", "options": {"bf": "0"}}  # it has no times for reordered frames
}


def assert_same_as_the_constant_rate_copy(data, times, rate=30):
    frames, picked = every_frame(data), sampled_frames(times[-1] + 1, rate)
    on_screen = [frames[np.searchsorted(times, index, "right") - 1] for index in picked]
    assert np.array_equal(pixels(data), pixels(on_screen))
    pairs = np.reshape(picked + picked[-1:] * (len(picked) % 2), (-1, 2))
    assert [picture.seconds for picture in decoded(data)] == pytest.approx(pairs.mean(axis=1) / rate)


@pytest.mark.parametrize("kind", RECORDINGS)
def test_a_held_screen_is_sampled_by_time(kind):
    data = encoded(**RECORDINGS[kind], times=HELD)
    assert_same_as_the_constant_rate_copy(data, HELD, RECORDINGS[kind].get("rate", 30))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_any_variable_rate_is_sampled_as_its_constant_rate_copy(container):
    rng = np.random.default_rng(3)
    for _ in range(10):
        times = np.cumsum([0, *rng.choice([1, 1, 1, 1, 2, 7, 90], 40), *[1] * 6]).tolist()
        assert_same_as_the_constant_rate_copy(encoded(container, times=times), times)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_last_screen_that_is_held_counts_for_its_whole_time(container):
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        with av.open(io.BytesIO(encoded(options={"bf": "0"}, times=range(30)))) as source:
            stream = output.add_stream_from_template(source.streams.video[0])
            packets = [packet for packet in source.demux() if packet.size]
        packets[-1].duration *= 271
        for packet in packets:
            packet.stream = stream
            output.mux(packet)
    frames = every_frame(file.getvalue())
    assert np.array_equal(pixels(file.getvalue()), pixels([frames[min(at, 29)] for at in sampled_frames(300, 30)]))


@pytest.mark.parametrize("rate", [1, 24, Fraction(30000, 1001), 60, 240])
@pytest.mark.parametrize("container", ["mp4", "matroska", "flv", "mpegts"])
def test_a_constant_rate_is_sampled_by_count(container, rate):
    assert_same_as_decoding_in_order(encoded(container, rate=rate, times=range(75)), rate)


def test_a_ragged_end_and_a_jump_of_the_clock_are_not_held_screens():
    assert_same_as_decoding_in_order(encoded(times=[*range(99), 102]))
    joined = encoded("mpegts", options={"bf": "0"}, times=[*range(45), *range(90_000, 90_045)])
    assert len({picture.patches.tobytes() for picture in decoded(joined)}) == len(decoded(joined)) > 1


def test_vendor_quirks_sample_a_variable_rate_by_count():
    data = encoded(options={"bf": "0"}, times=HELD)
    frames = every_frame(data)
    assert np.array_equal(pixels(data, vendor_quirks=True), pixels([frames[at] for at in sampled_frames(121, 6.05)]))


def test_a_title_that_is_not_utf8():
    data = encoded(adjust=lambda stream: stream.container.metadata.update(title="Cafe"))
    assert np.array_equal(pixels(data.replace(b"Cafe", b"Caf\xe9")), pixels(data))


def test_only_the_needed_packets_are_decoded(monkeypatch):
    from d3_decide.media.video_files import _Decoder

    decode, fed = _Decoder._decode, []
    monkeypatch.setattr(_Decoder, "_decode", lambda self, packet: fed.append(packet) or decode(self, packet))
    decoded(encoded(times=range(300), rate=100))
    assert 6 <= sum(packet is not None for packet in fed) <= 6 * 12


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_rotation_and_mirroring(quarters, mirror):
    data = encoded(times=range(4), adjust=lambda stream: stream.set_display_rotation(90 * quarters, hflip=mirror))
    assert_same_as_decoding_in_order(data, change=lambda frame: np.rot90(frame, quarters)[:, :: -1 if mirror else 1])


def test_wide_pixels_are_stretched():
    data = encoded(times=range(4), adjust=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", 2))
    assert (decoded(data)[0].grid, decoded(data, vendor_quirks=True)[0].grid) == ((4, 12), (4, 6))


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
def test_a_truncated_file_is_refused(container):
    data = encoded(container, muxer={"movflags": "frag_keyframe"} if container == "mp4" else None)
    with pytest.raises(RequestError, match=r"^videos\[0\]: the file is truncated"):
        decoded(data[: len(data) * 2 // 3])
    assert decoded(data[: len(data) * 2 // 3], vendor_quirks=True)


def wiped(data, chosen):
    data = bytearray(data)
    with av.open(io.BytesIO(data)) as container:
        for index, packet in enumerate(container.demux(video=0)):
            if index in chosen:
                data[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    return data


def test_damaged_frames_are_dropped(capsys):
    data = encoded(options={"g": "1"})
    assert [picture.seconds for picture in decoded(wiped(data, [18]))] == pytest.approx([36 / 60, 124 / 60, 89 / 30])
    assert "videos[0]: left out 1 of 6 frames" in capsys.readouterr().err
    with pytest.raises(RequestError, match="none of its sampled frames"):
        decoded(wiped(data, range(90)))


def test_playlists_reach_no_file_and_no_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(usual("mpegts"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for target in ("other.ts", f"http://127.0.0.1:{listener.getsockname()[1]}/other.ts"):
            lists = {
                "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{target}\n#EXT-X-ENDLIST\n",
                "list.ffconcat": f"ffconcat version 1.0\nfile {target}\n",
            }
            for name, text in lists.items():
                (tmp_path / name).write_text(text, encoding="utf-8")
                if target == "other.ts":  # left to itself, FFmpeg does follow them
                    with av.open(name) as container:
                        assert next(container.decode(video=0))
                for value in (name, text.encode()):
                    with pytest.raises(RequestError, match="playlists are never followed"):
                        decoded(value)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("name", "limit", "cause"),
    [
        ("video_files.MAX_FRAME_PIXELS", 6000, "96x64 is over the limit"),
        ("timeline.MAX_VIDEO_FRAMES", 89, "more frames than the limit"),
        ("video_files.MAX_DECODED_PIXELS", 10_000, "means decoding"),
    ],
)
@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_file_limits_apply_before_decoding(container, name, limit, cause, monkeypatch):
    monkeypatch.setattr(f"d3_decide.media.{name}", limit)
    with pytest.raises(RequestError, match=cause):
        open_videos([usual(container)], vendor_quirks=False)


def blank(*shape):
    return np.broadcast_to(np.uint8(0), shape)


REFUSED = {
    r"videos\[5\]: .* 17,280 tokens": [blank(32, 720, 1280, 3)] * 6,
    "17 videos": [blank(1, 8, 8, 3)] * 17,
    "9000x9000 is over": [blank(2, 9000, 9000, 3)],
    "aspect ratio": [blank(2, 10, 2010, 3)],
    "0 frames": [[]],
    "frames, height, width": [blank(8, 8, 3)],
    "frame 1: it is 9x8, but frame 0 is 8x8": [[blank(8, 8, 3), blank(8, 9, 3)]],
    "frame 0: it must be a PIL image": [["a.png"]],
    "not int": [3],
    "never fetched": ["rtsp://example.invalid/camera"],
    "not an MP4": [b"plain text"],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals(cause):
    with pytest.raises(RequestError, match=cause):
        open_videos(REFUSED[cause], vendor_quirks=False)


def test_vendor_quirks_count_frames_by_duration_where_the_header_has_no_count(tmp_path):
    path = tmp_path / "sound-runs-on.mkv"
    with av.open(str(path), "w") as container:
        video, audio = container.add_stream("mpeg4", rate=30), container.add_stream("pcm_s16le", rate=8000)
        video.codec_context.width = video.codec_context.height = 64
        for _ in range(70):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))))
        container.mux(video.encode())
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 3 * 8000), np.int16), format="s16", layout="mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux(audio.encode(silence))

    def seconds(vendor_quirks):
        [medium] = open_videos([path], vendor_quirks=vendor_quirks)
        return [pair.seconds for pair in medium.decode()]

    assert seconds(False) == pytest.approx([(0 + 23) / 60, (46 + 69) / 60])
    assert seconds(True) == pytest.approx([(0 + 18) / 60, (36 + 53) / 60])  # of 90; 71 and 89 do not exist
