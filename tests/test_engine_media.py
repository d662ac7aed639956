"""Images and videos through the engine."""

import base64
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFile
from test_engine_concurrency import run_python

from d3_decide import D3Engine, store
from d3_decide.errors import RequestError
from d3_decide.runtime.session import Session

NOUL = {"q": {"type": "noul", "instructions": "Is it?"}}
THREE = NOUL | {"c": {"type": "choice", "criteria": {"a": None, "b": None}}, "s": {"type": "score", "criteria": [1, 2]}}
PADS = ["<|image_pad|>", "<|video_pad|>"]
MARKERS = [*PADS, "<|vision_start|>", "<|vision_end|>", "<|endoftext|>", "<|im_end|>"]
SMALL = 64 * 64  # a budget under which `picture` is not resized


def picture(seed, height=64, width=64):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def clip(*seeds):
    return np.stack([picture(seed) for seed in seeds])


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def yes(engine, **request):
    return engine.system_one(questions=NOUL, **request)["answers"]["q"]["noul"]


@pytest.fixture
def new_engine(tiny_folder):
    """Makes engines whose caches are empty."""
    return lambda **options: D3Engine(tiny_folder, **{"max_image_pixels": SMALL} | options)


@pytest.fixture
def tower_runs(monkeypatch):
    """Grows by one each time the vision tower runs."""
    runs, run = [], Session.run

    def counting(session, *arguments, **options):
        if "vision" in session._path.name:
            runs.append(session)
        return run(session, *arguments, **options)

    monkeypatch.setattr(Session, "run", counting)
    return runs


@pytest.fixture(scope="module")
def marker_ids(tiny_checkpoint):
    added = json.loads((tiny_checkpoint / "tokenizer.json").read_bytes())["added_tokens"]
    return {token["content"]: token["id"] for token in added}


def quoting(marker):
    """Requests with the marker in each place that holds a user's text."""
    yield {"state": f"see {marker} here", "questions": NOUL}
    yield {"state": {"key": [marker]}, "questions": NOUL}
    yield {"questions": {"q": {"type": "noul", "instructions": marker}}}
    yield {"questions": {"q": {"type": "choice", "criteria": {marker: None, "b": marker}}}}


@pytest.mark.parametrize("marker", MARKERS)
def test_a_quoted_marker_is_text_beside_real_media(new_engine, marker_ids, marker):
    engine, media = new_engine(), {"images": [picture(0)], "videos": [clip(1, 2)]}
    count = engine.token_ids(questions=NOUL, **media)["q"].count(marker_ids[marker])
    for request in quoting(marker):
        assert engine.token_ids(**request, **media)["q"].count(marker_ids[marker]) == count
        assert "error" not in engine.system_one(**request, **media)["answers"]["q"]


@pytest.mark.parametrize("marker", PADS)
@pytest.mark.parametrize("media", [{"images": [picture(0)]}, {"videos": [clip(1, 2)]}], ids=["image", "video"])
def test_with_vendor_quirks_a_quoted_pad_fails_its_question(new_engine, marker, media):
    engine = new_engine(vendor_quirks=True)
    for request in quoting(marker):
        assert engine.system_one(**request, **media)["answers"]["q"]["error"] == "invalid_question"
        assert "error" not in engine.system_one(**request)["answers"]["q"]
    questions = {"bad": {"type": "noul", "instructions": marker}} | NOUL
    assert engine.system_one(questions=questions, **media)["answers"]["q"]["noul"] == yes(engine, **media)


def test_with_vendor_quirks_other_markers_are_tokens_and_move_no_image(new_engine, marker_ids):
    engine, request = new_engine(vendor_quirks=True), {"state": "<|vision_start|>", "images": [picture(0)]}
    assert engine.token_ids(questions=NOUL, **request)["q"].count(marker_ids["<|vision_start|>"]) == 2
    assert yes(engine, **request) != yes(engine, **request | {"images": [picture(1)]})


