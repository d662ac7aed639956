"""Content that would go unread or be misread: misnamed fields, enums' members, and pictures sent as text."""

import base64
import io
import json
import random
from enum import Enum, IntEnum
from pathlib import Path

import pytest
from PIL import Image
from test_server import call, serving

from d3_decide import D3Engine, RequestError, export_model
from d3_decide.cli import main
from d3_decide.inference import media_in_text
from d3_decide.server import create_app

NOUL = {"type": "noul", "instructions": "Is it?"}
QUESTIONS = {"q": NOUL}
MISNAMED = {
    "state": ["text", "input", "content", "State", " state", "stat", "input_text", "messages"],
    "images": ["image", "Images", "image_url", "imagePaths", "photo", "imgaes", "pic", "image_bytes"],
    "videos": ["video", "VIDEOS", "video_file"],
    "questions": ["question", "Questions"],
}
MISNAMED_IN_A_QUESTION = {
    "instructions": ["instruction", "Instructions", "question", "prompt", "instuctions"],
    "criteria": ["options", "choices", "levels", "Criteria", "critera"],
    "type": ["kind", "Type"],
}


def cases(table):
    return pytest.mark.parametrize(("field", "stray"), [(field, stray) for field in table for stray in table[field]])


@pytest.fixture(scope="module")
def port(engine):
    with serving(create_app(engine)) as port:
        yield port


@pytest.fixture
def d3(tiny_folder, tmp_path, monkeypatch, capsys):
    """Runs a command on a file of these JSON values."""
    monkeypatch.chdir(tmp_path)

    def run(command, *values):
        Path("in.jsonl").write_text("\n".join(map(json.dumps, values)), encoding="utf-8")
        return main([command, "in.jsonl", "--model-dir", str(tiny_folder)]), *capsys.readouterr()

    return run


@cases(MISNAMED)
def test_a_misnamed_field_is_refused_by_name(engine, port, d3, field, stray):
    request = {"state": "x", "questions": QUESTIONS}
    request[stray] = request.pop(field, "a.png")
    message = f"no field {stray!r}; did you mean {field!r}?"
    assert message in str(next(engine.system_one_many([request], return_errors=True)))
    status, body = call(port, request)
    assert status == 422 and message in body["detail"][0]["msg"]
    code, _, said = d3("ask", request)
    assert code == 1 and message in said


@cases(MISNAMED_IN_A_QUESTION)
def test_a_misnamed_field_fails_its_question(engine, port, d3, field, stray):
    question = NOUL | {"criteria": {"true": "Late"}}
    question[stray] = question.pop(field)
    request = {"state": "x", "questions": {"bad": question, "q": NOUL}}
    message = f"no field {stray!r}; did you mean {field!r}?"
    answers = engine.system_one(**request)["answers"]
    assert answers["bad"]["error"] == "invalid_question" and message in answers["bad"]["message"]
    assert "noul" in answers["q"]
    status, body = call(port, request)
    assert status == 422 and message in body["detail"][0]["msg"]
    for command in ("ask", "batch"):
        code, out, said = d3(command, request)
        assert code == 1 and message in out + said


def test_ids_and_other_extras_pass(engine, port):
    question = {"type": "noul", "id": 1, "instruction_id": 2, "label": "yes", "name": "n", "options": [], "text": None}
    extras = {"id": 1, "model": "m", "image_id": 2, "video": None, "text": "beside the state", "pages": 3}
    extras |= {"photos": 2, "attachment": True, "media": "email"}
    status, body = call(port, {"state": "x", "questions": {"q": question}} | extras)
    expected = engine.system_one(state="x", questions={"q": {"type": "noul"}})
    assert (status, body["answers"]) == (200, expected["answers"])


def test_a_sentence_under_any_name_stands_in_for_a_missing_state(port, d3):
    status, body = call(port, {"ticket": "My parcel is late", "questions": QUESTIONS})
    assert status == 422 and "no field 'ticket'; did you mean 'state'?" in body["detail"][0]["msg"]
    assert d3("batch", {"id": "T 1", "model": "m", "questions": QUESTIONS})[0] == 0


def test_the_vendor_ignores_a_misnamed_field_in_a_question(tiny_folder):
    with D3Engine(tiny_folder, vendor_quirks=True) as quirky, serving(create_app(quirky)) as port:
        request = {"state": "x", "questions": {"q": {"type": "noul", "instruction": "Is it?"}}}
        expected = quirky.system_one(state="x", questions={"q": {"type": "noul"}})
        assert quirky.system_one(**request) == expected
        assert call(port, request)[1]["answers"] == expected["answers"]


def member(value):
    return Enum("Disguised", {"MEMBER": value}, type=type(value)).MEMBER


def disguised(value, rng):
    """With most strings and numbers replaced by members of enums, which print as their names."""
    if isinstance(value, dict):
        return {disguised(key, rng): disguised(item, rng) for key, item in value.items()}
    if isinstance(value, list):
        return [disguised(item, rng) for item in value]
    return member(value) if type(value) in (str, int, float) and rng.random() < 0.7 else value


