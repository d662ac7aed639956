"""What a request may hold, and what happens to one that breaks a rule."""

import json
import math
from types import MappingProxyType

import pytest

from d3_decide import D3Error

NOUL = {"type": "noul", "instructions": "Is it?"}
HALF_EMOJI = "\ud83d"


def cycle():
    value = []
    value.append(value)
    return value


def nested(depth):
    value = "x"
    for _ in range(depth):
        value = [value]
    return value


def choice(criteria):
    return {"type": "choice", "criteria": criteria}


def score(criteria):
    return {"type": "score", "criteria": criteria}


def noul(criteria):
    return {"type": "noul", "criteria": criteria}


BAD_JSON = {
    "nan": math.nan,
    "infinity": math.inf,
    "deep infinity": {"a": [1, {"b": -math.inf}]},
    "cycle": cycle(),
    "set": {1},
    "bytes": b"text",
    "object": [object()],
    "tuple key": {(1, 2): "x"},
    "nan key": {math.nan: "x"},
}

INVALID_QUESTIONS = {
    "text": "Is it?",
    "null": None,
    "list": [NOUL],
    "no type": {"instructions": "Is it?"},
    "unknown type": {"type": "rank", "criteria": ["a", "b"]},
    "type in capitals": {"type": "Noul"},
    "type with a space": {"type": "noul "},
    "type is a number": {"type": 1},
    "type is a list": {"type": ["noul"]},
    "choice without criteria": {"type": "choice"},
    "choice of null": choice(None),
    "choice of nothing": choice({}),
    "choice from a string": choice("a, b"),
    "choice with an empty key": choice({"": "x", "b": "y"}),
    "choice with a number key": choice({1: "x", "b": "y"}),
    "choice of 256": choice({f"o{i}": None for i in range(256)}),
    "noul with yes": noul({"yes": "x"}),
    "noul with a third key": noul({"false": "x", "true": "y", "maybe": "z"}),
    "noul with boolean keys": noul({False: "x", True: "y"}),
    "noul from a list": noul(["no", "yes"]),
    "noul from an empty list": noul([]),
    "noul from empty text": noul(""),
    "score without criteria": {"type": "score"},
    "score of 1": score(["a"]),
    "score of 11": score(list("abcdefghijk")),
    "score from a mapping": score({"a": None, "b": None}),
    "score from text": score("abc"),
    "score with an empty level": score(["a", ""]),
    "score with a repeat": score(["a", "b", "a"]),
    "score with levels that read alike": score([1, "1"]),
}


def refusal(engine, **request):
    """The message of the error, which must be of both types and leave the engine usable."""
    with pytest.raises(ValueError) as caught:
        engine.system_one(**request)
    assert isinstance(caught.value, D3Error)
    assert "noul" in engine.system_one(state="", questions={"q": NOUL})["answers"]["q"]
    return str(caught.value)


@pytest.mark.parametrize("questions", [None, {}, [], [NOUL], "q", 3])
def test_questions_must_be_a_mapping_with_entries(engine, questions):
    assert "questions" in refusal(engine, state="x", questions=questions)


@pytest.mark.parametrize("name", ["", 1, None, True, ("a",)])
def test_an_id_must_be_text(engine, name):
    assert "id" in refusal(engine, state="x", questions={"fine": NOUL, name: NOUL})


@pytest.mark.parametrize("state", BAD_JSON.values(), ids=BAD_JSON)
def test_a_state_of_bad_json_fails_the_request(engine, state):
    assert "state" in refusal(engine, state=state, questions={"q": NOUL})


@pytest.mark.parametrize("field", ["images", "videos"])
@pytest.mark.parametrize("value", ["photo.png", "", {}, 0, b"\x89PNG"])
def test_media_must_be_a_list(engine, field, value):
    assert field in refusal(engine, state="x", questions={"q": NOUL}, **{field: value})


@pytest.mark.parametrize("field", ["images", "videos"])
def test_an_unreadable_medium_is_never_ignored(engine, field):
    assert refusal(engine, state="x", questions={"q": NOUL}, **{field: [b"junk"]})


def test_an_empty_media_list_counts_as_none(engine):
    request = {"state": "x", "questions": {"q": NOUL}}
    assert engine.system_one(**request, images=[], videos=()) == engine.system_one(**request)


@pytest.mark.parametrize("question", INVALID_QUESTIONS.values(), ids=INVALID_QUESTIONS)
def test_an_invalid_question_gets_an_error_answer(engine, question):
    response = engine.system_one(state="x", questions={"q": question})
    answer = response["answers"]["q"]
    assert list(answer) == ["type", "error", "message"]
    assert answer["type"] == (question.get("type") if isinstance(question, dict) else None)
    assert answer["error"] == "invalid_question"
    assert answer["message"]
    assert response["usage"]["input_tokens"] == 0


