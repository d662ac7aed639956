"""`d3 batch` and `d3 eval` drop nothing unseen, leak no label and lose no file."""

import errno
import io
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from PIL import Image

from d3_decide.batch.output import Output
from d3_decide.batch.records import read_record
from d3_decide.cli import main
from d3_decide.rows import open_rows

NOUL = {"q": {"type": "noul", "instructions": "Is?"}}
FORMATS = pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])


@pytest.fixture
def d3(tiny_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("D3_LITE_MODEL_DIR", str(tiny_folder))
    write("in.csv", "text,q\nlate,yes\nbroken,no\n")

    def run(line, code=0):
        assert main(shlex.split(line)) == code
        return capsys.readouterr()

    return run


def write(name, text):
    Path(name).write_bytes(text.encode())


def records(name):
    with open_rows(Path(name)) as rows:
        return [read_record(row.values) for row in rows]


def test_a_threshold_keeps_the_same_rows_in_every_interface(d3, engine):
    from starlette.testclient import TestClient

    from d3_decide.server import create_app

    questions = {"team": {"type": "choice", "criteria": dict.fromkeys("abc")}}
    write("questions.json", json.dumps(questions))
    texts = [f"ticket {number}" for number in range(60)]
    answers = [engine.system_one(state=text, questions=questions)["answers"]["team"] for text in texts]
    write("in.csv", "text,team\n" + "".join(f"{t},{a['choice']}\n" for t, a in zip(texts, answers, strict=True)))
    d3("batch in.csv --state-column text --questions questions.json -o out.csv")
    scoring = "eval out.csv --questions questions.json --label team"
    threshold = json.loads(d3(f"{scoring} --json").out)["questions"]["team"]["threshold"]
    assert "confidence" not in threshold and threshold["kept"] == 60
    assert f"probability >= {threshold['probability']:.6f}" in d3(scoring).out
    client = TestClient(create_app(engine), base_url="http://localhost")
    served = [client.post("/v1/systemone", json={"state": text, "questions": questions}).json() for text in texts]
    with open_rows(Path("out.csv")) as rows:
        in_csv = [float(row.values["d3.team.probability"]) for row in rows]
    for found in (answers, [response["answers"]["team"] for response in served]):
        assert [max(answer["probabilities"].values()) for answer in found] == pytest.approx(in_csv, abs=1e-5)
    assert threshold["probability"] == pytest.approx(min(in_csv), abs=1e-6)


def test_too_few_rows_for_a_threshold_are_told_how_many_it_takes(d3):
    answer = {"q": {"type": "noul", "noul": 0.99}}
    write("out.jsonl", json.dumps({"input": {"q": "yes"}, "answers": answer, "model": "m", "stand_in": False}))
    assert "would take about 50 rows" in d3("eval out.jsonl --label q").out


@FORMATS
@pytest.mark.parametrize("columns", ["", "--state-column Q --state-column text"])
def test_a_label_that_the_model_saw_is_refused(d3, out, columns):
    summary = d3(f"batch in.csv --noul q=Is? {columns} -o {out}").err.splitlines()[-1]
    assert summary in ("The model saw 'text', 'q'.", "The model saw 'q', 'text'.")
    assert "the model saw the labels in 'q'" in d3(f"eval {out} --label q=Q", 1).err
    d3(f"batch in.csv --noul q=Is? --state-column text -o {out} --overwrite")
    assert json.loads(d3(f"eval {out} --label q --json").out)["seen"] == ["text"]


def test_a_label_in_a_whole_request_was_not_seen(d3):
    write("in.jsonl", json.dumps({"state": "late", "questions": NOUL, "truth": "yes"}))
    d3("batch in.jsonl -o out.jsonl")
    assert "seeing 'state', 'questions'" in d3("eval out.jsonl --label q=truth").out


def test_misnamed_fields_fail_their_rows(d3):
    misspelt = {"q": {"type": "noul", "instruction": "Is?"}}
    rows = [
        {"id": 1, "state": "a"},
        {"text": "a"},
        {"state": "a", "image": "a.png"},
        {"state": "a", "questions": misspelt},
    ]
    write("in.jsonl", "\n".join(json.dumps({"questions": NOUL} | row) for row in rows))
    d3("batch in.jsonl -o out.jsonl", 1)
    sound, *others = records("out.jsonl")
    assert sound.error is None
    for record, field in zip(others, ("state", "images", "instructions"), strict=True):
        assert field in record.error and "noul" not in record.answers.get("q", {})


@FORMATS
@pytest.mark.parametrize("columns", ["text", "text --state-column title", "text --image-column title"])
def test_empty_rows_get_no_answer_and_are_no_failure(d3, out, columns):
    texts = ["", " \n", None, float("nan"), [], "late", 0]
    write("in.jsonl", "\n".join(json.dumps({"text": text, "title": "", "q": "yes"}) for text in texts))
    asking = f"in.jsonl --noul q=Is? --state-column {columns}"
    for _ in range(2):  # the journal keeps the count
        assert "0 failed, 5 empty" in d3(f"batch {asking} -o {out}").err
    assert [(bool(record.answers), record.error) for record in records(out)] == [(False, None)] * 5 + [(True, None)] * 2
    for source in (asking, out):
        scores = json.loads(d3(f"eval {source} --label q --json").out)["questions"]["q"]
        assert (scores["rows"], scores["empty"], scores["unanswered"]) == (2, 5, 0)


def test_a_whole_request_may_have_an_empty_state(d3):
    write("in.jsonl", json.dumps({"state": "", "questions": NOUL}))
    assert "noul" in json.loads(d3("batch in.jsonl").out)["answers"]["q"]


def test_output_is_strict_json(d3):
    write("in.jsonl", '{"text": "a", "n": NaN}\n{"text": "b", "n": 1e999, "more": [-Infinity, NaN]}')
    lines = d3("batch in.jsonl --state-column text --noul q=Is?").out.splitlines()
    inputs = [json.loads(line, parse_constant=pytest.fail)["input"] for line in lines]
    assert inputs == [{"text": "a", "n": None}, {"text": "b", "n": "Infinity", "more": ["-Infinity", None]}]
    d3("batch in.jsonl --state-column text --noul q=Is? -o out.csv")
    assert [record.values for record in records("out.csv")] == [{"text": "a", "n": ""}, inputs[1]]


def test_nan_is_a_missing_cell_in_a_state(d3):
    write("in.jsonl", '{"text": "a", "n": NaN}\n{"text": "a", "n": null}')
    first, second = (json.loads(line)["answers"]["q"] for line in d3("batch in.jsonl --noul q=Is?").out.splitlines())
    assert first == pytest.approx(second, abs=1e-6)


def test_the_columns_are_those_of_the_first_readable_row(d3):
    write("in.jsonl", '{"text": broken\n{"text": "a"}')
    d3("batch in.jsonl --noul q=Is? -o out.csv", 1)
    assert Path("out.csv").read_text(encoding="utf-8-sig").startswith('"text","d3.q.answer"')


def test_a_repeated_label_column_is_hidden_too(d3):
    write("in.csv", "text,q,q\nlate,yes,yes\nbroken,no,no\n")
    label = "--label 'q=q (column 2)'"
    assert json.loads(d3(f"eval in.csv --noul q=Is? {label} --json").out)["seen"] == ["text"]
    d3("batch in.csv --noul q=Is? --state-column text --state-column 'q (column 3)' -o out.jsonl")
    assert "saw the labels in 'q (column 3)'" in d3(f"eval out.jsonl {label}", 1).err


def test_a_path_written_on_windows_is_found(d3, engine):
    Path("img").mkdir()
    Image.new("RGB", (32, 32), "red").save("img/a.jpg")
    write("in.csv", "photo\nimg\\a.jpg\n")
    write("request.json", json.dumps({"questions": NOUL, "images": ["img\\a.jpg"]}))
    expected = pytest.approx(engine.system_one(questions=NOUL, images=["img/a.jpg"])["answers"]["q"], abs=1e-5)
    for line in ("batch in.csv --image-column photo --noul q=Is?", "ask request.json --json"):
        assert json.loads(d3(line).out)["answers"]["q"] == expected


def test_a_pipe_from_the_output_is_read_whole_before_it_is_replaced(d3, monkeypatch):
    class Pipe(io.RawIOBase):
        """Reads as it is asked to, but holds no file open: Windows would not replace that."""

        sent = 0

        def readable(self):
            return True

        def readinto(self, buffer):
            self.sent += (count := io.BytesIO(Path("f.csv").read_bytes()[self.sent :]).readinto(buffer))
            return count

    texts = [f"{number} {'x' * 100}" for number in range(400)]
    write("f.csv", "text,unseen\n" + "".join(f"a,{text}\n" for text in texts))
    with io.TextIOWrapper(io.BufferedReader(Pipe()), encoding="utf-8") as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        d3("batch - --input-format csv --state-column text --noul q=Is? -o f.csv --overwrite")
    assert [record.values["unseen"] for record in records("f.csv")] == texts


def test_stdout_cannot_append_to_the_input(d3):
    before = Path("in.csv").read_bytes()
    with Path("in.csv").open("ab") as file:
        command = [sys.executable, "-m", "d3_decide", "batch", "in.csv", "--noul", "q=Is?"]
        done = subprocess.run(command, stdout=file, stderr=subprocess.PIPE, check=False)
    assert b"is also an input" in done.stderr and Path("in.csv").read_bytes() == before


@pytest.fixture
def stopped_replacement(d3, monkeypatch):
    def stop(self, result, write=Output.write):
        if self.mark.rows:
            raise KeyboardInterrupt
        write(self, result)

    write("in.csv", "text\n" + "".join(f"row {number}\n" for number in range(80)))
    write("out.csv", "mine")
    Path("out.csv").chmod(0o600)
    with monkeypatch.context() as patch:
        patch.setattr(Output, "write", stop)
        d3("batch in.csv --noul q=Is? -o out.csv --overwrite", 130)
    assert Path("out.csv").read_bytes() == b"mine"


def test_a_stopped_replacement_resumes(d3, stopped_replacement):
    mode = Path("out.csv").stat().st_mode
    for _ in range(2):
        assert "Resuming" in d3("batch in.csv --noul q=Is? -o out.csv").err
    d3("batch in.csv --noul q=Is? -o whole.csv")
    assert (Path("out.csv").read_bytes(), Path("out.csv").stat().st_mode) == (Path("whole.csv").read_bytes(), mode)
    assert sorted(path.name for path in Path().glob("out*")) == ["out.csv", "out.csv.d3-resume"]


def test_a_stopped_replacement_spares_later_work(d3, stopped_replacement):
    write("out.csv", "later work")
    assert "out.csv as it was" in d3("batch in.csv --noul q=Is? -o out.csv", 1).err
    assert Path("out.csv").read_bytes() == b"later work"


def test_a_failed_write_keeps_the_earlier_report(d3, monkeypatch):
    d3("eval in.csv --noul q=Is? --label q --report report.html")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    assert "report.html" in d3("eval in.csv --noul q=Other? --label q --report report.html", 1).err
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before
