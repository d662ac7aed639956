"""`d3 batch`: inputs, outputs, refusals and resuming."""

import csv
import io
import json
import random
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from PIL import Image

from d3_decide.batch import output
from d3_decide.batch.records import escape, read_record, unescape
from d3_decide.cli import main
from d3_decide.messages import Progress
from d3_decide.rows import open_rows

QUESTIONS = {
    "a.b%": {"type": "choice", "criteria": {"=x.y": None, "007": None}},
    "error": {"type": "noul", "instructions": "Is it?"},
    "level": {"type": "score", "criteria": ["low", "high"]},
}
NOUL = {"q": {"type": "noul", "instructions": "Is?"}}
ASK = "in.csv --noul q=Is? -o out.csv"


@pytest.fixture
def batch(tiny_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("questions.json", json.dumps(QUESTIONS))
    write("in.csv", "id,text\n007,late\n8,broken\n")

    def run(line, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        try:
            code = main(["batch", "--model-dir", str(tiny_folder), "--threads", "1", *shlex.split(line)])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def write(name, text):
    Path(name).write_bytes(text.encode())


def records(name):
    with open_rows(Path(name)) as rows:
        return [read_record(row.values) for row in rows]


def table(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize(
    ("line", "stdin", "state"),
    [
        ("in.csv", b"", {"id": "007", "text": "late"}),
        ("in.csv --state-column ' TEXT'", b"", "late"),
        ("in.csv --state-column text --state-column id", b"", {"text": "late", "id": "007"}),
        ("- --input-format lines", b"late\n", "late"),
        ("- --input-format jsonl --state-column N", b'{"n": [1], "m": 2}\n', [1]),
    ],
)
def test_answers_equal_single_calls(batch, engine, line, stdin, state):
    code, out, _ = batch(f"{line} --noul q=Is?", stdin)
    first = json.loads(out.splitlines()[0])
    assert (code, first["stand_in"], first["error"]) == (0, True, None)
    single = engine.system_one(state=state, questions=NOUL)["answers"]["q"]
    assert first["answers"]["q"] == pytest.approx(single, abs=1e-5)


def test_both_formats_read_back_alike_and_hold_no_formula(batch):
    cells = ["007", "NA", "=1+1", "'=1", " @a", "-5", "-5+3", 'two\r\n"lines"; żó', "\tx"]
    with Path("in.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("D3.model", "=text"), *(("x", cell) for cell in cells)])
    for name in ("out.csv", "out.jsonl"):
        assert batch(f"in.csv --questions questions.json --probabilities -o {name}")[0] == 0
    header, *rows = table("out.csv")
    assert header[:3] == ["D3.model", "'=text", "d3_2.a%2Eb%25.answer"]
    assert [row[1] for row in rows[:7]] == ["007", "NA", "'=1+1", "''=1", "' @a", "-5", "'-5+3"]
    from_csv = records("out.csv")
    assert all(record.answers["level"].pop("level") in ("low", "high") for record in from_csv)
    assert from_csv == records("out.jsonl")
    assert [(record.values["=text"], record.stand_in) for record in from_csv] == [(cell, True) for cell in cells]
    assert batch("out.csv --state-column =text --noul q=Is? -o again.csv")[0] == 0
    assert [record.values["=text"] for record in records("again.csv")] == cells


def test_escaping_is_undone_exactly():
    generator = random.Random(0)
    for _ in range(5000):
        text = "".join(generator.choices("'=+-@ \t\r1.a", k=generator.randrange(5)))
        assert unescape(escape(text)) == text
        assert not escape(text).lstrip().startswith(("=", "@"))


def test_stored_output_stays_readable(batch):
    write("old.csv", "t,d3.q.answer,d3.q.confidence,d3.q.p.a,d3.q.p.b,d3.model,d3.error\n'=1,a,0.5,0.9,0.1,d3-lite,\n")
    answers = {"q": {"type": "choice", "choice": "a", "confidence": 0.5, "probabilities": {"a": 0.9, "b": 0.1}}}
    row = {"row": 1, "input": {"t": "=1"}, "answers": answers, "model": "d3-lite", "stand_in": False, "error": None}
    write("old.jsonl", json.dumps(row))
    for (record,) in map(records, ("old.csv", "old.jsonl")):
        assert (record.values, record.answers, record.stand_in, record.error) == ({"t": "=1"}, answers, False, None)


def test_bad_rows_keep_their_place_and_fields_are_not_lost(batch):
    write("in.jsonl", '{"t": "a"}\nnot json\n{"u": 1}\n{"t": "\\ud800"}\n{"t": "b", "v": [2]}\n')
    for _ in range(2):  # a finished run ends as it did before
        code, _, err = batch("in.jsonl --state-column t --noul q=Is? -o out.csv")
        assert code == 1 and "5 rows in out.csv, 3 failed" in err
    found = records("out.csv")
    assert [bool(record.answers) for record in found] == [not record.error for record in found] == [1, 0, 0, 0, 1]
    assert found[4].values == {"t": "b", "v": [2]}


def test_whole_requests(batch):
    write("in.jsonl", json.dumps({"id": 3, "state": "a", "questions": NOUL | {"bad": {}}}))
    assert batch("in.jsonl -o out.jsonl")[0] == 1
    (record,) = records("out.jsonl")
    assert record.values["id"] == 3 and "noul" in record.answers["q"] and record.error.startswith("bad: ")


def test_images(batch, engine):
    Path("shots").mkdir()
    Image.new("RGB", (64, 64), "red").save("shots/a.png")
    write("shots/list.csv", "file\na.png\nmissing.png\n")
    assert batch("shots --noul q=Is? -o out.csv")[0] == 0
    assert batch("shots/list.csv --image-column File --noul q=Is? -o listed.csv")[0] == 1
    single = engine.system_one(questions=NOUL, images=["shots/a.png"])["answers"]["q"]
    for name in ("out.csv", "listed.csv"):
        assert records(name)[0].answers["q"] == pytest.approx(single, abs=1e-5)
    Image.new("RGB", (64, 64), "blue").save("shots/a.png")
    assert "another input" in batch("shots --noul q=Is? -o out.csv")[2]


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda: write("in.csv", "id,text\n007,late\n8,fixed\n"), "", "another input"),
        (lambda: write("in.csv", "id,text\n007,late\n"), "", "another input"),
        (lambda: write("out.csv", "mine"), "", "has changed"),
        (lambda: write("out.csv", Path("out.csv").read_bytes().decode() + "mine"), "", "has changed"),
        (lambda: write("out.csv.d3-resume", "{"), "", "damaged"),
        (lambda: Path("out.csv.d3-resume").unlink(), "", "exists"),
        (lambda: None, "--noul r=Other?", "other questions"),
        (lambda: None, "--state-column text", "state or image columns"),
        (lambda: None, "--permutation-average", "engine options"),
    ],
)
def test_results_are_never_mixed(batch, change, options, cause):
    batch(ASK)
    change()
    before = Path("out.csv").read_bytes()
    code, _, err = batch(f"{ASK} {options}")
    assert code == 1 and cause in err and Path("out.csv").read_bytes() == before
    assert batch(f"{ASK} {options} --overwrite")[0] == 0
    assert records("out.csv")[0].values == {"id": "007", "text": "late"}


def test_another_model_is_refused(batch, tiny_checkpoint):
    batch(ASK)
    assert "another model" in batch(f"{ASK} --model-dir {shlex.quote(str(tiny_checkpoint))} --precision int8")[2]


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("in.csv --noul q=Is? -o ./in.csv --overwrite", 1, "also an input"),
        ("in.csv -o out.csv", 2, "nothing to ask"),
        ("in.csv --noul q=Is? -o out.xlsx", 2, "cannot tell the format"),
        (f"{ASK} --score s=one", 1, "invalid question s"),
        (f"{ASK} --state-column body", 1, "'id', 'text'"),
    ],
)
def test_refusals_write_nothing(batch, line, code, cause):
    found, _, err = batch(line)
    assert found == code and cause in err
    assert not list(Path().glob("out*")) and table("in.csv")[1] == ["007", "late"]