@pytest.mark.parametrize("value", BAD_JSON.values(), ids=BAD_JSON)
def test_bad_json_in_a_question_fails_that_question(engine, value):
    questions = {
        "instructions": {"type": "noul", "instructions": value},
        "choice": choice({"a": value, "b": None}),
        "noul": noul({"true": value}),
        "score": score(["a", value]),
        "type": {"type": value},
    }
    response = engine.system_one(state="x", questions=questions)
    assert [answer["error"] for answer in response["answers"].values()] == ["invalid_question"] * 5
    json.dumps(response, allow_nan=False)


def test_the_rest_are_answered_beside_an_invalid_question(engine):
    alone = engine.system_one(state="x", questions={"q": NOUL})
    mixed = engine.system_one(state="x", questions={"z": score(["a"]), "q": NOUL, "a": None})
    assert list(mixed["answers"]) == ["z", "q", "a"]
    assert mixed["answers"]["q"] == alone["answers"]["q"]
    assert mixed["usage"] == alone["usage"]


def test_the_edges_of_each_range_are_accepted(engine):
    questions = {
        "255": choice({str(i): None for i in range(255)}),
        "2": score(("a", "b")),
        "10": score(list(range(10))),
        " ": choice(MappingProxyType({" ": None, "a": None})),
    }
    answers = engine.system_one(state="x", questions=MappingProxyType(questions))["answers"]
    assert [len(answer["probabilities"]) for answer in answers.values()] == [255, 2, 10, 2]


def test_a_value_used_twice_is_no_cycle(engine):
    part = ["x"]
    twice = engine.token_ids(state=[part, part], questions={"q": NOUL})
    assert twice == engine.token_ids(state=[["x"], ["x"]], questions={"q": NOUL})


@pytest.mark.parametrize("state", [HALF_EMOJI, {"a": [f"x{HALF_EMOJI}"]}, {HALF_EMOJI: 1}], ids=["text", "deep", "key"])
def test_half_an_emoji_in_the_state_is_refused_by_name(engine, state):
    assert b"state" in refusal(engine, state=state, questions={"q": NOUL}).encode()


def test_half_an_emoji_in_an_id_is_refused_by_name(engine):
    assert b"id" in refusal(engine, state="x", questions={HALF_EMOJI: NOUL}).encode()


@pytest.mark.parametrize(
    ("field", "question"),
    [
        ("instructions", {"type": "noul", "instructions": HALF_EMOJI}),
        ("criteria", choice({HALF_EMOJI: None, "b": None})),
        ("criteria", choice({"a": HALF_EMOJI, "b": None})),
        ("criteria", noul({"true": HALF_EMOJI})),
        ("criteria", noul({HALF_EMOJI: "x"})),
        ("criteria", score(["a", HALF_EMOJI])),
        ("type", {"type": HALF_EMOJI}),
    ],
)
def test_half_an_emoji_in_a_question_is_refused_by_name(engine, field, question):
    message = refusal(engine, state="x", questions={"fine": NOUL, "broken": question}).encode()
    assert b"broken" in message
    assert field.encode() in message


def test_a_state_may_be_100_levels_deep(engine):
    assert "noul" in engine.system_one(state=nested(100), questions={"q": NOUL})["answers"]["q"]


@pytest.mark.parametrize("depth", [101, 20_000])
def test_deeper_json_is_refused(engine, depth):
    assert "100" in refusal(engine, state=nested(depth), questions={"q": NOUL})
    for field in ("type", "instructions", "criteria"):
        assert "100" in refusal(engine, state="x", questions={"q": NOUL | {field: nested(depth)}})


def test_a_request_may_hold_1024_questions(engine):
    questions = {str(i): None for i in range(1024)}
    assert len(engine.system_one(state="x", questions=questions)["answers"]) == 1024
    assert "1024" in refusal(engine, state="x", questions=questions | {"more": None}).replace(",", "")


def test_a_100_mb_state_is_refused(engine):
    assert len(refusal(engine, state="x" * 100_000_000, questions={"q": NOUL})) < 300


def test_a_small_state_that_unfolds_into_a_huge_one_is_refused(engine):
    state = "x" * 1000
    for _ in range(60):
        state = [state, state]
    assert "state" in refusal(engine, state=state, questions={"q": NOUL})


def test_over_a_million_tokens_in_a_request_are_refused(engine):
    questions = {str(i): NOUL for i in range(40)}
    assert "1000000" in refusal(engine, state="1" * 30_000, questions=questions).replace(",", "")
