"""Runs an export's graphs in other runtimes, each in a process of its own, while the engine does the rest."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from d3_decide.runtime import choose
from verify.checks import CannotRun, require

OLD_ONNXRUNTIME, OPENVINO, WEB = "onnxruntime 1.20", "OpenVINO", "onnxruntime-web"
_HERE = Path(__file__).parent


@dataclass
class _Runner:
    """A job is a folder with `inputs.json` and a raw file for each input. The program adds a raw `output`."""

    command: list[str | Path]
    graph: Path
    provider = "other"
    is_loaded = True

    def load(self) -> None:
        pass

    def run(self, inputs: Mapping[str, np.ndarray], **options: object) -> np.ndarray:
        with tempfile.TemporaryDirectory() as job:
            for name, array in inputs.items():
                array.tofile(Path(job, name))
            types = {name: [array.dtype.name, array.shape] for name, array in inputs.items()}
            Path(job, "inputs.json").write_bytes(json.dumps(types).encode())
            done = subprocess.run([*self.command, self.graph, job], capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{self.graph.name} failed: {done.stderr[-2000:]}")
            return np.fromfile(Path(job, "output"), np.float32).reshape(json.loads(done.stdout))


@contextmanager
def running_in(runtime: str, installed: Path | None) -> Iterator[None]:
    """An engine that is made inside uses that runtime. `installed` is the folder given as --runtimes."""
    command = _command(runtime, installed)
    with mock.patch.object(choose, "_runner", lambda _folder, graph, *_, **__: _Runner(command, graph)):
        yield


def _command(runtime: str, installed: Path | None) -> list[str | Path]:
    if runtime == OPENVINO:
        require("openvino")
        return [sys.executable, _HERE / "run_graph.py", "openvino"]
    needed = "onnxruntime" if runtime == OLD_ONNXRUNTIME else "node_modules/onnxruntime-web"
    if installed is None or not (installed / needed).is_dir():
        raise CannotRun(f"needs --runtimes, a folder that holds {needed}")
    if runtime == OLD_ONNXRUNTIME:
        return [installed / needed / "bin" / "python", _HERE / "run_graph.py", "onnxruntime"]
    if not (node := shutil.which("node")):
        raise CannotRun("needs Node.js")
    return [node, _HERE / "run_graph.mjs", installed]
