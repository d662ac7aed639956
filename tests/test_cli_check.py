"""`d3 check --precision`, and the drift that it reports."""

import json
import shlex
import shutil
import weakref
from pathlib import Path

import pytest
from PIL import Image

from d3_decide import D3Engine, store
from d3_decide.cli import comparison, main
from d3_decide.cli.request_file import read_requests
from d3_decide.runtime.session import Session
from d3_decide.store.checks import drift

QUESTIONS = {"c": {"type": "choice", "criteria": {"a": None, "b": None, "c": None}}, "n": {"type": "noul"}}
REQUESTS = [{"state": state, "questions": QUESTIONS} for state in ("late", "żółć\u2028😀", {"n": [1, 2]})]
LINES = [json.dumps(request, ensure_ascii=False) for request in REQUESTS]


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("r.jsonl").write_text("\n".join(LINES), encoding="utf-8")

    def run(line):
        try:
            code = main(["check", *shlex.split(line)])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def test_drift_by_hand():
    baselines = [{"a": {"x": 0.6, "y": 0.4}, "refused": {}}, {"a": {"x": 0.9, "y": 0.1}}]
    answers = [{"a": {"x": 0.4, "y": 0.6}, "refused": {}}, {"a": {"x": 0.6, "y": 0.4}}]
    assert drift.between(answers, baselines) == drift.Drift(2, pytest.approx(0.25), pytest.approx(0.3), 1, (1, "a"))
    assert drift.between([{"a": {}}], baselines[1:]) == drift.Drift(1, 1.0, 1.0, 1, (0, "a"))


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_the_figures_are_those_of_the_two_engines(check, engine, precision):
    code, out, _ = check(f"--model tiny --precision {precision} --json r.jsonl")
    with D3Engine("tiny", precision=precision) as lower:
        expected = drift.measure(*([one.system_one(**request) for request in REQUESTS] for one in (lower, engine)))
    report = json.loads(out)
    assert (code, report["requests"], report["questions"], report["stand_in"]) == (0, 3, 6, True)
    assert report["drift"]["mean"] == pytest.approx(expected.mean, abs=1e-6)
    assert report["drift"]["worst"] == pytest.approx(expected.worst, abs=1e-6)
    assert report["drift"]["worst_request"] == f"r.jsonl, line {expected.worst_at[0] + 1}"
    assert (expected.worst > 1e-4) == (precision == "int8")
    seconds = report["speed"]["seconds_per_request"]
    assert report["speed"]["speed_up"] == seconds["fp32"] / seconds[precision]


def test_built_in_requests_are_all_answered_and_suit_a_text_only_model(check):
    code, out, _ = check("--model tiny --precision int8")
    assert code == 0 and "in 45 requests" in out and "mean nothing" in out and "Left out" not in out
    store.prepare("tiny", "text", precision="int8", seq_lens=[], vision=False)
    assert "in 39 requests" in check("--model-dir text --precision int8")[1]


def test_one_model_is_loaded_at_a_time_and_every_picture_is_encoded(check, monkeypatch):
    Image.new("RGB", (64, 48), "red").save("a.png")
    Path("r.json").write_text(json.dumps([{"questions": QUESTIONS, "images": ["a.png"]}] * 2), encoding="utf-8")
    sessions, alive, encoded, run = weakref.WeakSet(), [], [], Session.run

    def spy(session, inputs, **options):
        sessions.add(session)
        alive.append(len(sessions))
        encoded.append("patches" in inputs)
        return run(session, inputs, **options)

    monkeypatch.setattr(Session, "run", spy)
    assert check("--model tiny --precision int8 r.json")[0] == 0
    assert (max(alive), sum(encoded)) == (2, 2 * 2 * 2)  # a decoder and a tower; requests, passes and precisions


def test_a_long_file_is_compared_whole_and_timed_in_part(check, monkeypatch):
    monkeypatch.setattr(comparison, "MOST_TIMED", 2)
    report = json.loads(check("--model tiny --precision int8 --json r.jsonl")[1])
    assert (report["requests"], report["speed"]["timed_requests"]) == (3, 2)


def test_questions_that_fp32_refuses_are_left_out(check):
    Path("r.json").write_text(json.dumps({"questions": QUESTIONS | {"bad": {"type": "score"}}}), encoding="utf-8")
    report = json.loads(check("--model tiny --precision int8 --json r.json")[1])
    assert (report["questions"], report["left_out"]) == (2, 1)
    code, _, err = check("--model tiny --precision int8 --max-tokens 5 r.json")
    assert code == 1 and "answered no question" in err


@pytest.mark.parametrize("own", ["fp32", "int8"])
def test_a_converted_folders_twin_comes_from_its_checkpoint(check, tiny_checkpoint, tiny_folder, own):
    source = shutil.copytree(tiny_checkpoint, Path("source"))
    store.prepare(source, "out", precision=own, seq_lens=[])
    line = "--model-dir out --precision int8 r.jsonl"
    assert check(line)[0] == 0
    (source / "NOTICE").write_bytes(b"changed")
    code, out, err = check(line)
    assert (code, out) == (1, "") and "gone or has changed" in err and "--baseline" in err
    assert check(f"{line} --baseline {shlex.quote(str(tiny_folder))}")[0] == (own == "fp32")


def test_a_baseline_must_be_the_same_model_in_fp32(check, tiny_checkpoint):
    store.prepare("tiny", "out", precision="int8", seq_lens=[])
    assert "not fp32" in check("--model-dir out --baseline out --precision int8")[2]
    (shutil.copytree(tiny_checkpoint, Path("other")) / "MODEL_MANIFEST.json").unlink()
    assert "must be of one model" in check("--model-dir out --baseline other --precision int8")[2]


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("r.jsonl", 2, "--precision int8"),
        ("--precision fp32 --baseline .", 2, "--precision int8"),
        ("--precision int8 --gpu", 1, "CPU only"),
    ],
)
def test_refusals_come_before_any_conversion(check, line, code, cause):
    got, _, err = check(f"--model tiny {line}")
    assert got == code and cause in err and not store.home().exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(REQUESTS, indent=1),
        "\r\n\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n".join(json.dumps(request, indent=1) for request in REQUESTS),
    ],
    ids=["array", "lines", "carriage returns", "indented"],
)
def test_every_form_of_file_gives_the_same_requests(tmp_path, text, encoding):
    (tmp_path / "r").write_bytes(text.encode(encoding))
    assert list(read_requests(str(tmp_path / "r")).values()) == REQUESTS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[]", "0 requests"),
        (" \n", "is empty"),
        (f"[{LINES[0]}, 7]", "request 2 is not a JSON object"),
        (f"{LINES[0]},\n{LINES[1]}", "line 1, column"),
        (f"{LINES[0]}\n{LINES[1][:-1]}\n{LINES[2]}", "starts on line 2"),
        (f'{LINES[0]}\n\n{{"state": "x"}}', "line 3: questions"),
        (f'{LINES[0]}\n{LINES[0][:-1]}, "images": ["gone.png"]}}', "line 2: images[0]"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_placed_before_any_conversion(check, text, cause):
    Path("bad").write_text(text, encoding="utf-8")
    code, out, err = check("--model tiny --precision int8 bad")
    assert (code, out) == (1, "") and cause in err and not store.home().exists()