def test_every_kind_of_source_gives_the_same_answer(new_engine, tmp_path):
    engine, pixels, path = new_engine(), picture(0, 50, 90), tmp_path / "zdjęcie 1.png"
    path.write_bytes(data := png(pixels))
    data_url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    with Image.open(path) as unread:
        sources = [path, str(path), data, data_url, Image.fromarray(pixels), unread, np.asfortranarray(pixels)]
        assert {yes(engine, images=[source]) for source in sources} == {yes(new_engine(), images=[pixels])}
    frames = clip(1, 2, 3)
    videos = [frames, list(frames), [Image.fromarray(frame) for frame in frames]]
    assert len({yes(engine, videos=[video]) for video in videos}) == 1
    assert engine.ask(None, [path], "noul", "Is it?") is (yes(engine, images=[path]) > 0.5)


def test_the_tower_loads_at_the_first_image(new_engine, monkeypatch):
    loaded, create = [], Session._create
    monkeypatch.setattr(Session, "_create", lambda session: loaded.append(session._path.name) or create(session))
    engine = new_engine()
    yes(engine, state="text")
    assert list(engine.providers_used) == ["decoder"] and engine.last_timing["vision_s"] == 0
    assert len(loaded) == 1
    yes(engine, images=[picture(0)])
    yes(engine, images=[picture(1, 32, 128)])
    assert list(engine.providers_used) == ["decoder", "vision"] and engine.last_timing["vision_s"] > 0
    assert len(loaded) == 2


def test_a_picture_is_encoded_once_for_all_questions_and_later_requests(new_engine, tower_runs):
    engine = new_engine(permutation_average=True)
    request = {"questions": THREE, "images": [picture(0), picture(1), picture(0)], "videos": [clip(2, 3, 4, 5)]}
    first = engine.system_one(**request)
    assert len(tower_runs) == 4
    assert engine.system_one(**request) == first
    yes(engine, state="another", images=[png(picture(1))])
    assert len(tower_runs) == 4


def test_the_cache_is_bounded_and_a_request_may_outgrow_it(new_engine, tower_runs):
    images = [picture(seed) for seed in range(6)]
    roomy = new_engine()
    expected = roomy.system_one(questions=THREE, images=images)
    one_picture = 4 * roomy.folder.metadata.tables["embeddings"].shape[1] * 4  # four tokens of float32
    engine = new_engine(media_cache_bytes=2 * one_picture)
    tower_runs.clear()
    assert engine.system_one(questions=THREE, images=images) == expected
    yes(engine, images=images[-2:])
    assert len(tower_runs) == 6
    yes(engine, images=images[:1])
    assert len(tower_runs) == 7


def test_a_source_that_changes_gets_a_new_answer(new_engine, tmp_path):
    engine, pixels, path = new_engine(), picture(0), tmp_path / "camera.png"
    for seed in (0, 1):
        pixels[:] = picture(seed)
        path.write_bytes(png(pixels))
        assert yes(engine, images=[pixels]) == yes(engine, images=[path]) == yes(new_engine(), images=[picture(seed)])


@pytest.fixture
def lookalikes(new_engine):
    """Requests that share their token ids or their patches with another, and the answer that each gets alone."""
    grey = np.full((32, 128, 3), 90, np.uint8)
    media = [
        *({"images": [picture(seed)]} for seed in range(3)),
        {"images": [picture(0), picture(1)]},
        {"images": [picture(1), picture(0)]},
        {"images": [picture(0), picture(2)]},
        *({"images": [grey.reshape(shape)]} for shape in [(32, 128, 3), (128, 32, 3), (64, 64, 3)]),
        *({"videos": [clip(*seeds)]} for seeds in [(0, 0), (0, 1), (1, 0)]),
        {},
    ]
    alone = [yes(new_engine(), **request) for request in media]
    assert np.diff(sorted(alone)).min() > 1e-4  # or a mix-up could pass for rounding
    return media, pytest.approx(alone, abs=2e-5)


def test_different_pictures_never_share_an_answer(new_engine, lookalikes):
    media, alone = lookalikes
    for engine in (new_engine(), new_engine(seq_len=256)):
        together = engine.system_one_many(request | {"questions": NOUL} for request in media)
        assert [response["answers"]["q"]["noul"] for response in together] == alone
    shared = new_engine()
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda request: yes(shared, **request), media)) == alone
    assert [yes(shared, **request) for request in media] == alone


