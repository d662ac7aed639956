"""`d3 doctor`."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest

from d3_decide import store
from d3_decide.cli import main
from d3_decide.doctor import probe, software, system
from d3_decide.runtime.packages import GPU_INSTALL
from d3_decide.store.local.places import stored

CPU_BUILD = {"version": "1.32.0", "providers": ["CPUExecutionProvider"]}


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(cards=(), **probes):
        """The exit code, and each topic's last finding."""
        monkeypatch.setattr(
            probe, "ask", lambda name: ({"onnxruntime": CPU_BUILD} | probes).get(name, {"version": "99"})
        )
        monkeypatch.setattr(software, "nvidia_cards", lambda: cards)
        code = main(["doctor", "--json"])
        findings = json.loads(capsys.readouterr().out)["findings"]
        assert all(bool(finding["repair"]) == (finding["level"] != "ok") for finding in findings)
        return code, {finding["topic"]: SimpleNamespace(**finding) for finding in findings}

    return run


def test_it_survives_packages_that_raise_or_crash_and_prints_no_token(tmp_path):
    broken = {
        "onnxruntime": "import os; raise ImportError('DLL load failed', os.environ['HF_TOKEN'], 'http://a:pw@proxy')",
        "numpy": "import os; os._exit(132)",
        "onnx": "raise ModuleNotFoundError(name='onnx')",
        "huggingface_hub": "raise ModuleNotFoundError('no httpx', name='httpx')",
    }
    for name, code in broken.items():
        (tmp_path / f"{name}.py").write_text(code, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "HF_TOKEN": "made-up-value"}
    command = [sys.executable, "-m", "d3_decide", "doctor"]
    done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", check=False)
    assert (done.returncode, done.stderr) == (1, "")
    for part in ("DLL load failed", "exit code 132", "no httpx", ".[convert]", '--force-reinstall "numpy>='):
        assert part in done.stdout
    assert "made-up-value" not in done.stdout and ":pw@" not in done.stdout
    assert not store.home().exists()


def test_the_probe_reports_the_real_providers():
    from d3_decide.runtime.session import ort

    facts = probe.ask("onnxruntime")
    assert (facts["version"], facts["providers"]) == (ort.__version__, ort.get_available_providers())


def test_the_probe_reads_a_video(doctor, tmp_path, monkeypatch):
    pytest.importorskip("av")
    assert probe.ask("av")["video_fault"] is None
    changed = "import av; real = av.open; av.open = lambda file, mode, format: real(file, mode, format=format)"
    (tmp_path / "sitecustomize.py").write_text(changed, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    code, found = doctor(av=probe.ask("av"))
    assert code == 1 and "cannot read a video: TypeError" in found["av"].detail


def test_missing_extras_and_an_idle_gpu_are_notes(doctor):
    code, found = doctor(cards=["NVIDIA L4"], av={"missing": True})
    assert code == 0 and ".[video]" in found["av"].repair
    assert "NVIDIA L4" in found["gpu"].detail and found["gpu"].repair == GPU_INSTALL


def test_old_and_missing_packages_are_faults(doctor):
    code, found = doctor(onnxruntime=CPU_BUILD | {"version": "1.9.0"}, tokenizers={"missing": True})
    assert code == 1 and "older than" in found["onnxruntime"].detail and found["tokenizers"].level == "fault"


def test_both_onnxruntimes_and_a_failing_cuda(doctor, monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda name: [SimpleNamespace(version="1", requires=None)])
    code, found = doctor(onnxruntime=CPU_BUILD | {"cuda_fault": f"its libraries did not load. Run: {GPU_INSTALL}"})
    assert (code, found["clash"].repair, found["gpu"].repair) == (1, GPU_INSTALL, GPU_INSTALL)


@pytest.mark.parametrize(
    ("architecture", "features", "level"),
    [
        ("AMD64", {"avx2"}, "note"),
        ("x86_64", {"avxvnni"}, "ok"),
        ("x86_64", {"avx512vnni"}, "ok"),
        ("arm64", set(), "ok"),
    ],
)
def test_vnni(architecture, features, level):
    assert system.processor(architecture, features).level == level


def test_little_room_a_damaged_model_and_a_wrong_variable(doctor, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    monkeypatch.setattr(system.machine, "usable_memory", lambda: 10**9)
    monkeypatch.setenv("D3_NANO_MODEL_DIR", "gone")
    stored("lite").mkdir(parents=True)
    (stored("lite") / "d3-model.json").write_bytes(b"")
    code, found = doctor()
    levels = [found[topic].level for topic in ("D3_HOME", "memory", "models", "D3_NANO_MODEL_DIR")]
    assert (code, levels) == (1, ["note", "note", "fault", "fault"]) and "d3 rm lite" in found["models"].repair


def test_a_home_that_is_a_file(doctor):
    store.home().write_bytes(b"")
    code, found = doctor()
    assert (code, found["D3_HOME"].level) == (1, "fault")
