"""Archives what a release leaves with its users: python tests/stored/make.py ARCHIVE, with that release installed."""

import json
import os
import shlex
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from d3_decide import D3Engine
from d3_decide.batch.output import Output
from d3_decide.cli import main
from d3_export import stand_in

ASK = "--model-dir fp32 --threads 1 --choice team=billing,returns --noul late=Late?"
REQUEST = {"state": "Late again", "questions": {"q": {"type": "noul"}}, "images": ["red.png"]}


def repeating(name, shape, seed, draw=stand_in._draw):
    """Weights that compress well."""
    for block in draw(name, shape, seed):
        yield np.resize(block[:251], len(block))


def stopped(self, result, write=Output.write):
    if self.mark.rows >= 10:
        raise KeyboardInterrupt
    write(self, result)


def make():
    with patch.object(stand_in, "_draw", repeating):
        for name, option in {"fp32": "", "int8": "--precision int8", "portable": "--format onnx-portable"}.items():
            assert main(shlex.split(f"export --model tiny --seq-len 256 {option} --output {name}")) == 0
    Image.new("RGB", (64, 64), "red").save("red.png")
    answers = {name: D3Engine(name).system_one(**REQUEST)["answers"] for name in ("fp32", "int8", "portable")}
    Path("answers.json").write_text(json.dumps({"request": REQUEST, "answers": answers}), encoding="utf-8")
    lines = ["text,team", *(f"ticket {number},{('billing', 'returns')[number % 2]}" for number in range(60))]
    Path("clean.csv").write_text("\n".join(lines), encoding="utf-8")
    lines[2:4] = ['"Best phone" said nobody,billing', "one,cell,too many"]
    Path("faulty.csv").write_text("\n".join(lines), encoding="utf-8")
    for suffix in ("csv", "jsonl"):
        main(shlex.split(f"batch clean.csv {ASK} --state-column text -o done.{suffix}"))
        for name in ("clean", "faulty"):
            with patch.object(Output, "write", stopped):
                main(shlex.split(f"batch {name}.csv {ASK} --state-column text -o stopped-{name}.{suffix}"))


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "w:xz") as archive, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        make()
        for path in sorted(Path().iterdir()):
            archive.add(path)
