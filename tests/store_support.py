"""Shared by the store's tests: a stand-in dressed as a published size, and child processes that believe in it."""

import hashlib
import json
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from d3_decide.store import published
from d3_export.stand_in import write_manifest

REPO_ID, REVISION = "vllm-sr/d3-edge", "0123456789abcdef" * 2 + "01234567"
WEIGHTS = "model.safetensors"


def edit_json(path, change):
    value = json.loads(path.read_bytes())
    change(value)
    path.write_text(json.dumps(value), encoding="utf-8")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        path.symlink_to(target)
    if not path.is_symlink():  # Wine reports success, and makes nothing
        pytest.skip("this user cannot make symbolic links")


def publish(tiny_checkpoint, engine, root, size="edge"):
    """Writes root/repository, and root/data with the pins and answers that make it that size."""
    model_name = published.pins()[size].model_name
    repository, data = shutil.copytree(tiny_checkpoint, root / "repository"), root / "data"
    pinned = [path.name for path in repository.iterdir()]
    for name in ("LICENSE", "NOTICE", "d3_runtime.py"):
        (repository / name).write_text(f"raise SystemExit('{name}')\n", encoding="utf-8")
    write_manifest(repository, f"{model_name}-random")
    files = {name: (repository / name).read_bytes() for name in pinned}
    pin = {
        "repo_id": f"vllm-sr/{model_name}",
        "model_name": model_name,
        "revision": REVISION,
        "parameters": len(files[WEIGHTS]) // 2,
        "embedding_parameters": 0,
        "files": {
            name: {"sha256": hashlib.sha256(body).hexdigest(), "bytes": len(body)} for name, body in files.items()
        },
    }
    vectors = json.loads((published.DATA / "vectors.json").read_bytes())
    vectors["readme_text"]["token_ids"] = engine.token_ids(**vectors["readme_text"]["request"])
    for name in vectors:
        answers = engine.system_one(**vectors[name]["request"])["answers"]
        vectors[name]["probabilities"] = {
            size: {
                question: answer.get("probabilities") or {"false": 1 - answer["noul"], "true": answer["noul"]}
                for question, answer in answers.items()
            }
        }
    data.mkdir()
    (data / "pins.json").write_text(
        json.dumps(json.loads((published.DATA / "pins.json").read_bytes()) | {size: pin}), encoding="utf-8"
    )
    (data / "vectors.json").write_text(json.dumps(vectors), encoding="utf-8")


def start_python(code):
    """A child process with this process's environment and pins."""
    setup = f"import pathlib; from d3_decide import store; store.published.DATA = pathlib.Path({str(published.DATA)!r})"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", f"{setup}\n{code}"], encoding="utf-8", **pipes)


def finish(process):
    """What a child printed to stdout and to stderr; it must succeed."""
    out, err = process.communicate(timeout=60)
    assert process.returncode == 0, err
    return out, err
