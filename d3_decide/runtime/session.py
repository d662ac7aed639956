"""One ONNX Runtime session, safe across threads and forks."""

import ctypes
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from d3_decide.errors import DeviceError, ModelError
from d3_decide.runtime.forks import on_fork
from d3_decide.types import Floats

# Unless told otherwise before its import, onnxruntime starts a thread that reports to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime as ort

__all__ = ["CPU", "CUDA", "Placement", "Session", "Turn", "ort"]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4  # errors reach the caller as exceptions


@dataclass(frozen=True)
class Placement:
    providers: Sequence[tuple[str, dict[str, Any]]]
    threads: int
    uses_cuda_kernels: bool = False  # picks the *_cuda.onnx graphs, which tests also run on the CPU
    cpu_inputs: Mapping[str, Any] = field(default_factory=dict)  # optional inputs that suit this processor

    @property
    def buffers(self) -> tuple[str, int]:
        """The device that bound inputs and outputs live on."""
        name, options = self.providers[0]
        return ("cuda", int(options["device_id"])) if name == CUDA else ("cpu", 0)

    def with_replay(self) -> Placement:
        """CUDA then records a run's kernel launches, and replays them for inputs of the same shape."""
        name, options = self.providers[0]
        return replace(self, providers=[(name, {"enable_cuda_graph": 1} | options)]) if name == CUDA else self


@dataclass
class Turn:
    """A run's place among others."""

    aside: bool = False  # on one of the session's own threads, beside a run that leads
    options: Any = field(default_factory=ort.RunOptions)  # `terminate` stops the run


class Session:
    """Loads its graph at the first use."""

    def __init__(self, path: Path, placement: Placement, *, prepack: bool = True) -> None:
        """Prepacking is faster, but gives the session its own copy of the weights instead of a view of the file."""
        self._path, self._placement, self._prepack = path, placement, prepack
        self._session: Any = None
        self._loading = threading.Lock()
        on_fork(self)

    def load(self) -> Any:
        with self._loading:
            if self._session is None:
                self._session = self._create()
            return self._session

    @property
    def is_loaded(self) -> bool:
        return self._session is not None

    @property
    def provider(self) -> str:
        return str(self.load().get_providers()[0])

    def run(self, inputs: Mapping[str, Any], *, release_memory: bool = False, turn: Turn | None = None) -> Floats:
        return self.outputs(inputs, (), release_memory=release_memory, turn=turn)[0]

    def outputs(
        self, inputs: Mapping[str, Any], extras: Sequence[str], *, release_memory: bool, turn: Turn | None
    ) -> list[Floats]:
        """The graph's first output, then the `extras`."""
        turn, session, optional = turn or Turn(), self.load(), self._placement.cpu_inputs
        wanted = {item.name: optional[item.name] for item in session.get_overridable_initializers() if optional}
        inputs = {**inputs, **wanted}
        try:
            names = [session.get_outputs()[0].name, *extras]
            # An original would hold its whole block of the arena.
            return [output.copy() for output in _outputs(session, names, inputs, turn)]
        finally:
            if release_memory:
                _shrink_arena(session, inputs)

    def _create(self) -> Any:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self._placement.threads
        options.log_severity_level = _FATAL_ONLY
        options.enable_mem_pattern = False  # it would keep a plan for every length ever seen
        options.add_session_config_entry("session.force_spinning_stop", "1")  # an idle session leaves the cores free
        options.add_session_config_entry("session.disable_prepacking", str(int(not self._prepack)))
        # A Slice copies on one thread, which is why the graphs gather.
        options.add_session_config_entry("optimization.disable_specified_optimizers", "GatherToSliceFusion")
        options.add_session_config_entry("session.prepack.enable_parallel", "1")
        try:
            session = ort.InferenceSession(
                self._path, options, providers=self._placement.providers, enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors share no narrower base
            remedy = ""
            if any(file.is_symlink() for file in self._path.parent.iterdir()):
                remedy = "\nIts folder holds symbolic links; copy it with real files in their place (cp -RL)."
            raise ModelError(f"onnxruntime {ort.__version__} cannot load {self._path}: {error}{remedy}") from error
        if (wanted := self._placement.providers[0][0]) not in session.get_providers():
            raise DeviceError(f"onnxruntime could not start {wanted}; a library that it needs may be missing")
        return session

    def after_fork(self) -> None:
        # The session's threads stayed in the parent. Freeing it would wait for them for ever, so it is leaked.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session, self._loading = None, threading.Lock()


def _outputs(session: Any, names: list[str], inputs: Mapping[str, Any], turn: Turn) -> list[Floats]:
    outputs: list[Floats] = []
    if turn.aside:
        # A callback written in Python could lose the GIL to a thread that frees the session, which waits for its
        # pool. `put` ignores the error's text, so a failed run is repeated below, where it raises.
        finished = SimpleQueue[list[Floats]]()
        session.run_async(names, inputs, finished.put, None, turn.options)
        outputs = finished.get()
    return outputs or list(session.run(names, inputs, turn.options))


def _shrink_arena(session: Any, inputs: Mapping[str, Any]) -> None:
    """Only the end of a run gives memory back, so this is a run that stops before its first node."""
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    options.terminate = True
    with suppress(Exception):  # onnxruntime's errors share no narrower base
        session.run(None, inputs, options)
