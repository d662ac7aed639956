"""What users stored with release 0.1.0 still opens, scores and resumes. stored/make.py made the archive."""

import json
import shlex
import tarfile
from pathlib import Path

import pytest

from d3_decide import D3Engine
from d3_decide.batch.records import read_record
from d3_decide.cli import main
from d3_decide.rows import open_rows

QUESTIONS = "--choice team=billing,returns --noul late=Late?"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "stored" / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def batch(source, output):
    return main(shlex.split(f"batch {source} --model-dir fp32 --threads 1 {QUESTIONS} --state-column text -o {output}"))


def rows(name):
    with open_rows(Path(name)) as source:
        return list(source)


@pytest.mark.parametrize(("folder", "tolerance"), [("fp32", 1e-5), ("portable", 1e-5), ("int8", 0.03)])
def test_model_folders_give_the_same_answers(folder, tolerance):
    saved = json.loads(Path("answers.json").read_bytes())
    with D3Engine(folder) as engine:
        found = engine.system_one(**saved["request"])["answers"]["q"]
    assert found == pytest.approx(saved["answers"][folder]["q"], abs=tolerance)


def test_an_int8_folder_is_told_that_converting_again_would_improve_it(monkeypatch, capsys):
    monkeypatch.setenv("D3_TINY_MODEL_DIR", "int8")
    monkeypatch.setenv("D3_EDGE_MODEL_DIR", "fp32")
    assert main(["list"]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "converting again would improve it" in line)
    assert "int8" in line


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_output_is_scored_with_a_word_on_what_the_model_saw(capsys, suffix):
    arguments = shlex.split(f"eval done.{suffix} {QUESTIONS} --label team --report report.html")
    assert main(arguments) == 0
    for shown in (capsys.readouterr().out, Path("report.html").read_text(encoding="utf-8")):
        assert "60 scored" in shown and "do not record which columns the model saw" in shown
        assert ("lack probabilities" in shown) == (suffix == "csv")
    assert main([*arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["seen"] is None


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(("source", "code"), [("clean", 0), ("faulty", 1)])
def test_a_stopped_run_resumes_in_its_own_columns(capsys, source, code, suffix):
    output = Path(f"stopped-{source}.{suffix}")
    before = output.read_bytes()
    for _ in range(2):
        assert batch(f"{source}.csv", output) == code
        assert "Resuming" in capsys.readouterr().err
    assert output.read_bytes().startswith(before) and output.read_bytes() != before
    for found, unbroken in zip(rows(output)[3:], rows(f"done.{suffix}")[3:], strict=True):
        assert list(found.values) == list(unbroken.values)
        found, unbroken = read_record(found.values), read_record(unbroken.values)
        assert found.values == unbroken.values
        assert found.answers["late"] == pytest.approx(unbroken.answers["late"], abs=1e-5)


@pytest.mark.parametrize("output", ["stopped-faulty.csv", "stopped-faulty.jsonl"])
@pytest.mark.parametrize("changed", [b"ticket 4,", b"one,cell,"])
def test_a_stopped_run_still_refuses_another_input(capsys, output, changed):
    Path("faulty.csv").write_bytes(Path("faulty.csv").read_bytes().replace(changed, b"other,"))
    before = Path(output).read_bytes()
    assert batch("faulty.csv", output) == 1
    assert "another input" in capsys.readouterr().err and Path(output).read_bytes() == before
