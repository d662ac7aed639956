"""The benchmark runs, and counts rightly. Its timings are never judged here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from d3_decide.folder import ModelFolder

pytest.importorskip("psutil", reason="the benchmark needs the verify extra")
ROOT = Path(__file__).parents[1]


@pytest.fixture
def bench(tiny_checkpoint, tmp_path):
    def run(*options):
        output = tmp_path / "results.json"
        common = ["--checkpoint", tiny_checkpoint, "--contenders", "d3:fp32", "--threads", "1", "--json", output]
        command = [sys.executable, ROOT / "verify/bench.py", *common, *options]
        result = subprocess.run(command, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stderr
        return json.loads(output.read_bytes()), result.stdout

    return run


def test_speed(bench, tmp_path):
    results, tables = bench("--workloads", "readme", "224x224-1q", "--seconds", "0", "--chart", tmp_path / "peak.svg")
    assert list(results["standings"]["d3 fp32"]) == ["readme", "224x224-1q"]
    assert set(results["work"]["readme"]["operations"]) == {"products", "attention", "delta rule"}
    assert "vision products" in results["work"]["224x224-1q"]["operations"]
    assert "| New process to first answer |" in tables
    assert "224x224-1q" in (tmp_path / "peak.svg").read_text(encoding="utf-8")


def test_profile_leaves_out_loops(bench):
    results, _ = bench("--profile", "--workloads", "readme")
    operators = set(results["profiles"]["d3 fp32"]["readme"]["operator_seconds"])
    assert "LinearAttention" in operators
    assert not operators & {"Loop", "If"}


def test_memory(bench):
    results, tables = bench("--memory", "--long-tokens", "100", "--mixed-requests", "3")
    assert len(results["memory"]["d3 fp32"]["mixed_bytes"]) == 3
    assert "peak above idle" in tables


def test_one_token_meets_every_layer_matrix_once(tiny_checkpoint, tiny_folder, monkeypatch):
    from safetensors import safe_open

    monkeypatch.syspath_prepend(ROOT)
    from verify.benchmark.arithmetic import Arithmetic

    with safe_open(tiny_checkpoint / "model.safetensors", "numpy") as file:
        shapes = [file.get_slice(name).get_shape() for name in file.keys() if ".layers." in name]  # noqa: SIM118
    weights = sum(shape[0] * shape[1] for shape in shapes if len(shape) == 2)
    assert Arithmetic(tiny_checkpoint, ModelFolder.open(tiny_folder)).decoder(1, 1, [1], 1)["products"] == 2 * weights