@pytest.mark.parametrize("state", ["late", "", 7, 1.5, True, {"a": ["b", 2, 0.5, None], 3: False}])
def test_a_subclass_counts_by_its_value(engine, state):
    questions = {
        "team": {"type": "choice", "instructions": "Who?", "criteria": {"billing": "Bills", "sales": None, "x": 2}},
        "late": {"type": "noul", "instructions": 5, "criteria": {"true": "Late", "false": 0.5}},
        "level": {"type": "score", "instructions": {"rate": "it"}, "criteria": ["low", 2, 2.5]},
        "bad": {"type": "rank"},
    }
    request, rng = {"state": state, "questions": questions}, random.Random(0)
    expected = engine.system_one(**request)
    for _ in range(8):
        assert repr(next(engine.system_one_many([disguised(request, rng)]))) == repr(expected)


def test_ask_takes_an_enum_as_its_options(engine, monkeypatch):
    team, seen, prepare = Enum("Team", {"BILLING": "billing", "SALES": "sales"}, type=str), [], engine._model.prepare
    monkeypatch.setattr(engine._model, "prepare", lambda *request: seen.append(prepare(*request)) or seen[-1])
    engine.ask(member("late"), None, member("choice"), member("Who?"), team)
    engine.ask("late", None, "choice", "Who?", ["billing", "sales"])
    assert seen[0].prompts()[0].tokens.tolist() == seen[1].prompts()[0].tokens.tolist()


def test_keys_that_differ_only_in_their_class_are_refused(engine):
    class Distinct(str):
        __hash__ = object.__hash__

    with pytest.raises(RequestError, match="same value"):
        engine.system_one(state={"a": 1, Distinct("a"): 2}, questions=QUESTIONS)
    with pytest.raises(RequestError, match="same value"):
        engine.system_one(questions={"q": NOUL, Distinct("q"): NOUL})


def test_options_and_paths_count_by_their_values(tmp_path):
    limit = IntEnum("Limit", {"TOKENS": 512}).TOKENS
    Image.new("RGB", (32, 32)).save(picture := tmp_path / "a.png")
    with D3Engine(member("tiny"), precision=member("int8"), device=member("cpu"), max_tokens=limit) as engine:
        assert (engine.folder.path.name, repr(engine.max_tokens)) == ("tiny-int8", "512")
        by_member = engine.token_ids(images=[member(str(picture))], questions=QUESTIONS)
        assert by_member == engine.token_ids(images=[picture], questions=QUESTIONS) != {}
    out = tmp_path.resolve() / "out"
    assert export_model(member("tiny"), member(str(out)), format=member("onnx"), seq_len=limit) == out


def encoded(format):
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), format)
    return base64.b64encode(file.getvalue()).decode()


URL = f"data:image/webp;base64,{encoded('WEBP')}"


@pytest.fixture
def notices(capsys):
    media_in_text._warn_once.cache_clear()
    return lambda: capsys.readouterr().err.count(media_in_text.NOTICE)


@pytest.mark.parametrize(
    ("state", "question", "count"),
    [
        (URL, NOUL, 1),
        ({"ticket": [{"photo": URL}]}, NOUL, 1),
        (f'See <img src="{URL.upper()}">', NOUL, 1),
        ("data:video/mp4;base64,AAAA", NOUL, 1),
        (encoded("PNG"), NOUL, 1),
        ({"photo": encoded("JPEG")}, NOUL, 1),
        ("x", {"type": "noul", "instructions": URL}, 1),
        ("x", {"type": "choice", "criteria": {"a": URL, "b": None}}, 1),
        ("A data:image/png URL in /9j/docs, and data:text/plain;base64,AAAA", NOUL, 0),
    ],
)
def test_a_picture_sent_as_text_is_answered_with_a_notice(engine, notices, state, question, count):
    assert "error" not in engine.system_one(state=state, questions={"q": question})["answers"]["q"]
    assert notices() == count


@pytest.mark.parametrize(("command", "rows"), [("ask", 1), ("batch", 3)])
def test_a_command_gives_that_notice_once(d3, notices, command, rows):
    code, _, said = d3(command, *[{"state": URL, "questions": QUESTIONS}] * rows)
    assert (code, said.count(media_in_text.NOTICE)) == (0, 1)


def test_the_server_gives_that_notice(port, notices):
    for _ in range(2):
        status, body = call(port, {"state": {"photo": URL}, "questions": QUESTIONS})
        assert (status, body["x_notice"]) == (200, media_in_text.NOTICE)
    assert notices() == 1
    assert "x_notice" not in call(port, {"state": "A photo", "questions": QUESTIONS})[1]


def test_a_server_with_the_vendors_quirks_ignores_strays(tiny_folder):
    with serving(create_app(D3Engine(tiny_folder, vendor_quirks=True))) as port:
        assert call(port, {"state": "x", "image": "a.png", "questions": QUESTIONS})[0] == 200