def test_a_file_on_stdin_is_not_overwritten(batch, capsys, monkeypatch):
    before = Path("in.csv").read_bytes()
    with Path("in.csv").open(encoding="utf-8") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        code = main(shlex.split("batch - --input-format csv --noul q=Is? --model-dir none -o in.csv --overwrite"))
    assert (code, Path("in.csv").read_bytes()) == (1, before)
    assert "is also an input" in capsys.readouterr().err


def test_spaces_around_an_image_path_are_ignored(batch):
    Image.new("RGB", (32, 32)).save("a.png")
    write("in.csv", "photo\n a.png \n")
    assert batch(f"{ASK} --image-column photo")[0] == 0
    assert records("out.csv")[0].values == {"photo": " a.png "}


@pytest.mark.parametrize(("option", "advice"), [("", "same command to go on"), ("--overwrite", "without --overwrite")])
def test_the_advice_after_an_interrupt_keeps_the_rows(batch, monkeypatch, option, advice):
    monkeypatch.setattr(output.Output, "write", Mock(side_effect=KeyboardInterrupt))
    assert advice in batch(f"{ASK} {option}")[2]


def test_a_second_run_names_the_output_that_it_waits_for(batch, monkeypatch):
    assert batch(ASK)[0] == 0
    monkeypatch.setattr("d3_decide.store.local.lock._try_acquire", Mock(side_effect=[False, True]))
    monkeypatch.setattr("d3_decide.store.local.lock._release", Mock())
    assert "Waiting for another d3 batch that is writing out.csv." in batch(ASK)[2]


def test_progress_gives_rate_and_time_left():
    assert Progress(100, "rows", 10).describe(30, 10) == "30 of 100 rows, 2.0 rows/s, 0:00:35 left"


def test_interrupts_and_kills_end_in_the_same_bytes(batch, tiny_folder, monkeypatch):
    write("in.csv", "text\n" + "".join(f"row {number}\n" for number in range(120)))
    assert batch("in.csv --noul q=Is? -o whole.csv")[0] == 0
    generator, write_row, stop_at = random.Random(0), output.Output.write, 17

    def interrupted(self, result):
        write_row(self, result)
        if result.row.number == stop_at:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(output.Output, "write", interrupted)
        code, _, err = batch(ASK)
    assert code == 130 and "same command" in err
    script = (
        "import sys, d3_decide.batch.output as o, d3_decide.cli as c; o.SAVE_EVERY_S = 0; write = o.Output.write\n"
        "def stall(self, result):\n"
        "    write(self, result)\n"
        "    if result.row.number == int(sys.argv[1]): self._file.flush(); print(flush=True); input()\n"
        "o.Output.write = stall; c.main(sys.argv[2:])"
    )
    for row in sorted(generator.sample(range(stop_at + 1, 120), 3)):
        arguments = [str(row), "batch", "--model-dir", str(tiny_folder), "--threads", "1", *ASK.split()]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", script, *arguments], **pipes) as process:
            assert process.stdout.readline()
            process.kill()
    code, _, err = batch(ASK)
    assert code == 0 and "Resuming" in err
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
