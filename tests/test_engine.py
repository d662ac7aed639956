"""The engine's methods and options."""

import copy
import itertools
import math

import pytest

from d3_decide import D3Engine, D3Error
from d3_decide.runtime.session import Session

STATE = "The parcel came late."
LEVELS = ["low", "medium", "high"]
CHOICE = {"type": "choice", "instructions": "How bad?", "criteria": dict.fromkeys(LEVELS)}
NOUL = {"type": "noul", "instructions": "Was it late?"}
SCORE = {"type": "score", "instructions": "How bad?", "criteria": LEVELS}


def request(question=NOUL, state=STATE):
    return {"state": state, "questions": {"q": question}}


def answer(engine, question=NOUL, state=STATE):
    return engine.system_one(**request(question, state))["answers"]["q"]


def length(engine, question=NOUL, state=STATE):
    return len(engine.token_ids(**request(question, state))["q"])


@pytest.fixture(scope="module")
def averaging(tiny_folder):
    with D3Engine(tiny_folder, permutation_average=True) as engine:
        yield engine


def test_defaults(engine):
    assert engine.max_tokens == 32_768
    assert "CPUExecutionProvider" in engine.providers_used["decoder"]
    assert engine.is_stand_in
    assert engine.model_name.endswith("-random")


def test_a_stand_in_says_so_on_stderr_alone(tiny_folder, capsys):
    D3Engine(str(tiny_folder)).close()
    out, err = capsys.readouterr()
    assert out == ""
    assert "mean nothing" in err


def test_model_name_can_be_set(tiny_folder):
    with D3Engine(tiny_folder, model_name="triage") as engine:
        assert engine.system_one(**request())["model"] == "triage"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "tpu"),
        ("precision", "fp8"),
        ("seq_len", 0),
        ("seq_len", "384"),
        ("intra_op_threads", -1),
        ("intra_op_threads", 1.5),
        ("max_tokens", 0),
    ],
)
def test_a_bad_option_is_refused_by_name(tiny_folder, name, value):
    with pytest.raises(D3Error, match=name):
        D3Engine(tiny_folder, **{name: value})


def test_last_timing(engine):
    answer(engine)
    timing = engine.last_timing
    assert list(timing) == ["prepare_s", "vision_s", "decode_s", "total_s"]
    assert 0 < timing["decode_s"] <= timing["total_s"]


def test_the_request_is_left_as_it_was(averaging):
    sent = request(CHOICE, state={"b": [1], "a": (2,)})
    before = copy.deepcopy(sent)
    averaging.system_one(**sent)
    assert repr(sent) == repr(before)


@pytest.mark.parametrize("state", ["one", "two", "three", "four"])
def test_ask_gives_a_bool_or_the_best_index(engine, state):
    assert engine.ask(state, None, "noul", "Was it late?") is (answer(engine, NOUL, state)["noul"] > 0.5)
    p = list(answer(engine, SCORE, state)["probabilities"].values())
    assert engine.ask(state, None, "score", "How bad?", LEVELS) == p.index(max(p))
    pairs = [("z", "last"), ("a", None), ("m", "middle")]
    best = answer(engine, CHOICE | {"criteria": dict(pairs)}, state)["choice"]
    assert engine.ask(state, [], "choice", "How bad?", pairs) == "zam".index(best)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("rank", LEVELS),
        ("score", ["one"]),
        ("score", None),
        ("score", "abc"),
        ("choice", None),
        ("choice", [("a", "x"), ("a", "y"), ("b", "z")]),
        ("choice", [("a", "b", "c")]),
    ],
)
def test_ask_raises_for_a_bad_question(engine, kind, options):
    with pytest.raises(ValueError) as caught:
        engine.ask(STATE, None, kind, "How bad?", options)
    assert isinstance(caught.value, D3Error)


def test_many_equal_single_calls_in_order(engine):
    requests = [request(state="word " * count) for count in (40, 1, 20, 5)]
    for one, response in zip(requests, engine.system_one_many(requests), strict=True):
        single = engine.system_one(**one)
        assert response["usage"] == single["usage"]
        assert response["answers"]["q"] == pytest.approx(single["answers"]["q"], abs=1e-5)


def test_many_is_lazy(engine):
    drawn = []

    def stream():
        for number in range(2000):
            drawn.append(number)
            yield request(state=number)

    responses = engine.system_one_many(stream())
    assert drawn == []
    assert len(list(itertools.islice(responses, 2))) == 2
    assert len(drawn) < 2000


def test_many_raises_in_the_bad_requests_turn(engine):
    responses = engine.system_one_many([request(), request(state=math.nan), request()])
    assert "answers" in next(responses)
    with pytest.raises(D3Error, match="state"):
        next(responses)


