"""What the figures were measured on, and the fastest matrix products that it can do."""

import platform
import re
import subprocess
import time
from importlib import metadata
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from d3_decide.runtime.session import CPU, ort

_PACKAGES = ("d3-decide", "onnxruntime", "onnxruntime-gpu", "numpy", "tokenizers", "torch", "transformers")
_SHAPES = ((512, 1024, 1024), (1024, 1024, 3584), (2048, 512, 2048))  # rows, depth, columns
_PRODUCTS = {
    "fp32": ("MatMul", np.float32, np.float32, TensorProto.FLOAT),
    "int8": ("MatMulInteger", np.uint8, np.int8, TensorProto.INT32),
}


def describe() -> dict[str, str]:
    versions = {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    return {"CPU": _processor(), "system": platform.system(), "Python": platform.python_version()} | versions


def matrix_peaks(threads: int, seconds: float) -> dict[str, float]:
    """Operations a second in the fastest single product, with packed weights, of those tried in about `seconds`."""
    each_s = seconds / len(_PRODUCTS) / len(_SHAPES)
    return {name: max(_best_rate(name, *shape, threads, each_s) for shape in _SHAPES) for name in _PRODUCTS}


def _best_rate(precision: str, rows: int, depth: int, columns: int, threads: int, seconds: float) -> float:
    operator, input_type, weight_type, output_type = _PRODUCTS[precision]
    generator = np.random.default_rng(0)
    x = generator.integers(128, size=(rows, depth)).astype(input_type)
    weight = generator.integers(-63, 64, size=(depth, columns)).astype(weight_type)
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", "weight"], ["y"])],
        "product",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_tensor_value_info("y", output_type, (rows, columns))],
        [numpy_helper.from_array(weight, "weight")],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 23)])
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(model.SerializeToString(), options, providers=[CPU])
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        started = time.perf_counter()
        session.run(None, {"x": x})
        times.append(time.perf_counter() - started)
    return 2 * rows * depth * columns / min(times)


def _processor() -> str:
    if platform.system() == "Darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    if platform.system() != "Linux":
        return platform.processor()
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", Path("/proc/cpuinfo").read_text(encoding="utf-8"), re.MULTILINE))
    if "model name" not in fields:
        return f"{platform.machine()} (implementer {fields.get('CPU implementer')}, part {fields.get('CPU part')})"
    # A virtual machine's name may leave out the generation.
    return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
