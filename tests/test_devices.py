"""Choosing a device. onnxruntime-gpu's ways of failing are played by mocks, so these run with either package."""

from types import SimpleNamespace

import numpy as np
import pytest

from d3_decide import D3Engine, DeviceError, RequestError
from d3_decide.folder import ModelFolder
from d3_decide.runtime import devices
from d3_decide.runtime.session import CPU, CUDA, Placement, ort
from d3_decide.settings import Settings
from d3_decide.store.checks import gpu_check


@pytest.fixture
def cpu_build(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CPU])
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [1] if name == "onnxruntime" else [])


@pytest.fixture
def gpu_build(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(devices.ctypes, "CDLL", lambda name: None)
    monkeypatch.setattr(ort, "InferenceSession", lambda *_, **__: SimpleNamespace(get_providers=lambda: [CUDA, CPU]))


def raiser(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    "options",
    [{"device": "cuda"}, {"device": "cuda:1"}, {"device": "auto", "require_gpu": True}, {"providers": [CUDA]}],
)
def test_a_cpu_build_fails_with_the_repair_before_any_download(cpu_build, options):
    with pytest.raises(DeviceError, match=r"CPU build.*pip install \"onnxruntime-gpu"):
        D3Engine("edge", **options)


@pytest.mark.usefixtures("logged_as_warnings")
def test_auto_falls_back_with_a_warning_and_reports_the_cpu(cpu_build, tiny_folder):
    with pytest.warns(UserWarning, match="running on the CPU"):
        assert D3Engine(tiny_folder, device="auto").providers_used == {"decoder": CPU}


def test_having_both_packages_is_named(cpu_build, monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [1])
    with pytest.raises(DeviceError, match=r"both installed.*pip uninstall"):
        D3Engine("edge", device="cuda")


def test_a_missing_driver_is_named(gpu_build, monkeypatch):
    monkeypatch.setattr(devices.ctypes, "CDLL", raiser(OSError("libcuda.so.1: not found")))
    with pytest.raises(DeviceError, match="no NVIDIA driver"):
        D3Engine("edge", device="cuda")


def test_a_silent_fall_back_for_a_missing_library_is_an_error(gpu_build, monkeypatch, capsys):
    monkeypatch.setattr(ort, "preload_dlls", lambda: print("Failed to load libcublas.so.13: no such file"))
    monkeypatch.setattr(ort, "InferenceSession", lambda *_, **__: SimpleNamespace(get_providers=lambda: [CPU]))
    with pytest.raises(DeviceError, match=r"libcublas\.so\.13.*pip install"):
        D3Engine("edge", device="cuda")
    assert capsys.readouterr().out == ""


def test_a_gpu_that_is_not_there_is_named(gpu_build, monkeypatch):
    monkeypatch.setattr(ort, "InferenceSession", raiser(RuntimeError("Invalid device ID: 7")))
    with pytest.raises(DeviceError, match=r"(?s)Invalid device ID.*GPU 7 exists"):
        D3Engine("edge", device="cuda:7")


def test_int8_is_refused_on_a_gpu(gpu_build):
    with pytest.raises(DeviceError, match="use fp16"):
        D3Engine("edge", device="cuda", precision="int8")


@pytest.mark.parametrize("settings", [Settings(device="cuda:2"), Settings(providers=[(CUDA, {"device_id": 2})])])
def test_cuda_runs_on_the_chosen_gpu_with_tf32_off(gpu_build, settings):
    placement = devices.choose_placement(settings)
    assert placement.buffers == ("cuda", 2)
    assert placement.providers[0][1]["use_tf32"] == 0


@pytest.mark.parametrize(
    "options", [{"device": "gpu"}, {"device": "cuda:x"}, {"require_gpu": True}, {"device": "cuda", "providers": [CPU]}]
)
def test_options_that_make_no_sense_are_refused(options):
    with pytest.raises(RequestError):
        D3Engine("edge", **options)


def test_first_use_compares_with_the_cpu_and_remembers_only_a_pass(tiny_folder, monkeypatch, capsys):
    folder, placement = ModelFolder.open(tiny_folder), Placement([(CPU, {})], 1, uses_cuda_kernels=True)
    with monkeypatch.context() as broken:
        broken.setattr(
            "d3_decide.runtime.cuda.CudaBackend.logits", lambda _, prompts, *__: np.zeros((len(prompts), 255))
        )
        with pytest.raises(DeviceError, match="differ from the CPU's"):
            gpu_check.check_once(folder, placement)
    capsys.readouterr()
    for _ in range(2):
        gpu_check.check_once(folder, placement)
    assert capsys.readouterr().err.count("First use") == 1


@pytest.mark.usefixtures("logged_as_warnings")
def test_auto_falls_back_when_the_model_cannot_start_on_the_gpu(tiny_folder, monkeypatch):
    monkeypatch.setattr(gpu_check, "check_once", raiser(DeviceError("the GPU ran out of memory")))
    folder, placement = ModelFolder.open(tiny_folder), Placement([(CUDA, {"device_id": 0})], 1, uses_cuda_kernels=True)
    with pytest.warns(UserWarning, match="ran out of memory"):
        assert gpu_check.load_on_gpu(folder, Settings(device="auto"), placement).providers_used == {"decoder": CPU}
    with pytest.raises(DeviceError, match="ran out of memory"):
        gpu_check.load_on_gpu(folder, Settings(device="cuda"), placement)
