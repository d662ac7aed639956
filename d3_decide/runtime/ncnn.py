"""One ncnn net, safe across threads and forks, that takes and gives what the portable ONNX graph does."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from d3_decide.errors import ModelError, missing_extra
from d3_decide.runtime.forks import on_fork
from d3_decide.types import Floats

_OPTIONS_OFF = (
    "use_packing_layout",  # the repacking between these layers costs more than it saves
    # Each of the rest would round to 16 bits on some processor.
    "use_fp16_packed",
    "use_fp16_storage",
    "use_fp16_arithmetic",
    "use_bf16_packed",
    "use_bf16_storage",
    "use_vulkan_compute",
)


def _import_ncnn() -> Any:
    try:
        import ncnn
    except ModuleNotFoundError as error:
        raise missing_extra("ncnn", "Running an ncnn model") from error
    return ncnn


def _in_new_thread[Result](work: Callable[[], Result]) -> Result:
    """OpenMP's workers belong to the thread that first used them, and a forked child would wait for them for ever."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


class NcnnSession:
    """Loads its files at the first use."""

    provider = "ncnn"

    def __init__(self, param_path: Path, threads: int) -> None:
        self._path, self._threads = param_path, threads
        self._net: Any = None
        self.lock = threading.RLock()
        on_fork(self)

    def load(self) -> Any:
        with self.lock:
            if self._net is None:
                self._net = _in_new_thread(self._create)
            return self._net

    @property
    def is_loaded(self) -> bool:
        return self._net is not None

    def run(self, inputs: Mapping[str, Any], *, release_memory: bool = False, turn: object = None) -> Floats:
        """The options are ignored: ncnn trims its own pool, and a run cannot be stopped."""
        with self.lock:
            net = self.load()
            return _in_new_thread(lambda: self._extract(net, inputs))

    def _create(self) -> Any:
        net = _import_ncnn().Net()
        net.opt.num_threads = self._threads
        for option in _OPTIONS_OFF:
            setattr(net.opt, option, False)
        for load, path in ((net.load_param, self._path), (net.load_model, self._path.with_suffix(".bin"))):
            if load(str(path)) != 0:
                raise ModelError(f"ncnn cannot load {path}: it is missing or damaged; export the model again")
        return net

    def _extract(self, net: Any, inputs: Mapping[str, Any]) -> Floats:
        ncnn = _import_ncnn()
        with net.create_extractor() as extractor:
            for name in net.input_names():
                rows = np.ascontiguousarray(inputs[name], np.float32).reshape(-1, inputs[name].shape[-1])
                extractor.input(name, ncnn.Mat(rows).clone())  # a Mat only borrows, and layers work in place
            status, output = extractor.extract(net.output_names()[0])
            if status != 0:
                raise ModelError(f"ncnn failed to run {self._path} (status {status}); -100 means out of memory")
            return np.array(output, np.float32)

    def after_fork(self) -> None:
        self.lock = threading.RLock()
