"""The image demo, run as a user runs it."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from d3_decide import D3Engine

DEMO = Path(__file__).parents[1] / "demo_inference_image.py"
EXAMPLE = runpy.run_path(str(DEMO))
SHAPES = EXAMPLE["CHART"].with_name("shapes.png")


@pytest.fixture
def demo(tiny_folder, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [DEMO.name, "--model-dir", str(tiny_folder), "--json", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(DEMO), run_name="__main__")
        out, err = capsys.readouterr()
        return err if stop.value.code else json.loads(out)

    return run


def test_the_offline_line_answers_from_any_folder(tmp_path):
    done = subprocess.run([sys.executable, DEMO, "--model", "tiny"], capture_output=True, cwd=tmp_path, check=True)
    for text in (b"best: Q", b"growth: ", b"legibility: ", b"mean nothing"):
        assert text in done.stdout


def test_the_example_fills_in_what_is_not_given(demo, tiny_folder):
    chart, own = [EXAMPLE["CHART"]], {"q": {"type": "noul", "instructions": "Is it?"}}
    with D3Engine(tiny_folder, max_image_pixels=4096) as engine:
        assert demo("--max-pixels", 4096) == engine.system_one(questions=EXAMPLE["QUESTIONS"], images=chart)
        flags = ["--max-pixels", 4096, "--noul", "q=Is it?"]
        assert demo(*flags, "--state", "x") == engine.system_one(state="x", questions=own, images=chart)
        assert demo(*flags, "--image", SHAPES) == engine.system_one(questions=own, images=[SHAPES])


def test_the_charts_questions_are_not_asked_of_another_image(demo):
    assert "say what to ask" in demo("--image", SHAPES)
