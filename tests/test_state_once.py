"""State-once models: the state block runs once and counts once, and the state cache never changes an answer."""

import json
import random
import tarfile
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from docs_support import runtime_script
from test_server import call, serving

from d3_decide import D3Engine, RequestError, export_model
from d3_decide.cli import main
from d3_decide.inference.model import LoadedModel
from d3_decide.runtime.session import CPU, Placement, Session
from d3_decide.server import create_app
from d3_decide.server.slices import slices_of
from d3_decide.store.checks import drift
from d3_export.stand_in import tiny_config, write_random

MODES = ("prefix_bidir", "prefix_causal", "causal")
QUESTION = {"q": {"type": "noul"}}
DOCUMENT = "1234567890" * 90


def build_questions(count):
    return {f"q{index}": {"type": "noul", "instructions": f"Is it {index}?"} for index in range(count)}


def build_image(seed):
    return np.random.default_rng(seed).integers(256, size=(64, 64, 3), dtype=np.uint8)


@pytest.fixture
def engine(state_once_directory):
    with D3Engine(state_once_directory) as engine:
        yield engine


@pytest.fixture
def count_work(monkeypatch):
    """Returns the decoder's rows, the tower's runs and the states returned since its last call."""
    runs, original = [], Session.outputs

    def record_run(session, inputs, extras, **options):
        row_count = inputs["positions"].shape[1] if "positions" in inputs else 0
        runs.append((row_count, "patches" in inputs, any(name.startswith("present/") for name in extras)))
        return original(session, inputs, extras, **options)

    def count_work():
        totals = tuple(map(sum, zip(*runs, strict=True)))
        runs.clear()
        return totals

    monkeypatch.setattr(Session, "outputs", record_run)
    return count_work


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("question_count", [3, 40])
def test_the_state_is_computed_once_and_counted_once(tmp_path, count_work, mode, question_count):
    write_random(tmp_path / "checkpoint", tiny_config(), name="fine-tune", attention_mode=mode)
    request = {"state": DOCUMENT, "questions": build_questions(question_count)}
    with D3Engine(tmp_path / "checkpoint", state_cache_bytes=0) as engine:
        input_tokens = engine.system_one(**request)["usage"]["input_tokens"]
        prompts = list(engine.token_ids(**request).values())
        state_length = engine.prepare(request).state_tokens
    assert state_length > len(DOCUMENT)
    assert count_work()[0] == input_tokens == sum(map(len, prompts)) - (question_count - 1) * state_length


def test_a_later_question_costs_only_its_own_tokens(state_once_directory, count_work):
    request = {"state": DOCUMENT, "questions": QUESTION, "images": [build_image(0)]}
    with D3Engine(state_once_directory, media_cache_bytes=0) as engine:
        engine.system_one(**request | {"questions": build_questions(1)})
        assert count_work()[1:] == (1, 1)
        response, prepared = engine.system_one(**request), engine.prepare(request)
    assert count_work() == (prepared.tokens - prepared.state_tokens, 0, 0)
    assert response["usage"]["input_tokens"] == prepared.tokens


def test_the_cache_key_covers_the_text_and_the_media(state_once_directory, engine):
    frames = [np.stack([build_image(0), build_image(seed)]) for seed in (1, 2)]
    media = [{}, *({"images": [build_image(seed)]} for seed in (0, 1)), *({"videos": [video]} for video in frames)]
    requests = [{"state": state, "questions": QUESTION} | each for state in ("a", "b", "a ") for each in media]
    with D3Engine(state_once_directory, state_cache_bytes=0) as uncached:
        expected = [uncached.system_one(**request) for request in requests]
    assert len({response["answers"]["q"]["noul"] for response in expected}) == len(requests)
    assert drift.measure([engine.system_one(**request) for request in requests * 2], expected * 2).worst <= 1e-6
    assert drift.measure(engine.system_one_many(requests), expected).worst <= 1e-6


def test_a_batch_caches_only_the_states_that_recur(engine, count_work):
    requests = [{"state": f"{index} {DOCUMENT}", "questions": QUESTION} for index in range(8)]
    list(engine.system_one_many(requests))
    assert count_work()[2] == 0
    list(engine.system_one_many(requests[:1] * 20))
    row_count, _, returned_count = count_work()
    assert returned_count == 1 and row_count < 2 * len(DOCUMENT)


