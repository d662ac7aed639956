"""On emulated 64-bit ARM, with its own Python and wheels, stand-ins convert and give x86's answers."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator

from verify.cases import README_REQUEST
from verify.checks import LOW_PRECISION_TOLERANCE, CannotRun, Check, probabilities_of, verdict, within
from verify.workbench import ROOT, Workbench, engine_answers

TOLERANCE = 7e-7
# A processor with dot products, as in Apple's M1 and Graviton 2, and one without, as in a Raspberry Pi 4.
RUNS = (("neoverse-n1", "fp32"), ("neoverse-n1", "int8"), ("cortex-a72", "int8"))
_EMULATED = """
import json, platform, sys
from pathlib import Path
from d3_decide import D3Engine
from d3_decide.folder import ModelFolder
from d3_decide.metadata import Metadata
from d3_export.convert import convert
checkpoint, out = map(Path, sys.argv[1:3])
out.mkdir()
ModelFolder(out, Metadata.parse(convert(checkpoint, out, precision=sys.argv[3]))).save()
engine = D3Engine(out)
responses = {name: engine.system_one(**request) for name, request in json.load(sys.stdin).items()}
print(json.dumps([platform.machine(), engine.folder.metadata.checkpoint_sha256, responses]))
"""


def run(bench: Workbench) -> Iterator[Check]:
    root = bench.runtimes and bench.runtimes / "arm64"
    if not (root and root.is_dir() and (qemu := shutil.which("qemu-aarch64"))):
        raise CannotRun("needs qemu-aarch64, and --runtimes with what verify/runtimes/fetch_arm.sh makes")
    picture = {"images": [str(ROOT / "artifacts" / "images" / "shapes.png")]}
    cases = {"text": README_REQUEST, "an image": README_REQUEST | picture}
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "export", root / "wheels")))
    for name in ("tiny", "real-heads"):
        with bench.engine(name) as engine:
            expected, digest = engine_answers(engine, cases), engine.folder.metadata.checkpoint_sha256
        for processor, precision in RUNS:
            python = [qemu, "-cpu", processor, "-L", root, root / "python" / "bin" / "python3"]
            folders = bench.checkpoint(name), bench.scratch / f"arm-{name}-{processor}-{precision}"
            done = subprocess.run(
                [*python, "-c", _EMULATED, *folders, precision],
                input=json.dumps(cases),
                env={"PYTHONPATH": paths, "HOME": str(bench.scratch)},
                capture_output=True,
                encoding="utf-8",
            )
            label = f"{name}, {precision}, {processor}"
            if done.returncode:
                yield verdict(label, False, f"exit status {done.returncode}: {done.stderr[-500:]}")
                continue
            machine, its_digest, responses = json.loads(done.stdout)
            yield verdict(label, (machine, its_digest) == ("aarch64", digest), f"converted on {machine}")
            limit = TOLERANCE if precision == "fp32" else LOW_PRECISION_TOLERANCE
            for case, response in responses.items():
                yield within(f"{label}, {case}", {case: probabilities_of(response)}, expected, limit)
