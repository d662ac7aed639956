import logging
import os
import signal
import warnings

import pytest

from d3_decide import D3Engine, export_model
from d3_decide.folder import ModelFolder
from d3_decide.metadata import Metadata
from d3_decide.store.checks import fidelity
from d3_export.convert import USUAL_BUCKETS, convert
from d3_export.stand_in import write_tiny


def pytest_configure():
    """huggingface_hub reads its variables on import, so the user's are removed before any test module loads."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGINGFACE_", "TRANSFORMERS_")):
            del os.environ[name]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """No test sees the models of whoever runs it."""
    for name in list(os.environ):
        if name.startswith("D3_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("D3_HOME", str(tmp_path / "d3-home"))


@pytest.fixture
def few_samples(monkeypatch):
    """Shortens calibration and the drift check to a few texts and pictures."""
    to_calibrate, to_check = fidelity.calibration_requests, fidelity.sample_requests
    monkeypatch.setattr(fidelity, "calibration_requests", lambda **which: to_calibrate(**which)[-6::2])
    monkeypatch.setattr(fidelity, "sample_requests", lambda **which: dict(list(to_check(**which).items())[-8::2]))


@pytest.fixture
def logged_as_warnings():
    """The library's logged warnings become Python's, which pytest can expect or forbid."""
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.warn(record.getMessage(), stacklevel=1)
    logging.getLogger("d3_decide").addHandler(handler)
    yield
    logging.getLogger("d3_decide").removeHandler(handler)


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-checkpoint")
    write_tiny(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_folder(tiny_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-folder")
    ModelFolder(folder, Metadata.parse(convert(tiny_checkpoint, folder, seq_lens=USUAL_BUCKETS))).save()
    return folder


@pytest.fixture(scope="session")
def state_once_directory(tmp_path_factory):
    return export_model("d3.1-tiny", tmp_path_factory.mktemp("state-once") / "model", seq_len=[256])


@pytest.fixture(scope="session")
def engine(tiny_folder):
    with D3Engine(tiny_folder) as engine:
        yield engine
