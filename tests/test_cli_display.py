"""Probability bars."""

import io
import sys

import pytest

from d3_decide.cli.display import show_response
from d3_decide.messages import printable

RESPONSE = {
    "model": "some-model",
    "answers": {
        "team": {"type": "choice", "choice": "żółw", "probabilities": {"a": 0.0, "żółw": 1.0}, "confidence": 1.0},
        "late": {"type": "noul", "noul": 0.25},
        "mood": {
            "type": "score",
            "score": 0.5,
            "probabilities": {"0": 0.5, "1": 0.5},
            "confidence": 0.0,
            "legend": {"0": "calm", "1": "cross"},
        },
    },
    "usage": {"input_tokens": 1234, "output_tokens": 0},
}
SHOWN = """\
team: żółw
  ░░░░░░░░░░░░░░░░░░░░░░░░   0.0%  a
  ████████████████████████ 100.0%  żółw

late: no
  ██████░░░░░░░░░░░░░░░░░░  25.0%  yes
  ██████████████████░░░░░░  75.0%  no

mood: 0.50 on a scale of 0 to 1
  ████████████░░░░░░░░░░░░  50.0%  0 calm
  ████████████░░░░░░░░░░░░  50.0%  1 cross

some-model, 1,234 input tokens
"""


@pytest.fixture
def show(monkeypatch):
    def run(encoding, is_stand_in=False):
        console = io.TextIOWrapper(io.BytesIO(), encoding=encoding, newline="\n")
        monkeypatch.setattr(sys, "stdout", console)
        assert show_response(RESPONSE, as_json=False, is_stand_in=is_stand_in) == 0
        return console.buffer.getvalue().decode(encoding)

    return run


def test_bars(show):
    assert show("utf-8") == SHOWN


def test_a_console_without_blocks_gets_ascii(show):
    assert show("cp1252") == SHOWN.replace("█", "#").replace("░", ".").replace("żółw", "\\u017có\\u0142w")


def test_a_stand_in_is_named_beside_its_answers(show):
    assert show("utf-8", is_stand_in=True) == SHOWN + "This model is a stand-in: its answers mean nothing.\n"


def test_only_controls_are_escaped():
    assert printable("a\x1b[0m\n\u202e\ud83d") == r"a\x1b[0m\n\u202e\ud83d"
    assert printable("C:\\new 日本\u3000👩‍👧 می‌شود") == "C:\\new 日本\u3000👩‍👧 می‌شود"
