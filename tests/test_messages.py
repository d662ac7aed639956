"""What a program hears from the library, by how it has set up logging."""

import subprocess
import sys

import pytest

from d3_decide.messages import Progress

OURS = "logging.getLogger('d3_decide')"


@pytest.mark.parametrize(
    ("setup", "heard"),
    [
        ("", ["news", "warning"]),
        (f"{OURS}.setLevel(logging.WARNING)", ["warning"]),
        (f"{OURS}.setLevel(logging.ERROR)", []),
        ("logging.getLogger().setLevel(logging.ERROR)", []),
        ("logging.disable()", []),
        (f"{OURS}.addHandler(logging.NullHandler())", []),
        ("logging.basicConfig(format='%(module)s')", ["<string>"]),
        ("logging.basicConfig()", ["WARNING:d3_decide:warning"]),
        ("logging.basicConfig(level='INFO')", ["INFO:d3_decide:news", "WARNING:d3_decide:warning"]),
    ],
)
def test_logging_decides_what_is_shown(setup, heard):
    script = f"import logging\nfrom d3_decide.messages import say, warn\n{setup}\nsay('news')\nwarn('warning')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr.splitlines()) == ("", heard)


@pytest.mark.parametrize(
    ("setup", "is_rewritten", "is_logged"),
    [
        ("", True, False),
        ("stack.enter_context(program._messages_on_stderr('d3'))", True, False),
        ("logging.basicConfig(level='INFO', stream=sys.stdout)", False, True),
        (f"{OURS}.setLevel(logging.WARNING)", False, False),
    ],
)
def test_progress_leaves_the_terminal_alone_once_a_program_logs_elsewhere(setup, is_rewritten, is_logged):
    script = f"""
import contextlib, io, logging, sys
from d3_decide import messages
from d3_decide.cli import program

class Terminal(io.StringIO):
    def isatty(self):
        return True
    def write(self, text):
        assert text.endswith("\\r") or not text
        return super().write(text)

sys.stderr, stack = Terminal(), contextlib.ExitStack()
messages._TERMINAL_EVERY_S = messages._LOG_EVERY_S = 0
{setup}
with messages.Progress(10, "rows") as progress:
    progress.show(3)
sys.__stderr__.write(sys.stderr.getvalue())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert ("3 of 10 rows" in done.stderr, "3 of 10 rows" in done.stdout) == (is_rewritten, is_logged)


def test_a_download_that_starts_again_has_no_negative_rate():
    assert Progress(100, "MB", 50).describe(10, 1) == "10 MB, 0 MB/s"