@pytest.mark.parametrize("bad", [request(state=math.nan), {"state": "x"}, None, "text", request() | {"State": "x"}])
def test_many_can_return_errors_in_place(engine, bad):
    first, error, last = engine.system_one_many([request(), bad, request()], return_errors=True)
    assert isinstance(error, D3Error)
    assert isinstance(error, ValueError)
    assert "answers" in first
    assert "answers" in last


def test_many_of_none(engine):
    assert list(engine.system_one_many([])) == []


def test_permutation_average_is_the_mean_of_both_orders(engine, averaging):
    backward = CHOICE | {"criteria": dict.fromkeys(reversed(LEVELS))}
    p, q = answer(engine, CHOICE)["probabilities"], answer(engine, backward)["probabilities"]
    assert list(q) == LEVELS[::-1]
    assert p != pytest.approx(q, abs=1e-3)
    mean = {level: (p[level] + q[level]) / 2 for level in LEVELS}
    response = averaging.system_one(**request(CHOICE))
    averaged = response["answers"]["q"]
    assert list(averaged["probabilities"]) == LEVELS
    assert averaged["probabilities"] == pytest.approx(mean, abs=1e-5)
    assert averaged["choice"] == max(mean, key=mean.get)
    entropy = -sum(x * math.log(x) for x in averaged["probabilities"].values())
    assert averaged["confidence"] == pytest.approx(1 - entropy / math.log(3), abs=1e-12)
    assert response["usage"]["input_tokens"] == length(engine, CHOICE) + length(engine, backward)
    assert answer(averaging, backward)["probabilities"] == pytest.approx(mean, abs=1e-5)


@pytest.mark.parametrize("question", [NOUL, SCORE, {"type": "choice", "criteria": {"only": None}}])
def test_permutation_average_runs_other_questions_once(engine, averaging, question):
    assert averaging.system_one(**request(question)) == engine.system_one(**request(question))


def test_a_prompt_may_be_exactly_max_tokens_long(engine, tiny_folder):
    limit = length(engine)
    longer = NOUL | {"instructions": NOUL["instructions"] + "7"}
    assert length(engine, longer) == limit + 1
    with D3Engine(tiny_folder, max_tokens=limit) as limited:
        response = limited.system_one(state=STATE, questions={"long": longer, "fits": NOUL})
        with pytest.raises(ValueError, match=str(limit)):
            limited.ask(STATE, None, "noul", longer["instructions"])
    refused = response["answers"]["long"]
    assert (refused["type"], refused["error"]) == ("noul", "max_length_exceeded")
    assert str(limit) in refused["message"]
    assert str(limit + 1) in refused["message"]
    assert response["answers"]["fits"] == answer(engine)
    assert response["usage"]["input_tokens"] == limit


def test_a_long_state_is_refused_not_cut(engine):
    response = engine.system_one(**request(state="1" * 40_000))
    message = response["answers"]["q"]["message"].replace(",", "")
    assert response["answers"]["q"]["error"] == "max_length_exceeded"
    assert str(length(engine, state="1") + 39_999) in message
    assert "32768" in message
    assert response["usage"]["input_tokens"] == 0


@pytest.mark.parametrize("seq_len", [128, 384, 1024])
def test_buckets_change_no_answer(engine, tiny_folder, seq_len):
    shortest = length(engine, state="1")
    with D3Engine(tiny_folder, seq_len=seq_len) as padded:
        for tokens in (shortest, 511, 512, 513):
            state = "1" * (tokens - shortest + 1)
            response = padded.system_one(**request(state=state))
            assert response["usage"]["input_tokens"] == tokens
            assert response["answers"]["q"] == pytest.approx(answer(engine, state=state), abs=2e-5)


@pytest.mark.parametrize(
    ("seq_len", "tokens", "bucket"),
    [(128, 384, 384), (128, 385, 512), (400, 384, 512), (1024, 384, 1024), (128, 2049, None), (None, 384, None)],
)
def test_a_prompt_takes_the_smallest_bucket_that_fits(engine, tiny_folder, monkeypatch, seq_len, tokens, bucket):
    state = "1" * (tokens - length(engine, state="1") + 1)
    run, shapes = Session.run, []

    def watch(session, inputs, **options):
        shapes.append(inputs["embeddings"].shape)
        return run(session, inputs, **options)

    monkeypatch.setattr(Session, "run", watch)
    with D3Engine(tiny_folder, seq_len=seq_len) as padded:
        assert "noul" in answer(padded, state=state)
    assert [shape[-2] for shape in shapes] == [bucket or tokens]


def test_a_seq_len_past_every_bucket_is_refused(tiny_folder):
    with pytest.raises(D3Error, match="2048"):
        D3Engine(tiny_folder, seq_len=4096)


def test_close(tiny_folder):
    with D3Engine(tiny_folder) as engine:
        pending = engine.system_one_many([request()])
    engine.close()
    for call in (lambda: answer(engine), lambda: next(pending), lambda: engine.ask(STATE, None, "noul", "Is it?")):
        with pytest.raises(D3Error, match="closed"):
            call()
