"""The page that `run_all.py --report` writes, fit to attach to a bug report."""

import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

from d3_decide.runtime.machine import default_threads, usable_memory
from d3_decide.store import published
from verify.benchmark import machine
from verify.checks import Check
from verify.workbench import ROOT

TITLE = "# d3-decide on "
STAND_IN = "real weights"  # the check that is skipped on one
_REST = r"[^\s'\"]*"
_PATH_OR_URL = rf"\w+://{_REST}|(?<![\w.])(?:[A-Za-z]:[\\/]|\\\\|(?:~|\.\.?)?/)[^\s'\"]{_REST}"


def page(size: str, results: Mapping[str, Sequence[Check]], totals: str) -> str:
    facts = machine.describe() | {
        "architecture": platform.machine(),
        "commit": _commit(),
        "pinned revision": published.pins()[size].revision,
        "threads": default_threads(),
        "memory": f"{usable_memory() / 1e9:.0f} GB",
        "date": datetime.now(UTC).date(),
    }
    is_stand_in = any(check.name == STAND_IN for checks in results.values() for check in checks)
    lines = [f"{TITLE}a stand-in, which says nothing of {size}" if is_stand_in else f"{TITLE}{size}", "", f"{totals}."]
    lines += ["", "## Machine", "", *(f"- {name}: {value}" for name, value in facts.items())]
    for gate, checks in results.items():
        lines += ["", f"## {gate}", "", "| Outcome | Check | Detail |", "|---|---|---|"]
        lines += (f"| {each.status} | {_cell(each.name)} | {_cell(each.detail)} |" for each in checks)
    return "\n".join(lines) + "\n"


def without_places(text: str) -> str:
    """Errors quote paths and servers, which name people. Known folders come first, as they may hold spaces."""
    named = [value for key, value in os.environ.items() if re.fullmatch(r"(D3|HF|XDG)_\w*(HOME|DIR|CACHE|INS)", key)]
    given = [Path(each).expanduser() for each in (Path.home(), ROOT, Path.cwd(), tempfile.gettempdir(), *named)]
    folders = {str(each) for path in given for each in (path.absolute(), path.resolve())}
    urls = [value for key, value in os.environ.items() if re.fullmatch(r"(?i)HF_ENDPOINT|(https?|all)_proxy", key)]
    places = folders | {urlsplit(url if "//" in url else f"//{url}").hostname or "" for url in urls}
    spellings = {spelled for place in places for spelled in (place, ascii(place)[1:-1]) if len(place) > 3}
    known = (re.escape(spelled) + _REST for spelled in sorted(spellings, key=len, reverse=True))
    return re.sub("|".join([*known, _PATH_OR_URL]), "[path]", text)


def _commit() -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(["git", "-C", ROOT, "rev-parse", "--short", "HEAD"], text=True).strip()
    return "unknown"


def _cell(text: str) -> str:
    return " ".join(without_places(text).split()).replace("|", "\\|").replace("<", "&lt;")
