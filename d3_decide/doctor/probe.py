"""Imports one package in a child process, since a broken native library can kill whoever loads it."""

import io
import json
import os
import subprocess
import sys
from importlib import import_module
from typing import Any

_PATIENCE_SECONDS = 60
_MARK = "d3-probe:"  # packages print things of their own


def ask(module: str) -> dict[str, Any]:
    """Facts about the module; or `missing`, or an `error`."""
    command = [sys.executable, "-P", "-m", __name__, module]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        child = subprocess.run(command, env=environment, capture_output=True, timeout=_PATIENCE_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return {"error": f"it was still loading after {_PATIENCE_SECONDS} s"}
    _, mark, report = child.stdout.decode(errors="replace").rpartition(_MARK)
    if not mark:
        return {"error": f"it stopped Python with exit code {child.returncode}"}
    return dict(json.loads(report.splitlines()[0]))


def _facts(module: str) -> dict[str, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    loaded = import_module(module)
    facts: dict[str, Any] = {"version": str(loaded.__version__)}
    if module == "PIL":
        import_module("PIL.Image")
    elif module == "numpy":
        features = import_module("numpy._core._multiarray_umath").__cpu_features__
        facts["cpu_features"] = [name.lower() for name, is_present in features.items() if is_present]
    elif module == "av":
        facts["video_fault"] = _video_fault(loaded)
    elif module == "onnxruntime":
        facts["providers"] = loaded.get_available_providers()
        if "CUDAExecutionProvider" in facts["providers"]:
            from d3_decide.runtime.devices import cuda_fault

            facts["cuda_fault"] = cuda_fault({"device_id": 0})
    return facts


def _video_fault(av: Any) -> str | None:
    """Write a short clip, and read it as a request's video is read. PyAV can import well and still fail at that."""
    try:
        from d3_decide.media import open_videos

        with av.open(clip := io.BytesIO(), "w", format="mp4") as container:
            stream = container.add_stream("mpeg4", rate=2, width=64, height=64)
            for frame in (av.VideoFrame(64, 64, "yuv420p"), av.VideoFrame(64, 64, "yuv420p"), None):
                container.mux(stream.encode(frame))
        open_videos([clip.getvalue()], vendor_quirks=False)[0].decode()
    except Exception as error:
        return _one_line(error.__cause__ or error)
    return None


def _one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _report(module: str) -> dict[str, Any]:
    try:
        return _facts(module)
    except Exception as error:  # whatever a broken package raises is the finding
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return {"missing": True}
        return {"error": _one_line(error)}


if __name__ == "__main__":
    print(f"\n{_MARK}{json.dumps(_report(sys.argv[1]))}", flush=True)
