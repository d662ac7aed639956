"""Decides where a model runs, and says why when that cannot be the GPU."""

import ctypes
import io
import sys
from contextlib import redirect_stdout
from typing import Any

from d3_decide.errors import DeviceError, RequestError
from d3_decide.folder import ModelFolder
from d3_decide.messages import warn
from d3_decide.runtime.gpu_thread import on_gpu_thread
from d3_decide.runtime.machine import default_threads
from d3_decide.runtime.packages import GPU_INSTALL, package_clash
from d3_decide.runtime.session import CPU, CUDA, Placement, ort
from d3_decide.settings import Settings

_ERRORS_ONLY = 3
_ATTENTION_KERNELS = 1 | 2 | 16  # flash, memory-efficient, plain; cuDNN's takes half a second to set up each shape


def choose_placement(settings: Settings, precision: str | None = None, folder: ModelFolder | None = None) -> Placement:
    threads = settings.intra_op_threads or default_threads()
    named = [(item, {}) if isinstance(item, str) else item for item in settings.providers or ()]
    kind, _, number = settings.device.partition(":")
    if named and kind != "cpu":
        raise RequestError("give device or providers, not both")
    if named and named[0][0] != CUDA:
        return _other_providers(named, threads, settings.require_gpu)
    if not named and kind == "cpu":
        if settings.require_gpu:
            raise RequestError("require_gpu needs a device of cuda or auto")
        return Placement([(CPU, {})], threads)

    # With TF32, products keep 10 bits, and fp32 would not give the CPU's answers.
    options = {"device_id": int(number or 0), "use_tf32": 0, "sdpa_kernel": _ATTENTION_KERNELS} | (
        named[0][1] if named else {}
    )
    fault = _model_fault(precision, folder) or cuda_fault(options)
    if fault is None:
        return Placement([(CUDA, options)], threads, uses_cuda_kernels=True)
    return fall_back(settings, threads, fault)


def fall_back(settings: Settings, threads: int, fault: str) -> Placement:
    if settings.device != "auto" or settings.require_gpu:
        raise DeviceError(f"CUDA cannot be used: {fault}")
    warn(f"running on the CPU, as CUDA cannot be used: {fault}")
    return Placement([(CPU, {})], threads)


def _model_fault(precision: str | None, folder: ModelFolder | None) -> str | None:
    if (folder.metadata.precision if folder else precision) == "int8":
        return "int8 runs on the CPU only; on a GPU, use fp16"
    if folder and not folder.graphs("decoder", "cuda"):
        remedy = "export it in the format onnx" if folder.is_fixed else "fetch or convert the whole model"
        return f"{folder.path} has no CUDA graphs; use the CPU, or {remedy}"
    return None


def _other_providers(named: list[tuple[str, dict[str, Any]]], threads: int, require_gpu: bool) -> Placement:
    available = ort.get_available_providers()
    for name, _ in named:
        if name not in available:
            raise DeviceError(f"this onnxruntime has no provider {name!r}; it has {', '.join(available)}")
    if require_gpu and named[0][0] == CPU:
        raise RequestError("require_gpu cannot be met by the CPU provider")
    return Placement(named, threads)


def cuda_fault(options: dict[str, Any]) -> str | None:
    """Why this process cannot run on CUDA, with the repair; None if it can."""
    if CUDA not in ort.get_available_providers():
        return package_clash() or f"this onnxruntime is a CPU build. Run: {GPU_INSTALL}"
    try:
        _driver()
    except OSError as error:
        return f"no NVIDIA driver was found ({error}). Install one, or start the container with --gpus all"
    ort.set_default_logger_severity(_ERRORS_ONLY)  # every CUDA session would warn of a plugin that it does not need
    return on_gpu_thread(lambda: _session_fault(options))


def gpu_identity(number: int) -> tuple[str, int]:
    """The GPU's name and its driver's CUDA version, which between them decide the kernels that run."""
    driver, name, device, version = _driver(), ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
    driver.cuInit(0)
    driver.cuDeviceGet(ctypes.byref(device), number)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDriverGetVersion(ctypes.byref(version))
    return name.value.decode(), version.value


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _session_fault(options: dict[str, Any]) -> str | None:
    with redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()  # finds the libraries that pip installed
    from onnxruntime.datasets import get_example

    try:
        session = ort.InferenceSession(get_example("sigmoid.onnx"), providers=[(CUDA, options)], enable_fallback=False)
    except Exception as error:  # onnxruntime's errors share no narrower base
        repair = f"Check with nvidia-smi that GPU {options['device_id']} exists and has driver 580 or later"
        return f"{str(error).strip()}\n{repair}"
    if CUDA not in session.get_providers():  # it falls back without raising when a library is missing
        missing = [line for line in printed.getvalue().splitlines() if line.startswith("Failed")]
        return f"{'; '.join(missing) or 'its libraries did not load'}. Run: {GPU_INSTALL}"
    return None
