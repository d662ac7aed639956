"""The processor, the memory and the store's folder."""

import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from d3_decide.doctor.finding import Finding
from d3_decide.runtime import machine
from d3_decide.settings import DEFAULT_SIZE
from d3_decide.store import MODEL_NAMES, home, published
from d3_decide.store.local import inventory, removal
from d3_decide.store.local.places import folder_variable, readable_size

_FEATURES = ("avx2", "avx512f", "avx512vnni", "avxvnni", "amxint8", "asimd", "asimddp", "i8mm")


def findings(numpy_features: Sequence[str]) -> Iterator[Finding]:
    yield Finding("system", platform.platform())
    yield processor(platform.machine(), cpu_features(numpy_features))
    yield Finding("threads", f"{machine.default_threads()} by default, of {os.cpu_count()} logical CPUs")
    needed = published.pins()[DEFAULT_SIZE].converted_bytes("fp32")
    yield _memory(needed)
    try:
        yield _home(needed)
        yield from _models()
    except OSError as error:
        yield Finding("D3_HOME", f"{home()} cannot be used: {error}", "fault", "set D3_HOME to a writable folder")
    yield from _overrides()


def cpu_features(numpy_features: Sequence[str]) -> set[str]:
    """numpy knows them on every system, but only Linux tells of AVX-VNNI."""
    listed = Path("/proc/cpuinfo")
    words = listed.read_text(encoding="utf-8").split() if sys.platform == "linux" and listed.exists() else []
    return {word.replace("_", "") for word in (*words, *numpy_features)} & set(_FEATURES)


def processor(architecture: str, features: set[str]) -> Finding:
    detail = f"{architecture}: {', '.join(name for name in _FEATURES if name in features) or 'no features detected'}"
    if architecture.lower() in ("x86_64", "amd64") and not features & {"avx512vnni", "avxvnni"}:
        detail += "; no VNNI was found, and without it int8 runs with 7-bit activations and drifts more"
        return Finding("processor", detail, "note", "use fp32, or measure the drift with: d3 check --precision int8")
    return Finding("processor", detail)


def _memory(needed: int) -> Finding:
    usable = machine.usable_memory()
    detail = "unknown" if usable == sys.maxsize else f"{readable_size(usable)} usable"
    if usable < needed:
        detail += f", and {DEFAULT_SIZE} in fp32 takes about {readable_size(needed)}"
        return Finding("memory", detail, "note", "use --precision int8 or --model edge")
    return Finding("memory", detail)


def _home(needed: int) -> Finding:
    existing = next(path for path in (home(), *home().parents) if os.path.lexists(path))
    free = shutil.disk_usage(existing).free
    detail = f"{home()}, {readable_size(free)} free"
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:  # installed models still run from a read-only store
        is_stocked = any(entry.state == "ready" for entry in inventory.entries())
        detail += f", cannot be written to ({error.strerror})"
        return Finding("D3_HOME", detail, "note" if is_stocked else "fault", "set D3_HOME to a writable folder")
    if free < needed:
        detail += f"; installing {DEFAULT_SIZE} takes about {readable_size(needed)}"
        return Finding("D3_HOME", detail, "note", "free some space (d3 list, d3 rm), or set D3_HOME to a larger disk")
    return Finding("D3_HOME", detail)


def _models() -> Iterator[Finding]:
    entries = inventory.entries()
    yield Finding("models", ", ".join(entry.name for entry in entries if entry.state == "ready") or "none ready")
    for entry in entries:
        detail = f"{entry.name}: {entry.problem or 'it holds the files of unfinished work'}"
        if entry.state == "damaged":
            yield Finding("models", detail, "fault", inventory.repair(entry))
        elif entry.state == "newer":
            yield Finding("models", detail, "fault", "upgrade d3-decide")
        elif entry.state == "unreadable":
            yield Finding("models", detail, "fault", f"give this user the right to read {entry.path}")
        elif removal.has_leftovers(entry):
            yield Finding("models", detail, "note", "d3 rm --leftovers")


def _overrides() -> Iterator[Finding]:
    for variable in map(folder_variable, MODEL_NAMES):
        if (folder := os.environ.get(variable)) and Path(folder).expanduser().is_dir():
            yield Finding(variable, folder)
        elif folder:
            yield Finding(variable, f"{folder} is not a folder", "fault", f"correct or unset {variable}")
