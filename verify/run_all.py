"""Run the gates that compare d3-decide with transformers. docs/dev/verification.md describes each."""

import argparse
import importlib
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

# The gates test this checkout, whichever copy is installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "export"))
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # read when huggingface_hub is imported

from d3_decide import D3Error
from d3_decide.cli.options import positive_integer
from make_stand_in import SIZES
from verify import evidence
from verify.checks import CannotRun, Check
from verify.gates import USUAL_GATES
from verify.gates.int8_drift import MESSAGES
from verify.workbench import Workbench

DRIFT_GATES = ("int8_trained", "int8_full_size")
FULL_GATES = (
    "media_processor",
    "trained_360m",
    "full_size_image",
    "full_size",
    "full_size_portable",
    "full_size_ncnn",
    *DRIFT_GATES,
    "fit",
    "arm",
)
EVIDENCE_GATES = ("real_weights", "real_int8", "real_speed")
GATES = (*USUAL_GATES, *FULL_GATES, "full_size_cuda", *EVIDENCE_GATES)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    gates = {"nargs": "+", "action": "extend", "choices": GATES, "metavar": "GATE", "default": []}
    parser.add_argument("--only", **gates, help=f"run just these: {', '.join(GATES)}")
    parser.add_argument("--without", **gates, help="leave these out")
    parser.add_argument(
        "--full", action="store_true", help="add torchvision's pixels, full-size stand-ins and int8's drift (slow)"
    )
    parser.add_argument("--model", choices=SIZES, help="add the real weights of this size, downloading them if need be")
    parser.add_argument("--report", type=Path, metavar="FILE", help="with --model: write a Markdown page of evidence")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder with the recorded cases and Banking77")
    parser.add_argument(
        "--other-python", type=Path, metavar="PYTHON", help="a Python with the other major version of tokenizers"
    )
    parser.add_argument("--runtimes", type=Path, metavar="DIR", help="holds other runtimes, and ARM's Python")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="where the CUDA kernel set is run")
    parser.add_argument(
        "--messages", type=positive_integer, default=MESSAGES, metavar="N", help="measure int8's drift on the first N"
    )
    parser.add_argument("--no-skips", action="store_true", help="fail if a selected gate cannot run")
    arguments = parser.parse_args()
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"--data: {arguments.data} is not a folder")
    if arguments.other_python and not arguments.other_python.is_file():
        parser.error(f"--other-python: {arguments.other_python} is not a file")
    if report := arguments.report:
        if not arguments.model or not report.parent.is_dir() or report.is_dir():
            parser.error("--report needs --model, and a file in a folder that exists")
        if report.exists() and not report.read_bytes().startswith(evidence.TITLE.encode()):
            parser.error(f"--report: {report} exists and is no earlier report")
    chosen = {
        *(arguments.only or (EVIDENCE_GATES if report else USUAL_GATES)),
        *(FULL_GATES if arguments.full else ()),
        arguments.model and "real_weights",
    }
    if arguments.full and arguments.device == "cuda":
        chosen.add("full_size_cuda")
    arguments.gates = [gate for gate in GATES if gate in chosen and gate not in arguments.without]
    if not arguments.gates:
        parser.error("no gate is selected")
    if report and not ("real_weights" in arguments.gates and find_spec("torch") and find_spec("transformers")):
        parser.error("--report needs the gate real_weights, and the verify extra")
    return arguments


def checks_of(gate: str, bench: Workbench, **options: int) -> Iterator[Check]:
    try:
        yield from importlib.import_module(f"verify.gates.{gate}").run(bench, **options)
    except CannotRun as reason:
        yield Check("remaining checks", "skipped", str(reason))
    except (D3Error, SystemExit) as error:  # a benchmark exits when its contender does
        yield Check("remaining checks", "FAILED", str(error))
    except Exception as error:
        traceback.print_exc()
        yield Check("remaining checks", "FAILED", ascii(error))


def main() -> int:
    arguments = parse_arguments()
    counts: Counter[str] = Counter()
    results: dict[str, list[Check]] = {}
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="d3-verify-", ignore_cleanup_errors=True) as scratch:
        other_python = arguments.other_python and arguments.other_python.absolute()  # resolving would leave its venv
        runtimes = arguments.runtimes and arguments.runtimes.absolute()
        bench = Workbench(Path(scratch), arguments.data, other_python, arguments.model, arguments.device, runtimes)
        for gate in arguments.gates:
            print(gate, flush=True)
            options = {"messages": arguments.messages} if gate in (*DRIFT_GATES, "real_int8") else {}
            for check in checks_of(gate, bench, **options):
                counts[check.status] += 1
                results.setdefault(gate, []).append(check)
                print(f"  {check.status:8} {check.name}: {check.detail}", flush=True)
    left_out = [gate for gate in GATES if gate not in arguments.gates]
    if "cuda" in arguments.gates and arguments.device != "cuda":
        left_out.append("cuda's checks on a GPU (--device cuda)")
    if left_out:
        print(f"Not selected: {', '.join(left_out)}")
    totals = f"{counts['passed']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped"
    print(f"{totals} in {time.monotonic() - start:.0f} s")
    if arguments.report:
        arguments.report.write_text(evidence.page(arguments.model, results, totals), encoding="utf-8")
        print(f"Wrote {arguments.report}.")
    return 1 if counts["FAILED"] or not counts["passed"] or (arguments.no_skips and counts["skipped"]) else 0


if __name__ == "__main__":
    sys.exit(main())
