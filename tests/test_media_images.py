import base64
import io
import os
import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps

from d3_decide import limits
from d3_decide.errors import RequestError
from d3_decide.media import image_files, open_images
from d3_decide.media.sizes import image_size
from d3_decide.media.sources import decode_data_url

NOISE = np.random.default_rng(0).integers(0, 256, (90, 130, 3), dtype=np.uint8)
WHITE = (255, 255, 255)


def opened(*values, max_pixels=None, vendor_quirks=False):
    return open_images(values, max_pixels=max_pixels, vendor_quirks=vendor_quirks)


def patches(value, **options):
    [medium] = opened(value, **options)
    [picture] = medium.decode()
    assert picture.patches.shape == (medium.tokens * 4, 1536)
    return picture.patches


def colour(value, **options):
    return tuple(patches(value, **options)[0, ::512].tolist())


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def flat(mode, value, **info):
    image = Image.new(mode, (40, 40), value)
    image.info.update(info)
    return image


def png(width, height, depth, colour_type, rows=b"", key=None):
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))]
    chunks += [(b"tRNS", key)] if key else []
    chunks += [(b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data)) for name, data in chunks
    )


def jpeg_claiming(width, height):
    data = saved(flat("RGB", "red"), "JPEG")
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]


@pytest.mark.parametrize(
    ("source", "size"),
    [((64, 48), (320, 224)), ((224, 224), (256, 256)), ((336, 400), (320, 384)), ((1920, 1080), (1696, 960))],
)
def test_sizes_are_the_vendors(source, size):
    assert image_size(*source) == size


def test_any_size_gives_whole_blocks_whichever_way_up():
    rng = np.random.default_rng(1)
    for width, height, budget in rng.integers([30, 30, 1024], [6000, 6000, 200_000], (2000, 3)).tolist():
        size = image_size(width, height, budget)
        assert min(size) >= 32 and size.width % 32 == size.height % 32 == 0
        assert image_size(height, width, budget) == size[::-1]


def test_budget_and_strips():
    assert opened(NOISE, max_pixels=1024)[0].tokens == 1
    assert opened(Image.new("L", (1920, 1080)), max_pixels=10**9)[0].tokens == 53 * 30
    assert opened(Image.new("L", (300, 20)))[0].decode()[0].grid == (6, 62)
    assert opened(Image.new("L", (40, 3000)), max_pixels=4096)[0].decode()[0].grid == (34, 2)
    with pytest.raises(RequestError, match=r"^images\[1\]: the aspect ratio of 2010x10"):
        opened(NOISE, Image.new("L", (2010, 10)))
    with pytest.raises(RequestError, match="at least 1024"):
        opened(NOISE, max_pixels=1023)


def test_patch_order_and_layout():
    pixels = np.random.default_rng(2).integers(0, 256, (256, 288, 3), dtype=np.uint8)
    corners = [
        (top + y, left + x) for top in range(0, 256, 32) for left in range(0, 288, 32) for y in (0, 16) for x in (0, 16)
    ]
    expected = [[[pixels[y : y + 16, x : x + 16, channel]] * 2 for channel in range(3)] for y, x in corners]
    assert np.array_equal(patches(pixels), np.reshape(expected, (-1, 1536)))


