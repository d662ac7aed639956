"""Write artifacts/golden.json: the reference's token ids and answers for the gates' cases on the small stand-ins."""

import argparse
import importlib
import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from verify.checks import CannotRun
from verify.gates import GOLDEN_GATES
from verify.workbench import GOLDEN_FILE, Workbench


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=GOLDEN_FILE)
    out = parser.parse_args().out
    sections = {}
    with tempfile.TemporaryDirectory(prefix="d3-golden-", ignore_cleanup_errors=True) as scratch:
        bench = Workbench(Path(scratch))
        for gate in GOLDEN_GATES:
            try:
                sections |= importlib.import_module(f"verify.gates.{gate}").make_golden(bench)
            except CannotRun as reason:
                sys.exit(f"{parser.prog} {reason}")
    about = {"weights": "random stand-ins"} | {name: version(name) for name in ("transformers", "torch", "tokenizers")}
    rounded = json.loads(json.dumps({"about": about} | sections), parse_float=lambda text: round(float(text), 8))
    lines = (f"{json.dumps(name)}:{json.dumps(data, separators=(',', ':'))}" for name, data in rounded.items())
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode())
    print(out)


if __name__ == "__main__":
    main()
