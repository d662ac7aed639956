"""int8 is right on an emulated x86 processor that has AVX2 and no VNNI, where 8-bit products saturate."""

import json
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from unittest import mock

from d3_decide import D3Engine
from verify.cases import README_REQUEST
from verify.checks import LOW_PRECISION_TOLERANCE, CannotRun, Check, probabilities_of, verdict, within
from verify.gates.int8_drift import int8_engine
from verify.workbench import Workbench

_EMULATED = """
import json, sys
import numpy as np
from d3_decide import D3Engine
from d3_decide.runtime.int8 import activation_range
from d3_decide.runtime.session import CPU, Placement, Session
engine, placement = D3Engine(sys.argv[1], intra_op_threads=1), Placement([(CPU, {})], 1)
probe = Session(engine.folder.path / "int8_probe.onnx", placement)
exact = {n: bool((probe.run({"levels": np.full((16, 64), n, np.uint8)}) == 64 * n * 127).all()) for n in (127, 255)}
response = engine.system_one(**json.loads(sys.argv[2]))
print(json.dumps([exact[127], exact[255], bool(activation_range(engine.folder, placement)), response]))
"""


def run(bench: Workbench) -> Iterator[Check]:
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not (qemu := shutil.which("qemu-x86_64")):
        raise CannotRun("needs x86-64 Linux with qemu-x86_64 (Debian's qemu-user)")
    folder = int8_engine(bench, bench.checkpoint("real-heads")).folder.path
    command = [qemu, "-cpu", "Haswell", sys.executable, "-c", _EMULATED, folder, json.dumps(README_REQUEST)]
    seven_bits, eight_bits, widened, response = json.loads(
        subprocess.run(command, capture_output=True, check=True).stdout
    )
    yield verdict("the worst case", seven_bits and not eight_bits, f"exact in 7 bits: {seven_bits}; in 8: {eight_bits}")
    yield verdict("the engine's choice", not widened, "8 bits" if widened else "7 bits")
    with mock.patch("d3_decide.inference.model.activation_range", return_value={}), D3Engine(folder) as engine:
        forced = engine.system_one(**README_REQUEST)
    with bench.engine("real-heads") as engine:
        exact = {"readme": probabilities_of(engine.system_one(**README_REQUEST))}
    for name, answers in (("emulated", response), ("7 bits on this processor", forced)):
        yield within(f"{name}, against fp32", {"readme": probabilities_of(answers)}, exact, LOW_PRECISION_TOLERANCE)
