"""Python, the packages and the GPU."""

import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any

from d3_decide.doctor import probe
from d3_decide.doctor.finding import Finding
from d3_decide.errors import PIP, missing_extra
from d3_decide.runtime.packages import GPU_INSTALL, package_clash

Probes = Mapping[str, Mapping[str, Any]]  # by package

_PACKAGES = ("onnxruntime", "tokenizers", "numpy", "pillow")
_EXTRAS = {
    "onnx": ("convert", "Converting a checkpoint"),
    "huggingface_hub": ("convert", "Downloading from Hugging Face"),
    "av": ("video", "Reading a video file"),
}
_TESTED_PYAV = f'{PIP} install --force-reinstall "av>=19.2,<20"'


def probe_packages() -> Probes:
    names = [*_PACKAGES, *_EXTRAS]
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(probe.ask, ["PIL" if n == "pillow" else n for n in names]), strict=True))


def findings(probes: Probes) -> Iterator[Finding]:
    yield Finding("d3-decide", _installed_version("d3-decide") or "not installed; run from its source")
    yield Finding("python", f"{platform.python_version()} at {sys.executable}")
    for name, facts in probes.items():
        yield _package(name, facts)
    if clash := package_clash():
        yield _with_repair("clash", clash)
    if providers := probes["onnxruntime"].get("providers"):
        yield Finding("providers", ", ".join(providers))
        yield _gpu(probes["onnxruntime"])


def _package(name: str, facts: Mapping[str, Any]) -> Finding:
    oldest = _oldest_supported(name)
    wanted = f'"{name}>={oldest}"' if oldest else name
    is_gpu_build = name == "onnxruntime" and _installed_version("onnxruntime-gpu")

    def fault(detail: str, options: str = "") -> Finding:
        return Finding(name, detail, "fault", GPU_INSTALL if is_gpu_build else f"{PIP} install {options}{wanted}")

    if "error" in facts:
        return fault(f"cannot be imported: {facts['error']}", "--force-reinstall ")
    if "missing" in facts and name in _EXTRAS:
        return Finding(name, "not installed", "note", str(missing_extra(*_EXTRAS[name])))
    if "missing" in facts:  # uninstalling one of the two onnxruntime packages takes the other's files with it
        return fault("not installed", "--force-reinstall " if _installed_version(name) else "")
    if oldest and _numbers(facts["version"]) < _numbers(oldest):
        return fault(f"{facts['version']} is older than {oldest}")
    if cause := facts.get("video_fault"):
        return Finding(name, f"{facts['version']} cannot read a video: {cause}", "fault", _TESTED_PYAV)
    return Finding(name, facts["version"])


def _gpu(onnxruntime: Mapping[str, Any]) -> Finding:
    cards = ", ".join(nvidia_cards())
    if "cuda_fault" not in onnxruntime:
        if cards:
            return Finding("gpu", f"{cards} cannot be used, as this onnxruntime is a CPU build", "note", GPU_INSTALL)
        return Finding("gpu", "no NVIDIA GPU was found; models run on the CPU")
    if fault := onnxruntime["cuda_fault"]:
        return _with_repair("gpu", f"CUDA cannot be used: {fault}")
    return Finding("gpu", f"CUDA works on {cards or 'GPU 0'}")


def nvidia_cards() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, check=True, timeout=20).stdout.decode().splitlines()
    except OSError, subprocess.SubprocessError:
        return []


def _with_repair(topic: str, message: str) -> Finding:
    """The engine's messages about devices end with their repair, as a last line or sentence."""
    detail, _, repair = message.rpartition("\n" if "\n" in message else ". ")
    return Finding(topic, detail, "fault", repair.removeprefix("Run: "))


def _installed_version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def _oldest_supported(name: str) -> str | None:
    requirements = [line for found in metadata.distributions(name="d3-decide") for line in found.requires or ()]
    pattern = re.compile(rf"{name.replace('_', '[-_]')}>=([0-9.]+)")
    return next((match[1] for line in requirements if (match := pattern.match(line))), None)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)]
