"""`d3 ask` and its options."""

import base64
import io
import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from d3_decide import D3Engine
from d3_decide.cli import main

D3 = [sys.executable, "-m", "d3_decide"]
NOUL = {"q": {"type": "noul", "instructions": "Is it?"}}
REQUEST = {"state": "Zażółć 😀", "questions": {"ż": {"type": "choice", "criteria": {"łąka": None, "日本": None}}}}


@pytest.fixture
def ask(tiny_folder, capsys, monkeypatch):
    """Runs `d3 ask` in this process, and gives its exit code, stdout and stderr."""

    def run(line="", stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="cp1252"))
        try:
            code = main(["ask", "--model-dir", str(tiny_folder), *shlex.split(line)])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def ask_json(ask):
    def run(line="", stdin=b""):
        code, out, err = ask(f"--json {line}", stdin)
        assert code == 0, err
        return json.loads(out)

    return run


def test_flags_make_questions_in_the_order_typed(ask_json, engine):
    response = ask_json(
        """--state x --score 'mood = low, high' --noul 'q=Is a=b, or c?' --choice 'to=b , "a, c",007'"""
    )
    questions = {
        "mood": {"type": "score", "instructions": "mood", "criteria": ["low", "high"]},
        "q": {"type": "noul", "instructions": "Is a=b, or c?"},
        "to": {"type": "choice", "instructions": "to", "criteria": {"b": None, "a, c": None, "007": None}},
    }
    assert repr(response) == repr(engine.system_one(state="x", questions=questions))


def test_instructions_word_choices_and_scores_only(ask_json, engine):
    questions = NOUL | {"c": {"type": "choice", "instructions": "Which?", "criteria": {"a": None, "b": None}}}
    response = ask_json("--state x --noul 'q=Is it?' --choice c=a,b --instructions Which?")
    assert response == engine.system_one(state="x", questions=questions)


@pytest.mark.parametrize("text", ["007", "1.50", "1e3", "true", "null", "NaN", '"quoted"', " x ", "[urgent] hi", ""])
def test_a_state_stays_the_text_it_was(ask_json, engine, text):
    assert ask_json(f"--state '{text}' --noul 'q=Is it?'") == engine.system_one(state=text, questions=NOUL)


@pytest.mark.parametrize("state", [{"b": 1, "a": "é"}, [1, 2]])
def test_an_object_or_array_is_read_as_json(ask_json, engine, state):
    typed = json.dumps(state, indent=4)
    assert ask_json(f"--state '{typed}' --noul 'q=Is it?'") == engine.system_one(state=state, questions=NOUL)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--state x", "nothing to ask"),
        ("--noul q=Why", "--state"),
        ("--state x --state y --noul q=Why", "only once"),
        ("--state x --choice a,b", "NAME=a,b"),
        ("--state x --choice =a,b", "NAME=a,b"),
        ("--state x --noul q=", "NAME=QUESTION"),
        ("--state x --choice c=a,,b", "empty option"),
        ("--state x --choice c=a, b", "quote"),
        ("--state x --choice 'c=a,\"b'", "double quotes"),
        ("--state x --score 'c=a,b, a'", "'a' is given more than once"),
        ("--state x --choice c=a,b --noul c=Why", "named 'c'"),
        ("--state x --noul q=Why --instructions Which", "--instructions"),
        ("--state x --choice c=a,b --instructions A --choice d=a,b --instructions B", "only once"),
        ("--image a.png --state x", "nothing to ask"),
        ("--image a.png b.png --noul q=Why", "b.png needs its own --image; repeat --image"),
        ("--noul q=Why --image a.png b.JPG c.png", "b.JPG needs its own --image"),
        ("r.json --image a.ppm b.ppm", "b.ppm needs its own --image"),
        ("--video a.mp4 b.mp4 --noul q=Why", "repeat --video"),
        ("a.png --noul q=Why", "a.png needs its own --image"),
        ("a.json b.json", "unrecognized arguments: b.json"),
        ("--max-pixels 0", "--max-pixels"),
        ("--threads 0", "--threads"),
        ("--seq-len 1.5", "--seq-len"),
        ("--gpu --device cpu", "--gpu"),
        ("--precision fp8", "--precision"),
        ("--jso", "--jso"),
    ],
)
def test_wrong_usage(ask, line, cause):
    code, out, err = ask(line)
    assert (code, out) == (2, "")
    assert cause in err


def test_a_list_without_commas_is_answered_with_a_note(ask):
    code, _, err = ask("--state x --choice 'c=a;b'")
    assert code == 0
    assert "only one option" in err