def test_a_reused_frame_buffer_is_read_before_the_next_request_is_made(new_engine):
    def camera(buffer):
        for seed in range(3):
            buffer[:] = picture(seed)
            yield {"questions": NOUL, "images": [buffer]}

    answers = [response["answers"]["q"]["noul"] for response in new_engine().system_one_many(camera(picture(9)))]
    assert answers == pytest.approx([yes(new_engine(), images=[picture(seed)]) for seed in range(3)], abs=2e-5)


def test_a_broken_image_fails_only_its_own_request(new_engine):
    whole = png(picture(0))
    requests = [{"questions": NOUL, "images": images} for images in ([whole], [whole, whole[:5000]], [whole])]
    before, error, after = new_engine().system_one_many(requests, return_errors=True)
    assert isinstance(error, RequestError) and str(error).startswith("images[1]: ")
    assert before == after and "noul" in after["answers"]["q"]


def test_token_limits_count_media_and_are_checked_before_decoding(new_engine, monkeypatch):
    request = {"questions": NOUL, "images": [png(picture(0))]}
    tokens = new_engine().system_one(**request)["usage"]["input_tokens"]
    assert tokens == new_engine().system_one(questions=NOUL)["usage"]["input_tokens"] + 4 + 2
    assert "noul" in new_engine(max_tokens=tokens).system_one(**request)["answers"]["q"]

    large = png(np.zeros((1280, 1280, 3), np.uint8))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("an image was decoded"))
    answer = new_engine(max_tokens=tokens - 1).system_one(**request)["answers"]["q"]
    assert answer["error"] == "max_length_exceeded" and f"{tokens} tokens" in answer["message"]
    with pytest.raises(RequestError, match="1,000,000 tokens"):
        questions = {str(number): NOUL["q"] for number in range(700)}
        new_engine(max_image_pixels=None).system_one(questions=questions, images=[large])


@pytest.mark.parametrize(("budget", "tokens"), [(None, 300), (10**9, 300), (320 * 256, 70), (4096, 2), (1024, 1)])
def test_max_image_pixels_sets_an_images_tokens_and_no_videos(new_engine, marker_ids, budget, tokens):
    media = {"images": [picture(0, 480, 640)], "videos": [np.zeros((2, 96, 96, 3), np.uint8)]}
    ids = new_engine(max_image_pixels=budget).token_ids(questions=NOUL, **media)["q"]
    assert [ids.count(marker_ids[pad]) for pad in PADS] == [tokens, 9]


@pytest.mark.parametrize("budget", [0, 1023, -1, 1e6, "4096", True])
def test_a_bad_max_image_pixels_is_refused(new_engine, budget):
    with pytest.raises(RequestError, match="max_image_pixels"):
        new_engine(max_image_pixels=budget)


def test_a_folder_without_the_tower_answers_text_and_refuses_media(engine, tmp_path):
    folder = store.prepare("tiny", tmp_path / "text", seq_lens=[], vision=False)
    sizes = [sum(file.bytes for file in each.metadata.files.values()) for each in (folder, engine.folder)]
    assert sizes[0] < sizes[1] and not list(folder.path.glob("*vision*"))
    with D3Engine(folder.path) as text_only:
        for media in ({"images": [picture(0)]}, {"videos": [clip(0, 1)]}):
            with pytest.raises(RequestError, match="vision tower"):
                yes(text_only, **media)
        assert yes(text_only, state="x") == yes(engine, state="x")


FORK = """
import json, os, signal, sys
from PIL import Image
from d3_decide import D3Engine
engine = D3Engine(sys.argv[1], intra_op_threads=2, max_image_pixels=4096)
def ask(colour):
    return engine.system_one(questions={"q": {"type": "noul"}}, images=[Image.new("RGB", (64, 64), colour)])
red = ask("red")
reader, writer = os.pipe()
if os.fork() == 0:
    signal.alarm(15)
    os.write(writer, json.dumps([ask("red"), ask("blue")]).encode())
    sys.exit(0)
assert os.wait()[1] == 0
print(json.dumps({"child": json.loads(os.read(reader, 9999)), "parent": [red, ask("blue")]}))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_after_an_image_answers_as_its_parent(tiny_folder):
    answers = run_python(FORK, tiny_folder)
    assert answers["child"] == answers["parent"]
