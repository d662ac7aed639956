"""Each contender runs in a process of its own, so that its load time and peak memory are its own."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

_ROOT = Path(__file__).parents[2]
_TORCH_TYPES = {"fp32": "float32", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Entry:
    library: str  # as in bench.py's CONTENDERS
    precision: str
    model: Path  # the checkpoint for transformers, a GGUF file for llama.cpp, else a model folder
    threads: int
    device: str

    @property
    def name(self) -> str:
        return f"{self.library} {self.precision}"

    @property
    def is_ours(self) -> bool:
        return self.library.startswith("d3")


class Contender:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        # Not multiprocessing: its child would import bench.py, and so count those modules' memory but not their time.
        command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment())
        self.load_s: float = self._call(entry)
        self.peak_bytes = 0

    @property
    def resident_bytes(self) -> int:
        return int(self._call(None))

    def time(self, requests: list[Any]) -> float:
        seconds: float
        seconds, self.peak_bytes = self._call(requests)
        return seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.communicate()

    def _call(self, message: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except EOFError, BrokenPipeError:
            raise SystemExit(f"{self.entry.name} stopped, with exit status {self._process.wait()}") from None


def environment() -> dict[str, str]:
    """For a child process that imports from this checkout."""
    paths = [str(_ROOT), str(_ROOT / "export"), os.environ.get("PYTHONPATH", "")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def peak_memory() -> int:
    """This process's largest resident size so far, mapped files included."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # getrusage would report the parent's peak, which survives exec
        status = Path("/proc/self/status").read_text(encoding="utf-8")
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def serve() -> None:
    """Reads an entry, then lists of requests to time; None asks for the resident size."""
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # what a library prints must not land among the replies
    entry = pickle.load(sys.stdin.buffer)
    started = time.perf_counter()
    answer = load(entry)
    pickle.dump(time.perf_counter() - started, replies)
    while sys.stdin.buffer.peek():
        if (requests := pickle.load(sys.stdin.buffer)) is None:
            pickle.dump(psutil.Process().memory_info().rss, replies)
            continue
        started = time.perf_counter()
        answer(requests)
        pickle.dump((time.perf_counter() - started, peak_memory()), replies)


def load(entry: Entry) -> Callable[[list[Any]], Any]:
    if entry.library.startswith("transformers"):
        import torch
        import transformers

        from d3_reference import Reference

        transformers.logging.set_verbosity_error()
        torch.set_num_threads(entry.threads)
        once = entry.library == "transformers-once"
        return Reference(entry.model, _TORCH_TYPES[entry.precision], entry.device, encode_once=once).system_one_many

    from d3_decide import D3Engine

    if entry.library == "openvino":
        from verify.benchmark.in_openvino import open_in_openvino

        engine = open_in_openvino(entry.model, entry.threads)
    else:
        engine = D3Engine(entry.model, device=entry.device, intra_op_threads=entry.threads, state_cache_bytes=0)
    if entry.library.startswith("d3-"):
        from verify.benchmark.interfaces import through_batch, through_http

        return (through_batch if entry.library == "d3-batch" else through_http)(engine)

    def answer(requests: list[Any]) -> None:
        for response in engine.system_one_many(requests):
            if failed := [item for item in response["answers"].values() if "error" in item]:
                raise RuntimeError(f"a question was refused, so its time means nothing: {failed[0]}")

    return answer