def test_options_reach_the_engine(ask, monkeypatch, tiny_folder):
    calls = []
    monkeypatch.setattr(
        "d3_decide.cli.options.D3Engine", lambda *model, **options: calls.append(options) or D3Engine(*model)
    )
    ask("--state x --noul q=Why")
    flags = "--gpu --require-gpu --threads 3 --seq-len 256 --max-tokens 99 --precision int8 --permutation-average"
    ask(f"--state x --noul q=Why {flags} --max-pixels 4096")
    expected = {"device": "cuda", "require_gpu": True, "intra_op_threads": 3, "seq_len": 256, "max_tokens": 99}
    assert calls == [{}, expected | {"precision": "int8", "permutation_average": True, "max_image_pixels": 4096}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
def test_request_files_and_stdin(ask_json, engine, tmp_path, encoding):
    mark = "\ufeff" if "16" in encoding else ""
    data = (mark + json.dumps(REQUEST, ensure_ascii=False, indent=1).replace("\n", "\r\n")).encode(encoding)
    (tmp_path / "my request.json").write_bytes(data)
    expected = engine.system_one(**REQUEST)
    assert ask_json(shlex.quote(str(tmp_path / "my request.json"))) == expected
    assert ask_json("-", data) == ask_json("", data) == expected


def test_flags_complete_a_file_but_never_replace_its_fields(ask, ask_json, engine):
    saved = json.dumps({"questions": NOUL}).encode()
    assert ask_json("- --state x", saved) == engine.system_one(state="x", questions=NOUL)
    code, _, err = ask("- --state x --noul other=Why", saved)
    assert code == 2
    assert "both" in err


@pytest.fixture
def pictures(tmp_path, monkeypatch):
    """Two files, both called a.png: one in the working directory and one in its folder `case`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "case").mkdir()
    paths = tmp_path / "a.png", tmp_path / "case" / "a.png"
    for path, colour in zip(paths, ("red", "blue"), strict=True):
        Image.new("RGB", (64, 48), colour).save(path)
    return paths


def test_images_keep_their_order_and_need_no_state(ask_json, engine, pictures):
    response = ask_json("--image case/a.png --image a.png --noul 'q=Is it?'")
    assert response == engine.system_one(questions=NOUL, images=pictures[::-1])


def test_a_video_file_is_asked_about(ask_json, engine, pictures):
    av = pytest.importorskip("av")
    with av.open("case/a.mp4", "w") as file:
        stream = file.add_stream("mpeg4", rate=2, width=64, height=48)
        for grey in (0, 80, 160, 240):
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), grey, np.uint8))
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    expected = engine.system_one(questions=NOUL, images=["a.png"], videos=["case/a.mp4"])
    assert ask_json("--video case/a.mp4 --image a.png --noul 'q=Is it?'") == expected
    pictures[1].with_name("r.json").write_bytes(json.dumps({"questions": NOUL, "videos": ["a.mp4"]}).encode())
    assert ask_json("case/r.json --image a.png") == expected


def test_a_request_files_paths_start_at_its_folder(ask_json, engine, pictures, monkeypatch):
    here, beside = pictures
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(here.parent))
    data_url = f"data:image/png;base64,{base64.b64encode(here.read_bytes()).decode()}"
    saved = json.dumps({"questions": NOUL, "images": ["a.png", str(here), "~/a.png", data_url]}).encode()
    beside.with_name("r.json").write_bytes(saved)
    assert ask_json("case/r.json") == engine.system_one(questions=NOUL, images=[beside, here, here, here])
    assert ask_json("-", saved) == engine.system_one(questions=NOUL, images=[here] * 4)


def test_media_options_complete_a_request_but_never_replace_its_media(ask, ask_json, engine, pictures):
    expected = engine.system_one(questions=NOUL, images=["a.png"])
    assert ask_json("--image a.png", json.dumps({"questions": NOUL, "images": []}).encode()) == expected
    code, _, err = ask("--image a.png", json.dumps({"questions": NOUL, "images": ["a.png"]}).encode())
    assert code == 2 and "both" in err


@pytest.mark.parametrize(
    ("source", "cause"), [("gone.png", "gone.png"), ("http://127.0.0.1/a.png", "never fetched"), (7, "int"), ("", "")]
)
def test_a_bad_medium_in_a_file_gets_one_line_before_any_model_is_opened(ask, pictures, source, cause):
    pictures[1].with_name("r.json").write_bytes(json.dumps({"questions": NOUL, "images": ["a.png", source]}).encode())
    code, out, err = ask("case/r.json")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert "images[1]: " in err and cause in err


BAD_FILES = {
    "is empty": b" \r\n",
    "line 2, column 1": '{"state": "x",\n“questions”: {}}'.encode(),
    "one JSON object": b"[]",
    "save it as UTF-8": '{"state": "café"}'.encode("cp1252"),
    "'a' more than once": b'{"questions": {"q": {"type": "choice", "criteria": {"a": 1, "b": 2, "a": 3}}}}',
    "100 levels": b'{"questions": {"q": {}}, "state": ' + b"[" * 20_000 + b"]" * 20_000 + b"}",
    "5,000 digits": b'{"state": ' + b"9" * 5000 + b"}",
    "questions": b'{"state": "x"}',
    "State": b'{"State": "x", "questions": {"q": {"type": "noul"}}}',
    "state": b'{"state": "\\ud83d", "questions": {"q": {"type": "noul"}}}',
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line_before_any_model_is_opened(ask, cause):
    code, out, err = ask("-", BAD_FILES[cause])
    assert (code, out) == (1, "")
    assert cause in err
    assert err.count("\n") == 1


def test_a_100_mb_file_is_refused_unread(ask):
    code, _, err = ask("-", b" " * 100_000_000)
    assert code == 1
    assert "32 MiB" in err
    assert sys.stdin.buffer.tell() < 34_000_000


@pytest.mark.parametrize("line", ["missing.json", "--state x --noul q=Why --model-dir missing"])
def test_a_missing_path_is_named(ask, line):
    code, out, err = ask(line)
    assert (code, out) == (1, "")
    assert "missing" in err


@pytest.mark.parametrize("flag", ["", "--json"])
def test_a_failed_question_exits_1_and_the_rest_are_shown(ask, flag):
    code, out, err = ask(f"--state x --score bad=one --choice fine=left,right {flag}")
    assert code == 1
    assert "invalid_question" in out
    assert "right" in out
    assert "1 of 2" in err


@pytest.mark.parametrize("line", ["-", "'missing\x1b[2J'", "- 'extra\x1b[2J'", "- --model-dir 'missing\x1b[2J'"])
def test_no_control_sequence_reaches_the_terminal(ask, line):
    text = "a\x1b[2J\x9b\r\x07\u202e"
    questions = {text: {"type": "choice", "criteria": {text: None}}, "s": {"type": "score", "criteria": [text, "b"]}}
    _, out, err = ask(line, json.dumps({"questions": questions | {text * 2: {"type": text}}}).encode())
    assert "[2J" in out + err
    assert (out + err).replace("\n", "").isprintable()


def test_ctrl_c_is_quiet(ask, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("d3_decide.cli.options.D3Engine", interrupt)
    assert ask("--state x --noul q=Why") == (130, "", "")


def test_a_closed_pipe_is_quiet(tiny_folder):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*D3, "ask", "--model-dir", tiny_folder, "--state", "x", "--noul", "q=Why"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 141
    usual = subprocess.run(command, capture_output=True, text=True, check=True)  # onnxruntime may have its say
    assert len(done.stderr.splitlines()) == len(usual.stderr.splitlines()) and "Traceback" not in done.stderr


def test_a_process_without_stdin_or_stdout(tiny_folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    monkeypatch.setattr(sys, "stdout", None)
    assert main(["ask", "-"]) == 1
    assert main(["ask", "--model-dir", str(tiny_folder), "--state", "x", "--noul", "q=Why"]) == 0


def test_json_survives_a_legacy_code_page(tiny_folder, engine):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "LC_ALL": "C", "PYTHONUTF8": "0"}
    request = json.dumps(REQUEST, ensure_ascii=False).encode()
    command = [*D3, "ask", "--model-dir", tiny_folder, "--json"]
    done = subprocess.run(command, input=request, capture_output=True, env=environment, check=True)
    assert json.loads(done.stdout) == engine.system_one(**REQUEST)


@pytest.mark.parametrize("line", ["--help", "ask --help", "check --help", "--version"])
def test_help_imports_nothing_heavy(line):
    command = [sys.executable, "-X", "importtime", "-m", "d3_decide", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "d3" in done.stdout
    assert "argparse" in imported
    assert not imported & {"numpy", "onnxruntime", "tokenizers", "PIL", "onnx", "huggingface_hub"}


@pytest.mark.parametrize("saved", [NOUL, {"questions": NOUL}, {"state": "other", "questions": NOUL}])
def test_a_questions_file_is_read_as_batch_reads_it(ask, engine, tmp_path, saved):
    (file := tmp_path / "questions.json").write_text(json.dumps(saved), encoding="utf-8")
    option = f"--json --questions {shlex.quote(str(file))}"
    for line, stdin in [
        (f"{option} --state x", b""),
        (f"{option} -", b'{"state": "x"}'),
        ("--json --questions - --state x", file.read_bytes()),
    ]:
        code, out, err = ask(line, stdin)
        assert (code, json.loads(out)) == (0, engine.system_one(state="x", questions=NOUL))
        assert ("not its state" in err) == ("state" in saved)


@pytest.mark.parametrize(("line", "fault"), [("--state x --noul q=Late?", "keep one"), ("-", "both come from stdin")])
def test_questions_come_from_one_place(ask, line, fault):
    code, _, err = ask(f"--questions - {line}", json.dumps(NOUL).encode())
    assert code == 2 and fault in err