def test_every_source_gives_the_same_picture(tmp_path, monkeypatch):
    data = saved(Image.fromarray(NOISE))
    path = tmp_path / "zdjęcie 1.jpg"
    path.write_bytes(data)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    url = "data:image/png;base64," + base64.encodebytes(data).decode().rstrip("=\n")
    for value in (path, str(path), f"~/{path.name}", data, bytearray(data), url, Image.open(io.BytesIO(data))):
        assert np.array_equal(patches(value), patches(NOISE))
    assert decode_data_url("data:video/webm;codecs=vp8,opus;base64,QUJD") == b"ABC"


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientations(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(Image.fromarray(NOISE), kind, exif=exif)
        stored = Image.open(io.BytesIO(saved(Image.fromarray(NOISE), kind))).convert("RGB")
        stored.getexif()[0x0112] = orientation
        expected = patches(np.asarray(ImageOps.exif_transpose(stored)))
        given = Image.open(io.BytesIO(data))
        for value in (data, given, given):
            assert np.array_equal(patches(value), expected)
        if kind != "TIFF":  # Pillow itself turns a TIFF
            assert np.array_equal(patches(data, vendor_quirks=True), patches(np.asarray(stored)))


def test_broken_exif_and_profile_are_ignored():
    data = saved(flat("RGB", (9, 99, 199)), exif=b"Exif\0\0junk", icc_profile=b"junk")
    assert colour(data) == (9, 99, 199)


def grey(value, dtype):
    return Image.fromarray(np.full((40, 40), value, dtype))


SEEN = {
    "RGBA": (saved(flat("RGBA", (9, 9, 9, 0))), WHITE),
    "half clear": (flat("RGBA", (255, 0, 0, 128)), (255, 127, 127)),
    "premultiplied": (flat("RGBa", (128, 0, 0, 128)), (255, 127, 127)),
    "premultiplied grey": (flat("La", (0, 128)), (127,) * 3),
    "WebP": (saved(flat("RGBA", (9, 9, 9, 0)), "WEBP"), WHITE),
    "LA": (saved(flat("LA", (9, 0))), WHITE),
    "PA": (flat("PA", (0, 0)), WHITE),
    "array": (np.zeros((40, 40, 4), np.uint8), WHITE),
    "palette": (saved(flat("RGBA", (9, 9, 9, 0)).quantize()), WHITE),
    "GIF": (saved(flat("P", 0), "GIF", transparency=0), WHITE),
    "RGB key": (saved(flat("RGB", (1, 2, 3)), transparency=(1, 2, 3)), WHITE),
    "other key": (saved(flat("RGB", (1, 2, 3)), transparency=(1, 2, 4)), (1, 2, 3)),
    "grey key": (saved(flat("L", 7), transparency=7), WHITE),
    "1-bit key": (png(8, 1, 1, 0, b"\0\0", b"\0\0"), WHITE),
    "2-bit key": (png(4, 1, 2, 0, b"\0\x55", b"\0\1"), WHITE),
    "4-bit key": (png(2, 1, 4, 0, b"\0\x33", b"\0\3"), WHITE),
    "16-bit key": (png(1, 1, 16, 0, b"\0\x12\x34", b"\x12\x34"), WHITE),
    "48-bit key": (png(1, 1, 16, 2, b"\0" + b"\x12\x34" * 3, b"\x12\x34" * 3), WHITE),
    "16-bit PNG": (saved(grey(32768, np.uint16)), (128,) * 3),
    "16-bit TIFF": (saved(grey(32768, ">u2"), "TIFF"), (128,) * 3),
    "16-bit white is zero": (saved(grey(0, np.uint16), "TIFF", tiffinfo={262: 0}), WHITE),
    "dark 16-bit PGM": (b"P5 1 1 65535 \x00\xff", (1,) * 3),
    "32-bit holding 8": (grey(200, np.int32), (200,) * 3),
    "32-bit holding 16": (saved(grey(32768, np.int32), "TIFF"), (128,) * 3),
    "float to 1": (saved(grey(0.25, np.float32), "TIFF"), (64,) * 3),
    "float to 255": (grey(200, np.float32), (200,) * 3),
    "NaN": (grey(np.nan, np.float32), (0,) * 3),
    "CMYK": (saved(flat("CMYK", (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
    "LAB": (saved(flat("LAB", (255, 128, 128)), "TIFF"), WHITE),
    "YCbCr": (flat("YCbCr", (90, 128, 128)), (90,) * 3),
    "HSV": (flat("HSV", (0, 255, 255)), (255, 0, 0)),
    "fax": (saved(flat("1", 1), "TIFF", compression="group4"), WHITE),
    "one channel": (np.full((40, 40, 1), 7, np.uint8), (7,) * 3),
}


@pytest.mark.parametrize("name", SEEN)
def test_the_model_sees_what_a_viewer_shows(name):
    value, expected = SEEN[name]
    assert colour(value) == pytest.approx(expected, abs=name == "LAB")


def test_wide_ranges_are_stretched():
    values = np.tile(np.repeat(np.int32([-1000, 0, 3000, 3000]), 64), (256, 1))
    assert np.unique(patches(Image.fromarray(values))).tolist() == [0, 64, 255]


def test_vendor_quirks_drop_alpha_and_clip():
    assert colour(SEEN["RGBA"][0], vendor_quirks=True) == (9, 9, 9)
    assert colour(SEEN["16-bit PNG"][0], vendor_quirks=True) == WHITE


@pytest.mark.parametrize("kind", ["GIF", "PNG", "MPO"])
def test_a_file_gives_its_first_frame_and_a_pil_image_its_current_one(kind):
    data = saved(flat("RGB", "black"), kind, save_all=True, append_images=[flat("RGB", "white")])
    image = Image.open(io.BytesIO(data))
    image.seek(1)
    assert (colour(data), colour(image)) == ((0, 0, 0), WHITE)


def test_only_a_profile_that_shows_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    tagged = saved(Image.fromarray(NOISE), icc_profile=srgb)
    assert np.array_equal(patches(tagged), patches(NOISE, vendor_quirks=True))
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    data = saved(flat("RGB", (200, 50, 20)), icc_profile=swapped)
    assert colour(data) == pytest.approx((20, 50, 200), abs=1)
    assert colour(data, vendor_quirks=True) == (200, 50, 20)


@pytest.mark.parametrize("lenient_host", [False, True])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "JPEG2000", "PPM", "TGA"])
def test_a_short_file_is_never_half_read(kind, lenient_host, monkeypatch):
    data = saved(Image.fromarray(NOISE), kind)
    whole = patches(data)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_host)
    assert np.array_equal(patches(data), whole)
    assert np.array_equal(patches(data + bytes(100)), whole)
    half = data[: len(data) // 2]
    for damaged in [half, *([half.ljust(len(data), b"\0")] if kind in ("JPEG", "PNG") else [])]:
        with pytest.raises(RequestError, match=r"^images\[0\]: .*damaged"):
            patches(damaged)
    assert ImageFile.LOAD_TRUNCATED_IMAGES is lenient_host


REFUSED = {
    "URLs are never fetched": "https://example.invalid/cat.png",
    "cannot read 'missing.png'": "missing.png",
    "not a valid path": "a\0b",
    "needs a data:": "iVBORw0KGgo" * 500,
    "is a folder": ".",
    "is empty": b"",
    "not valid base64": "data:image/png;base64,@@@@",
    "must have the form": "data:image/png,abc",
    "not an image": b"<html>404</html>",
    "PDF": b"%PDF-1.7\n",
    "looks like a video": b"\0\0\0\x18ftypisom\0\0\0\0isomiso2",
    "not NoneType": None,
    "not float64": np.zeros((9, 9, 3)),
    "3, 40, 40": np.zeros((3, 40, 40), np.uint8),
    "no pixels": np.zeros((0, 9, 3), np.uint8),
    "too many pixels": png(60_000, 60_000, 8, 2),
    "over the limit of 210,000,000": jpeg_claiming(20_000, 20_000),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refused_from_the_header_by_index_and_cause(cause):
    with pytest.raises(RequestError, match=rf"^images\[1\]: .*{cause}"):
        opened(NOISE, REFUSED[cause])


def test_too_many_images():
    with pytest.raises(RequestError, match="65 images; the limit is 64"):
        opened(*[NOISE] * (limits.MAX_IMAGES + 1))


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_header_is_accepted():
    assert opened(jpeg_claiming(16_320, 12_240))[0].tokens == 46 * 34


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("halve_above", [10, 10**9])
def test_a_jpeg_past_pillows_limit_gives_the_same_pixels(monkeypatch, progressive, halve_above):
    monkeypatch.setattr(image_files, "_HALVE_ABOVE_PIXELS", halve_above)
    data = saved(Image.fromarray(NOISE).resize((600, 400)), "JPEG", progressive=progressive, comment=b"\xff\xc0" * 9)
    expected = patches(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(patches(data), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("before_marker", "extra"),
    [(0xC0, b"\0\0"), (0xC0, b"\xff\0"), (0xC0, b"\xff\xd0"), (0xC4, (b"\xff\xe5\xff\xff" + bytes(65_533)) * 20)],
    ids=["stray bytes", "escaped byte", "marker with no length", "a megabyte of late metadata"],
)
def test_a_jpeg_past_pillows_limit_may_have_any_header_that_pillow_reads(monkeypatch, before_marker, extra):
    data, marker = saved(Image.fromarray(NOISE), "JPEG"), bytes([0xFF, before_marker])
    expected = patches(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(patches(data.replace(marker, extra + marker, 1)), expected)


def test_halving_a_huge_jpeg_keeps_its_grid_and_look(monkeypatch):
    data = saved(Image.fromarray(NOISE[:4, :6]).resize((600, 400), Image.Resampling.BICUBIC), "JPEG", subsampling=0)
    exact = patches(data, max_pixels=8192).astype(int)
    monkeypatch.setattr(image_files, "_HALVE_ABOVE_PIXELS", 1000)
    assert 0 < np.abs(patches(data, max_pixels=8192) - exact).max() <= 2


def test_eps_starts_no_program(monkeypatch):
    started = []
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **_: started.append(args))
    data = saved(flat("RGB", "red"), "EPS")
    for value in (data, Image.open(io.BytesIO(data))):
        with pytest.raises(RequestError, match="EPS files are not read"):
            patches(value)
    assert not started


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_does_not_block(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(RequestError, match="a pipe or a device"):
        opened(tmp_path / "pipe.png")


def test_a_file_that_changes_or_was_closed(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(NOISE).save(path)
    with Image.open(path) as closed:
        [medium] = opened(path)
    flat("L", 0).save(path)
    with pytest.raises(RequestError, match="changed"):
        medium.decode()
    with pytest.raises(RequestError, match="closed before"):
        patches(closed)


@pytest.mark.parametrize("kind", ["AVIF", "WEBP", "JPEG2000", "GIF", "TIFF", "BMP"])
def test_whole_files_are_read_where_the_program_allows_truncated_ones(kind, monkeypatch):
    Image.init()
    if kind not in Image.SAVE:
        pytest.skip(f"this Pillow cannot write {kind}")
    content = saved(Image.fromarray(NOISE), kind)
    expected = patches(content)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert np.array_equal(patches(content), expected)
    with pytest.raises(RequestError):
        patches(content[: len(content) // 2])


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK"])
def test_a_sideways_tiff_that_the_caller_opened_is_upright(mode, tmp_path):
    upright, path = Image.fromarray(NOISE).convert(mode), tmp_path / "scan.tif"
    upright.transpose(Image.Transpose.ROTATE_90).save(path, tiffinfo={274: 6})
    with Image.open(path) as image:
        assert np.array_equal(patches(image), patches(upright))
        assert image.filename == str(path)


@pytest.mark.parametrize("lenient_host", [False, True])
def test_reading_the_callers_image_closes_its_file_as_pillow_does(lenient_host, monkeypatch, tmp_path):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_host)
    Image.fromarray(NOISE).save(path := tmp_path / "photo.jpg")
    with Image.open(path) as image:
        file = image.fp
        assert np.array_equal(patches(image), patches(path))
        assert file.closed
