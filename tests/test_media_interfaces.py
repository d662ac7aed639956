"""Python, `d3 ask`, `d3 batch` and HTTP all show the model what a viewer shows."""

import base64
import json
import sys

import av
import numpy as np
import pytest
from PIL import Image
from test_media_images import NOISE, saved
from test_media_stills import LARGE, METADATA, RAW, artwork, grey_page, heic, laid_on, tiff, with_chunk
from test_media_videos import HELD, encoded, every_frame, usual
from test_server import call, serving

from d3_decide import D3Engine, D3Error, RequestError
from d3_decide.cli import main
from d3_decide.media import images, open_images, open_videos
from d3_decide.server import create_app

QUESTIONS = {"q": {"type": "noul", "instructions": "Is it?"}}
PICTURE = Image.fromarray(NOISE)
LOSSLESS = {"container": "mov", "codec": "png", "options": {}, "rate": 5}


def data_url(content):
    return "data:;base64," + base64.b64encode(content).decode()


@pytest.fixture(scope="module")
def port(engine):
    with serving(create_app(engine)) as port:
        yield port


@pytest.fixture(params=["Python", "ask", "batch", "HTTP"])
def answer(request, engine, port, tiny_folder, tmp_path, capsys):
    """The probability of yes for one file, or the text of the failure."""
    path, rows = tmp_path / "file", tmp_path / "rows.jsonl"

    def python(field):
        try:
            return engine.system_one(state="x", questions=QUESTIONS, **{field: [path]})
        except D3Error as error:
            return str(error)

    def command(*words):
        code = main([*words, "--model-dir", str(tiny_folder), "--threads", "1"])
        out, err = capsys.readouterr()
        return out + err if code else json.loads(out)

    def batch(field):
        rows.write_text(json.dumps({"state": "x", "questions": QUESTIONS, field: [path.name]}), encoding="utf-8")
        return command("batch", str(rows))

    def http(field):
        status, body = call(port, {"state": "x", "questions": QUESTIONS, field: [data_url(path.read_bytes())]})
        return body if status == 200 else f"{status} {body}"

    def ask(field):
        return command("ask", "--json", "--state", "x", "--noul", "q=Is it?", f"--{field[:-1]}", str(path))

    def run(field, content):
        path.write_bytes(content)
        result = {"Python": python, "ask": ask, "batch": batch, "HTTP": http}[request.param](field)
        return result if isinstance(result, str) else result["answers"]["q"]["noul"]

    return run


def held_screen():
    def lossless(stream):
        stream.codec_context.pix_fmt = "rgb24"

    times = [0, 1, 2, 3, *range(17, 20)]
    recording = encoded(**LOSSLESS, times=times, adjust=lossless)
    frames = every_frame(recording)
    shown = [frames[np.searchsorted(times, time, "right") - 1] for time in range(20)]
    return "videos", recording, [encoded(**LOSSLESS, times=range(20), adjust=lossless, frames=shown)]


def fax():
    page = PICTURE.convert("L").resize((256, 128))
    return "images", saved(page, "TIFF", dpi=(200, 100)), [page.resize((256, 256), Image.Resampling.BICUBIC)]


def phone_photo():
    photo = heic(PICTURE)
    return "images", photo, [pytest.importorskip("pillow_heif").open_heif(photo).to_pillow()]


# The field, a file, and what a viewer shows of it
CASES = {
    "held screen": held_screen,
    "two pages": lambda: ("images", tiff(grey_page(10), (PICTURE.copy(), {})), [grey_page(10)[0], PICTURE]),
    "fax": fax,
    "white artwork": lambda: ("images", saved(artwork("white")), [laid_on("black", artwork("white"))]),
    "HEIC": phone_photo,
    "large XMP": lambda: ("images", with_chunk(saved(PICTURE), b"iTXt", METADATA[b"iTXt"] + LARGE, b"IDAT"), [PICTURE]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_that_of_what_a_viewer_shows(name, answer, engine):
    field, content, shown = CASES[name]()
    expected = engine.system_one(state="x", questions=QUESTIONS, **{field: shown})["answers"]["q"]["noul"]
    assert answer(field, content) == pytest.approx(expected, abs=1e-5)


def test_a_raw_file_is_refused(answer):
    assert "a camera's raw file" in answer("images", RAW["NEF"]).replace("\\'", "'")


def test_heic_without_its_plugin_gives_the_install_line(answer, monkeypatch):
    content = heic(PICTURE)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "pip install pillow-heif" in answer("images", content)


@pytest.mark.parametrize(
    ("field", "owner", "name"), [("videos", av, "open"), ("images", Image, "open"), ("images", images, "opaque")]
)
def test_a_fault_of_our_own_is_not_the_files(field, owner, name, answer, monkeypatch):
    content = usual() if field == "videos" else saved(PICTURE, "BMP")
    monkeypatch.setattr(owner, name, lambda: None)
    message = answer(field, content)
    assert "damaged" not in message
    assert message.startswith("500") or "d3 doctor" in message


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "TIFF", "WEBP", "HEIC", "mp4", "matroska", "avi", "mpegts"])
def test_damage_is_never_taken_for_a_fault_of_our_own(kind):
    rng, refused, small = np.random.default_rng(4), 0, PICTURE.resize((16, 16))
    if is_video := kind.islower():
        whole = encoded(kind, times=HELD[56:66])
    else:
        whole = {"TIFF": lambda: tiff((small, {"dpi": (2, 1)}), grey_page(1)), "HEIC": lambda: heic(small)}.get(
            kind, lambda: saved(small, kind)
        )()
    for _ in range(60):
        content = np.frombuffer(whole, np.uint8)[: rng.choice([len(whole), rng.integers(1, len(whole))])].copy()
        content[rng.integers(-min(len(content), 200), min(len(content), 200), 3)] = rng.integers(0, 256, 3)
        try:
            given = [content.tobytes()]
            if is_video:
                media = open_videos(given, vendor_quirks=False)
            else:
                media = open_images(given, max_pixels=1024, vendor_quirks=False)
            assert all(medium.decode() for medium in media)
        except RequestError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("vendor_quirks", "state"),
    [(False, "[image 3] [image 4], then [image 5]"), (True, "[image 2], then [image 3]")],
)
def test_the_server_numbers_images_after_pages_are_counted(tiny_folder, vendor_quirks, state):
    files = {"<a>": tiff(grey_page(10), grey_page(200)), "<b>": saved(PICTURE)}
    assets = {name: {"type": "image", "data_base64": base64.b64encode(file).decode()} for name, file in files.items()}
    body = {"state": "<a>, then <b>", "questions": QUESTIONS, "images": [data_url(files["<a>"])], "assets": assets}
    with D3Engine(tiny_folder, vendor_quirks=vendor_quirks) as engine, serving(create_app(engine)) as port:
        expected = engine.system_one(state=state, questions=QUESTIONS, images=[files["<a>"], *files.values()])
        reply = call(port, body)[1]
    assert reply["usage"]["input_tokens"] == expected["usage"]["input_tokens"]
    assert reply["answers"]["q"]["noul"] == pytest.approx(expected["answers"]["q"]["noul"], abs=1e-6)
