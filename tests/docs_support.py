"""Reads the docs' examples, so that tests run what a reader would copy."""

import re
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
FENCE = re.compile(r"(?:as `(?P<file>[^`]+)`:\n\n)?^ *```(?P<language>\w+)\n(?P<code>.*?)^ *```$", re.M | re.S)


class Block(NamedTuple):
    file: str | None  # the name that the reader is told to save it as
    language: str
    code: str


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def section(page, heading):
    """The text from that heading to the next of any level."""
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#+ |\Z)", read(page), re.M | re.S)[1]


def blocks(text):
    return [Block(found["file"], found["language"], dedent(found["code"])) for found in FENCE.finditer(text)]


def runtime_script(ending):
    """The script that calls a runtime directly: its common start, then the part under the heading `ending`."""
    parts = [blocks(section("docs/model-folder.md", heading)) for heading in ("Calling a runtime yourself", ending)]
    return "".join(block.code for (block,) in parts)
