"""The response's shape and formulas."""

import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from d3_decide import D3Engine
from d3_decide.inference import answers
from d3_decide.inference.questions import validate
from d3_export import safetensors
from d3_export.stand_in import write_manifest

PUBLISHED = Path(__file__).parents[2] / "shared" / "d3" / "published-answers.json"
STATE = "The parcel came late."
QUESTIONS = {
    "team": {"type": "choice", "criteria": {"returns": "Refunds", "billing": None, "legal": None}},
    "late": {"type": "noul", "instructions": "Was it late?"},
    "anger": {"type": "score", "criteria": ["calm", "cross", "furious"]},
}


def confidence(p):
    return 1 + sum(x * math.log(x) for x in p if x) / math.log(len(p))


def answer(engine, question):
    return engine.system_one(state=STATE, questions={"q": question})["answers"]["q"]


@pytest.fixture
def altered_engine(tiny_checkpoint, tmp_path):
    """Opens a copy of the tiny checkpoint with another readout or decision config."""

    def open_engine(readout=None, **config):
        folder = shutil.copytree(tiny_checkpoint, tmp_path / "altered")
        if readout:
            path = folder / "readout.safetensors"
            weight = readout(np.array(safetensors.read_header(path)["weight"].read()))
            safetensors.write(path, {"weight": weight.shape}, "F32", lambda _: [weight])
        path = folder / "decision_config.json"
        path.write_text(json.dumps(json.loads(path.read_bytes()) | config), encoding="utf-8")
        write_manifest(folder, "altered-random")
        return D3Engine(folder)

    return open_engine


def test_fields_and_their_order(engine):
    response = engine.system_one(state=STATE, questions=QUESTIONS)
    assert list(response) == ["model", "answers", "usage"]
    assert response["model"] == engine.model_name
    assert list(response["answers"]) == ["team", "late", "anger"]
    team, late, anger = response["answers"].values()
    assert list(team) == ["type", "choice", "probabilities", "confidence"]
    assert list(late) == ["type", "noul"]
    assert list(anger) == ["type", "score", "probabilities", "confidence", "legend"]
    assert [team["type"], late["type"], anger["type"]] == ["choice", "noul", "score"]


def test_the_response_is_plain_python_values(engine):
    response = engine.system_one(state=STATE, questions=QUESTIONS)
    assert repr(json.loads(json.dumps(response, allow_nan=False))) == repr(response)


def test_usage_sums_every_prompt(engine):
    lengths = map(len, engine.token_ids(state=STATE, questions=QUESTIONS).values())
    usage = engine.system_one(state=STATE, questions=QUESTIONS)["usage"]
    assert list(usage.items()) == [("input_tokens", sum(lengths)), ("output_tokens", 0)]


@pytest.mark.parametrize("count", range(2, 11))
def test_choice_and_score_formulas(engine, count):
    names = [str(number) for number in random.Random(count).sample(range(1000), count)]
    choice = answer(engine, {"type": "choice", "criteria": dict.fromkeys(names)})
    score = answer(engine, {"type": "score", "criteria": names})
    p = list(choice["probabilities"].values())
    assert list(choice["probabilities"]) == names
    assert math.fsum(p) == pytest.approx(1, abs=1e-14)
    assert choice["choice"] == names[p.index(max(p))]
    assert choice["confidence"] == pytest.approx(confidence(p), abs=1e-12)
    # The two questions make the same prompt, so they share their probabilities.
    assert list(score["probabilities"].items()) == [(str(i), x) for i, x in enumerate(p)]
    assert score["score"] == pytest.approx(sum(i * x for i, x in enumerate(p)), abs=1e-12)
    assert score["confidence"] == choice["confidence"]
    assert list(score["legend"].items()) == [(str(i), name) for i, name in enumerate(names)]


def test_noul_is_the_probability_of_the_second_option(engine):
    same_prompt = answer(engine, {"type": "choice", "criteria": {"No / false": None, "Yes / true": None}})
    assert answer(engine, {"type": "noul"})["noul"] == same_prompt["probabilities"]["Yes / true"]


def test_a_single_option_is_certain(engine):
    certain = {"type": "choice", "choice": "only", "probabilities": {"only": 1.0}, "confidence": 1.0}
    assert answer(engine, {"type": "choice", "criteria": {"only": None}}) == certain


def test_the_legend_is_compact_json_with_sorted_keys(engine):
    levels = [" text ", 1.0, None, ("a", 1), {"z": {"b": 1, "a": 2}, "a": "é"}]
    legend = answer(engine, {"type": "score", "criteria": levels})["legend"]
    assert list(legend.values()) == [" text ", "1.0", "null", '["a",1]', '{"a":"é","z":{"a":2,"b":1}}']


def test_a_level_whose_keys_have_no_order_fails_only_its_question(engine):
    assert answer(engine, {"type": "score", "criteria": ["low", {"b": 1, 2: 3}]})["error"] == "invalid_question"


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the vendor's recorded answers")
def test_the_vendors_response_follows_from_its_softmax_output():
    published = json.loads(PUBLISHED.read_bytes())
    example = published["response_example"]
    request = next(case["request"] for case in published["cases"] if case["name"] == "readme_text")
    questions = validate(request).questions
    for name, expected in example["response"]["answers"].items():
        ours = answers.answer(questions[name], example["softmax_output"][name])
        assert list(ours) == list(expected)
        for field, value in expected.items():
            assert ours[field] == pytest.approx(value, abs=example["tolerance"])


def test_a_question_scores_the_same_alone_and_among_others(engine):
    together = engine.system_one(state=STATE, questions=QUESTIONS)["answers"]["team"]["probabilities"]
    assert together == pytest.approx(answer(engine, QUESTIONS["team"])["probabilities"], abs=1e-5)


def test_the_earliest_option_wins_a_tie(altered_engine):
    with altered_engine(readout=np.zeros_like) as engine:
        team = answer(engine, QUESTIONS["team"])
        assert team["choice"] == "returns"
        assert list(team["probabilities"].values()) == pytest.approx([1 / 3] * 3, abs=1e-15)
        assert 0 <= team["confidence"] < 1e-12
        assert engine.ask(STATE, None, "noul", "Was it late?") is False


def test_probabilities_of_zero_are_skipped_in_the_confidence(altered_engine):
    with altered_engine(readout=lambda weight: weight * 1e9) as engine:
        team = answer(engine, QUESTIONS["team"])
    assert sorted(team["probabilities"].values()) == [0, 0, 1]
    assert team["confidence"] == 1


def test_temperature_divides_the_logits(engine, altered_engine):
    roots = np.sqrt(list(answer(engine, QUESTIONS["team"])["probabilities"].values()))
    with altered_engine(temperature=2.0) as warm:
        p = list(answer(warm, QUESTIONS["team"])["probabilities"].values())
    assert p == pytest.approx(roots / roots.sum(), abs=1e-6)


def test_output_that_is_not_finite_fails_only_its_question(altered_engine):
    def overflow_third_code(weight):
        weight[2] = np.finfo(np.float32).max
        return weight

    with altered_engine(readout=overflow_third_code) as engine:
        team, late, _ = engine.system_one(state=STATE, questions=QUESTIONS)["answers"].values()
    assert (team["type"], team["error"]) == ("choice", "invalid_model_output")
    assert 0 < late["noul"] < 1


def test_the_checkpoints_own_max_length_holds(altered_engine):
    with altered_engine(max_length=16) as engine:
        assert engine.max_tokens == 16
        assert answer(engine, QUESTIONS["late"])["error"] == "max_length_exceeded"
