import os
import shutil

import pytest

from d3_decide import D3Engine, DeviceError, ModelError, RequestError
from d3_decide.folder import ModelFolder
from d3_decide.limits import MAX_VALUES


@pytest.mark.parametrize("name", ["weights.bin", "decoder.onnx", "tokenizer.json"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_a_file_padded_with_zeros_is_named(tiny_folder, tmp_path, name, kept):
    file = shutil.copytree(tiny_folder, tmp_path / "copy") / name
    size = file.stat().st_size
    os.truncate(file, int(size * kept))
    os.truncate(file, size)
    with pytest.raises(ModelError, match=f"{name} is damaged"):
        D3Engine(file.parent)


def test_a_fine_tune_says_on_every_load_that_it_is_unchecked(tiny_folder, tmp_path, capsys):
    folder = ModelFolder.open(shutil.copytree(tiny_folder, tmp_path / "copy"))
    folder.amended(stand_in=False).save()
    D3Engine(folder.path)
    assert "is unchecked" in capsys.readouterr().err


def test_a_model_too_large_to_prepack_gives_the_same_answers(engine, tiny_folder, monkeypatch):
    monkeypatch.setattr("d3_decide.runtime.choose.usable_memory", lambda: 1)
    request = {"state": "Late again.", "questions": {"q": {"type": "noul"}}}
    expected = engine.system_one(**request)["answers"]["q"]["noul"]
    assert D3Engine(tiny_folder).system_one(**request)["answers"]["q"]["noul"] == pytest.approx(expected, abs=1e-5)


def test_an_unusable_provider_is_refused_before_the_model_is_looked_for(tmp_path):
    with pytest.raises(DeviceError, match="NoSuchProvider"):
        D3Engine(tmp_path / "missing", providers=["NoSuchProvider"])


def test_a_state_of_too_many_values_is_refused(engine):
    with pytest.raises(RequestError, match=f"{MAX_VALUES:,} JSON values"):
        engine.system_one(state=[[[]] * 1000] * 25000, questions={"q": {"type": "noul"}})