def test_a_second_pass_over_more_states_than_the_cache_holds_caches_none(state_once_directory, count_work):
    requests = [{"state": f"ticket {index}", "questions": QUESTION} for index in range(40)]
    with D3Engine(state_once_directory, state_cache_bytes=1_000_000) as engine:
        list(engine.system_one_many(requests * 3))
    assert count_work()[2] == 0


def test_the_cache_stays_within_its_bound_and_evicts_the_least_recently_used(state_once_directory, count_work):
    bound = 2_400_000  # two states of about 1,000 tokens, at 1,024 bytes a token

    def is_cached(state):
        engine.system_one(state, QUESTION)
        return count_work()[0] < len(DOCUMENT)

    with D3Engine(state_once_directory, state_cache_bytes=bound) as engine:
        assert [is_cached(name + DOCUMENT) for name in "abacab"] == [False, False, True, False, True, False]
        assert [is_cached(DOCUMENT * 3) for _ in range(2)] == [False, False]
        assert is_cached("a" + DOCUMENT)
        tracemalloc.start()
        for index in range(12):
            engine.system_one(f"{index}{DOCUMENT}", QUESTION)
        retained_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert bound / 2 < retained_bytes <= bound


@pytest.mark.parametrize("mode", MODES)
def test_int8_answers_depend_on_neither_the_cache_the_neighbors_nor_the_threads(tmp_path, few_samples, mode):
    config = tiny_config(num_attention_heads=2, num_key_value_heads=1, head_dim=256)
    write_random(tmp_path / "checkpoint", config, name="wide-heads", attention_mode=mode)
    generator = random.Random(0)

    def draw_text(*lengths):
        return "".join(generator.choices("0123456789", k=generator.choice(lengths)))

    requests = [
        {
            "state": state,
            "questions": {
                f"q{index}": {"type": "noul", "instructions": draw_text(1, 30, 300)}
                for index in range(generator.randint(1, 5))
            },
        }
        for state in [draw_text(1, 200, 600, 900) for _ in range(6)] * 2
    ]
    with D3Engine(tmp_path / "checkpoint", precision="int8", intra_op_threads=1, state_cache_bytes=0) as engine:
        expected = [
            {
                name: engine.system_one(request["state"], {name: question})["answers"][name]
                for name, question in request["questions"].items()
            }
            for request in requests
        ]
    with D3Engine(tmp_path / "checkpoint", precision="int8", intra_op_threads=3) as engine:
        assert [response["answers"] for response in engine.system_one_many(requests)] == expected
        assert [engine.system_one(**request)["answers"] for request in requests] == expected


def test_a_prepared_request_holds_one_copy_of_its_state(engine):
    tracemalloc.start()
    prepared = engine.prepare({"state": DOCUMENT * 10, "questions": build_questions(1024)})
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert prepared.state_tokens > 9000 and len(prepared.prompts()) == 1024
    assert peak_bytes < 10_000_000  # a copy for each question would take 180 MB


def test_the_request_limit_counts_the_state_once(engine, monkeypatch):
    request = {"state": DOCUMENT, "questions": build_questions(5)}
    token_count = engine.prepare(request).tokens
    monkeypatch.setattr("d3_decide.inference.prepare.MAX_REQUEST_TOKENS", token_count)
    assert engine.prepare(request).tokens == token_count
    monkeypatch.setattr("d3_decide.inference.prepare.MAX_REQUEST_TOKENS", token_count - 1)
    with pytest.raises(RequestError, match=r"count once$"):
        engine.prepare(request)


def test_max_tokens_applies_to_the_state_and_the_question_together(state_once_directory, engine):
    length = len(engine.token_ids(state=DOCUMENT, questions=QUESTION)["q"])
    for max_tokens, input_tokens in ((length, length), (length - 1, 0)):
        with D3Engine(state_once_directory, max_tokens=max_tokens) as limited:
            assert limited.system_one(DOCUMENT, QUESTION)["usage"]["input_tokens"] == input_tokens


