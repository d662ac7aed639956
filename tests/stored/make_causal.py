"""Archives causal models of format version 1: python tests/stored/make_causal.py ARCHIVE, with 7448ca4 installed."""

import json
import os
import shlex
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

from make import repeating

from d3_decide import D3Engine
from d3_decide.cli import main
from d3_export import stand_in

QUESTIONS = {"team": {"type": "choice", "criteria": {"billing": None, "returns": None}}, "late": {"type": "noul"}}
ROWS = [
    {"text": f"{word * 4} {index}", "team": team}
    for index in range(20)
    for word, team in [("invoice ", "billing"), ("PARCEL ", "returns")]
]


def write_models():
    config = stand_in.tiny_config(layer_types=["linear_attention", "full_attention", "full_attention"])
    records = {}
    for mode, formats in {"causal": ("onnx", "onnx-portable", "ncnn"), "noncausal_full_attention": ("ncnn",)}.items():
        with tempfile.TemporaryDirectory() as checkpoint, patch.object(stand_in, "_draw", repeating):
            stand_in.write_random(Path(checkpoint), config, name=mode, attention_mode=mode)
            for format in formats:
                name = f"{mode}-{format}"
                assert (
                    main(
                        shlex.split(f"export --model-dir {checkpoint} --seq-len 256 --format {format} --output {name}")
                    )
                    == 0
                )
                engine, questions = D3Engine(name), QUESTIONS
                if format == "onnx":
                    questions = engine.fit(ROWS, QUESTIONS, labels={"team": "team"}, state="text").questions
                request = {"state": "invoice PARCEL", "questions": questions}
                records[name] = {"request": request, "response": engine.system_one(**request)}
    Path("records.json").write_text(json.dumps(records), encoding="utf-8")


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "w:xz") as archive, tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        write_models()
        for path in sorted(Path().iterdir()):
            archive.add(path)
