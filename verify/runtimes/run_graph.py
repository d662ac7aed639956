"""Runs one job in OpenVINO, or in onnxruntime 1.20 on an older Python, and prints the output's shape."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def compile_in_openvino(graph: str | Path, precision: str = "f32", threads: int = 0) -> Any:
    # Importing its converter sends a usage event, and only the runtime is needed.
    sys.modules.update({"openvino.tools.ovc": None, "openvino_telemetry": None})
    import openvino

    # By default it computes in bf16 or fp16 where the processor has them.
    options = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}
    return openvino.Core().compile_model(graph, "CPU", options)


def in_old_onnxruntime(graph: str, inputs: dict[str, np.ndarray]) -> np.ndarray:
    import onnxruntime

    if not onnxruntime.__version__.startswith("1.20."):
        sys.exit(f"{sys.executable} has onnxruntime {onnxruntime.__version__}, not 1.20")
    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"]).run(None, inputs)[0]


def main(runtime: str, graph: str, job: str) -> None:
    types = json.loads(Path(job, "inputs.json").read_bytes())
    inputs = {name: np.fromfile(Path(job, name), dtype).reshape(shape) for name, (dtype, shape) in types.items()}
    output = compile_in_openvino(graph)(inputs)[0] if runtime == "openvino" else in_old_onnxruntime(graph, inputs)
    output.tofile(Path(job, "output"))
    print(list(output.shape))


if __name__ == "__main__":
    main(*sys.argv[1:])
