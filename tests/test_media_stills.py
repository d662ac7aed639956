"""Pages, pixel density, transparency, metadata and raw files."""

import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw, ImageFile, PngImagePlugin, TiffImagePlugin
from test_media_images import NOISE, colour, flat, opened, patches, saved

from d3_decide.errors import RequestError

REDUCED = {254: 1}


def tiff(*pages):
    """Each page is an image and the options to save it with."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for image, options in pages:
            image.save(writer, "TIFF", **options)
            writer.newFrame()
    return file.getvalue()


def grey_page(level, **options):
    return flat("L", level), options


def levels(*values, **options):
    return [int(medium.decode()[0].patches[0, 0]) for medium in opened(*values, **options)]


def heic(image, **options):
    pytest.importorskip("pillow_heif").from_pillow(image).save(file := io.BytesIO(), **options)
    return file.getvalue()


def with_sub_directory(first, sub):
    """A readable TIFF with these tags, and a sub-directory with those, as raw files are laid out."""
    data = saved(flat("RGB", "red"), "TIFF", tiffinfo=first | {331: 0xABCDEF01})
    data = data.replace(struct.pack("<H", 331), struct.pack("<H", 330), 1)
    data = data.replace(struct.pack("<I", 0xABCDEF01), struct.pack("<I", len(data)))
    entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in ({256: 6000, 257: 4000} | sub).items()]
    return data + struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)


def artwork(*fills, ground=(255, 255, 255, 0)):
    image = Image.new("RGBA", (256, 256), ground)
    for index, fill in enumerate(fills):
        ImageDraw.Draw(image).rectangle((32 + 96 * index, 96, 95 + 96 * index, 159), fill)
    return image


def laid_on(ground, image):
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image.convert("RGBA")).convert("RGB")


def test_pages_are_read_in_order_without_thumbnails_and_masks():
    rng = np.random.default_rng(0)
    kinds = [{}, {254: 2}, REDUCED, {254: 4}, {255: 2}]
    for _ in range(15):
        chosen = rng.permutation([0, *rng.integers(0, 5, 5)]).tolist()
        data = tiff(*(grey_page(level, tiffinfo=kinds[kind]) for level, kind in enumerate(chosen)))
        assert levels(data, flat("L", 99)) == [level for level, kind in enumerate(chosen) if kind < 2] + [99]
        assert levels(data, vendor_quirks=True) == [0]


def test_each_page_has_its_own_size_mode_density_and_profile():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    noise = Image.fromarray(NOISE)
    pages = [
        (noise.copy(), {"icc_profile": swapped, "dpi": (200, 100)}),
        (noise.copy(), {"compression": "tiff_lzw"}),
        (noise.convert("1").crop((0, 0, 50, 90)), {"compression": "group4", "tiffinfo": {274: 6}}),
    ]
    for medium, page in zip(opened(tiff(*pages)), pages, strict=True):
        assert np.array_equal(medium.decode()[0].patches, patches(tiff(page)))


def test_pages_count_towards_the_limit_and_none_goes_missing():
    assert len(opened(tiff(*[grey_page(0)] * 64))) == 64
    with pytest.raises(RequestError, match=r"^images\[0\]: it has more pages than the limit of 64"):
        opened(tiff(*[grey_page(0)] * 65))
    with pytest.raises(RequestError, match=r"^images\[1\]: counting pages, .* 66; the limit is 64"):
        opened(*[tiff(*[grey_page(0)] * 33)] * 2)
    data = tiff(grey_page(1), grey_page(2))
    with pytest.raises(RequestError, match="a page that it lists is missing"):
        opened(data[: len(data) // 2])
    with pytest.raises(RequestError, match=r"^images\[0\], page 2: it is damaged"):
        levels(data[:-100])


def test_a_pil_image_gives_its_current_page():
    image = Image.open(io.BytesIO(tiff(grey_page(1), grey_page(2))))
    image.seek(1)
    assert levels(image) == [2]


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "JPEG", "BMP"])
def test_density_gives_the_true_shape(kind):
    def shape(dpi, **options):
        data = saved(Image.new("L", (640, 320)), kind, dpi=dpi)
        grids = {opened(value, **options)[0].decode()[0].grid for value in (data, Image.open(io.BytesIO(data)))}
        assert grids == {(opened(data, **options)[0].size.height // 16, opened(data, **options)[0].size.width // 16)}
        return opened(data, **options)[0].size

    assert (shape((204, 98)), shape((100, 200))) == ((640, 672), (1280, 320))
    assert shape((300, 299)) == shape((72, 1)) == shape((204, 98), vendor_quirks=True) == (640, 320)


@pytest.mark.parametrize("kind", ["TIFF", "JPEG"])
def test_density_belongs_to_the_stored_axes(kind):
    exif = Image.Exif()
    exif[274] = 6
    data = saved(Image.new("L", (640, 160)), kind, dpi=(200, 100), exif=exif)
    given = Image.open(io.BytesIO(data))
    assert [opened(value)[0].decode()[0].grid for value in (data, given, given)] == [(40, 20)] * 3


def card():
    image = artwork("black", ground="white")
    for corner in ((0, 0), (248, 0), (0, 248), (248, 248)):
        image.paste((0, 0, 0, 0), (*corner, corner[0] + 8, corner[1] + 8))
    return image


def fringed():
    image = artwork("black")
    ImageDraw.Draw(image).rectangle((31, 95, 96, 160), outline="white")
    return image


def captioned():
    image = Image.new("RGBA", (256, 256))
    for left in range(8, 200, 16):
        image.paste("red", (left, 8, left + 8, 240))
    image.paste("white", (216, 96, 248, 128))
    return image


GROUNDS = {
    "white": (artwork("white"), "black"),
    "off-white": (artwork((245, 240, 235)), "black"),
    "half clear white": (artwork((255, 255, 255, 100)), "black"),
    "cut out of white": (artwork((0, 0, 0, 0), ground="white"), "black"),
    "grey with alpha": (artwork("white").convert("LA"), "black"),
    "palette": (saved(artwork("white").quantize(), "GIF"), "black"),
    "colour key": (saved(laid_on("red", artwork("white")), transparency=(255, 0, 0)), "black"),
    "a coloured mark and white words": (artwork("red", "white"), "#606060"),
    "black beside white": (artwork("black", "white"), "#606060"),
    "much colour and a little white": (captioned(), "#606060"),
    "dark grey beside white": (artwork("#555555", "white"), "#b0b0b0"),
    "dark": (artwork("navy"), "white"),
    "yellow": (artwork("yellow"), "white"),
    "dark with a pale fringe": (fringed(), "white"),
    "a window with round corners": (card(), "white"),
}


@pytest.mark.parametrize("name", GROUNDS)
def test_the_ground_hides_no_artwork(name):
    value, ground = GROUNDS[name]
    image = Image.open(io.BytesIO(value)) if isinstance(value, bytes) else value
    assert np.array_equal(patches(value), patches(laid_on(ground, image)))


def test_thin_white_lines_and_16_bit_artwork_stay_visible():
    lines = Image.new("LA", (3000, 2000))
    ImageDraw.Draw(lines).line((0, 0, 3000, 2000), (255, 255))
    deep = Image.fromarray(np.asarray(artwork("white").getchannel("A")).astype(np.uint16) * 257)
    for value in (lines, saved(deep, transparency=0)):
        assert patches(value).min() == 0 and patches(value).max() > 50
    assert colour(artwork("white"), vendor_quirks=True) == (255, 255, 255)


def with_chunk(data, name, content, before):
    at = data.index(before) - 4
    chunk = struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))
    return data[:at] + chunk + data[at:]


LARGE = zlib.compress(b" " * 1_200_000)
METADATA = {b"iTXt": b"XML:com.adobe.xmp\0\1\0\0\0", b"zTXt": b"Comment\0\0", b"iCCP": b"profile\0\0"}


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
@pytest.mark.parametrize("name", METADATA)
def test_large_metadata_is_no_damage(name, before):
    data = with_chunk(saved(Image.fromarray(NOISE)), name, METADATA[name] + LARGE, before)
    assert np.array_equal(patches(data), patches(NOISE))
    assert PngImagePlugin.MAX_TEXT_CHUNK == 1 << 20


@pytest.mark.parametrize("compressed", [False, True])
def test_large_xmp_still_turns_the_picture(compressed):
    texts = PngImagePlugin.PngInfo()
    texts.add_itxt("XML:com.adobe.xmp", " " * 1_200_000 + '<a tiff:Orientation="3"/>', zip=compressed)
    assert np.array_equal(patches(saved(Image.fromarray(NOISE), pnginfo=texts)), patches(NOISE[::-1, ::-1]))


def test_heic_is_turned_once_and_never_half_read(monkeypatch):
    exif = Image.Exif()
    exif[274] = 6
    data = heic(Image.fromarray(NOISE).resize((640, 320)), exif=exif.tobytes())
    assert opened(data)[0].decode()[0].grid == (40, 20)
    for is_lenient in (False, True):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", is_lenient)
        with pytest.raises(RequestError, match="damaged"):
            patches(data[:-200])


def test_heic_without_its_plugin_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(RequestError, match="pip install pillow-heif"):
        opened(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


def cr2():
    data = saved(flat("RGB", "red"), "TIFF")
    return data[:4] + struct.pack("<I", len(data)) + b"CR\2\0" + data[12:] + data[8:]


RAW = {
    "DNG": saved(flat("RGB", "red"), "TIFF", tiffinfo=REDUCED | {50706: b"\1\4\0\0"}),
    "NEF": with_sub_directory(REDUCED, {259: 34713, 262: 32803}),
    "ARW": with_sub_directory(REDUCED, {259: 32767}),
    "a preview that is not marked as one": with_sub_directory({}, {262: 32803}),
    "CR2": cr2(),
    "CR3": b"\0\0\0\x18ftypcrx \0\0\0\1crx isom",
    "RAF": b"FUJIFILMCCD-RAW 0201" + saved(flat("RGB", "red"), "JPEG"),
    "ORF": b"IIRO\x08\0\0\0",
    "RW2": b"IIU\0\x18\0\0\0",
}


@pytest.mark.parametrize("name", RAW)
def test_a_raw_file_is_refused(name):
    with pytest.raises(RequestError, match=r"^images\[0\]: it is a camera's raw file"):
        opened(RAW[name])


@pytest.mark.parametrize("name", ["DNG", "NEF", "ARW"])
def test_a_raw_files_preview_is_refused_as_a_pil_image_and_read_with_vendor_quirks(name):
    with pytest.raises(RequestError, match="raw file"):
        opened(Image.open(io.BytesIO(RAW[name])))
    assert colour(RAW[name], vendor_quirks=True) == (255, 0, 0)


def test_a_sub_directory_matters_only_if_it_holds_the_picture():
    assert colour(with_sub_directory({}, REDUCED)) == (255, 0, 0)
    with pytest.raises(RequestError, match="only its thumbnail"):
        opened(with_sub_directory(REDUCED, {262: 2}))