def test_the_server_computes_and_counts_the_state_once_over_several_slices(engine, count_work):
    request = {"state": DOCUMENT, "questions": build_questions(80)}
    with serving(create_app(engine)) as port:
        status, reply, *_ = call(port, request)
    row_count, expected = count_work()[0], engine.system_one(**request)
    assert (status, reply["usage"], row_count) == (200, expected["usage"], expected["usage"]["input_tokens"])
    assert drift.measure([reply], [expected]).worst <= 1e-6


def test_the_server_bounds_a_slice_of_a_model_that_runs_whole_prompts(state_once_directory):
    with D3Engine(state_once_directory, seq_len=256) as padded:
        slices = slices_of(padded.prepare({"state": DOCUMENT, "questions": build_questions(40)}))
    assert max(len(each.questions) for each in slices) * len(DOCUMENT) < 4096


@pytest.mark.parametrize("state_count", [1, 6])
def test_the_cuda_graph_gives_the_cpus_answers(engine, state_count):
    requests = [{"state": "12345" * 9 * index, "questions": build_questions(2)} for index in range(state_count)]
    expected, placement = list(engine.system_one_many(requests)), Placement([(CPU, {})], 1, uses_cuda_kernels=True)
    with closing(LoadedModel(engine.folder, placement=placement)) as model:
        for _ in range(3):
            assert drift.measure(model.run([*map(model.prepare, requests)])[0], expected).worst <= 2e-5


def test_buckets_and_their_overflow_give_the_default_answers(state_once_directory, engine):
    request = {"state": "Late. ", "questions": QUESTION | {"long": {"type": "noul", "instructions": DOCUMENT}}}
    with D3Engine(state_once_directory, seq_len=256) as padded:
        actual, expected = padded.system_one(**request), engine.system_one(**request)
    assert actual["usage"] == expected["usage"] and drift.measure([actual], [expected]).worst <= 2e-5


@pytest.mark.parametrize(
    ("format", "heading"),
    [("onnx", "With a state-once `decoder.onnx`"), ("onnx-portable", "With portable ONNX"), ("ncnn", "With ncnn")],
)
def test_the_documented_scripts_give_the_engines_answer(engine, tmp_path, monkeypatch, capsys, format, heading):
    monkeypatch.setattr(
        "sys.argv", ["", str(export_model("d3.1-tiny", tmp_path / "out", format=format, seq_len=[256]))]
    )
    exec(runtime_script(heading), script := {})
    question = {"type": "choice", "instructions": script["question"], "criteria": script["options"]}
    expected = engine.system_one(script["state"], {"q": question})["answers"]["q"]["probabilities"]
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, abs=2e-5)


def test_the_stand_in_and_the_size_are_names_on_the_command_line(state_once_directory, monkeypatch, capsys):
    for command in (["pull"], ["check", "--model"], ["rm"]):
        assert main([*command, "d3.1-tiny-int8"]) == 0
    monkeypatch.setenv("D3_D3_1_NANO_MODEL_DIR", str(state_once_directory))
    capsys.readouterr()
    assert main(["ask", "--model", "d3.1-nano", "--state", "x", "--noul", "late=Late?", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["model"] == "d3.1-tiny-random"


def test_models_and_fits_of_format_version_1_answer_as_before(tmp_path):
    """stored/make_causal.py made the archive. Only a causal model's usage changes."""
    with tarfile.open(Path(__file__).parent / "stored" / "7448ca4-causal.tar.xz") as archive:
        archive.extractall(tmp_path)
    records = json.loads((tmp_path / "records.json").read_bytes())
    assert "x_fit" in records["causal-onnx"]["response"]["answers"]["team"]
    for name, record in records.items():
        with D3Engine(tmp_path / name) as engine:
            response, state_length = (
                engine.system_one(**record["request"]),
                engine.prepare(record["request"]).state_tokens,
            )
        assert drift.measure([response], [record["response"]]).worst <= 1e-5
        assert (state_length > 0) == name.startswith("causal")
        assert response["usage"]["input_tokens"] == record["response"]["usage"]["input_tokens"] - state_length
