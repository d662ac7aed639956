"""The text demo, run as a user runs it."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from d3_decide.store.published import vectors

DEMO = Path(__file__).parents[1] / "demo_inference_text.py"
EXAMPLE = runpy.run_path(str(DEMO))


@pytest.fixture
def demo(tiny_folder, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [DEMO.name, "--model-dir", str(tiny_folder), "--json", *arguments])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(DEMO), run_name="__main__")
        assert stop.value.code == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_offline_line_answers_from_any_folder(tmp_path):
    done = subprocess.run([sys.executable, DEMO, "--model", "tiny"], capture_output=True, cwd=tmp_path, check=True)
    for text in (b"route: ", b"receipt: ", b"urgency: ", b"%  billing", b"mean nothing"):
        assert text in done.stdout


def test_the_example_fills_in_what_is_not_given(demo, engine):
    state, questions = EXAMPLE["STATE"], EXAMPLE["QUESTIONS"]
    own = {"q": {"type": "noul", "instructions": "Is it?"}}
    assert demo() == engine.system_one(state=state, questions=questions)
    assert demo("--state", "") == engine.system_one(state="", questions=questions)
    assert demo("--noul", "q=Is it?") == engine.system_one(state=state, questions=own)


def test_the_example_is_the_published_one():
    published = next(vector.request for vector in vectors() if vector.name == "readme_text")
    assert json.dumps({"state": EXAMPLE["STATE"], "questions": EXAMPLE["QUESTIONS"]}) == json.dumps(published)
